"""The Python side of the clamped SwiGLU's kernels."""

from collections.abc import Collection

from torch import Tensor

from boostr.ops.autograd import NamedGradients
from boostr.ops.clamped import clamped_swiglu
from boostr.ops.cpu.attaching import attach_pair
from boostr.ops.cpu.launch import empty, launch


def attach() -> None:
    attach_pair(clamped_swiglu, forward, backward, recomputable=True)


def forward(gate_up: Tensor, *, alpha: float, limit: float) -> Tensor:
    out = empty((*gate_up.shape[:-1], gate_up.shape[-1] // 2), gate_up.dtype)
    launch("clamped_swiglu", (out, gate_up), (alpha, limit))
    return out


def backward(
    grad: Tensor, needs: Collection[str], gate_up: Tensor, *, alpha: float, limit: float
) -> NamedGradients:
    d_gate_up = empty(gate_up.shape, gate_up.dtype)
    launch("clamped_swiglu_backward", (d_gate_up, gate_up, grad), (alpha, limit))
    return {"gate_up": d_gate_up}
