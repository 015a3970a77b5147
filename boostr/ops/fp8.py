"""FP8 tensors, whose real values are their codes times the scale of their block.

For blocks, a tensor is seen as a matrix [rows, last dimension]. K input width, N output width.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from einops import reduce
from torch import Tensor

from boostr.ops.arguments import (
    Dims,
    InvalidArgument,
    check_choice,
    check_dtype,
    has_values,
    wide_dtype,
)
from boostr.ops.checking import normal, sliced
from boostr.ops.linear import linear
from boostr.ops.registry import Sample, op

FORMATS = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
Granularity = str | Sequence[int]  # "tensor", "row", or a block's shape
Block = tuple[int, int]  # the height and width of the values that share a scale


def multiplies_fp8(device: torch.device) -> bool:
    """Return whether `device` has FP8 tensor cores, as NVIDIA's GPUs do since Ada and Hopper."""
    nvidia = device.type == "cuda" and not torch.version.hip
    return nvidia and torch.cuda.get_device_capability(device) >= (8, 9)


def asked_block(shape: Sequence[int], granularity: Granularity) -> Block:
    """Return the block that `granularity` stands for in a tensor of this shape."""
    rows, width = (max(size, 1) for size in _as_matrix(shape))
    match granularity:
        case "tensor":
            return rows, width
        case "row":
            return 1, width
        case [int(down), int(across)] if down > 0 and across > 0:
            if len(shape) != 2:
                raise InvalidArgument("granularity", "a block only for a matrix", list(shape))
            return min(down, rows), min(across, width)
    raise InvalidArgument("granularity", "'tensor', 'row' or a block's shape", repr(granularity))


def block_of(shape: Sequence[int], scale: Sequence[int], granularity: Granularity | None) -> Block:
    """Return the block for `granularity`, or if that is None, infer it from the scale's shape."""
    rows, width = _as_matrix(shape)
    if granularity is not None:
        return asked_block(shape, granularity)
    if math.prod(scale) == 1:
        return max(rows, 1), max(width, 1)
    if tuple(scale) in ((*shape[:-1], 1), tuple(shape[:-1])):
        return 1, max(width, 1)
    if len(shape) == len(scale) == 2 and all(scale) and not (rows % scale[0] or width % scale[1]):
        return rows // scale[0], width // scale[1]
    expected = f"a block shape, as scales {list(scale)} do not cut {list(shape)} into whole blocks"
    raise InvalidArgument("granularity", expected, None)


def grid_of(shape: Sequence[int], block: Block) -> Block:
    """Return the number of blocks down and across."""
    rows, width = _as_matrix(shape)
    return -(-rows // block[0]), -(-width // block[1])


def scale_shape(shape: Sequence[int], granularity: Granularity) -> tuple[int, ...]:
    if isinstance(granularity, str):
        return () if granularity == "tensor" else (*shape[:-1], 1)
    return grid_of(shape, asked_block(shape, granularity))


def _broadcastable(scale: Tensor, shape: Sequence[int], block: Block) -> Tensor:
    """Repeat `scale` so that it broadcasts over the tensor seen as a matrix."""
    if not math.prod(shape):
        return scale.new_ones(())
    scale = scale.reshape(grid_of(shape, block))
    for dim, size in enumerate(_as_matrix(shape)):
        if scale.shape[dim] not in (1, size):
            scale = scale.repeat_interleave(block[dim], dim).narrow(dim, 0, size)
    return scale


def _as_matrix(shape: Sequence[int]) -> Block:
    return math.prod(shape[:-1]), math.prod(shape[-1:])


def _granularity_with(scale: object, granularity: Granularity) -> Granularity | None:
    """Return the granularity to use with a given scale, or None to infer it from the scale."""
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


def _validate_quantize(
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
        _check_scale(x, scale, _granularity_with(scale, granularity))
    if scale.is_cpu and has_values(scale):
        held = scale.detach().float().flatten()
        if len(bad := held[~(held.isfinite() & (held > 0))]):
            raise InvalidArgument("scale", "finite fp32 values above 0", float(bad[0]))


def _validate_dequantize(q: Tensor, scale: Tensor, *, granularity: Granularity | None) -> None:
    if getattr(q, "dtype", None) not in FORMATS.values():
        raise InvalidArgument("q", "an e4m3 or e5m2 tensor", getattr(q, "dtype", type(q).__name__))
    _check_scale(q, scale, granularity)
    if granularity is None and q.dim() == scale.dim() == 2:
        _refuse_if_partial(q.shape, scale.shape)


def _refuse_if_partial(shape: Sequence[int], grid: Sequence[int]) -> None:
    """Refuse an ambiguous grid: 8 scales for 960 values may mean blocks of 120 or of 128."""
    for size, count in zip(shape, grid, strict=True):
        usual = 1 << (size // max(count, 1) - 1).bit_length()
        if count > 1 and usual >= 16 and size % usual and -(-size // usual) == count:
            expected = f"a block shape: {size} values may be blocks of {size // count} or {usual}"
            raise InvalidArgument("granularity", expected, None)


def _validate_linear(
    x: Tensor, q: Tensor, scale: Tensor, bias: Tensor | None, *, granularity: Granularity | None
) -> None:
    _validate_dequantize(q, scale, granularity=granularity)
    dims = Dims()
    dims.floats("q", q, "NK")
    dims.floats("x", x, "*K")
    dims.optional_floats("bias", bias, "N")
    check_dtype("bias", bias, x.dtype)
    if x.dtype in FORMATS.values():
        raise InvalidArgument("x", "a dtype of 16 bits or more", x.dtype)


def _validate_embedding(ids: Tensor, q: Tensor, scale: Tensor, *, granularity: Granularity) -> None:
    _validate_dequantize(q, scale, granularity=granularity)
    dims = Dims()
    dims.floats("q", q, "NK")
    dims.ids("ids", ids, len(q))
    if not q.numel():
        raise InvalidArgument("q", "a table that is not empty", list(q.shape))


def _validate_matmul(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor) -> None:
    dims = Dims()
    for arg, q, scale, letters in ("a", a, a_scale, "MK"), ("b", b, b_scale, "NK"):
        dims.floats(arg, q, letters)
        _validate_dequantize(q, scale, granularity="tensor")


def _weights(outputs: int, width: int) -> Iterator[tuple[Tensor, Tensor, Granularity]]:
    weight = torch.randn(outputs, width) * (0.5 + torch.rand(outputs, 1)) * width**-0.5
    kinds: Any = ("e4m3", "row"), ("e4m3", "tensor"), ("e4m3", (16, 24)), ("e5m2", "row")
    for format, granularity in kinds:
        yield *fp8_quantize.reference(weight, format=format, granularity=granularity), granularity


def _linear_samples(dtype: torch.dtype) -> Iterator[Sample]:
    sizes = (1, 576, 193), (1, 1, 1), (2, 33, 7), (3, 64, 50), (8, 200, 67), (37, 301, 101)
    for rows, width, outputs in *sizes, (70, 48, 21):
        for q, scale, granularity in _weights(outputs, width):
            bias = normal(dtype, outputs) if granularity != "tensor" else None
            yield Sample(sliced(dtype, 1, rows, width), q, scale, bias, granularity=granularity)


def _embedding_samples(dtype: torch.dtype) -> Iterator[Sample]:
    for q, scale, granularity in _weights(37, 75):
        yield Sample(torch.randint(37, (2, 9)), q, scale, granularity=granularity, dtype=dtype)


def _samples(dtype: torch.dtype) -> Iterator[Sample]:
    yield Sample(sliced(dtype, 2, 3, 17), granularity="row")
    yield Sample(normal(dtype, 37, 75), format="e5m2", granularity=(16, 24))
    yield Sample(normal(dtype, 9, 1100) * 2.0 ** -torch.arange(1100).remainder(23).to(dtype))
    yield Sample(normal(dtype, 5, 40, scale=200), granularity="row", scale=torch.rand(5, 1) + 0.1)


def _matmul_samples(dtype: torch.dtype) -> Iterator[Sample]:
    for (rows, width, outputs), format in ((32, 64, 48), "e4m3"), ((5, 33, 7), "e5m2"):
        # Small whole numbers, whose sums are exact even in the tensor cores' short accumulators.
        a, b = (torch.randint(-4, 5, (width, count)).t() for count in (rows, outputs))
        a, b = a.to(FORMATS[format]), b.to(FORMATS["e4m3"])
        yield Sample(a, torch.tensor([0.5]), b, torch.tensor([0.125]), dtype=dtype)


def _dequantize_samples() -> Iterator[Sample]:
    for q, scale, granularity in _weights(37, 75):
        yield Sample(q, scale, granularity=granularity)


@op(samples=_samples, validate=_validate_quantize)
def fp8_quantize(
    x: Tensor,
    *,
    format: str = "e4m3",
    granularity: Granularity = "tensor",
    scale: Tensor | float | None = None,
) -> tuple[Tensor, Tensor]:
    """Return FP8 codes q and their scale, with x close to q * scale.

    `format` is "e4m3" or "e5m2". Values round to nearest even, and saturate. The fp32 scale is a
    scalar for the `granularity` "tensor", [..., 1] for "row", and [down, across] for a block's
    shape, where the last blocks may be partial. Unless `scale` is given, it is a block's largest
    magnitude divided by the largest code, or 1 for zeros. An infinity or a NaN spreads to that
    scale, so an overflow shows. Raises `InvalidArgument` for a bad format, granularity or scale.
    """
    largest = torch.finfo(FORMATS[format]).max
    wide = x.detach().to(wide_dtype(x)).reshape(_as_matrix(x.shape))
    scale, block = scale_and_block(x, granularity, scale)
    if scale is None:
        shape = scale_shape(x.shape, granularity)
        sizes = _largest(wide, block).view(shape) if x.numel() else wide.new_zeros(shape)
        scale = (sizes / largest).float().clamp(min=torch.finfo(torch.float32).tiny)
        scale = scale.masked_fill(sizes == 0, 1)
    codes = (wide / _broadcastable(scale.detach(), x.shape, block)).clamp_(-largest, largest)
    return codes.to(FORMATS[format]).view(x.shape), scale


def scale_and_block(
    x: Tensor, granularity: Granularity, scale: Tensor | float | None
) -> tuple[Tensor | None, Block]:
    """Return the given scale in fp32, if any, and the block of values that share a scale."""
    if scale is None:
        return None, asked_block(x.shape, granularity)
    scale = torch.as_tensor(scale, dtype=torch.float32, device=x.device)
    return scale, block_of(x.shape, scale.shape, _granularity_with(scale, granularity))


def _largest(matrix: Tensor, block: Block) -> Tensor:
    down, across = grid_of(matrix.shape, block)
    margins = 0, across * block[1] - matrix.shape[1], 0, down * block[0] - len(matrix)
    sizes = F.pad(matrix.abs(), margins) if any(margins) else matrix.abs()
    return reduce(sizes, "(down h) (across w) -> down across", "max", down=down, across=across)


@op(samples=_dequantize_samples, validate=_validate_dequantize)
def fp8_dequantize(q: Tensor, scale: Tensor, *, granularity: Granularity | None = None) -> Tensor:
    """Return q * scale in fp32, for FP8 codes q.

    Without `granularity`, the blocks are inferred from the scale's shape. Raises `InvalidArgument`
    if the scale does not fit q, or if the blocks may be partial and no granularity is given.
    """
    scales = _broadcastable(scale.float(), q.shape, block_of(q.shape, scale.shape, granularity))
    return (q.float().reshape(_as_matrix(q.shape)) * scales).view(q.shape)


@op(samples=_linear_samples, validate=_validate_linear)
def fp8_linear(
    x: Tensor,
    q: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    granularity: Granularity | None = None,
) -> Tensor:
    """Compute `linear` with the weight `fp8_dequantize(q [N, K], scale)`, which gets no gradient.

    q must be finite, since a kernel may read the code for NaN as a number. A kernel may also
    overflow where x exceeds 1e19. Raises `InvalidArgument` like `linear` and `fp8_dequantize`.
    """
    weight = fp8_dequantize.reference(q.detach(), scale.detach(), granularity=granularity)
    return F.linear(x, weight.to(x.dtype), bias)


@op(samples=_matmul_samples, validate=_validate_matmul)
def fp8_matmul(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, *, dtype: torch.dtype
) -> Tensor:
    """Multiply a [M, K] by the transpose of b [N, K], where both are FP8 with one scale each."""
    left, right = (fp8_dequantize(*pair).to(dtype) for pair in ((a, a_scale), (b, b_scale)))
    return linear(left, right)


@op(samples=_embedding_samples, validate=_validate_embedding)
def fp8_embedding(
    ids: Tensor, q: Tensor, scale: Tensor, *, granularity: Granularity, dtype: torch.dtype
) -> Tensor:
    """Look up the rows `ids` of the table `fp8_dequantize(q [N, K], scale)`, in `dtype`."""
    height, width = asked_block(q.shape, granularity)
    scale = scale.reshape(grid_of(q.shape, (height, width)))
    codes = F.embedding(ids.flatten(), q.view(torch.uint8)).view(q.dtype)
    rows = fp8_dequantize.reference(codes, scale[ids.flatten() // height], granularity=(1, width))
    return rows.to(dtype).view(*ids.shape, q.shape[1])
