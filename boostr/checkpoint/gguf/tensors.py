"""Presents a GGUF file's tensors in other shapes and orders. Nothing is read until it is needed."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from boostr.checkpoint.files import damaged
from boostr.checkpoint.gguf.header import Entry, size_of
from boostr.checkpoint.gguf.layout import FLOATS, byte_order
from boostr.checkpoint.quantized import StoredQuantized, read_quantized
from boostr.checkpoint.slices import Ranges, scaled
from boostr.checkpoint.tensors import Shape, StoredTensor
from boostr.quant import blocks
from boostr.quant.joined import JoinedScheme, JoinedWeight, rows_of_pieces
from boostr.quant.parts import index_of, ranges_of
from boostr.quant.weights import QuantizedWeight, new_weight


@dataclass(frozen=True, kw_only=True)
class _Computed(StoredTensor):
    """A tensor that is made from `sources`, a whole matrix at a time."""

    sources: tuple[StoredTensor, ...]

    def _compute(self) -> Tensor:
        raise NotImplementedError

    def parts(self) -> tuple[StoredTensor, ...]:
        return tuple(part for source in self.sources for part in source.parts())

    def unbind(self) -> list[Self]:
        slices = zip(*(source.unbind() for source in self.sources), strict=True)
        return [replace(self, shape=self.shape[1:], sources=sources) for sources in slices]

    def cut(self, dim: int, ranges: Ranges) -> StoredTensor:
        """Read all of it. Subclasses do better for matrices."""
        return _Computed.by_rows(self).cut(dim, ranges)

    def by_rows(self) -> StoredTensor:
        return StoredTensor(self.name, self.path, self.shape, self.dtype, values=self.read())

    def read(self, rows: slice | None = None) -> Tensor:
        return self._compute().reshape(self.shape)[rows or slice(None)]

    def read_into(self, target: Tensor) -> None:
        target.view(self.shape).copy_(self.read())

    def chunks(self) -> Iterator[Tensor]:
        return self.by_rows().chunks()


@dataclass(frozen=True, kw_only=True)
class _Gathered(_Computed):
    """Some of the rows of the sources, as if those were joined. A row is floats or whole blocks."""

    rows: Tensor | None
    columns: Tensor | None
    is_stack: bool

    def unbind(self) -> list[Self]:
        return [replace(matrix, is_stack=False) for matrix in super().unbind()]

    def cut(self, dim: int, ranges: Ranges) -> StoredTensor:
        if self.is_stack or any(len(tensor.shape) != 2 for tensor in (self, *self.sources)):
            return super().cut(dim, ranges)
        order, index = (self.rows, self.columns)[dim], index_of(ranges)
        needed, places = (index if order is None else order[index]).unique(return_inverse=True)
        sources, first = [], 0
        for source in self.sources:
            own = needed[(first <= needed) & (needed < first + source.shape[dim])] - first
            sources += [source.cut(dim, ranges_of(own))] if len(own) else []
            first += 0 if dim else source.shape[0]
        cut = replace(self, shape=self._shape_of_cut(dim, ranges), sources=tuple(sources))
        return replace(cut, columns=places) if dim else replace(cut, rows=places)

    def _compute(self) -> Tensor:
        shape = *self.shape[: self.is_stack], -1, math.prod(self.shape[self.is_stack + 1 :])
        read = [source.read().reshape(shape).to(self.dtype) for source in self.sources]
        values = read[0] if len(read) == 1 else torch.cat(read, -2)
        values = values if self.rows is None else values.index_select(-2, self.rows)
        return values if self.columns is None else values.index_select(-1, self.columns)


@dataclass(frozen=True, kw_only=True)
class Dequantized(_Computed):
    """The fp32 values of one source's blocks."""

    type: Type

    def reshaped(self, *shape: int) -> Self:
        raw = self.sources[0]
        by_rows = raw.reshaped(*shape[:-1], raw.shape[-1]) if shape[-1] == self.shape[-1] else raw
        return replace(self, shape=shape, sources=(by_rows,))

    def cut(self, dim: int, ranges: Ranges) -> StoredTensor:
        size, length = gguf.GGML_QUANT_SIZES[self.type] if dim else (1, 1)
        if len(self.shape) != 2 or any(run.start % size or run.stop % size for run in ranges):
            return super().cut(dim, ranges)
        raw = self.sources[0].cut(dim, scaled(ranges, length, size))
        return replace(self, shape=self._shape_of_cut(dim, ranges), sources=(raw,))

    def by_rows(self) -> StoredTensor:
        return replace(self, sources=(self.sources[0].by_rows(),))

    def read(self, rows: slice | None = None) -> Tensor:
        raw = self.sources[0].read(rows)
        with np.errstate(all="ignore"):
            values = torch.from_numpy(gguf.dequantize(raw.numpy().reshape(1, -1), self.type))
        if not values.isfinite().all():
            raise damaged(self.path, f"{self.name} holds a scale that is not finite")
        return values.view(self.shape if rows is None else (len(raw), -1))

    def chunks(self) -> Iterator[Tensor]:
        return super().by_rows().chunks()


@dataclass(frozen=True, kw_only=True)
class _ByRows(StoredQuantized):
    """A quantised matrix or stack, whose one tensor has a row for each of its rows."""

    def parts(self) -> tuple[StoredTensor, ...]:
        return self.tensors[0].parts()

    def reshaped(self, *shape: int) -> Self:
        """The last dimension must stay as it is."""
        rows = self.tensors[0].reshaped(*shape[:-1], self.tensors[0].shape[-1])
        return replace(self, shape=shape, tensors=(rows,))

    def empty_weight(self, shape: Shape) -> QuantizedWeight:
        return new_weight(shape, self.scheme)


@dataclass(frozen=True, kw_only=True)
class Blocks(_ByRows):
    """Its rows are bytes, which are kept as they are."""

    type: Type

    def read_weight(self, weight: QuantizedWeight) -> None:
        raw = self.tensors[0].by_rows()
        try:
            for rows in blocks.bands(weight):
                blocks.write_blocks(weight, rows, raw.read(rows))
        except ValueError:
            raise damaged(self.path, f"{self.name} holds a scale that is not finite") from None


@dataclass(frozen=True, kw_only=True)
class Widened(_ByRows):
    """Its rows are floats, which are rounded to int8, since no format holds them as stored."""

    @classmethod
    def from_floats(cls, floats: StoredTensor) -> Self:
        described = floats.name, floats.path, floats.shape, torch.uint8
        return cls(*described, scheme=blocks.SCHEMES["Q8_0"], tensors=(floats,))

    def unit(self, dim: int) -> int:
        return 256 if dim and self.shape[1] % 256 == 0 else super().unit(dim)  # the longest block

    def read_weight(self, weight: QuantizedWeight) -> None:
        floats = self.tensors[0].by_rows()
        for rows in weight.bands():
            weight.round_rows(rows, floats.read(rows).to(weight.device))


@dataclass(frozen=True, kw_only=True)
class Joined(StoredQuantized):
    """A weight whose `tensors` are Blocks that cannot be joined as they are. See JoinedWeight."""

    rows: Tensor
    heads: int | None

    def parts(self) -> tuple[StoredTensor, ...]:
        return tuple(part for piece in self.tensors for part in piece.parts())

    def unit(self, dim: int) -> int:
        return self.shape[1] if dim else 1

    def cut(self, dim: int, ranges: Ranges) -> StoredTensor:
        """Only the rows can be cut. A layer that is cut by columns is never stored in pieces."""
        shapes = [piece.shape for piece in self.tensors]
        held, rows, heads = rows_of_pieces(shapes, self.rows[index_of(ranges)], self.heads)
        pieces = (t.cut(0, ranges_of(own)) for t, own in zip(self.tensors, held, strict=True))
        shape = self._shape_of_cut(0, ranges)
        return replace(self, shape=shape, tensors=tuple(pieces), rows=rows, heads=heads)

    def empty_weight(self, shape: Shape) -> QuantizedWeight:
        pieces = [
            piece.empty_weight((*shape[:-2], *piece.shape[-2:]))
            for piece in self.tensors
            if isinstance(piece, Blocks)
        ]
        return JoinedWeight(shape, pieces, self.heads)

    def read_weight(self, weight: QuantizedWeight) -> None:
        assert isinstance(weight, JoinedWeight)
        weight.rows.copy_(self.rows)
        for stored, piece in zip(self.tensors, weight.pieces(), strict=True):
            read_quantized(stored, piece)


def joined(pieces: Sequence[Blocks], shape: Shape, rows: Tensor, heads: int | None) -> Joined:
    scheme, first = JoinedScheme.of([piece.scheme for piece in pieces]), pieces[0]
    stack = shape[:-2]
    matrices = tuple(
        piece.reshaped(*stack, math.prod(piece.shape[len(stack) : -1]), piece.shape[-1])
        for piece in pieces
    )
    described = first.name, first.path, shape, first.dtype
    return Joined(*described, scheme=scheme, tensors=matrices, rows=rows, heads=heads)


def in_file(entry: Entry) -> StoredTensor:
    """Return a tensor as the file has it: floats, Blocks, or Widened for a rare type."""
    name, path, kind = entry.name, entry.path, entry.type
    if kind in FLOATS:
        return StoredTensor(name, path, entry.shape, FLOATS[kind], entry.offset)
    shape = *entry.shape[:-1], size_of(entry.shape[-1:], kind)
    raw = StoredTensor(name, path, shape, torch.uint8, entry.offset)
    if scheme := blocks.SCHEMES.get(kind.name):
        return Blocks(name, path, entry.shape, raw.dtype, scheme=scheme, tensors=(raw,), type=kind)
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        raise raw.error(f"is {kind.name}, which boostr cannot read; use another file") from None
    floats = Dequantized(name, path, entry.shape, torch.float32, sources=(raw,), type=kind)
    return Widened.from_floats(floats)


def as_floats(stored: StoredTensor) -> StoredTensor:
    if isinstance(stored, Blocks):
        described = stored.name, stored.path, stored.shape, torch.float32
        return Dequantized(*described, sources=stored.tensors, type=stored.type)
    return stored.tensors[0] if isinstance(stored, Widened) else stored


def gathered(
    sources: Sequence[StoredTensor],
    shape: Shape,
    is_stack: bool,
    rows: Tensor | None,
    order: Tensor | None = None,
) -> StoredTensor:
    """Return some `rows` of the sources, with their column k moved to column order[k].

    Sources of one quantised type stay in it. Other quantised ones become int8, and the rest floats.
    """
    first, columns = sources[0], None if order is None else order.argsort()
    if isinstance(first, Blocks) and all(getattr(s, "type", None) == first.type for s in sources):
        raws = [source.tensors[0] for source in sources if isinstance(source, Blocks)]
        moved = None if columns is None else byte_order(columns, *gguf.GGML_QUANT_SIZES[first.type])
        raw = _selected(raws, (*shape[:-1], raws[0].shape[-1]), is_stack, rows, moved)
        whole = replace(first, shape=shape, tensors=(raw,))
        if order is None or moved is not None:
            return whole
        return whole.with_order(order.expand(*shape[:-2], -1))
    floats = _selected([as_floats(source) for source in sources], shape, is_stack, rows, columns)
    is_quantized = all(isinstance(source, StoredQuantized) for source in sources)
    return Widened.from_floats(floats) if is_quantized else floats


def _selected(
    sources: list[StoredTensor],
    shape: Shape,
    is_stack: bool,
    rows: Tensor | None,
    columns: Tensor | None,
) -> StoredTensor:
    first = sources[0]
    if rows is None and columns is None:
        return first.reshaped(*shape)
    dtype = first.dtype if all(s.dtype == first.dtype for s in sources) else torch.float32
    described = first.name, first.path, shape, dtype
    return _Gathered(*described, sources=(*sources,), rows=rows, columns=columns, is_stack=is_stack)
