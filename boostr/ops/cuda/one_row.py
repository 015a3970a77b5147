"""One row times weights of any format, fused with the ops before and after it.

This is bound by memory bandwidth, so the aim is never to stop reading: on Hopper, a program
prefetches its weights while the previous kernels still run. K input width, N output width.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from boostr.ops.cuda.language import prefetch, silu, wait
from boostr.ops.cuda.launch import blocks, launch
from boostr.ops.cuda.weights import Weight, decoded
from boostr.ops.integer import CHUNK, TILE

MAX_WEIGHTS = 3
# How many values or words a program prefetches. Prefetching all of its weights was slower.
_AHEAD = tl.constexpr(4096)


def takes(weight: Weight) -> bool:
    """Return whether the weight is contiguous, and its scale blocks fit the kernel's tiles."""
    parts = (weight.values, weight.scales, weight.bias)
    if not all(part is None or part.is_contiguous() for part in parts):
        return False
    if weight.block[1] >= weight.shape[1]:
        return True
    return weight.block[1] % CHUNK == 0 if weight.is_integer else weight.block[0] % TILE == 0


def kind(weight: Weight) -> object:
    """Return the properties that the weights of one launch must have in common."""
    dtypes = [None if part is None else part.dtype for part in (weight.scales, weight.bias)]
    return weight.values.dtype, weight.shape[1], dtypes, weight.constants()


def project(
    x: Tensor,
    weights: Sequence[Weight],
    *,
    dtype: torch.dtype,
    gate: Tensor | None = None,
    gain: Tensor | None = None,
    eps: float = 0.0,
    paired: bool = False,
    residual: Tensor | None = None,
) -> list[Tensor]:
    """The kernel of `fused.project_row`."""
    first = weights[0]
    result = dtype if residual is None else torch.promote_types(dtype, residual.dtype)
    made = weights[:1] if paired else weights
    outs = [x.new_empty(*x.shape[:-1], weight.shape[0], dtype=result) for weight in made]
    rows, warps = tiling(first, paired, normed=gain is not None)
    # The kernel always takes three weights. Paired weights share one output.
    given = [*zip(weights, outs * 2, strict=False)]
    given += given[:1] * (MAX_WEIGHTS - len(given))
    launch(
        _project, (sum(blocks(weight.shape[0], rows) for weight in made),),
        *(t if t is None else t.contiguous() for t in (x, gate, gain, residual)),
        *((w.stored, w.scales, w.bias, out, w.shape[0], w.block[0]) for w, out in given),
        first.shape[1], float(eps), DTYPE=getattr(tl, str(dtype).removeprefix("torch.")),
        PAIRED=paired, ROWS=rows, THREADS=32 * warps, num_warps=warps, **first.constants(),
    )  # fmt: skip
    return outs


def tiling(weight: Weight, paired: bool, *, normed: bool) -> tuple[int, int]:
    """Return the rows and warps per program, which were chosen from timings on an H200.

    A product with no norm usually ends a block and has few outputs, so its programs are larger.
    """
    if weight.is_integer:
        return TILE, 8 if normed or paired else 16
    if weight.format == "float":
        return 8 >> paired, 4 if normed or paired else 8
    return 4 >> paired, 4


@triton.jit
def _inputs(source: tl.tuple, k: tl.tensor, width: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """Load x in fp32 with its gate and gain, and return the squares that the norm sums too."""
    values = tl.load(source[0] + k, k < width, other=0.0).to(DTYPE).to(tl.float32)
    if source[1] is not None:
        values *= silu(tl.load(source[1] + k, k < width, other=0.0).to(tl.float32))
    squares = values * values
    if source[2] is not None:
        values *= tl.load(source[2] + k, k < width, other=0.0).to(tl.float32)
    return values, squares


@triton.jit
def _float_terms(
    weight: tl.tuple,
    first: tl.tensor,
    k: tl.tensor,
    values: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    FORMAT: tl.constexpr,
    SPAN: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tl.tensor:
    row = tl.minimum(first + tl.arange(0, ROWS)[:, None], weight[4] - 1).to(tl.int64)
    stored = tl.load(weight[0] + row * width + k, k < width, other=0)
    if SPAN:
        scales = weight[1] + first // weight[5] * ((width + SPAN - 1) // SPAN)
        values *= tl.load(scales + k // SPAN, k < width, other=0.0).to(tl.float32)
    return decoded(stored, FORMAT, NATIVE) * values


@triton.jit
def float_sums(
    source: tl.tuple,
    weight: tl.tuple,
    other: tl.tuple,
    first: tl.tensor,
    width: tl.tensor,
    DTYPE: tl.constexpr,
    PAIRED: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    FORMAT: tl.constexpr,
    SPAN: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tl.tuple:
    sums, others = tl.zeros([ROWS, STEP], tl.float32), tl.zeros([ROWS, STEP], tl.float32)
    squares = tl.zeros([1, STEP], tl.float32)
    for start in range(0, width, STEP):
        # Eight values per thread for every dtype, so that x needs no shuffle between threads.
        k = tl.max_contiguous(start + tl.arange(0, STEP), 8)[None, :]
        values, more = _inputs(source, k, width, DTYPE)
        squares += more
        sums += _float_terms(weight, first, k, values, width, ROWS, FORMAT, SPAN, NATIVE)
        if PAIRED:
            others += _float_terms(other, first, k, values, width, ROWS, FORMAT, SPAN, NATIVE)
    return tl.sum(sums, 1), tl.sum(others, 1), tl.sum(squares)


@triton.jit
def _columns(values: tl.tensor) -> tl.tuple:
    """Split [T, 4] into four tensors [T, 1]."""
    even, odd = tl.split(tl.reshape(values, [values.shape[0], 1, 2, 2]))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _code_times(
    words: tl.tensor, values: tl.tensor, SHIFT: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """Return the code at bit SHIFT of each word, times `values`, times 2 ** -69.

    The low 24 bits of a float count units of 2 ** -149, so masking alone converts a code to a
    float. The code's shift is folded into `values`, once for all of a thread's rows.
    """
    LOW: tl.constexpr = SHIFT if SHIFT < 24 else SHIFT - 8
    bits = (words if SHIFT < 24 else words >> 8) & ((2**BITS - 1) << LOW)
    return bits.to(tl.float32, bitcast=True) * (values * 2.0 ** (80 - LOW))


@triton.jit
def _add_word(
    sums: tl.tensor, words: tl.tensor, values: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    if BITS == 8:
        columns = _columns(values)
        for code in tl.static_range(4):
            sums += _code_times(words, columns[code], 8 * code, 8)
    else:
        even, odd = tl.split(tl.reshape(values, [values.shape[0], 4, 2]))
        evens, odds = _columns(even), _columns(odd)
        for code in tl.static_range(4):
            sums += _code_times(words, evens[code], 8 * code, 4)
            sums += _code_times(words, odds[code], 8 * code + 4, 4)
    return sums


@triton.jit
def integer_sums(
    source: tl.tuple,
    weight: tl.tuple,
    other: tl.tuple,
    first: tl.tensor,
    width: tl.tensor,
    DTYPE: tl.constexpr,
    PAIRED: tl.constexpr,
    THREADS: tl.constexpr,
    BITS: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tuple:
    """Each row of these tensors is a thread, which handles 32 columns of four rows of a tile."""
    EACH: tl.constexpr = 32 // BITS
    thread = tl.arange(0, THREADS)[:, None]
    lanes = thread % 4 * 4 + tl.arange(0, 4)[None, :]
    chunks, groups = (width + 31) // 32, (width + SPAN - 1) // SPAN if SPAN else 1
    codes_at, scales_at = first.to(tl.int64) * chunks * BITS, first.to(tl.int64) * groups
    zeros = tl.zeros([THREADS, 4], tl.float32)
    sums, others, squares = zeros, zeros, tl.zeros([THREADS, EACH], tl.float32)
    for start in range(0, chunks, THREADS // 4):
        chunk = start + thread // 4
        live, words = chunk < chunks, chunk * (BITS * 16) + lanes
        group = (chunk * 32 // SPAN if SPAN else 0) * 16 + lanes
        part, other_part, total = zeros, zeros, tl.zeros([THREADS, EACH], tl.float32)
        for word in tl.static_range(BITS):
            k = chunk * 32 + word * EACH + tl.arange(0, EACH)[None, :]
            values, more = _inputs(source, k, width, DTYPE)
            total, squares = values if word == 0 else total + values, squares + more
            stored = tl.load(weight[0] + codes_at + words + word * 16, live, other=0)
            part = _add_word(part, stored, values, BITS)
            if PAIRED:
                stored = tl.load(other[0] + codes_at + words + word * 16, live, other=0)
                other_part = _add_word(other_part, stored, values, BITS)
        offset = tl.sum(total, 1, keep_dims=True) * 2 ** (BITS - 1)
        scales = tl.load(weight[1] + scales_at + group, live, other=0.0).to(tl.float32)
        sums += (part * 2.0**69 - offset) * scales
        if PAIRED:
            scales = tl.load(other[1] + scales_at + group, live, other=0.0).to(tl.float32)
            others += (other_part * 2.0**69 - offset) * scales
    sums, others = tl.reshape(sums, [THREADS // 4, 16]), tl.reshape(others, [THREADS // 4, 16])
    return tl.sum(sums, 0), tl.sum(others, 0), tl.sum(tl.sum(squares, 1)) / 4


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
def _prefetch_rows(
    weight: tl.tuple,
    first: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    BITS: tl.constexpr,
    SPAN: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    first = first.to(tl.int64)
    if BITS:
        words, groups = (width + 31) // 32 * BITS, (width + SPAN - 1) // SPAN if SPAN else 1
        prefetch(weight[0] + first * words, tl.minimum(ROWS * words, _AHEAD), HOPPER)
        prefetch(weight[1] + first * groups, ROWS * groups, HOPPER)
    else:
        count = tl.minimum(ROWS, weight[4] - first) * width
        prefetch(weight[0] + first * width, tl.minimum(count, _AHEAD), HOPPER)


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
    one: tl.tuple,
    two: tl.tuple,
    three: tl.tuple,
    width: tl.tensor,
    eps: tl.tensor,
    DTYPE: tl.constexpr,
    PAIRED: tl.constexpr,
    ROWS: tl.constexpr,
    THREADS: tl.constexpr,
    FORMAT: tl.constexpr,
    SPAN: tl.constexpr,
    NATIVE: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """Each weight is a tuple (values, scales, bias, output, N, rows that share a scale)."""
    BITS: tl.constexpr = 4 if FORMAT == "int4" else 8 if FORMAT == "int8" else 0
    BY_ROW: tl.constexpr = FORMAT != "float" and BITS == 0 and SPAN == 0
    first = tl.program_id(0) * ROWS
    second = (one[4] + ROWS - 1) // ROWS * ROWS
    third = second + (two[4] + ROWS - 1) // ROWS * ROWS
    weight = _either(first < second, one, _either(first < third, two, three))
    first -= tl.where(first < second, 0, tl.where(first < third, second, third))
    _prefetch_rows(weight, first, width, ROWS, BITS, SPAN, HOPPER)
    if PAIRED:
        _prefetch_rows(two, first, width, ROWS, BITS, SPAN, HOPPER)
    wait(HOPPER)

    row, source = first + tl.arange(0, ROWS), (x, gate, gain)
    scales, bias = row_terms(weight, row, BY_ROW, one[2] is not None)
    if residual is not None:
        kept = tl.load(residual + row, row < weight[4], other=0.0).to(tl.float32)
    if BITS:
        sums, others, squares = integer_sums(
            source, weight, two, first, width, DTYPE, PAIRED, THREADS, BITS, SPAN
        )
    else:
        sums, others, squares = float_sums(
            source, weight, two, first, width, DTYPE, PAIRED, ROWS, 8 * THREADS,
            FORMAT, SPAN, NATIVE,
        )  # fmt: skip
    factor = 1.0 if gain is None else tl.rsqrt(squares / width + eps)
    out = (sums * scales * factor + bias).to(DTYPE).to(tl.float32)
    if PAIRED:
        scales, bias = row_terms(two, row, BY_ROW, one[2] is not None)
        out = silu(out) * (others * scales * factor + bias).to(DTYPE).to(tl.float32)
    if residual is not None:
        out += kept
    tl.store(weight[3] + row, out, row < weight[4])
