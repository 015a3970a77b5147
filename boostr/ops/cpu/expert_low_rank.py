"""The Python side of LoRA on experts. `ops/expert_low_rank.py` has the shapes."""

from typing import Any

import torch
from torch import Tensor

from boostr.ops.autograd import Gradients, first_order, recomputation_of
from boostr.ops.cpu.attaching import attach_op, is_dense
from boostr.ops.cpu.experts import input_gradient, of_floats
from boostr.ops.cpu.launch import empty, launch
from boostr.ops.expert_low_rank import add_expert_low_rank
from boostr.ops.experts import by_choice


def attach() -> None:
    attach_op(add_expert_low_rank, _add, _Trained.apply, also=lambda *args: is_dense(args[3]))


def _add(out: Tensor, x: Tensor, experts: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    total = empty(out.shape, out.dtype)
    launch("add_expert_low_rank", (by_choice(x, experts), experts, down, up, out, total), (scale,))
    return total


class _Trained(torch.autograd.Function):
    """It saves no activation of its own: x is recomputed where a norm or a gate made it."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        _, x, experts, down, up, ctx.scale = args
        ctx.make_x, inputs = recomputation_of(x)
        ctx.save_for_backward(experts, down, up, *inputs)
        return _add(*args)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        experts, down, up, *inputs = ctx.saved_tensors
        x, d_x = ctx.make_x(*inputs), None
        d_narrow = empty((*experts.shape, up.shape[2]), torch.float32)
        d_down, d_up = empty(down.shape, down.dtype), empty(up.shape, up.dtype)
        tensors = by_choice(x, experts), experts, down, up, grad, d_narrow, d_down, d_up
        launch("add_expert_low_rank_backward", tensors, (ctx.scale,))
        if ctx.needs_input_grad[1]:
            d_x = input_gradient(d_narrow, experts, of_floats(down), x.shape, x.dtype)
        return grad, d_x, None, d_down, d_up, None
