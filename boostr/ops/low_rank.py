"""Adds LoRA updates to a projection's output. K input width, N output width, R rank."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from boostr.ops.arguments import (
    Dims,
    InvalidArgument,
    check_dtype,
    check_number,
    check_range,
    wide_dtype,
)
from boostr.ops.checking import normal, sliced
from boostr.ops.registry import Sample, op


def _validate(
    out: Tensor,
    x: Tensor,
    down: Tensor,
    up: Tensor,
    scale: float,
    choices: Tensor | None,
    spans: Tensor | None,
) -> None:
    dims = Dims()
    dims.floats("down", down, "RK")
    dims.floats("up", up, "NR")
    dims.floats("x", x, "*K")
    dims.floats("out", out, "*N")
    check_dtype("up", up, down.dtype)
    check_number("scale", scale)
    if out.shape[:-1] != x.shape[:-1]:
        raise InvalidArgument("out", f"shape {[*x.shape[:-1], dims['N']]}", list(out.shape))
    if choices is not None or spans is not None:
        dims["2"] = 2
        dims.integers("choices", choices, "B")
        dims.integers("spans", spans, "A2")
        if not dims["B"] or x.shape[:-1].numel() % dims["B"]:
            raise InvalidArgument("x", f"equally many tokens for {dims['B']} rows", list(x.shape))
        check_range("choices", choices, 0, dims["A"] - 1)
        check_range("spans", spans, 0, dims["R"])


def _samples(dtype: torch.dtype) -> Iterator[Sample]:
    sizes = [(1, 1, 1, 1), (1, 576, 193, 16), (3, 33, 7, 5), (8, 130, 300, 40), (37, 64, 1100, 19)]
    for tokens, width, outputs, rank in sizes:
        down = normal(dtype, rank, width, scale=width**-0.5)
        out, x = sliced(dtype, 1, tokens, outputs), sliced(dtype, 1, tokens, width, step=2)
        up = normal(dtype, outputs, rank, scale=rank**-0.5)
        yield Sample(out, x, down.float(), up.float(), 0.25)
        yield Sample(out, x, down, up, 2)
        yield Sample(out, x, down, up.t().contiguous().t(), 2)
    spans = torch.tensor([[0, 0], [0, 16], [16, 19], [19, 19], [19, 52]])
    down, up = normal(dtype, 52, 70, scale=0.1), normal(dtype, 52, 333, scale=0.2).t()
    for choices in [0], [2], [4, 1, 0, 1, 3, 2, 1, 1, 1, 1, 4]:
        for length in 1, 21:
            out, x = (normal(dtype, len(choices), length, width) for width in (333, 70))
            yield Sample(out, x, down, up, 1.0, torch.tensor(choices), spans)
    flat = out.flatten(0, 1), x.flatten(0, 1)
    yield Sample(*flat, down, up.contiguous(), 0.5, torch.tensor(choices).int(), spans.int())


@op(samples=_samples, validate=_validate)
def add_low_rank(
    out: Tensor,
    x: Tensor,
    down: Tensor,
    up: Tensor,
    scale: float = 1.0,
    choices: Tensor | None = None,
    spans: Tensor | None = None,
) -> Tensor:
    """Return out [..., N] + scale * x [..., K] @ down.T @ up.T, for down [R, K] and up [N, R].

    The factors may hold several adapters, of which adapter a has the ranks from `spans[a, 0]` up to
    `spans[a, 1]`. The tokens then form B equal runs, and run b uses only adapter `choices[b]`. An
    empty span leaves `out` as it is. A kernel may round x to the factors' dtype.
    """
    dtype = wide_dtype(x, down)
    narrow = F.linear(x.to(dtype), down.to(dtype)) * scale
    if choices is not None and spans is not None:
        first, end = spans.index_select(0, choices)[:, :, None, None].unbind(1)
        ranks = torch.arange(len(down), device=down.device)
        by_row = narrow.reshape(len(choices), -1, len(down))
        narrow = by_row.where((first <= ranks) & (ranks < end), 0).view(narrow.shape)
    return (out + F.linear(narrow, up.to(dtype))).to(out.dtype)
