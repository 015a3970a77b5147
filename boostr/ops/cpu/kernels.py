"""Attaches the native kernels to their ops, as the "cpu" backend."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from boostr.ops.activation import geglu, swiglu
from boostr.ops.arguments import writable
from boostr.ops.attention import attention, write_cache
from boostr.ops.conv import causal_conv1d
from boostr.ops.cpu import (
    clipping,
    experts,
    forward,
    mixer_gradients,
    projection_gradients,
    quantized,
    row_gradients,
)
from boostr.ops.cpu.launch import readable
from boostr.ops.experts import expert_linear, fp8_expert_linear, int_expert_linear
from boostr.ops.fp8 import fp8_embedding, fp8_linear
from boostr.ops.integer import CHUNK, int_embedding, int_linear
from boostr.ops.linear import linear, lora_linear
from boostr.ops.loss import linear_cross_entropy
from boostr.ops.loss_scaling import fused_grad_unscale_clip
from boostr.ops.norm import gated_rms_norm, rms_norm
from boostr.ops.registry import Op, replayable_kernels
from boostr.ops.rope import apply_rope, apply_rope_interleaved, apply_rope_yarn
from boostr.ops.routing import combine_experts, route
from boostr.ops.sampling import sample_token
from boostr.ops.ssd import ssd_scan, ssd_step

Function = Callable[..., Any]


def _attach(
    op: Op[..., Any],
    plain: Function | None,
    differentiable: Function | None = None,
    *,
    also: Callable[..., bool] | None = None,
    reads: Callable[..., bool] = readable,
) -> None:
    """The plain kernel is attached last, so the other runs only where a gradient is needed."""

    def applies(*args: Any, **kwargs: Any) -> bool:
        return reads(*args, *kwargs.values()) and (also is None or also(*args, **kwargs))

    if differentiable is not None:
        op.kernel("cpu", when=applies, differentiable=True)(differentiable)
    if plain is not None:
        replayable_kernels.add(op.kernel("cpu", when=applies)(plain))


def _dense(*tensors: Tensor) -> bool:
    return all(tensor.stride(-1) == 1 or tensor.shape[-1] == 1 for tensor in tensors)


def _conv_applies(
    x: Tensor, weight: Tensor, bias: Tensor | None, *, state: Tensor | None, **others: Any
) -> bool:
    state = state if weight.shape[1] > 1 else None  # one tap has an empty state
    return readable(x, weight, bias, state, *others.values()) and writable(state)


def _state_fits(*args: Tensor, **_: object) -> bool:
    state = args[-1]
    return state.dtype == torch.float32 and _dense(state) and writable(state)


def _reads_fp8(first: Tensor, q: Tensor, scale: Tensor, *others: object) -> bool:
    scale = scale if scale.dim() else scale[None]
    return readable(first, scale, *others) and readable(q, rare=True) and _dense(q)


def _tiles_fit(first: Tensor, codes: Tensor, scales: Tensor, *_: object, **__: object) -> bool:
    return codes.is_contiguous() and scales.is_contiguous()


def _stack_fits(x: Tensor, *others: Tensor, group_size: int, **_: object) -> bool:
    return _tiles_fit(*others) and (group_size % CHUNK == 0 or group_size >= x.shape[-1])


def _looks_up(ids: Tensor, *_: object, dtype: torch.dtype, **__: object) -> bool:
    return ids.dim() <= 2 and dtype != torch.float64


_attach(linear, forward.linear, projection_gradients.linear, also=lambda x, w, bias: _dense(w))
_attach(
    lora_linear,
    forward.lora_linear,
    projection_gradients.lora_linear,
    also=lambda x, weight, bias, down, up, scale: _dense(weight, down, up),
)
_attach(linear_cross_entropy, None, projection_gradients.linear_cross_entropy)
_attach(int_linear, quantized.int_linear, quantized.trained_int_linear, also=_tiles_fit)
_attach(fp8_linear, quantized.fp8_linear, quantized.trained_fp8_linear, reads=_reads_fp8)
_attach(
    int_embedding,
    quantized.int_embedding,
    also=lambda *args, **kwargs: _tiles_fit(*args) and _looks_up(*args, **kwargs),
)
_attach(fp8_embedding, quantized.fp8_embedding, also=_looks_up, reads=_reads_fp8)
_attach(route, experts.route, experts.trained_route)
_attach(combine_experts, experts.combine, experts.trained_combine)
_attach(expert_linear, experts.linear, experts.trained_linear, also=lambda x, ids, w: _dense(w))
_attach(int_expert_linear, experts.int_linear, experts.trained_int_linear, also=_stack_fits)
_attach(
    fp8_expert_linear,
    experts.fp8_linear,
    experts.trained_fp8_linear,
    reads=lambda x, *others: readable(x) and _reads_fp8(*others),
)
_attach(rms_norm, forward.rms_norm, row_gradients.rms_norm)
_attach(gated_rms_norm, forward.gated_rms_norm, row_gradients.gated_rms_norm)
_attach(swiglu, forward.swiglu, row_gradients.swiglu)
_attach(geglu, forward.geglu, row_gradients.geglu)
_attach(apply_rope, forward.rope, row_gradients.rope)
_attach(apply_rope_interleaved, forward.rope_interleaved, row_gradients.rope_interleaved)
_attach(apply_rope_yarn, forward.rope_yarn, row_gradients.rope_yarn)
_attach(write_cache, forward.write_cache, also=lambda cache, new, slots: writable(cache))
_attach(
    attention, forward.attention, mixer_gradients.attention, also=lambda q, k, v, **_: _dense(k, v)
)
_attach(causal_conv1d, None, mixer_gradients.causal_conv1d)
replayable_kernels.add(causal_conv1d.kernel("cpu", when=_conv_applies)(forward.causal_conv1d))
_attach(ssd_scan, forward.ssd_scan, mixer_gradients.ssd_scan)
_attach(ssd_step, forward.ssd_step, also=_state_fits)
_attach(sample_token, forward.sample_token)
fused_grad_unscale_clip.kernel("cpu", when=clipping.applies)(clipping.unscale_clip)
