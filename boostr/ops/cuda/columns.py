"""Reorders the columns of activations. `ops/columns.py` has the shapes."""

from collections.abc import Collection

import triton
import triton.language as tl
from torch import Tensor

from boostr.ops.arguments import as_rows
from boostr.ops.cuda.language import at, wait
from boostr.ops.cuda.launch import blocks, launch, view
from boostr.ops.experts import by_choice

_COLUMNS = 512


def forward(x: Tensor, order: Tensor, experts: Tensor | None, *, inverse: bool) -> Tensor:
    if experts is None:
        shape, rows, order = x.shape, as_rows(x)[:, None], order[None]
    else:
        shape = (rows := by_choice(x, experts)).shape
    out, (tokens, choices, width) = x.new_empty(shape), rows.shape
    launch(
        _permute, (tokens * choices * blocks(width, _COLUMNS),),
        *map(view, (out.view(rows.shape), rows, order, experts)), len(order), choices, width,
        INVERSE=inverse, COLUMNS=_COLUMNS,
    )  # fmt: skip
    return out


def backward(
    grad: Tensor,
    needs: Collection[str],
    x: Tensor,
    order: Tensor,
    experts: Tensor | None,
    *,
    inverse: bool,
) -> dict[str, Tensor | None]:
    d_x = forward(grad, order, experts, inverse=not inverse)
    return {"x": d_x if d_x.dim() == x.dim() else d_x.sum(1)}


@triton.jit
def _permute(
    out: tl.tuple,
    x: tl.tuple,
    order: tl.tuple,
    experts: tl.tuple,
    count: tl.tensor,
    choices: tl.tensor,
    width: tl.tensor,
    INVERSE: tl.constexpr,
    COLUMNS: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """An expert or a column that is out of range gives NaN."""
    wait(HOPPER)
    parts = (width + COLUMNS - 1) // COLUMNS
    pair, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    token, choice, column = pair // choices, pair % choices, part * COLUMNS + tl.arange(0, COLUMNS)
    live = column < width
    expert = choice if experts is None else tl.load(at(experts, (token, choice)))
    other = tl.load(at(order, (expert, column)), live & (expert >= 0) & (expert < count), other=-1)
    known = (other >= 0) & (other < width)
    if INVERSE:
        source, target = column, tl.where(known, other, column)
    else:
        source, target = other, column
    values = tl.load(at(x, (token, choice, source)), known, other=float("nan"))
    tl.store(at(out, (token, choice, target)), values, live)
