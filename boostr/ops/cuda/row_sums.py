"""The inner loop of a product with one input row: the dot products with a few rows of a weight.

The loop takes STEP columns at a time, eight for each thread. A weight is a tuple as in
`one_row.py`. With PAIRED, an `other` weight is multiplied by the same input.

Converting integer weights to floats would take more instructions than the GPU has time for. So the
input is rounded to 16-bit integers, with a step for each 32 values, and multiplied as integers.
int4 and int8 have a shorter way to their bytes than `codes.py`, which decodes the other formats.
"""

import triton
import triton.language as tl

from boostr.ops.cuda.codes import (
    byte_zero,
    described,
    factors,
    is_integer,
    levels,
    load_chunks,
    row_starts,
    scaled,
)
from boostr.ops.cuda.language import silu
from boostr.ops.cuda.weights import decoded

_ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it leaves the nearest integer in a float's low bits
_SIGNS, _TOPS = tl.constexpr(0x80808080 - 2**32), tl.constexpr(0xF0F0F0F0 - 2**32)
_TINY = tl.constexpr(0x0D000000)  # the bits of 2 ** -101, whose reciprocal times 2 ** 15 is finite


@triton.jit
def load_step(
    weight: tl.tuple,
    first: tl.tensor,
    start: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    FORMAT: tl.constexpr,
    SPAN: tl.constexpr,
    EVICT: tl.constexpr,
) -> tl.tuple:
    """Load the weight's step at column `start`, as it is stored.

    That is [ROWS, STEP] floats. For int4 and int8 it is the chunks' scales and then each of their
    words, and for other integers what `load_chunks` returns, all [STEP / 32, 16].
    """
    if FORMAT == "int4" or FORMAT == "int8":
        BITS: tl.constexpr = described(FORMAT, "bits")
        chunks, groups = (width + 31) // 32, (width + SPAN - 1) // SPAN if SPAN else 1
        chunk = start // 32 + tl.arange(0, STEP // 32)[:, None]
        lane = tl.arange(0, 16)[None, :]
        group = (chunk * 32 // SPAN if SPAN else chunk * 0) * 16 + lane
        scales = weight[1] + first.to(tl.int64) * groups + group
        words = weight[0] + first.to(tl.int64) * chunks * BITS + (chunk * (BITS * 16) + lane)
        loaded = (tl.load(scales, chunk < chunks, other=0.0, eviction_policy=EVICT),)
        for word in tl.static_range(BITS):
            codes = tl.load(words + word * 16, chunk < chunks, eviction_policy=EVICT)
            loaded += (codes,)  # type: ignore[assignment]
    elif is_integer(FORMAT):
        chunk, lane = start // 32 + tl.arange(0, STEP // 32)[:, None], tl.arange(0, 16)[None, :]
        rows = row_starts(weight[0], weight[1], first // 16, lane, width, FORMAT, SPAN)
        loaded = load_chunks(rows, chunk, chunk * 32 < width, FORMAT, SPAN, EVICT)
    else:
        row = tl.minimum(first + tl.arange(0, ROWS)[:, None], weight[4] - 1).to(tl.int64)
        k = _columns(start, STEP)
        loaded = (tl.load(weight[0] + row * width + k, k < width, other=0, eviction_policy=EVICT),)
    return loaded


@triton.jit
def row_sums(
    source: tl.tuple,
    weight: tl.tuple,
    other: tl.tuple,
    loaded: tl.tuple,
    first: tl.tensor,
    width: tl.tensor,
    DTYPE: tl.constexpr,
    PAIRED: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    FORMAT: tl.constexpr,
    SPAN: tl.constexpr,
    NATIVE: tl.constexpr,
    EVICT: tl.constexpr,
) -> tl.tuple:
    """Return the sums [ROWS] of each weight, and the input's sum of squares.

    `source` is (x, gate, gain, the gain's offset). `loaded` has the first step of both weights.
    """
    TILED: tl.constexpr = is_integer(FORMAT)
    sums, others, squares = _terms(
        source, _load_inputs(source, 0, width, STEP, TILED), weight, other, loaded, first, 0,
        width, DTYPE, PAIRED, STEP, FORMAT, SPAN, NATIVE,
    )  # fmt: skip
    for start in range(STEP, width, STEP):
        ours = load_step(weight, first, start, width, ROWS, STEP, FORMAT, SPAN, EVICT)
        theirs = ours
        if PAIRED:
            theirs = load_step(other, first, start, width, ROWS, STEP, FORMAT, SPAN, EVICT)
        inputs = _load_inputs(source, start, width, STEP, TILED)
        terms = _terms(
            source, inputs, weight, other, (ours, theirs), first, start, width,
            DTYPE, PAIRED, STEP, FORMAT, SPAN, NATIVE,
        )  # fmt: skip
        sums, others, squares = sums + terms[0], others + terms[1], squares + terms[2]
    return tl.sum(sums, 0 if TILED else 1), tl.sum(others, 0 if TILED else 1), tl.sum(squares)


@triton.jit
def _terms(
    source: tl.tuple,
    inputs: tl.tuple,
    weight: tl.tuple,
    other: tl.tuple,
    loaded: tl.tuple,
    first: tl.tensor,
    start: tl.tensor,
    width: tl.tensor,
    DTYPE: tl.constexpr,
    PAIRED: tl.constexpr,
    STEP: tl.constexpr,
    FORMAT: tl.constexpr,
    SPAN: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tl.tuple:
    """Return what one step adds to each thread's part of `row_sums`."""
    unscaled = inputs[0].to(DTYPE).to(tl.float32)
    if source[1] is not None:
        unscaled *= silu(inputs[1].to(tl.float32))
    values = unscaled
    if source[2] is not None:
        gains = inputs[2].to(tl.float32)
        values *= gains if source[3] is None else gains + source[3]
    if is_integer(FORMAT):
        sums, others, left = _integer_terms(loaded, values, PAIRED, FORMAT, NATIVE)
        if tl.float32 == DTYPE:  # which needs more than 16 bits
            terms = _integer_terms(loaded, left, PAIRED, FORMAT, NATIVE)
            sums, others = sums + terms[0], others + terms[1]
    else:
        k = _columns(start, STEP)
        sums = _float_terms(weight, loaded[0][0], first, k, values, width, FORMAT, SPAN, NATIVE)
        others = sums
        if PAIRED:
            others = _float_terms(
                other, loaded[1][0], first, k, values, width, FORMAT, SPAN, NATIVE
            )
    return sums, others, _by_thread(unscaled * unscaled)


@triton.jit
def _columns(start: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """Eight values per thread for every dtype, so that x needs no shuffle between threads."""
    return tl.max_contiguous(start + tl.arange(0, STEP), 8)[None, :]


@triton.jit
def _by_thread(terms: tl.tensor) -> tl.tensor:
    """Sum the columns that each thread holds, which leaves registers for more programs."""
    return tl.sum(tl.reshape(terms, [terms.shape[0], terms.shape[1] // 8, 8]), 2)


@triton.jit
def _load_inputs(
    source: tl.tuple, start: tl.tensor, width: tl.tensor, STEP: tl.constexpr, TILED: tl.constexpr
) -> tl.tuple:
    """Load a step of x, the gate and the gain. x stands in for those that are absent."""
    if TILED:
        chunk = start + tl.arange(0, STEP // 32)[:, None] * 32
        k = tl.max_contiguous(chunk + tl.arange(0, 32)[None, :], [1, 8])
    else:
        k = _columns(start, STEP)
    x = tl.load(source[0] + k, k < width, other=0.0)
    gate = x if source[1] is None else tl.load(source[1] + k, k < width, other=0.0)
    return x, gate, x if source[2] is None else tl.load(source[2] + k, k < width, other=0.0)


@triton.jit
def _float_terms(
    weight: tl.tuple,
    stored: tl.tensor,
    first: tl.tensor,
    k: tl.tensor,
    values: tl.tensor,
    width: tl.tensor,
    FORMAT: tl.constexpr,
    SPAN: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tl.tensor:
    if SPAN:
        scales = weight[1] + first // weight[5] * ((width + SPAN - 1) // SPAN)
        values *= tl.load(scales + k // SPAN, k < width, other=0.0).to(tl.float32)
    return _by_thread(decoded(stored, FORMAT, NATIVE) * values)


@triton.jit
def _rounded(values: tl.tensor, BITS: tl.constexpr) -> tl.tuple:
    """Round each chunk of values [C, 32] to 16-bit integers, for `_dot2`.

    Return 16 pairs of them, each [C, 1], the value [C, 1] of one unit in `_scaled_dots`, and what
    the rounding left over. Compared as integers, NaN is the largest magnitude, so it spreads.
    """
    C: tl.constexpr = values.shape[0]
    sizes = values.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    largest = tl.maximum(tl.max(sizes, 1, keep_dims=True), _TINY).to(tl.float32, bitcast=True)
    shifted, steps = values * (32767 / largest) + _ROUNDER, largest * (1 / 32767)
    integers = shifted.to(tl.int32, bitcast=True)
    if BITS == 4:  # a word's low nibbles are its even columns, so pair 0 with 2, and 1 with 3
        integers = tl.permute(tl.reshape(integers, [C, 8, 2, 2]), (0, 1, 3, 2))
    low, high = tl.split(tl.reshape(integers, [C, 16, 2]))
    parts = ((low & 0xFFFF) | (high << 16),)
    for _ in tl.static_range(4):  # halving from the top lets threads trade their pairs only once
        halves = ()
        for part in tl.static_range(len(parts)):
            whole = tl.reshape(parts[part], [C, 2, parts[part].shape[1] // 2])
            front, back = tl.split(tl.permute(whole, (0, 2, 1)))
            halves += (front, back)  # type: ignore[assignment]
        parts = halves  # type: ignore[assignment]
    unit = tl.reshape(steps * 2.0 ** (BITS - 8), [C])[:, None]
    return parts, unit, values - (shifted - _ROUNDER) * steps


@triton.jit
def _integer_terms(
    loaded: tl.tuple,
    values: tl.tensor,
    PAIRED: tl.constexpr,
    FORMAT: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tl.tuple:
    """Multiply both weights by the rounded values. Also return what the rounding left over."""
    inputs, steps, left = _rounded(values, 4 if FORMAT == "int4" else 8)
    sums = _chunk_terms(loaded[0], inputs, steps, FORMAT, NATIVE)
    return sums, _chunk_terms(loaded[1], inputs, steps, FORMAT, NATIVE) if PAIRED else sums, left


@triton.jit
def _chunk_terms(
    loaded: tl.tuple, inputs: tl.tuple, steps: tl.tensor, FORMAT: tl.constexpr, NATIVE: tl.constexpr
) -> tl.tensor:
    """Return each chunk's product with the inputs.

    Zero points and minimums are the same for a whole sub-block, so they multiply its inputs' total.
    """
    if FORMAT == "int4" or FORMAT == "int8":
        terms = _scaled_dots(loaded, inputs, described(FORMAT, "bits"), NATIVE) * steps
    else:
        PAIRS: tl.constexpr = described(FORMAT, "span") // 2
        quads, zeros = levels(loaded, FORMAT, NATIVE), tl.zeros(loaded[0].shape, tl.int32)
        chunk = tl.arange(0, zeros.shape[0])[:, None]  # a step starts at the start of a block
        for part in tl.static_range(32 // described(FORMAT, "span")):
            sums, total = zeros, zeros
            for pair in tl.static_range(part * PAIRS, part * PAIRS + PAIRS):
                sums = _dot2(inputs[pair], quads[pair // 2], sums, pair % 2, False, NATIVE)
                total = _dot2(inputs[pair], zeros + 0x0101, total, 0, False, NATIVE)
            numbers = (sums - byte_zero(FORMAT) * total).to(tl.float32) * steps
            scale, second = factors(loaded, chunk, part, FORMAT)
            own = scaled(numbers, total.to(tl.float32) * steps, scale, second, FORMAT)
            terms = own if part == 0 else terms + own
    return terms


@triton.jit
def _scaled_dots(
    loaded: tl.tuple, inputs: tl.tuple, BITS: tl.constexpr, NATIVE: tl.constexpr
) -> tl.tensor:
    """Flipping a code's top bit makes it signed. Four-bit codes are moved to the top of a byte."""
    sums = tl.zeros(loaded[0].shape, tl.int32)
    for word in tl.static_range(BITS):
        codes = loaded[1 + word]
        for half in tl.static_range(2):
            if BITS == 4:
                evens, odds = _top_nibbles(codes << 4, NATIVE), _top_nibbles(codes, NATIVE)
                sums = _dot2(inputs[4 * word + 2 * half], evens, sums, half, True, NATIVE)
                sums = _dot2(inputs[4 * word + 2 * half + 1], odds, sums, half, True, NATIVE)
            else:
                sums = _dot2(inputs[2 * word + half], codes ^ _SIGNS, sums, half, True, NATIVE)
    return sums.to(tl.float32) * loaded[0].to(tl.float32)


@triton.jit
def _top_nibbles(codes: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    if NATIVE:  # the compiler would take two instructions
        codes = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, 0xF0F0F0F0, 0x80808080, 0x6A;",
            "=r,r", [codes], dtype=tl.int32, is_pure=True, pack=1,
        )  # fmt: skip
    else:
        codes = (codes & _TOPS) ^ _SIGNS
    return codes


@triton.constexpr_function
def _dp2a(half: int, signed: bool) -> str:
    return f"dp2a.{'hi' if half else 'lo'}.s32.{'s32' if signed else 'u32'} $0, $1, $2, $3;"


@triton.jit
def _dot2(
    pairs: tl.tensor,
    codes: tl.tensor,
    sums: tl.tensor,
    HALF: tl.constexpr,
    SIGNED: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tl.tensor:
    """Add the products of two int16 with the two bytes in the low or the high half of `codes`."""
    if NATIVE:
        sums = tl.inline_asm_elementwise(
            _dp2a(HALF, SIGNED),
            "=r,r,r,r", [pairs, codes, sums], dtype=tl.int32, is_pure=True, pack=1,
        )  # fmt: skip
    elif SIGNED:
        sums += (pairs << 16 >> 16) * (codes << 24 - 16 * HALF >> 24)
        sums += (pairs >> 16) * (codes << 16 - 16 * HALF >> 24)
    else:
        sums += (pairs << 16 >> 16) * (codes >> 16 * HALF & 255)
        sums += (pairs >> 16) * (codes >> 8 + 16 * HALF & 255)
    return sums
