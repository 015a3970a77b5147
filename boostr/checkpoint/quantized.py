"""Quantised weights on disk: the several tensors of each, and their reading and writing."""

import dataclasses
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from boostr.checkpoint.quantization_config import KEY, Group
from boostr.checkpoint.stored import Stored, is_shape
from boostr.errors import CheckpointError
from boostr.ops.integer import packed
from boostr.quant.schemes import FP8, Scheme
from boostr.quant.weights import QuantizedWeight, give_memory, new_weight

# Static scales for activations and the cache, which stay in float here.
_UNUSED = re.compile(r"\.((input|output|activation|[qkv]|kv|prob)_(scale|zero_point))$")
_SCALE_DTYPES = torch.float32, torch.bfloat16, torch.float16
_EXPONENTS = torch.uint8, torch.float8_e8m0fnu  # scales of 2 ** (byte - 127)


@dataclass(frozen=True, kw_only=True)
class Coded(Stored):
    """A quantised weight, under the name and shape of the float one."""

    scheme: Scheme

    def empty_weight(self, shape: tuple[int, ...]) -> QuantizedWeight:
        """Of its own shape, or that of a stack of its like."""
        return new_weight(shape, self.scheme)

    def read_weight(self, weight: QuantizedWeight) -> None:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class StoredCodes(Coded):
    """With its codes and scales in tensors of their own."""

    codes: Stored
    scales: Stored

    def parts(self) -> list[Stored]:
        return [self.codes, self.scales]

    def equals(self, other: Stored) -> bool:
        same = isinstance(other, StoredCodes) and self.scheme == other.scheme
        return same and self.codes.equals(other.codes) and self.scales.equals(other.scales)  # type: ignore[attr-defined]

    def unstacked(self) -> list[Self]:
        pairs = zip(self.codes.unstacked(), self.scales.unstacked(), strict=True)
        return [
            dataclasses.replace(self, shape=self.shape[1:], codes=codes, scales=scales)
            for codes, scales in pairs
        ]

    def empty_weight(self, shape: tuple[int, ...]) -> QuantizedWeight:
        scheme = self.scheme
        if scheme.format != "fp8" and scheme.granularity == "tensor":
            scheme = dataclasses.replace(scheme, granularity="row")
        wide = self.scales.dtype not in _SCALE_DTYPES
        return new_weight(shape, scheme, torch.float32 if wide else self.scales.dtype)

    def read_weight(self, weight: QuantizedWeight) -> None:
        scales = self.scales.read()
        if scales.dtype in _EXPONENTS:
            scales = scales.view(torch.float8_e8m0fnu).float()
        if not scales.isfinite().all():
            raise _damaged(self.scales, "a scale that is not finite")
        grid = weight.scheme.grid(self.shape)
        scales = scales.view(self.scheme.grid(self.shape)).expand(grid)
        weight.write_scales(slice(0, grid[0]), scales)
        for rows in weight.bands():
            weight.write_codes(rows, self._checked(self.codes.read(rows)))

    def _checked(self, codes: Tensor) -> Tensor:
        if codes.dtype == FP8 and (codes.view(torch.uint8) & 0x7F).max() == 0x7F:
            raise _damaged(self.codes, "NaN")
        if codes.dtype != torch.int8:
            return codes
        half = 1 << self.scheme.bits - 1
        if not -half <= int(codes.min()) <= int(codes.max()) < half:
            raise _damaged(self.codes, f"a code of more than {self.scheme.bits} bits")
        return packed(codes, self.scheme.bits)


def gathered(
    tensors: dict[str, Stored], groups: list[Group], tables: Collection[str]
) -> dict[str, Stored]:
    """With each quantised weight's tensors as one. `tables` are the names of embeddings."""
    left = dict(tensors)
    for name, codes in tensors.items():
        module, _, leaf = name.rpartition(".")
        is_coded = not codes.dtype.is_floating_point or codes.dtype.itemsize == 1
        if leaf == "weight_packed" or (leaf == "weight" and is_coded):
            if leaf != "weight" and f"{module}.weight" in tensors:
                raise CheckpointError(f"{codes.path} holds both {name} and {module}.weight")
            ranked = sorted(groups, key=lambda group: -group.claim(module, module in tables))
            left[f"{module}.weight"] = _taken(module, left.pop(name), left, ranked)
    if any(isinstance(stored, StoredCodes) for stored in left.values()):
        if "lm_head.weight" not in left:  # a tied head may have a copy of the embedding's scales
            left.pop("lm_head.weight_scale", None)
        return {name: stored for name, stored in left.items() if not _UNUSED.search(name)}
    return left


def read_into(weight: QuantizedWeight, stored: Stored) -> None:
    if isinstance(stored, Coded):
        stored.read_weight(weight)
    else:
        round_into(weight, stored)


def round_into(weight: QuantizedWeight, stored: Stored) -> None:
    """From floats, of which it holds only a band at a time."""
    try:
        for rows in weight.bands():
            weight.round_rows(rows, stored.read(rows).to(weight.device))
    except ValueError as error:
        raise CheckpointError(f"{stored.path}: cannot quantise {stored.name}: {error}") from None


def gives(stored: Stored, weight: QuantizedWeight) -> bool:
    """Whether reading this, or rounding it as `load(quant=)` does, gives the weight."""
    if isinstance(stored, Coded):
        again = stored.empty_weight(stored.shape)
    elif (
        stored.dtype.is_floating_point
        and stored.shape == weight.shape
        and weight.scheme.block(weight.shape)[0] == 1
    ):
        again = new_weight(stored.shape, weight.scheme)
    else:
        return False
    if (again.shape, again.scheme) != (weight.shape, weight.scheme) or weight.device.type == "meta":
        return False
    give_memory([again], weight.dtype, weight.device)
    read_into(again, stored)
    return torch.equal(again.codes, weight.codes) and torch.equal(again.scales, weight.scales)


def tensors_of(name: str, weight: QuantizedWeight, *, is_packed: bool = True) -> dict[str, Tensor]:
    """As compressed-tensors stores the weight of this name. Only int8 can be not `is_packed`."""
    codes, scales = weight.stored()
    if weight.scheme.format == "fp8":
        scales = (
            scales.view(*weight.shape[:-2], 1) if weight.scheme.granularity == "tensor" else scales
        )
        return {name: codes, f"{name}_scale": scales}
    if not is_packed:  # a packed code is stored plus 128
        signed = (codes.contiguous().view(torch.uint8) ^ 128).view(torch.int8)
        return {name: signed[:, : weight.shape[1]], f"{name}_scale": scales}
    shape = torch.tensor(weight.shape, device="cpu")
    return {f"{name}_packed": codes, f"{name}_scale": scales, f"{name}_shape": shape}


def _taken(module: str, codes: Stored, left: dict[str, Stored], groups: list[Group]) -> StoredCodes:
    """Removes the weight's other tensors from `left`. The first group that fits them is its own."""

    def take(*leaves: str) -> Stored:
        for leaf in leaves:
            if found := left.pop(f"{module}.{leaf}", None):
                return found
        names = " or ".join(f"{module}.{leaf}" for leaf in leaves)
        raise CheckpointError(
            f"{codes.path}: the tensor {codes.name} is {codes.dtype}, but its {names} is missing. "
            "Check that the checkpoint was saved and downloaded whole"
        )

    is_packed = codes.name.endswith("_packed")
    if codes.dtype not in ((torch.int32,) if is_packed else (FP8, torch.int8)):
        raise CheckpointError(
            f"{codes.path}: the tensor {codes.name} is {codes.dtype}, which boostr does not read. "
            "It opens e4m3 weights, and compressed-tensors' int8 and int4"
        )
    scales = take("weight_scale", *(["weight_scale_inv"] if codes.dtype == FP8 else []))
    if scales.dtype not in (*_SCALE_DTYPES, *_EXPONENTS):
        raise _damaged(scales, f"{scales.dtype}, which is no dtype for scales")
    if (zeros := left.pop(f"{module}.weight_zero_point", None)) and zeros.read().float().any():
        raise _damaged(zeros, "zero points, and boostr does not read asymmetric schemes")
    shape = codes.shape
    if is_packed:
        sizes = take("weight_shape")
        listed = sizes.shape == (len(shape),)
        shape = (
            tuple(int(size) for size in sizes.read().double().nan_to_num(0, 0, 0)) if listed else ()
        )
    if len(shape) not in (2, 3) or min(shape) < 1 or not is_shape(shape):
        raise _damaged(codes, "no matrix")
    for group in groups:
        if _fits(group.scheme, shape, codes, scales):
            parts = {"codes": codes, "scales": scales, "scheme": group.scheme}
            return StoredCodes(f"{module}.weight", codes.path, shape, codes.dtype, **parts)  # type: ignore[arg-type]
    raise CheckpointError(
        f"{codes.path}: {codes.name}, {codes.dtype} of shape {list(codes.shape)}, and its scales, "
        f"of shape {list(scales.shape)}, fit no scheme in the config's {KEY}. Check that "
        "config.json belongs to these weights"
    )


def _fits(scheme: Scheme, shape: tuple[int, ...], codes: Stored, scales: Stored) -> bool:
    if len(shape) == 3:  # a stack of experts
        alike = shape[:1] == codes.shape[:1] == scales.shape[:1]
        parts = (dataclasses.replace(t, shape=t.shape[1:]) for t in (codes, scales))
        return alike and _fits(scheme, shape[1:], *parts)
    grid, words = scheme.grid(shape), -(-shape[1] * scheme.bits // 32)
    flat = grid[1] == 1 and len(scales.shape) < 2 and scales.count == grid[0]
    return (
        (scheme.format == "fp8") == (codes.dtype == FP8)
        and (codes.dtype != torch.int32 or codes.shape == (shape[0], words))
        and (scales.shape == grid or flat)
    )


def _damaged(stored: Stored, what: str) -> CheckpointError:
    return CheckpointError(f"{stored.path}: the tensor {stored.name} holds {what}")
