"""Rotary position embeddings. B batch, H heads, S sequence, D head width."""

from collections.abc import Collection
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from boostr.ops.autograd import NamedGradients
from boostr.ops.cuda.language import at, read, wait
from boostr.ops.cuda.launch import blocks, launch, view
from boostr.ops.rope import apply_rope, apply_rope_interleaved, apply_rope_yarn, cache_gradients

_HEADS, _PAIRS = 8, 64  # per program


def forward(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    scale: float = 1.0,
    *,
    positions: Tensor | None,
    interleaved: bool = False,
) -> Tensor:
    batch, heads, length, width = x.shape
    out = x.new_empty(batch, length, heads, width).transpose(1, 2)  # a projection's layout
    launch(
        _rotate, (batch * length, blocks(heads, _HEADS), blocks(width // 2, _PAIRS)),
        *map(view, (out, x, cos, sin, positions)),
        heads, length, width // 2, min(len(cos), len(sin)), float(scale),
        INTERLEAVED=interleaved, HEADS=_HEADS, PAIRS=_PAIRS, num_warps=2,
    )  # fmt: skip
    return out


def backward(
    grad: Tensor, needs: Collection[str], *args: Any, positions: Tensor | None, interleaved: bool
) -> NamedGradients:
    """x's gradient is the inverse rotation, so x is saved only if a cache needs a gradient."""
    x, cos, sin, *scale = args
    rotate = apply_rope_yarn if scale else apply_rope_interleaved if interleaved else apply_rope
    found: NamedGradients = {"x": rotate(grad, cos, -sin, *scale, positions=positions)}
    if x.is_meta:
        return found
    scaled = grad.float() * (scale[0] if scale else 1)
    return found | cache_gradients(scaled, x, cos, sin, positions, interleaved)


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
    """Load a row of each cache, rounded to x's dtype. A row that does not exist gives NaN."""
    known = (row >= 0) & (row < rows)
    cosines = tl.where(known, read(cos, (row, pair), live & known), float("nan"))
    sines = read(sin, (row, pair), live & known)
    return cosines.to(DTYPE).to(tl.float32), sines.to(DTYPE).to(tl.float32)


@triton.jit(do_not_specialize=["heads", "length", "rows"])
def _rotate(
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
    HOPPER: tl.constexpr,
) -> None:
    wait(HOPPER)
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
