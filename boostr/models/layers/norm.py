"""Norms."""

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
    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        return ops.rms_norm(x.to(weight.dtype), weight, self.eps)  # the residual may be wider


class OffsetRMSNorm(_Norm):
    """Scales by 1 + weight."""

    def initialize_weights(self, std: float) -> None:
        self.weight.zero_()

    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x.to(self.weight.dtype), self.weight, self.eps, offset=1.0)


class GatedRMSNorm(_Norm):
    def __init__(self, dim: int, eps: float, groups: int) -> None:
        super().__init__(dim, eps)
        self.groups = groups

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return ops.gated_rms_norm(x, gate, self.weight, self.eps, groups=self.groups)


class NormThenGate(GatedRMSNorm):
    """The gate comes after the norm, not before."""

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        groups = zip(x.chunk(self.groups, -1), self.weight.chunk(self.groups), strict=True)
        return ops.swiglu(gate, torch.cat([ops.rms_norm(*g, self.eps) for g in groups], -1))


class Gate(nn.Module):
    """Stands in for a gated norm, and has only the gate."""

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return ops.swiglu(gate, x)
