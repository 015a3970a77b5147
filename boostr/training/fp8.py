"""FP8 training: the blocks' projections take e4m3 inputs and weights, and e5m2 gradients.

Each tensor gets its scale from its own largest value, as it passes. The rounding is real, but the
products then run in bf16, so this shows FP8's effect on a run and none of its speed.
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


def _leaving(out: Tensor, bias: Tensor | None) -> Tensor:
    if out.requires_grad:
        out.register_hook(lambda grad: _rounded(grad, "e5m2"))
    return out if bias is None else out + bias


class _Fp8Linear(Linear):
    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        return _leaving(ops.linear(_entering(x), _entering(self.weight)), self.bias)


class _Fp8QuantizedLinear(QuantizedLinear):
    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        return _leaving(self.weight.project(_entering(x), None, precise=False), self.bias)


_STAND_INS: dict[type, type[nn.Module]] = {Linear: _Fp8Linear, QuantizedLinear: _Fp8QuantizedLinear}


@contextmanager
def projecting_in_fp8(model: Decoder) -> Iterator[None]:
    """The layers change class and no more, so they keep their parameters and hooks."""
    warnings.warn(
        'precision="fp8" is an emulation: values are rounded to FP8 and multiplied in bf16, which '
        "is slower than bf16 alone",
        stacklevel=2,
    )
    kinds = {layer: type(layer) for layer in model.layers.modules() if type(layer) in _STAND_INS}
    try:
        for layer, kind in kinds.items():
            layer.__class__ = _STAND_INS[kind]
        yield
    finally:
        for layer, kind in kinds.items():
            layer.__class__ = kind
