"""Projections of a mixture of experts, in which each token uses a few weights from a stack.

T tokens, J choices, E experts, K input width, N output width. A quantised stack holds its experts'
tensors, each laid out like a single weight, along a new first dimension.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from boostr.ops import fp8, integer
from boostr.ops.arguments import Dims, InvalidArgument, check_dtype, check_range, has_values
from boostr.ops.checking import normal, sliced
from boostr.ops.fp8 import Granularity, asked_block, grid_of
from boostr.ops.registry import Sample, op


def check_inputs(dims: Dims, x: Tensor, experts: Tensor, bias: Tensor | None) -> None:
    """Check the inputs against E, N and K. Tokens are S here, since integer layouts use T."""
    dims.integers("experts", experts, "SJ")
    dims.floats("x", x, "SJK" if isinstance(x, Tensor) and x.dim() == 3 else "SK")
    check_range("experts", experts, 0, dims["E"] - 1)
    dims.optional_floats("bias", bias, "EN")
    check_dtype("bias", bias, x.dtype)


def _validate(x: Tensor, experts: Tensor, weight: Tensor, *, bias: Tensor | None) -> None:
    dims = Dims()
    dims.floats("weight", weight, "ENK")
    check_inputs(dims, x, experts, bias)
    check_dtype("x", x, weight.dtype)


def _validate_int(
    x: Tensor, experts: Tensor, codes: Tensor, scales: Tensor, *, bias: Tensor | None, **layout: Any
) -> None:
    check_inputs(integer.check_weight(codes, scales, layout, "E"), x, experts, bias)


def _validate_fp8(
    x: Tensor,
    experts: Tensor,
    q: Tensor,
    scale: Tensor,
    *,
    granularity: Granularity,
    bias: Tensor | None,
) -> None:
    dims = Dims()
    dims.floats("q", q, "ENK")
    check_dtype("q", q, torch.float8_e4m3fn)
    dims.floats("scale", scale, "ERC")
    grid = grid_of(q.shape[1:], asked_block(q.shape[1:], granularity))
    if scale.shape[1:] != grid:
        raise InvalidArgument("scale", f"{list(grid)} for each expert", list(scale.shape))
    check_inputs(dims, x, experts, bias)


def _choices(values: Callable[[int, int], Tensor]) -> Iterator[tuple[Tensor, Tensor, int, int]]:
    """Yield x, experts, E and N for decode steps, and for prompts that leave experts unused."""
    sizes = (1, 3, 5, 96, 70), (2, 1, 2, 1, 1), (9, 2, 4, 33, 21), (45, 2, 3, 70, 35)
    for tokens, choices, count, width, outputs in sizes:
        experts = (torch.rand(tokens, choices) ** 2 * (count - 1)).long() + 1
        x = values(tokens * choices, width).view(tokens, choices, width)
        yield x[:, 0] if tokens % 3 == 1 or tokens == 9 else x, experts, count, outputs


def _bias(x: Tensor, count: int, outputs: int) -> Tensor | None:
    return sliced(x.dtype, count, outputs) if len(x) in (1, 45) else None


def _samples(dtype: torch.dtype) -> Iterator[Sample]:
    for x, experts, count, outputs in _choices(lambda *shape: sliced(dtype, *shape)):
        width = x.shape[-1]
        weight = normal(dtype, count, outputs, width, scale=width**-0.5)
        yield Sample(x, experts, weight, bias=_bias(x, count, outputs))


def _int_samples(dtype: torch.dtype) -> Iterator[Sample]:
    def sample(x: Tensor, experts: Tensor, count: int, name: str, **layout: Any) -> Sample:
        shape, size = layout["shape"], layout["group_size"]
        drawn = zip(*(integer.random_format(name, shape, size) for _ in range(count)), strict=True)
        return Sample(
            x, experts, *map(torch.stack, drawn), bias=_bias(x, count, shape[0]), **layout
        )

    for name, size in ("int4", 32), ("int8", 64):
        for x, experts, count, outputs in _choices(partial(integer.roundable, dtype, format=name)):
            yield sample(x, experts, count, name, shape=(outputs, x.shape[-1]), group_size=size)
    for name, layout in integer.format_layouts(37, 75):
        if name in ("mxfp4", "uint4", "Q6_K"):
            x = integer.roundable(dtype, 13, layout["shape"][1], name)[0]
            yield sample(x, (torch.rand(13, 2) ** 3 * 2).long(), 2, name, **layout)
            yield sample(x[:1], torch.tensor([[1, 0]]), 2, name, **layout)


def _fp8_samples(dtype: torch.dtype) -> Iterator[Sample]:
    kinds: Any = "row", "tensor", (16, 24), (8, 32)
    choices = _choices(lambda *shape: sliced(dtype, *shape))
    for (x, experts, count, outputs), granularity in zip(choices, kinds, strict=True):
        shape = outputs, x.shape[-1]
        q, bias = torch.randn(count, *shape).to(torch.float8_e4m3fn), _bias(x, count, outputs)
        scale = (torch.rand(count, *grid_of(shape, asked_block(shape, granularity))) + 1) * shape[
            1
        ] ** -0.5
        yield Sample(x, experts, q, scale, granularity=granularity, bias=bias)


def by_choice(x: Tensor, experts: Tensor) -> Tensor:
    """Return x as a view [T, J, K], with one row for each choice of each token."""
    return x if x.dim() == 3 else x[:, None].expand(*experts.shape, x.shape[1])


def sorted_choices(experts: Tensor, count: int) -> tuple[Tensor, Tensor, list[int]]:
    """Sort (token, choice) pairs by expert. Return their tokens, choices and count per expert."""
    order = experts.flatten().argsort(stable=True)
    sizes = experts.flatten().bincount(minlength=count).tolist()
    return order // experts.shape[1], order % experts.shape[1], sizes


def plus_bias(out: Tensor, experts: Tensor, bias: Tensor | None) -> Tensor:
    return out if bias is None else out + F.embedding(experts, bias)


def bias_gradient(grad: Tensor, experts: Tensor, count: int) -> Tensor:
    """Sum grad [T, J, N] by expert, in fp32."""
    sums = grad.new_zeros(count, grad.shape[2], dtype=torch.float32)
    return sums.index_add_(0, experts.flatten(), grad.flatten(0, 1).float())


def _project_each(
    x: Tensor, experts: Tensor, count: int, outputs: int, project: Callable[[Tensor, int], Tensor]
) -> Tensor:
    out, x = x.new_zeros(*experts.shape, outputs), by_choice(x, experts)
    if not (has_values(experts) and experts.numel()):  # then no shape may depend on the choices
        for expert in range(count):
            out = torch.where(experts[..., None] == expert, project(x, expert), out)
        return out
    tokens, choices, sizes = sorted_choices(experts, count)
    parts = enumerate(x[tokens, choices].split(sizes))
    results = [project(rows, expert) for expert, rows in parts if len(rows)]
    return out.index_put((tokens, choices), torch.cat(results))


@op(samples=_samples, validate=_validate, autocast=True)
def expert_linear(
    x: Tensor, experts: Tensor, weight: Tensor, *, bias: Tensor | None = None
) -> Tensor:
    """Multiply each token by the transposes of its chosen experts' weights, giving [T, J, N].

    `experts` [T, J] indexes weight [E, N, K]. x is [T, K], or [T, J, K] to give each choice its own
    row. `bias` is [E, N]. Raises `InvalidArgument` for mismatched tensors or an unknown expert.
    """
    each = weight.unbind()  # indexing would allocate a whole stack's gradient for each expert
    out = _project_each(
        x, experts, len(each), weight.shape[1], lambda rows, e: F.linear(rows, each[e])
    )
    return plus_bias(out, experts, bias)


@op(samples=_int_samples, validate=_validate_int)
def int_expert_linear(
    x: Tensor,
    experts: Tensor,
    codes: Tensor,
    scales: Tensor,
    *,
    shape: tuple[int, int],
    group_size: int,
    bias: Tensor | None = None,
    format: str | None = None,
    int8_gradient: bool = False,
) -> Tensor:
    """Compute `expert_linear` with integer or MXFP4 weights, each product as in `int_linear`.

    `int8_gradient` lets a kernel round in the backward pass, as it does for `qlora_linear`.
    """
    layout: Any = {"shape": shape, "group_size": group_size, "format": format}

    def project(rows: Tensor, e: int) -> Tensor:
        return integer.int_linear.reference(rows, codes[e], scales[e], None, **layout)

    return plus_bias(_project_each(x, experts, len(codes), shape[0], project), experts, bias)


@op(samples=_fp8_samples, validate=_validate_fp8)
def fp8_expert_linear(
    x: Tensor,
    experts: Tensor,
    q: Tensor,
    scale: Tensor,
    *,
    granularity: Granularity,
    bias: Tensor | None = None,
) -> Tensor:
    """Compute `expert_linear` with FP8 weights, each product as in `fp8_linear`."""

    def project(rows: Tensor, e: int) -> Tensor:
        return fp8.fp8_linear.reference(rows, q[e], scale[e], granularity=granularity)

    return plus_bias(_project_each(x, experts, len(q), q.shape[1], project), experts, bias)
