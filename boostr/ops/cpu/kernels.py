"""Attaches the native kernels to their ops, as the "cpu" backend."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

from boostr.ops.activation import geglu, swiglu
from boostr.ops.arguments import writable
from boostr.ops.attention import attention, write_cache
from boostr.ops.autograd import Differentiable
from boostr.ops.conv import causal_conv1d
from boostr.ops.cpu import clipping, experts, forward, gradients, memory, projections, quantized
from boostr.ops.cpu.launch import readable
from boostr.ops.experts import expert_linear, fp8_expert_linear, int_expert_linear
from boostr.ops.fp8 import fp8_embedding, fp8_linear
from boostr.ops.integer import CHUNK, int_embedding, int_linear
from boostr.ops.linear import linear, lora_linear
from boostr.ops.loss import linear_cross_entropy
from boostr.ops.loss_scaling import fused_grad_unscale_clip
from boostr.ops.norm import gated_rms_norm, rms_norm
from boostr.ops.registry import Op
from boostr.ops.rope import CACHES, apply_rope, apply_rope_interleaved, apply_rope_yarn
from boostr.ops.routing import combine_backward, combine_experts, route
from boostr.ops.sampling import sample_token
from boostr.ops.ssd import ssd_scan, ssd_step

Function = Callable[..., Any]
Predicate = Callable[..., bool]


def attach() -> None:
    _attach(linear, forward.linear, projections.trained.linear, also=lambda x, w, _: _dense(w))
    _attach(
        lora_linear,
        forward.lora_linear,
        projections.lora_linear,
        also=lambda x, weight, bias, down, up, scale: _dense(weight, down, up),
    )
    _attach(linear_cross_entropy, None, projections.linear_cross_entropy)
    _attach(int_linear, quantized.int_linear, quantized.trained_int_linear, also=_tiles_fit)
    _attach(fp8_linear, quantized.fp8_linear, quantized.trained_fp8_linear, reads=_reads_fp8)
    _attach(int_embedding, quantized.int_embedding, also=_int_lookup_fits)
    _attach(fp8_embedding, quantized.fp8_embedding, also=_lookup_fits, reads=_reads_fp8)

    _attach(route, experts.route, experts.trained_route)
    _attach_pair(combine_experts, experts.combine, combine_backward)
    stacked = partial(_attach_pair, first_needed_for=["weight"])
    stacked(expert_linear, experts.linear, experts.backward, also=lambda x, ids, w: _dense(w))
    stacked(int_expert_linear, experts.int_linear, experts.int_backward, also=_int_stack_fits)
    stacked(fp8_expert_linear, experts.fp8_linear, experts.fp8_backward, reads=_reads_fp8_stack)

    recomputable = partial(_attach_pair, recomputable=True)
    recomputable(rms_norm, forward.rms_norm, gradients.rms_norm)
    recomputable(gated_rms_norm, forward.gated_rms_norm, gradients.gated_rms_norm)
    for op in swiglu, geglu:
        recomputable(op, partial(forward.gated, op.name), partial(gradients.gated, op.name))
    for rope in apply_rope, apply_rope_interleaved, apply_rope_yarn:
        interleaved = rope is apply_rope_interleaved
        pair = (partial(f, interleaved=interleaved) for f in (forward.rope, gradients.rope))
        _attach_pair(rope, *pair, first_needed_for=CACHES)

    _attach(write_cache, forward.write_cache, also=lambda cache, new, slots: writable(cache))
    _attach_pair(
        attention, forward.attention, gradients.attention, also=lambda q, k, v, **_: _dense(k, v)
    )
    conv = Differentiable(causal_conv1d, forward.causal_conv1d, gradients.causal_conv1d)
    _attach(causal_conv1d, None, conv, also=lambda *_, state, **__: state is None)
    causal_conv1d.kernel("cpu", when=_conv_applies, replayable=True)(forward.causal_conv1d)
    scan = partial(_attach_pair, copied=["initial_state"], materialize_grads=False)
    scan(ssd_scan, forward.ssd_scan, gradients.ssd_scan)
    _attach(ssd_step, forward.ssd_step, also=_state_fits)
    _attach(sample_token, forward.sample_token)
    fused_grad_unscale_clip.kernel("cpu", when=clipping.applies)(clipping.unscale_clip)


def _attach(
    op: Op[..., Any],
    plain: Function | None,
    differentiable: Function | None = None,
    *,
    also: Predicate | None = None,
    reads: Predicate = readable,
) -> None:
    """Attach both kernels, the plain one last, so the other runs only when a gradient is needed."""

    def applies(*args: Any, **kwargs: Any) -> bool:
        return reads(*args, *kwargs.values()) and (also is None or also(*args, **kwargs))

    if differentiable is not None:

        @op.kernel("cpu", when=applies, differentiable=True)
        @wraps(plain or op.reference)  # so that it declares the same keywords
        def train(*args: Any, **kwargs: Any) -> Any:
            memory.begin_training()
            return differentiable(*args, **kwargs)

    if plain is not None:
        op.kernel("cpu", when=applies, replayable=True)(plain)


def _attach_pair(op: Op[..., Any], plain: Function, backward: Function, **options: Any) -> None:
    """Attach a forward and a backward kernel, with the options of `_attach` or `Differentiable`."""
    also, reads = options.pop("also", None), options.pop("reads", readable)
    _attach(op, plain, Differentiable(op, plain, backward, **options), also=also, reads=reads)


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


def _reads_fp8_stack(x: Tensor, *others: Any) -> bool:
    return readable(x) and _reads_fp8(*others)


def _int_stack_fits(x: Tensor, *others: Tensor, group_size: int, **_: object) -> bool:
    return _tiles_fit(*others) and (group_size % CHUNK == 0 or group_size >= x.shape[-1])


def _lookup_fits(ids: Tensor, *_: object, dtype: torch.dtype, **__: object) -> bool:
    return ids.dim() <= 2 and dtype != torch.float64


def _int_lookup_fits(*args: Any, **kwargs: Any) -> bool:
    return _tiles_fit(*args) and _lookup_fits(*args, **kwargs)
