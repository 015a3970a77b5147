"""The smaller tiles that the kernels choose on a T4."""

import torch

from boostr import ops
from boostr.ops.cuda import ssd
from card import DEVICE, assert_like_reference


def test_the_scan_and_its_gradients_span_several_small_tiles(small_card):
    assert ssd.tile_for(DEVICE) == ssd.tile_for(DEVICE, backward=True) == 32
    x, dt = torch.randn(1, 70, 2, 40), torch.randn(1, 70, 2) - 2
    b, c = torch.randn(2, 1, 70, 1, 36)
    options = dict(d=torch.randn(2), initial_state=torch.randn(1, 2, 40, 36), chunk_size=64)
    options["seq_idx"] = (torch.arange(70)[None] > 40).long()
    assert_like_reference(ops.ssd_scan, x, dt, -torch.rand(2), b, c, trains=True, **options)
