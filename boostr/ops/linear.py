"""Projections. K input width, N output width, R rank."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from boostr.labels import IGNORED_LABEL
from boostr.ops.arguments import (
    Dims,
    InvalidArgument,
    check_dtype,
    check_number,
    check_range,
    wide_dtype,
)
from boostr.ops.registry import op
from boostr.ops.samples import Sample, normal, sliced


def _validate(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    dims = Dims()
    dims.floats("weight", weight, "NK")
    dims.floats("x", x, "*K")
    dims.optional_floats("bias", bias, "N")
    check_dtype("x", x, weight.dtype)
    check_dtype("bias", bias, weight.dtype)


def _validate_lora(
    x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
) -> None:
    _validate(x, weight, bias)
    dims = Dims()
    dims.floats("weight", weight, "NK")
    dims.floats("down", down, "RK")
    dims.floats("up", up, "NR")
    check_dtype("up", up, down.dtype)
    check_number("scale", scale)


def _validate_loss(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None,
    *,
    narrow: Tensor | None,
    up: Tensor | None,
) -> None:
    _validate(x, weight, bias)
    if narrow is not None or up is not None:
        dims = Dims()
        dims.floats("weight", weight, "NK")
        dims.floats("up", up, "NR")
        dims.floats("narrow", narrow, "*R")
        check_dtype("up", up, x.dtype)
        check_dtype("narrow", narrow, x.dtype)
        if narrow is not None and narrow.shape[:-1] != x.shape[:-1]:
            raise InvalidArgument("narrow", "a row for each of x's", list(narrow.shape))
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


def _lora_samples(dtype: torch.dtype) -> Iterator[Sample]:
    sizes = (1, 64, 40, 16), (5, 33, 7, 1), (70, 790, 101, 20), (40, 50, 830, 3), (1100, 20, 9, 40)
    for rows, width, outputs, rank in sizes:
        x, weight = sliced(dtype, 1, rows, width), normal(dtype, outputs, width, scale=width**-0.5)
        down, up = normal(dtype, rank, width, scale=width**-0.5), sliced(dtype, outputs, rank)
        yield Sample(x, weight, None, down, up, 0.25)
        yield Sample(x, weight, normal(dtype, outputs), down, up.contiguous(), 2)


def _loss_samples(dtype: torch.dtype) -> Iterator[Sample]:
    labels = torch.randint(37, (2, 9)).masked_fill(torch.rand(2, 9) < 0.3, IGNORED_LABEL)
    yield Sample(normal(dtype, 2, 9, 20), normal(dtype, 37, 20, scale=0.3), labels)
    x, weight = sliced(dtype, 18, 33), normal(dtype, 5000, 33, scale=0.05)
    yield Sample(x, weight, torch.full((18,), IGNORED_LABEL))
    yield Sample(x, weight, labels.flatten(), normal(dtype, 5000, scale=0.3))
    yield Sample(x, weight, labels.flatten(), narrow=x[:, :3] / 2, up=weight[:, 3:6] * 2)


@op(samples=_samples, validate=_validate, autocast=True)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x [..., K] times the transpose of weight [N, K], plus bias [N]."""
    return F.linear(x, weight, bias)


@op(samples=_lora_samples, validate=_validate_lora, autocast=True)
def lora_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
) -> Tensor:
    """`linear` with the weight plus scale * up [N, R] @ down [R, K], a sum that is never formed.

    `down` and `up` may have a wider dtype than x. A kernel may round them to x's.
    """
    update = F.linear(F.linear(x.to(down.dtype), down) * scale, up)
    return (F.linear(x, weight, bias) + update).to(x.dtype)


@op(samples=_loss_samples, validate=_validate_loss, autocast=True)
def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None = None,
    *,
    narrow: Tensor | None = None,
    up: Tensor | None = None,
) -> Tensor:
    """The summed cross-entropy of `linear(x, weight, bias)` at labels [...] other than -100.

    An adapter adds `linear(narrow [..., R], up [N, R])` to the logits.
    """
    logits = F.linear(x, weight, bias)
    if narrow is not None and up is not None:
        logits = logits + F.linear(narrow, up)
    return summed_cross_entropy(logits, labels)


def summed_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    wide = logits.to(wide_dtype(logits)).reshape(-1, logits.shape[-1])
    return F.cross_entropy(wide, labels.flatten(), ignore_index=IGNORED_LABEL, reduction="sum")
