"""A projection's weight [N, K] in any format, and the dequantisation of its tiles."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from boostr.ops import fp8, integer
from boostr.ops.cuda.codes import integer_tile, is_integer
from boostr.ops.cuda.language import at
from boostr.ops.cuda.launch import blocks, capability, launch, view
from boostr.ops.formats import FORMATS
from boostr.ops.fp8 import Granularity, block_of, grid_of
from boostr.ops.linear import linear

# The first compute capability that converts e4m3, or has integer dot products, in hardware.
_NATIVE = {"e4m3": 89} | dict.fromkeys(FORMATS, 61)
_ROWS = 16  # that one program looks up


class Weight(NamedTuple):
    values: Tensor  # floats or FP8 [N, K], or the tiles of `ops/integer.py`
    scales: Tensor | None  # a contiguous grid for FP8, or tiles
    bias: Tensor | None
    shape: tuple[int, int]
    block: tuple[int, int]  # the height and width that share a scale
    named: str | None = None  # the integer ops' `format`

    @property
    def format(self) -> str:
        if self.scales is None:
            return "float"
        if self.values.dtype == torch.int32:
            return integer.format_name(self.values, self.scales, self.named)
        return "e4m3" if self.values.dtype == torch.float8_e4m3fn else "e5m2"

    @property
    def is_integer(self) -> bool:
        return self.values.dtype == torch.int32

    @property
    def stored(self) -> Tensor:
        """The values, with FP8 as bytes, since older GPUs have no such type."""
        return self.values.view(torch.uint8) if self.values.itemsize == 1 else self.values

    @property
    def stored_scales(self) -> Tensor | None:
        """The scales, with MXFP4's exponents as bytes."""
        if self.scales is not None and self.scales.dtype == integer.EXPONENTS:
            return self.scales.view(torch.uint8)
        return self.scales

    @property
    def _layout(self) -> dict[str, Any]:
        return {"shape": self.shape, "group_size": self.block[1], "format": self.named}

    @property
    def span(self) -> int:
        """The width that shares a scale, or 0 for a whole row."""
        return self.block[1] if self.block[1] < self.shape[1] else 0

    @property
    def needs_small_tiles(self) -> bool:
        """Groups that end inside a chunk load floats for each value, which fill shared memory."""
        return self.is_integer and self.span % integer.CHUNK != 0

    def constants(self) -> dict[str, Any]:
        """Return the kernels' constexprs."""
        return {
            "FORMAT": self.format,
            "SPAN": self.span,
            "NATIVE": capability(self.values.device) >= _NATIVE.get(self.format, math.inf),
        }

    def rows(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        """Dequantise the rows `ids`, through the format's embedding op."""
        assert self.scales is not None
        if self.is_integer:
            return integer.int_embedding(ids, self.values, self.scales, dtype=dtype, **self._layout)
        return fp8.fp8_embedding(ids, self.values, self.scales, granularity=self.block, dtype=dtype)

    def by_reference(self, x: Tensor) -> Tensor:
        if self.scales is None:
            return linear.reference(x, self.values, self.bias)
        args = x, self.values, self.scales, self.bias
        if self.is_integer:
            return integer.int_linear.reference(*args, **self._layout)
        return fp8.fp8_linear.reference(*args, granularity=self.block)


# These take the arguments that follow x in their format's linear op.


def of_floats(weight: Tensor, bias: Tensor | None = None) -> Weight:
    outputs, width = weight.shape
    return Weight(weight, None, bias, (outputs, width), (outputs, width))


def of_fp8(
    q: Tensor, scale: Tensor, bias: Tensor | None = None, *, granularity: Granularity | None
) -> Weight:
    block = block_of(q.shape, scale.shape, granularity)
    grid = scale.reshape(grid_of(q.shape, block)).contiguous()
    matrix = q.reshape(-1, q.shape[-1]).contiguous()
    return Weight(matrix, grid, bias, (len(matrix), q.shape[-1]), block)


def of_integers(
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None = None,
    *,
    shape: tuple[int, int],
    group_size: int,
    precise: bool = False,
    int8_gradient: bool = False,  # which only allows rounding
    format: str | None = None,
) -> Weight:
    return Weight(codes.contiguous(), scales.contiguous(), bias, shape, (1, group_size), format)


def look_up(weight: Weight, ids: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Dequantise the rows `ids`, or all rows for None. An id that is out of range gives NaN."""
    outputs, width = weight.shape
    out = weight.values.new_empty(
        (outputs, width) if ids is None else (*ids.shape, width), dtype=dtype
    )
    count = out.numel() // width
    launch(
        _look_up, (blocks(count, _ROWS) * blocks(width, 256),), view(out.view(count, width)),
        view(ids if ids is None else ids.flatten()), weight.stored, weight.stored_scales,
        count, outputs, width, weight.block[0], ROWS=_ROWS, COLUMNS=256, **weight.constants(),
    )  # fmt: skip
    return out


@triton.jit
def decoded(stored: tl.tensor, FORMAT: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """Convert floats or FP8 bytes to fp32. Without NATIVE, e4m3's NaN becomes 480."""
    if FORMAT == "float":
        values = stored.to(tl.float32)
    elif NATIVE:
        values = stored.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    elif FORMAT == "e5m2":  # the upper byte of an fp16
        values = (stored.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)
    else:  # shift the fields into an fp16, whose larger bias divides the value by 2 ** 8
        bits = (stored.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4001
        values = bits.to(tl.float16, bitcast=True).to(tl.float32) * 256
    return values


@triton.jit
def dequantized(
    values: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    width: tl.tensor,
    height: tl.tensor,
    COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr,
    SPAN: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tl.tensor:
    """Load rows [R, 1] from column `first` on, as fp32. Values past the edges are only finite.

    `first` and COLUMNS are multiples of 32.
    """
    if is_integer(FORMAT):
        out = integer_tile(values, scales, row, live, first, width, COLUMNS, FORMAT, SPAN, NATIVE)
    else:
        row, column = row.to(tl.int64), first + tl.arange(0, COLUMNS)[None, :]
        inside = live & (column < width)
        out = decoded(tl.load(values + row * width + column, inside, other=0), FORMAT, NATIVE)
        scales += row // height * ((width + SPAN - 1) // SPAN if SPAN else 1)
        if SPAN:
            out *= tl.load(scales + column // SPAN, inside, other=0.0).to(tl.float32)
        else:
            out *= tl.load(scales, live, other=0.0).to(tl.float32)
    return out


@triton.jit(do_not_specialize=["height"])
def _look_up(
    out: tl.tuple,
    ids: tl.tuple,
    values: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    outputs: tl.tensor,
    width: tl.tensor,
    height: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr,
    SPAN: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    parts = (width + COLUMNS - 1) // COLUMNS
    index = tl.program_id(0) // parts * ROWS + tl.arange(0, ROWS)[:, None]
    first = tl.program_id(0) % parts * COLUMNS
    row = index if ids is None else tl.load(at(ids, (index,)), index < count, other=-1)
    known = (row >= 0) & (row < outputs)
    tile = dequantized(
        values, scales, row, known, first, width, height, COLUMNS, FORMAT, SPAN, NATIVE
    )
    column = first + tl.arange(0, COLUMNS)[None, :]
    if FORMAT == "e4m3" and not NATIVE:
        live = known & (column < width)
        codes = tl.load(values + row.to(tl.int64) * width + column, live, other=0)
        known &= (codes & 127) != 127
    tile = tl.where(known, tile, float("nan"))
    tl.store(at(out, (index, column)), tile, (index < count) & (column < width))
