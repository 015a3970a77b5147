"""One row times weights of any format, fused with the ops before and after it.

This is bound by memory bandwidth, so the aim is never to stop reading: on Hopper, a program starts
to read its weights while the previous kernels still run. K input width, N output width.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from boostr.ops.cuda.codes import is_integer
from boostr.ops.cuda.language import prefetch, release, silu, wait
from boostr.ops.cuda.launch import blocks, launch
from boostr.ops.cuda.row_sums import load_step, row_sums
from boostr.ops.cuda.weights import Weight
from boostr.ops.integer import CHUNK, TILE

MAX_WEIGHTS = 4


class Tiling(NamedTuple):
    rows: int  # of each weight, per program
    warps: int
    ahead: int = 0  # how many more steps of a float weight a program prefetches into the L2 cache
    evict: str = "evict_first"  # weights are read once, so they can be the first to leave L2


def takes(weight: Weight) -> bool:
    """Return whether the weight is contiguous, and its scale blocks fit the kernel's tiles."""
    parts = (weight.values, weight.scales, weight.bias)
    if not all(part is None or part.is_contiguous() for part in parts):
        return False
    if weight.block[1] >= weight.shape[1]:
        return True
    return weight.block[1] % CHUNK == 0 if weight.is_integer else weight.block[0] % TILE == 0


def kind(weight: Weight) -> object:
    """Return the properties that decide which code multiplies by the weight."""
    return _types(weight), *weight.constants().values()


def _types(weight: Weight) -> object:
    dtypes = (None if part is None else part.dtype for part in (weight.scales, weight.bias))
    return weight.values.dtype, weight.shape[1], *dtypes


def is_mixed(weights: Sequence[Weight]) -> bool:
    return any(kind(weight) != kind(weights[0]) for weight in weights[1:])


def share_a_launch(weights: Sequence[Weight], *, paired: bool = False) -> bool:
    """Return whether `project` takes these together.

    Unless paired, integer weights may be of two kinds, as a GGUF mix gives `v_proj` more bits.
    """
    most = 2 if weights[0].is_integer and not paired else 1
    alike = len(set(map(_types, weights))) == 1 and len(set(map(kind, weights))) <= most
    return alike and len(weights) <= MAX_WEIGHTS


def project(
    x: Tensor,
    weights: Sequence[Weight],
    *,
    dtype: torch.dtype,
    gate: Tensor | None = None,
    gain: Tensor | None = None,
    eps: float = 0.0,
    offset: float = 0.0,
    paired: bool = False,
    residual: Tensor | None = None,
    settled: bool = False,
) -> list[Tensor]:
    """The kernel of `fused.project_row`."""
    first = weights[0]
    result = dtype if residual is None else torch.promote_types(dtype, residual.dtype)
    made = weights[:1] if paired else weights
    outs = [x.new_empty(*x.shape[:-1], weight.shape[0], dtype=result) for weight in made]
    tiles = tiling(first, paired, normed=gain is not None, gated=gate is not None)
    # The kernel always takes MAX_WEIGHTS weights. Paired weights share one output.
    given = [*zip(weights, outs * 2, strict=False)]
    other, split = first, None
    if is_mixed(weights):  # the programs of the first weight's kind come first
        given.sort(key=lambda pair: kind(pair[0]) != kind(first))
        other = given[-1][0]
        split = sum(blocks(w.shape[0], tiles.rows) for w in weights if kind(w) == kind(first))
    given += given[:1] * (MAX_WEIGHTS - len(given))
    launch(
        _project, (sum(blocks(weight.shape[0], tiles.rows) for weight in made),),
        *(t if t is None else t.contiguous() for t in (x, gate, gain, residual)),
        tuple((w.stored, w.stored_scales, w.bias, y, w.shape[0], w.block[0]) for w, y in given),
        first.shape[1], float(eps), float(offset) if offset else None, split,
        DTYPE=getattr(tl, str(dtype).removeprefix("torch.")), PAIRED=paired, SETTLED=settled,
        AHEAD=tiles.ahead, EVICT=tiles.evict,
        OTHER_FORMAT=other.format, OTHER_SPAN=other.span,
        ROWS=tiles.rows, THREADS=32 * tiles.warps, num_warps=tiles.warps, **first.constants(),
    )  # fmt: skip
    return outs


def tiling(weight: Weight, paired: bool, *, normed: bool, gated: bool = False) -> Tiling:
    """Return the tile sizes, which were chosen from timings of whole models on an H200.

    A product with no norm, or a gated one, ends a block. It has few outputs, so more warps.
    """
    (outputs, width), ends_block = weight.shape, gated or not (normed or paired)
    if weight.is_integer:
        # With the registers that other formats need, an SM would hold one program of 16 warps.
        most = 16 if weight.format in ("int4", "int8", "uint4") else 8
        return Tiling(TILE, most if ends_block else 4 if paired else 8)
    if weight.format != "float" or outputs < 2048:
        return Tiling(8 >> paired, 4)
    if ends_block:
        return Tiling(8, 8, evict="") if gated else Tiling(4, 8)
    if width % 1024:  # which four warps take in a step
        return Tiling(2, 2, ahead=1)
    return Tiling(2 if paired else 8, 4)


@triton.jit
def _either(condition: tl.tensor, one: tl.tuple, other: tl.tuple) -> tl.tuple:
    return (
        tl.where(condition, one[0], other[0]),
        one[0] if one[1] is None else tl.where(condition, one[1], other[1]),
        one[0] if one[2] is None else tl.where(condition, one[2], other[2]),
        tl.where(condition, one[3], other[3]),
        tl.where(condition, one[4], other[4]),
        tl.where(condition, one[5], other[5]),
    )


@triton.jit
def _own_rows(weights: tl.tuple, ROWS: tl.constexpr) -> tl.tuple:
    """Return this program's weight, and its first row there."""
    first = tl.program_id(0) * ROWS
    second = (weights[0][4] + ROWS - 1) // ROWS * ROWS
    third = second + (weights[1][4] + ROWS - 1) // ROWS * ROWS
    fourth = third + (weights[2][4] + ROWS - 1) // ROWS * ROWS
    last = _either(first < fourth, weights[2], weights[3])
    weight = _either(first < second, weights[0], _either(first < third, weights[1], last))
    start = tl.where(first < third, second, tl.where(first < fourth, third, fourth))
    return weight, first - tl.where(first < second, 0, start)


@triton.jit
def _prefetch_rows(
    weight: tl.tuple,
    first: tl.tensor,
    width: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    ROWS: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """Prefetch the columns of a float weight from `start` to `end`."""
    first, end = first.to(tl.int64), tl.minimum(end, width)
    for row in tl.static_range(ROWS):
        count = tl.where(first + row < weight[4], end - start, 0)
        prefetch(weight[0] + (first + row) * width + start, count, HOPPER)


@triton.jit
def row_terms(
    weight: tl.tuple, row: tl.tensor, BY_ROW: tl.constexpr, BIASED: tl.constexpr
) -> tl.tuple:
    """Load the scale and the bias of each row."""
    live = row < weight[4]
    scales = (
        tl.load(weight[1] + row // weight[5], live, other=0.0).to(tl.float32) if BY_ROW else 1.0
    )
    return scales, tl.load(weight[2] + row, live, other=0.0).to(tl.float32) if BIASED else 0.0


@triton.jit
def _project(
    x: tl.tensor,
    gate: tl.tensor,
    gain: tl.tensor,
    residual: tl.tensor,
    weights: tl.tuple,
    width: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    split: tl.tensor,
    DTYPE: tl.constexpr,
    PAIRED: tl.constexpr,
    SETTLED: tl.constexpr,
    AHEAD: tl.constexpr,
    EVICT: tl.constexpr,
    ROWS: tl.constexpr,
    THREADS: tl.constexpr,
    FORMAT: tl.constexpr,
    SPAN: tl.constexpr,
    NATIVE: tl.constexpr,
    OTHER_FORMAT: tl.constexpr,
    OTHER_SPAN: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """Each weight is a tuple (values, scales, bias, output, N, rows that share a scale).

    The programs from `split` on, if that is not None, have weights in the other format.
    """
    if split is None or tl.program_id(0) < split:
        _project_rows(
            x, gate, gain, residual, weights, width, eps, offset,
            DTYPE, PAIRED, SETTLED, AHEAD, EVICT, ROWS, THREADS, FORMAT, SPAN, NATIVE, HOPPER,
        )  # fmt: skip
    else:
        _project_rows(
            x, gate, gain, residual, weights, width, eps, offset, DTYPE, PAIRED, SETTLED,
            AHEAD, EVICT, ROWS, THREADS, OTHER_FORMAT, OTHER_SPAN, NATIVE, HOPPER,
        )  # fmt: skip


@triton.jit
def _project_rows(
    x: tl.tensor,
    gate: tl.tensor,
    gain: tl.tensor,
    residual: tl.tensor,
    weights: tl.tuple,
    width: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    DTYPE: tl.constexpr,
    PAIRED: tl.constexpr,
    SETTLED: tl.constexpr,
    AHEAD: tl.constexpr,
    EVICT: tl.constexpr,
    ROWS: tl.constexpr,
    THREADS: tl.constexpr,
    FORMAT: tl.constexpr,
    SPAN: tl.constexpr,
    NATIVE: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    BY_ROW: tl.constexpr = FORMAT != "float" and not is_integer(FORMAT) and SPAN == 0
    BIASED: tl.constexpr = weights[0][2] is not None
    STEP: tl.constexpr = 8 * THREADS
    release(HOPPER)
    weight, first = _own_rows(weights, ROWS)
    if not SETTLED:
        wait(HOPPER)
    ours = load_step(weight, first, 0, width, ROWS, STEP, FORMAT, SPAN, EVICT)
    theirs = ours
    if PAIRED:
        theirs = load_step(weights[1], first, 0, width, ROWS, STEP, FORMAT, SPAN, EVICT)
    if AHEAD:
        end = STEP + AHEAD * STEP
        _prefetch_rows(weight, first, width, STEP, end, ROWS, HOPPER)
        if PAIRED:
            _prefetch_rows(weights[1], first, width, STEP, end, ROWS, HOPPER)
    if SETTLED:
        if gain is not None:
            prefetch(gain, tl.where(tl.program_id(0) == 0, width, 0), HOPPER)
        wait(HOPPER)

    row = first + tl.arange(0, ROWS)
    scales, bias = row_terms(weight, row, BY_ROW, BIASED)
    if residual is not None:
        kept = tl.load(residual + row, row < weight[4], other=0.0).to(tl.float32)
    sums, others, squares = row_sums(
        (x, gate, gain, offset), weight, weights[1], (ours, theirs), first, width,
        DTYPE, PAIRED, ROWS, STEP, FORMAT, SPAN, NATIVE, EVICT,
    )  # fmt: skip
    factor = 1.0 if gain is None else tl.rsqrt(squares / width + eps)
    out = (sums * scales * factor + bias).to(DTYPE).to(tl.float32)
    if PAIRED:
        scales, bias = row_terms(weights[1], row, BY_ROW, BIASED)
        out = silu(out) * (others * scales * factor + bias).to(DTYPE).to(tl.float32)
    if residual is not None:
        out += kept
    tl.store(weight[3] + row, out, row < weight[4])
