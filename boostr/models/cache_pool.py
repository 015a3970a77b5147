"""Keeps recorded decode steps between calls, by shape.

Recording takes as long as dozens of steps. A recorded step points into one cache's tensors, so it
is kept with that cache, emptied. On Linux an empty CPU cache takes no memory.
"""

from typing import Any

import torch

from boostr.models.cache import Cache
from boostr.models.state import bytes_of
from boostr.runtime.memory import require_memory

_MAX_CACHES = 8  # a batch goes through a few shapes as its rows finish
_MAX_BYTES = 1 << 30


class CachePool:
    """One model's idle caches. Taking one removes it, so threads never share one."""

    def __init__(self) -> None:
        self._caches: dict[tuple[int, int, object], Cache] = {}  # the least recently used first
        self.timings: dict[object, Any] = {}  # what the engine has measured of the model's passes

    def __reduce__(self) -> tuple[Any, ...]:
        return CachePool, ()  # a copy of the model has other weights

    def take(self, batch: int, max_length: int, device: torch.device) -> Cache | None:
        """Return an empty cache of this shape whose recorded step is still valid, if any.

        Raises MemoryError if the pages that a CPU cache gave back are no longer free.
        """
        cache = self._caches.pop((batch, max_length, _stream(device)), None)
        if cache is not None and not cache.replay.outdated():
            size = bytes_of(cache.layers) if device.type == "cpu" else 0
            require_memory("the cache", size, device, lambda _: "use fewer rows, or shorter ones")
            return cache
        if any(kept.replay.outdated() for kept in [*self._caches.values()]):
            self.clear()
        return None

    def put(self, cache: Cache) -> None:
        """Keep a cache that nothing else holds, if it has a recorded step."""
        if cache.replay.recorded is None or bytes_of(cache.layers) > _MAX_BYTES:
            return
        cache.reset()
        self._caches[cache.batch_size, cache.max_length, _stream(cache.device)] = cache
        size = 0
        for count, (shape, kept) in enumerate(reversed(self._caches.copy().items()), 1):
            size += bytes_of(kept.layers)
            if count > _MAX_CACHES or size > _MAX_BYTES:
                self._caches.pop(shape, None)

    def clear(self) -> bool:
        """Drop every cache, and return whether there was one.

        Call it before replacing the model's weights, since a recorded step keeps them alive.
        """
        caches, self._caches, self.timings = self._caches, {}, {}
        return bool(caches)


def bucketed(length: int, rows: int) -> int:
    """Round a capacity up, so that similar calls share a shape. A long one gains up to 1/8."""
    step = max(128 // rows, 16, 1 << max(length.bit_length() - 4, 0))
    return length + -length % step


def _stream(device: torch.device) -> object:
    return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None
