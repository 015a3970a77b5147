"""The differentiable kernels that take each token alone: norms, gated activations, RoPE."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from boostr.ops.cpu import forward
from boostr.ops.cpu.autograd import Function
from boostr.ops.cpu.launch import empty, launch
from boostr.ops.gradients import Gradients, first_order
from boostr.ops.recipes import with_recipe
from boostr.ops.rope import apply_rope, apply_rope_interleaved

_PARTS = 32  # of the rows, each summed by one thread


def rms_norm(x: Tensor, weight: Tensor, eps: float, *, offset: float) -> Tensor:
    out = _Norm.run(x, None, weight, eps, 1, offset)
    return with_recipe(out, partial(forward.rms_norm, eps=eps, offset=offset), x, weight)


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float, *, groups: int) -> Tensor:
    out = _Norm.run(x, gate, weight, eps, groups, 0)
    make = partial(forward.gated_rms_norm, eps=eps, groups=groups)
    return with_recipe(out, make, x, gate, weight)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return with_recipe(_Gated.run("swiglu", gate, up), forward.swiglu, gate, up)


def geglu(gate: Tensor, up: Tensor) -> Tensor:
    return with_recipe(_Gated.run("geglu", gate, up), forward.geglu, gate, up)


def rope(x: Tensor, cos: Tensor, sin: Tensor, *, positions: Tensor | None) -> Tensor:
    return _Rope.run(x, cos, sin, positions, False, 1.0)


def rope_interleaved(x: Tensor, cos: Tensor, sin: Tensor, *, positions: Tensor | None) -> Tensor:
    return _Rope.run(x, cos, sin, positions, True, 1.0)


def rope_yarn(
    x: Tensor, cos: Tensor, sin: Tensor, scale: float, *, positions: Tensor | None
) -> Tensor:
    return _Rope.run(x, cos, sin, positions, False, scale)


class _Norm(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gate: Tensor | None,
        weight: Tensor,
        eps: float,
        groups: int,
        offset: float,
    ) -> Tensor:
        ctx.scalars = eps, groups, offset
        ctx.save_for_backward(x, gate, weight)
        if gate is None:
            return forward.rms_norm(x, weight, eps, offset=offset)
        return forward.gated_rms_norm(x, gate, weight, eps, groups=groups)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        x, gate, weight = ctx.saved_tensors
        d_x, d_gate = empty(x.shape, x.dtype), None if gate is None else empty(x.shape, gate.dtype)
        sums = empty((_PARTS, len(weight)), torch.float32)
        launch("rms_norm_backward", (d_x, x, weight, gate, grad, d_gate, sums), ctx.scalars)
        return d_x, d_gate, sums.sum(0) if ctx.needs_input_grad[2] else None, None, None, None


class _Gated(Function):
    @staticmethod
    def forward(ctx: Any, kernel: str, gate: Tensor, up: Tensor) -> Tensor:
        ctx.kernel = kernel
        ctx.save_for_backward(gate, up)
        return forward.gated(kernel, gate, up)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        gate, up = ctx.saved_tensors
        d_gate, d_up = empty(gate.shape, gate.dtype), empty(up.shape, up.dtype)
        launch(f"{ctx.kernel}_backward", (d_gate, d_up, gate, up, grad))
        return None, d_gate, d_up


class _Rope(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        cos: Tensor,
        sin: Tensor,
        positions: Tensor | None,
        interleaved: bool,
        scale: float,
    ) -> Tensor:
        ctx.scalars = interleaved, scale
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1:3]) else None, cos, sin, positions)
        return forward.turn(x, cos, sin, positions, interleaved, scale)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        x, cos, sin, positions = ctx.saved_tensors
        d_x = forward.by_token(grad)
        launch("rope", (d_x, grad, cos, -sin, positions), ctx.scalars)  # the turn back
        d_caches: Gradients = None, None
        if x is not None:  # no model trains its angles, so these are left to the reference
            interleaved, scale = ctx.scalars
            turn = (apply_rope_interleaved if interleaved else apply_rope).reference
            with torch.enable_grad():
                cos, sin = cos.detach().requires_grad_(), sin.detach().requires_grad_()
                turned = turn(x.detach().float(), cos, sin, positions=positions) * scale
            d_caches = torch.autograd.grad(turned, (cos, sin), grad.float())
        return d_x, *d_caches, None, None, None
