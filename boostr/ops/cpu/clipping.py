"""The Python side of `fused_grad_unscale_clip`: one pass to measure, and one to scale."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from boostr.ops.autograd import modified
from boostr.ops.cpu.launch import empty, launch, readable
from boostr.ops.loss_scaling import listed, norm_and_factor

_PARTS = 64  # of each tensor; fixed, so that the norm does not depend on the threads


def applies(grad: Tensor | Sequence[Tensor], *_: float) -> bool:
    firsts = (t[(0,) * t.dim()][None] if t.layout is torch.strided else t for t in _nonempty(grad))
    return readable(*firsts, rare=True)


def unscale_clip(
    grad: Tensor | Sequence[Tensor], max_norm: float, loss_scale: float, *, inplace: bool
) -> tuple[Any, float, bool]:
    tensors = _nonempty(grad)
    squares = empty((len(tensors), _PARTS, 2), torch.float64)
    for tensor, parts in zip(tensors, squares, strict=True):
        launch("squares", (parts, _flat(tensor)))
    measures = torch.stack([squares[..., 0].sum(1), squares[..., 1].amax(1)], 1).tolist()
    norm, factor = norm_and_factor(tensors, measures, max_norm, loss_scale)

    def scaled(tensor: Tensor) -> Tensor:
        out = tensor if inplace and tensor.is_contiguous() else empty(tensor.shape, tensor.dtype)
        if factor is None:
            out.zero_()
        elif out.numel() and (factor != 1 or out is not tensor):
            launch("rescale", (_flat(modified(out)), _flat(tensor)), (factor,))
        return tensor.copy_(out) if inplace and out is not tensor else out

    results = [scaled(tensor) for tensor in listed(grad)]
    return results[0] if isinstance(grad, Tensor) else results, norm, factor is None


def _nonempty(grad: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [tensor for tensor in listed(grad) if tensor.numel()]


def _flat(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1)
