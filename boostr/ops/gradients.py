"""What the differentiable kernels of every backend share."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Gradients = tuple[Tensor | None, ...]


def first_order(backward: Callable[..., Gradients]) -> Callable[..., Gradients]:
    """torch's `once_differentiable` would drop most second-order terms in silence."""

    @functools.wraps(backward)
    def checked(*args: Any) -> Gradients:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "the kernels' gradients cannot be differentiated again; for create_graph=True, "
                'run the forward pass under boostr.ops.use_backend("reference")'
            )
        return backward(*args)

    return checked


def as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])
