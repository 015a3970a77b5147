"""Quantised weights on disk, each of which is several tensors, and how they fill a weight."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from boostr.checkpoint.slices import Ranges, scaled
from boostr.checkpoint.tensors import Shape, StoredTensor
from boostr.ops.formats import GGUF_NAMED, LARGEST_EXPONENT
from boostr.ops.integer import EXPONENTS, packed
from boostr.quant import blocks
from boostr.quant.schemes import FP8, MXFP4, OWN_FORMATS, Scheme
from boostr.quant.weights import QuantizedWeight, give_memory, new_weight

SCALE_DTYPES = torch.float32, torch.bfloat16, torch.float16
EXPONENT_DTYPES = torch.uint8, EXPONENTS  # scales of 2 ** (byte - 127)
_CPU = torch.device("cpu")


@dataclass(frozen=True, kw_only=True)
class StoredQuantized(StoredTensor):
    """A quantised weight, with the name and shape of the float weight that it stands for."""

    scheme: Scheme
    tensors: tuple[StoredTensor, ...]  # the codes and the scales
    zeros: StoredTensor | None = None  # the zero points
    order: StoredTensor | None = None  # see `with_order`
    floats: StoredTensor | None = None  # a dequantised copy for transformers, which must agree

    @classmethod
    def of(cls, shape: Shape, scheme: Scheme, *tensors: StoredTensor) -> Self:
        first = tensors[0]
        return cls(first.name, first.path, shape, first.dtype, scheme=scheme, tensors=tensors)

    def parts(self) -> tuple[StoredTensor, ...]:
        return *self._extras().values(), *self.tensors

    def _extras(self) -> dict[str, StoredTensor]:
        return {key: t for key in ("zeros", "order", "floats") if (t := getattr(self, key))}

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
        extras: dict[str, Any] = {key: t.unbind() for key, t in self._extras().items()}
        return [
            replace(self, shape=self.shape[1:], tensors=own, **{k: t[i] for k, t in extras.items()})
            for i, own in enumerate(slices)
        ]

    def unit(self, dim: int) -> int:
        """Return the number of rows (dim 0) or columns (1) at whose multiples `cut` works."""
        return self.shape[1] if dim and self.order else self.scheme.unit(self.shape, dim)

    def cut(self, dim: int, ranges: Ranges) -> StoredTensor:
        """Return whole units of a matrix. Only the last range may end in an incomplete one."""
        codes, *scales = self.tensors
        return replace(
            self,
            shape=self._shape_of_cut(dim, ranges),
            tensors=(
                self._cut_codes(codes, dim, ranges),
                *(self._cut_grid(tensor, dim, ranges) for tensor in scales),
            ),
            zeros=self.zeros and self._cut_zeros(self.zeros, dim, ranges),
            floats=self.floats and self.floats.cut(dim, ranges),
        )

    def _cut_codes(self, codes: StoredTensor, dim: int, ranges: Ranges) -> StoredTensor:
        if dim and codes.dtype == torch.int32:
            return codes.cut(dim, scaled(ranges, self.scheme.bits, 32))
        return codes.cut(dim, scaled(ranges, codes.shape[dim], self.shape[dim]))

    def _cut_grid(self, scales: StoredTensor, dim: int, ranges: Ranges) -> StoredTensor:
        """Cut a tensor that has a value for each block."""
        if (grid := self.scheme.grid(self.shape))[dim] == 1:
            return scales
        scales = scales if scales.shape == grid else scales.reshaped(*grid)
        return scales.cut(dim, scaled(ranges, 1, self.scheme.block(self.shape)[dim]))

    def _cut_zeros(self, zeros: StoredTensor, dim: int, ranges: Ranges) -> StoredTensor:
        return self._cut_grid(zeros, dim, ranges)

    def empty_weight(self, shape: Shape) -> QuantizedWeight:
        """Return a weight without memory that can hold this one, or a stack of such weights."""
        scheme, dtype = self.scheme, self.tensors[1].dtype
        if scheme == MXFP4:
            return new_weight(shape, scheme)
        if scheme.format != "fp8" and scheme.granularity == "tensor":
            scheme = replace(scheme, granularity="row")
        return new_weight(shape, scheme, dtype if dtype in SCALE_DTYPES else torch.float32)

    def read_weight(self, weight: QuantizedWeight) -> None:
        """Fill a weight of this scheme. `read_quantized` does the rest."""
        grid = weight.scheme.grid(self.shape)
        weight.write_scales(slice(0, grid[0]), self.read_scales().expand(grid))
        for rows in weight.bands():
            codes = self.tensors[0].read(rows)
            if codes.dtype == FP8 and (codes.view(torch.uint8) & 0x7F).max() == 0x7F:
                raise self.tensors[0].error("holds NaN")
            if codes.dtype == torch.int8:
                codes = packed(self.checked_codes(codes), self.scheme.bits)
            weight.write_codes(rows, codes)

    def read_scales(self) -> Tensor:
        if (scales := self.tensors[1].read()).dtype in EXPONENT_DTYPES:
            scales = scales.view(EXPONENTS).float()
        if not scales.isfinite().all():
            raise self.tensors[1].error("holds a scale that is not finite")
        return scales.view(self.scheme.grid(self.shape))

    def checked_codes(self, codes: Tensor) -> Tensor:
        half = 1 << self.scheme.bits - 1
        if not -half <= int(codes.min()) <= int(codes.max()) < half:
            raise self.tensors[0].error(f"holds a code of more than {self.scheme.bits} bits")
        return codes

    def on_cpu(self) -> QuantizedWeight:
        """Read a matrix into a new weight."""
        give_memory([weight := weight_for([self], self.shape)], torch.float32, _CPU)
        read_quantized(self, weight)
        return weight

    def read_into(self, target: Tensor) -> None:
        """Dequantise a matrix, for a layer that boostr runs only in floats, such as a router."""
        target.view(self.shape).copy_(self.on_cpu().dequantize())


class StoredBlocks(StoredQuantized):
    """Its only tensor is bytes [N, blocks, block size], in the GGUF type that its scheme names."""

    def empty_weight(self, shape: Shape) -> QuantizedWeight:
        return new_weight(shape, self.scheme)

    def read_weight(self, weight: QuantizedWeight) -> None:
        for rows in blocks.bands(weight):
            blocks.write_blocks(weight, rows, self.tensors[0].read(rows).flatten(1))


class StoredMxfp4(StoredQuantized):
    """Its `tensors` are bytes: pairs of codes [N, K / 32, 16], and exponents [N, K / 32]."""

    def read_weight(self, weight: QuantizedWeight) -> None:
        rows, (codes, scales) = slice(0, self.shape[0]), self.tensors
        weight.write_scales(rows, checked_exponents(scales))
        weight.write_codes(rows, codes.read().flatten(1).contiguous().view(torch.int32))


def checked_exponents(stored: StoredTensor) -> Tensor:
    exponents = stored.read().view(torch.uint8)
    if exponents.max() > LARGEST_EXPONENT:
        raise stored.error("holds a scale that is NaN, or too large for fp32")
    return exponents.view(EXPONENTS)


def weight_for(parts: Sequence[StoredTensor], shape: Shape) -> QuantizedWeight:
    """Return a weight without memory for a stored matrix, or for a stack of `parts`."""
    assert isinstance(parts[0], StoredQuantized)
    weight = parts[0].empty_weight(shape)
    if any(getattr(part, "order", None) for part in parts):
        weight.add_order()
    return weight


def read_quantized(stored: StoredTensor, weight: QuantizedWeight) -> None:
    """Fill a quantised weight. Stored floats are rounded a few rows at a time."""
    if weight.order is not None:  # another expert may be the only one with an order
        order = getattr(stored, "order", None)
        weight.order.copy_(order.read() if order else torch.arange(weight.shape[1]))
    try:
        if not isinstance(stored, StoredQuantized):
            floats = stored.by_rows()
            for rows in weight.bands():
                weight.round_rows(rows, floats.read(rows).to(weight.device))
        else:
            stored.read_weight(weight)
            if stored.floats:
                _check_copy(stored, stored.floats.by_rows(), weight)
    except ValueError as error:
        raise stored.error(f"cannot be quantised: {error}") from None


def _check_copy(stored: StoredTensor, floats: StoredTensor, weight: QuantizedWeight) -> None:
    for rows in weight.bands():
        ours, theirs = weight.float_rows(rows, torch.float32).cpu(), floats.read(rows).float()
        if not torch.allclose(ours, theirs, rtol=2**-7, atol=1e-7):
            raise stored.error(
                f"holds codes that are not those of the weight in {floats.path.name}"
            )


def loads_as(stored: StoredTensor, weight: QuantizedWeight) -> bool:
    """Return whether `read_quantized` would give exactly this weight."""
    if stored.shape != weight.shape or weight.device.type == "meta":
        return False
    if isinstance(stored, StoredQuantized):
        again = weight_for([stored], stored.shape)
        if weight.order is not None:
            again.add_order()
    elif stored.dtype.is_floating_point and is_rounded_by_rows(weight):
        again = new_weight(stored.shape, weight.scheme)
    else:
        return False
    if again.scheme != weight.scheme or (again.order is None) != (weight.order is None):
        return False
    give_memory([again], weight.dtype, weight.device)
    read_quantized(stored, again)
    return have_same_codes(again, weight)


def have_same_codes(one: QuantizedWeight, other: QuantizedWeight) -> bool:
    held = (
        [t for piece in w.pieces() for t in (piece.codes, piece.scales.float(), piece.order)]
        for w in (one, other)
    )
    return all(a is None or b is None or torch.equal(a, b) for a, b in zip(*held, strict=True))


def is_rounded_by_rows(weight: QuantizedWeight) -> bool:
    is_rounded = weight.scheme.format in (*OWN_FORMATS, *GGUF_NAMED)
    return is_rounded and weight.scheme.block(weight.shape[-2:])[0] == 1
