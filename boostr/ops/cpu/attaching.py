"""How a native kernel, and its backward kernel, are attached to an op."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from boostr.ops.arguments import writable
from boostr.ops.autograd import Differentiable
from boostr.ops.cpu import memory
from boostr.ops.cpu.launch import readable
from boostr.ops.registry import Op

Function = Callable[..., Any]
Predicate = Callable[..., bool]


def attach_op(
    op: Op[..., Any],
    plain: Function | None,
    differentiable: Function | None = None,
    *,
    also: Predicate | None = None,
    reads: Predicate = readable,
) -> None:
    """Attach both kernels, the plain one last, so the other runs only when a gradient is needed."""

    def applies(*args: Any, **kwargs: Any) -> bool:
        return reads(*args, *kwargs.values()) and (also is None or also(*args, **kwargs))

    if differentiable is not None:

        @op.kernel("cpu", when=applies, differentiable=True)
        @wraps(plain or op.reference)  # so that it declares the same keywords
        def train(*args: Any, **kwargs: Any) -> Any:
            memory.begin_training()
            return differentiable(*args, **kwargs)

    if plain is not None:
        op.kernel("cpu", when=applies, replayable=True)(plain)


def attach_pair(op: Op[..., Any], plain: Function, backward: Function, **options: Any) -> None:
    """Attach a forward and a backward kernel. `options` go to `attach_op` or `Differentiable`."""
    also, reads = options.pop("also", None), options.pop("reads", readable)
    attach_op(op, plain, Differentiable(op, plain, backward, **options), also=also, reads=reads)


def is_dense(*tensors: Tensor) -> bool:
    """Return whether the last dimension of each has stride 1."""
    return all(tensor.stride(-1) == 1 or tensor.shape[-1] == 1 for tensor in tensors)


def state_fits(*args: Tensor, **_: object) -> bool:
    """Return whether a step's kernel can update its last argument, the state, in place."""
    state = args[-1]
    return state.dtype == torch.float32 and is_dense(state) and writable(state)
