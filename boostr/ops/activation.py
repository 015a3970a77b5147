"""Gated activations."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from boostr.ops.arguments import Dims, InvalidArgument
from boostr.ops.registry import op
from boostr.ops.samples import Sample, normal, sliced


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
    """silu(gate) * up."""
    return F.silu(gate) * up


@op(samples=_samples, validate=_validate)
def geglu(gate: Tensor, up: Tensor) -> Tensor:
    """gelu(gate) * up, with GELU in its tanh form."""
    return F.gelu(gate, approximate="tanh") * up
