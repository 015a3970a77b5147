"""Attention for several queries, without gradients. `ops/attention.py` has the shapes.

The kernel reads each query's span on the device, so windows, pads and packed documents need no
mask, and a pass of a few tokens can be captured in a graph.
"""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from boostr.ops.cuda.language import at, dot, read
from boostr.ops.cuda.launch import block_for, blocks, capability, launch, view

MAX_WIDTH = 256
_LOG2_E = tl.constexpr(math.log2(math.e))


def takes(q: Tensor, k: Tensor, v: Tensor, *, scale: float | None, **options: Any) -> bool:
    fits = q.shape[2] > 1 and max(q.shape[3], v.shape[3]) <= MAX_WIDTH
    return fits and (scale is None or scale > 0) and not options["dropout"]


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    spans: Tensor | None,
    scale: float | None,
    sinks: Tensor | None,
    **_: object,
) -> Tensor:
    (batch, heads, length, width), (groups, keys, value_width) = q.shape, v.shape[1:]
    out = q.new_empty(batch, length, heads, value_width).transpose(1, 2)  # a projection's layout
    dims, value_dims = block_for(width, 64), block_for(value_width, 64)
    queries, block, warps, stages = _tiling(q, max(dims, value_dims))
    launch(
        _attend_many, (blocks(length, queries) * batch * heads,),
        *map(view, (out, q, k, v, spans, sinks)), batch * heads, heads, heads // groups, length,
        keys, width, value_width, float(width**-0.5 if scale is None else scale),
        QUERIES=queries, KEYS=block, DIMS=dims, VALUE_DIMS=value_dims,
        num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return out


def _tiling(q: Tensor, dims: int) -> tuple[int, int, int, int]:
    """Return the queries and keys of a tile, the warps and the stages, to fit shared memory."""
    if q.itemsize == 4:
        return 32, 16, 4, 1
    if q.shape[2] <= 16:
        return 16, 8192 // max(dims, 128), 4, 2
    if capability(q.device) == 90:
        return 128, 64, 8, 3 if dims <= 128 else 2
    return 64, 8192 // max(dims, 128), 4, 2


@triton.jit(do_not_specialize=["pairs", "heads", "sharing", "length", "keys"])
def _attend_many(
    out: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    spans: tl.tuple,
    sinks: tl.tuple,
    pairs: tl.tensor,
    heads: tl.tensor,
    sharing: tl.tensor,
    length: tl.tensor,
    keys: tl.tensor,
    width: tl.tensor,
    value_width: tl.tensor,
    scale: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
    VALUE_DIMS: tl.constexpr,
) -> None:
    """`pairs` is B * H. The last queries see the most keys, so their programs start first."""
    number = tl.num_programs(0) - 1 - tl.program_id(0)
    batch, head = number % pairs // heads, number % heads
    token = number // pairs * QUERIES + tl.arange(0, QUERIES)
    live = token < length
    starts, ends = tl.zeros([QUERIES], tl.int32), tl.where(live, token + (keys - length + 1), 0)
    if spans is not None:
        starts = tl.load(at(spans, (batch, token, 0)), live, other=0)
        ends = tl.load(at(spans, (batch, token, 1)), live, other=0)
        starts = tl.minimum(tl.maximum(starts, 0), keys).to(tl.int32)
        ends = tl.minimum(tl.maximum(ends, 0), keys).to(tl.int32)
    # Some query sees the keys from `low` to `high`. All see those from `low` to `common`.
    low = tl.min(tl.where(starts < ends, starts, keys))
    high = tl.max(tl.where(starts < ends, ends, 0))
    common = tl.min(tl.where(live, tl.where(starts == low, ends, low), keys))
    common = low + tl.maximum(common - low, 0) // KEYS * KEYS

    dim, value_dim = tl.arange(0, DIMS)[None, :], tl.arange(0, VALUE_DIMS)[None, :]
    place = (batch, head, token[:, None], dim)
    query = tl.load(at(q, place), live[:, None] & (dim < width), other=0.0)
    # Scores are in base 2. A finite start keeps a query that has seen nothing yet from NaN.
    best, total = tl.full([QUERIES], -1e38, tl.float32), tl.zeros([QUERIES], tl.float32)
    if sinks is not None:
        best, total = read(sinks, (head + token * 0,), live) * _LOG2_E, total + 1
    mixed = tl.zeros([QUERIES, VALUE_DIMS], tl.float32)
    offset, group, factor = tl.arange(0, KEYS), head // sharing, scale * _LOG2_E
    for MASKED in tl.static_range(2):
        for first in range(common if MASKED else low, high if MASKED else common, KEYS):
            key = first + offset
            there = key[:, None] < high if MASKED else tl.full([KEYS, 1], True, tl.int1)
            block = tl.load(at(k, (batch, group, key[:, None], dim)), there & (dim < width), 0.0)
            scores = dot(query, tl.trans(block), tl.zeros([QUERIES, KEYS], tl.float32))
            if MASKED:
                visible = (key[None, :] >= starts[:, None]) & (key[None, :] < ends[:, None])
                scores = tl.where(visible, scores, float("-inf"))
            higher = tl.maximum(best, tl.max(scores, 1) * factor)
            probs, rescale = tl.exp2(scores * factor - higher[:, None]), tl.exp2(best - higher)
            values = at(v, (batch, group, key[:, None], value_dim))
            values = tl.load(values, there & (value_dim < value_width), 0.0)
            mixed = dot(probs.to(values.dtype), values, mixed * rescale[:, None])
            best, total = higher, total * rescale + tl.sum(probs, 1)
    mixed /= tl.where(total == 0, 1.0, total)[:, None]
    stored = live[:, None] & (value_dim < value_width)
    tl.store(at(out, (batch, head, token[:, None], value_dim)), mixed, stored)
