"""The formats of integer weights: where a block's bits lie, and which values they stand for.

Every format is a case of one formula, and `csrc/simd/formats.h` has the same table:

    value = scale * subscale * (level - zero) - minimum * subminimum

A level is a code, or its entry in a table. A group of a row shares a float scale, and perhaps a
float minimum or zero point. GGUF's K-quants divide a block of 256 values into sub-blocks, each with
a small integer subscale and subminimum.

A block is a header of subscales, if it has any, and then chunks of 32 codes. So a kernel reads it
strictly in order, which processors prefetch far better than the order of a GGUF file.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

E2M1 = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0  # a code's top bit is its sign
LARGEST_EXPONENT = 252  # of MXFP4's scales: beyond it, a code may overflow fp32; 255 is NaN
_NONLINEAR = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113


class Piece(NamedTuple):
    """Neighbouring bits of one value."""

    start: int  # in bits, from the lowest bit of the first byte
    bits: int


class Plane(NamedTuple):
    """`bits` bits of each value of a block, from byte `first` on.

    The lowest bits of `run` bytes hold the first `run` values, their next bits the next `run`, and
    so on until those bytes are full. With a run of 1, the values are one stream of bits.
    """

    first: int
    bits: int
    run: int

    def read(self, blocks: Tensor, count: int) -> Tensor:
        """Return uint8 values [..., count] from the bytes [..., block]."""
        runs = self._runs(blocks, count)
        parts = [runs >> shift & (1 << self.bits) - 1 for shift in range(0, 8, self.bits)]
        return torch.stack(parts, -2).flatten(-3)

    def write(self, blocks: Tensor, values: Tensor) -> None:
        """Set the low bits of `values` in blocks where this plane is still zero."""
        runs = self._runs(blocks, values.shape[-1])
        parts = torch.unflatten(values & (1 << self.bits) - 1, -1, (-1, 8 // self.bits, self.run))
        for index, part in enumerate(parts.unbind(-2)):
            runs |= part << index * self.bits

    def pieces(self, index: int) -> list[Piece]:
        """Return where value `index` lies, lowest bits first."""
        which, part = divmod(index // self.run, 8 // self.bits)
        byte = self.first + which * self.run + index % self.run
        return [Piece(8 * byte + part * self.bits, self.bits)]

    def _runs(self, blocks: Tensor, count: int) -> Tensor:
        own = blocks[..., self.first : self.first + count * self.bits // 8]
        return torch.unflatten(own, -1, (-1, self.run))


class SixBits(Plane):
    """The 8 subscales, then the 8 subminimums, of Q4_K and Q5_K, in 12 bytes.

    The first four of each kind have a byte each. The last four have a nibble of the last four
    bytes, and the two spare bits of the first four's bytes.
    """

    def read(self, blocks: Tensor, count: int) -> Tensor:
        own, shared = torch.unflatten(blocks[..., :8], -1, (2, 4)), blocks[..., 8:12]
        nibbles = torch.stack([shared & 15, shared >> 4], -2)
        return torch.cat([own & 63, nibbles | own >> 6 << 4], -1).flatten(-2)

    def write(self, blocks: Tensor, values: Tensor) -> None:
        first, last = torch.unflatten(values, -1, (2, 2, 4)).unbind(-2)
        blocks[..., :8] = (first | last >> 4 << 6).flatten(-2)
        blocks[..., 8:12] = last[..., 0, :] & 15 | last[..., 1, :] << 4

    def pieces(self, index: int) -> list[Piece]:
        kind, place = index // 8, index % 4
        own, shared = 8 * (4 * kind + place), 8 * (8 + place) + 4 * kind
        if index % 8 < 4:
            return [Piece(own, 4), Piece(own + 4, 2)]
        return [Piece(shared, 4), Piece(own + 6, 2)]


class Fields(NamedTuple):
    """The integers of some rows, unpacked."""

    codes: Tensor  # uint8 [N, K]
    subscales: Tensor | None = None  # int8 [N, K / span]
    subminimums: Tensor | None = None  # the same


@dataclass(frozen=True)
class Format:
    """Rows are int32 words [N, blocks * words], and floats [N, groups * floats].

    Where a group has a `second` float, it follows the scale. An "addend" is a negated minimum.
    """

    planes: tuple[Plane, ...]  # of a chunk's codes, lowest bits first
    zero: int = 0  # unless each group has its own
    table: tuple[float, ...] = ()
    second: Literal["minimum", "addend", "zero"] | None = None
    size: int = 32  # values in a block
    span: int = 32  # values in a sub-block
    subplanes: tuple[Plane, ...] = ()  # of the header: the subscales, then any subminimums
    subzero: int = 0  # what is added to a subscale to store it

    @property
    def bits(self) -> int:
        return sum(plane.bits for plane in self.planes)

    @property
    def subbits(self) -> int:
        return sum(plane.bits for plane in self.subplanes)

    @property
    def floats(self) -> int:
        return 2 if self.second else 1

    @property
    def words(self) -> int:
        return self.header // 4 + self.size * self.bits // 32

    @property
    def header(self) -> int:
        """Its size in bytes, which is whole words."""
        return 4 * -(-self._subcount * self.subbits // 32)

    @property
    def input_steps(self) -> int:
        """The steps from 0 to the largest input, where a kernel rounds the inputs to 8 bits.

        With small codes, kernels may add a code to an input within one byte (`csrc/simd/codes.h`).
        """
        leaves_room = self.bits <= 5 and self.span == 32 and not self.table
        return (256 - 2**self.bits) // 2 if leaves_room else 127

    @property
    def _subcount(self) -> int:
        return self.size // self.span * self.floats

    def code_pieces(self, index: int) -> list[Piece]:
        """Return where a code lies in its chunk, lowest bits first."""
        return [piece for plane in self.planes for piece in plane.pieces(index)]

    def header_pieces(self, index: int) -> list[Piece]:
        """Return where a subscale lies in its header. Any subminimums follow the subscales."""
        return [piece for plane in self.subplanes for piece in plane.pieces(index)]

    def chunks(self, blocks: Tensor) -> Tensor:
        """View the codes in the bytes [..., block] as [..., chunks, bytes]."""
        return torch.unflatten(blocks[..., self.header :], -1, (-1, 4 * self.bits))

    def unpack(self, words: Tensor) -> Fields:
        """Return the fields of whole blocks, so with any padding past the weight's width."""
        shape = len(words), words.shape[1] // self.words, 4 * self.words
        blocks = words.contiguous().view(-1).view(torch.uint8).view(shape)
        codes = read_planes(self.planes, self.chunks(blocks), 32).flatten(1)
        if not self.subplanes:
            return Fields(codes)
        small = (read_planes(self.subplanes, blocks, self._subcount) - self.subzero).view(
            torch.int8
        )
        return Fields(codes, *(part.flatten(1) for part in small.chunk(self.floats, -1)))

    def pack(self, fields: Fields) -> Tensor:
        """Undo `unpack`. The fields may have any dtype, and the codes are padded to a block."""
        codes = F.pad(fields.codes.to(torch.uint8), (0, -fields.codes.shape[1] % self.size))
        codes = torch.unflatten(codes, 1, (-1, self.size))
        blocks = codes.new_zeros(*codes.shape[:2], 4 * self.words)
        write_planes(self.planes, self.chunks(blocks), torch.unflatten(codes, 2, (-1, 32)))
        if small := [t.reshape(*codes.shape[:2], -1) for t in fields[1:] if t is not None]:
            stored = torch.cat(small, -1).to(torch.int8).view(torch.uint8) + self.subzero
            write_planes(self.subplanes, blocks, stored)
        return blocks.flatten(1).view(torch.int32)

    def dequantize(self, words: Tensor, floats: Tensor, group_size: int, width: int) -> Tensor:
        """Return the fp32 values [N, width] of some rows."""
        codes, subscales, subminimums = self.unpack(words)

        def spread(which: int, factors: Tensor | None) -> Tensor:
            values, each = floats.detach()[:, which :: self.floats].float(), min(group_size, width)
            if factors is not None:
                values, each = values.repeat_interleave(each // self.span, 1) * factors, self.span
            return values.repeat_interleave(each, 1)[:, :width]

        codes, scales = codes[:, :width], spread(0, subscales)
        levels = scales.new_tensor(self.table)[codes.int()] if self.table else codes.float()
        values = (levels - (spread(1, None) if self.second == "zero" else self.zero)) * scales
        if self.second == "minimum":
            return values - spread(1, subminimums)
        return values + spread(1, None) if self.second == "addend" else values


def read_planes(planes: tuple[Plane, ...], blocks: Tensor, count: int) -> Tensor:
    low, *others = (plane.read(blocks, count) for plane in planes)
    return low | others[0] << planes[0].bits if others else low


def write_planes(planes: tuple[Plane, ...], blocks: Tensor, values: Tensor) -> None:
    for plane, shift in zip(planes, (0, planes[0].bits), strict=False):
        plane.write(blocks, values >> shift)


def _codes(bits: int, **rest: Any) -> Format:
    """A width that is no power of two takes two planes."""
    low = 1 << bits.bit_length() - 1
    high = [Plane(4 * low, bits - low, 4 * (bits - low))] if bits > low else []
    return Format((Plane(0, low, 4 * low), *high), **rest)


def _k_quant(bits: int, span: int, *subplanes: Plane, **rest: Any) -> Format:
    return _codes(bits, size=256, span=span, subplanes=subplanes, **rest)


_NIBBLES, _BYTES = (Plane(0, 4, 1),), (Plane(0, 8, 1),)

# Kernels know a format by its place in this table.
FORMATS = {
    "int4": Format(_NIBBLES, zero=8),
    "int8": Format(_BYTES, zero=128),
    "mxfp4": Format(_NIBBLES, table=(*E2M1, *(-size for size in E2M1))),
    "uint2": _codes(2, second="zero"),
    "uint3": _codes(3, second="zero"),
    "uint4": Format(_NIBBLES, second="zero"),
    "uint8": Format(_BYTES, second="zero"),
    "Q4_1": _codes(4, second="addend"),
    "Q5_0": _codes(5, zero=16),
    "Q5_1": _codes(5, second="addend"),
    "IQ4_NL": _codes(4, table=_NONLINEAR),
    "IQ4_XS": _k_quant(4, 32, Plane(4, 4, 1), Plane(2, 2, 1), subzero=32, table=_NONLINEAR),
    "Q2_K": _k_quant(2, 16, Plane(0, 4, 16), second="minimum"),
    "Q3_K": _k_quant(3, 16, Plane(0, 4, 8), Plane(8, 2, 4), subzero=32, zero=4),
    "Q4_K": _k_quant(4, 32, SixBits(0, 6, 4), second="minimum"),
    "Q5_K": _k_quant(5, 32, SixBits(0, 6, 4), second="minimum"),
    "Q6_K": _k_quant(6, 16, Plane(0, 8, 1), zero=32),
}
# The ops recognise these three by their tensors, and take the others' names as `format`.
SYMMETRIC = "int4", "int8", "mxfp4"
GGUF_NAMED = tuple(name for name in FORMATS if name.isupper())  # each is the GGUF type of its name
