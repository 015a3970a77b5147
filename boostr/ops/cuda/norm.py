"""RMSNorm, its gated forms and LayerNorm. M rows, G groups, D a group's width."""

from collections.abc import Collection
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from boostr.ops.arguments import as_rows
from boostr.ops.cuda.language import at, read, silu, silu_slope, wait
from boostr.ops.cuda.launch import blocks, launch, view

_SUMMED_ROWS = 128  # per program, for the weight's gradient


def forward(x: Tensor, weight: Tensor, eps: float, *, offset: float) -> Tensor:
    return gated_forward(x, None, weight, eps, groups=1, offset=offset)


def backward(
    grad: Tensor, needs: Collection[str], x: Tensor, weight: Tensor, eps: float, *, offset: float
) -> dict[str, Tensor | None]:
    return gated_backward(grad, needs, x, None, weight, eps, groups=1, offset=offset)


def gated_forward(
    x: Tensor, gate: Tensor | None, weight: Tensor, eps: float, *, groups: int, offset: float = 0.0
) -> Tensor:
    out = x.new_empty(x.shape, dtype=torch.result_type(x, weight))
    width = x.shape[-1] // groups
    launch(
        _normalize, (x.numel() // width,), *_grouped(groups, out, x, gate, weight),
        groups, width, float(eps), float(offset), **_tiling(width),
    )  # fmt: skip
    return out


def post_gated_forward(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _normalized_then(x, weight, gate, None, eps)


def layer_forward(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return _normalized_then(x, weight, None, bias, eps)


def post_gated_backward(
    grad: Tensor, needs: Collection[str], x: Tensor, gate: Tensor, weight: Tensor, eps: float
) -> dict[str, Tensor | None]:
    return _then_backward(grad, needs, x, gate, weight, eps)


def layer_backward(
    grad: Tensor, needs: Collection[str], x: Tensor, weight: Tensor, bias: Tensor, eps: float
) -> dict[str, Tensor | None]:
    found = _then_backward(grad, needs, x, None, weight, eps)
    if "bias" in needs:
        found["bias"] = as_rows(grad).sum(0, dtype=torch.float32)
    return found


def _normalized_then(
    x: Tensor, weight: Tensor, gate: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    out, width = x.new_empty(x.shape, dtype=torch.result_type(x, weight)), x.shape[-1]
    launch(
        _normalize_then, (x.numel() // width,), *_grouped(1, out, x, weight, gate, bias),
        width, float(eps), **_tiling(width),
    )  # fmt: skip
    return out


def _then_backward(
    grad: Tensor, needs: Collection[str], x: Tensor, gate: Tensor | None, weight: Tensor, eps: float
) -> dict[str, Tensor | None]:
    """Without a gate, this is LayerNorm."""
    rows, width = x.numel() // x.shape[-1], x.shape[-1]
    d_x, d_gate = x.new_empty(x.shape), None if gate is None else gate.new_empty(x.shape)
    factors = x.new_empty(rows, dtype=torch.float32)
    means = torch.empty_like(factors) if gate is None else None
    inputs = _grouped(1, grad, x, gate, weight)
    launch(
        _then_gradients, (rows,), factors, means, *_grouped(1, d_x, d_gate), *inputs,
        width, float(eps), **_tiling(width),
    )  # fmt: skip
    d_weight = _summed(factors, means, inputs[:3], 1, width) if "weight" in needs else None
    return {"x": d_x, "gate": d_gate, "weight": d_weight}


def gated_backward(
    grad: Tensor, needs: Collection[str], *args: Any, groups: int, offset: float = 0.0
) -> dict[str, Tensor | None]:
    x, gate, weight, eps = args
    rows, width = x.numel() // x.shape[-1], x.shape[-1] // groups
    d_x, d_gate = x.new_empty(x.shape), None if gate is None else gate.new_empty(x.shape)
    factors = x.new_empty(rows * groups, dtype=torch.float32)
    inputs = _grouped(groups, grad, x, gate, weight)
    launch(
        _input_gradients, (rows * groups,), factors, *_grouped(groups, d_x, d_gate), *inputs,
        groups, width, float(eps), float(offset), **_tiling(width),
    )  # fmt: skip
    d_weight = _summed(factors, None, inputs[:3], groups, width) if "weight" in needs else None
    return {"x": d_x, "gate": d_gate, "weight": d_weight}


def _summed(
    factors: Tensor, means: Tensor | None, inputs: list[object], groups: int, width: int
) -> Tensor:
    """Return the weight's gradient. `inputs` are the output's gradient, x and the gate."""
    rows = len(factors) // groups
    parts = factors.new_empty(blocks(rows, _SUMMED_ROWS), groups, width)
    launch(
        _weight_gradient, (len(parts) * groups, blocks(width, 128)), view(parts), factors, means,
        *inputs, rows, groups, width, ROWS=_SUMMED_ROWS, COLUMNS=128,
    )  # fmt: skip
    return parts.sum(0).flatten()


def _grouped(groups: int, *tensors: Tensor | None) -> list[object]:
    """View each tensor as [M, G, D]."""
    return [t if t is None else view(t.reshape(-1, groups, t.shape[-1] // groups)) for t in tensors]


def _tiling(width: int) -> dict[str, int]:
    if width <= 256:  # one head
        return {"COLUMNS": 256, "num_warps": 1}
    return {"COLUMNS": 1024, "num_warps": 4} if width <= 2048 else {"COLUMNS": 4096, "num_warps": 8}


@triton.jit
def _gated(x: tl.tuple, gate: tl.tuple, place: tl.tuple, live: tl.tensor) -> tl.tensor:
    values = read(x, place, live)
    if gate is not None:
        values *= silu(read(gate, place, live))
    return values


@triton.jit
def _mean(x: tl.tuple, row: tl.tensor, width: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    sums = tl.zeros([COLUMNS], tl.float32)
    for first in range(0, width, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        sums += read(x, (row, 0, column), column < width)
    return tl.sum(sums) / width


@triton.jit
def _normalize(
    out: tl.tuple,
    x: tl.tuple,
    gate: tl.tuple,
    weight: tl.tuple,
    groups: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    COLUMNS: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    wait(HOPPER)
    row, group = tl.program_id(0) // groups, tl.program_id(0) % groups
    squares = tl.zeros([COLUMNS], tl.float32)
    for first in range(0, width, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        values = _gated(x, gate, (row, group, column), column < width)
        squares += values * values
    factor = tl.rsqrt(tl.sum(squares) / width + eps)
    for first in range(0, width, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        place, live = (row, group, column), column < width
        unit = _gated(x, gate, place, live) * factor
        rounded = unit.to(x[0].dtype.element_ty)  # as the reference does, without an offset
        unit = tl.where(offset == 0, rounded, unit)
        tl.store(at(out, place), unit * (read(weight, (0, group, column), live) + offset), live)


@triton.jit
def _normalize_then(
    out: tl.tuple,
    x: tl.tuple,
    weight: tl.tuple,
    gate: tl.tuple,
    bias: tl.tuple,
    width: tl.tensor,
    eps: tl.tensor,
    COLUMNS: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """Normalise a row and then gate it. With a bias, this is LayerNorm, which first centres it."""
    wait(HOPPER)
    row, mean = tl.program_id(0), 0.0
    if bias is not None:
        mean = _mean(x, row, width, COLUMNS)
    squares = tl.zeros([COLUMNS], tl.float32)
    for first in range(0, width, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        values = tl.where(column < width, read(x, (row, 0, column), column < width) - mean, 0.0)
        squares += values * values
    factor = tl.rsqrt(tl.sum(squares) / width + eps)
    for first in range(0, width, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        place, live = (row, 0, column), column < width
        values = (read(x, place, live) - mean) * factor * read(weight, (0, 0, column), live)
        if gate is not None:
            values *= silu(read(gate, place, live))
        if bias is not None:
            values += read(bias, (0, 0, column), live)
        tl.store(at(out, place), values, live)


@triton.jit
def _input_gradients(
    factors: tl.tensor,
    d_x: tl.tuple,
    d_gate: tl.tuple,
    grad: tl.tuple,
    x: tl.tuple,
    gate: tl.tuple,
    weight: tl.tuple,
    groups: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    row, group = tl.program_id(0) // groups, tl.program_id(0) % groups
    squares, products = tl.zeros([COLUMNS], tl.float32), tl.zeros([COLUMNS], tl.float32)
    for first in range(0, width, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        place, live = (row, group, column), column < width
        values = _gated(x, gate, place, live)
        squares += values * values
        gains = read(weight, (0, group, column), live) + offset
        products += values * read(grad, place, live) * gains
    factor = tl.rsqrt(tl.sum(squares) / width + eps)
    along = tl.sum(products) * factor * factor / width  # the component parallel to the row
    tl.store(factors + tl.program_id(0), factor)
    for first in range(0, width, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        place, live = (row, group, column), column < width
        d_unit = read(grad, place, live) * (read(weight, (0, group, column), live) + offset)
        d_values = (d_unit - _gated(x, gate, place, live) * along) * factor
        if gate is not None:
            gates = read(gate, place, live)
            tl.store(at(d_gate, place), d_values * read(x, place, live) * silu_slope(gates), live)
            d_values *= silu(gates)
        tl.store(at(d_x, place), d_values, live)


@triton.jit
def _then_gradients(
    factors: tl.tensor,
    means: tl.tensor,
    d_x: tl.tuple,
    d_gate: tl.tuple,
    grad: tl.tuple,
    x: tl.tuple,
    gate: tl.tuple,
    weight: tl.tuple,
    width: tl.tensor,
    eps: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    """The input gradients of `_normalize_then`. With `means`, the rows are centred."""
    row, mean = tl.program_id(0), 0.0
    if means is not None:
        mean = _mean(x, row, width, COLUMNS)
        tl.store(means + row, mean)
    squares, products = tl.zeros([COLUMNS], tl.float32), tl.zeros([COLUMNS], tl.float32)
    sums = tl.zeros([COLUMNS], tl.float32)
    for first in range(0, width, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        place, live = (row, 0, column), column < width
        values = tl.where(live, read(x, place, live) - mean, 0.0)
        d_unit = _gated(grad, gate, place, live) * read(weight, (0, 0, column), live)
        squares += values * values
        products += values * d_unit
        sums += d_unit
    factor = tl.rsqrt(tl.sum(squares) / width + eps)
    along = tl.sum(products) * factor * factor / width  # the component parallel to the row
    shift = 0.0 if means is None else tl.sum(sums) / width
    tl.store(factors + row, factor)
    for first in range(0, width, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        place, live = (row, 0, column), column < width
        values = read(x, place, live) - mean
        d_unit = read(grad, place, live) * read(weight, (0, 0, column), live)
        if gate is not None:
            gates = read(gate, place, live)
            tl.store(at(d_gate, place), d_unit * values * factor * silu_slope(gates), live)
            d_unit *= silu(gates)
        tl.store(at(d_x, place), (d_unit - shift - values * along) * factor, live)


@triton.jit(do_not_specialize=["rows"])
def _weight_gradient(
    parts: tl.tuple,
    factors: tl.tensor,
    means: tl.tensor,
    grad: tl.tuple,
    x: tl.tuple,
    gate: tl.tuple,
    rows: tl.tensor,
    groups: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    part, group = tl.program_id(0) // groups, tl.program_id(0) % groups
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros([32, COLUMNS], tl.float32)
    for first in range(part * ROWS, tl.minimum(part * ROWS + ROWS, rows), 32):
        row = first + tl.arange(0, 32)[:, None]
        place, live = (row, group, column[None, :]), (row < rows) & (column[None, :] < width)
        factor = tl.load(factors + row * groups + group, row < rows, other=0.0)
        values = _gated(x, gate, place, live)
        if means is not None:
            values -= tl.load(means + row, row < rows, other=0.0)
        sums += read(grad, place, live) * values * factor
    tl.store(at(parts, (part, group, column)), tl.sum(sums, 0), column < width)
