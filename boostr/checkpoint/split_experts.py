"""Join quantised experts into the whole stacks that some families store.

Quantisation tools work on linear layers, so they split such a stack into a `gate_proj`, an
`up_proj` and a `down_proj` for each expert.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import count, takewhile
from typing import Any

import torch

from boostr.checkpoint.quantized import StoredQuantized
from boostr.checkpoint.slices import Ranges, within
from boostr.checkpoint.tensors import StoredTensor, Tensors
from boostr.quant.weights import QuantizedWeight

_STACK = re.compile(r"(.*)\.(?:experts\.(gate_up|down)_proj|(input|output)_linear\.weight)")


@dataclass(frozen=True, kw_only=True)
class _Joined(StoredQuantized):
    """A stack of its `pieces`, or a matrix that has their rows one after another."""

    pieces: tuple[StoredQuantized, ...] = ()

    def unbind(self) -> list[Any]:
        return list(self.pieces)

    def unit(self, dim: int) -> int:
        unit, rows = self.pieces[0].unit(dim), self.pieces[0].shape[0]
        return self.shape[0] if dim == 0 and rows % unit else unit

    def cut(self, dim: int, ranges: Ranges) -> StoredTensor:
        """The ranges must rise."""
        pieces: list[Any] = []
        first = 0
        for piece in self.pieces:
            shifted = tuple(range(run.start - first, run.stop - first) for run in ranges)
            first += piece.shape[0]
            if own := ranges if dim else within((range(piece.shape[0]),), shifted):
                pieces.append(piece.cut(dim, own))
        return replace(self, shape=self._shape_of_cut(dim, ranges), pieces=tuple(pieces))

    def read_weight(self, weight: QuantizedWeight) -> None:
        codes, scales = zip(*(piece.on_cpu().stored() for piece in self.pieces), strict=True)
        weight.write_codes(slice(0, self.shape[0]), torch.cat(codes))
        weight.write_scales(slice(0, self.shape[0]), torch.cat(scales))


def with_experts_joined(tensors: Tensors, wanted: Iterable[str]) -> Tensors:
    """Supply each wanted stack that is stored in quantised pieces. Its gate rows come first."""
    left = dict(tensors)
    for name in wanted:
        if name in tensors or not (found := _STACK.fullmatch(name)):
            continue
        kinds = ("gate", "up") if (found[2] or found[3]) in ("gate_up", "input") else ("down",)
        each = ([f"{found[1]}.experts.{e}.{kind}_proj.weight" for kind in kinds] for e in count())
        present = takewhile(lambda names: all(map(tensors.__contains__, names)), each)
        experts = [_rows_joined([left.pop(key) for key in names]) for names in present]
        if experts:
            left[name] = _joined(experts, (len(experts), *experts[0].shape))
    return left


def _rows_joined(parts: list[StoredTensor]) -> StoredQuantized:
    first, last = parts[0], parts[-1]
    if not isinstance(first, StoredQuantized) or not isinstance(last, StoredQuantized):
        raise last.error(
            "is of a single expert, but this family stores float experts in one tensor"
        )
    if first is last:
        return first
    joined = _joined([first, last], (2 * first.shape[0], *first.shape[1:]))
    if first.scheme.format == "fp8" and first.scheme.block(first.shape[-2:])[0] > 1:
        raise last.error(f"cannot be joined to {first.name}, since its rows share their scales")
    orders = first.order, last.order
    if any(orders) and not (orders[0] and orders[1] and orders[0].equals(orders[1])):
        raise last.error(f"cannot be joined to {first.name}, whose columns are in another order")
    return replace(joined, order=first.order)


def _joined(pieces: list[StoredQuantized], shape: tuple[int, ...]) -> _Joined:
    first = pieces[0]
    for piece in pieces:
        kinds = ((p.shape, p.scheme, p.tensors[-1].dtype) for p in (piece, first))
        if len(set(kinds)) > 1:
            raise piece.error(f"is not shaped and quantised like {first.name}, in the same layer")
    return replace(_Joined.of(shape, first.scheme, *first.tensors), pieces=tuple(pieces))
