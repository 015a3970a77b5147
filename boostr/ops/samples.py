"""The inputs on which an op's kernels are compared with its reference."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor


class Sample:
    """The arguments of one call. A plain tuple serves where there are no keywords."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.args = args
        self.kwargs = kwargs


SampleList = Iterable[Sample | tuple[Any, ...]]
Samples = SampleList | Callable[[], SampleList] | Callable[[torch.dtype], SampleList]


def normal(dtype: torch.dtype, *shape: int, scale: float = 1.0) -> Tensor:
    return (torch.randn(shape) * scale).to(dtype)


def sliced(dtype: torch.dtype, *shape: int, step: int = 1) -> Tensor:
    """Normal values as a view into a wider tensor, whose other values are NaN."""
    wide = torch.full((*shape[:-1], shape[-1] * step + 3), torch.nan, dtype=dtype)
    return wide[..., 1 : 1 + shape[-1] * step : step].copy_(torch.randn(shape))


def documents(batch: int, length: int) -> Tensor:
    """A `seq_idx` with a boundary at about every seventh token."""
    return (torch.rand(batch, length) < 0.15).cumsum(1)


def padding(batch: int, length: int) -> Tensor:
    """A mask with pads anywhere, whose last row is nothing but pads."""
    mask = torch.rand(batch, length) < 0.7
    mask[-1] = False
    return mask
