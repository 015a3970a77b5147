"""The Python side of the forward kernels.

A function here may only make views, allocate with `empty` and call `launch`, because a recording
sees nothing else.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from boostr.ops import context
from boostr.ops.arguments import Args, Kwargs
from boostr.ops.autograd import modified
from boostr.ops.cpu import isa
from boostr.ops.cpu.launch import empty, launch

FEW_ROWS = 32  # up to here, transposing the weight costs more than it saves


def empty_by_token(like: Tensor) -> Tensor:
    """Return an output [B, H, S, D] stored as [B, S, H, D], so that merging heads is a view."""
    batch, heads, length, width = like.shape
    # Detached, since autograd forbids writing to a view that a custom Function returns.
    return empty((batch, length, heads, width), like.dtype).transpose(1, 2).detach()


def has_few_rows(x: Tensor) -> bool:
    return math.prod(x.shape[:-1]) <= FEW_ROWS


def linear_kernel_name(x: Tensor) -> str:
    return "linear_few" if has_few_rows(x) else "linear_many"


def torch_is_faster(dtype: torch.dtype) -> bool:
    """Return whether to leave a large matmul to torch. A recording would not see that call."""
    return dtype == torch.bfloat16 and context.recording.get() is None and isa.has_matrix_unit()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    kernel = linear_kernel_name(x)
    if kernel == "linear_many" and torch_is_faster(x.dtype):
        return F.linear(x, weight, bias)
    out = empty((*x.shape[:-1], weight.shape[0]), x.dtype)
    launch(kernel, (out, x, weight, bias))
    return out


def lora_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """Return `lora_linear` and scale * x @ down.T. The matrices may be transposed views."""
    adapter, out = adapter_for(x, down, up), empty((*x.shape[:-1], len(weight)), x.dtype)
    launch("product", (out, x, weight, bias, *adapter), (scale, False))
    return out, adapter[0]


def adapter_for(x: Tensor, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return room for scale * x @ down.T, and both factors in x's dtype."""
    return empty((*x.shape[:-1], len(down)), x.dtype), cast(down, x.dtype), cast(up, x.dtype)


def gated(kernel: str, gate: Tensor, up: Tensor) -> Tensor:
    out = empty(gate.shape, torch.promote_types(gate.dtype, up.dtype))
    launch(kernel, (out, gate, up))
    return out


def rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    scale: float = 1.0,
    *,
    positions: Tensor | None,
    interleaved: bool = False,
) -> Tensor:
    out = empty(x.shape, x.dtype)
    launch("rope", (out, x, cos, sin, positions), (interleaved, scale))
    return out


def causal_conv1d(*args: Tensor, activation: str | None, state: Any, **marks: Any) -> Tensor:
    out = empty(args[0].shape, args[0].dtype)
    state = modified(state) if state is not None and state.numel() else None
    tensors = out, *args, state, marks["mask"], marks["seq_idx"]
    launch("causal_conv1d", tensors, (activation is not None,))
    return out


def ssd_inputs(args: Args, options: Kwargs) -> tuple[Args, Args]:
    """Return the tensors and the scalars that all of the scan's kernels take, in their order."""
    tensors = *args[:5], options["d"], options["dt_bias"], options["mask"]  # x, dt, a, b, c, ...
    return tensors, (bool(options["dt_softplus"]), *options["dt_limit"])


def ssd_scan(*args: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    """`chunk_size` is ignored: the kernel uses a size that fits its tiles."""
    (x, _, _, b, _), (inputs, scalars) = args, ssd_inputs(args, options)
    y, final = empty(x.shape, x.dtype), empty((len(x), *x.shape[2:], b.shape[3]), torch.float32)
    launch("ssd_scan", (y, *inputs, final, options["initial_state"], options["seq_idx"]), scalars)
    return y, final


def ssd_step(*args: Tensor, **options: Any) -> Tensor:
    (x, *_, state), (inputs, scalars) = args, ssd_inputs(args, options)
    y = empty(x.shape, x.dtype)
    launch("ssd_step", (y, *inputs, modified(state)), scalars)
    return y


def sample_token(logits: Tensor, uniform: Tensor | None, **options: Any) -> Tensor:
    out = empty(logits.shape[:1], torch.int64)
    names = "temperature", "top_k", "top_p", "min_p", "repetition_penalty"
    launch("sample_token", (out, logits, uniform, options["seen"]), [options[n] for n in names])
    return out


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.dtype == dtype:
        return tensor
    out = empty(tensor.shape, dtype)
    launch("cast", (out, tensor, None))
    return out
