"""The backward kernels of ops that save only their inputs. See `autograd.Differentiable`."""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from boostr.ops.autograd import NamedGradients
from boostr.ops.cpu.forward import empty_by_token, ssd_inputs
from boostr.ops.cpu.launch import empty, launch
from boostr.ops.rope import cache_gradients

Needs = Collection[str]

_LANES = 16  # of the widest vector
_CHUNK = 48  # kChunk in csrc/kernels/ssd.h
_MAX_HEADS = 6  # whose states fit in one thread's cache


def gated(kernel: str, grad: Tensor, needs: Needs, gate: Tensor, up: Tensor) -> NamedGradients:
    d_gate, d_up = empty(gate.shape, gate.dtype), empty(up.shape, up.dtype)
    launch(f"{kernel}_backward", (d_gate, d_up, gate, up, grad))
    return {"gate": d_gate, "up": d_up}


def rope(
    grad: Tensor, needs: Needs, *args: Any, positions: Tensor | None, interleaved: bool
) -> NamedGradients:
    x, cos, sin = args[:3]
    scale = args[3] if args[3:] else 1.0  # only `apply_rope_yarn` has one
    d_x = empty_by_token(grad)
    launch("rope", (d_x, grad, cos, -sin, positions), (interleaved, scale))  # the inverse rotation
    if x.is_meta:  # it was not saved, since neither cache needs a gradient
        return {"x": d_x}
    return {"x": d_x} | cache_gradients(grad.float() * scale, x, cos, sin, positions, interleaved)


def causal_conv1d(
    grad: Tensor, needs: Needs, x: Tensor, weight: Tensor, bias: Tensor | None, **options: Any
) -> NamedGradients:
    d_x, sums = empty(x.shape, x.dtype), None
    if "weight" in needs or "bias" in needs:
        sums = empty((len(weight), weight.shape[1] + 1), torch.float32)
    tensors = d_x, x, weight, bias, grad, options["mask"], options["seq_idx"], sums
    launch("causal_conv1d_backward", tensors, (options["activation"] is not None,))
    return {"x": d_x} if sums is None else {"x": d_x, "weight": sums[:, :-1], "bias": sums[:, -1]}


def ssd_scan(
    d_y: Tensor | None, d_final: Tensor | None, needs: Needs, *args: Tensor, **options: Any
) -> NamedGradients:
    (x, dt, _, b, _), initial = args, options["initial_state"]
    batch, length, heads, width = x.shape
    groups, size = b.shape[2:]
    sharing, wide = heads // groups, torch.float32
    parts = count_parts(batch * groups, math.ceil(sharing / _MAX_HEADS), sharing)
    d_x, d_dt = empty(x.shape, x.dtype), empty(dt.shape, wide)
    d_b, d_c = empty((2, parts, *b.shape), wide)
    by_head = empty((batch, heads, 2), wide)
    d_initial = None if initial is None else empty(initial.shape, initial.dtype)
    states = batch, heads, math.ceil(length / _CHUNK), padded(size), padded(width)
    inputs, scalars = ssd_inputs(args, options)
    given = initial, options["seq_idx"], torch.zeros_like(x) if d_y is None else d_y, d_final
    results = d_dt, d_b, d_c, by_head, d_initial, empty(states, wide)
    launch("ssd_scan_backward", (d_x, *inputs, *given, *results), scalars)
    d_a, d_d = by_head.sum(0).unbind(1)
    d_bias = d_dt.sum((0, 1)) if "dt_bias" in needs else None
    found = {"x": d_x, "dt": d_dt, "a": d_a, "b": summed(d_b), "c": summed(d_c), "d": d_d}
    return found | {"dt_bias": d_bias, "initial_state": d_initial}


def count_parts(tasks: int, least: int, most: int) -> int:
    """Return into how many parts to cut each task, so that all threads get equal work."""
    threads = torch.get_num_threads()
    if tasks * least >= 8 * threads:
        return least
    return min(math.ceil(math.ceil(tasks * least / threads) * threads / tasks), most)


def padded(width: int) -> int:
    return width + -width % _LANES


def summed(parts: Tensor) -> Tensor:
    return parts[0] if len(parts) == 1 else parts.sum(0)
