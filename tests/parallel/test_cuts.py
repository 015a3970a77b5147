"""Cuts and shares, for every rank at once and with no process group."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from boostr.models.parallel import Cut, Share, cuts, joined

RANKS, WIDTHS = st.integers(2, 8), st.sampled_from([1, 3, 32, 64, 80, 128])


@given(st.integers(8, 200_000), RANKS, WIDTHS)
def test_parts_tile_the_whole_and_are_balanced(count, size, width):
    parts = cuts.divided(count, size, width)
    assert len(parts) == size and all(parts)
    assert [part.start for part in parts] + [count] == [0] + [part.stop for part in parts]
    assert max(map(len, parts)) <= -(-count // size) * 9 / 8


@pytest.mark.parametrize(
    ("count", "size", "lengths"),
    [(11008, 2, [5632, 5376]), (768, 2, [384, 384]), (768, 4, [192] * 4), (40, 2, [20, 20])],
)
def test_widths_are_cut_at_whole_blocks(count, size, lengths):
    assert [*map(len, cuts.divided(count, size, 1))] == lengths


@given(st.integers(1, 9), st.integers(1, 8), RANKS, WIDTHS)
def test_every_head_is_on_one_rank_with_its_keys(groups, each, size, width):
    heads, keys = cuts.grouped(groups * each, groups, size, width)
    assume(all(heads))
    assert len(heads) == size
    assert [head for part in heads for head in part] == [*range(groups * each)]
    for own, shared in zip(heads, keys, strict=True):
        local = [shared[at // (len(own) // len(shared))] for at in range(len(own))]
        assert local == [head // each for head in own]


@given(st.integers(1, 5), st.integers(2, 6), RANKS, st.booleans(), st.booleans(), st.integers(0, 1))
def test_take_and_gather_round_trip(groups, each, size, interleaved, partial, dim):
    heads, keys = cuts.grouped(groups * each, groups, size, 1)
    assume(all(heads))
    q, k = (Cut(own[-1].stop, tuple((part,) for part in own), 0) for own in (heads, keys))
    cut = joined(q * 2, k * 3, q, groups=groups if interleaved else 1)
    whole = torch.randn(cut.total, 2).movedim(0, dim)
    ranges = ((range(cut.total),),) * size if partial else cut.all_ranges
    every = [
        Share(tuple(whole.shape), dim, ranges, SimpleNamespace(rank=rank, size=size), partial)
        for rank in range(size)
    ]
    parts = [share.take(whole) for share in every]
    assert [part.shape for part in parts] == [share.local_shape for share in every]
    assert every[0].overlaps == (groups < size and not partial)
    sums = [(t.movedim(dim, -1) / s.copies()).sum() for t, s in zip(parts, every, strict=True)]
    torch.testing.assert_close(sum(sums), whole.sum(), atol=1e-4, rtol=1e-4)

    def stacked(own, group):
        out = own.new_full((size, *own.shape), torch.nan)
        for padded, part in zip(out, parts, strict=True):
            padded.narrow(dim, 0, part.shape[dim]).copy_(part)
        return out

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(Share.gather.__globals__, "stacked", stacked)
        assert all(torch.equal(s.gather(t), whole) for t, s in zip(parts, every, strict=True))
