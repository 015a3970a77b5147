"""Attaches the native kernels to their ops, as the "cpu" backend.

A function here may make views, `empty` outputs and `launch` calls, and nothing else: a recording
sees only those.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from boostr.ops import context
from boostr.ops.activation import swiglu
from boostr.ops.attention import attention, write_cache
from boostr.ops.conv import causal_conv1d
from boostr.ops.cpu import isa
from boostr.ops.cpu.launch import empty, launch, readable
from boostr.ops.linear import linear
from boostr.ops.norm import gated_rms_norm, rms_norm
from boostr.ops.registry import Op, replayable_kernels
from boostr.ops.rope import apply_rope, apply_rope_interleaved, apply_rope_yarn
from boostr.ops.sampling import sample_token
from boostr.ops.ssd import ssd_scan, ssd_step

F = TypeVar("F", bound=Callable[..., Any])

_FEW_ROWS = 32  # up to here, transposing the weight costs more than it saves


def _native(op: Op[..., Any], also: Callable[..., bool] | None = None) -> Callable[[F], F]:
    def applies(*args: Any, **kwargs: Any) -> bool:
        return readable(*args, *kwargs.values()) and (also is None or also(*args, **kwargs))

    def attach(function: F) -> F:
        replayable_kernels.add(function)
        return op.kernel("cpu", when=applies)(function)

    return attach


def _dense(tensor: Tensor) -> bool:
    return tensor.stride(-1) == 1 or tensor.shape[-1] == 1


def _writable(tensor: Tensor | None) -> bool:
    """False for an expanded tensor, which torch also refuses to write to."""
    return tensor is None or 0 not in tensor.stride()


def _by_token(like: Tensor) -> Tensor:
    """An output [B, H, S, D] that lies as [B, S, H, D], so that heads join without a copy."""
    batch, heads, length, width = like.shape
    return empty((batch, length, heads, width), like.dtype).transpose(1, 2)


def linear_kernel_name(rows: int) -> str:
    return "linear_few" if rows <= _FEW_ROWS else "linear_many"


@_native(linear, lambda x, weight, bias: _dense(weight))
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    leading = x.shape[:-1]
    kernel = linear_kernel_name(math.prod(leading))
    unrecorded = kernel == "linear_many" and context.recording.get() is None
    if unrecorded and x.dtype == torch.bfloat16 and isa.has_matrix_unit():
        return linear.reference(x, weight, bias)
    out = empty((*leading, weight.shape[0]), x.dtype)
    launch(kernel, (out, x, weight, bias))
    return out


@_native(rms_norm)
def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = empty(x.shape, torch.promote_types(x.dtype, weight.dtype))
    launch("rms_norm", (out, x, weight, None), (eps, 1))
    return out


@_native(gated_rms_norm)
def _gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float, *, groups: int) -> Tensor:
    out = empty(x.shape, torch.promote_types(x.dtype, weight.dtype))
    launch("rms_norm", (out, x, weight, gate), (eps, groups))
    return out


@_native(swiglu)
def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    out = empty(gate.shape, torch.promote_types(gate.dtype, up.dtype))
    launch("swiglu", (out, gate, up))
    return out


def _turn(
    x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None, interleaved: bool, scale: float
) -> Tensor:
    out = empty(x.shape, x.dtype)
    launch("rope", (out, x, cos, sin, positions), (interleaved, scale))
    return out


@_native(apply_rope)
def _rope(x: Tensor, cos: Tensor, sin: Tensor, *, positions: Tensor | None) -> Tensor:
    return _turn(x, cos, sin, positions, False, 1.0)


@_native(apply_rope_interleaved)
def _rope_interleaved(x: Tensor, cos: Tensor, sin: Tensor, *, positions: Tensor | None) -> Tensor:
    return _turn(x, cos, sin, positions, True, 1.0)


@_native(apply_rope_yarn)
def _rope_yarn(
    x: Tensor, cos: Tensor, sin: Tensor, scale: float, *, positions: Tensor | None
) -> Tensor:
    return _turn(x, cos, sin, positions, False, scale)


@_native(write_cache, lambda cache, new, slots: _writable(cache))
def _write_cache(cache: Tensor, new: Tensor, slots: Tensor) -> Tensor:
    launch("write_cache", (cache, new, slots))
    return _modified(cache)


@_native(attention, lambda q, k, v, **_: _dense(k) and _dense(v))
def _attention(
    q: Tensor, k: Tensor, v: Tensor, *, spans: Tensor | None, scale: float | None
) -> Tensor:
    out = _by_token(q)
    kernel = "attention_decode" if q.shape[2] == 1 else "attention_tiled"
    launch(kernel, (out, q, k, v, spans), (q.shape[3] ** -0.5 if scale is None else scale,))
    return out


def _conv_applies(
    x: Tensor, weight: Tensor, bias: Tensor | None, *, state: Tensor | None, **others: Any
) -> bool:
    state = state if weight.shape[1] > 1 else None  # one tap has an empty state
    return readable(x, weight, bias, state, *others.values()) and _writable(state)


@causal_conv1d.kernel("cpu", when=_conv_applies)
def _causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    activation: str | None,
    state: Tensor | None,
    mask: Tensor | None,
    seq_idx: Tensor | None,
) -> Tensor:
    out = empty(x.shape, x.dtype)
    state = _modified(state) if state is not None and state.numel() else None
    launch("causal_conv1d", (out, x, weight, bias, state, mask, seq_idx), (activation is not None,))
    return out


replayable_kernels.add(_causal_conv1d)


@_native(ssd_scan)
def _ssd_scan(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    *,
    d: Tensor | None,
    dt_bias: Tensor | None,
    dt_softplus: bool,
    dt_limit: tuple[float, float],
    chunk_size: int,  # the kernel's chunks fit its tiles instead
    initial_state: Tensor | None,
    seq_idx: Tensor | None,
    mask: Tensor | None,
) -> tuple[Tensor, Tensor]:
    batch, _, heads, width = x.shape
    y, final = empty(x.shape, x.dtype), empty((batch, heads, width, b.shape[3]), torch.float32)
    tensors = y, x, dt, a, b, c, d, dt_bias, mask, final, initial_state, seq_idx
    launch("ssd_scan", tensors, (bool(dt_softplus), *dt_limit))
    return y, final


def _state_fits(*args: Tensor, **_: object) -> bool:
    state = args[-1]
    return state.dtype == torch.float32 and _dense(state) and _writable(state)


@_native(ssd_step, _state_fits)
def _ssd_step(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    state: Tensor,
    *,
    d: Tensor | None,
    dt_bias: Tensor | None,
    dt_softplus: bool,
    dt_limit: tuple[float, float],
    mask: Tensor | None,
) -> Tensor:
    y = empty(x.shape, x.dtype)
    tensors = y, x, dt, a, b, c, d, dt_bias, mask, _modified(state)
    launch("ssd_step", tensors, (bool(dt_softplus), *dt_limit))
    return y


@_native(sample_token)
def _sample_token(
    logits: Tensor,
    uniform: Tensor | None,
    *,
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
    seen: Tensor | None,
    repetition_penalty: float,
) -> Tensor:
    out = empty(logits.shape[:1], torch.int64)
    scalars = temperature, top_k, top_p, min_p, repetition_penalty
    launch("sample_token", (out, logits, uniform, seen), scalars)
    return out


def _modified(tensor: Tensor) -> Tensor:
    """Tell autograd of a write that it cannot see, in case it saved the earlier values."""
    torch.autograd.graph.increment_version(tensor)
    return tensor
