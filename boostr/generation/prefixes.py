"""The prefixes that a stream of prompts share, each read once.

Mamba2's state cannot rewind, so a prefix's end must be known before it is read. It is found by
comparing the prompt with those that come next, and with the latest.
"""

from collections import deque
from collections.abc import Iterable
from itertools import chain

from boostr.data.encoding import shared_length
from boostr.generation import branches, passes
from boostr.generation.branches import Branch
from boostr.models import Cache, Decoder
from boostr.models.cache import bytes_of

_SHORTEST = 16  # tokens; fewer take less time than a pass of their own
_RECALLED = 128  # prompts, and prefixes
_KEPT_BYTES = 1 << 29  # beyond the two prefixes that were used last
_UNSHARED = 2  # last tokens. One would do, but a pass of one token is recorded, which is slow


class Prefixes:
    def __init__(self, model: Decoder) -> None:
        self._model, self._regime = model, branches.regimes(model)
        self._recent: deque[list[int]] = deque(maxlen=_RECALLED)
        self._kept: dict[Cache, list[int]] = {}  # with a prompt that it begins; the stalest first
        self._shared = False  # whether any prefix has been read since memory last ran out
        self._pause = 0  # prompts that are to share nothing, for that reason

    def give_way(self) -> bool:
        """Memory has run out. Says whether to try again, without sharing."""
        shared, self._shared, self._pause = self._shared, False, _RECALLED
        self._kept.clear()
        self._recent.clear()
        return shared

    def rest(self, prompt: list[int], upcoming: Iterable[list[int]]) -> Branch:
        """What is left to read of a prompt, after the longest prefix that others share."""
        if self._pause:
            self._pause -= 1
            return Branch(prompt, len(prompt))
        regime, opening = self._regime(prompt), prompt[:_SHORTEST]

        def shared(other: list[int]) -> int:
            if other[:_SHORTEST] != opening or self._regime(other) != regime:
                return 0
            most = min(len(prompt), len(other)) - _UNSHARED
            return min(shared_length(prompt, other), most)

        fitting = [
            cache for cache, owner in self._kept.items() if cache.max_length <= shared(owner)
        ]
        rest = Branch(prompt, len(prompt), max(fitting, key=lambda c: c.max_length, default=None))
        for cache in fitting:
            self._kept[cache] = self._kept.pop(cache)
        for stop in sorted(set(map(shared, chain(upcoming, self._recent)))):
            if stop - rest.start >= _SHORTEST:
                self._shared = True
                rest.source, outputs = branches.read(
                    self._model, [Branch(prompt, stop, rest.source)]
                )
                passes.last_logits(outputs)
                self._keep(rest.source, prompt)
        self._recent.append([*prompt])  # the list itself goes to the caller, with the answer
        return rest

    def _keep(self, cache: Cache, prompt: list[int]) -> None:
        self._kept[cache] = [*prompt]
        size = 0
        for count, kept in enumerate(reversed([*self._kept]), 1):
            size += bytes_of(kept.layers)
            if count > _RECALLED or (count > 2 and size > _KEPT_BYTES):
                del self._kept[kept]
