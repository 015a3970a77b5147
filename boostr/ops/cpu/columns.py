"""The Python side of the kernel that permutes columns."""

from collections.abc import Collection

import torch
from torch import Tensor

from boostr.ops.autograd import NamedGradients
from boostr.ops.columns import permute_columns
from boostr.ops.cpu.attaching import attach_pair, is_dense
from boostr.ops.cpu.launch import empty, launch
from boostr.ops.experts import by_choice


def attach() -> None:
    attach_pair(permute_columns, forward, backward, first_needed_for=(), also=_order_fits)


def _order_fits(x: Tensor, order: Tensor, *_: object, **__: object) -> bool:
    return order.dtype == torch.int32 and is_dense(order)


def forward(x: Tensor, order: Tensor, experts: Tensor | None, *, inverse: bool) -> Tensor:
    x, orders = (x, order[None]) if experts is None else (by_choice(x, experts), order)
    out = empty(x.shape, x.dtype)
    launch("permute_columns", (out, x, orders, experts), (inverse,))
    return out


def backward(
    grad: Tensor,
    needs: Collection[str],
    x: Tensor,
    order: Tensor,
    experts: Tensor | None,
    *,
    inverse: bool,
) -> NamedGradients:
    d_x = forward(grad, order, experts, inverse=not inverse)
    return {"x": d_x if d_x.dim() == x.dim() else d_x.sum(1)}
