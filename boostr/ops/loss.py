"""The output projection fused with its loss. K input width, N vocabulary size, R rank."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from boostr.labels import IGNORED_LABEL
from boostr.ops.arguments import InvalidArgument, as_rows, check_dtype, check_range, wide_dtype
from boostr.ops.autograd import Gradients, first_order
from boostr.ops.checking import normal, sliced
from boostr.ops.linear import validate_linear
from boostr.ops.projection import Projections
from boostr.ops.registry import Sample, op

_MIN_ROWS = 256  # per chunk; with fewer, rereading the weight for each chunk becomes slow


def _validate(
    x: Tensor, weight: Tensor, labels: Any, bias: Any, *, narrow: Any, up: Any, cap: Any
) -> None:
    dims = validate_linear(x, weight, bias)
    if cap is not None and not (isinstance(cap, int | float) and 0 < cap < math.inf):
        raise InvalidArgument("cap", "a finite number above 0", cap)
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
    check_range("labels", labels.masked_fill(labels == IGNORED_LABEL, 0), 0, len(weight) - 1)


def _samples(dtype: torch.dtype) -> Iterator[Sample]:
    labels = torch.randint(37, (2, 9)).masked_fill(torch.rand(2, 9) < 0.3, IGNORED_LABEL)
    yield Sample(normal(dtype, 2, 9, 20), normal(dtype, 37, 20, scale=0.3), labels)
    x, weight = sliced(dtype, 18, 33), normal(dtype, 5000, 33, scale=0.05)
    yield Sample(x, weight, torch.full((18,), IGNORED_LABEL))
    yield Sample(x, weight, labels.flatten(), normal(dtype, 5000, scale=0.3))
    yield Sample(x, weight, labels.flatten(), cap=0.5)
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
    cap: float | None = None,
) -> Tensor:
    """Return the summed cross-entropy of the logits `linear(x, weight, bias)` at labels [...].

    Labels of -100 are ignored. For a LoRA adapter, `linear(narrow [..., R], up [N, R])` is added to
    the logits. With a `cap`, they then become cap * tanh(logits / cap). Raises `InvalidArgument`
    for mismatched tensors or a label outside the vocabulary.
    """
    logits = F.linear(x, weight, bias)
    if narrow is not None and up is not None:
        logits = logits + F.linear(narrow, up)
    return summed_cross_entropy(logits if cap is None else (logits / cap).tanh() * cap, labels)


def summed_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    wide = logits.to(wide_dtype(logits)).reshape(-1, logits.shape[-1])
    return F.cross_entropy(wide, labels.flatten(), ignore_index=IGNORED_LABEL, reduction="sum")


@dataclass(eq=False)
class ChunkedLoss:
    """The backends' kernel of `linear_cross_entropy`, which holds one chunk of logits at a time."""

    logits_bytes: int  # the size of a chunk
    kernels: Projections
    # (logits, labels, differentiate) -> each row's loss. Gradients overwrite the logits.
    losses: Callable[[Tensor, Tensor, bool], Tensor]
    zeros: Callable[..., Tensor] = torch.zeros
    mul: Callable[..., object] = torch.mul

    def __call__(self, *args: Any, narrow: Tensor | None, up: Tensor | None, cap: Any) -> Any:
        x, weight, labels, bias = args
        kernel = self if cap is None else replace(self, losses=functools.partial(self._capped, cap))
        factors = (x, weight) if narrow is None else (x, weight, narrow, up)
        return _CrossEntropy.apply(kernel, labels, torch.is_grad_enabled(), bias, *factors)  # type: ignore[no-untyped-call]

    def _capped(self, cap: float, logits: Tensor, labels: Tensor, differentiate: bool) -> Tensor:
        """Compute `losses` of the capped logits, a few rows at a time and in fp32."""
        losses, size = [], max(self.logits_bytes // (32 * logits.shape[1]), 2)
        for rows, targets in zip(logits.split(size), labels.split(size), strict=True):
            unit = rows.to(torch.float32, copy=True).div_(cap).tanh_()
            losses.append(self.losses(capped := unit * cap, targets, differentiate))
            if differentiate:
                rows.copy_(capped.addcmul_(capped, unit.square_(), value=-1))  # tanh's slope
        return torch.cat(losses)


class _CrossEntropy(torch.autograd.Function):
    """Computes the loss of the labelled rows, and its gradients while each chunk's logits exist.

    The gradients are those of the plain sum, and stay in fp32 until the backward pass scales them.
    In fp16, the mean or the loss scale could otherwise push them out of range.
    """

    @staticmethod
    def forward(
        ctx: Any, kernel: ChunkedLoss, labels: Tensor, trains: bool, bias: Any, *factors: Tensor
    ) -> Tensor:
        """`factors` are pairs of an input and a weight, whose products add up to the logits."""
        needs = [trains and needed for needed in ctx.needs_input_grad[3:]]
        zeros = functools.partial(kernel.zeros, device=labels.device)
        product, empty = kernel.kernels.product, kernel.kernels.empty
        d_bias, *d_factors = (
            zeros(t.shape, dtype=torch.float32) if needed and t is not None else None
            for t, needed in zip((bias, *factors), needs, strict=True)
        )
        xs, weights = [as_rows(x) for x in factors[::2]], factors[1::2]
        width, ctx.dtype, ctx.kernel = len(weights[0]), weights[0].dtype, kernel
        labelled = (labels.flatten() != IGNORED_LABEL).nonzero()[:, 0]
        max_rows = max(kernel.logits_bytes // (width * ctx.dtype.itemsize), _MIN_ROWS)
        chunks = labelled.tensor_split(-(-len(labelled) // max_rows)) if len(labelled) else ()
        buffer = zeros((len(chunks[0]) if chunks else 0, width), dtype=ctx.dtype)
        total = labels.new_zeros((), dtype=torch.float64)
        for rows in chunks:
            inputs = [x[rows] for x in xs]
            logits = product(buffer[: len(rows)], inputs[0], weights[0].t(), bias=bias)
            for x, weight in zip(inputs[1:], weights[1:], strict=True):
                product(logits, x, weight.t(), adds=True)
            losses = kernel.losses(logits, labels.flatten()[rows], any(needs))
            total += losses.sum(dtype=torch.float64)
            terms = zip(inputs, weights, d_factors[::2], d_factors[1::2], strict=True)
            for x, weight, d_x, d_weight in terms:
                if d_x is not None:
                    sums = empty(x.shape, dtype=torch.float32, device=x.device)
                    as_rows(d_x)[rows] = product(sums, logits, weight)
                if d_weight is not None:
                    product(d_weight, logits.t(), x, adds=True)
            if d_bias is not None:
                d_bias += logits.sum(0, dtype=torch.float32)
        ctx.save_for_backward(d_bias, *d_factors)
        return total.float()

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        def scaled(sums: Tensor) -> Tensor:
            out: Tensor = ctx.kernel.kernels.empty(sums.shape, dtype=ctx.dtype, device=sums.device)
            ctx.kernel.mul(sums, grad.expand(sums.shape), out=out)
            return out

        return None, None, None, *(None if t is None else scaled(t) for t in ctx.saved_tensors)
