"""Checks indices inside a compiled graph, whose own check would end the process."""

import torch
from torch import Tensor

from boostr.ops.arguments import check_range


@torch.library.custom_op("boostr::in_range", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def in_range(arg: str, indices: Tensor, low: int, high: int) -> Tensor:
    """Return a copy of the indices, so that whatever reads them runs after the check."""
    check_range(arg, indices, low, high, wait=True)
    return indices.clone()


@in_range.register_fake
def _(arg: str, indices: Tensor, low: int, high: int) -> Tensor:
    return torch.empty_like(indices)
