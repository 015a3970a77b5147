"""int8 and int4 weights [N, K], with a scale for each group of a row. The layout is private.

A row's codes, each plus half their range, fill int32 words from the low bits up, as they do on
disk. Then tiles of 16 rows are transposed, so that a vector holds the same word of each:

    codes [N / 16, K / 32, bits, 16]    scales [N / 16, K / group_size, 16]

All counts round up. What lies past the weight's edges is finite, and otherwise of no account.
"""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from boostr.ops.arguments import Dims, check_count, check_dtype
from boostr.ops.registry import op
from boostr.ops.samples import Sample, normal, sliced

TILE, CHUNK = 16, 32  # the same as in csrc/simd/codes.h


def bands(shape: Sequence[int], size: int, unit: int = TILE) -> list[slice]:
    """Runs of a matrix's rows, of about `size` values, that start at multiples of `unit`."""
    height = max(size // shape[1] // unit, 1) * unit
    return [slice(first, min(first + height, shape[0])) for first in range(0, shape[0], height)]


def covering(rows: slice, unit: int = TILE) -> slice:
    """The tiles, or other units, that a band lies in."""
    return slice(rows.start // unit, -(-rows.stop // unit))


def packed(codes: Tensor, bits: int) -> Tensor:
    """Signed codes [N, K] as int32 words [N, K * bits / 32]."""
    stored = codes.to(torch.int8).view(torch.uint8) + (1 << bits - 1)
    stored = F.pad(stored, (0, -codes.shape[1] % (32 // bits)))
    if bits == 4:
        stored = torch.add(stored[:, ::2], stored[:, 1::2], alpha=16)
    return stored.contiguous().view(torch.int32)


def tiled(rows: Tensor, multiple: int = 1) -> Tensor:
    """[N, W] as [N / 16, W, 16], with W rounded up to a multiple."""
    rows = F.pad(rows, (0, -rows.shape[1] % multiple, 0, -len(rows) % TILE))
    return torch.unflatten(rows, 0, (-1, TILE)).transpose(1, 2)


def untiled(tiles: Tensor) -> Tensor:
    return tiles.flatten(1, -2).transpose(1, 2).flatten(0, 1)


def dequantized(words: Tensor, scales: Tensor, bits: int, group_size: int, width: int) -> Tensor:
    """Rows of words and of scales, as fp32 [rows, width]."""
    stored = words.contiguous().view(-1).view(torch.uint8).view(len(words), 4 * words.shape[1])
    if bits == 4:
        stored = torch.stack([stored & 15, stored >> 4], -1).flatten(1)
    spread = scales.detach().float().repeat_interleave(min(group_size, width), 1)
    return (stored[:, :width].float() - (1 << bits - 1)) * spread[:, :width]


def checked_weight(
    codes: Tensor, scales: Tensor, shape: tuple[int, int], group_size: int, stack: str = ""
) -> Dims:
    check_count("group_size", group_size)
    outputs, width = shape
    counts = {"T": -(-outputs // TILE), "C": -(-width // CHUNK), "G": -(-width // group_size)}
    dims = Dims(N=outputs, K=width, L=TILE, **counts)
    dims.integers("codes", codes, stack + "TCWL")
    dims.floats("scales", scales, stack + "TGL")
    return dims


def _validate_linear(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    *,
    shape: tuple[int, int],
    group_size: int,
) -> None:
    dims = checked_weight(codes, scales, shape, group_size)
    dims.floats("x", x, "*K")
    dims.optional_floats("bias", bias, "N")
    check_dtype("bias", bias, x.dtype)


def _validate_embedding(
    ids: Tensor, codes: Tensor, scales: Tensor, *, shape: tuple[int, int], group_size: int
) -> None:
    checked_weight(codes, scales, shape, group_size).ids("ids", ids, shape[0])


def random_weight(outputs: int, width: int, bits: int, group_size: int) -> tuple[Tensor, Tensor]:
    codes = torch.randint(-(1 << bits - 1), 1 << bits - 1, (outputs, width))
    scales = torch.randn(outputs, -(-width // group_size)) * 2 ** (2 - bits) * width**-0.5
    words = tiled(packed(codes, bits), bits).unflatten(1, (-1, bits))
    return words.contiguous(), tiled(scales.half() if width % 2 else scales).contiguous()


def roundable(dtype: torch.dtype, rows: int, width: int) -> Tensor:
    """Values that a kernel's rounding keeps as they are, so that the usual tolerance holds."""
    codes = torch.randint(-63, 64, (1, rows, -(-width // CHUNK), CHUNK))
    codes[..., 0], codes[..., 1] = 127, -codes[..., 1].abs()
    values = codes * 2.0 ** torch.randint(-8, -5, (*codes.shape[:-1], 1))
    return sliced(dtype, 1, rows, width).copy_(values.flatten(2)[..., :width])


def _linear_samples(dtype: torch.dtype) -> Iterator[Sample]:
    sizes = [(1, 576, 193, 32), (1, 1, 1, 32), (2, 33, 7, 32), (3, 101, 150, 64), (5, 200, 67, 999)]
    sizes += [(8, 96, 35, 32), (13, 95, 16, 32), (4, 50, 40, 12), (37, 301, 291, 128)]
    sizes += [(70, 64, 21, 32)]
    for rows, width, outputs, group_size in sizes:
        for bits in 4, 8:
            bias = normal(dtype, outputs) if (rows + bits // 4) % 2 else None
            x, weight = (
                roundable(dtype, rows, width),
                random_weight(outputs, width, bits, group_size),
            )
            layout = {"shape": (outputs, width), "group_size": group_size}
            yield Sample(x, *weight, bias, **layout, precise=width % 2 == 1)


def _embedding_samples(dtype: torch.dtype) -> Iterator[Sample]:
    for bits, group_size in (8, 32), (4, 20):
        ids, table = torch.randint(37, (2, 9)), random_weight(37, 75, bits, group_size)
        yield Sample(ids, *table, shape=(37, 75), group_size=group_size, dtype=dtype)


@op(samples=_linear_samples, validate=_validate_linear)
def int_linear(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    *,
    shape: tuple[int, int],
    group_size: int,
    precise: bool = False,
) -> Tensor:
    """`linear` with the weight codes * scales, which takes no gradient.

    A kernel may first round each 32 values of x to 8 bits. The step is their largest magnitude over
    127, where the sum of values 2i and 2i + 1 may count as one. For int8 weights, `precise` asks
    for 16 bits or more.
    """
    words, rows = untiled(codes)[: shape[0]], untiled(scales)[: shape[0]]
    weight = dequantized(words, rows, codes.shape[2], group_size, shape[1])
    return F.linear(x, weight.to(x.dtype), bias)


@op(samples=_embedding_samples, validate=_validate_embedding)
def int_embedding(
    ids: Tensor,
    codes: Tensor,
    scales: Tensor,
    *,
    shape: tuple[int, int],
    group_size: int,
    dtype: torch.dtype,
) -> Tensor:
    """Rows of codes * scales."""
    tiles, lanes = ids.flatten() // TILE, ids.flatten() % TILE
    words, rows = codes.flatten(1, 2)[tiles, :, lanes], scales[tiles, :, lanes]
    values = dequantized(words, rows, codes.shape[2], group_size, shape[1])
    return values.to(dtype).view(*ids.shape, shape[1])
