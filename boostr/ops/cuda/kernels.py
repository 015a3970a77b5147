"""Attaches the Triton kernels to their ops, as the "cuda" backend."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from boostr.ops import fp8 as fp8_ops
from boostr.ops import int8_cache
from boostr.ops import ssd as ssd_ops
from boostr.ops.activation import geglu, swiglu
from boostr.ops.arguments import tensors_in, writable
from boostr.ops.attention import attention as attention_op
from boostr.ops.attention import write_cache
from boostr.ops.clamped import clamped_swiglu
from boostr.ops.columns import permute_columns
from boostr.ops.conv import causal_conv1d
from boostr.ops.cuda import (
    activation,
    attention,
    attention_gradients,
    attention_tiles,
    clipping,
    columns,
    conv,
    delta,
    delta_gradients,
    experts,
    fp8,
    fused,
    heads,
    int8_attention,
    loss,
    norm,
    one_row,
    projections,
    prompt_attention,
    quantized,
    rope,
    routing,
    sampling,
    ssd,
    ssd_gradients,
    ssd_step,
    weights,
)
from boostr.ops.cuda.guard import Guarded, always, nonempty
from boostr.ops.cuda.launch import FLOATS, readable
from boostr.ops.delta import gated_delta_rule, gated_delta_step
from boostr.ops.expert_low_rank import add_expert_low_rank
from boostr.ops.experts import (
    bias_gradient,
    expert_linear,
    fp8_expert_linear,
    int_expert_linear,
)
from boostr.ops.fp8 import Granularity, multiplies_fp8
from boostr.ops.heads import Rows, fp8_head_linear, int_head_linear
from boostr.ops.integer import EXPONENTS, int_embedding, int_linear
from boostr.ops.linear import linear, lora_linear
from boostr.ops.loss import linear_cross_entropy
from boostr.ops.loss_scaling import fused_grad_unscale_clip
from boostr.ops.low_rank import add_low_rank
from boostr.ops.norm import gated_rms_norm, layer_norm, post_gated_rms_norm, rms_norm
from boostr.ops.qlora import qlora_linear
from boostr.ops.registry import Op
from boostr.ops.rope import CACHES, apply_rope, apply_rope_interleaved, apply_rope_yarn
from boostr.ops.routing import combine_backward, combine_experts, route
from boostr.ops.sampling import sample_token
from boostr.ops.steps import gated_delta_steps, ssd_steps

_FP8 = tuple(fp8_ops.FORMATS.values())
_QUANTIZED = (*_FP8, EXPONENTS)


def attach() -> None:
    _attach_unguarded(linear, projections.linear)
    _attach_unguarded(lora_linear, projections.trained.lora_linear)
    _attach_unguarded(add_low_rank, add_low_rank.reference)  # so that a graph can hold it
    _attach_unguarded(add_expert_low_rank, add_expert_low_rank.reference)  # two `expert_linear`s
    Guarded(linear, projections.linear_of_row, when=projections.is_one_row)
    Guarded(lora_linear, projections.lora_linear_of_row, when=projections.is_one_row)
    Guarded(linear_cross_entropy, loss.linear_cross_entropy, differentiable=True)
    _attach_quantized(int_linear, int_embedding, weights.of_integers)
    _attach_unguarded(qlora_linear, quantized.qlora_linear, also=(EXPONENTS,))
    _attach_quantized(fp8_ops.fp8_linear, fp8_ops.fp8_embedding, weights.of_fp8)
    _attach_heads(int_head_linear, weights.of_integers)
    _attach_heads(fp8_head_linear, weights.of_fp8)
    _attach_experts(expert_linear, experts.of_floats)
    _attach_experts(int_expert_linear, weights.of_integers)
    _attach_experts(fp8_expert_linear, experts.of_fp8)
    Guarded(permute_columns, columns.forward, columns.backward, first_needed_for=())
    Guarded(
        route,
        routing.route,
        when=routing.can_route,
        variant=lambda *_, scoring, **__: scoring,
        differentiable=True,
    )
    Guarded(combine_experts, routing.combine, combine_backward)
    Guarded(fp8_ops.fp8_quantize, fp8.quantize, when=_has_rows)
    Guarded(fp8_ops.fp8_dequantize, _dequantize, when=_has_rows, dtypes=_FP8)
    # Without such a GPU it would apply to no sample, which `ops.check` reports as a failure.
    if any(multiplies_fp8(torch.device("cuda", gpu)) for gpu in range(torch.cuda.device_count())):
        Guarded(
            fp8_ops.fp8_matmul,
            fp8.matmul,
            when=lambda *args, **kwargs: fp8.multiplies(*args) and _makes_floats(**kwargs),
            dtypes=_FP8,
        )
    Guarded(rms_norm, norm.forward, norm.backward, recomputable=True)
    Guarded(gated_rms_norm, norm.gated_forward, norm.gated_backward, recomputable=True)
    Guarded(
        post_gated_rms_norm, norm.post_gated_forward, norm.post_gated_backward, recomputable=True
    )
    Guarded(layer_norm, norm.layer_forward, norm.layer_backward, recomputable=True)
    Guarded(clamped_swiglu, activation.clamped, activation.clamped_backward, recomputable=True)
    for op in swiglu, geglu:
        pair = (partial(f, gelu=op is geglu) for f in (activation.forward, activation.backward))
        Guarded(op, *pair, recomputable=True)
    for rotation in apply_rope, apply_rope_interleaved, apply_rope_yarn:
        interleaved = rotation is apply_rope_interleaved
        both = (partial(f, interleaved=interleaved) for f in (rope.forward, rope.backward))
        Guarded(rotation, *both, first_needed_for=CACHES)
    Guarded(write_cache, attention.write_cache, when=lambda c, *_: writable(c) and c.itemsize > 1)
    Guarded(
        attention_op,
        prompt_attention.attend,
        attention_gradients.backward,
        when=attention_gradients.takes,
        variant=attention_tiles.has_few_queries,
    )
    Guarded(attention_op, prompt_attention.attend, when=prompt_attention.takes_wide)
    Guarded(attention_op, attention.decode, when=_decode_fits)
    Guarded(
        int8_cache.int8_attention,
        int8_attention.attend,
        when=int8_attention.takes,
        variant=attention_tiles.has_few_queries,
        dtypes=(torch.int8,),
    )
    Guarded(
        int8_cache.write_int8_cache,
        int8_attention.write,
        when=int8_attention.can_write,
        dtypes=(torch.int8,),
    )
    Guarded(
        causal_conv1d,
        conv.forward,
        conv.backward,
        when=lambda *args, state, **_: state is None and _conv_fits(*args, state=None),
    )
    Guarded(causal_conv1d, conv.forward, when=_conv_fits, sized=lambda x, *_, **__: nonempty(x))
    Guarded(ssd_ops.ssd_chunk_cumsum, ssd.cumsum)
    Guarded(ssd_ops.ssd_chunk_state, ssd.chunk_state)
    Guarded(ssd_ops.ssd_state_passing, ssd.state_passing)
    Guarded(ssd_ops.ssd_chunk_scan, ssd.chunk_scan)
    Guarded(ssd_ops.ssd_scan, ssd.scan, ssd_gradients.backward, copied=("initial_state",))
    Guarded(ssd_ops.ssd_step, ssd_step.step, when=_step_fits)
    Guarded(
        gated_delta_rule,
        delta.rule,
        delta_gradients.backward,
        when=delta.fits,
        variant=delta.in_chunks,
        copied=("initial_state",),
    )
    Guarded(gated_delta_step, delta.step, when=lambda *a, **_: delta.fits(*a) and writable(a[7]))
    for loop in ssd_steps, gated_delta_steps:  # their references call the steps' kernels
        loop.kernel("cuda", when=lambda *args: readable([*args]), replayable=True)(loop.reference)
    Guarded(sample_token, sampling.greedy, when=sampling.is_greedy)
    Guarded(
        fused_grad_unscale_clip,
        clipping.unscale_clip,
        when=clipping.applies,
        sized=always,
        dtypes=(torch.float64,),
    )

    # The fused ops of recorded steps.
    Guarded(
        fused.project_row,
        one_row.project,
        when=_row_fits,
        variant=lambda x, given, *, paired, **_: (
            one_row.is_mixed(given) or given[0].format,
            paired,
        ),
        dtypes=_QUANTIZED,
    )
    Guarded(
        fused.attend_step,
        attention.step,
        when=lambda q, _, __, k, v, *others: _decode_fits(q, k, v) and writable(k, v),
    )
    Guarded(
        fused.ssd_step_from_log,
        lambda *args: ssd_step.step(*args[:6], **args[6], logarithm=True),
        when=_step_fits,
    )


def _attach_unguarded(
    op: Op[..., Any], kernel: Callable[..., Any], also: tuple[torch.dtype, ...] = ()
) -> None:
    """Attach a kernel that only calls torch and other ops, and so needs no self-test."""

    def applies(*args: Any, **kwargs: Any) -> bool:
        return readable(tensors_in((args, kwargs)), also) and nonempty(*args, **kwargs)

    op.kernel("cuda", when=applies, differentiable=True, replayable=True)(kernel)


def _attach_quantized(
    op: Op[..., Any], lookup: Op[..., Any], weight_of: Callable[..., weights.Weight]
) -> None:
    def variant(x: Tensor, *args: Any, **kwargs: Any) -> Hashable:
        weight = weight_of(*args, **kwargs)
        return weight.format, quantized.path(x, weight)

    def project(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return quantized.linear(x, weight_of(*args, **kwargs))

    def look_up(ids: Tensor, *args: Any, dtype: torch.dtype, **kwargs: Any) -> Tensor:
        return weights.look_up(weight_of(*args, **kwargs), ids, dtype)

    Guarded(op, project, variant=variant, dtypes=_QUANTIZED, differentiable=True)
    Guarded(
        lookup,
        look_up,
        when=_makes_floats,
        variant=lambda ids, *args, dtype, **kwargs: weight_of(*args, **kwargs).format,
        dtypes=_QUANTIZED,
    )


def _attach_heads(op: Op[..., Any], weight_of: Callable[..., weights.Weight]) -> None:
    def variant(x: Tensor, *args: Any, rows: Rows, transposed: bool, **kwargs: Any) -> Hashable:
        return weight_of(*args, **kwargs).format, transposed

    def project(x: Tensor, *args: Any, rows: Rows, transposed: bool, **kwargs: Any) -> Tensor:
        return heads.project(x, weight_of(*args, **kwargs), rows, transposed)

    Guarded(op, project, variant=variant, dtypes=_QUANTIZED)


def _attach_experts(op: Op[..., Any], weight_of: Callable[..., weights.Weight]) -> None:
    def variant(x: Tensor, ids: Tensor, *args: Any, bias: Any, **kwargs: Any) -> Hashable:
        stack = weight_of(*args, **kwargs)
        return stack.format, experts.path(ids, stack)

    def forward(x: Tensor, ids: Tensor, *args: Any, bias: Any, **kwargs: Any) -> Tensor:
        stack = weight_of(*args, **kwargs)._replace(bias=bias)
        return experts.path(ids, stack)(x, ids, stack)

    def backward(*args: Any, bias: Any, **kwargs: Any) -> dict[str, Tensor | None]:
        grad, needs, x, ids, *parts = args
        found = experts.gradients(grad, needs, x, ids, weight_of(*parts, **kwargs))
        if "bias" in needs:
            found["bias"] = bias_gradient(grad, ids.clamp(0, len(bias) - 1), len(bias))
        return found

    Guarded(op, forward, backward, variant=variant, dtypes=_QUANTIZED)


def _makes_floats(*_: object, dtype: torch.dtype, **__: object) -> bool:
    return dtype in FLOATS


def _dequantize(q: Tensor, scale: Tensor, *, granularity: Granularity | None) -> Tensor:
    weight = weights.of_fp8(q, scale, granularity=granularity)
    return weights.look_up(weight, None, torch.float32).view(q.shape)


def _has_rows(x: Tensor, *_: object, **__: object) -> bool:
    return x.dim() > 0 and x.numel() < 2**31 * x.shape[-1]


def _decode_fits(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> bool:
    fits = q.shape[3] <= attention.MAX_WIDTH and q.shape[1] <= k.shape[1] * attention.MAX_SHARING
    return q.shape[2] == 1 and v.shape[3] == q.shape[3] and fits and not options.get("dropout")


def _conv_fits(x: Tensor, weight: Tensor, *_: object, state: Tensor | None, **__: object) -> bool:
    return weight.shape[1] <= conv.TOKENS and writable(state)


def _step_fits(*args: Any, **_: object) -> bool:
    return bool(args[5].shape[3] <= ssd_step.MAX_DEPTH) and writable(args[5])


def _row_fits(x: Tensor, given: Sequence[weights.Weight], **_: object) -> bool:
    return all(map(one_row.takes, given))
