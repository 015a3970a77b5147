"""Multiplies each head by its own rows of a projection's weight, whatever holds that weight."""

from functools import partial
from typing import Protocol, cast

from torch import Tensor, nn

from boostr import ops
from boostr.models.layers.linear import Linear
from boostr.models.overrides import runs_as
from boostr.ops.heads import Rows, head_linear


class HeadProduct(Protocol):
    """`ops.heads.head_linear`, with the weight filled in."""

    def __call__(self, x: Tensor, *, rows: Rows, transposed: bool = False) -> Tensor: ...


def head_product_of(layer: nn.Module) -> HeadProduct | None:
    """Return the product by head, or None unless calling `layer` only multiplies by a known matrix.

    Quantised and adapted layers answer for themselves, with a method `head_product`.
    """
    if getattr(layer, "bias", None) is not None:
        return None
    if runs_as(layer, Linear.forward) and type(layer.weight) in (nn.Parameter, Tensor):
        return partial(head_linear, weight=cast(Tensor, layer.weight))
    own = getattr(type(layer), "head_product", None)
    return own(layer) if own else None


def plus_low_rank(
    base: HeadProduct, down: Tensor, up: Tensor, scale: float | Tensor
) -> HeadProduct:
    """Return the product with base's weight plus scale * up [H * M, R] @ down [R, K]."""

    def product(x: Tensor, *, rows: Rows, transposed: bool = False) -> Tensor:
        out, wide = base(x, rows=rows, transposed=transposed), x.to(down.dtype)
        if transposed:
            narrow = head_linear(wide, up, rows=rows, transposed=True) * scale
            narrow = narrow.reshape(-1, 1, len(down))  # all heads share `down`
            update = head_linear(narrow, down, rows=(0, len(down)), transposed=True)
        else:
            update = head_linear(ops.linear(wide, down) * scale, up, rows=rows)
        return (out + update.reshape(out.shape)).to(out.dtype)

    return product
