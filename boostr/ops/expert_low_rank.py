"""Adds LoRA updates to the experts' projections. `experts.py` has the shapes, and R is the rank."""

from collections.abc import Iterator

import torch
from torch import Tensor

from boostr.ops.arguments import Dims, check_dtype, check_number
from boostr.ops.checking import normal, sliced
from boostr.ops.experts import check_inputs, expert_linear
from boostr.ops.registry import Sample, op


def _validate(
    out: Tensor, x: Tensor, experts: Tensor, down: Tensor, up: Tensor, scale: float
) -> None:
    dims = Dims()
    dims.floats("down", down, "ERK")
    dims.floats("up", up, "ENR")
    check_inputs(dims, x, experts, None)
    dims.floats("out", out, "SJN")
    check_dtype("up", up, down.dtype)
    check_number("scale", scale)


def _samples(dtype: torch.dtype) -> Iterator[Sample]:
    sizes = (1, 3, 5, 96, 70, 16), (2, 1, 2, 1, 1, 1), (9, 2, 4, 33, 21, 5), (45, 2, 3, 70, 35, 19)
    for tokens, choices, count, width, outputs, rank in sizes:
        experts = torch.randint(1, count, (tokens, choices))  # the first is unused
        out, x = (sliced(dtype, tokens, choices, size) for size in (outputs, width))
        down = normal(dtype, count, rank, width, scale=width**-0.5)
        up = normal(dtype, count, outputs, rank, scale=rank**-0.5)
        yield Sample(out, x, experts, down, up, 2)
        yield Sample(out, x[:, 0], experts, down.float(), up.float(), 0.25)


@op(samples=_samples, validate=_validate)
def add_expert_low_rank(
    out: Tensor, x: Tensor, experts: Tensor, down: Tensor, up: Tensor, scale: float
) -> Tensor:
    """Return out [T, J, N] plus `expert_linear` with the weights scale * up @ down.

    `down` is [E, R, K] and `up` is [E, N, R]. They may have another dtype than x. Raises
    `InvalidArgument` for mismatched tensors or an unknown expert.
    """
    narrow = expert_linear(x.to(down.dtype), experts, down) * scale
    return (out + expert_linear(narrow, experts, up)).to(out.dtype)
