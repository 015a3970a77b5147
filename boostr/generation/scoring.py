"""The log-probabilities of continuations. What sequences share is read once, and then forked.

Sorted, the sequences form a tree of prefixes. It is walked depth first, many branches a pass.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from boostr.data.encoding import encode_sequel, shared_length
from boostr.generation import branches
from boostr.generation.branches import Branch
from boostr.generation.options import Options, checked
from boostr.generation.prompts import Prompt, encode, token_ids
from boostr.models import Cache, Decoder, Output
from boostr.models.decoder import unwrapped
from boostr.models.modes import evaluating

_SHORTEST = 8  # shared tokens; fewer take less time to read again than a cache does to copy


def score(
    model: Decoder,
    prompt: Prompt,
    choices: Iterable[str | Sequence[int]],
    *,
    chat: bool | None = None,
    template_args: Mapping[str, Any] | None = None,
) -> list[float]:
    """Each choice's summed log-probability after the prompt, which is as in `generate`.

    A choice is a string or token ids. It is encoded alone, with no end token.
    """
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
        requests.append(Request(context, ids))
    with evaluating(model):
        for _ in scored(model, requests):
            pass
    return [request.logprob for request in requests]


@dataclass(eq=False)
class Request:
    context: list[int]  # not empty
    continuation: list[int]  # not empty
    logprob: float = 0.0
    greedy: bool = True  # whether each token of the continuation is the likeliest
    tokens: list[int] = field(init=False)  # those that are read

    def __post_init__(self) -> None:
        self.tokens = self.context + self.continuation[:-1]


@dataclass(eq=False)
class _Fork(Branch):
    requests: Sequence[Request] = ()  # that pass through it, sorted by their tokens


def scored(model: Decoder, requests: Iterable[Request]) -> Iterator[Request]:
    """Fill in the requests, and give each as it is finished, in no set order."""
    regime, trees = branches.regimes(model), defaultdict(list)
    for request in sorted(requests, key=lambda request: request.tokens):
        trees[regime(request.tokens)].append(request)
    forks = [fork for tree in trees.values() for fork in _forks(tree, 0, None, 0)]
    pending: list[list[_Fork]] = []
    while forks or pending:
        # The largest subtree goes last, when its parent's cache can be freed, so few are alive.
        groups = branches.grouped(model, forks)
        pending += sorted(groups, key=lambda group: -sum(len(fork.requests) for fork in group))
        cache, outputs = branches.read(model, group := pending.pop(), logits=False)
        _add_up(model, group, outputs)
        forks = []
        for row, fork in enumerate(group):
            forks += _forks(fork.requests, fork.stop, cache, row)
            yield from (request for request in fork.requests if len(request.tokens) == fork.stop)


def _forks(requests: Sequence[Request], start: int, cache: Cache | None, row: int) -> list[_Fork]:
    """The ways in which the requests go on, after the `start` tokens that they share."""
    longer = (request for request in requests if len(request.tokens) > start)
    forks = []
    for _, alike in itertools.groupby(longer, lambda r: r.tokens[start : start + _SHORTEST]):
        first, *_, last = (together := list(alike)) * 2
        stop = shared_length(first.tokens, last.tokens)
        forks.append(_Fork(first.tokens, stop, cache, row, together))
    return forks


@torch.no_grad()
def _add_up(model: Decoder, group: Sequence[_Fork], outputs: Iterator[Output]) -> None:
    """Each position that predicts a token of some continuation meets the head once."""
    remaining = max(fork.count for fork in group)  # columns; the rows end together
    for output in outputs:
        width = output.last_hidden_state.shape[1]
        wanted = defaultdict(list)  # by token of the pass: requests, each with its next token
        for row, fork in enumerate(group):
            first = fork.stop - remaining  # the position of the first column
            for request in fork.requests:
                skipped = len(request.context) - 1
                for at in range(max(first, fork.start, skipped), first + width):
                    token = request.continuation[at - skipped]
                    wanted[row * width + at - first].append((request, token))
        remaining -= width
        hidden, places = output.last_hidden_state.flatten(0, 1), list(wanted)
        size = model.head_chunk_size
        for part in (places[at : at + size] for at in range(0, len(places), size)):
            _add(model.compute_logits(hidden[part]), [wanted[place] for place in part])


def _add(logits: Tensor, wanted: Sequence[Sequence[tuple[Request, int]]]) -> None:
    """From logits [N, V], and for each row those who ask about it."""
    asked = [(row, *pair) for row, pairs in enumerate(wanted) for pair in pairs]
    rows, _, tokens = map(list, zip(*asked, strict=True))
    logprobs = logits.float().log_softmax(1)[rows, tokens].tolist()
    likeliest = logits.argmax(1).tolist()
    for (row, request, token), logprob in zip(asked, logprobs, strict=True):
        request.logprob += logprob
        request.greedy &= token == likeliest[row]
