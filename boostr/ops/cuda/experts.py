"""The experts' projections, for weights in any format. `ops/experts.py` has the shapes.

A pair is a token and one of its choices. With few pairs, each is a one-row product. With many, they
are sorted by expert and multiplied in tiles on the tensor cores. Nothing synchronises with the
host, so an expert that is out of range gives NaN.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from boostr.ops.cuda import one_row
from boostr.ops.cuda.codes import is_integer
from boostr.ops.cuda.language import at, dot, read
from boostr.ops.cuda.launch import block_for, blocks, lacks_tensor_cores, launch, view
from boostr.ops.cuda.one_row import row_terms
from boostr.ops.cuda.row_sums import load_step, row_sums
from boostr.ops.cuda.weights import Weight, dequantized
from boostr.ops.experts import by_choice
from boostr.ops.fp8 import Granularity, asked_block

# Like those in `weights`, for stacks. A stack's `shape` is one expert's, and its `bias` is [E, N].


def of_floats(weight: Tensor) -> Weight:
    _, outputs, width = weight.shape
    return Weight(weight.contiguous(), None, None, (outputs, width), (outputs, width))


def of_fp8(q: Tensor, scale: Tensor, *, granularity: Granularity) -> Weight:
    block = asked_block(q.shape[1:], granularity)
    return Weight(q.contiguous(), scale.contiguous(), None, (q.shape[1], q.shape[2]), block)


def path(experts: Tensor, stack: Weight) -> Callable[[Tensor, Tensor, Weight], Tensor]:
    """Choose the kernel. With no more pairs than experts, few pairs would share a tile."""
    return _by_pair if experts.numel() <= len(stack.values) and one_row.takes(stack) else _by_expert


def gradients(
    grad: Tensor, needs: Collection[str], x: Tensor, experts: Tensor, stack: Weight
) -> dict[str, Tensor | None]:
    found: dict[str, Tensor | None] = dict.fromkeys(needs)
    if "x" in needs:
        d_x = _by_expert(grad, experts, stack, backward=True)
        found["x"] = d_x if x.dim() == 3 else d_x.sum(1)
    if "weight" in needs:
        found["weight"] = d_weight = torch.empty_like(stack.values)
        tile = _tile_for(stack)
        grid = len(d_weight), *(blocks(size, tile) for size in stack.shape)
        launch(
            _weight_gradient, grid, *map(view, (d_weight, grad, by_choice(x, experts))),
            *_sorted(experts, len(d_weight)), experts.shape[1], *stack.shape, TILE=tile,
        )  # fmt: skip
    return found


def _tile_for(stack: Weight) -> int:
    return 32 if lacks_tensor_cores(stack.values.device) or stack.needs_small_tiles else 64


def _parts(stack: Weight) -> tuple[Any, ...]:
    """Return the values, the scales, and the stride of each from one expert to the next."""
    scales = stack.values if stack.scales is None else stack.scales
    return stack.stored, stack.stored_scales, stack.values[0].numel(), scales[0].numel()


def _by_pair(x: Tensor, experts: Tensor, stack: Weight) -> Tensor:
    out = x.new_empty(*experts.shape, stack.shape[0])
    rows, warps, *_ = one_row.tiling(stack, paired=False, normed=True)
    launch(
        _project_pair, (experts.numel() * blocks(stack.shape[0], rows),), out,
        view(by_choice(x.contiguous(), experts)), view(experts), _parts(stack), view(stack.bias),
        len(stack.values), experts.shape[1], *stack.shape, stack.block[0],
        ROWS=rows, THREADS=32 * warps, num_warps=warps, **stack.constants(),
    )  # fmt: skip
    return out


def _sorted(experts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the pairs sorted by expert, and the E + 1 boundaries between the experts."""
    chosen, pairs = experts.flatten().clamp(0, count - 1).sort(stable=True)
    edges = torch.arange(count + 1, dtype=chosen.dtype, device=chosen.device)
    return pairs, torch.searchsorted(chosen, edges)


def _by_expert(x: Tensor, experts: Tensor, stack: Weight, *, backward: bool = False) -> Tensor:
    """With `backward`, x has the outputs' width, and is multiplied by untransposed weights."""
    count, out = len(stack.values), x.new_empty(*experts.shape, stack.shape[backward])
    tile = _tile_for(stack)
    grid = experts.numel() // tile + min(count, experts.numel()), blocks(out.shape[2], tile)
    launch(
        _project_sorted, grid, *map(view, (out, by_choice(x, experts), experts)), _parts(stack),
        view(None if backward else stack.bias), *_sorted(experts, count),
        count, experts.shape[1], *stack.shape, stack.block[0],
        BACKWARD=backward, TILE=tile, EXPERTS=block_for(count, 32), **stack.constants(),
    )  # fmt: skip
    return out


@triton.jit
def _of_expert(stack: tl.tuple, expert: tl.tensor) -> tl.tuple:
    expert = expert.to(tl.int64)
    values = stack[0] + expert * stack[2]
    return values, values if stack[1] is None else stack[1] + expert * stack[3]


@triton.jit
def _project_pair(
    out: tl.tensor,
    x: tl.tuple,
    experts: tl.tuple,
    stack: tl.tuple,
    bias: tl.tuple,
    count: tl.tensor,
    choices: tl.tensor,
    outputs: tl.tensor,
    width: tl.tensor,
    height: tl.tensor,
    ROWS: tl.constexpr,
    THREADS: tl.constexpr,
    FORMAT: tl.constexpr,
    SPAN: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    BY_ROW: tl.constexpr = FORMAT != "float" and not is_integer(FORMAT) and SPAN == 0
    DTYPE: tl.constexpr = out.dtype.element_ty
    parts = (outputs + ROWS - 1) // ROWS
    pair, first = tl.program_id(0) // parts, tl.program_id(0) % parts * ROWS
    place, row = (pair // choices, pair % choices), first + tl.arange(0, ROWS)
    expert = tl.load(at(experts, place))
    known = (expert >= 0) & (expert < count)
    values, scales = _of_expert(stack, tl.where(known, expert, 0))
    weight = (values, scales, None, out, outputs, height)
    loaded = load_step(weight, first, 0, width, ROWS, 8 * THREADS, FORMAT, SPAN, "")
    sums, _, _ = row_sums(
        (at(x, place), None, None, None), weight, weight, (loaded, loaded), first, width,
        DTYPE, False, ROWS, 8 * THREADS, FORMAT, SPAN, NATIVE, "",
    )  # fmt: skip
    factors, _bias = row_terms(weight, row, BY_ROW, False)
    sums *= factors
    if bias is not None:
        sums += read(bias, (expert, row), known & (row < outputs))
    sums = tl.where(known, sums, float("nan"))
    tl.store(out + pair.to(tl.int64) * outputs + row, sums, row < outputs)


@triton.jit
def _project_sorted(
    out: tl.tuple,
    x: tl.tuple,
    experts: tl.tuple,
    stack: tl.tuple,
    bias: tl.tuple,
    pairs: tl.tensor,
    starts: tl.tensor,
    count: tl.tensor,
    choices: tl.tensor,
    outputs: tl.tensor,
    width: tl.tensor,
    height: tl.tensor,
    BACKWARD: tl.constexpr,
    TILE: tl.constexpr,
    EXPERTS: tl.constexpr,
    FORMAT: tl.constexpr,
    SPAN: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    """Each program takes up to TILE pairs of one expert. Surplus programs do nothing."""
    index, lane = tl.arange(0, EXPERTS), tl.arange(0, TILE)
    sizes = tl.load(starts + index + 1, index < count, other=0)
    programs = (sizes - tl.load(starts + index, index < count, other=0) + TILE - 1) // TILE
    passed = tl.cumsum(programs, 0) <= tl.program_id(0)
    expert = tl.sum(passed.to(tl.int32))
    if expert < count:
        turn = tl.program_id(0) - tl.sum(tl.where(passed, programs, 0))
        place = tl.load(starts + expert) + turn * TILE + lane[:, None]
        live = place < tl.load(starts + expert + 1)
        pair = tl.load(pairs + place, live, other=0)
        token, choice, own = pair // choices, pair % choices, tl.program_id(1) * TILE
        values, scales = _of_expert(stack, expert)
        depth, made = (outputs, width) if BACKWARD else (width, outputs)
        sums = tl.zeros([TILE, TILE], tl.float32)
        for first in range(0, depth, TILE):
            k = first + lane[None, :]
            inputs = tl.load(at(x, (token, choice, k)), live & (k < depth), other=0.0)
            row, left = (first if BACKWARD else own) + lane[:, None], own if BACKWARD else first
            if FORMAT == "float":
                inside = (row < outputs) & (left + lane[None, :] < width)
                tile = tl.load(
                    values + row.to(tl.int64) * width + left + lane[None, :], inside, other=0.0
                )
            else:
                tile = dequantized(
                    values, scales, row, row < outputs, left, width, height,
                    TILE, FORMAT, SPAN, NATIVE,
                ).to(inputs.dtype)  # fmt: skip
            sums = dot(inputs, tile if BACKWARD else tl.trans(tile), sums)
        known = tl.load(at(experts, (token, choice)), live, other=0) == expert
        column = own + lane[None, :]
        if bias is not None:
            sums += read(bias, (expert, column), column < made)
        sums = tl.where(known, sums, float("nan"))
        tl.store(at(out, (token, choice, column)), sums, live & (column < made))


@triton.jit
def _weight_gradient(
    d_weight: tl.tuple,
    grad: tl.tuple,
    x: tl.tuple,
    pairs: tl.tensor,
    starts: tl.tensor,
    choices: tl.tensor,
    outputs: tl.tensor,
    width: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    expert, lane = tl.program_id(0), tl.arange(0, TILE)
    row, column = tl.program_id(1) * TILE + lane, tl.program_id(2) * TILE + lane[None, :]
    sums, end = tl.zeros([TILE, TILE], tl.float32), tl.load(starts + expert + 1)
    for first in range(tl.load(starts + expert), end, TILE):
        live = first + lane[:, None] < end
        pair = tl.load(pairs + first + lane[:, None], live, other=0)
        token, choice, output = pair // choices, pair % choices, row[None, :]
        d_out = tl.load(at(grad, (token, choice, output)), live & (output < outputs), other=0.0)
        inputs = tl.load(at(x, (token, choice, column)), live & (column < width), other=0.0)
        sums = dot(tl.trans(d_out), inputs, sums)
    inside = (row[:, None] < outputs) & (column < width)
    tl.store(at(d_weight, (expert, row[:, None], column)), sums, inside)
