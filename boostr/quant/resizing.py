"""Adds and replaces rows of a quantised matrix, and leaves the other rows' codes as they are."""

import torch
from torch import Tensor

from boostr.ops.integer import TILE
from boostr.quant.weights import Fp8Weight, IntWeight, QuantizedWeight, give_memory, new_weight


def has_separate_rows(weight: QuantizedWeight) -> bool:
    """Return whether no rows share a scale, which the functions below need."""
    weight = weight.cut.whole if weight.cut else weight
    return isinstance(weight, IntWeight | Fp8Weight) and weight.scheme.block(weight.shape)[0] == 1


@torch.no_grad()
def resized(weight: QuantizedWeight, rows: int) -> QuantizedWeight:
    """Return a copy with this number of rows. Any new rows are zeros."""
    other = _empty_like(weight, rows)
    for theirs, ours in _codes_and_scales(other, weight):
        shared = min(len(theirs), len(ours))  # rows, or tiles of them
        theirs[:shared] = ours[:shared]
        if isinstance(weight, IntWeight) and (lanes := min(rows, weight.shape[0]) % TILE):
            theirs[shared - 1, ..., lanes:] = 0  # as loading pads a last tile
    return other


@torch.no_grad()
def with_rows(weight: QuantizedWeight, ids: Tensor, values: Tensor) -> QuantizedWeight:
    """Return a copy in which the rows `ids` [C] are `values` [C, K], rounded to its format."""
    other, rounded = resized(weight, weight.shape[0]), _empty_like(weight, len(ids))
    values = values.float() if weight.order is None else values.float()[:, weight.order]
    for band in rounded.bands():
        rounded.round_rows(band, values[band])
    at = torch.arange(len(ids), device=ids.device)
    for theirs, new in _codes_and_scales(other, rounded):
        if isinstance(weight, IntWeight):
            theirs[ids // TILE, ..., ids % TILE] = new[at // TILE, ..., at % TILE]
        else:
            theirs[ids] = new
    return other


def _empty_like(weight: QuantizedWeight, rows: int) -> QuantizedWeight:
    other = new_weight((rows, weight.shape[1]), weight.scheme, weight.scales.dtype)
    give_memory([other], weight.dtype, weight.device)
    other.order = weight.order
    return other


def _codes_and_scales(*weights: QuantizedWeight) -> list[tuple[Tensor, ...]]:
    return [tuple(w.codes for w in weights), tuple(w.get_buffer(w._scales_name) for w in weights)]
