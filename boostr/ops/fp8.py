"""FP8 values, each of which stands for itself times its block's scale.

K input width, N output width.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from boostr.ops import fp8_arguments as validate
from boostr.ops.arguments import wide_dtype
from boostr.ops.fp8_arguments import FORMATS as FORMATS
from boostr.ops.fp8_arguments import granularity_beside
from boostr.ops.linear import linear
from boostr.ops.registry import op
from boostr.ops.samples import Sample, normal, sliced
from boostr.ops.scale_blocks import (
    Block,
    Granularity,
    as_matrix,
    asked_block,
    block_of,
    grid_of,
    scale_shape,
    spread,
)


def _weights(outputs: int, width: int) -> Iterator[tuple[Tensor, Tensor, Granularity]]:
    weight = torch.randn(outputs, width) * (0.5 + torch.rand(outputs, 1)) * width**-0.5
    kinds: list[tuple[str, Granularity]] = [
        ("e4m3", "row"),
        ("e4m3", "tensor"),
        ("e4m3", (16, 24)),
        ("e5m2", "row"),
    ]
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


@op(samples=_samples, validate=validate.quantize)
def fp8_quantize(
    x: Tensor,
    *,
    format: str = "e4m3",
    granularity: Granularity = "tensor",
    scale: Tensor | float | None = None,
) -> tuple[Tensor, Tensor]:
    """(q, scale), with x close to q * scale. Rounds to nearest even, and saturates.

    Unless given, the scale is the largest magnitude over the largest code, or 1 for zeros: an fp32
    scalar for "tensor", [..., 1] for "row", or [down, across] for a matrix's blocks, of which the
    last may be partial. An infinity or a NaN makes such a scale one too, so an overflow shows.
    """
    largest = torch.finfo(FORMATS[format]).max
    wide = x.detach().to(wide_dtype(x)).reshape(as_matrix(x.shape))
    scale, block = scale_and_block(x, granularity, scale)
    if scale is None:
        shape = scale_shape(x.shape, granularity)
        sizes = _largest(wide, block).view(shape) if x.numel() else wide.new_zeros(shape)
        scale = (sizes / largest).float().clamp(min=torch.finfo(torch.float32).tiny)
        scale = scale.masked_fill(sizes == 0, 1)
    codes = (wide / spread(scale.detach(), x.shape, block)).clamp_(-largest, largest)
    return codes.to(FORMATS[format]).view(x.shape), scale


def scale_and_block(
    x: Tensor, granularity: Granularity, scale: Tensor | float | None
) -> tuple[Tensor | None, Block]:
    """A given scale in fp32, and the block that it or the granularity stands for."""
    if scale is None:
        return None, asked_block(x.shape, granularity)
    scale = torch.as_tensor(scale, dtype=torch.float32, device=x.device)
    return scale, block_of(x.shape, scale.shape, granularity_beside(scale, granularity))


def _largest(matrix: Tensor, block: Block) -> Tensor:
    down, across = grid_of(matrix.shape, block)
    margins = 0, across * block[1] - matrix.shape[1], 0, down * block[0] - len(matrix)
    sizes = F.pad(matrix.abs(), margins) if any(margins) else matrix.abs()
    return sizes.reshape(down, block[0], across, block[1]).amax((1, 3))


@op(samples=_dequantize_samples, validate=validate.dequantize)
def fp8_dequantize(q: Tensor, scale: Tensor, *, granularity: Granularity | None = None) -> Tensor:
    """q * scale, in fp32. The scale's shape tells the granularity, unless blocks are partial."""
    scales = spread(scale.float(), q.shape, block_of(q.shape, scale.shape, granularity))
    return (q.float().reshape(as_matrix(q.shape)) * scales).view(q.shape)


@op(samples=_linear_samples, validate=validate.linear)
def fp8_linear(
    x: Tensor,
    q: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    granularity: Granularity | None = None,
) -> Tensor:
    """`linear` with the weight `fp8_dequantize(q [N, K], scale)`, which takes no gradient.

    q must be finite: a kernel may take the code of NaN for a number. It may also overflow where
    x passes 1e19.
    """
    weight = fp8_dequantize.reference(q.detach(), scale.detach(), granularity=granularity)
    return F.linear(x, weight.to(x.dtype), bias)


@op(samples=_matmul_samples, validate=validate.matmul)
def fp8_matmul(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, *, dtype: torch.dtype
) -> Tensor:
    """a [M, K] times the transpose of b [N, K], both FP8 with one scale each."""
    left, right = (fp8_dequantize(*pair).to(dtype) for pair in ((a, a_scale), (b, b_scale)))
    return linear(left, right)


@op(samples=_embedding_samples, validate=validate.embedding)
def fp8_embedding(
    ids: Tensor, q: Tensor, scale: Tensor, *, granularity: Granularity, dtype: torch.dtype
) -> Tensor:
    """Rows of `fp8_dequantize(q [N, K], scale)`."""
    height, width = asked_block(q.shape, granularity)
    scale = scale.reshape(grid_of(q.shape, (height, width)))
    codes = F.embedding(ids.flatten(), q.view(torch.uint8)).view(q.dtype)
    rows = fp8_dequantize.reference(codes, scale[ids.flatten() // height], granularity=(1, width))
    return rows.to(dtype).view(*ids.shape, q.shape[1])
