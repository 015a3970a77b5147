"""Converts a weight to int8, for devices that have no kernels for its own format."""

import torch

from boostr.ops.formats import FORMATS, SYMMETRIC
from boostr.quant.schemes import GROUP_SIZE, Scheme, inverse_of
from boostr.quant.weights import IntWeight, QuantizedWeight, new_weight


def is_exact(format: str) -> bool:
    """Return whether each of the format's values is its group's scale times an int8."""
    held = FORMATS.get(format)  # a JoinedWeight has several
    return (
        held is not None and held.bits < 8 and not held.subplanes and held.second in (None, "zero")
    )


def widened(weight: QuantizedWeight) -> QuantizedWeight:
    """Return an empty int8 weight to take this one's place, or itself if every device runs it."""
    if weight.scheme.format in ("fp8", *SYMMETRIC):
        return weight
    if is_exact(weight.scheme.format):
        scheme = Scheme("int8", weight.scheme.granularity)
        return new_weight(weight.shape, scheme, weight.scales.dtype)
    return new_weight(weight.shape, Scheme("int8", (1, GROUP_SIZE)))


def widen_into(target: QuantizedWeight, source: QuantizedWeight) -> None:
    """Fill a matrix that `widened` made from `source`, which must have no `order`."""
    for rows in source.bands():
        values = source.float_rows(rows, torch.float32).to(target.device)
        if isinstance(source, IntWeight) and is_exact(source.scheme.format):
            step = FORMATS[source.scheme.format].floats
            scales = source.stored(rows)[1][:, ::step].to(values)
            codes = (target.scheme.grouped(values) * inverse_of(scales)[..., None]).round_()
            target.set_rows(rows, codes.flatten(1)[:, : values.shape[1]], scales)
        else:
            target.round_rows(rows, values)
