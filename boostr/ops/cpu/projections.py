"""The differentiable kernels of projections. M rows, K input width, N output width, R rank."""

from typing import Any

import torch
from torch import Tensor

from boostr.ops.chunked_loss import ChunkedLoss
from boostr.ops.cpu import forward, memory
from boostr.ops.cpu.attaching import is_dense
from boostr.ops.cpu.launch import empty, launch
from boostr.ops.projection import Projections

_DEPTH = 4096  # terms summed per launch, which bounds a product's scratch memory
_MOST_RANK = 64  # for which the gradient of an adapter's factor has a kernel of its own


def lora_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
) -> Any:
    if forward.torch_is_faster(x.dtype):
        narrow = trained.linear(x, down.to(x.dtype), None) * scale
        return trained.linear(x, weight, bias) + trained.linear(narrow, up.to(x.dtype), None)
    return trained.lora_linear(x, weight, bias, down, up, scale)


def _project(*args: Any) -> tuple[Tensor, Tensor | None]:
    return (forward.linear(*args[:3]), None) if args[3] is None else forward.lora_product(*args)


def product(
    out: Tensor, a: Tensor, b: Tensor, *, bias: Tensor | None = None, adds: bool = False
) -> Tensor:
    """Set out = a @ b + bias, or add that to out if `adds`. Any matrix may be a transposed view."""
    if forward.torch_is_faster(a.dtype):
        whole = a @ b if bias is None else torch.addmm(bias, a, b)
        return out.add_(whole) if adds else out.copy_(whole)
    if len(a) <= _MOST_RANK and is_dense(a.t(), b) and bias is None and not adds:
        launch("factor_gradient", (out, a.t(), b))
        return out
    if len(b) <= _DEPTH:
        launch("product", (out, a, b.t(), bias, None, None, None), (0, adds))
        return out
    sums = out.float() if adds or out.dtype == torch.float32 else empty(out.shape, torch.float32)
    for first in range(0, len(b), _DEPTH):
        terms = slice(first, first + _DEPTH)
        product(sums, a[:, terms], b[terms], bias=None if first else bias, adds=adds or first > 0)
    return out if sums is out else out.copy_(sums)


def _losses(logits: Tensor, labels: Tensor, differentiate: bool) -> Tensor:
    losses = empty(labels.shape, torch.float32)
    launch("cross_entropy", (losses, logits, labels), (differentiate,))
    return losses


trained = Projections(_project, product, lambda shape, dtype, device: empty(shape, dtype))
linear_cross_entropy = ChunkedLoss(
    logits_bytes=64 << 20,
    kernels=trained,
    losses=_losses,
    zeros=lambda shape, dtype, device: memory.zeros([(shape, dtype)])[0][0],
    mul=lambda a, b, out: launch("mul", (out, a, b)),
)
