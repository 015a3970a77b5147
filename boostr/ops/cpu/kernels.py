"""Attaches the native kernels to their ops, as the "cpu" backend."""

from functools import partial
from typing import Any

from torch import Tensor

from boostr.ops.activation import geglu, swiglu
from boostr.ops.arguments import writable
from boostr.ops.autograd import Differentiable
from boostr.ops.conv import causal_conv1d
from boostr.ops.cpu import (
    attention,
    clamped,
    clipping,
    columns,
    delta,
    expert_low_rank,
    experts,
    forward,
    gradients,
    heads,
    low_rank,
    norms,
    projections,
    qlora,
    quantized,
    routing,
    steps,
)
from boostr.ops.cpu.attaching import attach_op, attach_pair, is_dense, state_fits
from boostr.ops.cpu.launch import readable
from boostr.ops.linear import linear, lora_linear
from boostr.ops.loss import linear_cross_entropy
from boostr.ops.loss_scaling import fused_grad_unscale_clip
from boostr.ops.rope import CACHES, apply_rope, apply_rope_interleaved, apply_rope_yarn
from boostr.ops.sampling import sample_token
from boostr.ops.ssd import ssd_scan, ssd_step


def attach() -> None:
    for module in attention, clamped, columns, delta, experts, heads, norms, quantized, routing:
        module.attach()
    low_rank.attach()
    expert_low_rank.attach()
    qlora.attach()
    attach_op(linear, forward.linear, projections.trained.linear, also=lambda x, w, _: is_dense(w))
    attach_op(
        lora_linear,
        low_rank.lora_linear,
        projections.lora_linear,
        also=lambda x, weight, bias, down, up, scale: is_dense(weight, down, up),
    )
    attach_op(linear_cross_entropy, None, projections.linear_cross_entropy)

    recomputable = partial(attach_pair, recomputable=True)
    for op in swiglu, geglu:
        recomputable(op, partial(forward.gated, op.name), partial(gradients.gated, op.name))
    for rope in apply_rope, apply_rope_interleaved, apply_rope_yarn:
        interleaved = rope is apply_rope_interleaved
        pair = (partial(f, interleaved=interleaved) for f in (forward.rope, gradients.rope))
        attach_pair(rope, *pair, first_needed_for=CACHES)

    conv = Differentiable(causal_conv1d, forward.causal_conv1d, gradients.causal_conv1d)
    attach_op(causal_conv1d, None, conv, also=lambda *_, state, **__: state is None)
    causal_conv1d.kernel("cpu", when=_conv_applies, replayable=True)(forward.causal_conv1d)
    scan = partial(attach_pair, copied=["initial_state"], materialize_grads=False)
    scan(ssd_scan, forward.ssd_scan, gradients.ssd_scan)
    attach_op(ssd_step, forward.ssd_step, also=state_fits)
    steps.attach()
    attach_op(sample_token, forward.sample_token)
    fused_grad_unscale_clip.kernel("cpu", when=clipping.applies)(clipping.unscale_clip)


def _conv_applies(
    x: Tensor, weight: Tensor, bias: Tensor | None, *, state: Tensor | None, **others: Any
) -> bool:
    state = state if weight.shape[1] > 1 else None  # one tap has an empty state
    return readable(x, weight, bias, state, *others.values()) and writable(state)
