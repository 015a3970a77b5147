"""A gated activation whose inputs are clamped, as in gpt-oss."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from boostr.ops.arguments import Dims, InvalidArgument, wide_dtype
from boostr.ops.checking import normal, sliced
from boostr.ops.registry import Sample, op


def _validate(gate_up: Tensor, *, alpha: float, limit: float) -> None:
    Dims().floats("gate_up", gate_up, "*D")
    if gate_up.shape[-1] % 2 or not gate_up.shape[-1]:
        raise InvalidArgument("gate_up", "an even width above 0", list(gate_up.shape))
    if not (isinstance(alpha, int | float) and math.isfinite(alpha)):
        raise InvalidArgument("alpha", "a finite number", alpha)
    if not (isinstance(limit, int | float) and limit > 0):
        raise InvalidArgument("limit", "a number above 0", limit)


def _samples(dtype: torch.dtype) -> Iterator[Sample]:
    for shape in (2,), (1, 4, 2200), (2, 33, 302):
        yield Sample(normal(dtype, *shape, scale=5))
    yield Sample(sliced(dtype, 3, 74, step=2), alpha=1.0, limit=0.5)
    yield Sample(normal(dtype, 4, 50, scale=200), limit=math.inf)  # exp overflows


@op(samples=_samples, validate=_validate)
def clamped_swiglu(gate_up: Tensor, *, alpha: float = 1.702, limit: float = 7.0) -> Tensor:
    """Return gate * sigmoid(alpha * gate) * (up + 1), with half as many channels as `gate_up`.

    The gates are its even channels, and are at most `limit`. The ups are its odd channels, and are
    clamped to `limit` on both sides. Raises `InvalidArgument` for an odd width or a bad constant.
    """
    wide = gate_up.to(wide_dtype(gate_up))
    gate, up = wide[..., ::2].clamp(max=limit), wide[..., 1::2].clamp(-limit, limit)
    return (gate * torch.sigmoid(alpha * gate) * (up + 1)).to(gate_up.dtype)
