"""Quantised weights on disk, each of which is several tensors: codes, scales and a shape.

A weight whose codes transformers would misread is saved as floats instead. Its scales go in a file
that only boostr reads, and dividing by them recovers the codes exactly, even from bf16.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from boostr.checkpoint.quantization_config import KEY, Group
from boostr.checkpoint.source import Source
from boostr.checkpoint.tensors import (
    Shape,
    StoredTensor,
    Tensors,
    is_valid_shape,
    list_file,
    read_metadata,
    write_safetensors,
)
from boostr.errors import CheckpointError
from boostr.ops.integer import packed
from boostr.quant.schemes import FORMATS, FP8, Scheme
from boostr.quant.weights import QuantizedWeight, give_memory, new_weight

SCALES = "boostr_scales.safetensors"
HAS_SCALES = "boostr_scales"  # a metadata key, which a program that rewrites the weights drops
# Static scales for activations and the cache, which boostr does not quantise.
_UNUSED = re.compile(r"\.((input|output|activation|[qkv]|kv|prob)_(scale|zero_point))$")
_SCALE_DTYPES = torch.float32, torch.bfloat16, torch.float16
_EXPONENTS = torch.uint8, torch.float8_e8m0fnu  # scales of 2 ** (byte - 127)
_WRONG_SCALES = "holds scales that are not those of the stored weight"


@dataclass(frozen=True, kw_only=True)
class StoredQuantized(StoredTensor):
    """A quantised weight, with the name and shape of the float weight that it stands for."""

    scheme: Scheme
    tensors: tuple[StoredTensor, ...]  # the codes and the scales

    @classmethod
    def of(cls, shape: Shape, scheme: Scheme, *tensors: StoredTensor) -> Self:
        name, first = tensors[0].name.removesuffix("_packed"), tensors[0]
        return cls(name, first.path, shape, first.dtype, scheme=scheme, tensors=tensors)

    def parts(self) -> tuple[StoredTensor, ...]:
        return self.tensors

    def equals(self, other: StoredTensor) -> bool:
        is_alike = type(other) is type(self) and self.scheme == getattr(other, "scheme", None)
        return is_alike and all(map(StoredTensor.equals, self.parts(), other.parts()))

    def unbind(self) -> list[Self]:
        slices = zip(*(tensor.unbind() for tensor in self.tensors), strict=True)
        return [replace(self, shape=self.shape[1:], tensors=tensors) for tensors in slices]

    def empty_weight(self, shape: Shape) -> QuantizedWeight:
        """Return a weight without memory that can hold this one, or a stack of such weights."""
        scheme, dtype = self.scheme, self.tensors[1].dtype
        if scheme.format != "fp8" and scheme.granularity == "tensor":
            scheme = replace(scheme, granularity="row")
        return new_weight(shape, scheme, dtype if dtype in _SCALE_DTYPES else torch.float32)

    def read_weight(self, weight: QuantizedWeight) -> None:
        stored_codes, stored_scales = self.tensors
        if (scales := stored_scales.read()).dtype in _EXPONENTS:
            scales = scales.view(torch.float8_e8m0fnu).float()
        if not scales.isfinite().all():
            raise stored_scales.error("holds a scale that is not finite")
        grid, half = weight.scheme.grid(self.shape), 1 << self.scheme.bits - 1
        scales = scales.view(self.scheme.grid(self.shape)).expand(grid)
        weight.write_scales(slice(0, grid[0]), scales)
        for rows in weight.bands():
            codes = stored_codes.read(rows)
            if codes.dtype == FP8 and (codes.view(torch.uint8) & 0x7F).max() == 0x7F:
                raise stored_codes.error("holds NaN")
            if codes.dtype == torch.int8:
                if not -half <= int(codes.min()) <= int(codes.max()) < half:
                    raise stored_codes.error(f"holds a code of more than {self.scheme.bits} bits")
                codes = packed(codes, self.scheme.bits)
            weight.write_codes(rows, codes)


class StoredDequantized(StoredQuantized):
    """A quantised weight that was saved as floats. Its `tensors` are those and the scales."""

    def read_weight(self, weight: QuantizedWeight) -> None:
        scheme, grid = self.scheme, self.tensors[1].read()
        weight.write_scales(slice(0, len(grid)), grid)
        height, width = scheme.block(self.shape)
        down, across = (torch.arange(size, device="cpu") for size in self.shape)
        for rows in weight.bands():
            scales = grid[down[rows] // height][:, across // width].float()
            floats = self.tensors[0].read(rows).float()
            codes = scheme.nearest_(torch.where(scales == 0, 0, floats / scales))
            if not torch.allclose(codes * scales, floats, rtol=2**-7, atol=0):
                raise self.tensors[1].error(_WRONG_SCALES)
            is_fp8 = scheme.format == "fp8"
            weight.write_codes(rows, codes.to(FP8) if is_fp8 else packed(codes, scheme.bits))


def read_quantized(stored: StoredTensor, weight: QuantizedWeight) -> None:
    """Fill a quantised weight. Stored floats are rounded a few rows at a time."""
    try:
        if isinstance(stored, StoredQuantized):
            stored.read_weight(weight)
        else:
            for rows in weight.bands():
                weight.round_rows(rows, stored.read(rows).to(weight.device))
    except ValueError as error:
        raise stored.error(f"cannot be quantised: {error}") from None


def loads_as(stored: StoredTensor, weight: QuantizedWeight) -> bool:
    """Return whether `read_quantized` would give exactly this weight."""
    if stored.shape != weight.shape or weight.device.type == "meta":
        return False
    if isinstance(stored, StoredQuantized):
        again = stored.empty_weight(stored.shape)
    elif stored.dtype.is_floating_point and weight.scheme.block(weight.shape)[0] == 1:
        again = new_weight(stored.shape, weight.scheme)
    else:
        return False
    if again.scheme != weight.scheme:
        return False
    give_memory([again], weight.dtype, weight.device)
    read_quantized(stored, again)
    return torch.equal(again.codes, weight.codes) and torch.equal(again.scales, weight.scales)


def group_parts(tensors: Tensors, groups: list[Group], embedding: str) -> Tensors:
    """Replace the several tensors of each quantised weight by one StoredQuantized."""
    left, has_codes = dict(tensors), False
    for name, codes in tensors.items():
        module, _, leaf = name.rpartition(".")
        is_float = codes.dtype.is_floating_point and codes.dtype.itemsize > 1
        if leaf == "weight_packed" or (leaf == "weight" and not is_float):
            if leaf != "weight" and f"{module}.weight" in tensors:
                raise CheckpointError(f"{codes.path} holds both {name} and {module}.weight")
            ranked = sorted(groups, key=lambda group: -group.priority(module, module == embedding))
            left[f"{module}.weight"] = _pop_weight(module, left.pop(name), left, ranked)
            has_codes = True
    if has_codes and "lm_head.weight" not in left:
        left.pop("lm_head.weight_scale", None)  # a tied head's copy of the embedding's scales
    return {name: t for name, t in left.items() if not (has_codes and _UNUSED.search(name))}


def _pop_weight(
    module: str, codes: StoredTensor, left: Tensors, groups: list[Group]
) -> StoredQuantized:
    """Remove a weight's other tensors from `left`, and use the first scheme that fits them."""

    def pop(*leaves: str) -> StoredTensor:
        names = [f"{module}.{leaf}" for leaf in leaves]
        for name in filter(left.__contains__, names):
            return left.pop(name)
        raise codes.error(f"is {codes.dtype}, but its {' or '.join(names)} is missing")

    is_packed, shape = codes.name.endswith("_packed"), codes.shape
    if codes.dtype not in ((torch.int32,) if is_packed else (FP8, torch.int8)):
        raise codes.error(f"is {codes.dtype}; boostr reads e4m3, int8 and packed int4 or int8")
    scales = pop("weight_scale", *(["weight_scale_inv"] if codes.dtype == FP8 else []))
    if scales.dtype not in (*_SCALE_DTYPES, *_EXPONENTS):
        raise scales.error(f"is {scales.dtype}, which is not a dtype for scales")
    if (zeros := left.pop(f"{module}.weight_zero_point", None)) and zeros.read().float().any():
        raise zeros.error("holds zero points, and boostr does not read asymmetric schemes")
    if is_packed:
        sizes = pop("weight_shape")
        listed = sizes.read().double().nan_to_num(0, 0, 0) if sizes.shape == (len(shape),) else ()
        shape = tuple(map(int, listed))
    if len(shape) not in (2, 3) or min(shape) < 1 or not is_valid_shape(shape):
        raise codes.error("does not have the shape of a matrix")
    for group in groups:
        if _fits(group.scheme, shape, codes, scales):
            return StoredQuantized.of(shape, group.scheme, codes, scales)
    raise codes.error(
        f"({codes.dtype}, {list(codes.shape)}) and its scales ({list(scales.shape)}) fit no scheme "
        f"in the config's {KEY}. Check that config.json belongs to these weights"
    )


def _fits(scheme: Scheme, shape: Shape, codes: StoredTensor, scales: StoredTensor) -> bool:
    if len(shape) == 3:  # a stack of experts
        parts = (replace(tensor, shape=tensor.shape[1:]) for tensor in (codes, scales))
        return shape[:1] == codes.shape[:1] == scales.shape[:1] and _fits(scheme, shape[1:], *parts)
    grid, words = scheme.grid(shape), -(-shape[1] * scheme.bits // 32)
    is_flat = grid[1] == 1 and len(scales.shape) < 2 and scales.numel == grid[0]
    return (
        (scheme.format == "fp8") == (codes.dtype == FP8)
        and (codes.dtype != torch.int32 or codes.shape == (shape[0], words))
        and (scales.shape == grid or is_flat)
    )


def to_tensors(name: str, weight: QuantizedWeight, *, is_packed: bool) -> dict[str, Tensor]:
    """Return the tensors that compressed-tensors stores for a weight. Only int8 can be unpacked."""
    codes, scales = weight.stored()
    if weight.scheme.format == "fp8":
        if weight.scheme.granularity == "tensor":
            scales = scales.view(*weight.shape[:-2], 1)
        return {name: codes, f"{name}_scale": scales}
    if not is_packed:  # a packed code is stored plus 128
        signed = (codes.contiguous().view(torch.uint8) ^ 128).view(torch.int8)
        return {name: signed[:, : weight.shape[1]], f"{name}_scale": scales}
    shape = torch.tensor(weight.shape, device="cpu")
    return {f"{name}_packed": codes, f"{name}_scale": scales, f"{name}_shape": shape}


def write_scales(folder: Path, weights: Mapping[str, QuantizedWeight]) -> None:
    """Write the scales and schemes of the weights that are saved as floats."""
    schemes = {k: json.dumps([w.scheme.format, w.scheme.granularity]) for k, w in weights.items()}
    write_safetensors(folder / SCALES, {k: w.stored()[1] for k, w in weights.items()}, **schemes)


def with_saved_scales(source: Source, tensors: Tensors) -> Tensors:
    """Replace the floats that `write_scales` wrote scales for by StoredDequantized weights."""
    first = next(iter(tensors.values()), None)
    if not (first and (path := source.find(SCALES)) and HAS_SCALES in read_metadata(first.path)):
        return tensors
    schemes, tensors = read_metadata(path), dict(tensors)
    for name, scales in list_file(path).items():
        scheme, floats = _parse_scheme(schemes.get(name, "")), tensors.get(name)
        if not (scheme and floats and len(floats.shape) in (2, 3) and floats.numel):
            raise scales.error(_WRONG_SCALES)
        grid = *floats.shape[:-2], *scheme.grid(floats.shape[-2:])
        if scales.shape != grid or scales.dtype not in _SCALE_DTYPES:
            raise scales.error(_WRONG_SCALES)
        tensors[name] = StoredDequantized.of(floats.shape, scheme, floats, scales)
    return tensors


def _parse_scheme(text: str) -> Scheme | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    match value:
        case [str(name), "row" | "tensor" as whole] if name in FORMATS:
            return Scheme(name, whole) if name == "fp8" or whole == "row" else None
        case [str(name), [int(height), int(width)]] if name in FORMATS and min(height, width) > 0:
            return Scheme(name, (height, width)) if name == "fp8" or height == 1 else None
    return None
