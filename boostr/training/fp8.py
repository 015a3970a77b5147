"""FP8 training: the blocks' projections take e4m3 inputs and weights, and e5m2 gradients.

Each tensor is scaled by its own current maximum. On a device without FP8 matmuls, and for quantised
weights, values are still rounded to FP8 but are multiplied in bf16.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from boostr import ops
from boostr.models import Decoder
from boostr.models.layers import Linear
from boostr.ops.fp8 import fp8_matmul, multiplies_fp8
from boostr.quant.layers import QuantizedLinear


def _rounded(x: Tensor, format: str) -> Tensor:
    return ops.fp8_dequantize(*ops.fp8_quantize(x, format=format)).to(x.dtype)


class _StraightThrough(torch.autograd.Function):
    """Rounds to e4m3, and passes the gradient through unchanged."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return _rounded(x, "e4m3")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class _Matmul(torch.autograd.Function):
    """x [M, K] times the transpose of a weight [N, K], with both saved for backward in FP8."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        x_q, x_scale, w_q, w_scale = *ops.fp8_quantize(x), *ops.fp8_quantize(weight)
        ctx.save_for_backward(x_q if ctx.needs_input_grad[1] else None, x_scale, w_q, w_scale)
        return fp8_matmul(x_q, x_scale, w_q, w_scale, dtype=x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x_q, x_scale, w_q, w_scale = ctx.saved_tensors
        (q, scale), d_x, d_weight = ops.fp8_quantize(grad, format="e5m2"), None, None
        if ctx.needs_input_grad[0]:
            d_x = fp8_matmul(q, scale, w_q.t(), w_scale, dtype=grad.dtype)
        if ctx.needs_input_grad[1]:
            d_weight = fp8_matmul(q.t(), scale, x_q.t(), x_scale, dtype=grad.dtype)
        return d_x, d_weight


def _emulated(layer: Linear | QuantizedLinear, x: Tensor) -> Tensor:
    rounded: Any = _StraightThrough.apply
    if isinstance(layer, QuantizedLinear):
        out = layer.weight.project(rounded(x), None, precise=False)
    else:
        out = ops.linear(rounded(x), rounded(layer.weight))
    if out.requires_grad:
        out.register_hook(lambda grad: _rounded(grad, "e5m2"))
    return out if layer.bias is None else out + layer.bias


class _Fp8Linear(Linear):
    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        if not multiplies_fp8(x.device):
            return _emulated(self, x)
        rows: Tensor = _Matmul.apply(x.flatten(0, -2), self.weight)  # type: ignore[no-untyped-call]
        out = rows.reshape(*x.shape[:-1], -1)
        return out if self.bias is None else out + self.bias


class _Fp8QuantizedLinear(QuantizedLinear):
    def forward(self, x: Tensor) -> Tensor:
        return _emulated(self, x) if self.training else super().forward(x)


_FP8_LAYERS: dict[type, type] = {Linear: _Fp8Linear, QuantizedLinear: _Fp8QuantizedLinear}


@contextmanager
def projecting_in_fp8(model: Decoder) -> Iterator[None]:
    """Train the blocks' projections in FP8. Only their class changes, so hooks stay attached."""
    kinds = {layer: type(layer) for layer in model.layers.modules() if type(layer) in _FP8_LAYERS}
    if not multiplies_fp8(model.device) or QuantizedLinear in kinds.values():
        warnings.warn(
            'precision="fp8" is an emulation here: values are rounded to FP8 and multiplied in '
            "bf16, which is slower than bf16 alone",
            stacklevel=2,
        )
    try:
        for layer, kind in kinds.items():
            layer.__class__ = _FP8_LAYERS[kind]
        yield
    finally:
        for layer, kind in kinds.items():
            layer.__class__ = kind
