"""Training through a frozen integer weight [N, K], with any LoRA adapter of rank R.

The references are made of other ops, so a backend with no kernel here still runs its own for those.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from boostr.ops import integer
from boostr.ops.arguments import check_dtype, check_number
from boostr.ops.checking import normal, sliced
from boostr.ops.linear import linear
from boostr.ops.loss import Reduction, loss_in_chunks, validate_loss
from boostr.ops.registry import Sample, op

# The keywords of both ops that say what the weight is, and how it may be multiplied.
WEIGHT_OPTIONS = "shape", "group_size", "format", "precise", "int8_gradient"


def _validate_linear(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Any,
    down: Any,
    up: Any,
    scale: Any,
    **options: Any,
) -> None:
    dims = integer.validate_linear(x, codes, scales, bias, **options)
    if down is not None or up is not None:
        dims.floats("down", down, "RK")
        dims.floats("up", up, "NR")
        check_dtype("up", up, down.dtype)
    check_number("scale", scale)


def _validate_loss(
    x: Tensor, codes: Tensor, scales: Tensor, labels: Any, bias: Any, **options: Any
) -> None:
    validate_loss(integer.validate_linear(x, codes, scales, bias, **options), x, labels, **options)


def _linear_samples(dtype: torch.dtype) -> Iterator[Sample]:
    sizes = [
        (3, 64, 40, 32, 16),
        (20, 50, 40, 12, 2),
        (37, 301, 291, 128, 17),
        (300, 33, 7, 32, 70),
    ]
    for index, (rows, width, outputs, group_size, rank) in enumerate(sizes):
        bits = 4 << index % 2
        x = integer.roundable(dtype, rows, width, f"int{bits}")
        weight = integer.random_weight(outputs, width, bits, group_size)
        down = normal(dtype, rank, width, scale=width**-0.5)
        layout: dict[str, Any] = {"shape": (outputs, width), "group_size": group_size}
        yield Sample(
            x, *weight, normal(dtype, outputs), down, sliced(dtype, outputs, rank), 0.25, **layout
        )
    yield Sample(x, *weight, None, None, None, 0.0, **layout)


def _loss_samples(dtype: torch.dtype) -> Iterator[Sample]:
    """A label's loss shows any rounding of its logit, so these logits are exact."""
    for rows, reduction in (5, "sum"), (40, "none"):
        x = torch.randint(-1, 2, (1, rows, 32)).to(dtype) / 8
        x[..., :2] = torch.tensor([15, -1]) / 8  # int4 rounds it in 120 steps of 1 / 64
        codes, scales = integer.random_weight(37, 32, 4, 32)
        arguments = x, codes, torch.full_like(scales, 0.25), torch.randint(37, (1, rows))
        yield Sample(*arguments, shape=(37, 32), group_size=32, reduction=reduction)


@op(samples=_linear_samples, validate=_validate_linear)
def qlora_linear(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    down: Tensor | None,
    up: Tensor | None,
    scale: float,
    *,
    shape: tuple[int, int],
    group_size: int,
    precise: bool = False,
    format: str | None = None,
    int8_gradient: bool = False,
) -> Tensor:
    """Compute `int_linear`, plus scale * x @ down [R, K].T @ up [N, R].T in x's dtype.

    With `int8_gradient`, a kernel may round both the output's gradient and the weight to 8 bits
    when it multiplies them. Each has a step for every 128 outputs: its largest magnitude there,
    divided by 127. The adapter's products are always in floats.
    """
    layout: dict[str, Any] = {"shape": shape, "group_size": group_size, "format": format}
    out = integer.int_linear(x, codes, scales, bias, precise=precise, **layout)
    if down is None or up is None:
        return out
    return linear(linear(x, down.to(x.dtype)) * scale, up.to(x.dtype)).add_(out)


@op(samples=_loss_samples, validate=_validate_loss)
def qlora_cross_entropy(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    labels: Tensor,
    bias: Tensor | None = None,
    *,
    shape: tuple[int, int],
    group_size: int,
    precise: bool = False,
    format: str | None = None,
    int8_gradient: bool = False,
    narrow: Tensor | None = None,
    up: Tensor | None = None,
    cap: float | None = None,
    reduction: Reduction = "sum",
) -> Tensor:
    """Compute `linear_cross_entropy` with the weight of `qlora_linear`."""
    layout: dict[str, Any] = {"shape": shape, "group_size": group_size, "format": format}
    return loss_in_chunks(
        lambda rows: integer.int_linear(rows, codes, scales, bias, precise=precise, **layout),
        x, labels, shape[0], narrow=narrow, up=up, cap=cap, reduction=reduction,
    )  # fmt: skip
