"""The differentiable kernels of projections. M rows, K input width, N output width, R rank."""

from typing import Any

import torch
from torch import Tensor

from boostr.labels import IGNORED_LABEL
from boostr.ops.cpu import forward
from boostr.ops.cpu.autograd import Function, Gradients, first_order
from boostr.ops.cpu.launch import empty, launch
from boostr.ops.cpu.recipes import recipe_of
from boostr.ops.memory import allocate

_DEPTH = 4096  # terms of a sum at a time, which bounds a product's scratch
_LOGITS_BYTES = 64 << 20
_LEAST_ROWS = 256  # of logits at a time; with fewer, packing the weight would show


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
    factors = (x, weight) if narrow is None else (x, weight, narrow, up)
    return _CrossEntropy.run(labels, torch.is_grad_enabled(), bias, *factors)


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


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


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
        needs, d_out = ctx.needs_input_grad, _rows(grad)
        d_x = d_weight = d_bias = d_down = d_up = None
        if down is not None and needs[0]:  # the same form as the forward pass, transposed
            d_x, d_narrow = forward.adapted_product(
                grad, weight.t(), None, up.t(), down.t(), ctx.scale
            )
        elif needs[0]:
            d_x = empty((*grad.shape[:-1], weight.shape[1]), grad.dtype)
            product(_rows(d_x), d_out, weight)
        if needs[3] and not needs[0]:
            d_narrow = empty((len(d_out), len(down)), grad.dtype)
            product(d_narrow, d_out, up.to(grad.dtype)).mul_(ctx.scale)
        if inputs:
            x = _rows(ctx.make_x(*inputs))
        if needs[1]:
            d_weight = product(empty(weight.shape, weight.dtype), d_out.t(), x)
        if needs[2]:
            d_bias = d_out.sum(0, dtype=torch.float32)
        if needs[3]:
            d_down = product(empty(down.shape, down.dtype), _rows(d_narrow).t(), x)
        if needs[4]:
            d_up = product(empty(up.shape, up.dtype).t(), _rows(narrow).t(), d_out).t()
        return d_x, d_weight, d_bias, d_down, d_up, None


class _CrossEntropy(Function):
    """Takes the labelled rows a chunk at a time, and their gradients while the logits are at hand.

    Those are of the plain sum and stay in fp32 until the backward pass scales them, so that in fp16
    neither the mean nor the loss scale pushes them out of range.
    """

    @staticmethod
    def forward(
        ctx: Any, labels: Tensor, trains: bool, bias: Tensor | None, *factors: Tensor
    ) -> Tensor:
        """The logits are the sum of the products of `factors`: pairs of inputs and a weight."""
        needs = [trains and needed for needed in ctx.needs_input_grad[2:]]
        d_bias, *d_factors = (
            allocate([(tensor.shape, torch.float32)])[0] if needed and tensor is not None else None
            for tensor, needed in zip((bias, *factors), needs, strict=True)
        )
        xs, weights = [_rows(x) for x in factors[::2]], factors[1::2]
        width, ctx.dtype = len(weights[0]), weights[0].dtype
        labelled = (labels.flatten() != IGNORED_LABEL).nonzero()[:, 0]
        most = max(_LOGITS_BYTES // (width * ctx.dtype.itemsize), _LEAST_ROWS)
        chunks = labelled.tensor_split(-(-len(labelled) // most)) if len(labelled) else ()
        [room] = allocate([((len(chunks[0]) if chunks else 0, width), ctx.dtype)])
        total = labels.new_zeros((), dtype=torch.float64)
        for rows in chunks:
            inputs, losses = [x[rows] for x in xs], empty(rows.shape, torch.float32)
            logits = product(room[: len(rows)], inputs[0], weights[0].t(), bias=bias)
            for x, weight in zip(inputs[1:], weights[1:], strict=True):
                product(logits, x, weight.t(), adds=True)
            launch("cross_entropy", (losses, logits, labels.flatten()[rows]), (any(needs),))
            total += losses.sum(dtype=torch.float64)
            terms = zip(inputs, weights, d_factors[::2], d_factors[1::2], strict=True)
            for x, weight, d_x, d_weight in terms:
                if d_x is not None:
                    _rows(d_x)[rows] = product(empty(x.shape, torch.float32), logits, weight)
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
            out = empty(sums.shape, ctx.dtype)
            launch("mul", (out, sums, grad.expand(sums.shape)))
            return out

        return None, None, *(None if sums is None else scaled(sums) for sums in ctx.saved_tensors)
