"""The Python side of the experts' projections. `ops/experts.py` has the shapes.

The forward functions follow the rule in `forward.py`.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from boostr.ops.arguments import Args
from boostr.ops.autograd import NamedGradients
from boostr.ops.cpu import forward, quantized
from boostr.ops.cpu.attaching import attach_pair, is_dense
from boostr.ops.cpu.launch import empty, launch, readable
from boostr.ops.cpu.projections import product
from boostr.ops.experts import (
    bias_gradient,
    by_choice,
    expert_linear,
    fp8_expert_linear,
    int_expert_linear,
    sorted_choices,
)
from boostr.ops.fp8 import Granularity, asked_block
from boostr.ops.integer import CHUNK


class Stack(NamedTuple):
    """A stack of weights as the kernels take it."""

    kernel: str
    outputs: int
    tensors: Args
    scalars: Args = ()
    backward: str = "backward"  # the end of the backward kernel's name


def attach() -> None:
    def stacked(op: Any, stack_of: Callable[..., Stack], **options: Any) -> None:
        pair = partial(_project, stack_of), partial(_backward, stack_of)
        attach_pair(op, *pair, first_needed_for=["weight"], **options)

    stacked(expert_linear, of_floats, also=lambda x, ids, weight, **_: is_dense(weight))
    stacked(int_expert_linear, _of_codes, also=_int_stack_fits, reads=_reads_int_stack)
    stacked(fp8_expert_linear, _of_fp8, reads=_reads_fp8_stack)


def of_floats(weight: Tensor) -> Stack:
    return Stack("expert_linear", weight.shape[1], (weight,))


def _of_codes(codes: Tensor, scales: Tensor, **options: Any) -> Stack:
    tensors = codes, quantized.native_scales(scales)
    layout = quantized.native_layout(codes, scales, options)
    backward = "byte_backward" if options["int8_gradient"] else "backward"
    return Stack("int_expert_linear", options["shape"][0], tensors, (*layout, False), backward)


def _of_fp8(q: Tensor, scale: Tensor, *, granularity: Granularity) -> Stack:
    scale, block = forward.cast(scale, torch.float32), asked_block(q.shape[1:], granularity)
    if scale.shape[1:] == (1, 1):
        scale, block = scale.expand(*q.shape[:2], 1), (1, block[1])
    return Stack("fp8_expert_linear", q.shape[1], (q, scale), block)


def _project(
    stack_of: Callable[..., Stack], *args: Tensor, bias: Tensor | None, **layout: Any
) -> Tensor:
    (x, experts), stack = args[:2], stack_of(*args[2:], **layout)
    out = empty((*experts.shape, stack.outputs), x.dtype)
    launch(stack.kernel, (out, by_choice(x, experts), experts, bias, *stack.tensors), stack.scalars)
    return out


def _backward(
    stack_of: Callable[..., Stack],
    grad: Tensor,
    needs: Collection[str],
    *args: Tensor,
    bias: Tensor | None,
    **layout: Any,
) -> NamedGradients:
    (x, experts), stack = args[:2], stack_of(*args[2:], **layout)
    found = NamedGradients()
    if "x" in needs:
        found["x"] = input_gradient(grad, experts, stack, x.shape, grad.dtype)
    if "weight" in needs:
        found["weight"] = _weight_gradient(grad, x, experts, args[2])
    if "bias" in needs:
        found["bias"] = bias_gradient(grad, experts, len(args[2]))
    return found


def input_gradient(
    grad: Tensor, experts: Tensor, stack: Stack, shape: torch.Size, dtype: torch.dtype
) -> Tensor:
    """Return the gradient of an x of this shape. A sum over each token's choices is in fp32."""
    d_x = empty(shape, dtype if len(shape) == 3 else torch.float32)
    rows = d_x if len(shape) == 3 else d_x[:, None]
    launch(f"{stack.kernel}_{stack.backward}", (rows, grad, experts, *stack.tensors), stack.scalars)
    return d_x


def _weight_gradient(grad: Tensor, x: Tensor, experts: Tensor, weight: Tensor) -> Tensor:
    d_weight = empty(weight.shape, weight.dtype)
    tokens, choices, sizes = sorted_choices(experts, len(weight))
    gathered = (t[tokens, choices].split(sizes) for t in (grad, by_choice(x, experts)))
    for target, d_out, rows in zip(d_weight, *gathered, strict=True):
        product(target, d_out.t(), rows) if len(rows) else target.zero_()
    return d_weight


def _reads_int_stack(x: Tensor, *others: Any) -> bool:
    return readable(x) and quantized.reads_codes(*others)


def _reads_fp8_stack(x: Tensor, *others: Any) -> bool:
    return readable(x) and quantized.reads_fp8(*others)


def _int_stack_fits(x: Tensor, *others: Tensor, group_size: int, **_: object) -> bool:
    return quantized.tiles_fit(*others) and (group_size % CHUNK == 0 or group_size >= x.shape[-1])
