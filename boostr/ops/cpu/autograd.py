"""What the differentiable kernels share."""

from typing import Any

import torch
from torch import Tensor

Gradients = tuple[Tensor | None, ...]


class Function(torch.autograd.Function):
    @classmethod
    def run(cls, *args: Any) -> Tensor:
        out: Tensor = cls.apply(*args)  # type: ignore[no-untyped-call]
        return out
