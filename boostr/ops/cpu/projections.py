"""The differentiable kernels of projections. M rows, K input width, N output width, R rank."""

from typing import Any

import torch
from torch import Tensor

from boostr.ops.arguments import as_rows
from boostr.ops.autograd import Gradients, first_order, recomputation_of
from boostr.ops.cpu import forward, memory
from boostr.ops.cpu.launch import empty, launch
from boostr.ops.loss import ChunkedLoss

_DEPTH = 4096  # terms summed per launch, which bounds a product's scratch memory


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _Linear.apply(x, weight, bias, None, None, 0.0)  # type: ignore[no-untyped-call,no-any-return]


def lora_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
) -> Tensor:
    if forward.torch_is_faster(x.dtype):
        narrow = linear(x, down.to(x.dtype), None) * scale
        return linear(x, weight, bias) + linear(narrow, up.to(x.dtype), None)
    return _Linear.apply(x, weight, bias, down, up, scale)  # type: ignore[no-untyped-call,no-any-return]


def product(
    out: Tensor, a: Tensor, b: Tensor, *, bias: Tensor | None = None, adds: bool = False
) -> Tensor:
    """Set out = a @ b + bias, or add that to out if `adds`. Any matrix may be a transposed view."""
    if forward.torch_is_faster(a.dtype):
        whole = a @ b if bias is None else torch.addmm(bias, a, b)
        return out.add_(whole) if adds else out.copy_(whole)
    if len(b) <= _DEPTH:
        launch("product", (out, a, b.t(), bias, None, None, None), (0, adds))
        return out
    sums = out.float() if adds or out.dtype == torch.float32 else empty(out.shape, torch.float32)
    for first in range(0, len(b), _DEPTH):
        terms = slice(first, first + _DEPTH)
        product(sums, a[:, terms], b[terms], bias=None if first else bias, adds=adds or first > 0)
    return out if sums is out else out.copy_(sums)


def _losses(logits: Tensor, labels: Tensor, differentiate: bool) -> Tensor:
    losses = empty(labels.shape, torch.float32)
    launch("cross_entropy", (losses, logits, labels), (differentiate,))
    return losses


linear_cross_entropy = ChunkedLoss(
    logits_bytes=64 << 20,
    product=product,
    losses=_losses,
    empty=lambda shape, dtype, device: empty(shape, dtype),
    zeros=lambda shape, dtype, device: memory.zeros([(shape, dtype)])[0][0],
    mul=lambda a, b, out: launch("mul", (out, a, b)),
)


class _Linear(torch.autograd.Function):
    """`lora_linear`, or plain `linear` if `down` and `up` are None."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        down: Tensor | None,
        up: Tensor | None,
        scale: float,
    ) -> Tensor:
        if down is None or up is None:
            out, narrow = forward.linear(x, weight, bias), None
        else:
            out, narrow = forward.lora_product(x, weight, bias, down, up, scale)
        needs = ctx.needs_input_grad
        ctx.make_x, inputs = recomputation_of(x) if needs[1] or needs[3] else (None, ())
        ctx.scale = scale
        ctx.save_for_backward(weight, down, up, narrow, *inputs)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        weight, down, up, narrow, *inputs = ctx.saved_tensors
        needs, d_out = ctx.needs_input_grad, as_rows(grad)
        d_x = d_weight = d_bias = d_down = d_up = None
        if down is not None and needs[0]:  # the same form as the forward pass, transposed
            transposed = weight.t(), None, up.t(), down.t()
            d_x, d_narrow = forward.lora_product(grad, *transposed, ctx.scale)
        elif needs[0]:
            d_x = empty((*grad.shape[:-1], weight.shape[1]), grad.dtype)
            product(as_rows(d_x), d_out, weight)
        if needs[3] and not needs[0]:
            d_narrow = empty((len(d_out), len(down)), grad.dtype)
            product(d_narrow, d_out, up.to(grad.dtype)).mul_(ctx.scale)
        if inputs:
            x = as_rows(ctx.make_x(*inputs))
        if needs[1]:
            d_weight = product(empty(weight.shape, weight.dtype), d_out.t(), x)
        if needs[2]:
            d_bias = d_out.sum(0, dtype=torch.float32)
        if needs[3]:
            d_down = product(empty(down.shape, down.dtype), as_rows(d_narrow).t(), x)
        if needs[4]:
            d_up = product(empty(up.shape, up.dtype).t(), as_rows(narrow).t(), d_out).t()
        return d_x, d_weight, d_bias, d_down, d_up, None
