"""Projections. K input width, N output width."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from boostr.ops.arguments import Dims, InvalidArgument, check_dtype, check_range, wide_dtype
from boostr.ops.registry import op
from boostr.ops.samples import Sample, normal, sliced

IGNORED_LABEL = -100


def _validate(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    dims = Dims()
    dims.floats("weight", weight, "NK")
    dims.floats("x", x, "*K")
    dims.optional_floats("bias", bias, "N")
    check_dtype("x", x, weight.dtype)
    check_dtype("bias", bias, weight.dtype)


def _validate_loss(x: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None) -> None:
    _validate(x, weight, bias)
    if not isinstance(labels, Tensor) or labels.device != x.device:
        raise InvalidArgument(
            "labels", f"a tensor on {x.device}", getattr(labels, "device", labels)
        )
    if labels.shape != x.shape[:-1]:
        raise InvalidArgument("labels", f"shape {list(x.shape[:-1])}", list(labels.shape))
    check_dtype("labels", labels, torch.int64)
    check_range("labels", labels.masked_fill(labels == IGNORED_LABEL, 0), 0, len(weight) - 1)


def _samples(dtype: torch.dtype) -> Iterator[Sample]:
    # Row counts on both sides of each kernel's tiles and blocks, with widths that leave tails.
    sizes = [(1, 1, 1), (1, 576, 193), (2, 33, 7), (3, 64, 50), (5, 129, 31), (8, 200, 67)]
    sizes += [
        (13, 95, 16),
        (33, 16, 3),
        (32, 40, 99),
        (4, 17, 300),
        (37, 1601, 101),
        (64, 128, 256),
        (1100, 31, 35),
    ]
    for rows, width, outputs in sizes:
        weight = normal(dtype, outputs, width, scale=width**-0.5)
        yield Sample(normal(dtype, rows, width), weight)
        yield Sample(sliced(dtype, 1, rows, width), weight, normal(dtype, outputs))
    yield Sample(normal(dtype, 45), sliced(dtype, 21, 45))
    yield Sample(sliced(dtype, 20, 2, 45, step=2).transpose(0, 1), sliced(dtype, 21, 45))


def _loss_samples(dtype: torch.dtype) -> Iterator[Sample]:
    labels = torch.randint(37, (2, 9)).masked_fill(torch.rand(2, 9) < 0.3, IGNORED_LABEL)
    yield Sample(normal(dtype, 2, 9, 20), normal(dtype, 37, 20, scale=0.3), labels)


@op(samples=_samples, validate=_validate, autocast=True)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x [..., K] times the transpose of weight [N, K], plus bias [N]."""
    return F.linear(x, weight, bias)


@op(samples=_loss_samples, validate=_validate_loss, autocast=True)
def linear_cross_entropy(
    x: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None = None
) -> Tensor:
    """The summed cross-entropy of `linear(x, weight, bias)` at labels [...] other than -100."""
    return summed_cross_entropy(F.linear(x, weight, bias), labels)


def summed_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    wide = logits.to(wide_dtype(logits)).reshape(-1, logits.shape[-1])
    return F.cross_entropy(wide, labels.flatten(), ignore_index=IGNORED_LABEL, reduction="sum")
