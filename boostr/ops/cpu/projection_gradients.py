"""The differentiable kernels of projections. M rows, K input width, N output width, R rank."""

from typing import Any

import torch
from torch import Tensor

from boostr.ops.cpu import forward, memory
from boostr.ops.cpu.autograd import Function
from boostr.ops.cpu.launch import empty, launch
from boostr.ops.gradients import Gradients, as_rows, first_order
from boostr.ops.loss import Steps, chunked_loss
from boostr.ops.recipes import recipe_of

_DEPTH = 4096  # terms of a sum at a time, which bounds a product's scratch
_LOGITS_BYTES = 64 << 20


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _Linear.run(x, weight, bias, None, None, 0.0)


def lora_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
) -> Tensor:
    if forward.torch_is_faster(x.dtype):
        narrow = linear(x, down.to(x.dtype), None) * scale
        return linear(x, weight, bias) + linear(narrow, up.to(x.dtype), None)
    return _Linear.run(x, weight, bias, down, up, scale)


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None,
    *,
    narrow: Tensor | None,
    up: Tensor | None,
) -> Tensor:
    memory.begin_training()
    steps = Steps(
        _LOGITS_BYTES,
        empty,
        lambda *spec: memory.zeros([spec])[0][0],
        product,
        _losses,
        lambda *tensors: launch("mul", tensors),
    )
    return chunked_loss(steps, x, weight, labels, bias, narrow, up)


def product(
    out: Tensor, a: Tensor, b: Tensor, *, bias: Tensor | None = None, adds: bool = False
) -> Tensor:
    """out = a @ b + bias, or that added to out. Any of the matrices may lie transposed."""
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


class _Linear(Function):
    """With an adapter, unless `down` and `up` are None."""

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
            out, narrow = forward.adapted_product(x, weight, bias, down, up, scale)
        needs = ctx.needs_input_grad
        ctx.make_x, inputs = recipe_of(x) if needs[1] or needs[3] else (None, ())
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
            d_x, d_narrow = forward.adapted_product(
                grad, weight.t(), None, up.t(), down.t(), ctx.scale
            )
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
