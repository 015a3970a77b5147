"""Argument checks of the ops in `fp8`, whose docstring gives the letters."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from boostr.ops.arguments import Dims, InvalidArgument, check_choice, check_dtype, has_values
from boostr.ops.scale_blocks import Granularity, asked_block, block_of, grid_of

FORMATS = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


def granularity_beside(scale: object, granularity: Granularity) -> Granularity | None:
    """When quantising with a given scale: None where that scale's own shape tells the blocks."""
    single = isinstance(scale, Tensor) and scale.numel() == 1
    return None if granularity == "tensor" or single else granularity


def _check_scale(like: Tensor, scale: Tensor, granularity: Granularity | None) -> None:
    if not isinstance(scale, Tensor) or not scale.is_floating_point():
        raise InvalidArgument("scale", "a floating-point tensor", getattr(scale, "dtype", scale))
    if scale.device != like.device:
        raise InvalidArgument("scale", f"a tensor on {like.device}", f"one on {scale.device}")
    grid = grid_of(like.shape, block_of(like.shape, scale.shape, granularity))
    fits = scale.shape == grid if min(grid) > 1 else scale.numel() == math.prod(grid)
    if like.numel() and not fits:
        raise InvalidArgument("scale", f"one for each of {list(grid)} blocks", list(scale.shape))


def quantize(
    x: Tensor, *, format: str, granularity: Granularity, scale: Tensor | float | None
) -> None:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        raise InvalidArgument("x", "a floating-point tensor", getattr(x, "dtype", type(x).__name__))
    check_choice("format", format, tuple(FORMATS))
    asked_block(x.shape, granularity)
    if scale is None:
        return
    if isinstance(scale, int | float):
        scale = torch.tensor(scale, dtype=torch.float32, device="cpu")
    else:
        _check_scale(x, scale, granularity_beside(scale, granularity))
    if scale.is_cpu and has_values(scale):
        held = scale.detach().float().flatten()
        if len(bad := held[~(held.isfinite() & (held > 0))]):
            raise InvalidArgument("scale", "finite fp32 values above 0", float(bad[0]))


def dequantize(q: Tensor, scale: Tensor, *, granularity: Granularity | None) -> None:
    if getattr(q, "dtype", None) not in FORMATS.values():
        raise InvalidArgument("q", "an e4m3 or e5m2 tensor", getattr(q, "dtype", type(q).__name__))
    _check_scale(q, scale, granularity)
    if granularity is None and q.dim() == scale.dim() == 2:
        _refuse_if_partial(q.shape, scale.shape)


def _refuse_if_partial(shape: Sequence[int], grid: Sequence[int]) -> None:
    """Eight scales across 960 values may be for blocks of 120, but more likely for ones of 128."""
    for size, count in zip(shape, grid, strict=True):
        usual = 1 << (size // max(count, 1) - 1).bit_length()
        if count > 1 and usual >= 16 and size % usual and -(-size // usual) == count:
            expected = (
                f"a block's size, since {size} values may be blocks of {size // count} or {usual}"
            )
            raise InvalidArgument("granularity", expected, None)


def linear(
    x: Tensor, q: Tensor, scale: Tensor, bias: Tensor | None, *, granularity: Granularity | None
) -> None:
    dequantize(q, scale, granularity=granularity)
    dims = Dims()
    dims.floats("q", q, "NK")
    dims.floats("x", x, "*K")
    dims.optional_floats("bias", bias, "N")
    check_dtype("bias", bias, x.dtype)
    if x.dtype in FORMATS.values():
        raise InvalidArgument("x", "a dtype of 16 bits or more", x.dtype)


def embedding(ids: Tensor, q: Tensor, scale: Tensor, *, granularity: Granularity) -> None:
    dequantize(q, scale, granularity=granularity)
    dims = Dims()
    dims.floats("q", q, "NK")
    dims.ids("ids", ids, len(q))
    if not q.numel():
        raise InvalidArgument("q", "a table that is not empty", list(q.shape))


def matmul(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor) -> None:
    dims = Dims()
    for arg, q, scale, letters in ("a", a, a_scale, "MK"), ("b", b, b_scale, "NK"):
        dims.floats(arg, q, letters)
        dequantize(q, scale, granularity="tensor")
