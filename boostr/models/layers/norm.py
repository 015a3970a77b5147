"""Normalisation over the last dimension."""

import torch
from torch import Tensor, nn

from boostr import ops


class _Norm(nn.Module):
    def __init__(self, dim: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(dim))
        self.eps = eps

    def initialize_weights(self, std: float) -> None:
        self.weight.fill_(1)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}"


class RMSNorm(_Norm):
    """Computes x / sqrt(mean(x ** 2) + eps) * weight over `dim` channels."""

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        return ops.rms_norm(x.to(weight.dtype), weight, self.eps)  # the residual may be in fp32


class OffsetRMSNorm(_Norm):
    """An RMSNorm that multiplies by 1 + weight, as Gemma's does."""

    def initialize_weights(self, std: float) -> None:
        self.weight.zero_()

    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x.to(self.weight.dtype), self.weight, self.eps, offset=1.0)


class GatedRMSNorm(_Norm):
    """Normalises x * silu(gate), in each of `groups` groups of channels."""

    def __init__(self, dim: int, eps: float, groups: int) -> None:
        super().__init__(dim, eps)
        self.groups = groups

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return ops.gated_rms_norm(x, gate, self.weight, self.eps, groups=self.groups)


class PostGatedRMSNorm(_Norm):
    """Normalises x, and then multiplies it by silu(gate)."""

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return ops.post_gated_rms_norm(x, gate, self.weight, self.eps)


class UnitRMSNorm(nn.Module):
    """An RMSNorm with nothing to learn."""

    weight: Tensor

    def __init__(self, dim: int, eps: float) -> None:
        super().__init__()
        self.register_buffer("weight", torch.ones(dim, device="cpu"), persistent=False)
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight.to(x.dtype), self.eps)


class LayerNorm(_Norm):
    """Computes (x - mean(x)) / sqrt(var(x) + eps) * weight + bias over `dim` channels."""

    def __init__(self, dim: int, eps: float) -> None:
        super().__init__(dim, eps)
        self.bias = nn.Parameter(torch.zeros(dim))

    def initialize_weights(self, std: float) -> None:
        super().initialize_weights(std)
        self.bias.zero_()

    def forward(self, x: Tensor) -> Tensor:
        return ops.layer_norm(x, self.weight, self.bias, self.eps)
