"""Reorders activations to match a weight whose columns are held in another order.

T tokens, J choices, E experts, K columns.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from boostr.ops.arguments import Dims, check_range
from boostr.ops.checking import normal, sliced
from boostr.ops.experts import by_choice
from boostr.ops.registry import Sample, op


def _validate(x: Tensor, order: Tensor, experts: Tensor | None) -> None:
    dims = Dims()
    if experts is None:
        dims.integers("order", order, "K")
        dims.floats("x", x, "*K")
    else:
        dims.integers("order", order, "EK")
        dims.integers("experts", experts, "TJ")
        dims.floats("x", x, "TJK" if isinstance(x, Tensor) and x.dim() == 3 else "TK")
        check_range("experts", experts, 0, dims["E"] - 1)
    check_range("order", order, 0, dims["K"] - 1)


def _samples(dtype: torch.dtype) -> Iterator[Sample]:
    for inverse in False, True:
        for shape in (1,), (1, 1, 577), (3, 41, 75):
            yield Sample(normal(dtype, *shape), torch.randperm(shape[-1]).int(), inverse=inverse)
        yield Sample(sliced(dtype, 5, 33, step=2), torch.randperm(33).int(), inverse=inverse)
        orders, experts = torch.rand(4, 70).argsort().int(), torch.randint(4, (9, 3))
        for x in sliced(dtype, 9, 70), normal(dtype, 9, 3, 70):
            yield Sample(x, orders, experts, inverse=inverse)


@op(samples=_samples, validate=_validate)
def permute_columns(
    x: Tensor, order: Tensor, experts: Tensor | None = None, *, inverse: bool = False
) -> Tensor:
    """Return x[..., order] for a permutation `order` [K], or undo that if `inverse`.

    With `experts` [T, J], each choice takes its own row of order [E, K]. x is then [T, K] or
    [T, J, K], and the result is [T, J, K].
    """
    if experts is not None:
        x, order = by_choice(x, experts), order[experts]
    index = order.long().expand(x.shape)
    return torch.zeros_like(x).scatter_add(-1, index, x) if inverse else x.gather(-1, index)
