"""Copies of parts of a cache's row, from which the row can be put together again.

Keys and latents have a slot for each token, so they are copied a `Segment` at a time, and rows that
begin alike share those copies. Any other state is copied whole, as a `Snapshot` at one length.
A layer here is one mixer's state, and is named by its number.
"""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from boostr.models.cache import Cache, History
from boostr.models.state import State
from boostr.runtime.memory import allocate

_HUGE_PAGE = 2 << 20
_OWN_PAGES = 8 << 20  # bytes; from this size on, huge pages waste little and fill much faster
_TENSOR_BYTES = 512  # what torch and Python take for a tensor, apart from its values


def all_layers(cache: Cache) -> frozenset[int]:
    return frozenset(range(len(_layers(cache))))


def layers_by_token(cache: Cache, length: int) -> frozenset[int]:
    """Return the layers in which, at this length, token t still lies in slot t."""
    layers = enumerate(_layers(cache))
    return frozenset(
        n for n, s in layers if s._is_built_in() and s._by_slot() and s.can_trim(length)
    )


class Segment:
    """Some layers' slots from `start` to the row's length. It holds views until `copy`."""

    def __init__(self, cache: Cache, row: int, layers: Collection[int], start: int) -> None:
        cache._check_whole(row)
        self.start, states, slots = start, _layers(cache), slice(start, cache.length(row))
        self._slots = {n: [t[row, :, slots] for t in states[n]._by_slot()] for n in layers}
        self.size = _size([t for tensors in self._slots.values() for t in tensors])

    def copy(self) -> None:
        copies = iter(_copies([t for tensors in self._slots.values() for t in tensors]))
        self._slots = {n: [next(copies) for _ in views] for n, views in self._slots.items()}

    def write(self, states: Sequence[State], layers: Collection[int], stop: int) -> None:
        for layer in layers:
            for target, values in zip(states[layer]._by_slot(), self._slots[layer], strict=True):
                target[0, :, self.start : stop] = values[:, : stop - self.start]


class Snapshot:
    """Some layers' whole state in a row. It holds views until `copy`."""

    def __init__(self, cache: Cache, row: int, layers: Collection[int]) -> None:
        cache._check_whole(row)
        states, length = _layers(cache), cache.length(row)
        self.states = {n: states[n].used(length).map(lambda t: t[row : row + 1]) for n in layers}
        self.size = _size([t for state in self.states.values() for t in state.tensors()])

    def copy(self) -> None:
        copies = iter(_copies([t for state in self.states.values() for t in state.tensors()]))
        self.states = {n: state.map(lambda _: next(copies)) for n, state in self.states.items()}


def assemble(
    cache: Cache, ids: Sequence[int], segments: Sequence[Segment], snapshot: Snapshot | None
) -> None:
    """Fill an empty cache of one row with `ids`. Each segment counts up to the next one's start."""
    states, whole = _layers(cache), snapshot.states if snapshot else {}
    stops = [*(segment.start for segment in segments[1:]), len(ids)]
    with cache._writing({0}):
        for segment, stop in zip(segments, stops, strict=True):
            segment.write(states, all_layers(cache) - whole.keys(), stop)
        for layer, state in whole.items():
            states[layer].copy_row(0, state, 0, len(ids))
        cache._lengths[0], cache.histories[0] = len(ids), History([*ids])


def _layers(cache: Cache) -> list[State]:
    return [leaf for state in cache.layers for leaf in state._leaves() if leaf.tensors()]


def _size(tensors: Sequence[Tensor]) -> int:
    """Return the bytes that `_copies` will take."""
    size = sum(tensor.nbytes for tensor in tensors)
    return size + (-size % _HUGE_PAGE if size >= _OWN_PAGES else 0) + _TENSOR_BYTES * len(tensors)


def _copies(views: Sequence[Tensor]) -> list[Tensor]:
    if sum(view.nbytes for view in views) < _OWN_PAGES or not views[0].is_cpu:
        return [view.clone(memory_format=torch.contiguous_format) for view in views]
    targets = allocate([(view.shape, view.dtype) for view in views])
    return [target.copy_(view) for target, view in zip(targets, views, strict=True)]
