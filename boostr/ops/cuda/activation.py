"""SwiGLU, GEGLU and the clamped SwiGLU."""

from collections.abc import Collection

import torch
import triton
import triton.language as tl
from torch import Tensor

from boostr.ops.arguments import as_rows
from boostr.ops.cuda.language import at, limited, read, sigmoid, silu_slope
from boostr.ops.cuda.launch import blocks, launch, view

_COLUMNS = 2048


def forward(gate: Tensor, up: Tensor, *, gelu: bool = False) -> Tensor:
    out = gate.new_empty(gate.shape, dtype=torch.result_type(gate, up))
    _over_rows(_gated, out, gate, up, GELU=gelu)
    return out


def backward(
    grad: Tensor, needs: Collection[str], gate: Tensor, up: Tensor, *, gelu: bool = False
) -> dict[str, Tensor]:
    d_gate, d_up = gate.new_empty(gate.shape), up.new_empty(up.shape)
    _over_rows(_gradients, d_gate, d_up, grad, gate, up, GELU=gelu)
    return {"gate": d_gate, "up": d_up}


def clamped(gate_up: Tensor, *, alpha: float, limit: float) -> Tensor:
    out = gate_up.new_empty(*gate_up.shape[:-1], gate_up.shape[-1] // 2)
    halves = gate_up[..., ::2], gate_up[..., 1::2]
    _over_rows(_clamped, out, *halves, alpha=float(alpha), limit=float(limit))
    return out


def clamped_backward(
    grad: Tensor, needs: Collection[str], gate_up: Tensor, *, alpha: float, limit: float
) -> dict[str, Tensor]:
    d_gate_up = gate_up.new_empty(gate_up.shape)
    _over_rows(_clamped_gradients, d_gate_up, grad, gate_up, alpha=float(alpha), limit=float(limit))
    return {"gate_up": d_gate_up}


def _over_rows(kernel: object, *tensors: Tensor, **options: object) -> None:
    width = tensors[0].shape[-1]
    grid = (tensors[0].numel() // width * blocks(width, _COLUMNS),)
    launch(kernel, grid, *(view(as_rows(t)) for t in tensors), width, COLUMNS=_COLUMNS, **options)


@triton.jit
def _own_part(width: tl.tensor, COLUMNS: tl.constexpr) -> tl.tuple:
    parts = (width + COLUMNS - 1) // COLUMNS
    column = tl.program_id(0) % parts * COLUMNS + tl.arange(0, COLUMNS)
    return tl.program_id(0) // parts, column


@triton.jit
def _activated(x: tl.tensor, GELU: tl.constexpr) -> tl.tuple:
    """Return x * sigmoid(u) and its derivative. u is x for SiLU, and a cubic in x for GELU."""
    cubic, linear = (x * x * 0.071354816, 1.5957691) if GELU else (0.0, 1.0)
    share = sigmoid(x * (cubic + linear))
    return x * share, share * (1 + x * (1 - share) * (3 * cubic + linear))


@triton.jit
def _gated(
    out: tl.tuple,
    gate: tl.tuple,
    up: tl.tuple,
    width: tl.tensor,
    COLUMNS: tl.constexpr,
    GELU: tl.constexpr,
) -> None:
    place = _own_part(width, COLUMNS)
    live = place[1] < width
    values, _ = _activated(read(gate, place, live), GELU)
    tl.store(at(out, place), values * read(up, place, live), live)


@triton.jit
def _clamped(
    out: tl.tuple,
    gate: tl.tuple,
    up: tl.tuple,
    width: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    place = _own_part(width, COLUMNS)
    live = place[1] < width
    gates = limited(read(gate, place, live), float("-inf"), limit)
    ups = limited(read(up, place, live), -limit, limit)
    tl.store(at(out, place), gates * sigmoid(alpha * gates) * (ups + 1), live)


@triton.jit
def _clamped_gradients(
    d_gate_up: tl.tuple,
    grad: tl.tuple,
    gate_up: tl.tuple,
    width: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    """`width` counts gates and ups. They are read and written together, in whole cache lines."""
    row, column = _own_part(width, COLUMNS)
    pair = tl.program_id(0) % tl.cdiv(width, COLUMNS) * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)
    d_out = read(grad, (row, pair), pair < width // 2)
    both = read(gate_up, (row, column), column < width)
    raw_gates, raw_ups = tl.split(tl.reshape(both, [COLUMNS // 2, 2]))
    gates, ups = limited(raw_gates, float("-inf"), limit), limited(raw_ups, -limit, limit)
    d_gates = tl.where(raw_gates <= limit, d_out * (ups + 1) * silu_slope(alpha * gates), 0.0)
    d_ups = tl.where(tl.abs(raw_ups) <= limit, d_out * gates * sigmoid(alpha * gates), 0.0)
    tl.store(at(d_gate_up, (row, column)), tl.interleave(d_gates, d_ups), column < width)


@triton.jit
def _gradients(
    d_gate: tl.tuple,
    d_up: tl.tuple,
    grad: tl.tuple,
    gate: tl.tuple,
    up: tl.tuple,
    width: tl.tensor,
    COLUMNS: tl.constexpr,
    GELU: tl.constexpr,
) -> None:
    place = _own_part(width, COLUMNS)
    live = place[1] < width
    d_out, gates, ups = read(grad, place, live), read(gate, place, live), read(up, place, live)
    values, slopes = _activated(gates, GELU)
    tl.store(at(d_gate, place), d_out * ups * slopes, live)
    tl.store(at(d_up, place), d_out * values, live)
