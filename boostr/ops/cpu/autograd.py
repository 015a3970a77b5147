"""The base of the differentiable CPU kernels."""

from typing import Any

import torch
from torch import Tensor

from boostr.ops.cpu import memory


class Function(torch.autograd.Function):
    @classmethod
    def run(cls, *args: Any) -> Tensor:
        memory.begin_training()
        out: Tensor = cls.apply(*args)  # type: ignore[no-untyped-call]
        return out
