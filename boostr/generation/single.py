"""`generate` and `stream`."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from boostr.generation import passes, sampler
from boostr.generation.completion import Completion, Draft
from boostr.generation.continuing import continued
from boostr.generation.options import Options, resolve
from boostr.generation.prompts import Prompt
from boostr.models import Cache, Decoder


def generate(model: Decoder, prompt: Prompt, **options: Any) -> Completion:
    """Answer a string, a list of chat messages, or a list of token ids.

    With a chat template a string is a user's message; without one, or with `chat=False`, it is raw
    text. The options are those of `Options`, and default to the checkpoint's.
    """
    settings = resolve(model, options)
    draft = begin(model, prompt, settings)
    for _ in write(model, draft, settings):
        pass
    return draft.completion()


def stream(model: Decoder, prompt: Prompt, **options: Any) -> Iterator[str]:
    """Like `generate`, but gives the text piece by piece. Bad arguments raise at once."""
    settings = resolve(model, options)
    if settings.logprobs:
        raise ValueError("a stream gives only text; for logprobs, use generate or generate_batch")
    pieces = write(model, begin(model, prompt, settings, streams=True), settings, shared=True)
    return (piece for piece in pieces if piece)


def begin(model: Decoder, prompt: Prompt, options: Options, *, streams: bool = False) -> Draft:
    ids, cached = continued(model, prompt, options)
    return Draft(model, ids, options, streams=streams, cached=cached)


def write(
    model: Decoder,
    draft: Draft,
    options: Options,
    *,
    shared: bool = False,
    row: "Row | None" = None,
) -> Iterator[str]:
    """Finish a draft, giving for each token drawn the text that it frees, which may be none.

    `shared` says that whoever takes the text might change the model in between. `row` is for
    a caller that wants the cache afterwards, which may by then be a larger copy of its own.
    """
    own = options.cache is None and row is None  # else the caller sees what the cache takes in
    private = not (shared or options.logits_processor)  # none of the caller's code runs meanwhile
    row = row or Row(model, draft, options.cache)
    while draft.finish_reason is None:
        count, given = len(draft.tokens), len(draft.pieces)
        undisturbed = private and count > 0
        choice = sampler.Choice([draft], row.logits, options)
        # A GPU starts on the next step before the token is read, and so never waits for Python.
        ahead = own and private and count + 1 < draft.budget and row.can_run_ahead()
        if ahead:
            row.read(choice.ids, undisturbed)
        choice.add()
        if draft.error is not None:
            raise draft.error
        piece = "".join(draft.pieces[given:])
        unread = len(draft.tokens) > count and not ahead  # an end token is not kept
        if own:  # the text can go first, and the last token stay unread
            yield piece
            if unread and draft.finish_reason is None:
                row.read(draft.tokens[-1:], undisturbed)
        else:  # it must hold every token that has been given out, even if the stream is dropped
            if unread:
                row.read(draft.tokens[-1:], undisturbed)
                row.cache._has_answer = True
            yield piece
    if own:
        passes.release(model, row.cache)


class Row:
    """A draft's cache, and the logits [1, V] that follow its tokens. It starts with the prompt."""

    def __init__(self, model: Decoder, draft: Draft, cache: Cache | None) -> None:
        self._model = model
        if cache is None:
            room = passes.room(len(draft.prompt), draft.budget)
            self.cache, self.logits = passes.prefill_own(model, draft.unread, room)
        else:
            self.cache = self._ready(cache, len(draft.unread))
            self.logits = passes.prefill(model, draft.unread, self.cache)

    def read(self, token: Sequence[int] | Tensor, undisturbed: bool) -> None:
        self.cache = self._ready(self.cache, 1)
        self.logits = passes.decode(self._model, token, self.cache, undisturbed=undisturbed)

    def can_run_ahead(self) -> bool:
        return self.cache.replay.asynchronous and passes.unobserved(self._model)

    def _ready(self, cache: Cache, new: int) -> Cache:
        """For so many more tokens."""
        if passes.goes_stale(self._model, cache, 0, new):
            if not (held := cache._known_ids()):
                raise ValueError(
                    "past longrope's threshold the cached tokens must be read again, but this "
                    "cache was not filled from the ids of one row; pass the whole prompt with a "
                    "new cache"
                )
            passes.refresh(self._model, cache, 0, held, new)
        return passes.with_room(cache, cache._lengths[0] + new)
