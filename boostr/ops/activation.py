"""Gated activations."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from boostr.ops.arguments import Dims, InvalidArgument
from boostr.ops.checking import normal, sliced
from boostr.ops.registry import Sample, op


def _validate(gate: Tensor, up: Tensor) -> None:
    dims = Dims()
    dims.floats("gate", gate, "*D")
    dims.floats("up", up, "*D")
    if up.shape != gate.shape:
        raise InvalidArgument("up", f"the shape of gate, {list(gate.shape)}", list(up.shape))


def _samples(dtype: torch.dtype) -> Iterator[Sample]:
    for shape in (1,), (1, 1, 1536), (2, 33, 301):
        yield Sample(normal(dtype, *shape, scale=3), sliced(dtype, *shape))
    yield Sample(normal(dtype, 4, 50, scale=200), sliced(dtype, 4, 50, step=2))  # exp overflows


@op(samples=_samples, validate=_validate)
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Return silu(gate) * up. Raises `InvalidArgument` unless both are floats of one shape."""
    return F.silu(gate) * up


@op(samples=_samples, validate=_validate)
def geglu(gate: Tensor, up: Tensor) -> Tensor:
    """Return gelu(gate) * up, with GELU's tanh approximation. Raises like `swiglu`."""
    return F.gelu(gate, approximate="tanh") * up
