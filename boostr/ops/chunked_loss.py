"""The kernel of the fused loss, written once over each backend's matrix product."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from boostr.labels import IGNORED_LABEL
from boostr.ops.arguments import as_rows
from boostr.ops.autograd import Gradients, first_order
from boostr.ops.projection import Frozen, Projections

_MIN_ROWS = 256  # per chunk; with fewer, rereading the weight for each chunk becomes slow


@dataclass(eq=False)
class ChunkedLoss:
    """Computes `linear_cross_entropy` with one chunk of logits at a time."""

    logits_bytes: int  # the size of a chunk
    kernels: Projections
    # (logits, labels, differentiate) -> each row's loss. Gradients overwrite the logits.
    losses: Callable[[Tensor, Tensor, bool], Tensor]
    zeros: Callable[..., Tensor] = torch.zeros
    mul: Callable[..., object] = torch.mul

    def __call__(
        self, *args: Any, narrow: Tensor | None, up: Tensor | None, cap: Any, reduction: str
    ) -> Any:
        """The weight may also be `Frozen`."""
        x, weight, labels, bias = args
        kernel = self if cap is None else replace(self, losses=functools.partial(self._capped, cap))
        modes = reduction == "sum", torch.is_grad_enabled()
        return _CrossEntropy.apply(kernel, *modes, labels, x, weight, bias, narrow, up)  # type: ignore[no-untyped-call]

    def sweep(
        self, labels: Tensor, inputs: Sequence[Any], needs: Sequence[bool], slopes: Any = None
    ) -> tuple[Tensor, list[Tensor | None]]:
        """Return each row's loss, and in fp32 the gradients of their sum that `needs` asks for.

        `inputs` are x, the weight, the bias, narrow and up. `slopes` weigh the rows in that sum.
        """
        x, weight, bias, narrow, up = inputs
        zeros, product = functools.partial(self.zeros, device=labels.device), self.kernels.product
        d_x, d_weight, d_bias, d_narrow, d_up = grads = [
            zeros(tensor.shape, dtype=torch.float32) if needed else None
            for tensor, needed in zip(inputs, needs, strict=True)
        ]
        frozen, width, labels = isinstance(weight, Frozen), weight.shape[0], labels.flatten()
        labelled = (labels != IGNORED_LABEL).nonzero()[:, 0]
        max_rows = max(self.logits_bytes // (width * x.itemsize), _MIN_ROWS)
        chunks = labelled.tensor_split(-(-len(labelled) // max_rows)) if len(labelled) else ()
        buffer = zeros((len(chunks[0]) if chunks else 0, width), dtype=x.dtype)
        losses = labels.new_zeros(len(labels), dtype=torch.float32)
        for rows in chunks:
            logits, terms = buffer[: len(rows)], [(own := as_rows(x)[rows], weight, d_x, d_weight)]
            if frozen:
                weight.project(own, bias, None, None, 0.0, out=logits)
            else:
                product(logits, own, weight.t(), bias=bias)
            if narrow is not None:
                terms.append((own := as_rows(narrow)[rows], up, d_narrow, d_up))
                product(logits, own, up.t(), adds=True)
            losses[rows] = self.losses(logits, labels[rows], any(needs))
            if slopes is not None:
                logits.mul_(slopes[rows, None])
            for own, factor, d_own, d_factor in terms:
                if d_own is not None:
                    as_rows(d_own)[rows] = self._back(logits, factor)
                if d_factor is not None:
                    product(d_factor, logits.t(), own, adds=True)
            if d_bias is not None:
                d_bias += logits.sum(0, dtype=torch.float32)
        return losses, grads

    def _back(self, d_logits: Tensor, weight: Tensor | Frozen) -> Tensor:
        if isinstance(weight, Frozen):
            return weight.transposed(d_logits, None, None, 0.0)[0].float()
        shape = len(d_logits), weight.shape[1]
        sums = self.kernels.empty(shape, dtype=torch.float32, device=d_logits.device)
        return self.kernels.product(sums, d_logits, weight)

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

    A weight's gradient mixes the rows. If each row's loss is returned and a weight trains, the
    backward pass must therefore compute the logits again, once it knows how much each row counts.
    """

    @staticmethod
    def forward(
        ctx: Any, kernel: ChunkedLoss, sums: bool, trains: bool, labels: Tensor, *inputs: Any
    ) -> Tensor:
        ctx.needs = _, weight, bias, _, up = [trains and n for n in ctx.needs_input_grad[4:]]
        ctx.kernel, ctx.dtype = kernel, inputs[0].dtype
        ctx.waits = not sums and (weight or bias or up)
        losses, grads = kernel.sweep(labels, inputs, [n and not ctx.waits for n in ctx.needs])
        if ctx.waits:
            ctx.frozen = inputs[1] if isinstance(inputs[1], Frozen) else None
            grads = [labels, *(None if isinstance(t, Frozen) else t for t in inputs)]
        ctx.save_for_backward(*grads)
        return (
            losses.sum(dtype=torch.float64).float() if sums else losses.view(labels.shape).clone()
        )

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        def scaled(sums: Tensor) -> Tensor:
            out: Tensor = ctx.kernel.kernels.empty(sums.shape, dtype=ctx.dtype, device=sums.device)
            ctx.kernel.mul(sums, grad[..., None].expand(sums.shape), out=out)
            return out

        grads = ctx.saved_tensors
        if ctx.waits:
            labels, x, weight, *others = grads
            slopes, grad = grad.flatten(), grad.abs().max().clamp(min=1e-30)  # keeps fp16 in range
            inputs = x, ctx.frozen or weight, *others
            grads = ctx.kernel.sweep(labels, inputs, ctx.needs, slopes / grad)[1]
        return None, None, None, None, *(None if t is None else scaled(t) for t in grads)
