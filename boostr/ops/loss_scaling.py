"""Gradient unscaling, clipping and loss-scale updates for mixed-precision training."""

import math
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from boostr.ops.arguments import InvalidArgument, check_count, check_number
from boostr.ops.checking import normal, sliced
from boostr.ops.registry import Sample, op

_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_SCALES = torch.finfo(torch.float32)  # a loss is fp32


def listed(grad: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [grad] if isinstance(grad, Tensor) else list(grad)


def _check_scale(loss_scale: float) -> None:
    check_number("loss_scale", loss_scale)
    if not 0 < loss_scale < math.inf:
        raise InvalidArgument("loss_scale", "a finite number above 0", loss_scale)


def _validate(grad: Tensor | Sequence[Tensor], max_norm: float, loss_scale: float) -> None:
    for tensor in grad if isinstance(grad, list | tuple) else [grad]:
        if not isinstance(tensor, Tensor):
            raise InvalidArgument("grad", "a tensor or a list of tensors", type(tensor).__name__)
        if tensor.dtype not in _DTYPES:
            raise InvalidArgument("dtype", "float32, float64, bfloat16 or float16", tensor.dtype)
    check_number("max_norm", max_norm)
    if math.isnan(max_norm):
        raise InvalidArgument("max_norm", "a number", max_norm)
    _check_scale(loss_scale)


def _validate_update(
    found_inf: bool,
    loss_scale: float,
    growth_tracker: int,
    growth_interval: int,
    backoff_factor: float,
) -> None:
    _check_scale(loss_scale)
    if not isinstance(growth_tracker, Integral) or growth_tracker < 0:
        raise InvalidArgument("growth_tracker", "a count", repr(growth_tracker))
    check_count("growth_interval", growth_interval)
    check_number("backoff_factor", backoff_factor)
    if not 0 < backoff_factor <= 1:
        raise InvalidArgument("backoff_factor", "a number above 0, up to 1", backoff_factor)


def _samples(dtype: torch.dtype) -> Iterator[Sample]:
    yield Sample(normal(dtype, 1), 0.0, 2.0)
    yield Sample(normal(dtype, 3, 9001, scale=1000), 1.0, 1024.0)
    yield Sample(normal(dtype, 7, 33).t(), 100.0, 0.5, inplace=True)
    several = [normal(dtype), sliced(dtype, 4, 5), normal(torch.float64, 2050), normal(dtype, 0)]
    yield Sample(several, 2.0, 3.0)
    yield Sample([tensor.clone() for tensor in several], 2.0, 3.0, inplace=True)
    for bad in math.nan, -math.inf:
        finite, overflowed = normal(dtype, 9), normal(dtype, 999)
        yield Sample([finite, overflowed.index_fill(0, torch.tensor(70), bad)], 1, 2)
    yield Sample(torch.full((3,), torch.finfo(dtype).max, dtype=dtype), 0.0, 0.5)


@op(samples=_samples, validate=_validate)
def fused_grad_unscale_clip(
    grad: Tensor | Sequence[Tensor], max_norm: float, loss_scale: float, *, inplace: bool = False
) -> tuple[Any, float, bool]:
    """Divide a tensor or a list by `loss_scale` and clip it. Return (grad, norm, found_inf).

    The norm covers all the tensors, after unscaling and before clipping to `max_norm`. A `max_norm`
    of 0 turns clipping off, and `inplace` overwrites `grad`. An inf or a NaN in the input or the
    result gives (zeros, 0.0, True). Raises `InvalidArgument` unless `grad` holds floats and
    `loss_scale` is finite and positive.
    """
    grads = listed(grad)
    measures = []
    for tensor in grads:
        squares = tensor.detach().double().square()
        measures.append((float(squares.sum()), float(squares.max()) if squares.numel() else 0.0))
    norm, factor = norm_and_factor(grads, measures, max_norm, loss_scale)
    results = [
        torch.zeros_like(tensor) if factor is None else (tensor.double() * factor).to(tensor.dtype)
        for tensor in grads
    ]
    if inplace:
        results = [tensor.copy_(result) for tensor, result in zip(grads, results, strict=True)]
    return results[0] if isinstance(grad, Tensor) else results, norm, factor is None


def norm_and_factor(
    grads: list[Tensor], measures: Sequence[Sequence[float]], max_norm: float, loss_scale: float
) -> tuple[float, float | None]:
    """Return the norm and the factor to scale by, or (0.0, None) on overflow.

    `measures` holds each tensor's sum of squares and its largest square.
    """
    norm = math.sqrt(sum(total for total, _ in measures)) / loss_scale
    factor = (max_norm / (norm + 1e-6) if 0 < max_norm < norm else 1) / loss_scale
    fits = (
        math.sqrt(largest) * factor <= torch.finfo(tensor.dtype).max
        for tensor, (_, largest) in zip(grads, measures, strict=True)
    )
    return (norm, factor) if math.isfinite(norm) and all(fits) else (0.0, None)


@op(samples=[(False, 1024.0, 499, 500, 0.5)], validate=_validate_update)
def dynamic_loss_scale_update(
    found_inf: bool,
    loss_scale: float,
    growth_tracker: int,
    growth_interval: int,
    backoff_factor: float,
) -> tuple[float, int]:
    """Return the next `loss_scale` and `growth_tracker`, which counts steps without an overflow.

    If `found_inf`, the scale is multiplied by `backoff_factor`. It doubles after `growth_interval`
    steps without an overflow, and stays within fp32's normal range. Raises `InvalidArgument` for a
    number outside its range.
    """
    if found_inf:
        return max(loss_scale * backoff_factor, _SCALES.tiny), 0
    if growth_tracker + 1 < growth_interval:
        return float(loss_scale), growth_tracker + 1
    return min(loss_scale * 2.0, _SCALES.max), 0
