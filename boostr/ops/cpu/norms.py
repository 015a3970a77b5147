"""The Python side of the norms. The forward functions follow the rule in `forward.py`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from boostr.ops import norm
from boostr.ops.arguments import Args, as_rows
from boostr.ops.autograd import NamedGradients
from boostr.ops.cpu.attaching import attach_pair
from boostr.ops.cpu.gradients import Needs
from boostr.ops.cpu.launch import empty, launch
from boostr.ops.registry import Op

_PARTS = 32  # of the rows, each summed by one thread

# The kernel's name; x, the weight, and the gate or the bias; eps, the groups and the offset.
Call = tuple[str, Args, Args]


def attach() -> None:
    _attach(norm.rms_norm, _rms_norm)
    _attach(norm.gated_rms_norm, _gated_rms_norm)
    _attach(norm.post_gated_rms_norm, _post_gated_rms_norm)
    _attach(norm.layer_norm, _layer_norm)


def _rms_norm(x: Tensor, weight: Tensor, eps: float, *, offset: float) -> Call:
    return "rms_norm", (x, weight, None), (eps, 1, offset)


def _gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float, *, groups: int) -> Call:
    return "rms_norm", (x, weight, gate), (eps, groups, 0)


def _post_gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Call:
    return "post_gated_rms_norm", (x, weight, gate), (eps, 1, 0)


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Call:
    return "layer_norm", (x, weight, bias), (eps, 1, 0)


def _attach(op: Op[..., Any], describe: Callable[..., Call]) -> None:
    @functools.wraps(describe)  # so that it declares the op's keywords
    def forward(*args: Any, **options: Any) -> Tensor:
        kernel, (x, weight, third), scalars = describe(*args, **options)
        out = empty(x.shape, torch.promote_types(x.dtype, weight.dtype))
        launch(kernel, (out, x, weight, third), scalars)
        return out

    def backward(grad: Tensor, needs: Needs, *args: Any, **options: Any) -> NamedGradients:
        kernel, (x, weight, third), scalars = describe(*args, **options)
        is_gated = third is not None and op is not norm.layer_norm
        d_x, d_gate = empty(x.shape, x.dtype), empty(x.shape, third.dtype) if is_gated else None
        sums = empty((_PARTS, len(weight)), torch.float32)
        launch(f"{kernel}_backward", (d_x, x, weight, third, grad, d_gate, sums), scalars)
        return {
            "x": d_x,
            "gate": d_gate,
            "weight": sums.sum(0) if "weight" in needs else None,
            "bias": as_rows(grad).sum(0, dtype=torch.float32) if "bias" in needs else None,
        }

    attach_pair(op, forward, backward, recomputable=True)
