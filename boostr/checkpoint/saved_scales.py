"""The file that restores quantised weights which were saved as floats for transformers.

For a symmetric weight it holds the scales, and dividing by them recovers the codes exactly, even
from bf16. That does not hold for other formats, so it has all the tensors of those.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch

from boostr.checkpoint.grouping import CODES, pop_order, pop_weight
from boostr.checkpoint.quantization_config import Group, Layout
from boostr.checkpoint.quantized import SCALE_DTYPES, StoredQuantized, checked_exponents
from boostr.checkpoint.quantized_writing import to_tensors
from boostr.checkpoint.source import Source
from boostr.checkpoint.tensors import (
    FLOATS,
    LazyTensor,
    Tensors,
    Writable,
    list_file,
    read_metadata,
    write_safetensors,
)
from boostr.ops import formats
from boostr.quant.schemes import MXFP4, Scheme
from boostr.quant.weights import QuantizedWeight

SCALES = "boostr_scales.safetensors"
HAS_SCALES = "boostr_scales"  # a metadata key, which a program that rewrites the weights drops
_SYMMETRIC = "fp8", *formats.SYMMETRIC
_NAMES = {"fp8", *formats.FORMATS} - {"mxfp4"}
_WRONG_SCALES = "holds scales that are not those of the stored weight"


class StoredDequantized(StoredQuantized):
    """A quantised weight that was saved as floats. Its `tensors` are those and the scales."""

    def read_weight(self, weight: QuantizedWeight) -> None:
        scheme, stored = self.scheme, self.tensors[0].by_rows()
        grid = checked_exponents(self.tensors[1]) if scheme == MXFP4 else self.tensors[1].read()
        weight.write_scales(slice(0, len(grid)), grid)
        height, width = scheme.block(self.shape)
        down, across = (torch.arange(size, device="cpu") for size in self.shape)
        for rows in weight.bands():
            scales = grid[down[rows] // height][:, across // width].float()
            floats = stored.read(rows).float()
            floats = floats if weight.order is None else floats[:, weight.order.cpu()]
            codes = scheme.nearest_(torch.where(scales == 0, 0, floats / scales))
            if not torch.allclose(codes * scales, floats, rtol=2**-7, atol=0):
                raise self.tensors[1].error(_WRONG_SCALES)
            weight.write_codes(rows, scheme.stored(codes))


def write_scales(
    folder: Path, weights: Mapping[str, QuantizedWeight], tensors: Mapping[str, Writable]
) -> None:
    """Write the schemes of the weights that are saved as floats, and their `scale_tensors`."""
    schemes = {k: json.dumps([w.scheme.format, w.scheme.granularity]) for k, w in weights.items()}
    write_safetensors(folder / SCALES, tensors, **schemes)


def scale_tensors(name: str, weight: QuantizedWeight) -> dict[str, Writable]:
    if weight.scheme.format not in _SYMMETRIC:
        return to_tensors(name, weight, Layout())
    order: dict[str, Writable] = {} if weight.order is None else {f"{name}_order": weight.order}
    return {name: _lazy_scales(weight), **order}


def _lazy_scales(weight: QuantizedWeight) -> LazyTensor:
    grid = *weight.shape[:-2], *weight.scheme.grid(weight.shape[-2:])
    return LazyTensor(grid, weight.scales.dtype, lambda: (m.stored()[1] for m in weight.matrices()))


def with_saved_scales(source: Source, tensors: Tensors) -> Tensors:
    """Replace the floats that `write_scales` wrote scales for by quantised weights."""
    first = next(iter(tensors.values()), None)
    if not (first and (path := source.find(SCALES)) and HAS_SCALES in read_metadata(first.path)):
        return tensors
    schemes, tensors, left = read_metadata(path), dict(tensors), list_file(path)
    for key in [key for key in left if CODES.sub("", key) in schemes]:
        name, own = CODES.sub("", key), left[key]
        scheme, floats = _parse_scheme(schemes[name]), tensors.get(name)
        if not (scheme and floats and floats.dtype in FLOATS and len(floats.shape) in (2, 3)):
            raise own.error(_WRONG_SCALES)
        if key == name:
            grid = *floats.shape[:-2], *scheme.grid(floats.shape[-2:])
            fits = own.shape == grid and own.dtype in (*SCALE_DTYPES, scheme.scale_dtype)
            fits &= scheme.format in _SYMMETRIC and floats.numel > 0
            stored = StoredDequantized.of(floats.shape, scheme, floats, left.pop(key))
            tensors[name] = pop_order(name, stored, left)
        else:
            found = pop_weight(key, left, [Group(scheme, is_symmetric=False)])
            tensors[name], fits = replace(found, floats=floats), found.shape == floats.shape
        if not fits:
            raise own.error(_WRONG_SCALES)
    if left:
        raise next(iter(left.values())).error(_WRONG_SCALES)
    return tensors


def _parse_scheme(text: str) -> Scheme | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    match value:
        case ["mxfp4", [1, 32]]:
            return MXFP4
        case [str(name), "row" | "tensor" as whole] if name in _NAMES:
            return Scheme(name, whole) if name == "fp8" or whole == "row" else None
        case [str(name), [int(height), int(width)]] if name in _NAMES and min(height, width) > 0:
            return Scheme(name, (height, width)) if name == "fp8" or height == 1 else None
    return None
