"""A rank's part of a quantised weight that is cut by rows or by columns. It has the same values.

A cut may fall inside a group or a block. A part then holds that whole group, and its input gets
zeros in the columns that belong to other ranks. With activation order, a rank's columns are
scattered over all groups. Its part takes from each group just the chunks of 32 that it needs.

Here `dim` is 0 for the rows of each matrix and 1 for the columns, also in a stack.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from boostr.models.parallel import Share
from boostr.ops.formats import FORMATS
from boostr.ops.integer import CHUNK, TILE, tiled, untiled
from boostr.quant.joined import JoinedWeight, rows_of_pieces
from boostr.quant.weights import QuantizedWeight, new_weight


@dataclass(frozen=True, eq=False)
class Cut:
    """Where a part comes from."""

    whole: QuantizedWeight  # on the meta device, but any `order` and `rows` are on the CPU
    dim: int
    ranges: Sequence[range]

    def held(self) -> list[Tensor]:
        """Return, for each matrix, the rows or the held columns of the whole that the part has."""
        count = math.prod(self.whole.shape[:-2])
        if self.dim == 0:
            return [index_of(self.ranges)] * count
        [own], width = self.ranges, self.whole.shape[-1]
        unit = self.whole.scheme.unit(self.whole.shape[-2:], 1)
        if self.whole.order is None:
            return [covering(index_of([own]), unit, width)] * count
        if width % unit:
            return [index_of([range(width)])] * count
        order = self.whole.order.view(count, width)
        is_other = ((order < own.start) | (order >= own.stop)).long()
        places = index_of([range(width)]).expand(count, -1)
        if self._regroups():  # the rank's columns go to the front of their group
            places, unit = (places // unit * 2 + is_other).argsort(stable=True), CHUNK
        is_spare = is_other.gather(1, places).view(count, -1, unit).amin(2)
        most = int((1 - is_spare).sum(1).max())  # a stack's matrices all have one width
        kept = is_spare.argsort(stable=True)[:, :most].sort().values
        chunks = places.reshape(count, -1, unit)
        return [own[chosen].flatten() for own, chosen in zip(chunks, kept, strict=True)]

    def _regroups(self) -> bool:
        scheme, shape = self.whole.scheme, self.whole.shape[-2:]
        group = scheme.block(shape)[1]
        is_plain = scheme.format != "fp8" and not scheme.layout.subplanes
        is_even = CHUNK < group < shape[1] and group % CHUNK == shape[1] % group == 0
        return self.dim == 1 and self.whole.order is not None and is_plain and is_even

    def empty_part(self) -> QuantizedWeight:
        """Return the part without memory. `orders` has the values for its `order`."""
        whole, held = self.whole, self.held()[0]
        *stack, rows, width = whole.shape
        if isinstance(whole, JoinedWeight):
            cuts, _, heads = self.pieces()
            part: QuantizedWeight = JoinedWeight(
                (*stack, len(held), width), [cut.empty_part() for cut in cuts], heads
            )
        else:
            scheme, (height, group) = whole.scheme, whole.scheme.block((rows, width))
            if self._regroups():
                scheme = replace(scheme, granularity=(1, CHUNK))
            elif self.dim == 0 and 1 < height < rows:  # lower blocks repeat the scales
                edges = [run.start for run in self.ranges] + [*map(len, self.ranges[:-1])]
                scheme = replace(scheme, granularity=(math.gcd(height, *edges), group))
            shape = (rows, len(held)) if self.dim else (len(held), width)
            part = new_weight((*stack, *shape), scheme, whole.scales.dtype)
        if whole.order is not None:
            part.add_order()
        if self.dim and (spare := len(held) - len(self.ranges[0])):
            before = self.ranges[0].start - int(held[0]) if whole.order is None else 0
            part.add_margins(before, spare - before)
        part.cut = self
        return part

    def orders(self) -> Tensor | None:
        """Return the part's `order`. The columns of other ranks come after the rank's own."""
        if (order := self.whole.order) is None or self.dim == 0:
            return order
        [own], held = self.ranges, torch.stack(self.held()).view(*order.shape[:-1], -1)
        columns = order.gather(-1, held) - own.start
        is_other = (columns < 0) | (columns >= len(own))
        return torch.where(is_other, len(own) - 1 + is_other.cumsum(-1), columns)

    def put(self, whole: QuantizedWeight, part: QuantizedWeight) -> None:
        """Copy a part to its place in the whole weight."""
        if isinstance(whole, JoinedWeight):
            for cut, *pair in zip(self.pieces()[0], whole.pieces(), part.pieces(), strict=True):
                cut.put(*pair)
            return
        for target, source, held in zip(
            whole.matrices(), part.matrices(), self.held(), strict=True
        ):
            (copy_columns if self.dim else copy_rows)(target, held, source, _places(held))

    def pieces(self) -> tuple[list["Cut"], Tensor, int | None]:
        """Return the cut of each piece of a JoinedWeight, and the part's `rows` and `heads`."""
        assert isinstance(self.whole, JoinedWeight) and self.dim == 0
        pieces, wanted = self.whole.pieces(), self.whole.rows[index_of(self.ranges)]
        held, rows, heads = rows_of_pieces([p.shape for p in pieces], wanted, self.whole.heads)
        cuts = [Cut(piece, 0, ranges_of(own)) for piece, own in zip(pieces, held, strict=True)]
        return cuts, rows, heads


def part_of(whole: QuantizedWeight, share: Share | None) -> QuantizedWeight:
    """Return this rank's part of a weight. Neither has any memory."""
    return whole if share is None else cut_of(whole, share).empty_part()


def cut_of(whole: QuantizedWeight, share: Share) -> Cut:
    return Cut(whole, share.dim - len(share.shape) + 2, share.ranges)


def whole_of(weight: QuantizedWeight, share: Share) -> QuantizedWeight:
    """Return the weight, without memory, of which this is a part."""
    if weight.cut is not None and weight.cut.whole.shape == share.shape:
        whole = copy.deepcopy(weight.cut.whole)
    else:  # a table that has new rows
        whole = new_weight(share.shape, weight.scheme, weight.scales.dtype)
        whole.order = None if weight.order is None else weight.order.cpu()
    whole.like = torch.empty(1, dtype=weight.dtype, device="meta")
    return whole


def index_of(ranges: Sequence[range]) -> Tensor:
    return torch.cat([torch.arange(run.start, run.stop, device="cpu") for run in ranges])


def ranges_of(index: Tensor) -> tuple[range, ...]:
    """Undo `index_of`, for at least one index."""
    starts = [0, *(index.diff() != 1).nonzero()[:, 0].add(1).tolist()]
    runs = zip(index[starts].tolist(), starts, [*starts[1:], len(index)], strict=True)
    return tuple(range(first, first + end - start) for first, start, end in runs)


def covering(index: Tensor, unit: int, size: int) -> Tensor:
    """Return the rising indices, below `size`, of each run of `unit` that has one of `index`."""
    runs: Tensor = (index // unit).unique()[:, None] * unit + torch.arange(unit, device="cpu")
    return runs[runs < size]


def copy_rows(target: QuantizedWeight, at: Tensor, source: QuantizedWeight, rows: Tensor) -> None:
    """Copy `rows` of one matrix to the rows `at` of another in the same format."""
    at, rows = at.to(target.device), rows.to(source.device)
    for to, held in (target.codes, source.codes), (target.scale_bits, source.scale_bits):
        if target.scheme.format != "fp8":
            to[at // TILE, ..., at % TILE] = held[rows // TILE, ..., rows % TILE].to(to.device)
        elif to is target.codes:
            to[at] = held[rows].to(to.device)
        else:
            to[at // _block(target)[0]] = held[rows // _block(source)[0]].to(to.device)


def copy_columns(
    target: QuantizedWeight, at: Tensor, source: QuantizedWeight, columns: Tensor, first: int = 0
) -> None:
    """Copy held `columns` of one matrix to the columns `at` of another, from its row `first` on.

    The columns must be whole groups of the matrix that has the smaller ones. `first` must start a
    tile, and a block of scales.
    """
    at, columns = at.to(target.device), columns.to(source.device)
    is_fp8, held = target.scheme.format == "fp8", target.scheme.layout
    heights = (1, _block(target)[0]) if is_fp8 else (TILE, TILE)
    codes = target.codes[first // heights[0] :][: len(source.codes)]
    scales = target.scale_bits[first // heights[1] :][: len(source.scale_bits)]
    size = 1 if is_fp8 else held.size
    if _are_blocks(at, size) and _are_blocks(columns, size):
        codes[:, at[::size] // size] = source.codes[:, columns[::size] // size].to(codes.device)
    else:
        unpack = FORMATS[target.scheme.format].unpack
        for start in range(0, len(codes), 16):  # tiles
            band = codes[start : start + 16]
            fields, new = unpack(untiled(band)), unpack(untiled(source.codes[start : start + 16]))
            fields.codes[:, at] = new.codes[:, columns].to(codes.device)
            band.flatten(1, 2).copy_(tiled(held.pack(fields)))
    ours, theirs = _block(target)[1], _block(source)[1]
    step, floats = min(ours, theirs), 1 if is_fp8 else held.floats
    given = source.scale_bits.unflatten(1, (-1, floats))[:, columns[::step] // theirs]
    scales.unflatten(1, (-1, floats))[:, at[::step] // ours] = given.to(scales.device)


def _places(index: Tensor) -> Tensor:
    return torch.arange(len(index), device=index.device)


def _block(matrix: QuantizedWeight) -> tuple[int, int]:
    return matrix.scheme.block(matrix.held_shape)


def _are_blocks(columns: Tensor, size: int) -> bool:
    """Return whether the columns are whole blocks of this size, each in order."""
    places = _places(columns)
    starts = columns[places - places % size]
    return bool(((starts % size == 0) & (columns - starts == places % size)).all())
