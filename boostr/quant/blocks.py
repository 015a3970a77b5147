"""Move the blocks of GGUF's quantised types into a weight and back out, without changing a bit.

A block is one or two fp16 floats (in MXFP4, an exponent byte) and a body of integers. The floats go
to the weight's scales, and the body to its words. `ops/formats.py` says what the bits mean.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from boostr.ops import integer
from boostr.ops.formats import (
    FORMATS,
    GGUF_NAMED,
    LARGEST_EXPONENT,
    Plane,
    read_planes,
    write_planes,
)
from boostr.quant.schemes import MXFP4, Scheme
from boostr.quant.weights import IntWeight, QuantizedWeight
from boostr.runtime.tiling import tile_blocks

SCHEMES = {  # by the name of the GGUF type
    "Q4_0": Scheme("int4", (1, 32)),
    "Q8_0": Scheme("int8", (1, 32)),
    "MXFP4": MXFP4,
    **{name: Scheme(name, (1, FORMATS[name].size)) for name in GGUF_NAMED},
}
_FLOATS_LAST = "Q2_K", "Q3_K", "Q6_K"
# Where a file's body has its codes and its header, in bytes. A body is padded in front to words.
_IN_FILE = {
    **dict.fromkeys(("int4", "mxfp4", "Q4_1", "IQ4_NL"), ((Plane(0, 4, 16),), 0)),
    **dict.fromkeys(("Q5_0", "Q5_1"), ((Plane(4, 4, 16), Plane(0, 1, 1)), 0)),
    "int8": ((Plane(0, 8, 1),), 0),
    "IQ4_XS": ((Plane(8, 4, 16),), 0),
    "Q2_K": ((Plane(16, 2, 32),), 0),
    "Q3_K": ((Plane(32, 2, 32), Plane(0, 1, 32)), 96),
    "Q4_K": ((Plane(12, 4, 32),), 0),
    "Q5_K": ((Plane(44, 4, 32), Plane(12, 1, 32)), 0),
    "Q6_K": ((Plane(0, 4, 64), Plane(128, 2, 32)), 192),
}
_BAND = 1 << 22  # values; their bytes stay in cache between being read and being tiled


def bands(weight: QuantizedWeight) -> list[slice]:
    """Cut a matrix's rows into the bands in which `write_blocks` fills it fastest."""
    return integer.bands(weight.shape, _BAND)


def write_blocks(weight: QuantizedWeight, rows: slice, raw: Tensor) -> None:
    """Fill a band of a matrix from a file's bytes [rows, row size].

    Raises ValueError if a scale is not finite.
    """
    name, held = weight.scheme.format, FORMATS[weight.scheme.format]
    blocks = raw.view(len(raw), weight.shape[1] // held.size, -1)
    if weight.scales.dtype == weight.scheme.scale_dtype:
        codes, scales = (tiles[integer.covering(rows)] for tiles in (weight.codes, weight.scales))
        if tile_blocks(codes, scales, blocks, _moves(name), name in _FLOATS_LAST, name == "int8"):
            return
    size = held.floats * weight.scheme.scale_dtype.itemsize
    if name in _FLOATS_LAST:
        body, floats = blocks[..., :-size], blocks[..., -size:]
    else:
        floats, body = blocks[..., :size], blocks[..., size:]
    stored = _bytes(floats).view(len(raw), -1)
    scales = stored.view(weight.scheme.scale_dtype)
    if stored.max() > LARGEST_EXPONENT if name == "mxfp4" else not scales.isfinite().all():
        raise ValueError("it holds a scale that is not finite")
    body = _from_file(name, F.pad(body, (-body.shape[2] % 4, 0)))
    weight.write_codes(rows, (body ^ 0x80 if name == "int8" else body).flatten(1).view(torch.int32))
    weight.write_scales(rows, scales)


def read_blocks(weight: QuantizedWeight, rows: slice) -> Tensor:
    """Undo `write_blocks`, for a matrix whose scheme is in `SCHEMES`, with its `scale_dtype`."""
    assert isinstance(weight, IntWeight)
    name, held = weight.scheme.format, FORMATS[weight.scheme.format]
    shape = rows.stop - rows.start, weight.shape[1] // held.size, -1
    body, floats = (_bytes(t).view(shape) for t in weight.stored(rows))
    body = _to_file(name, body)
    body = body ^ 0x80 if name == "int8" else body[..., 2:] if name == "IQ4_XS" else body
    return torch.cat([body, floats] if name in _FLOATS_LAST else [floats, body], -1).flatten(1)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def _from_file(name: str, body: Tensor) -> Tensor:
    """Reorder the bits of bodies [..., bytes] into those of blocks in memory."""
    held, (planes, first) = FORMATS[name], _IN_FILE[name]
    blocks = body.new_zeros(body.shape)
    blocks[..., : held.header] = body[..., first : first + held.header]
    codes = torch.unflatten(read_planes(planes, body, held.size), -1, (-1, 32))
    write_planes(held.planes, held.chunks(blocks), codes)
    return blocks


def _to_file(name: str, blocks: Tensor) -> Tensor:
    held, (planes, first) = FORMATS[name], _IN_FILE[name]
    body = blocks.new_zeros(blocks.shape)
    body[..., first : first + held.header] = blocks[..., : held.header]
    write_planes(planes, body, read_planes(held.planes, held.chunks(blocks), 32).flatten(-2))
    return body


@cache
def _moves(name: str) -> Tensor:
    """Return `_from_file` as the moves of `tile_blocks`, found by following each bit through it."""
    bits = torch.arange(32 * FORMATS[name].words, device="cpu")
    lone = torch.zeros(len(bits), len(bits) // 8, dtype=torch.uint8, device="cpu")
    lone[bits, bits // 8] = (1 << bits % 8).to(torch.uint8)
    values, places = _from_file(name, lone).max(1)
    masks: dict[tuple[int, int, int], int] = {}
    for source, (value, place) in enumerate(zip(values.tolist(), places.tolist(), strict=True)):
        target = 8 * place + value.bit_length() - 1
        move = target // 32, source // 32, (target - source) % 32
        masks[move] = masks.get(move, 0) | 1 << target % 32
    return torch.tensor([[*move, mask] for move, mask in sorted(masks.items())], device="cpu")
