"""FP8 training: the blocks' projections take e4m3 inputs and weights, and e5m2 gradients.

Each tensor gets its scale from its own largest value, as it passes. Where a card cannot multiply
FP8, and over quantised weights, the rounding is real but the products run in bf16.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from boostr import ops
from boostr.models import Decoder
from boostr.models.layers import Linear
from boostr.ops.fp8 import fp8_matmul, multiplies_fp8
from boostr.quant.layers import QuantizedLinear


def _rounded(x: Tensor, format: str) -> Tensor:
    return ops.fp8_dequantize(*ops.fp8_quantize(x, format=format)).to(x.dtype)


class _RoundValue(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return _rounded(x, "e4m3")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def _entering(x: Tensor) -> Tensor:
    rounded: Tensor = _RoundValue.apply(x)  # type: ignore[no-untyped-call]
    return rounded


class _Product(torch.autograd.Function):
    """x [M, K] times the transpose of a weight [N, K]. It keeps both as FP8."""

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


def _leaving(out: Tensor, bias: Tensor | None) -> Tensor:
    if out.requires_grad:
        out.register_hook(lambda grad: _rounded(grad, "e5m2"))
    return out if bias is None else out + bias


class _Fp8Linear(Linear):
    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        if not multiplies_fp8(x.device):
            return _leaving(ops.linear(_entering(x), _entering(self.weight)), self.bias)
        rows: Tensor = _Product.apply(x.flatten(0, -2), self.weight)  # type: ignore[no-untyped-call]
        out = rows.reshape(*x.shape[:-1], -1)
        return out if self.bias is None else out + self.bias


class _Fp8QuantizedLinear(QuantizedLinear):
    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        return _leaving(self.weight.project(_entering(x), None, precise=False), self.bias)


_STAND_INS: dict[type, type[nn.Module]] = {Linear: _Fp8Linear, QuantizedLinear: _Fp8QuantizedLinear}


@contextmanager
def projecting_in_fp8(model: Decoder) -> Iterator[None]:
    """The layers change class and no more, so they keep their parameters and hooks."""
    kinds = {layer: type(layer) for layer in model.layers.modules() if type(layer) in _STAND_INS}
    if not multiplies_fp8(model.device) or QuantizedLinear in kinds.values():
        warnings.warn(
            'precision="fp8" is an emulation here: values are rounded to FP8 and multiplied in '
            "bf16, which is slower than bf16 alone",
            stacklevel=2,
        )
    try:
        for layer, kind in kinds.items():
            layer.__class__ = _STAND_INS[kind]
        yield
    finally:
        for layer, kind in kinds.items():
            layer.__class__ = kind
