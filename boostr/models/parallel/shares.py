"""A rank's part of a tensor."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from boostr.models.parallel.cuts import Ranges
from boostr.ops.collectives import Group, broadcast, stacked

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor, Placement


@dataclass(frozen=True)
class Share:
    """Which part of a tensor each rank holds. Parts may differ in size, and may overlap.

    Args:
        shape: Of the whole tensor.
        all_ranges: For each rank, its indices along `dim`, in the order that it holds them.
        partial: The tensor is the sum of the ranks' tensors: the first holds it, and the others
            hold zeros. That is how a bias before an all-reduce is added only once.
    """

    shape: tuple[int, ...]
    dim: int
    all_ranges: tuple[Ranges, ...]
    group: Group = field(compare=False)
    partial: bool = False

    @property
    def ranges(self) -> Ranges:
        return self.all_ranges[self.group.rank]

    @property
    def local_shape(self) -> tuple[int, ...]:
        return self._with_length(sum(map(len, self.ranges)))

    @property
    def overlaps(self) -> bool:
        """Whether some index is copied on several ranks."""
        return not self.partial and sum(self.lengths) > self.shape[self.dim]

    @property
    def placement(self) -> "Placement":
        """That of `as_dtensor`. `Shard` can only describe the cut that `torch.chunk` makes."""
        from torch.distributed.tensor import Partial, Replicate, Shard

        whole = range(self.shape[self.dim])
        size = -(-len(whole) // self.group.size)
        if self.all_ranges == tuple((whole[at * size :][:size],) for at in range(self.group.size)):
            return Shard(self.dim)
        is_copied = not self.partial and set(self.all_ranges) == {(whole,)}
        return Replicate() if is_copied else Partial()

    def along(self, shape: Sequence[int], dim: int) -> "Share":
        """Return the same cut for another tensor, whose dimension `dim` is as long."""
        if shape[dim] != self.shape[self.dim]:
            raise ValueError(f"dimension {dim} of {list(shape)} is not {self.shape[self.dim]} long")
        return replace(self, shape=tuple(shape), dim=dim % len(shape))

    def copies(self) -> Tensor:
        """Return how many ranks hold each of this rank's indices along `dim`."""
        own = _indices(self.ranges)
        return torch.ones_like(own) if self.partial else self._counts[own]

    def take(self, whole: Tensor) -> Tensor:
        """Return a copy of this rank's part."""
        _check_shape("the whole tensor", whole, self.shape)
        if self.partial and self.group.rank:
            return whole.new_zeros(self.shape)
        parts = [whole.narrow(self.dim, part.start, len(part)) for part in self.ranges]
        return torch.cat(parts, self.dim).contiguous()

    def gather(self, local: Tensor) -> Tensor:
        """Return the whole tensor. Every rank of the group must call this with its part."""
        _check_shape("this rank's part", local, self.local_shape)
        padded = local.new_empty(self._with_length(max(self.lengths)))
        padded.narrow(self.dim, 0, local.shape[self.dim]).copy_(local.detach())
        parts, whole = stacked(padded, self.group), local.new_empty(self.shape)
        for rank in reversed(range(self.group.size)):  # so that the first holder's values stay
            self._put(whole, parts[rank], rank)
        return whole

    def gather_on_host(self, local: Tensor) -> Tensor | None:
        """As `gather`, but only the first rank gets the tensor, on its CPU.

        The parts are sent one at a time, so a device needs room for just one more of them.
        """
        _check_shape("this rank's part", local, self.local_shape)
        whole = None if self.group.rank else local.new_empty(self.shape, device="cpu")
        for rank in reversed(range(self.group.size)):
            is_own, shape = rank == self.group.rank, self._with_length(self.lengths[rank])
            part = local.detach().contiguous() if is_own else local.new_empty(shape)
            if rank:
                broadcast(part, rank, self.group)
            if whole is not None:
                self._put(whole, part, rank)
            del part
        return whole

    def as_dtensor(self, local: Tensor) -> "DTensor":
        """Return the whole tensor as a DTensor over the group, without communicating."""
        from torch.distributed.tensor import DTensor

        _check_shape("this rank's part", local, self.local_shape)
        mesh, placement = self.group.mesh, self.placement
        if placement.is_partial():
            self._put(whole := local.new_zeros(self.shape), local, self.group.rank)
            for ranges in self.all_ranges[: self.group.rank]:
                for part in ranges:
                    whole.narrow(self.dim, part.start, len(part)).zero_()
            local = whole
        like = torch.empty(self.shape, device="meta")
        mesh = mesh["tp"] if mesh.ndim > 1 else mesh
        return DTensor.from_local(local, mesh, [placement], shape=like.shape, stride=like.stride())

    @cached_property
    def copied(self) -> tuple[Tensor, Tensor, int]:
        """This rank's places of the copied indices, their places among all such, and how many."""
        is_copied, own = self._counts > 1, _indices(self.ranges)
        places = is_copied[own].nonzero()[:, 0]
        return places, is_copied.cumsum(0)[own[places]] - 1, int(is_copied.sum())

    @cached_property
    def _counts(self) -> Tensor:
        return torch.cat([*map(_indices, self.all_ranges)]).bincount()

    @property
    def lengths(self) -> list[int]:
        return [sum(map(len, ranges)) for ranges in self.all_ranges]

    def _with_length(self, length: int) -> tuple[int, ...]:
        return *self.shape[: self.dim], length, *self.shape[self.dim + 1 :]

    def _put(self, whole: Tensor, local: Tensor, rank: int) -> None:
        at = 0
        for part in self.all_ranges[rank]:
            values = local.narrow(self.dim, at, len(part))
            whole.narrow(self.dim, part.start, len(part)).copy_(values)
            at += len(part)


def _indices(ranges: Ranges) -> Tensor:
    return torch.cat([torch.arange(part.start, part.stop, device="cpu") for part in ranges])


def _check_shape(what: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{what} must have the shape {list(shape)}, not {list(tensor.shape)}")
