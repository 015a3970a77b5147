"""Quantised weights on disk, each of which is several tensors: codes, scales and a shape.

A weight whose codes transformers would misread is saved as floats instead. Its scales go in a file
that only boostr reads, and dividing by them recovers the codes exactly, even from bf16.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from boostr.checkpoint.quantization_config import KEY, Group, Layout
from boostr.checkpoint.source import Source
from boostr.checkpoint.tensors import (
    LazyTensor,
    Shape,
    StoredTensor,
    Tensors,
    Writable,
    is_valid_shape,
    list_file,
    read_metadata,
    write_safetensors,
)
from boostr.errors import CheckpointError
from boostr.models.registry import WHOLE_STACKS
from boostr.ops.integer import CHUNK, EXPONENTS, packed
from boostr.quant import widening
from boostr.quant.schemes import FORMATS, FP8, MXFP4, Scheme
from boostr.quant.weights import QuantizedWeight, give_memory, new_weight

SCALES = "boostr_scales.safetensors"
HAS_SCALES = "boostr_scales"  # a metadata key, which a program that rewrites the weights drops
# Static scales for activations and the cache, which boostr does not quantise.
_UNUSED = re.compile(r"\.((input|output|activation|[qkv]|kv|prob)_(scale|zero_point))$")
_CODES = re.compile(r"_(packed|blocks)$")  # after a weight's name: packed integers, or MXFP4
_SCALE_DTYPES = torch.float32, torch.bfloat16, torch.float16
_EXPONENTS = torch.uint8, EXPONENTS  # scales of 2 ** (byte - 127)
_LARGEST_EXPONENT = 252  # beyond it, MXFP4's largest code overflows fp32; 255 is NaN
_CPU = torch.device("cpu")
_WRONG_SCALES = "holds scales that are not those of the stored weight"


@dataclass(frozen=True, kw_only=True)
class StoredQuantized(StoredTensor):
    """A quantised weight, with the name and shape of the float weight that it stands for."""

    scheme: Scheme
    tensors: tuple[StoredTensor, ...]  # the codes and the scales
    order: StoredTensor | None = None  # see `with_order`

    @classmethod
    def of(cls, shape: Shape, scheme: Scheme, *tensors: StoredTensor) -> Self:
        name, first = _CODES.sub("", tensors[0].name), tensors[0]
        return cls(name, first.path, shape, first.dtype, scheme=scheme, tensors=tensors)

    def parts(self) -> tuple[StoredTensor, ...]:
        return (self.order, *self.tensors) if self.order else self.tensors

    def with_order(self, order: Tensor) -> Self:
        """Say that the stored column k is the model's column order[k]. A stack's is [E, K]."""
        shape, values = tuple(order.shape), order.int().contiguous()
        return replace(
            self, order=StoredTensor(self.name, self.path, shape, values.dtype, 0, values)
        )

    def equals(self, other: StoredTensor) -> bool:
        is_alike = type(other) is type(self) and self.scheme == getattr(other, "scheme", None)
        return is_alike and all(map(StoredTensor.equals, self.parts(), other.parts()))

    def unbind(self) -> list[Self]:
        slices = zip(*(tensor.unbind() for tensor in self.tensors), strict=True)
        orders = self.order.unbind() if self.order else [None] * self.shape[0]
        return [
            replace(self, shape=self.shape[1:], tensors=tensors, order=order)
            for tensors, order in zip(slices, orders, strict=True)
        ]

    def empty_weight(self, shape: Shape) -> QuantizedWeight:
        """Return a weight without memory that can hold this one, or a stack of such weights."""
        scheme, dtype = self.scheme, self.tensors[1].dtype
        if scheme == MXFP4:
            return new_weight(shape, scheme)
        if scheme.format != "fp8" and scheme.granularity == "tensor":
            scheme = replace(scheme, granularity="row")
        return new_weight(shape, scheme, dtype if dtype in _SCALE_DTYPES else torch.float32)

    def read_weight(self, weight: QuantizedWeight) -> None:
        stored_codes, stored_scales = self.tensors
        if (scales := stored_scales.read()).dtype in _EXPONENTS:
            scales = scales.view(EXPONENTS).float()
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


class StoredMxfp4(StoredQuantized):
    """Its `tensors` are bytes: pairs of codes [N, K / 32, 16], and exponents [N, K / 32]."""

    def read_weight(self, weight: QuantizedWeight) -> None:
        rows, (blocks, scales) = slice(0, self.shape[0]), self.tensors
        weight.write_scales(rows, _checked_exponents(scales))
        weight.write_codes(rows, blocks.read().flatten(1).contiguous().view(torch.int32))


def _checked_exponents(stored: StoredTensor) -> Tensor:
    exponents = stored.read().view(torch.uint8)
    if exponents.max() > _LARGEST_EXPONENT:
        raise stored.error("holds a scale that is NaN, or too large for fp32")
    return exponents.view(EXPONENTS)


class StoredDequantized(StoredQuantized):
    """A quantised weight that was saved as floats. Its `tensors` are those and the scales."""

    def read_weight(self, weight: QuantizedWeight) -> None:
        scheme, stored = self.scheme, self.tensors[0].by_rows()
        grid = _checked_exponents(self.tensors[1]) if scheme == MXFP4 else self.tensors[1].read()
        weight.write_scales(slice(0, len(grid)), grid)
        height, width = scheme.block(self.shape)
        down, across = (torch.arange(size, device="cpu") for size in self.shape)
        for rows in weight.bands():
            scales = grid[down[rows] // height][:, across // width].float()
            floats = stored.read(rows).float()
            codes = scheme.nearest_(torch.where(scales == 0, 0, floats / scales))
            if not torch.allclose(codes * scales, floats, rtol=2**-7, atol=0):
                raise self.tensors[1].error(_WRONG_SCALES)
            weight.write_codes(rows, scheme.stored(codes))


def weight_for(
    parts: Sequence[StoredTensor], shape: Shape, device: torch.device
) -> QuantizedWeight:
    """Return a weight without memory for a stored matrix, or for a stack of `parts`.

    Only the CPU has kernels for most formats, so on another device those become int8.
    """
    assert isinstance(parts[0], StoredQuantized)
    weight = parts[0].empty_weight(shape)
    if device.type not in ("cpu", "meta"):
        weight = widening.widened(weight)
    if any(getattr(part, "order", None) for part in parts):
        weight.add_order()
    return weight


def read_quantized(stored: StoredTensor, weight: QuantizedWeight) -> None:
    """Fill a quantised weight. Stored floats are rounded a few rows at a time."""
    try:
        if isinstance(stored, StoredQuantized):
            if weight.order is not None:  # another expert may be the only one with an order
                unchanged = torch.arange(weight.shape[1], device="cpu")
                weight.order.copy_(stored.order.read() if stored.order else unchanged)
            if stored.scheme.format == weight.scheme.format:
                stored.read_weight(weight)
            else:
                give_memory([own := stored.empty_weight(stored.shape)], weight.dtype, _CPU)
                stored.read_weight(own)
                widening.widen_into(weight, own)
        else:
            floats = stored.by_rows()
            for rows in weight.bands():
                weight.round_rows(rows, floats.read(rows).to(weight.device))
    except ValueError as error:
        raise stored.error(f"cannot be quantised: {error}") from None


def loads_as(stored: StoredTensor, weight: QuantizedWeight) -> bool:
    """Return whether `read_quantized` would give exactly this weight."""
    if stored.shape != weight.shape or weight.device.type == "meta":
        return False
    if isinstance(stored, StoredQuantized):
        again = weight_for([stored], stored.shape, weight.device)
        if weight.order is not None:
            again.add_order()
    elif stored.dtype.is_floating_point and _is_rounded_by_rows(weight):
        again = new_weight(stored.shape, weight.scheme)
    else:
        return False
    if again.scheme != weight.scheme or (again.order is None) != (weight.order is None):
        return False
    give_memory([again], weight.dtype, weight.device)
    read_quantized(stored, again)
    held = ((w.codes, w.scales.float(), w.order) for w in (again, weight))
    return all(a is None or b is None or torch.equal(a, b) for a, b in zip(*held, strict=True))


def _is_rounded_by_rows(weight: QuantizedWeight) -> bool:
    return weight.scheme.format in FORMATS and weight.scheme.block(weight.shape)[0] == 1


def group_parts(tensors: Tensors, groups: list[Group], embedding: str) -> Tensors:
    """Replace the several tensors of each quantised weight by one StoredQuantized."""
    left, has_codes = dict(tensors), False
    for name, codes in tensors.items():
        weight = _CODES.sub("", name)
        is_float = codes.dtype.is_floating_point and codes.dtype.itemsize > 1
        if weight.rpartition(".")[2] not in ("weight", *WHOLE_STACKS) or (
            is_float and weight == name
        ):
            continue
        if weight != name and weight in left:
            raise CheckpointError(f"{codes.path} holds both {name} and {left[weight].name}")
        module, has_codes = weight.removesuffix(".weight"), True
        ranked = sorted(groups, key=lambda group: -group.priority(module, module == embedding))
        if name.endswith("_blocks"):
            left[weight] = _pop_mxfp4(weight, left.pop(name), left)
        else:
            left[weight] = _pop_weight(weight, left.pop(name), left, ranked)
    if has_codes and "lm_head.weight" not in left:
        left.pop("lm_head.weight_scale", None)  # a tied head's copy of the embedding's scales
    return {name: t for name, t in left.items() if not (has_codes and _UNUSED.search(name))}


def _pop_mxfp4(weight: str, blocks: StoredTensor, left: Tensors) -> StoredQuantized:
    if (scales := left.pop(f"{weight}_scales", None)) is None:
        raise blocks.error(f"holds MXFP4 codes, but its {weight}_scales is missing")
    is_matrix = (
        len(scales.shape) in (2, 3) and scales.numel and blocks.shape == (*scales.shape, CHUNK // 2)
    )
    if not is_matrix or blocks.dtype != torch.uint8 or scales.dtype not in _EXPONENTS:
        raise blocks.error(
            f"({blocks.dtype}, {list(blocks.shape)}) and its scales ({scales.dtype}, "
            f"{list(scales.shape)}) are not MXFP4, which has 16 bytes for each one-byte scale"
        )
    return StoredMxfp4.of((*scales.shape[:-1], CHUNK * scales.shape[-1]), MXFP4, blocks, scales)


def _pop_weight(
    weight: str, codes: StoredTensor, left: Tensors, groups: list[Group]
) -> StoredQuantized:
    """Remove a weight's other tensors from `left`, and use the first scheme that fits them."""

    def pop(*suffixes: str) -> StoredTensor:
        names = [f"{weight}_{suffix}" for suffix in suffixes]
        for name in filter(left.__contains__, names):
            return left.pop(name)
        raise codes.error(f"is {codes.dtype}, but its {' or '.join(names)} is missing")

    is_packed, shape = codes.name.endswith("_packed"), codes.shape
    if codes.dtype not in ((torch.int32,) if is_packed else (FP8, torch.int8)):
        raise codes.error(f"is {codes.dtype}; boostr reads e4m3, int8 and packed int4 or int8")
    scales = pop("scale", *(["scale_inv"] if codes.dtype == FP8 else []))
    if scales.dtype not in (*_SCALE_DTYPES, *_EXPONENTS):
        raise scales.error(f"is {scales.dtype}, which is not a dtype for scales")
    if (zeros := left.pop(f"{weight}_zero_point", None)) and zeros.read().float().any():
        raise zeros.error("holds zero points, and boostr does not read asymmetric schemes")
    if is_packed:
        sizes = pop("shape")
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


def to_tensors(name: str, weight: QuantizedWeight, layout: Layout) -> Mapping[str, Writable]:
    """Return the tensors that stand for a weight on disk."""
    if weight.scheme == MXFP4:
        return _mxfp4_tensors(name, weight)
    codes, scales = weight.stored()
    if weight.scheme.format == "fp8":
        if weight.scheme.granularity == "tensor":
            scales = scales.view(*weight.shape[:-2], 1)
        return {name: codes, name + ("_scale_inv" if layout.fp8_block else "_scale"): scales}
    if name.removesuffix(".weight") in layout.unpacked:  # a packed code is stored plus 128
        signed = (codes.contiguous().view(torch.uint8) ^ 128).view(torch.int8)
        return {name: signed[:, : weight.shape[1]], f"{name}_scale": scales}
    shape = torch.tensor(weight.shape, device="cpu")
    return {f"{name}_packed": codes, f"{name}_scale": scales, f"{name}_shape": shape}


def _mxfp4_tensors(name: str, weight: QuantizedWeight) -> dict[str, Writable]:
    def parts(which: int) -> Iterator[Tensor]:
        return (matrix.stored()[which] for matrix in weight.matrices())

    grid = *weight.shape[:-1], weight.shape[-1] // CHUNK
    return {
        f"{name}_blocks": LazyTensor((*grid, CHUNK // 2), torch.uint8, partial(parts, 0)),
        f"{name}_scales": LazyTensor(grid, torch.uint8, partial(parts, 1)),
    }


def are_fp8_blocks(tensors: Tensors, groups: list[Group], block: tuple[int, int]) -> bool:
    """Return whether each quantised weight among them is as the method "fp8" stores such blocks."""
    return all(
        stored.scheme == Scheme("fp8", block) and stored.tensors[1].name.endswith("_scale_inv")
        for stored in group_parts(tensors, groups, "").values()
        if isinstance(stored, StoredQuantized)
    )


def as_floats(tensors: Tensors, groups: list[Group]) -> dict[str, Writable]:
    """Return tensors for copying to another file, with any quantised weights in bf16."""

    def parts(stored: StoredQuantized) -> Iterator[Tensor]:
        for matrix in stored.unbind() if len(stored.shape) == 3 else [stored]:
            weight = weight_for([matrix], matrix.shape, _CPU)
            give_memory([weight], torch.bfloat16, _CPU)
            read_quantized(matrix, weight)
            yield from weight.float_parts(torch.bfloat16, transposed=False)

    return {
        name: LazyTensor(t.shape, torch.bfloat16, partial(parts, t))
        if isinstance(t, StoredQuantized)
        else t
        for name, t in group_parts(tensors, groups, "").items()
    }


def write_scales(folder: Path, weights: Mapping[str, QuantizedWeight]) -> None:
    """Write the scales and schemes of the weights that are saved as floats."""
    schemes = {k: json.dumps([w.scheme.format, w.scheme.granularity]) for k, w in weights.items()}
    write_safetensors(folder / SCALES, {k: _lazy_scales(w) for k, w in weights.items()}, **schemes)


def _lazy_scales(weight: QuantizedWeight) -> LazyTensor:
    grid = *weight.shape[:-2], *weight.scheme.grid(weight.shape[-2:])
    return LazyTensor(grid, weight.scales.dtype, lambda: (m.stored()[1] for m in weight.matrices()))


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
        if scales.shape != grid or scales.dtype not in (*_SCALE_DTYPES, scheme.scale_dtype):
            raise scales.error(_WRONG_SCALES)
        tensors[name] = StoredDequantized.of(floats.shape, scheme, floats, scales)
    return tensors


def _parse_scheme(text: str) -> Scheme | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    match value:
        case ["mxfp4", [1, 32]]:
            return MXFP4
        case [str(name), "row" | "tensor" as whole] if name in FORMATS:
            return Scheme(name, whole) if name == "fp8" or whole == "row" else None
        case [str(name), [int(height), int(width)]] if name in FORMATS and min(height, width) > 0:
            return Scheme(name, (height, width)) if name == "fp8" or height == 1 else None
    return None
