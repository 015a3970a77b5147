"""Reads a rank's share of each stored tensor, for a model that is split among ranks."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from boostr.checkpoint.matching import Matches
from boostr.checkpoint.quantized import (
    StoredQuantized,
    have_same_codes,
    is_rounded_by_rows,
    loads_as,
    read_quantized,
    weight_for,
)
from boostr.checkpoint.tensors import StoredTensor
from boostr.models import Decoder
from boostr.models.parallel import Share, split
from boostr.ops import integer
from boostr.quant import parts
from boostr.quant.joined import JoinedWeight
from boostr.quant.weights import QuantizedWeight, give_memory, new_weight

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_BAND = 1 << 22  # values that are read at a time, where a share needs whole rows


def split_matched(model: Decoder, matches: Matches, mesh: "DeviceMesh | None") -> Matches:
    """Split a model on the meta device, and match each share with its whole stored tensors."""
    if mesh is None:
        return matches
    wholes = model.state_dict(keep_vars=True)
    split(model, mesh)
    return {own: matches[wholes[name]] for name, own in model.state_dict(keep_vars=True).items()}


def cut_to(stored: Sequence[StoredTensor], share: Share | None) -> Sequence[StoredTensor]:
    """Return the share of a float tensor, which may be stored as a matrix for each expert."""
    if share is None or (share.partial and share.group.rank == 0):
        return stored
    if share.partial or isinstance(stored[0], StoredQuantized):  # a bias, or a user's layer
        whole = torch.empty(share.shape, device="cpu", dtype=_float_dtype(stored[0]))
        read_floats(stored, whole)
        own, first = share.take(whole), stored[0]
        return [StoredTensor(first.name, first.path, tuple(own.shape), own.dtype, values=own)]
    dim = share.dim - len(share.shape) + len(stored[0].shape)
    return [matrix.cut(dim, share.ranges) for matrix in stored]


def _float_dtype(stored: StoredTensor) -> torch.dtype:
    return torch.float32 if isinstance(stored, StoredQuantized) else stored.dtype


def read_floats(stored: Sequence[StoredTensor], target: Tensor, share: Share | None = None) -> None:
    stored = cut_to(stored, share)
    for part, row in zip(stored, target.detach().view(len(stored), -1), strict=True):
        part.read_into(row)


def weight_of(
    stored: Sequence[StoredTensor], shape: Sequence[int], share: Share | None
) -> QuantizedWeight:
    """Return a weight without memory for a stored quantised one, or for this share of it."""
    if share is None:
        return weight_for(stored, tuple(shape))
    whole = weight_for(stored, share.shape)
    if whole.order is not None:
        plain = torch.arange(share.shape[-1], dtype=torch.int32, device="cpu")
        orders = (getattr(matrix, "order", None) for matrix in stored)
        whole.order = torch.stack([o.read() if o else plain for o in orders]).view(
            whole.order.shape
        )
    if isinstance(whole, JoinedWeight):
        whole.rows = stored[0].rows.int()  # type: ignore[attr-defined]
    return parts.part_of(whole, share)


def read_weight(stored: Sequence[StoredTensor], weight: QuantizedWeight) -> None:
    """Fill a quantised weight, or a part of one, from its whole stored matrices."""
    matrices = weight.without_margins().matrices()
    if (cut := weight.cut) is None:
        for source, matrix in zip(stored, matrices, strict=True):
            read_quantized(source, matrix)
        return
    for source, matrix, held in zip(stored, matrices, cut.held(), strict=True):
        (_read_columns if cut.dim else _read_rows)(source, matrix, held, cut.whole)
    if weight.order is not None and (orders := cut.orders()) is not None:
        weight.order.copy_(orders)


def loads_as_part(
    stored: Sequence[StoredTensor], weight: QuantizedWeight, share: Share | None
) -> bool:
    """Return whether reading these whole matrices would give exactly this weight, or this part."""
    if share is None:
        return all(map(loads_as, stored, weight.matrices()))
    first, whole = stored[0], parts.whole_of(weight, share)
    if first.shape != share.shape[-2:] or weight.device.type == "meta":
        return False
    if isinstance(first, StoredQuantized):
        again = weight_of(stored, share.shape, share)
    elif first.dtype.is_floating_point and is_rounded_by_rows(whole):
        again = parts.part_of(new_weight(share.shape, whole.scheme), share)
    else:
        return False
    if len({(w.scheme, w.held_shape, w.order is None) for w in (again, weight)}) > 1:
        return False
    give_memory([again], weight.dtype, weight.device)
    read_weight(stored, again)
    return have_same_codes(again, weight)


def _read_rows(
    stored: StoredTensor, matrix: QuantizedWeight, rows: Tensor, whole: QuantizedWeight
) -> None:
    unit = stored.unit(0) if isinstance(stored, StoredQuantized) else 1
    cover = rows if unit == 1 else parts.covering(rows, unit, stored.shape[0])
    stored = stored.cut(0, parts.ranges_of(cover))
    if torch.equal(cover, rows):
        return read_quantized(stored, matrix)
    at = parts.index_of([range(len(rows))])
    parts.copy_rows(matrix, at, _read(stored, whole, matrix), torch.searchsorted(cover, rows))


def _read_columns(
    stored: StoredTensor, matrix: QuantizedWeight, columns: Tensor, whole: QuantizedWeight
) -> None:
    height, width = stored.shape
    if whole.order is not None:
        unit = width
    elif isinstance(stored, StoredQuantized):
        unit = stored.unit(1)
    else:  # rounding must see all the values that share a scale
        has_groups = whole.scheme.grid(stored.shape)[1] > 1
        unit = whole.scheme.unit(stored.shape, 1) if has_groups else width
    cover = parts.covering(columns, unit, width)
    if len(cover) < width:
        stored = stored.cut(1, parts.ranges_of(cover))
    if whole.order is None and len(cover) == len(columns):
        return read_quantized(stored, matrix)
    at, places = parts.index_of([range(len(columns))]), torch.searchsorted(cover, columns)
    unit = math.lcm(integer.TILE, stored.unit(0) if isinstance(stored, StoredQuantized) else 1)
    for rows in integer.bands((height, len(cover)), _BAND, unit):
        band = _read(stored.cut(0, (range(rows.start, rows.stop),)), whole, matrix)
        parts.copy_columns(matrix, at, band, places, rows.start)


def _read(stored: StoredTensor, whole: QuantizedWeight, like: QuantizedWeight) -> QuantizedWeight:
    """Read some of a matrix into a new weight, in the format of `whole`."""
    weight = new_weight(stored.shape, whole.scheme, whole.scales.dtype)
    if whole.order is not None:
        weight.add_order()
    give_memory([weight], like.dtype, like.device)
    read_quantized(stored, weight)
    return weight
