"""`generate`, `stream` and `score`: each hands its requests to a scheduler."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple, overload

from boostr.data.encoding import encode_sequel
from boostr.generation import batch
from boostr.generation.continuing import continued, header_length, resolve_turn
from boostr.generation.lockstep import preparing
from boostr.generation.options import Options, checked
from boostr.generation.prompts import Prompt, encode, token_ids
from boostr.generation.request import Request, ScoreRequest
from boostr.generation.results import Completion
from boostr.generation.runner import Runner
from boostr.generation.scheduler import Scheduler
from boostr.keywords import Flag, validated
from boostr.models import Decoder
from boostr.models.decoder import unwrapped
from boostr.models.modes import evaluating


class Piece(NamedTuple):
    """What one token adds to a reply. Either part may be empty."""

    reasoning: str
    text: str


@overload
def generate(model: Decoder, prompt: Prompt, *, n: None = None, **options: Any) -> Completion: ...
@overload
def generate(model: Decoder, prompt: Prompt, *, n: int, **options: Any) -> list[Completion]: ...
def generate(model: Decoder, prompt: Prompt, **options: Any) -> Completion | list[Completion]:
    """Generate an answer to one prompt, or with `n` a list of so many.

    Args:
        model: A model from `load` or `from_config`.
        prompt: A string, a list of chat messages, or a list of token ids. With a chat template a
            string is a user's message. Without one, or with `chat=False`, it is raw text.
        **options: `max_new_tokens`, `temperature`, `stop`, `cache` and the other fields of
            `boostr.generation.options.Options`. Those not given come from the checkpoint.

    Raises:
        TypeError: An option is unknown, or the prompt has none of those forms.
        ValueError: An option has a bad value, or the prompt is empty or fills the context.
        CheckpointError: It has no tokenizer for text, or asks for an unsupported setting.
        FloatingPointError: The logits are NaN, or all -inf.
        MemoryError: The cache does not fit in memory.
    """
    with preparing(model):
        settings = resolve_turn(model, prompt, options)
        if settings.n == 1:
            request, run = started(model, prompt, settings, trusted=True)
        elif settings.cache is not None:
            raise ValueError("a cache continues with one answer, so n cannot be used with cache")
    if settings.n > 1:
        return [*batch.answers(model, iter([prompt]), settings, ready=True)]
    for _ in run:
        pass
    return request.completion() if options.get("n") is None else [request.completion()]


def stream(model: Decoder, prompt: Prompt, *, parts: bool = False, **options: Any) -> Iterator[Any]:
    """Generate an answer to one prompt, and yield its text piece by piece, without reasoning.

    With `parts`, it yields `Delta`s, which also have reasoning, tool calls and log-probabilities.
    The other arguments and the errors are those of `generate`. Bad arguments raise at once, before
    the first piece is asked for.
    """
    with preparing(model):
        check_stream(settings := resolve_turn(model, prompt, options), parts)
        request, run = started(model, prompt, settings, streams=True)
    if parts:
        return (delta for _ in chain(run, [None]) if (delta := request.delta()))
    return (piece.text for piece in run if piece.text)


def check_stream(options: Options, parts: bool) -> None:
    """Refuse the options whose results a stream could not give."""
    if not validated("parts", parts, Flag) and options.logprobs:
        raise ValueError("a stream gives only text; for logprobs, use generate or parts=True")
    if options.prompt_logprobs:
        raise ValueError("a stream gives only the answer; for prompt_logprobs, use generate")
    if options.n > 1:
        raise ValueError("a stream gives one answer; for n, use generate or Engine.submit")


def score(
    model: Decoder,
    prompt: Prompt,
    choices: Iterable[str | Sequence[int]],
    *,
    chat: bool | None = None,
    template_args: Mapping[str, Any] | None = None,
) -> list[float]:
    """Return the summed log-probability of each choice, as a continuation of the prompt.

    Args:
        model, prompt, chat, template_args: As in `generate`.
        choices: Strings or lists of token ids. Each is encoded alone, with no end token.

    Raises:
        TypeError: The prompt or a choice has another form.
        ValueError: One is empty, or together they are longer than the model's context.
    """
    with preparing(model):
        requests = score_requests(model, prompt, choices, chat, template_args)
    scheduler = Scheduler(Runner(model))
    if scheduler.lockstep is not None:
        scheduler.lockstep.note("the number of choices", len(requests))
    with evaluating(model):
        list(scheduler.run(requests))
    return [request.logprob for request in requests]


def score_requests(
    model: Decoder,
    prompt: Prompt,
    choices: Iterable[str | Sequence[int]],
    chat: bool | None,
    template_args: Mapping[str, Any] | None,
) -> list[ScoreRequest]:
    """Check the arguments of `score`, and return a request for each choice."""
    if isinstance(choices, str):
        raise TypeError("choices must be a list of strings; for one choice, pass [choice]")
    unwrapped(model)  # refuses any other kind of model
    given_options = {"chat": chat, "template_args": template_args}.items()
    options = Options(**{n: checked(n, value) for n, value in given_options if value is not None})
    context = encode(model, prompt, options)
    requests = []
    for number, choice in enumerate(choices):
        given = encode_sequel(model.tokenizer, choice) if isinstance(choice, str) else choice
        if (ids := token_ids(model, given, f"choice {number}")) is None:
            raise TypeError(f"a choice is a string or a list of token ids, not {choice!r:.80}")
        if not ids:
            raise ValueError(f"choice {number} is empty, and so would beat every other")
        if (limit := model.config.context_length) and len(context) + len(ids) > limit:
            raise ValueError(
                f"the prompt has {len(context)} tokens and choice {number} has {len(ids)}, which "
                f"together are past the model's context of {limit}; shorten them"
            )
        requests.append(ScoreRequest(context, ids))
    return requests


def started(
    model: Decoder,
    prompt: Prompt,
    options: Options,
    *,
    streams: bool = False,
    trusted: bool = False,
) -> tuple[Request, Iterator[Piece]]:
    """Check a prompt, and return its request and its `steps`. Only those change a cache."""
    if options.prompt_logprobs and options.cache is not None:
        raise ValueError("prompt_logprobs needs the whole prompt read, so not with cache")
    how = continued(model, prompt, options)
    header = header_length(model, options) if how.transcript else 0
    request = Request(
        model,
        how.ids,
        options,
        streams=streams,
        cached=how.cached,
        before=how.before,
        header=header,
    )

    def run() -> Iterator[Piece]:
        how.prepare(options.cache)
        yield from steps(Runner(model, cache=options.cache), request, trusted=trusted)

    return request, run()


def steps(runner: Runner, request: Request, *, trusted: bool = False) -> Iterator[Piece]:
    """Run one request to its end, and yield a piece after each token.

    `trusted` promises that the model is not changed between tokens.
    """
    scheduler = Scheduler(runner)
    scheduler.add(request)
    parts = (request.reply.thoughts, request.reply.pieces) if request.reply else ([], [])
    while scheduler.busy:
        given = [*map(len, parts)]
        scheduler.step(trusted=trusted)
        if request.error is not None:
            raise request.error
        yield Piece(*("".join(part[at:]) for part, at in zip(parts, given, strict=True)))
    scheduler.close()
