"""The output projection fused with its loss. K input width, N vocabulary size, R rank."""

import math
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from boostr.labels import IGNORED_LABEL
from boostr.ops.arguments import (
    Dims,
    InvalidArgument,
    as_rows,
    check_dtype,
    check_range,
    has_values,
    wide_dtype,
)
from boostr.ops.checking import normal, sliced
from boostr.ops.context import recomputed
from boostr.ops.linear import validate_linear
from boostr.ops.registry import Sample, op

Reduction = Literal["sum", "none"]
_LOGITS = 1 << 21  # how many logits `loss_in_chunks` holds at a time
_LEAST_ROWS = 64  # with smaller chunks, dequantising a head for each would be a noticeable cost


def _validate(x: Tensor, weight: Tensor, labels: Any, bias: Any, **options: Any) -> None:
    validate_loss(validate_linear(x, weight, bias), x, labels, **options)


def validate_loss(
    dims: Dims, x: Tensor, labels: Any, *, narrow: Any, up: Any, cap: Any, reduction: Any, **_: Any
) -> None:
    if cap is not None and not (isinstance(cap, int | float) and 0 < cap < math.inf):
        raise InvalidArgument("cap", "a finite number above 0", cap)
    if reduction not in ("sum", "none"):
        raise InvalidArgument("reduction", '"sum" or "none"', reduction)
    if narrow is not None or up is not None:
        dims.floats("up", up, "NR")
        dims.floats("narrow", narrow, "*R")
        check_dtype("up", up, x.dtype)
        check_dtype("narrow", narrow, x.dtype)
        if narrow is not None and narrow.shape[:-1] != x.shape[:-1]:
            raise InvalidArgument("narrow", "one row for each row of x", list(narrow.shape))
    if not isinstance(labels, Tensor) or labels.device != x.device:
        got = getattr(labels, "device", labels)
        raise InvalidArgument("labels", f"a tensor on {x.device}", got)
    if labels.shape != x.shape[:-1]:
        raise InvalidArgument("labels", f"shape {list(x.shape[:-1])}", list(labels.shape))
    check_dtype("labels", labels, torch.int64)
    check_range("labels", labels.masked_fill(labels == IGNORED_LABEL, 0), 0, dims["N"] - 1)


def _samples(dtype: torch.dtype) -> Iterator[Sample]:
    labels = torch.randint(37, (2, 9)).masked_fill(torch.rand(2, 9) < 0.3, IGNORED_LABEL)
    yield Sample(normal(dtype, 2, 9, 20), normal(dtype, 37, 20, scale=0.3), labels)
    x, weight = sliced(dtype, 18, 33), normal(dtype, 5000, 33, scale=0.05)
    yield Sample(x, weight, torch.full((18,), IGNORED_LABEL))
    yield Sample(x, weight, labels.flatten(), normal(dtype, 5000, scale=0.3))
    yield Sample(x, weight, labels.flatten(), cap=0.5)
    yield Sample(x, weight, labels.flatten(), narrow=x[:, :3] / 2, up=weight[:, 3:6] * 2)
    # A single label's loss shows any rounding of a logit, so these logits are exact.
    x, weight = (torch.randint(-2, 3, shape).to(dtype) / 2 for shape in [(2, 9, 33), (40, 33)])
    yield Sample(x, weight, labels, weight[:, 0].clone(), reduction="none")


@op(samples=_samples, validate=_validate, autocast=True)
def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None = None,
    *,
    narrow: Tensor | None = None,
    up: Tensor | None = None,
    cap: float | None = None,
    reduction: Reduction = "sum",
) -> Tensor:
    """Return the summed cross-entropy of the logits `linear(x, weight, bias)` at labels [...].

    Labels of -100 are ignored. For a LoRA adapter, `linear(narrow [..., R], up [N, R])` is added to
    the logits. With a `cap`, they then become cap * tanh(logits / cap). With `reduction="none"`,
    each label's loss is returned, and 0 for an ignored one. Raises `InvalidArgument` for mismatched
    tensors or a label outside the vocabulary.
    """
    return cross_entropy(F.linear(x, weight, bias), labels, narrow, up, cap, reduction)


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    narrow: Tensor | None = None,
    up: Tensor | None = None,
    cap: float | None = None,
    reduction: Reduction = "sum",
) -> Tensor:
    """Finish `linear_cross_entropy`, given the logits of its projection."""
    if narrow is not None and up is not None:
        logits = logits + F.linear(narrow, up)
    if cap is not None:
        logits = (logits / cap).tanh() * cap
    wide = logits.to(wide_dtype(logits)).reshape(-1, logits.shape[-1])
    loss = F.cross_entropy(wide, labels.flatten(), ignore_index=IGNORED_LABEL, reduction=reduction)
    return loss if reduction == "sum" else loss.view(labels.shape)


def loss_in_chunks(
    head: Callable[[Tensor], Tensor],
    x: Tensor,
    labels: Tensor,
    vocabulary: int,
    *,
    narrow: Tensor | None = None,
    up: Tensor | None = None,
    cap: float | None = None,
    reduction: Reduction = "sum",
) -> Tensor:
    """Compute `linear_cross_entropy` for any head, recomputing its logits by chunk for backward."""
    targets = labels.flatten()
    rows = torch.arange(len(targets), device=labels.device)
    rows = rows[targets != IGNORED_LABEL] if has_values(labels) else rows
    columns = [
        t[rows] for t in (as_rows(x), targets, *([] if narrow is None else [as_rows(narrow)]))
    ]

    def loss(inputs: Tensor, targets: Tensor, narrow: Tensor | None = None) -> Tensor:
        return cross_entropy(head(inputs), targets, narrow, up, cap, "none")

    size = max(_LOGITS // vocabulary, _LEAST_ROWS)
    chunks = zip(*(column.split(size) for column in columns), strict=True)
    losses = torch.cat(
        [recomputed(loss, *c) if torch.is_grad_enabled() else loss(*c) for c in chunks]
    )
    if reduction == "sum":
        return losses.sum()
    return losses.new_zeros(len(targets)).index_put((rows,), losses).view(labels.shape)
