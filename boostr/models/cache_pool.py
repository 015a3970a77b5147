"""Keeps recorded decode steps between calls, by shape.

Recording takes as long as dozens of steps. A recorded step points into one cache's tensors, so it
is kept with that cache, emptied. On Linux an empty CPU cache takes no memory.
"""

from typing import Any

import torch

from boostr.models.cache import Cache
from boostr.models.state import bytes_of
from boostr.runtime import agreement
from boostr.runtime.devices import captures_graphs
from boostr.runtime.memory import require_memory

_MAX_CACHES = 8  # a batch goes through a few shapes as its rows finish
_MAX_BYTES, _GPU_SHARE = 1 << 30, 16  # a GPU may keep a sixteenth of its memory, if that is more
_SHORTEST_GRAPH, _FEW_TOKENS = 256, 1 << 14  # for `bucketed`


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
        # NCCL needs all of a split model's ranks to replay a graph, or none.
        if agreement.everywhere(cache is not None and not cache.replay.outdated(), "the pool"):
            assert cache is not None
            size = bytes_of(cache.layers) if device.type == "cpu" else 0
            hint = "use fewer rows, or shorter ones"
            with agreement.all_or_none("a pooled cache"):
                require_memory("the cache", size, device, lambda _: hint)
            return cache
        if any(kept.replay.outdated() for kept in [*self._caches.values()]):
            self.clear()
        return None

    def has(self, batch: int, max_length: int, device: torch.device) -> bool:
        return agreement.everywhere((batch, max_length, _stream(device)) in self._caches, "a shape")

    def put(self, cache: Cache) -> None:
        """Keep a cache that nothing else holds, if it has a recorded step."""
        budget = _budget(cache.device)
        if cache.replay.recorded is None or bytes_of(cache.layers) > budget:
            return
        cache.reset()
        self._caches[cache.batch_size, cache.max_length, _stream(cache.device)] = cache
        size = 0
        for count, (shape, kept) in enumerate(reversed(self._caches.copy().items()), 1):
            size += bytes_of(kept.layers)
            if count > _MAX_CACHES or size > budget:
                self._caches.pop(shape, None)

    def clear(self) -> bool:
        """Drop every cache, and return whether there was one.

        Call it before replacing the model's weights, since a recorded step keeps them alive.
        """
        caches, self._caches, self.timings = self._caches, {}, {}
        return bool(caches)


def bucketed(length: int, rows: int, device: torch.device) -> int:
    """Round a capacity up, so that similar calls share a shape. A long one gains up to 1/8.

    A CUDA graph costs more to record, so there a small cache gets a power of two, and a large one
    gains up to 1/4.
    """
    if not captures_graphs(device):
        step = max(128 // rows, 16, 1 << max(length.bit_length() - 4, 0))
    elif rows * (power := max(1 << (length - 1).bit_length(), _SHORTEST_GRAPH)) <= _FEW_TOKENS:
        step = power
    else:
        step = power // 8
    return length + -length % step


def bucketed_rows(count: int) -> int:
    """Round a batch size up to 1, 2, 4, 6, 8, 12, 16, 24 and so on."""
    return count if count <= 2 else count + -count % max(1 << (count - 1).bit_length() - 2, 2)


def _budget(device: torch.device) -> int:
    if device.type != "cuda":
        return _MAX_BYTES
    return max(int(torch.cuda.get_device_properties(device).total_memory) // _GPU_SHARE, _MAX_BYTES)


def _stream(device: torch.device) -> object:
    return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None
