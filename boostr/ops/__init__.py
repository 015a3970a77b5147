"""Named ops. Each is defined by a PyTorch reference, and runs on the fastest kernel for it."""

from boostr.ops.activation import geglu, swiglu
from boostr.ops.arguments import InvalidArgument
from boostr.ops.attention import attention, write_cache
from boostr.ops.checking import check
from boostr.ops.clamped import clamped_swiglu
from boostr.ops.context import trace, use_backend
from boostr.ops.conv import causal_conv1d
from boostr.ops.delta import gated_delta_rule, gated_delta_step
from boostr.ops.experts import expert_linear
from boostr.ops.fp8 import fp8_dequantize, fp8_linear, fp8_quantize
from boostr.ops.linear import linear, lora_linear
from boostr.ops.loss import linear_cross_entropy
from boostr.ops.loss_scaling import dynamic_loss_scale_update, fused_grad_unscale_clip
from boostr.ops.norm import gated_rms_norm, layer_norm, post_gated_rms_norm, rms_norm
from boostr.ops.registry import Sample, op
from boostr.ops.rope import apply_rope, apply_rope_interleaved, apply_rope_yarn
from boostr.ops.routing import combine_experts, route
from boostr.ops.sampling import sample_token
from boostr.ops.ssd import (
    ssd_chunk_cumsum,
    ssd_chunk_scan,
    ssd_chunk_state,
    ssd_scan,
    ssd_state_passing,
    ssd_step,
)
from boostr.ops.steps import gated_delta_steps, ssd_steps

__all__ = [
    "InvalidArgument",
    "Sample",
    "apply_rope",
    "apply_rope_interleaved",
    "apply_rope_yarn",
    "attention",
    "causal_conv1d",
    "check",
    "clamped_swiglu",
    "combine_experts",
    "dynamic_loss_scale_update",
    "expert_linear",
    "fp8_dequantize",
    "fp8_linear",
    "fp8_quantize",
    "fused_grad_unscale_clip",
    "gated_delta_rule",
    "gated_delta_step",
    "gated_delta_steps",
    "gated_rms_norm",
    "geglu",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "lora_linear",
    "op",
    "post_gated_rms_norm",
    "rms_norm",
    "route",
    "sample_token",
    "ssd_chunk_cumsum",
    "ssd_chunk_scan",
    "ssd_chunk_state",
    "ssd_scan",
    "ssd_state_passing",
    "ssd_step",
    "ssd_steps",
    "swiglu",
    "trace",
    "use_backend",
    "write_cache",
]
