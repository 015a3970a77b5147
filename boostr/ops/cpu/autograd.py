"""What the differentiable kernels share."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from boostr.ops import heap

Gradients = tuple[Tensor | None, ...]


def first_order(backward: Callable[..., Gradients]) -> Callable[..., Gradients]:
    """torch's `once_differentiable` would drop most second-order terms in silence."""

    @functools.wraps(backward)
    def checked(*args: Any) -> Gradients:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "the CPU kernels' gradients cannot be differentiated again; for create_graph=True, "
                'run the forward pass under boostr.ops.use_backend("reference")'
            )
        return backward(*args)

    return checked


class Function(torch.autograd.Function):
    @classmethod
    def run(cls, *args: Any) -> Tensor:
        heap.begin_training()
        out: Tensor = cls.apply(*args)  # type: ignore[no-untyped-call]
        return out
