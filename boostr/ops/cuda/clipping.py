"""`fused_grad_unscale_clip`: for each dtype in the list, a launch to measure and one to scale."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from boostr.ops.autograd import modified
from boostr.ops.cuda.launch import launch
from boostr.ops.loss_scaling import listed, norm_and_factor

_PARTS = 64  # programs per tensor
TILING = {"BLOCK": 2048, "num_warps": 8}


def applies(grad: Tensor | Sequence[Tensor], *_: float, **__: bool) -> bool:
    return len({tensor.device for tensor in listed(grad)}) == 1


def unscale_clip(
    grad: Tensor | Sequence[Tensor], max_norm: float, loss_scale: float, *, inplace: bool
) -> tuple[Any, float, bool]:
    given = listed(grad)
    sources = [tensor.contiguous() for tensor in given]
    targets = sources if inplace else [torch.empty_like(tensor) for tensor in sources]
    groups: dict[torch.dtype, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for pair in zip(sources, targets, strict=True):
        groups[pair[0].dtype].append(pair)
    work, measures = [], []
    for pairs in groups.values():
        like = pairs[0][0].new_empty(1)  # tells the kernels the dtype
        rows = [[source.data_ptr(), target.data_ptr(), source.numel()] for source, target in pairs]
        table = torch.tensor(rows, device=like.device)
        grid = len(pairs), min(_PARTS, max(row[2] for row in rows) // TILING["BLOCK"] + 1)
        squares = like.new_empty(*grid, 2, dtype=torch.float64)
        launch(_measure, grid, like, table, squares, **TILING)
        measures.append(torch.stack([squares[..., 0].sum(1), squares[..., 1].amax(1)], 1))
        work.append((grid, like, table))
    ordered = [source for pairs in groups.values() for source, _ in pairs]
    norm, factor = norm_and_factor(ordered, torch.cat(measures).tolist(), max_norm, loss_scale)
    if factor != 1 or not inplace:
        wide = torch.full((1,), factor or 0.0, dtype=torch.float64, device=given[0].device)
        for grid, like, table in work:
            launch(_rescale, grid, like, table, wide, **TILING)
    if inplace:
        pairs = list(zip(given, targets, strict=True))
        targets = [modified(old) if old is new else old.copy_(new) for old, new in pairs]
    return targets[0] if isinstance(grad, Tensor) else targets, norm, factor is None


@triton.jit
def _entry(like: tl.tensor, table: tl.tensor) -> tl.tuple:
    """Return this program's source pointer, target pointer and element count."""
    row = table + tl.program_id(0) * 3
    return tl.load(row).to(like.dtype), tl.load(row + 1).to(like.dtype), tl.load(row + 2)


@triton.jit
def _measure(like: tl.tensor, table: tl.tensor, squares: tl.tensor, BLOCK: tl.constexpr) -> None:
    source, _, count = _entry(like, table)
    part, parts = tl.program_id(1).to(tl.int64), tl.num_programs(1).to(tl.int64)
    total, largest = tl.zeros([BLOCK], tl.float64), tl.zeros([BLOCK], tl.float64)
    for first in range(part * BLOCK, count, parts * BLOCK):
        index = first + tl.arange(0, BLOCK)
        values = tl.load(source + index, index < count, other=0.0).to(tl.float64)
        total, largest = total + values * values, tl.maximum(largest, values * values)
    place = squares + (tl.program_id(0) * parts + part) * 2
    tl.store(place, tl.sum(total))
    tl.store(place + 1, tl.max(largest))


@triton.jit
def _rescale(like: tl.tensor, table: tl.tensor, factor: tl.tensor, BLOCK: tl.constexpr) -> None:
    """A factor of 0 gives zeros, even for NaN."""
    source, target, count = _entry(like, table)
    part, parts = tl.program_id(1).to(tl.int64), tl.num_programs(1).to(tl.int64)
    by = tl.load(factor)
    for first in range(part * BLOCK, count, parts * BLOCK):
        index = first + tl.arange(0, BLOCK)
        values = tl.load(source + index, index < count, other=0.0).to(tl.float64)
        values = tl.where(by == 0, 0.0, values * by)
        if like.dtype.element_ty != tl.float64:
            values = values.to(tl.float32)
        tl.store(target + index, values, index < count)
