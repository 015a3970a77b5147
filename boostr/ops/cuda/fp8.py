"""FP8 quantisation, done with integer arithmetic so that any GPU can, and FP8 matmuls."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from boostr.ops import fp8
from boostr.ops.arguments import as_rows
from boostr.ops.cuda.language import at, read
from boostr.ops.cuda.launch import blocks, launch, view
from boostr.ops.fp8 import Granularity, grid_of, multiplies_fp8, scale_shape

_VALUES = 4096  # per program
_TINY = tl.constexpr(torch.finfo(torch.float32).tiny)


def quantize(
    x: Tensor, *, format: str, granularity: Granularity, scale: Tensor | float | None
) -> tuple[Tensor, Tensor]:
    matrix, dtype = as_rows(x.detach()), fp8.FORMATS[format]
    codes = x.new_empty(x.shape, dtype=torch.uint8)
    scale, block = fp8.scale_and_block(x, granularity, scale)
    grid = grid_of(x.shape, block)
    columns = 128 if block[1] <= 512 else 1024
    rows, parts = _VALUES // columns, blocks(block[1], columns)
    programs = (blocks(len(matrix), rows) * grid[1] * parts,)
    sizes, tile = (*matrix.shape, *block), {"ROWS": rows, "COLUMNS": columns}
    largest = None
    if scale is None:
        shape = scale_shape(x.shape, granularity)
        scale = x.new_empty(shape, dtype=torch.float32)
        largest = x.new_zeros(grid, dtype=torch.int32)
        launch(_largest, programs, view(largest), view(matrix), *sizes, **tile)
    launch(
        _encode, programs, *map(view, (as_rows(codes), matrix, scale.reshape(grid), largest)),
        *sizes, MANTISSA=3 if format == "e4m3" else 2, MAX=torch.finfo(dtype).max, **tile,
    )  # fmt: skip
    return codes.view(dtype), scale


def multiplies(a: Tensor, a_scale: Tensor, b: Tensor, *_: object, **__: object) -> bool:
    return multiplies_fp8(a.device) and torch.float8_e4m3fn in (a.dtype, b.dtype)


def matmul(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, *, dtype: torch.dtype) -> Tensor:
    def padded(matrix: Tensor, margin: int) -> Tensor:
        """cuBLAS needs contiguous rows, and sizes that are multiples of 16."""
        codes, margins = matrix.view(torch.uint8), (0, -matrix.shape[1] % 16, 0, margin)
        return (F.pad(codes, margins) if any(margins) else codes).contiguous().view(matrix.dtype)

    left, right = padded(a, 0), padded(b, -len(b) % 16).t()
    a_scale, b_scale = a_scale.float().reshape(()), b_scale.float().reshape(())
    whole = F.ScalingType.TensorWise
    out = F.scaled_mm(left, right, a_scale, whole, b_scale, whole, output_dtype=dtype)
    return out[:, : len(b)]


@triton.jit
def _own_tile(
    rows: tl.tensor, width: tl.tensor, span: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    """Return this program's rows and columns, their mask, and their column of blocks."""
    parts, across = (span + COLUMNS - 1) // COLUMNS, (width + span - 1) // span
    part, block = tl.program_id(0) % parts, tl.program_id(0) // parts % across
    row = tl.program_id(0) // parts // across * ROWS + tl.arange(0, ROWS)[:, None]
    offset = part * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    column = block * span + offset
    return row, column, (row < rows) & (offset < span) & (column < width), block


@triton.jit(do_not_specialize=["rows", "height"])
def _largest(
    largest: tl.tuple,
    x: tl.tuple,
    rows: tl.tensor,
    width: tl.tensor,
    height: tl.tensor,
    span: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Find each block's largest magnitude, comparing bits as integers so that a NaN wins."""
    row, column, live, block = _own_tile(rows, width, span, ROWS, COLUMNS)
    bits = read(x, (row, column), live).to(tl.int32, bitcast=True) & 0x7FFFFFFF
    if height >= rows:
        tl.atomic_max(at(largest, (0, block)), tl.max(bits), sem="relaxed")
    else:
        most = tl.max(bits, 1, keep_dims=True)
        tl.atomic_max(at(largest, (row // height, block)), most, row < rows, sem="relaxed")


@triton.jit(do_not_specialize=["rows", "height"])
def _encode(
    codes: tl.tuple,
    x: tl.tuple,
    scales: tl.tuple,
    largest: tl.tuple,
    rows: tl.tensor,
    width: tl.tensor,
    height: tl.tensor,
    span: tl.tensor,
    MANTISSA: tl.constexpr,
    MAX: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    BIAS: tl.constexpr = 2 ** (6 - MANTISSA) - 1
    DROPPED: tl.constexpr = 23 - MANTISSA
    row, column, live, block = _own_tile(rows, width, span, ROWS, COLUMNS)
    place = (row // height, block)
    if largest is None:
        scale = tl.load(at(scales, place), row < rows, other=1.0)
    else:
        size = tl.load(at(largest, place), row < rows, other=0).to(tl.float32, bitcast=True)
        scale = tl.div_rn(size, tl.full(size.shape, MAX, tl.float32))
        scale = tl.where(size == 0, 1.0, tl.where(scale < _TINY, _TINY, scale))
        tl.store(at(scales, place), scale, (row < rows) & (row % height == 0))
    ratios = tl.div_rn(read(x, (row, column), live), tl.broadcast_to(scale, [ROWS, COLUMNS]))
    sizes = tl.minimum(tl.abs(ratios), MAX)
    bits = sizes.to(tl.int32, bitcast=True)
    # Adding just under half a step, plus the lowest kept bit, rounds to nearest even.
    normal = (bits + (2 ** (DROPPED - 1) - 1) + (bits >> DROPPED & 1)) >> DROPPED
    normal -= (127 - BIAS) << MANTISSA
    # Adding this constant makes fp32's own rounding leave the subnormal code in the low bits.
    subnormal = (sizes + 2.0 ** (24 - BIAS - MANTISSA)).to(tl.int32, bitcast=True) & 15
    code = tl.where(sizes < 2.0 ** (1 - BIAS), subnormal, normal)
    code = tl.where(ratios != ratios, 127, code) | (ratios.to(tl.int32, bitcast=True) >> 24 & 128)
    tl.store(at(codes, (row, column)), code.to(tl.uint8), live)
