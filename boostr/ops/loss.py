"""`linear_cross_entropy` a chunk of rows at a time, from the steps that a backend provides."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from boostr.labels import IGNORED_LABEL
from boostr.ops.arguments import Dims, InvalidArgument, check_dtype, check_range, wide_dtype
from boostr.ops.gradients import Gradients, as_rows, first_order
from boostr.ops.linear import validate_linear
from boostr.ops.registry import op
from boostr.ops.samples import Sample, normal, sliced

_LEAST_ROWS = 256  # of logits at a time; with fewer, reading the weight again would show


def _validate(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None,
    *,
    narrow: Tensor | None,
    up: Tensor | None,
) -> None:
    validate_linear(x, weight, bias)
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
    labels = torch.randint(37, (2, 9)).masked_fill(torch.rand(2, 9) < 0.3, IGNORED_LABEL)
    yield Sample(normal(dtype, 2, 9, 20), normal(dtype, 37, 20, scale=0.3), labels)
    x, weight = sliced(dtype, 18, 33), normal(dtype, 5000, 33, scale=0.05)
    yield Sample(x, weight, torch.full((18,), IGNORED_LABEL))
    yield Sample(x, weight, labels.flatten(), normal(dtype, 5000, scale=0.3))
    yield Sample(x, weight, labels.flatten(), narrow=x[:, :3] / 2, up=weight[:, 3:6] * 2)


@op(samples=_samples, validate=_validate, autocast=True)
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


class Steps(NamedTuple):
    logits_bytes: int  # to hold at a time
    empty: Callable[[Sequence[int], torch.dtype], Tensor]
    zeros: Callable[[Sequence[int], torch.dtype], Tensor]
    product: Callable[..., Tensor]  # (out, a, b, bias=, adds=): out = a @ b + bias, or out += that
    # (logits, labels, differentiate): each row's loss. The logits give way to their gradients.
    losses: Callable[[Tensor, Tensor, bool], Tensor]
    multiply: Callable[[Tensor, Tensor, Tensor], object]  # (out, a, b)


def chunked_loss(
    steps: Steps,
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None,
    narrow: Tensor | None,
    up: Tensor | None,
) -> Tensor:
    factors = (x, weight) if narrow is None else (x, weight, narrow, up)
    arguments = steps, labels, torch.is_grad_enabled(), bias, *factors
    total: Tensor = _CrossEntropy.apply(*arguments)  # type: ignore[no-untyped-call]
    return total


class _CrossEntropy(torch.autograd.Function):
    """Takes the labelled rows, and their gradients while the logits are at hand.

    Those are of the plain sum and stay in fp32 until the backward pass scales them, so that in fp16
    neither the mean nor the loss scale pushes them out of range.
    """

    @staticmethod
    def forward(
        ctx: Any, steps: Steps, labels: Tensor, trains: bool, bias: Tensor | None, *factors: Tensor
    ) -> Tensor:
        """The logits are the sum of the products of `factors`: pairs of inputs and a weight."""
        needs = [trains and needed for needed in ctx.needs_input_grad[3:]]
        d_bias, *d_factors = (
            steps.zeros(t.shape, torch.float32) if needed and t is not None else None
            for t, needed in zip((bias, *factors), needs, strict=True)
        )
        xs, weights = [as_rows(x) for x in factors[::2]], factors[1::2]
        width, ctx.dtype, ctx.steps = len(weights[0]), weights[0].dtype, steps
        labelled = (labels.flatten() != IGNORED_LABEL).nonzero()[:, 0]
        most = max(steps.logits_bytes // (width * ctx.dtype.itemsize), _LEAST_ROWS)
        chunks = labelled.tensor_split(-(-len(labelled) // most)) if len(labelled) else ()
        buffer = steps.zeros((len(chunks[0]) if chunks else 0, width), ctx.dtype)
        total = labels.new_zeros((), dtype=torch.float64)
        for rows in chunks:
            inputs = [x[rows] for x in xs]
            logits = steps.product(buffer[: len(rows)], inputs[0], weights[0].t(), bias=bias)
            for x, weight in zip(inputs[1:], weights[1:], strict=True):
                steps.product(logits, x, weight.t(), adds=True)
            losses = steps.losses(logits, labels.flatten()[rows], any(needs))
            total += losses.sum(dtype=torch.float64)
            terms = zip(inputs, weights, d_factors[::2], d_factors[1::2], strict=True)
            for x, weight, d_x, d_weight in terms:
                if d_x is not None:
                    sums = steps.empty(x.shape, torch.float32)
                    as_rows(d_x)[rows] = steps.product(sums, logits, weight)
                if d_weight is not None:
                    steps.product(d_weight, logits.t(), x, adds=True)
            if d_bias is not None:
                d_bias += logits.sum(0, dtype=torch.float32)
        ctx.save_for_backward(d_bias, *d_factors)
        return total.float()

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        def scaled(sums: Tensor) -> Tensor:
            out: Tensor = ctx.steps.empty(sums.shape, ctx.dtype)
            ctx.steps.multiply(out, sums, grad.expand(sums.shape))
            return out

        return None, None, None, *(None if t is None else scaled(t) for t in ctx.saved_tensors)
