"""Finds the prefixes that a stream of prompts share, so that each is prefilled once.

Recurrent state cannot rewind, so where a prefix ends must be known before it is prefilled. That is
found by comparing a prompt with the upcoming ones and the recent ones.
"""

from collections import deque
from collections.abc import Iterable
from functools import cached_property
from itertools import accumulate, chain

from boostr.data.encoding import shared_length
from boostr.generation import prefill
from boostr.generation.prefill import Branch, rope_regime
from boostr.models import Cache, Decoder
from boostr.models.layers import Rope
from boostr.models.state import bytes_of
from boostr.runtime import agreement

_SHORTEST = 16  # tokens; a shorter prefix is not worth a pass of its own
_MAX_COUNT = 128  # of recent prompts, and of kept prefixes
_MAX_BYTES = 1 << 29  # of kept prefixes, though the two that were used last always stay
_UNSHARED = 2  # a prompt's last tokens. One would do, but a one-token pass is slow: it is recorded


class Prefixes:
    def __init__(self, model: Decoder) -> None:
        self._model = model
        self._recent: deque[list[int]] = deque(maxlen=_MAX_COUNT)
        # Each prefix, with a prompt that starts with it. The least recently used comes first.
        self._kept: dict[Cache, list[int]] = {}
        self._shared = False  # whether a prefix has been prefilled since memory last ran out
        self._pause = 0  # how many more prompts share nothing, because memory ran out

    def free_memory(self) -> bool:
        """Drop every prefix and stop sharing for a while. Return whether that might help."""
        shared, self._shared, self._pause = self._shared, False, _MAX_COUNT
        self._kept.clear()
        self._recent.clear()
        return shared

    def branch(self, prompt: list[int], upcoming: Iterable[list[int]]) -> Branch:
        """Prefill the prefixes that other prompts share, and return the rest of the prompt."""
        if self._pause:
            self._pause -= 1
            return Branch(prompt, len(prompt))
        opening = prompt[:_SHORTEST]

        def shared(other: list[int]) -> int:
            if other[:_SHORTEST] != opening:
                return 0
            if rope_regime(self._ropes, other) != rope_regime(self._ropes, prompt):
                return 0
            return min(shared_length(prompt, other), min(len(prompt), len(other)) - _UNSHARED)

        usable = [cache for cache, owner in self._kept.items() if cache.length() <= shared(owner)]
        rest = Branch(prompt, len(prompt), max(usable, key=Cache.length, default=None))
        for cache in usable:
            self._kept[cache] = self._kept.pop(cache)
        for stop in sorted(set(map(shared, chain(upcoming, self._recent)))):
            if stop - rest.start >= _SHORTEST:
                self._shared, group = True, [Branch(prompt, stop, rest.source)]
                rest.source = prefill.new_cache(self._model, group)
                prefill.last_logits(self._model, group, rest.source)
                self._keep(rest.source, prompt)
        self._recent.append([*prompt])  # a copy, since the caller gets the list with the answer
        return rest

    @cached_property
    def _ropes(self) -> list[Rope]:
        return prefill.ropes_of(self._model)

    def _keep(self, cache: Cache, prompt: list[int]) -> None:
        self._kept[cache] = [*prompt]
        newest = [*reversed(self._kept)]
        sizes = accumulate(bytes_of(kept.layers) for kept in newest)
        fitting = agreement.least(sum(size <= _MAX_BYTES for size in sizes), "the kept prefixes")
        for kept in newest[min(max(fitting, 2), _MAX_COUNT) :]:
            del self._kept[kept]
