"""The eight-bit cache. `ops/int8_cache.py` has the format and the shapes.

Attention reads the codes as they are, between a Hadamard transform of the queries and one of the
output.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from boostr.ops.arguments import writable
from boostr.ops.autograd import modified
from boostr.ops.cuda import prompt_attention
from boostr.ops.cuda.attention_tiles import empty_by_token, score_scale
from boostr.ops.cuda.language import at, read
from boostr.ops.cuda.launch import block_for, blocks, launch, view
from boostr.ops.int8_cache import hadamard_size

_WIDEST = 512  # channels of a head that is written
_HEADS = 4  # that a program transforms
_ROUNDER = tl.constexpr(1.5 * 2**23)  # an fp32 sum with this has no fraction, and ties go to even


def takes(q: Tensor, k: Tensor, v: Tensor, *_: Tensor, **options: Any) -> bool:
    return not prompt_attention.is_wide(k, v) and prompt_attention.takes(q, k, v, **options)


def can_write(cache: Tensor, cache_scales: Tensor, *_: Tensor) -> bool:
    return cache.shape[3] <= _WIDEST and writable(cache, cache_scales)


def attend(
    q: Tensor, k: Tensor, v: Tensor, *scales: Tensor, scale: float | None, **options: Any
) -> Tensor:
    size = hadamard_size(q.shape[3])  # dividing by it keeps fp16 queries in range
    rotated, scale = _transformed(q, q.dtype, 1 / size), score_scale(q, scale) * size
    mixed = prompt_attention.attend(rotated, k, v, scale=scale, code_scales=scales, **options)
    return _transformed(mixed, q.dtype, 1.0)


def write(cache: Tensor, cache_scales: Tensor, new: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    batch, groups, length, width = new.shape
    launch(
        _write, (batch * length, blocks(groups, _HEADS)),
        *map(view, (modified(cache), modified(cache_scales), new, slots)),
        groups, length, cache.shape[2], width, **_tile(width),
    )  # fmt: skip
    return cache, cache_scales


def _transformed(x: Tensor, dtype: torch.dtype, factor: float) -> Tensor:
    batch, heads, length, width = x.shape
    out = empty_by_token(x, width, dtype)
    launch(
        _transform, (batch * length, blocks(heads, _HEADS)), view(out), view(x),
        heads, length, width, factor, **_tile(width),
    )  # fmt: skip
    return out


def _tile(width: int) -> dict[str, int]:
    levels = hadamard_size(width).bit_length() - 1
    return {"HEADS": _HEADS, "DIMS": block_for(width, 32), "LEVELS": levels}


@triton.jit
def _hadamard(x: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    """Transform each row's blocks of 2 ** LEVELS channels, adding in the reference's order."""
    dim = tl.broadcast_to(tl.arange(0, x.shape[1])[None, :], x.shape)
    for level in tl.static_range(LEVELS):
        partner = tl.gather(x, dim ^ (1 << level), 1)
        x = tl.where((dim & (1 << level)) == 0, x + partner, partner - x)
    return x


@triton.jit(do_not_specialize=["heads", "length"])
def _transform(
    out: tl.tuple,
    x: tl.tuple,
    heads: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    factor: tl.tensor,
    HEADS: tl.constexpr,
    DIMS: tl.constexpr,
    LEVELS: tl.constexpr,
) -> None:
    head, dim = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None], tl.arange(0, DIMS)[None, :]
    place = (tl.program_id(0) // length, head, tl.program_id(0) % length, dim)
    live = (head < heads) & (dim < width)
    tl.store(at(out, place), _hadamard(read(x, place, live), LEVELS) * factor, live)


@triton.jit(do_not_specialize=["groups", "length", "keys"])
def _write(
    cache: tl.tuple,
    scales: tl.tuple,
    new: tl.tuple,
    slots: tl.tuple,
    groups: tl.tensor,
    length: tl.tensor,
    keys: tl.tensor,
    width: tl.tensor,
    HEADS: tl.constexpr,
    DIMS: tl.constexpr,
    LEVELS: tl.constexpr,
) -> None:
    batch, token = tl.program_id(0) // length, tl.program_id(0) % length
    group, dim = (
        tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None],
        tl.arange(0, DIMS)[None, :],
    )
    slot = tl.load(at(slots, (batch, token)))
    live = (group < groups) & (slot >= 0) & (slot < keys)
    x = _hadamard(read(new, (batch, group, token, dim), live & (dim < width)), LEVELS)
    step = tl.max(tl.abs(x), 1, keep_dims=True) * (1 / 127)
    step += tl.sum(tl.where(x == x, 0.0, x), 1, keep_dims=True)  # a maximum skips NaN
    ratio = tl.div_rn(x, tl.broadcast_to(step, x.shape))
    ratio = tl.clamp(tl.where(tl.abs(ratio) < float("inf"), ratio, 0.0), -127.0, 127.0)
    codes = (ratio + _ROUNDER - _ROUNDER).to(tl.int8)
    tl.store(at(cache, (batch, group, slot, dim)), codes, live & (dim < width))
    tl.store(at(scales, (batch, group, slot)), step * (1 / (1 << LEVELS)), live)
