"""The Python side of the kernels for quantised weights. K input width, N output width.

The forward functions follow the rule in `forward.py`. Where no kernel can multiply by the codes
directly, the weight is dequantised one band of rows at a time.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from boostr.ops import fp8, integer
from boostr.ops.cpu import forward
from boostr.ops.cpu.attaching import attach_op, is_dense
from boostr.ops.cpu.launch import empty, launch, readable
from boostr.ops.cpu.projections import trained
from boostr.ops.formats import FORMATS
from boostr.ops.fp8 import Block, Granularity, block_of, grid_of
from boostr.ops.projection import Bands

_BAND = 1 << 22  # values in a band; each band overwrites the last
_NUMBERS = {name: number for number, name in enumerate(FORMATS)}


def int_linear(x: Tensor, codes: Tensor, scales: Tensor, bias: Any, **options: Any) -> Tensor:
    out = empty((*x.shape[:-1], options["shape"][0]), x.dtype)
    return int_linear_into(out, x, codes, scales, bias, options)


def int_linear_into(
    out: Tensor, x: Tensor, codes: Tensor, scales: Tensor, bias: Any, options: Mapping[str, Any]
) -> Tensor:
    shape, layout = options["shape"], native_layout(codes, scales, options)
    if has_whole_chunks(options):
        tensors = out, x, codes, native_scales(scales), bias
        launch("int_linear", tensors, (*layout, options["precise"]))
    else:
        _multiply(out, x, int_bands(codes, scales, shape, layout, x.dtype), bias)
    return out


def fp8_linear(
    x: Tensor, q: Tensor, scale: Tensor, bias: Tensor | None, *, granularity: Granularity | None
) -> Tensor:
    out = empty((*x.shape[:-1], len(q)), x.dtype)
    scale, block = as_grid(q, scale, granularity)
    if forward.has_few_rows(x) and q.dtype == torch.float8_e4m3fn:
        launch("fp8_linear_few", (out, x, q, bias, scale), block)
    else:
        _multiply(out, x, fp8_bands(q, scale, block, x.dtype), bias)
    return out


def int_embedding(ids: Tensor, codes: Tensor, scales: Tensor, **options: Any) -> Tensor:
    count, width = options["shape"]
    out = empty((*ids.shape, width), options["dtype"])
    tensors = out, codes, native_scales(scales), torch.atleast_2d(ids)
    launch("int_rows", tensors, (*native_layout(codes, scales, options), count))
    return out


def fp8_embedding(
    ids: Tensor, q: Tensor, scale: Tensor, *, granularity: Granularity, dtype: torch.dtype
) -> Tensor:
    out = empty((*ids.shape, q.shape[1]), dtype)
    scale, block = as_grid(q, scale, granularity)
    launch("fp8_rows", (out, q, scale, torch.atleast_2d(ids)), _fp8_scalars(q, block))
    return out


def trained_int_linear(
    x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, **options: Any
) -> Tensor:
    run = partial(int_linear, x, codes, scales, bias, **options)
    bands = partial(
        int_bands, codes, scales, options["shape"], native_layout(codes, scales, options)
    )
    return trained.quantized(x, bias, options["shape"], run, bands)


def trained_fp8_linear(
    x: Tensor, q: Tensor, scale: Tensor, bias: Tensor | None, *, granularity: Granularity | None
) -> Tensor:
    run = partial(fp8_linear, x, q, scale, bias, granularity=granularity)
    bands = partial(fp8_bands, q, *as_grid(q, scale, granularity))
    return trained.quantized(x, bias, q.shape, run, bands)


def _multiply(out: Tensor, x: Tensor, bands: Bands, bias: Tensor | None) -> None:
    for outputs, weight in bands:
        target, own = out[..., outputs], None if bias is None else bias[outputs]
        if forward.torch_is_faster(x.dtype):
            target.copy_(torch.nn.functional.linear(x, weight, own))
        else:
            launch("product", (target, x, weight, own, None, None, None), (0, False))


def int_bands(
    codes: Tensor,
    scales: Tensor,
    shape: tuple[int, int],
    layout: tuple[int, int],
    dtype: torch.dtype,
) -> Bands:
    cuts = integer.bands(shape, _BAND)
    buffer = empty((shape[1], cuts[0].stop), dtype)
    for rows in cuts:
        tiles = integer.covering(rows)
        band = buffer[:, : rows.stop - rows.start]
        launch("int_transposed", (band, codes[tiles], native_scales(scales)[tiles]), layout)
        yield rows, band.t()


def fp8_bands(q: Tensor, scale: Tensor, block: Block, dtype: torch.dtype) -> Bands:
    cuts = integer.bands(q.shape, _BAND, block[0])
    buffer = empty((cuts[0].stop, q.shape[1]), dtype)
    for rows in cuts:
        band = buffer[: rows.stop - rows.start]
        own = scale[integer.covering(rows, block[0])]
        launch("fp8_rows", (band, q[rows], own, None), _fp8_scalars(q, block))
        yield rows, band


def as_grid(q: Tensor, scale: Tensor, granularity: Granularity | None) -> tuple[Tensor, Block]:
    """Return fp32 scales [down, across] and their block. A single scale is repeated by row."""
    block = block_of(q.shape, scale.shape, granularity)
    scale = forward.cast(scale.view(grid_of(q.shape, block)), torch.float32)
    return (scale.expand(len(q), 1), (1, block[1])) if scale.numel() == 1 else (scale, block)


def has_whole_chunks(options: Mapping[str, Any]) -> bool:
    """Return whether the weight's groups are such that a kernel can multiply by its codes."""
    size = options["group_size"]
    return bool(size % integer.CHUNK == 0 or size >= options["shape"][1])


def native_layout(codes: Tensor, scales: Tensor, options: Mapping[str, Any]) -> tuple[int, int]:
    """Return the group size and the format's number, from the keywords of an integer op."""
    return options["group_size"], _NUMBERS[integer.format_name(codes, scales, options["format"])]


def native_scales(scales: Tensor) -> Tensor:
    """The library takes all 8-bit floats as plain bytes, and knows them by FP8's dtypes."""
    return scales.view(torch.float8_e5m2) if scales.dtype == integer.EXPONENTS else scales


def _fp8_scalars(q: Tensor, block: Block) -> tuple[float, ...]:
    return *block, q.dtype == torch.float8_e5m2


def attach() -> None:
    attach_op(integer.int_linear, int_linear, trained_int_linear, also=tiles_fit, reads=reads_codes)
    attach_op(fp8.fp8_linear, fp8_linear, trained_fp8_linear, reads=reads_fp8)
    attach_op(integer.int_embedding, int_embedding, also=_int_lookup_fits, reads=reads_codes)
    attach_op(fp8.fp8_embedding, fp8_embedding, also=_lookup_fits, reads=reads_fp8)


def reads_codes(first: Tensor, codes: Tensor, scales: Tensor, *others: object) -> bool:
    is_mxfp4 = scales.dtype == integer.EXPONENTS
    return readable(first, codes, *others) and readable(native_scales(scales), rare=is_mxfp4)


def reads_fp8(first: Tensor, q: Tensor, scale: Tensor, *others: object) -> bool:
    scale = scale if scale.dim() else scale[None]
    return readable(first, scale, *others) and readable(q, rare=True) and is_dense(q)


def tiles_fit(first: Tensor, codes: Tensor, scales: Tensor, *_: object, **__: object) -> bool:
    return codes.is_contiguous() and scales.is_contiguous()


def _lookup_fits(ids: Tensor, *_: object, dtype: torch.dtype, **__: object) -> bool:
    return ids.dim() <= 2 and dtype != torch.float64


def _int_lookup_fits(*args: Any, **kwargs: Any) -> bool:
    return tiles_fit(*args) and _lookup_fits(*args, **kwargs)
