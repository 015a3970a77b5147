"""Move the blocks of GGUF's quantised types into a weight and back out, without changing a bit.

A block is one or two fp16 floats (in MXFP4, an exponent byte) and a body of integers. The floats go
to the weight's scales, and the body to its words. `ops/formats.py` says what the bits mean.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from boostr.ops import integer
from boostr.ops.formats import FORMATS, Plane
from boostr.quant.schemes import MXFP4, Scheme
from boostr.quant.weights import IntWeight, QuantizedWeight
from boostr.runtime.tiling import tile_blocks

SCHEMES = {  # by the name of the GGUF type
    "Q4_0": Scheme("int4", (1, 32)),
    "Q8_0": Scheme("int8", (1, 32)),
    "MXFP4": MXFP4,
    **{name: Scheme(name, (1, held.size)) for name, held in FORMATS.items() if name.isupper()},
}
_FLOATS_LAST = "Q2_K", "Q3_K", "Q6_K"
_LARGEST_EXPONENT = 252  # beyond it, MXFP4's largest code overflows fp32; 255 is NaN
# The planes that a file orders differently from memory, where they are the formats' last.
_IN_FILE = {
    **dict.fromkeys(("int4", "mxfp4"), Plane(0, 4, 16)),
    **dict.fromkeys(("Q5_0", "Q5_1"), Plane(0, 1, 1)),
}
# The same changes, and int8's flipped sign bits, by their numbers in csrc/kernels/tile_blocks.cpp.
_CHANGES = {"int8": 1, "int4": 2, "mxfp4": 2, "Q5_0": 3, "Q5_1": 3}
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
        if tile_blocks(codes, scales, blocks, name in _FLOATS_LAST, _CHANGES.get(name, 0)):
            return
    size = held.floats * weight.scheme.scale_dtype.itemsize
    if name in _FLOATS_LAST:
        body, floats = blocks[..., :-size], blocks[..., -size:]
    else:
        floats, body = blocks[..., :size], blocks[..., size:]
    stored = _bytes(floats).view(len(raw), -1)
    scales = stored.view(weight.scheme.scale_dtype)
    if stored.max() > _LARGEST_EXPONENT if name == "mxfp4" else not scales.isfinite().all():
        raise ValueError("it holds a scale that is not finite")
    body = F.pad(body, (-body.shape[2] % 4, 0))  # a copy, in whole words
    if name in _IN_FILE:
        _move(body, _IN_FILE[name], held.planes[-1])
    weight.write_codes(rows, (body ^ 0x80 if name == "int8" else body).flatten(1).view(torch.int32))
    weight.write_scales(rows, scales)


def read_blocks(weight: QuantizedWeight, rows: slice) -> Tensor:
    """Undo `write_blocks`, for a matrix whose scheme is in `SCHEMES`, with its `scale_dtype`."""
    assert isinstance(weight, IntWeight)
    name, held = weight.scheme.format, FORMATS[weight.scheme.format]
    shape = rows.stop - rows.start, weight.shape[1] // held.size, -1
    body, floats = (_bytes(t).view(shape) for t in weight.stored(rows))
    if name in _IN_FILE:
        _move(body, held.planes[-1], _IN_FILE[name])
    body = body ^ 0x80 if name == "int8" else body[..., 2:] if name == "IQ4_XS" else body
    return torch.cat([body, floats] if name in _FLOATS_LAST else [floats, body], -1).flatten(1)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def _move(body: Tensor, source: Plane, target: Plane) -> None:
    """Reorder the bits of a block of 32 values in place."""
    values = source.read(body, 32)
    body[..., : 4 * source.bits] = 0
    target.write(body, values)
