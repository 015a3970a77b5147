"""Integer weights [N, K] in the formats of `formats.py`, and their private layout.

A row is blocks of int32 words, and a float or two for each group. In int8 and int4, a block is 32
codes, made unsigned by adding half their range and packed from the low bits up, as on disk. Tiles
of 16 rows are transposed, so that a vector holds one word of each row:

    codes [N / 16, K / block size, words, 16]    scales [N / 16, floats * K / group_size, 16]

All divisions round up. The padding past the weight's edges may hold any finite values.

Without a `format`, the number of words tells int8 from int4. MXFP4 is told by its scales, which are
powers of two in the dtype E8M0.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from boostr.ops.arguments import Dims, InvalidArgument, check_count, check_dtype
from boostr.ops.checking import normal, sliced
from boostr.ops.formats import FORMATS, SYMMETRIC
from boostr.ops.registry import Sample, op

TILE, CHUNK = 16, 32  # the same as in csrc/simd/formats.h
EXPONENTS = torch.float8_e8m0fnu  # 2 ** (byte - 127)


def bands(shape: Sequence[int], size: int, unit: int = TILE) -> list[slice]:
    """Cut a matrix's rows into slices of about `size` values that start at multiples of `unit`."""
    height = max(size // shape[1] // unit, 1) * unit
    return [slice(first, min(first + height, shape[0])) for first in range(0, shape[0], height)]


def covering(rows: slice, unit: int = TILE) -> slice:
    """Return the slice of tiles, or of other units of rows, that contains `rows`."""
    return slice(rows.start // unit, -(-rows.stop // unit))


def packed(codes: Tensor, bits: int) -> Tensor:
    """Pack signed codes [N, K] into int32 words [N, K * bits / 32]."""
    stored = codes.to(torch.int8).view(torch.uint8) + (1 << bits - 1)
    stored = F.pad(stored, (0, -codes.shape[1] % (32 // bits)))
    if bits == 4:
        stored = torch.add(stored[:, ::2], stored[:, 1::2], alpha=16)
    return stored.contiguous().view(torch.int32)


def tiled(rows: Tensor, multiple: int = 1) -> Tensor:
    """Rearrange [N, W] to [N / 16, W, 16], with W padded to a multiple of `multiple`."""
    margins = 0, -rows.shape[1] % multiple, 0, -len(rows) % TILE
    rows = F.pad(rows, margins) if any(margins) else rows
    return torch.unflatten(rows, 0, (-1, TILE)).transpose(1, 2)


def untiled(tiles: Tensor) -> Tensor:
    return tiles.flatten(1, -2).transpose(1, 2).flatten(0, 1)


def format_name(codes: Tensor, scales: Tensor, format: str | None) -> str:
    return format or ("mxfp4" if scales.dtype == EXPONENTS else f"int{codes.shape[-2]}")


def check_weight(codes: Tensor, scales: Tensor, layout: Mapping[str, Any], stack: str = "") -> Dims:
    """Check a weight against the `shape`, `group_size` and `format` in `layout`."""
    (outputs, width), group_size, name = layout["shape"], layout["group_size"], layout["format"]
    check_count("group_size", group_size)
    if name is not None and (name not in FORMATS or name in SYMMETRIC):
        raise InvalidArgument("format", f"None, or one of {[*FORMATS][len(SYMMETRIC) :]}", name)
    held = FORMATS[name or "int8"]
    counts = {"C": -(-width // held.size), "G": -(-width // group_size) * held.floats}
    dims = Dims(N=outputs, K=width, L=TILE, T=-(-outputs // TILE), **counts)
    dims.integers("codes", codes, stack + "TCWL")
    dims.floats("scales", scales, stack + "TGL")
    if scales.dtype == EXPONENTS and (
        name or dims["W"] != 4 or min(group_size, width) != min(CHUNK, width)
    ):
        raise InvalidArgument("scales", "exponents only for MXFP4: 4 bits in groups of 32", None)
    if dims["W"] not in ([held.words] if name else [4, 8]):
        raise InvalidArgument("codes", f"the words of {name or 'int4 or int8'}", list(codes.shape))
    if held.subplanes and (group_size != held.size or width % held.size):
        raise InvalidArgument("group_size", f"{held.size}, and a divisor of the width", group_size)
    if held.subplanes:
        check_dtype("scales", scales, torch.float16)
    return dims


def validate_linear(
    x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, **options: Any
) -> Dims:
    dims = check_weight(codes, scales, options)
    dims.floats("x", x, "*K")
    dims.optional_floats("bias", bias, "N")
    check_dtype("bias", bias, x.dtype)
    return dims


def _validate_embedding(ids: Tensor, codes: Tensor, scales: Tensor, **options: Any) -> None:
    check_weight(codes, scales, options).ids("ids", ids, options["shape"][0])


def random_weight(outputs: int, width: int, bits: int, group_size: int) -> tuple[Tensor, Tensor]:
    codes = torch.randint(-(1 << bits - 1), 1 << bits - 1, (outputs, width))
    scales = torch.randn(outputs, -(-width // group_size)) * 2 ** (2 - bits) * width**-0.5
    words = tiled(packed(codes, bits), bits).unflatten(1, (-1, bits))
    return words.contiguous(), tiled(scales.half() if width % 2 else scales).contiguous()


def random_format(name: str, shape: tuple[int, int], group_size: int) -> tuple[Tensor, Tensor]:
    """Return the codes and scales of a weight whose values are about 1 / sqrt(K)."""
    held, (outputs, width) = FORMATS[name], shape
    words = torch.randint(-(2**31), 2**31, (outputs, -(-width // held.size) * held.words)).int()
    top = max(held.table or [2**held.bits])
    floats = torch.randn(outputs, -(-width // group_size), held.floats)
    floats *= torch.tensor([2 / top, 1][: held.floats]) * 2**-held.subbits * width**-0.5
    if held.second == "zero":
        floats[..., 1] = torch.randint(2**held.bits, floats.shape[:2])
    scales = tiled(
        floats.flatten(1).to(torch.float16 if outputs % 2 or held.subplanes else torch.float32)
    )
    if name == "mxfp4":
        scales = torch.randint(120, 124, scales.shape).to(torch.uint8).view(EXPONENTS)
    return tiled(words).unflatten(1, (-1, held.words)).contiguous(), scales.contiguous()


def format_layouts(outputs: int, width: int) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each format with the keywords of a weight, widened to whole blocks for K-quants."""
    for name, held in FORMATS.items():
        shape = outputs, width + -width % held.size if held.subplanes else width
        size = 96 if held.second == "zero" else held.size
        yield (
            name,
            {"shape": shape, "group_size": size, "format": None if name in SYMMETRIC else name},
        )


def roundable(dtype: torch.dtype, rows: int, width: int, format: str = "int8") -> Tensor:
    """Return inputs that a format's rounding leaves unchanged, so the usual tolerance holds."""
    codes = torch.randint(-56, 57, (1, rows, -(-width // CHUNK), CHUNK))
    codes[..., 0], codes[..., 1] = FORMATS[format].input_steps, -codes[..., 1].abs()
    values = codes * 2.0 ** torch.randint(-8, -5, (*codes.shape[:-1], 1))
    return sliced(dtype, 1, rows, width).copy_(values.flatten(2)[..., :width])


def _linear_samples(dtype: torch.dtype) -> Iterator[Sample]:
    sizes = [(1, 576, 193, 32), (1, 1, 1, 32), (2, 33, 7, 32), (3, 101, 150, 64), (5, 200, 67, 999)]
    sizes += [(8, 96, 35, 32), (13, 95, 16, 32), (4, 50, 40, 12), (37, 301, 291, 128)]
    sizes += [(70, 64, 21, 32)]
    for rows, width, outputs, group_size in sizes:
        for bits in 4, 8:
            bias = normal(dtype, outputs) if (rows + bits // 4) % 2 else None
            x = roundable(dtype, rows, width, f"int{bits}")
            weight = random_weight(outputs, width, bits, group_size)
            layout: dict[str, Any] = {"shape": (outputs, width), "group_size": group_size}
            yield Sample(x, *weight, bias, **layout, precise=width % 2 == 1)
    for rows, width, outputs in (1, 75, 13), (2, 352, 70), (15, 267, 21):
        for name, layout in format_layouts(outputs, width):
            x = roundable(dtype, rows, layout["shape"][1], name)
            weight = random_format(name, layout["shape"], layout["group_size"])
            yield Sample(x, *weight, normal(dtype, outputs), **layout)


def _embedding_samples(dtype: torch.dtype) -> Iterator[Sample]:
    ids = torch.randint(37, (2, 9))
    yield Sample(ids, *random_weight(37, 75, 4, 20), shape=(37, 75), group_size=20, dtype=dtype)
    for name, layout in format_layouts(37, 267):
        table = random_format(name, layout["shape"], layout["group_size"])
        yield Sample(ids, *table, **layout, dtype=dtype)


@op(samples=_linear_samples, validate=validate_linear)
def int_linear(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    *,
    shape: tuple[int, int],
    group_size: int,
    precise: bool = False,
    format: str | None = None,
) -> Tensor:
    """Compute `linear` with the weight codes * scales, which gets no gradient.

    A kernel may first round each 32 values of x to 8 bits. The step is their largest magnitude
    divided by the format's `input_steps`, 112 to 127. With levels of 8 bits, the sum of values 2i
    and 2i + 1 may also count as a magnitude. For int8 weights, `precise` asks for 16 bits or more.
    """
    words, rows = untiled(codes)[: shape[0]], untiled(scales)[: shape[0]]
    held = FORMATS[format_name(codes, scales, format)]
    weight = held.dequantize(words, rows, group_size, shape[1])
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
    format: str | None = None,
) -> Tensor:
    """Look up the rows `ids` of the table codes * scales, in `dtype`."""
    tiles, lanes = ids.flatten() // TILE, ids.flatten() % TILE
    words, rows = codes.flatten(1, 2)[tiles, :, lanes], scales[tiles, :, lanes]
    held = FORMATS[format_name(codes, scales, format)]
    values = held.dequantize(words, rows, group_size, shape[1])
    return values.to(dtype).view(*ids.shape, shape[1])
