"""Products of each head with its own rows of a projection's weight, which latent attention needs.

T tokens, H heads, K the weight's width, N the number of rows that a head uses. The weight
[H * M, K] is read where it lies, in any format, so there is no second copy to keep up to date.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from boostr.ops import fp8, integer
from boostr.ops.arguments import Dims, InvalidArgument
from boostr.ops.checking import normal, sliced
from boostr.ops.fp8 import Granularity, asked_block, grid_of
from boostr.ops.registry import Sample, op

Rows = tuple[int, int]  # the first of a head's M rows to use, and the one past the last


def _check_input(dims: Dims, x: Tensor, outputs: int, rows: Rows, transposed: bool) -> None:
    dims["N"] = rows[1] - rows[0]
    dims.floats("x", x, "SHN" if transposed else "SHK")  # integer layouts use the letter T
    if not dims["H"] or outputs % dims["H"]:
        raise InvalidArgument("x", f"a head count that divides {outputs} rows", list(x.shape))
    if not 0 <= rows[0] < rows[1] <= (each := outputs // dims["H"]):
        raise InvalidArgument("rows", f"a range within a head's {each} rows", rows)


def _validate(x: Tensor, weight: Tensor, *, rows: Rows, transposed: bool) -> None:
    dims = Dims()
    dims.floats("weight", weight, "OK")
    _check_input(dims, x, len(weight), rows, transposed)


def _validate_int(x: Tensor, codes: Tensor, scales: Tensor, **options: Any) -> None:
    dims = integer.check_weight(codes, scales, options)
    _check_input(dims, x, options["shape"][0], options["rows"], options["transposed"])


def _validate_fp8(x: Tensor, q: Tensor, scale: Tensor, **options: Any) -> None:
    dims = Dims()
    dims.floats("q", q, "OK")
    dims.floats("scale", scale, "RC")
    if scale.shape != (grid := grid_of(q.shape, asked_block(q.shape, options["granularity"]))):
        raise InvalidArgument("scale", f"shape {list(grid)}", list(scale.shape))
    _check_input(dims, x, len(q), options["rows"], options["transposed"])


def _cases(dtype: torch.dtype) -> Iterator[tuple[Tensor, tuple[int, int], dict[str, Any]]]:
    """Yield x, the weight's shape and the options, for decode steps and for short prompts."""
    sizes = (1, 3, 96, (32, 96), 160), (2, 1, 1, (0, 1), 1), (5, 4, 21, (3, 17), 75)
    for tokens, heads, each, rows, width in *sizes, (70, 2, 50, (0, 37), 40):
        for transposed in False, True:
            x = sliced(dtype, tokens, heads, rows[1] - rows[0] if transposed else width)
            yield x, (heads * each, width), {"rows": rows, "transposed": transposed}


def _samples(dtype: torch.dtype) -> Iterator[Sample]:
    for x, shape, options in _cases(dtype):
        yield Sample(x, normal(dtype, *shape, scale=shape[1] ** -0.5), **options)


def _int_samples(dtype: torch.dtype) -> Iterator[Sample]:
    for x, shape, options in _cases(dtype):
        for bits, size in (4, 32), (8, 64), (4, 12):
            weight = integer.random_weight(*shape, bits, size)
            yield Sample(x, *weight, shape=shape, group_size=size, **options)
    for name, layout in integer.format_layouts(42, 75):
        if name in ("mxfp4", "uint4", "Q6_K"):
            weight = integer.random_format(name, layout["shape"], layout["group_size"])
            yield Sample(sliced(dtype, 2, 2, layout["shape"][1]), *weight, **layout, rows=(3, 17))


def _fp8_samples(dtype: torch.dtype) -> Iterator[Sample]:
    kinds: Any = "row", "tensor", (16, 24)
    for x, shape, options in _cases(dtype):
        for granularity in kinds:
            q = torch.randn(shape).to(torch.float8_e4m3fn)
            scale = torch.rand(grid_of(shape, asked_block(shape, granularity))) + 1
            yield Sample(x, q, scale * shape[1] ** -0.5, granularity=granularity, **options)


@op(samples=_samples, validate=_validate)
def head_linear(x: Tensor, weight: Tensor, *, rows: Rows, transposed: bool = False) -> Tensor:
    """Project each head of x [T, H, K] by its `rows` of weight [H * M, K], giving [T, H, N].

    If `transposed`, multiply by those rows the other way round, from [T, H, N] to [T, H, K]. Raises
    `InvalidArgument` for mismatched tensors, or rows that a head does not have.
    """
    own = torch.unflatten(weight, 0, (x.shape[1], -1))[:, rows[0] : rows[1]].to(x.dtype)
    return torch.einsum("thn,hnk->thk" if transposed else "thk,hnk->thn", x, own)


@op(samples=_int_samples, validate=_validate_int)
def int_head_linear(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    *,
    shape: tuple[int, int],
    group_size: int,
    rows: Rows,
    transposed: bool = False,
    format: str | None = None,
) -> Tensor:
    """Compute `head_linear` with the weight codes * scales. Nothing rounds x."""
    ids = torch.arange(shape[0], device=codes.device)
    weight = integer.int_embedding.reference(
        ids, codes, scales, shape=shape, group_size=group_size, dtype=x.dtype, format=format
    )
    return head_linear.reference(x, weight, rows=rows, transposed=transposed)


@op(samples=_fp8_samples, validate=_validate_fp8)
def fp8_head_linear(
    x: Tensor,
    q: Tensor,
    scale: Tensor,
    *,
    granularity: Granularity,
    rows: Rows,
    transposed: bool = False,
) -> Tensor:
    """Compute `head_linear` with the FP8 weight q * scale."""
    weight = fp8.fp8_dequantize.reference(q.detach(), scale.detach(), granularity=granularity)
    return head_linear.reference(x, weight, rows=rows, transposed=transposed)
