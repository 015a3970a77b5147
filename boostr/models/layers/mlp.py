"""Feed-forward layers."""

from typing import cast

from torch import Tensor, nn

from boostr import ops
from boostr.models.layers.linear import Linear


class GatedMLP(nn.Module):
    def __init__(self, dim: int, inner: int, *, bias: bool = False) -> None:
        super().__init__()
        self.gate_proj = Linear(dim, inner, bias)
        self.up_proj = Linear(dim, inner, bias)
        self.down_proj = Linear(inner, dim, bias)

    def forward(self, x: Tensor) -> Tensor:
        return cast(Tensor, self.down_proj(ops.swiglu(self.gate_proj(x), self.up_proj(x))))
