"""Integer weights with zero points or activation order, whose codes are streams of bits.

A stream fills int32 words from the low bits up, and a three-bit code may straddle two. Here the
streams run down the columns of a tensor, so that each operation is over whole rows of words.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from boostr.checkpoint.quantized import StoredQuantized
from boostr.checkpoint.slices import Ranges, scaled
from boostr.checkpoint.tensors import StoredTensor
from boostr.ops.formats import FORMATS, Fields, Plane
from boostr.ops.integer import bands
from boostr.quant.weights import QuantizedWeight

_BAND = 1 << 19  # codes that are unpacked at once: enough for long rows, few enough for the cache


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def from_streams(words: Tensor, bits: int, index: Tensor) -> Tensor:
    """Return the int32 codes [K, n] at the places `index` [K] in each stream of words [W, n]."""
    first, shift = index * bits // 32, (index * bits % 32).int()[:, None]
    codes = words.index_select(0, first).bitwise_right_shift_(shift)
    if 32 % bits:
        cut = (shift[:, 0] + bits > 32).nonzero()[:, 0]
        low = 32 - shift[cut]  # the number of a code's bits that are in its first word
        codes[cut] = codes[cut] & (1 << low) - 1 | words[first[cut] + 1] << low
    return codes.bitwise_and_((1 << bits) - 1)


def to_streams(codes: Tensor, bits: int) -> Tensor:
    """Undo `from_streams`, for int32 codes [K, n] in order."""
    count, period = len(codes), math.lcm(32, bits) // bits
    codes = F.pad(codes, (0, 0, 0, -count % period)) if count % period else codes
    words = codes.new_zeros(len(codes) // period, period * bits // 32, codes.shape[1])
    for place in range(period):
        word, shift = divmod(place * bits, 32)
        words[:, word].bitwise_or_(codes[place::period] << shift)
        if shift + bits > 32:
            words[:, word + 1].bitwise_or_(codes[place::period] >> 32 - shift)
    return words.flatten(0, 1)[: words_for(count, bits)]


@dataclass(frozen=True, kw_only=True)
class StoredPacked(StoredQuantized):
    """A weight as compressed-tensors stores it. Subclasses read the layouts of other tools.

    Its `tensors` are words [N, K * bits / 32] or int8 codes, and scales [N, G]. Its `zeros` are
    words [N * bits / 32, G] or int8. Without them, the zero point is the middle code.
    """

    is_sorted: bool = True  # whether the stored columns are already in the `order`

    def with_groups(self, groups: StoredTensor) -> Self:
        """Order the columns by `groups`, a `g_idx` that names the group of each."""
        width, size = self.shape[-1], self.scheme.block(self.shape[-2:])[1]
        if groups.shape != (*self.shape[:-2], width) or groups.dtype.is_floating_point:
            raise groups.error(f"must hold an integer for each of {width} columns")
        given = groups.read().long()
        in_order = (torch.arange(width, device="cpu") // size).expand(given.shape)
        if torch.equal(given, in_order) or (given == -1).all():  # -1 stands for "not set"
            return self
        found, order = given.sort(stable=True)
        if not torch.equal(found, in_order):
            raise groups.error(f"does not put {size} columns in each group, as the config says")
        return replace(self.with_order(order), is_sorted=False)

    def unit(self, dim: int) -> int:
        return super().unit(dim) if dim else 32  # so many rows' zero points fill whole words

    def _cut_zeros(self, zeros: StoredTensor, dim: int, ranges: Ranges) -> StoredTensor:
        if zeros.dtype != torch.int32:
            return self._cut_grid(zeros, dim, ranges)
        if dim == 0:
            return zeros.cut(0, scaled(ranges, self.scheme.bits, 32))
        group = self.scheme.block(self.shape)[1]
        return zeros if zeros.shape[1] == 1 else zeros.cut(1, scaled(ranges, 1, group))

    def read_words(self) -> Tensor:
        """Return a stream for each row of the weight, as [K * bits / 32, N]."""
        codes, bits = self.tensors[0].read().t(), self.scheme.bits
        if codes.dtype == torch.int8:
            return to_streams(self.checked_codes(codes).int() + (1 << bits - 1), bits)
        return codes

    def read_zeros(self, zeros: StoredTensor) -> Tensor:
        """Return unsigned zero points that broadcast to [N, G]."""
        bits, rows = self.scheme.bits, torch.arange(self.shape[0], device="cpu")
        if zeros.dtype == torch.int32:
            return from_streams(zeros.read(), bits, rows)
        signed = self.checked_codes(zeros.read()).view(self.scheme.grid(self.shape))
        return signed.int() + (1 << bits - 1)

    def read_weight(self, weight: QuantizedWeight) -> None:
        held, bits = FORMATS[self.scheme.format], self.scheme.bits
        floats = self.read_scales().expand(weight.scheme.grid(self.shape))
        if held.second:
            zeros = self.read_zeros(self.zeros) if self.zeros else torch.tensor(1 << bits - 1)
            floats = torch.stack([floats, zeros.to(floats).expand(floats.shape)], -1).flatten(1)
        weight.write_scales(slice(0, self.shape[0]), floats)

        index = torch.arange(self.shape[1], device="cpu")
        index = self.order.read().long() if self.order and not self.is_sorted else index
        words, is_stream = self.read_words(), held.planes == (Plane(0, bits, 1),)
        for rows in bands(self.shape, _BAND):
            if is_stream and self.is_sorted:
                weight.write_codes(rows, words[:, rows].t())
                continue
            codes = from_streams(words[:, rows].contiguous(), bits, index)
            band = to_streams(codes, bits).t() if is_stream else held.pack(Fields(codes.t()))
            weight.write_codes(rows, band)
