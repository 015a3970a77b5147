"""Projections. K input width, N output width, R rank."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from boostr.ops.arguments import Dims, check_dtype, check_number
from boostr.ops.checking import normal, sliced
from boostr.ops.registry import Sample, op


def validate_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Dims:
    dims = Dims()
    dims.floats("weight", weight, "NK")
    dims.floats("x", x, "*K")
    dims.optional_floats("bias", bias, "N")
    check_dtype("x", x, weight.dtype)
    check_dtype("bias", bias, weight.dtype)
    return dims


def _validate_lora(
    x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
) -> None:
    dims = validate_linear(x, weight, bias)
    dims.floats("down", down, "RK")
    dims.floats("up", up, "NR")
    check_dtype("up", up, down.dtype)
    check_number("scale", scale)


def _samples(dtype: torch.dtype) -> Iterator[Sample]:
    # Row counts on both sides of each kernel's tiles and blocks, with widths that leave tails.
    sizes = [(1, 1, 1), (1, 576, 193), (2, 33, 7), (3, 64, 50), (5, 129, 31), (8, 200, 67)]
    sizes += [(13, 95, 16), (33, 16, 3), (32, 40, 99), (4, 17, 300), (37, 1601, 101)]
    sizes += [(64, 128, 256), (1100, 31, 35)]
    for rows, width, outputs in sizes:
        weight = normal(dtype, outputs, width, scale=width**-0.5)
        yield Sample(normal(dtype, rows, width), weight)
        yield Sample(sliced(dtype, 1, rows, width), weight, normal(dtype, outputs))
    yield Sample(normal(dtype, 45), sliced(dtype, 21, 45))
    yield Sample(sliced(dtype, 20, 2, 45, step=2).transpose(0, 1), sliced(dtype, 21, 45))


def _lora_samples(dtype: torch.dtype) -> Iterator[Sample]:
    sizes = (1, 64, 40, 16), (5, 33, 7, 1), (70, 790, 101, 20), (40, 50, 830, 3), (1100, 20, 9, 40)
    for rows, width, outputs, rank in sizes:
        x, weight = sliced(dtype, 1, rows, width), normal(dtype, outputs, width, scale=width**-0.5)
        down, up = normal(dtype, rank, width, scale=width**-0.5), sliced(dtype, outputs, rank)
        yield Sample(x, weight, None, down, up, 0.25)
        yield Sample(x, weight, normal(dtype, outputs), down, up.contiguous(), 2)


@op(samples=_samples, validate=validate_linear, autocast=True)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return x [..., K] times the transpose of weight [N, K], plus bias [N].

    Raises `InvalidArgument` if their shapes, dtypes or devices do not match.
    """
    return F.linear(x, weight, bias)


@op(samples=_lora_samples, validate=_validate_lora, autocast=True)
def lora_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
) -> Tensor:
    """Compute `linear` with weight + scale * up [N, R] @ down [R, K], without forming that sum.

    `down` and `up` may have a wider dtype than x, and a kernel may round them to x's. Raises
    `InvalidArgument` for mismatched tensors.
    """
    update = F.linear(F.linear(x.to(down.dtype), down) * scale, up)
    return (F.linear(x, weight, bias) + update).to(x.dtype)
