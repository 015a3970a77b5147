"""Copied elements are counted once and take their owner's values, however a tensor is cut."""

from types import SimpleNamespace

import torch
from hypothesis import given
from hypothesis import strategies as st

from boostr.models.parallel import Share
from boostr.training.copies import Copies

SHAPE = 7, 9


class Sums:
    """Stands in for all ranks: a first round collects their terms, and a second gives the sum."""

    def __init__(self):
        self.total, self.is_complete = 0, False

    def all_reduce(self, tensor):
        if self.is_complete:
            tensor.copy_(self.total)
        else:
            self.total = self.total + tensor
        return lambda: None


@given(st.data(), st.integers(2, 4), st.integers(1, 3), st.integers(0, 1))
def test_any_overlapping_shares_under_any_shards(data, size, shards, dim):
    indices = st.lists(st.integers(0, SHAPE[dim] - 1), min_size=1, unique=True)
    held = [data.draw(indices) for _ in range(size - 1)]
    ranges = (*(tuple(range(i, i + 1) for i in own) for own in held), (range(SHAPE[dim]),))
    whole, comm, every = torch.rand(SHAPE) + 1, Sums(), []
    owners = whole.clone()
    for rank in reversed(range(size)):  # each rank's values are its own multiple of the whole's
        group = SimpleNamespace(rank=rank, size=size)
        share = Share(SHAPE, dim, ranges, group)
        own = torch.tensor([i for part in share.ranges for i in part])
        owners.index_copy_(dim, own, share.take(whole * 2**rank))
        rows = -(-share.local_shape[0] // shards)
        for first in range(0, shards * rows, rows):
            copies = Copies({"w": SHAPE}, {"w": share}, group, comm, {"w": first})
            tensors = {"w": share.take(whole * 2**rank)[first : first + rows]}
            every.append((copies, tensors, share, slice(first, first + rows)))
    for copies, tensors, *_ in every:
        copies.keep_owned(tensors)
    assert sum(tensors["w"].count_nonzero() for _, tensors, *_ in every) == whole.numel()
    for copies, tensors, *_ in every:
        copies.equalize({"w": tensors["w"].clone()})
    comm.is_complete = True
    for copies, tensors, share, rows in every:
        copies.equalize(tensors)
        assert tensors["w"].equal(share.take(owners)[rows])
