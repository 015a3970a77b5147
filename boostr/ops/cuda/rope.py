"""Rotary position embeddings. B batch, H heads, S sequence, D head width."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from boostr.ops.cuda.language import at, read
from boostr.ops.cuda.launch import blocks, launch, view
from boostr.ops.gradients import Gradients, first_order
from boostr.ops.rope import apply_rope, apply_rope_interleaved, apply_rope_yarn

_HEADS, _PAIRS = 8, 64  # to a program


def halves(
    x: Tensor, cos: Tensor, sin: Tensor, scale: float = 1.0, *, positions: Tensor | None
) -> Tensor:
    return _apply(x, cos, sin, positions, float(scale), False)


def interleaved(x: Tensor, cos: Tensor, sin: Tensor, *, positions: Tensor | None) -> Tensor:
    return _apply(x, cos, sin, positions, 1.0, True)


def _apply(*args: Any) -> Tensor:
    trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in args[:3])
    return _Rope.apply(*args) if trains else _turned(*args)  # type: ignore[no-untyped-call]


def _turned(
    x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None, scale: float, pairs: bool
) -> Tensor:
    batch, heads, length, width = x.shape
    out = x.new_empty(batch, length, heads, width).transpose(1, 2)  # as a projection lays it out
    launch(
        _turn, (batch * length, blocks(heads, _HEADS), blocks(width // 2, _PAIRS)),
        *map(view, (out, x, cos, sin, positions)),
        heads, length, width // 2, min(len(cos), len(sin)), scale,
        INTERLEAVED=pairs, HEADS=_HEADS, PAIRS=_PAIRS, num_warps=2,
    )  # fmt: skip
    return out


class _Rope(torch.autograd.Function):
    """x's gradient is the opposite turn, so x is kept only for tables that train."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *others: Any) -> Tensor:
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1:3]) else None, *others[:3])
        ctx.scale, ctx.pairs = others[3:]
        return _turned(x, *others)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        x, cos, sin, positions = ctx.saved_tensors
        if ctx.scale != 1:
            d_x = apply_rope_yarn(grad, cos, -sin, ctx.scale, positions=positions)
        else:
            turn = apply_rope_interleaved if ctx.pairs else apply_rope
            d_x = turn(grad, cos, -sin, positions=positions)
        if x is None:
            return d_x, None, None, None, None, None
        tables = [table.detach().float().requires_grad_() for table in (cos, sin)]
        with torch.enable_grad():
            reference = (apply_rope_interleaved if ctx.pairs else apply_rope).reference
            out = reference(x.detach().float(), tables[0], tables[1], positions=positions)
        return d_x, *torch.autograd.grad(out, tables, grad.float() * ctx.scale), None, None, None


@triton.jit
def angles(
    cos: tl.tuple,
    sin: tl.tuple,
    row: tl.tensor,
    rows: tl.tensor,
    pair: tl.tensor,
    live: tl.tensor,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    """A row of each table, rounded to x's dtype. A row that is not there gives NaN."""
    known = (row >= 0) & (row < rows)
    cosines = tl.where(known, read(cos, (row, pair), live & known), float("nan"))
    sines = read(sin, (row, pair), live & known)
    return cosines.to(DTYPE).to(tl.float32), sines.to(DTYPE).to(tl.float32)


@triton.jit(do_not_specialize=["heads", "length", "rows"])
def _turn(
    out: tl.tuple,
    x: tl.tuple,
    cos: tl.tuple,
    sin: tl.tuple,
    positions: tl.tuple,
    heads: tl.tensor,
    length: tl.tensor,
    half: tl.tensor,
    rows: tl.tensor,
    scale: tl.tensor,
    INTERLEAVED: tl.constexpr,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    batch, token = tl.program_id(0) // length, tl.program_id(0) % length
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    pair = tl.program_id(2) * PAIRS + tl.arange(0, PAIRS)[None, :]
    live = (head < heads) & (pair < half)
    row = token if positions is None else tl.load(at(positions, (batch, token)))
    cosines, sines = angles(cos, sin, row, rows, pair, pair < half, x[0].dtype.element_ty)
    first = (batch, head, token, 2 * pair if INTERLEAVED else pair)
    second = (batch, head, token, 2 * pair + 1 if INTERLEAVED else pair + half)
    u, v = read(x, first, live), read(x, second, live)
    tl.store(at(out, first), (u * cosines - v * sines) * scale, live)
    tl.store(at(out, second), (v * cosines + u * sines) * scale, live)
