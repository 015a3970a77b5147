"""Computes the log-probabilities of continuations, prefilling what they share only once.

Once sorted, the sequences form a tree of prefixes. It is walked depth first, many branches a pass.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from boostr.data.encoding import shared_length
from boostr.generation import prefill
from boostr.generation.request import ScoreRequest
from boostr.models import Cache, Decoder, Output

_SHORTEST = 8  # shared tokens; fewer take less time to prefill again than a cache takes to copy


@dataclass(eq=False)
class _Node(prefill.Branch):
    requests: Sequence[ScoreRequest] = ()  # all that pass through it, sorted by their tokens


class _Reading(NamedTuple):
    """A group on its way into its cache."""

    group: list[_Node]
    cache: Cache
    chunks: Iterator[int]  # each item reads one, and is the number of columns that are left


class ScoreTree:
    """The requests that are being scored. Those added between two steps share their prefixes."""

    def __init__(self, model: Decoder) -> None:
        self._model = model
        self._added: dict[ScoreRequest, None] = {}  # an ordered set
        self._groups: list[list[_Node]] = []  # a stack of the passes to make
        self._reading: _Reading | None = None
        self._prefix: Cache | None = None  # one row, with tokens that all those added begin with

    def add(self, request: ScoreRequest) -> None:
        self._added[request] = None

    def discard(self, request: ScoreRequest) -> None:
        self._added.pop(request, None)
        begun = self._reading.group if self._reading else []
        for node in itertools.chain(begun, *self._groups):
            node.requests = [other for other in node.requests if other is not request]
        if not any(node.requests for node in begun):
            self._reading = None
        groups = ([node for node in group if node.requests] for group in self._groups)
        self._groups = [group for group in groups if group]

    def step(self) -> list[ScoreRequest]:
        """Prefill one chunk of a group of branches, and return the requests that end in it."""
        model = self._model
        if self._added:
            ropes, trees = prefill.ropes_of(model), defaultdict(list)
            for request in sorted(self._added, key=lambda request: request.tokens):
                trees[prefill.rope_regime(ropes, request.tokens)].append(request)
            prefix, start = self._prefix, self._prefix.length() if self._prefix else 0
            self._push([n for tree in trees.values() for n in _children(tree, start, prefix, 0)])
            self._added.clear()
        if self._reading is None:
            cache = prefill.new_cache(model, group := self._groups.pop())
            outputs = prefill.outputs(model, group, cache, logits=False)
            self._reading = _Reading(group, cache, _accumulate(model, group, outputs))
        group, cache, chunks = self._reading
        if next(chunks):
            return []
        self._reading = None
        children = (_children(n.requests, n.stop, cache, row) for row, n in enumerate(group))
        self._push([*itertools.chain(*children)])
        return [r for node in group for r in node.requests if len(r.tokens) == node.stop]

    def _push(self, nodes: list[_Node]) -> None:
        # The largest subtree runs last, when its parent's cache can be freed, so few are alive.
        groups = prefill.grouped(self._model, nodes)
        self._groups += sorted(groups, key=lambda group: -sum(len(n.requests) for n in group))


def _children(
    requests: Sequence[ScoreRequest], start: int, cache: Cache | None, row: int
) -> list[_Node]:
    """Return a node for each way in which the requests go on after their `start` shared tokens."""
    longer = (request for request in requests if len(request.tokens) > start)
    nodes = []
    for _, alike in itertools.groupby(longer, lambda r: r.tokens[start : start + _SHORTEST]):
        together = list(alike)
        first, last = together[0].tokens, together[-1].tokens
        nodes.append(_Node(first, shared_length(first, last), cache, row, together))
    return nodes


@torch.no_grad()
def _accumulate(model: Decoder, group: Sequence[_Node], outputs: Iterator[Output]) -> Iterator[int]:
    """Add up the log-probabilities, and after each chunk yield how many columns are left.

    Only positions that predict a continuation meet the head.
    """
    remaining = max(node.count for node in group)  # columns; the rows end together
    for output in outputs:
        width = output.last_hidden_state.shape[1]
        wanted = defaultdict(list)  # for a token of the chunk: requests, each with its next token
        for row, node in enumerate(group):
            first = node.stop - remaining  # the position of the first column
            for request in node.requests:
                skipped = len(request.context) - 1
                for at in range(max(first, node.start, skipped), first + width):
                    token = request.continuation[at - skipped]
                    wanted[row * width + at - first].append((request, token))
        remaining -= width
        hidden, places = output.last_hidden_state.flatten(0, 1), list(wanted)
        size = model.head_chunk_size
        for part in (places[at : at + size] for at in range(0, len(places), size)):
            _add(model.compute_logits(hidden[part]), [wanted[place] for place in part])
        yield remaining


def _add(logits: Tensor, wanted: Sequence[Sequence[tuple[ScoreRequest, int]]]) -> None:
    """Add from logits [N, V]. `wanted[n]` has the requests that need row n, and their tokens."""
    asked = [(row, *pair) for row, pairs in enumerate(wanted) for pair in pairs]
    rows, _, tokens = map(list, zip(*asked, strict=True))
    logprobs = logits.float().log_softmax(1)[rows, tokens].tolist()
    likeliest = logits.argmax(1).tolist()
    for (row, request, token), logprob in zip(asked, logprobs, strict=True):
        request.logprob += logprob
        request.greedy &= token == likeliest[row]
