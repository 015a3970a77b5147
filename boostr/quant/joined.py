"""A weight in several formats, as when a GGUF file stores a fused layer in pieces."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from boostr import ops
from boostr.ops.columns import permute_columns
from boostr.ops.heads import head_linear
from boostr.quant.schemes import Scheme
from boostr.quant.weights import QuantizedWeight, StackedWeight


@dataclass(frozen=True)
class JoinedScheme(Scheme):
    pieces: tuple[Scheme, ...]

    @classmethod
    def of(cls, pieces: Sequence[Scheme]) -> "JoinedScheme":
        return cls("+".join(piece.format for piece in pieces), "row", tuple(pieces))

    @property
    def bits(self) -> int:
        return min(piece.bits for piece in self.pieces)


class JoinedWeight(QuantizedWeight):
    """A matrix or a stack. Its row n is row `rows[n]` of its pieces, as if those were joined.

    The pieces' buffers become its own, so that it is moved, counted and saved as one weight.

    With `heads`, it is latent attention's expansion. Each head has rows of the first piece and then
    of the second, and the first is held transposed within each head, as [heads * K, its rows].
    """

    _unwatched = (*QuantizedWeight._unwatched, "_shells")  # type: ignore[assignment]
    rows: Tensor  # int32 [N]

    def __init__(
        self, shape: tuple[int, ...], pieces: Sequence[QuantizedWeight], heads: int | None
    ) -> None:
        scheme, first = JoinedScheme.of([piece.scheme for piece in pieces]), pieces[0]
        super().__init__(shape, scheme, first.scales.dtype, first.codes, first.scales.shape)
        self._buffers[first._scales_name] = self._buffers.pop(self._scales_name)
        self._scales_name = first._scales_name
        self._shells, self.heads = tuple(pieces), heads
        self.register_buffer("rows", first.codes.new_empty(shape[-2], dtype=torch.int32))
        for index, piece in enumerate(pieces):
            for name, buffer in piece.named_buffers():
                if (own := _own_name(name, index)) != name:
                    self.register_buffer(own, buffer)

    def pieces(self) -> list[QuantizedWeight]:
        """Return views of the pieces."""
        views = [copy.copy(shell) for shell in self._shells]
        for index, view in enumerate(views):
            view._buffers = {k: self._buffers.get(_own_name(k, index)) for k in view._buffers}
        return views

    def matrices(self) -> list[QuantizedWeight]:
        if len(self.shape) == 2:
            return [self]
        by_expert = zip(*(piece.matrices() for piece in self.pieces()), strict=True)
        parts: list[QuantizedWeight] = []
        for pieces in by_expert:
            parts.append(part := JoinedWeight(self.shape[1:], pieces, self.heads))
            part._buffers |= {**pieces[0]._buffers, "rows": self.rows}
        return parts

    def bands(self) -> list[slice]:
        return [slice(0, self.shape[0])]  # any row may be in any piece

    def project_chosen(self, x: Tensor, chosen: Tensor, bias: Tensor | None, **how: Any) -> Tensor:
        stacks = [piece for piece in self.pieces() if isinstance(piece, StackedWeight)]
        out = self._in_order([stack.project_chosen(x, chosen, None, **how) for stack in stacks])
        return out if bias is None else out + bias[chosen]

    def _project(self, x: Tensor, bias: Tensor | None, *, precise: bool) -> Tensor:
        if self.heads:  # only a prefill does this, which takes much longer than dequantising
            return ops.linear(x, self._floats(x.dtype), bias)
        out = self._in_order([piece.project(x, None, precise=precise) for piece in self.pieces()])
        return out if bias is None else out + bias

    def _project_heads(self, x: Tensor, **part: Any) -> Tensor:
        if self.heads == x.shape[1]:
            keys, values = self.pieces()
            key_rows, all_rows = keys.shape[1], self.shape[0] // self.heads
            if part == {"rows": (0, key_rows), "transposed": True}:
                return keys.project_heads(x, rows=(0, self.shape[1]))
            if part == {"rows": (key_rows, all_rows)}:
                return values.project_heads(x, rows=(0, all_rows - key_rows))
        return head_linear(x, self._floats(x.dtype), **part)

    def _look_up(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        return self._floats(dtype)[ids]

    def _floats(self, dtype: torch.dtype) -> Tensor:
        parts = [piece.float_rows(slice(0, piece.shape[0]), dtype) for piece in self.pieces()]
        if self.heads:
            parts[0] = torch.unflatten(parts[0], 0, (self.heads, -1)).mT.flatten(0, 1)
        return torch.cat(parts).index_select(0, self.rows)

    def _in_order(self, outputs: list[Tensor]) -> Tensor:
        return permute_columns(torch.cat(outputs, -1), self.rows)


def rows_of_pieces(
    shapes: Sequence[Sequence[int]], rows: Tensor, heads: int | None
) -> tuple[list[Tensor], Tensor, int | None]:
    """Cut a JoinedWeight, whose pieces have these shapes, down to some of its `rows`.

    Returns the rows that each piece keeps, and the `rows` and `heads` of the smaller weight.
    """
    needed, places = rows.long().unique(return_inverse=True)
    counts = [shape[-2] for shape in shapes]
    if heads:
        counts[0] = heads * shapes[0][-1]
    held, first = [], 0
    for count in counts:
        held.append(needed[(first <= needed) & (needed < first + count)] - first)
        first += count
    if heads:
        own, height = (held[0] // shapes[0][-1]).unique(), shapes[0][-2] // heads
        held[0] = (own[:, None] * height + torch.arange(height, device="cpu")).flatten()
        heads = len(own)
    return held, places, heads


def _own_name(name: str, piece: int) -> str:
    return f"{name}_{piece}" if piece and name != "like" else name
