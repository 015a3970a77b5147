"""Products with quantised weights. M rows, K input width, N output width.

A single row has its own kernel. For a few rows, tiles are dequantised on their way to the tensor
cores. For many rows, and for gradients, bands of the weight are dequantised for cuBLAS.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from boostr.ops.arguments import as_rows
from boostr.ops.cuda import one_row
from boostr.ops.cuda.language import at, dot, read
from boostr.ops.cuda.launch import blocks, lacks_tensor_cores, launch, view
from boostr.ops.cuda.projections import product, trained
from boostr.ops.cuda.weights import Weight, dequantized, of_integers
from boostr.ops.integer import bands, int_linear
from boostr.ops.projection import Bands, Frozen

FEW = 64
_BAND = 1 << 26  # values


def path(x: Tensor, weight: Weight) -> Callable[[Tensor, Weight], Tensor]:
    rows = x.numel() // x.shape[-1]
    if rows == 1 and one_row.takes(weight):
        return _one
    return _few if rows <= FEW and not lacks_tensor_cores(x.device) else _many


def linear(x: Tensor, weight: Weight) -> Tensor:
    run = partial(path(x, weight), x, weight)
    wanted = x.requires_grad or (weight.bias is not None and weight.bias.requires_grad)
    if wanted and torch.is_grad_enabled():
        return trained.quantized(x, weight.bias, weight.shape, run, partial(_bands, weight))
    with torch.no_grad():
        return run()


def qlora_linear(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    down: Tensor | None,
    up: Tensor | None,
    scale: float,
    *,
    shape: tuple[int, int],
    group_size: int,
    precise: bool,
    format: str | None,
    int8_gradient: bool,
) -> Any:
    """In both passes, cuBLAS adds the adapter's product to the weight's in place."""
    layout: dict[str, Any] = {"shape": shape, "group_size": group_size, "format": format}

    def project(x: Tensor, bias: Tensor | None, *adapter: Any) -> tuple[Tensor, Tensor | None]:
        out = int_linear(x, codes, scales, bias, **layout)
        return out, trained.add_adapter(out, x, *adapter)

    transposed = partial(trained.by_bands, partial(_bands, of_integers(codes, scales, **layout)))
    return trained.lora_linear(x, Frozen(shape, project, transposed), bias, down, up, scale)


def _one(x: Tensor, weight: Weight) -> Tensor:
    return one_row.project(x, [weight], dtype=x.dtype)[0]


def _few(x: Tensor, weight: Weight) -> Tensor:
    out, rows = x.new_empty(*x.shape[:-1], weight.shape[0]), as_rows(x)
    columns = 64 if x.itemsize == 4 or weight.needs_small_tiles else 256
    launch(
        _few_rows, (blocks(weight.shape[0], 32),), *map(view, (as_rows(out), rows, weight.bias)),
        weight.stored, weight.stored_scales, len(rows), *weight.shape, weight.block[0],
        ROWS=16 if len(rows) <= 16 else FEW, OUTPUTS=32, COLUMNS=columns,
        num_stages=3 if len(rows) <= 16 else 2, **weight.constants(),
    )  # fmt: skip
    return out


def _many(x: Tensor, weight: Weight) -> Tensor:
    out, rows = x.new_empty(*x.shape[:-1], weight.shape[0]), as_rows(x)
    for band, floats in _bands(weight, x.dtype):
        bias = None if weight.bias is None else weight.bias[band]
        product(as_rows(out)[:, band], rows, floats.t(), bias=bias)
    return out


def _bands(weight: Weight, dtype: torch.dtype) -> Bands:
    for band in bands(weight.shape, _BAND):
        ids = torch.arange(band.start, band.stop, device=weight.values.device)
        yield band, weight.rows(ids, dtype)


@triton.jit(do_not_specialize=["rows", "height"])
def _few_rows(
    out: tl.tuple,
    x: tl.tuple,
    bias: tl.tuple,
    values: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    width: tl.tensor,
    height: tl.tensor,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr,
    SPAN: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    output = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    row = tl.arange(0, ROWS)[None, :]
    sums = tl.zeros([OUTPUTS, ROWS], tl.float32)
    for first in range(0, width, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[:, None]
        inputs = tl.load(at(x, (row, column)), (row < rows) & (column < width), other=0.0)
        tile = dequantized(
            values, scales, output, output < outputs, first, width, height,
            COLUMNS, FORMAT, SPAN, NATIVE,
        )  # fmt: skip
        sums = dot(tile.to(inputs.dtype), inputs, sums)
    if bias is not None:
        sums += read(bias, (output,), output < outputs)
    tl.store(at(out, (row, output)), sums, (row < rows) & (output < outputs))
