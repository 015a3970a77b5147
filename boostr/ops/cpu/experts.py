"""The Python side of the experts' projections. `ops/experts.py` has the shapes.

The forward functions follow the rule in `forward.py`. Gradients are computed one expert at a time.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

from boostr.ops.arguments import Args
from boostr.ops.autograd import NamedGradients
from boostr.ops.cpu import forward, quantized
from boostr.ops.cpu.attaching import attach_pair, is_dense
from boostr.ops.cpu.launch import empty, launch, readable
from boostr.ops.cpu.projections import product
from boostr.ops.experts import (
    by_choice,
    expert_linear,
    fp8_expert_linear,
    int_expert_linear,
    sorted_choices,
)
from boostr.ops.fp8 import Granularity, asked_block
from boostr.ops.integer import CHUNK
from boostr.ops.projection import Bands


def attach() -> None:
    stacked = partial(attach_pair, first_needed_for=["weight"])
    stacked(expert_linear, linear, backward, also=lambda x, ids, w: is_dense(w))
    stacked(int_expert_linear, int_linear, int_backward, also=_int_stack_fits)
    stacked(fp8_expert_linear, fp8_linear, fp8_backward, reads=_reads_fp8_stack)


def linear(x: Tensor, experts: Tensor, weight: Tensor) -> Tensor:
    return _project("expert_linear", x, experts, weight.shape[1], (weight,), ())


def int_linear(x: Tensor, experts: Tensor, codes: Tensor, scales: Tensor, **layout: Any) -> Tensor:
    outputs, scalars = layout["shape"][0], (layout["group_size"], 0)
    return _project("int_expert_linear", x, experts, outputs, (codes, scales), scalars)


def fp8_linear(
    x: Tensor, experts: Tensor, q: Tensor, scale: Tensor, *, granularity: Granularity
) -> Tensor:
    scale, block = forward.cast(scale, torch.float32), asked_block(q.shape[1:], granularity)
    if scale.shape[1:] == (1, 1):
        scale, block = scale.expand(*q.shape[:2], 1), (1, block[1])
    return _project("fp8_expert_linear", x, experts, q.shape[1], (q, scale), block)


def _project(
    kernel: str, x: Tensor, experts: Tensor, outputs: int, stack: Args, scalars: Args
) -> Tensor:
    out = empty((*experts.shape, outputs), x.dtype)
    launch(kernel, (out, by_choice(x, experts), experts, *stack), scalars)
    return out


def backward(
    grad: Tensor,
    needs: Collection[str],
    x: Tensor,
    experts: Tensor,
    stack: Tensor,
    bands: Callable[[int], Bands] | None = None,
) -> NamedGradients:
    """`stack` is the float weight, or else codes that `bands(expert)` dequantises."""
    d_x = torch.zeros(x.shape, dtype=torch.float32, device="cpu") if "x" in needs else None
    d_stack = empty(stack.shape, stack.dtype) if "weight" in needs else None
    tokens, choices, sizes = sorted_choices(experts, len(stack))
    for e, pairs in enumerate(zip(tokens.split(sizes), choices.split(sizes), strict=True)):
        if not sizes[e]:
            if d_stack is not None:
                d_stack[e] = 0
            continue
        d_out = grad[pairs]
        if d_x is not None:
            rows = empty((len(d_out), x.shape[-1]), torch.float32)
            for outputs, weight in bands(e) if bands else [(slice(0, None), stack[e])]:
                product(rows, d_out[:, outputs], weight, adds=outputs.start > 0)
            places = pairs[0] if d_x.dim() == 2 else pairs[0] * experts.shape[1] + pairs[1]
            d_x.view(-1, x.shape[-1]).index_add_(0, places, rows)
        if d_stack is not None:
            product(d_stack[e], d_out.t(), by_choice(x, experts)[pairs])
    return {"x": d_x, "weight": d_stack}


def int_backward(grad: Tensor, needs: Collection[str], *args: Any, **layout: Any) -> NamedGradients:
    x, experts, codes, scales = args

    def bands(e: int) -> Bands:
        return quantized.int_bands(codes[e], scales[e], **layout, dtype=grad.dtype)

    return backward(grad, needs, x, experts, codes, bands)


def fp8_backward(grad: Tensor, needs: Collection[str], *args: Any, **layout: Any) -> NamedGradients:
    x, experts, q, scale = args

    def bands(e: int) -> Bands:
        return quantized.fp8_bands(q[e], *quantized.as_grid(q[e], scale[e], **layout), grad.dtype)

    return backward(grad, needs, x, experts, q, bands)


def _reads_fp8_stack(x: Tensor, *others: Any) -> bool:
    return readable(x) and quantized.reads_fp8(*others)


def _int_stack_fits(x: Tensor, *others: Tensor, group_size: int, **_: object) -> bool:
    return quantized.tiles_fit(*others) and (group_size % CHUNK == 0 or group_size >= x.shape[-1])
