"""The Python side of routing and of the experts' projections. `ops/experts.py` gives the letters.

The forward functions keep to the rule of `forward.py`. Gradients take an expert at a time.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from boostr.ops import routing
from boostr.ops.cpu import forward, quantized
from boostr.ops.cpu.autograd import Function
from boostr.ops.cpu.launch import empty, launch
from boostr.ops.cpu.projection_gradients import product
from boostr.ops.experts import by_choice, sorted_choices
from boostr.ops.fp8 import Granularity, asked_block
from boostr.ops.gradients import Gradients, first_order
from boostr.ops.recipes import recipe_of

BandsOf = Callable[[int, torch.dtype], quantized.Bands]  # an expert's weight, in floats


def route(logits: Tensor, top_k: int, **options: Any) -> tuple[Tensor, Tensor]:
    weights, experts = (empty((len(logits), top_k), t) for t in (torch.float32, torch.int64))
    scalars = options["scoring"] == "sigmoid", bool(options["normalize"]), options["scale"]
    groups = options["groups"], options["top_groups"]
    launch("route", (weights, experts, logits, options["bias"]), scalars + groups)
    return weights, experts


def combine(outputs: Tensor, weights: Tensor) -> Tensor:
    out = empty((len(outputs), outputs.shape[2]), outputs.dtype)
    launch("combine_experts", (out, outputs, weights))
    return out


def linear(x: Tensor, experts: Tensor, weight: Tensor) -> Tensor:
    return _launched("expert_linear", x, experts, weight.shape[1], (weight,), ())


def int_linear(
    x: Tensor,
    experts: Tensor,
    codes: Tensor,
    scales: Tensor,
    *,
    shape: tuple[int, int],
    group_size: int,
) -> Tensor:
    return _launched("int_expert_linear", x, experts, shape[0], (codes, scales), (group_size, 0))


def fp8_linear(
    x: Tensor, experts: Tensor, q: Tensor, scale: Tensor, *, granularity: Granularity
) -> Tensor:
    scale, block = forward.cast(scale, torch.float32), asked_block(q.shape[1:], granularity)
    if scale.shape[1:] == (1, 1):
        scale, block = scale.expand(*q.shape[:2], 1), (1, block[1])
    return _launched("fp8_expert_linear", x, experts, q.shape[1], (q, scale), block)


def _launched(
    kernel: str,
    x: Tensor,
    experts: Tensor,
    outputs: int,
    stack: tuple[Tensor, ...],
    scalars: tuple[int, ...],
) -> Tensor:
    out = empty((*experts.shape, outputs), x.dtype)
    launch(kernel, (out, by_choice(x, experts), experts, *stack), scalars)
    return out


def trained_route(logits: Tensor, top_k: int, **options: Any) -> tuple[Tensor, Tensor]:
    experts = route(logits, top_k, **options)[1]
    return routing.weights_of(logits, experts, **options), experts


def trained_combine(outputs: Tensor, weights: Tensor) -> Tensor:
    return _Combine.run(outputs, weights)


def trained_linear(x: Tensor, experts: Tensor, weight: Tensor) -> Tensor:
    return _Linear.run(x, experts, weight, partial(linear, x, experts, weight), None)


def trained_int_linear(
    x: Tensor, experts: Tensor, codes: Tensor, scales: Tensor, **options: Any
) -> Tensor:
    def bands(e: int, dtype: torch.dtype) -> quantized.Bands:
        return quantized.int_bands(codes[e], scales[e], **options, dtype=dtype)

    run = partial(int_linear, x, experts, codes, scales, **options)
    return _Linear.run(x, experts, codes, run, bands)


def trained_fp8_linear(
    x: Tensor, experts: Tensor, q: Tensor, scale: Tensor, *, granularity: Granularity
) -> Tensor:
    def bands(e: int, dtype: torch.dtype) -> quantized.Bands:
        return quantized.fp8_bands(q[e], *quantized.as_grid(q[e], scale[e], granularity), dtype)

    run = partial(fp8_linear, x, experts, q, scale, granularity=granularity)
    return _Linear.run(x, experts, q.detach(), run, bands)


class _Combine(Function):
    @staticmethod
    def forward(ctx: Any, outputs: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(outputs, weights)
        return combine(outputs, weights)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return routing.combine_gradients(grad, *ctx.saved_tensors)


class _Linear(Function):
    """`stack` is the float weight, or else codes that take no gradient and come with `bands`."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        experts: Tensor,
        stack: Tensor,
        run: Callable[[], Tensor],
        bands: BandsOf | None,
    ) -> Tensor:
        ctx.make_x, inputs = recipe_of(x) if ctx.needs_input_grad[2] else (None, ())
        ctx.bands, ctx.shape = bands, x.shape
        ctx.save_for_backward(experts, stack, *inputs)
        return run()

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (experts, stack, *inputs), d_x, d_stack = ctx.saved_tensors, None, None
        if ctx.needs_input_grad[0]:
            d_x = torch.zeros(ctx.shape, dtype=torch.float32, device="cpu")
        if ctx.needs_input_grad[2]:
            x, d_stack = by_choice(ctx.make_x(*inputs), experts), empty(stack.shape, stack.dtype)
        tokens, choices, sizes = sorted_choices(experts, len(stack))
        for e, pairs in enumerate(zip(tokens.split(sizes), choices.split(sizes), strict=True)):
            if not sizes[e]:
                if d_stack is not None:
                    d_stack[e] = 0
                continue
            d_out = grad[pairs]
            if d_x is not None:
                rows = empty((len(d_out), ctx.shape[-1]), torch.float32)
                bands = ctx.bands(e, grad.dtype) if ctx.bands else [(slice(0, None), stack[e])]
                for outputs, weight in bands:
                    product(rows, d_out[:, outputs], weight, adds=outputs.start > 0)
                places = pairs[0] if d_x.dim() == 2 else pairs[0] * experts.shape[1] + pairs[1]
                d_x.view(-1, ctx.shape[-1]).index_add_(0, places, rows)
            if d_stack is not None:
                product(d_stack[e], d_out.t(), x[pairs])
        return d_x, None, d_stack, None, None
