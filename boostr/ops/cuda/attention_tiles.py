"""What the forward and backward kernels of attention for several queries share.

A row is one query in one head. A tile of rows takes all the heads that share a key head, token by
token, so it reads each key once for all of them, and covers few tokens, whose spans are alike.

A tile's sides must be powers of two. So a key of 192 or 576 channels is held in two pieces: `DIMS`
channels, then `REST` more.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from boostr.ops.cuda.language import at, dot, read
from boostr.ops.cuda.launch import block_for

LOG2_E = tl.constexpr(math.log2(math.e))
FEW = 64  # queries; up to here, reading the keys takes longer than the products do


class Tiling(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int

    def options(self) -> dict[str, int]:
        return dict(ROWS=self.rows, KEYS=self.keys, num_warps=self.warps, num_stages=self.stages)


def channels_of(k: Tensor, v: Tensor) -> dict[str, int]:
    """Return the kernels' DIMS, REST and VALUE_DIMS."""
    dims, rest = block_for(k.shape[3], 64), 0
    if dims >= 256 and k.shape[3] <= dims // 2 + 64:
        dims, rest = dims // 2, 64
    return {"DIMS": dims, "REST": rest, "VALUE_DIMS": block_for(v.shape[3], 64)}


def has_few_queries(q: Tensor, *_: object, **__: object) -> bool:
    return q.shape[2] <= FEW


def score_scale(q: Tensor, scale: float | None) -> float:
    return float(q.shape[3] ** -0.5 if scale is None else scale)


def empty_by_token(like: Tensor, width: int, dtype: torch.dtype | None = None) -> Tensor:
    """Return [B, H, S, width], laid out as [B, S, H, width], which is what a projection takes."""
    batch, heads, length = like.shape[:3]
    strides = length * heads * width, width, heads * width, 1
    return like.new_empty_strided((batch, heads, length, width), strides, dtype=dtype)


@triton.jit
def own_rows(
    pairs: tl.tensor, groups: tl.tensor, sharing: tl.tensor, ROWS: tl.constexpr
) -> tl.tuple:
    """Return the program's batch row and key head, and the head and token of each of its rows.

    `pairs` is B * G. The last queries see the most keys, so their programs start first.
    """
    number = tl.num_programs(0) - 1 - tl.program_id(0)
    group, row = number % groups, number // pairs * ROWS + tl.arange(0, ROWS)
    return number % pairs // groups, group, group * sharing + row % sharing, row // sharing


@triton.jit
def load_spans(
    spans: tl.tuple, batch: tl.tensor, token: tl.tensor, length: tl.tensor, keys: tl.tensor
) -> tl.tuple:
    """Return the tokens' spans, clipped to the keys. An empty one becomes (keys, 0).

    So the least start and the greatest end bound the keys that any of the tokens sees.
    """
    live = token < length
    starts, ends = token * 0, tl.where(live, token + (keys - length + 1), 0)
    if spans is not None:
        starts = tl.load(at(spans, (batch, token, 0)), live, other=0)
        ends = tl.load(at(spans, (batch, token, 1)), live, other=0)
        starts = tl.minimum(tl.maximum(starts, 0), keys).to(tl.int32)
        ends = tl.minimum(tl.maximum(ends, 0), keys).to(tl.int32)
    return tl.where(starts < ends, starts, keys), tl.where(starts < ends, ends, 0)


@triton.jit
def start_softmax(sinks: tl.tuple, head: tl.tensor, counts: tl.tensor) -> tl.tuple:
    """Return each row's best score in base 2, and its total weight, with only its sink seen.

    A finite start keeps a row that has seen nothing yet from NaN.
    """
    best, total = tl.full(head.shape, -1e38, tl.float32), tl.zeros(head.shape, tl.float32)
    if sinks is not None:
        sink = read(sinks, (head,), counts) * LOG2_E
        unused = (sink < best) | ~counts
        best, total = tl.where(unused, best, sink), tl.where(unused, total, 1.0)
    return best, total


@triton.jit
def load_tile(
    x: tl.tuple, place: tl.tuple, width: tl.tensor, FIRST: tl.constexpr, DIMS: tl.constexpr
) -> tl.tensor:
    """Load DIMS channels from FIRST on, or zeros. `place` is (batch, head, token, live) by row."""
    dim = FIRST + tl.arange(0, DIMS)[None, :]
    return tl.load(at(x, (place[0], place[1], place[2], dim)), place[3] & (dim < width), other=0.0)


@triton.jit
def store_tile(
    x: tl.tuple, place: tl.tuple, width: tl.tensor, FIRST: tl.constexpr, tile: tl.tensor
) -> None:
    dim = FIRST + tl.arange(0, tile.shape[1])[None, :]
    tl.store(at(x, (place[0], place[1], place[2], dim)), tile, place[3] & (dim < width))


@triton.jit
def load_pieces(
    x: tl.tuple, place: tl.tuple, width: tl.tensor, DIMS: tl.constexpr, REST: tl.constexpr
) -> tl.tuple:
    """Load queries or keys. With no REST, the second piece only repeats the first."""
    first = load_tile(x, place, width, 0, DIMS)
    rest = first
    if REST > 0:
        rest = load_tile(x, place, width, DIMS, REST)
    return first, rest


@triton.jit
def scores_of(a: tl.tuple, b: tl.tuple, REST: tl.constexpr) -> tl.tensor:
    """Return a @ b.T, for two results of `load_pieces`."""
    scores = dot(a[0], tl.trans(b[0]), tl.zeros([a[0].shape[0], b[0].shape[0]], tl.float32))
    if REST > 0:
        scores = dot(a[1], tl.trans(b[1]), scores)
    return scores
