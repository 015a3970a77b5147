"""The tensors of GPTQ and AWQ checkpoints. A weight [N, K] with G groups in a row is stored as:

      qweight             qzeros              scales   g_idx, if any
GPTQ  [K * bits / 32, N]  [G, N * bits / 32]  [G, N]   [K]
AWQ   [K, N / 8]          [G, N / 8]          [G, N]
"""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from boostr.checkpoint.gptq_config import Packing
from boostr.checkpoint.packed import StoredPacked, from_streams, words_for
from boostr.checkpoint.quantization_config import KEY, Group, integer_scheme
from boostr.checkpoint.quantized import SCALE_DTYPES
from boostr.checkpoint.slices import Ranges, scaled
from boostr.checkpoint.tensors import StoredTensor, Tensors, TransposedTensor
from boostr.ops.integer import bands

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of a word that holds each of its eight rows
_BAND = 1 << 17  # words that are transposed at once, which fit in cache


@dataclass(frozen=True, kw_only=True)
class StoredGptq(StoredPacked):
    packing: Packing

    def _cut_codes(self, codes: StoredTensor, dim: int, ranges: Ranges) -> StoredTensor:
        is_packed = dim == (self.packing != "awq")
        return codes.cut(1 - dim, scaled(ranges, self.scheme.bits, 32) if is_packed else ranges)

    def _cut_zeros(self, zeros: StoredTensor, dim: int, ranges: Ranges) -> StoredTensor:
        cut = super()._cut_zeros(TransposedTensor.of(zeros), dim, ranges)
        return cut.parts()[0]

    def read_words(self) -> Tensor:
        if self.packing != "awq":
            return self.tensors[0].read()
        words = torch.empty(self.tensors[0].shape, dtype=torch.int32, device="cpu")
        self.tensors[0].read_into(words)  # `read` may return memory that must not change
        return _from_awq(words)

    def read_zeros(self, zeros: StoredTensor) -> Tensor:
        bits, words = self.scheme.bits, zeros.read().t()
        rows, largest = torch.arange(self.shape[0], device="cpu"), (1 << bits) - 1
        if self.packing == "awq":
            rows = rows.view(-1, 8)[:, _AWQ_PLACES].flatten()
        elif self.packing == "gptqmodel":
            words = words + 0xFFFFFFFF // largest  # a one in each code, which may carry
        values = from_streams(words, bits, rows)
        return values + 1 & largest if self.packing == "gptq" else values


def _from_awq(words: Tensor) -> Tensor:
    """Turn AWQ's words [K, N / 8] into GPTQ's [K / 8, N], in the same memory.

    Eight words down a column are a square of nibbles, which three rounds of swaps transpose.
    """
    words = F.pad(words, (0, 0, 0, -len(words) % 8)) if len(words) % 8 else words
    across = words.shape[1]
    for rows in bands(words.shape, _BAND, 8):
        band = words[rows]
        for step, mask in (4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F):
            upper, lower = band.view(-1, 2, step * across).unbind(1)
            changes = (upper >> 4 * step).bitwise_xor_(lower).bitwise_and_(mask)
            lower ^= changes
            upper ^= changes << 4 * step
        squares = band.view(-1, 8, across)[:, _AWQ_PLACES]
        band.view(-1, across, 8).copy_(squares.mT)
    return words.view(-1, 8 * across)


def pop_weight(module: str, left: Tensors, groups: list[Group]) -> StoredGptq:
    """Remove a module's tensors from `left`, and find the scheme that their shapes fit."""
    codes = left.pop(f"{module}.qweight")
    scales, zeros, g_idx = (left.pop(f"{module}.{n}", None) for n in ("scales", "qzeros", "g_idx"))
    if not any(group.packing for group in groups):
        raise codes.error(f"is from GPTQ or AWQ, but the config has no {KEY} for those methods")
    if scales is None:
        raise codes.error(f"holds codes, but its {module}.scales is missing")
    for stored in filter(None, (codes, zeros, scales)):
        dtypes = SCALE_DTYPES if stored is scales else (torch.int32,)
        if stored.dtype not in dtypes or len(stored.shape) != 2 or not stored.numel:
            kind = "floats" if stored is scales else "int32"
            raise stored.error(f"is {stored.dtype} {list(stored.shape)}, not a matrix of {kind}")

    fits = {g: found for g in groups if (found := _fitted(g, codes, scales, zeros, g_idx))}
    if len({found.scheme for found in fits.values()}) != 1:
        tensors = filter(None, (zeros, scales, g_idx))
        others = ", ".join(f"{t.name.rpartition('.')[2]} {list(t.shape)}" for t in tensors)
        raise codes.error(
            f"({list(codes.shape)}, with {others}) fits {'more than one' if fits else 'no'} scheme "
            f"in the config's {KEY}. Check that config.json belongs to these weights"
        )
    weight = next(iter(fits.values()))
    if not g_idx and scales.shape[0] > 1 and all(group.is_ordered for group in fits):
        raise codes.error(f"is in activation order, but its {module}.g_idx is missing")
    weight = weight.with_groups(g_idx) if g_idx else weight
    if _is_symmetric(weight, {group.is_symmetric for group in fits}):
        scheme = integer_scheme(weight.scheme.bits, weight.scheme.granularity, symmetric=True)
        return replace(weight, scheme=scheme, zeros=None)
    if zeros is None:
        raise codes.error(f"is asymmetric, but its {module}.qzeros is missing")
    if weight.packing == "gptqmodel" and weight.scheme.bits == 3:
        raise zeros.error("has 3-bit zero points from a GPTQModel that packed them wrongly")
    return weight


def _fitted(
    group: Group,
    codes: StoredTensor,
    scales: StoredTensor,
    zeros: StoredTensor | None,
    g_idx: StoredTensor | None,
) -> StoredGptq | None:
    """Return the weight that the tensors are under this group's scheme, if their shapes fit it."""
    scheme, bits, (count, outputs) = group.scheme, group.scheme.bits, scales.shape
    if group.packing == "awq":
        width = codes.shape[0]
        is_packed = outputs == 8 * codes.shape[1]
    else:
        width = g_idx.numel if g_idx else codes.shape[0] * 32 // bits
        is_packed = codes.shape == (words_for(width, bits), outputs)
    has_zeros = zeros is None or zeros.shape == (count, words_for(outputs, bits))
    if not (group.packing and is_packed and has_zeros and scheme.grid((1, width))[1] == count):
        return None
    return StoredGptq(
        *(codes.name, codes.path, (outputs, width), codes.dtype),
        scheme=scheme if count > 1 else replace(scheme, granularity="row"),
        tensors=(codes, TransposedTensor.of(scales)),
        zeros=zeros,
        packing=group.packing,
    )


def _is_symmetric(weight: StoredGptq, claims: set[bool]) -> bool:
    """Return whether each zero point is the middle code. `claims` has the config's opinions."""
    if True not in claims or not weight.zeros:
        return claims == {True}
    words = weight.zeros.read()
    first = weight.read_zeros(replace(weight.zeros, values=words[:1]))
    is_uniform = bool((first == first[0]).all() and (words == words[0]).all())
    # If the config is sure, any one value will do, since some tools mislabel how they store it.
    return is_uniform and (claims == {True} or int(first[0]) == 1 << weight.scheme.bits - 1)
