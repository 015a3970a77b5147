"""The elements of a split model's tensors that several ranks hold, such as a norm's weight.

Their gradients and updates are equal on those ranks only up to rounding, as a kernel or a
collective may add in another order on each. So the first holder *owns* an element. It alone counts
the gradient and takes the update, and sends the new value to the others. A gather also takes the
first holder's values, so the others' optimiser state is never read.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from boostr.models.parallel import Share
from boostr.runtime.team import Team
from boostr.training.communicators import Communicator

_BUCKET_ELEMENTS = 1 << 24


@dataclass(frozen=True)
class _Slab:
    """A range of one tensor, along `dim`, that has several holders."""

    name: str
    shape: tuple[int, ...]
    dim: int
    start: int | None  # where it lies in this rank's share, if at all
    is_owned: bool  # by this rank


class Copies:
    """Finds the copied elements of the tensors with these whole `shapes`.

    Args:
        group: The ranks that the model is split over.
        comm: That group, or all ranks if FSDP2 shards each share further.
        first_rows: With FSDP2, the row of each share at which this rank's shard starts.
    """

    def __init__(
        self,
        shapes: Mapping[str, tuple[int, ...]],
        shares: Mapping[str, Share],
        group: Team,
        comm: Communicator,
        first_rows: Mapping[str, int] | None = None,
    ) -> None:
        self._comm, self._first_rows = comm, first_rows or {}
        self._buckets: list[list[_Slab]] = []
        room = 0
        for name, shape in shapes.items():
            for slab in _slabs(name, shape or (1,), shares.get(name), group):
                if (size := math.prod(slab.shape)) > room or not self._buckets:
                    self._buckets.append([])
                    room = _BUCKET_ELEMENTS
                self._buckets[-1].append(slab)
                room -= size

    def keep_owned(self, tensors: Mapping[str, Tensor]) -> None:
        """Set to zero what this rank holds but does not own, so that a sum counts it once."""
        for slab in (slab for bucket in self._buckets for slab in bucket):
            if slab.start is not None and not slab.is_owned:
                self._held(slab, slab.start, tensors)[0].zero_()

    def equalize(self, tensors: Mapping[str, Tensor]) -> None:
        """Overwrite each copy with its owner's values. Every rank must call this."""
        for bucket in self._buckets:
            sizes = [math.prod(slab.shape) for slab in bucket]
            widest = max((tensors[slab.name] for slab in bucket), key=lambda t: t.itemsize)
            flat, pairs = widest.new_zeros(sum(sizes)), []
            for slab, part in zip(bucket, flat.split(sizes), strict=True):
                if slab.start is not None:
                    held, rows = self._held(slab, slab.start, tensors)
                    pairs.append((held, sent := part.view(slab.shape)[rows]))
                    if slab.is_owned:
                        sent.copy_(held)
            self._comm.all_reduce(flat)()  # exact, since all other ranks add zeros
            for held, received in pairs:
                held.copy_(received)

    def _held(self, slab: _Slab, start: int, tensors: Mapping[str, Tensor]) -> tuple[Tensor, slice]:
        """Return this rank's view of a slab, and the rows of the slab that it covers."""
        tensor, first = torch.atleast_1d(tensors[slab.name]), self._first_rows.get(slab.name, 0)
        length = slab.shape[slab.dim]
        if slab.dim:
            return tensor.narrow(slab.dim, start, length), slice(first, first + len(tensor))
        low = max(start, first)
        high = max(min(start + length, first + len(tensor)), low)
        return tensor[low - first : high - first], slice(low - start, high - start)


def _slabs(name: str, shape: tuple[int, ...], share: Share | None, group: Team) -> Iterator[_Slab]:
    if group.size == 1 or (share and not share.overlaps):
        return
    dim = share.dim if share else 0
    all_ranges = share.all_ranges if share else ((range(shape[0]),),) * group.size
    parts = [  # each with its rank, and its start in that rank's share
        (part, rank, at)
        for rank, ranges in enumerate(all_ranges)
        for part, at in zip(ranges, accumulate(map(len, ranges), initial=0), strict=False)
    ]
    edges = sorted({edge for part, _, _ in parts for edge in (part.start, part.stop)})
    for low, high in pairwise(edges):
        starts = {rank: at + low - part.start for part, rank, at in parts if low in part}
        if len(starts) > 1:
            size = *shape[:dim], high - low, *shape[dim + 1 :]
            yield _Slab(name, size, dim, starts.get(group.rank), min(starts) == group.rank)
