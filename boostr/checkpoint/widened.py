"""Quantised weights that are stored as floats, since transformers would misread their codes.

Their scales lie in a file of their own, which only boostr reads. A float divided by its scale is
within rounding of its code, even in bf16, so the weight loads as it was.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from boostr.checkpoint.quantized import Coded
from boostr.checkpoint.safetensors_file import (
    Deferred,
    list_safetensors,
    read_metadata,
    write_safetensors,
)
from boostr.checkpoint.source import Source
from boostr.checkpoint.stored import Stored, damaged
from boostr.ops.integer import packed
from boostr.quant.schemes import FORMATS, FP8, Scheme
from boostr.quant.weights import QuantizedWeight, new_weight

SCALES = "boostr_scales.safetensors"
# In the metadata of the weights' file. Another program that rewrites the weights drops it.
MARK = "boostr_scales"


def as_floats(weight: QuantizedWeight) -> Deferred:
    dtype = torch.bfloat16 if weight.dtype == torch.float16 else weight.dtype  # for its range
    return Deferred(weight.shape, dtype, lambda: weight.dequantize(dtype))


def write_scales(folder: Path, weights: Mapping[str, QuantizedWeight]) -> None:
    schemes = {
        name: json.dumps([w.scheme.format, w.scheme.granularity]) for name, w in weights.items()
    }
    write_safetensors(
        folder / SCALES, {name: w.stored()[1] for name, w in weights.items()}, **schemes
    )


@dataclass(frozen=True, kw_only=True)
class Widened(Coded):
    floats: Stored
    scales: Stored

    def parts(self) -> list[Stored]:
        return [self.floats, self.scales]

    def unstacked(self) -> list["Widened"]:
        pairs = zip(self.floats.unstacked(), self.scales.unstacked(), strict=True)
        return [_widened(floats, scales, self.scheme) for floats, scales in pairs]

    def empty_weight(self, shape: tuple[int, ...]) -> QuantizedWeight:
        return new_weight(shape, self.scheme, self.scales.dtype)

    def read_weight(self, weight: QuantizedWeight) -> None:
        scheme, grid = self.scheme, self.scales.read()
        weight.write_scales(slice(0, len(grid)), grid)
        height, width = scheme.block(self.shape)
        columns = torch.arange(self.shape[1], device="cpu") // width
        for rows in weight.bands():
            scales = grid[torch.arange(rows.start, rows.stop, device="cpu") // height][
                :, columns
            ].float()
            floats = self.floats.read(rows).float()
            codes = scheme.nearest_(torch.where(scales == 0, 0, floats / scales))
            if not torch.allclose(codes * scales, floats, rtol=2**-7, atol=0):
                raise _stale(self.scales)
            weight.write_codes(
                rows, codes.to(FP8) if scheme.format == "fp8" else packed(codes, scheme.bits)
            )


def with_scales(source: Source, tensors: dict[str, Stored]) -> dict[str, Stored]:
    """The same tensors, with those that have scales beside them as quantised weights."""
    first = next(iter(tensors.values()), None)
    if first is None or not (path := source.find(SCALES)):
        return tensors
    if first.path.suffix != ".safetensors" or MARK not in read_metadata(first.path):
        return tensors
    schemes, found = read_metadata(path), dict(tensors)
    for name, scales in list_safetensors(path).items():
        scheme, floats = _scheme(schemes.get(name)), tensors.get(name)
        if scheme is None or floats is None or len(floats.shape) not in (2, 3) or not floats.count:
            raise _stale(scales)
        grid = *floats.shape[:-2], *scheme.grid(floats.shape[-2:])
        if scales.shape != grid or scales.dtype not in (
            torch.float32,
            torch.float16,
            torch.bfloat16,
        ):
            raise _stale(scales)
        found[name] = _widened(floats, scales, scheme)
    return found


def _widened(floats: Stored, scales: Stored, scheme: Scheme) -> Widened:
    place = floats.name, floats.path, floats.shape, floats.dtype, floats.offset
    return Widened(*place, scheme=scheme, floats=floats, scales=scales)


def _scheme(text: object) -> Scheme | None:
    try:
        value = json.loads(str(text))
    except (ValueError, RecursionError):
        return None
    match value:
        case [str(name), "row" | "tensor" as whole] if name in FORMATS:
            return Scheme(name, whole) if name == "fp8" or whole == "row" else None
        case [str(name), [int(height), int(width)]] if name in FORMATS and min(height, width) > 0:
            return Scheme(name, (height, width)) if name == "fp8" or height == 1 else None
    return None


def _stale(scales: Stored) -> Exception:
    return damaged(scales.path, f"the scales of {scales.name} are not those of the stored weight")
