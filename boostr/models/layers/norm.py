"""Normalisation over the last dimension."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from boostr import ops

# A norm that spans ranks runs its method `_scaled` instead of `forward`. That is given such a
# function, which divides by the root mean square over all those ranks, and its inputs in fp32.
Normalize = Callable[[Tensor], Tensor]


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

    def _scaled(self, normalize: Normalize, x: Tensor) -> Tensor:
        return normalize(x) * self.weight


class OffsetRMSNorm(_Norm):
    """An RMSNorm that multiplies by 1 + weight, as Gemma's does."""

    def initialize_weights(self, std: float) -> None:
        self.weight.zero_()

    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x.to(self.weight.dtype), self.weight, self.eps, offset=1.0)

    def _scaled(self, normalize: Normalize, x: Tensor) -> Tensor:
        return normalize(x) * (1 + self.weight.to(x.dtype))


class GatedRMSNorm(_Norm):
    """Normalises x * silu(gate), in each of `groups` groups of channels."""

    def __init__(self, dim: int, eps: float, groups: int) -> None:
        super().__init__(dim, eps)
        self.groups = groups

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return ops.gated_rms_norm(x, gate, self.weight, self.eps, groups=self.groups)

    def _scaled(self, normalize: Normalize, x: Tensor, gate: Tensor) -> Tensor:
        return normalize(x * F.silu(gate)) * self.weight


class NormThenGate(GatedRMSNorm):
    """Normalises x in each of `groups` groups of channels, and then multiplies it by silu(gate)."""

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        groups = zip(x.chunk(self.groups, -1), self.weight.chunk(self.groups), strict=True)
        return ops.swiglu(gate, torch.cat([ops.rms_norm(*g, self.eps) for g in groups], -1))

    def _scaled(self, normalize: Normalize, x: Tensor, gate: Tensor) -> Tensor:
        return ops.swiglu(gate, normalize(x) * self.weight)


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
