"""Products of each head with its own rows of a quantised weight. `ops/heads.py` has the shapes.

Tiles are dequantised on their way to the tensor cores. Float weights need no kernel, since their
reference is one batched product in cuBLAS.
"""

import triton
import triton.language as tl
from torch import Tensor

from boostr.ops.cuda.language import at, dot
from boostr.ops.cuda.launch import blocks, lacks_tensor_cores, launch, view
from boostr.ops.cuda.weights import Weight, dequantized
from boostr.ops.heads import Rows


def project(x: Tensor, weight: Weight, rows: Rows, transposed: bool) -> Tensor:
    (tokens, heads, _), (outputs, width), used = x.shape, weight.shape, rows[1] - rows[0]
    out = x.new_empty(tokens, heads, width if transposed else used)
    small = x.itemsize == 4 or lacks_tensor_cores(x.device) or weight.needs_small_tiles
    tile = {"TOKENS": 16 if small or tokens <= 16 else 64, "ROWS": 32}
    tile["COLUMNS"] = 64 if small else 128
    tiles = blocks(width, tile["COLUMNS"]) if transposed else blocks(used, tile["ROWS"])
    launch(
        _project, (blocks(tokens, tile["TOKENS"]) * heads, tiles), view(out), view(x),
        weight.stored, weight.stored_scales, tokens, heads, outputs // heads, rows[0], used,
        width, weight.block[0], TRANSPOSED=transposed, **tile, **weight.constants(),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens", "heads", "each", "start", "height"])
def _project(
    out: tl.tuple,
    x: tl.tuple,
    values: tl.tensor,
    scales: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    each: tl.tensor,
    start: tl.tensor,
    used: tl.tensor,
    width: tl.tensor,
    height: tl.tensor,
    TRANSPOSED: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr,
    SPAN: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    """A head has `each` rows, and uses `used` from `start` on. TRANSPOSED sums over those rows."""
    OUTPUTS: tl.constexpr = COLUMNS if TRANSPOSED else ROWS
    INPUTS: tl.constexpr = ROWS if TRANSPOSED else COLUMNS
    head, own = tl.program_id(0) % heads, tl.program_id(1) * OUTPUTS
    token = tl.program_id(0) // heads * TOKENS + tl.arange(0, TOKENS)[None, :]
    count = used if TRANSPOSED else width
    sums = tl.zeros([OUTPUTS, TOKENS], tl.float32)
    for first in range(0, count, INPUTS):
        index = first + tl.arange(0, INPUTS)[:, None]
        inputs = tl.load(at(x, (token, head, index)), (token < tokens) & (index < count), other=0.0)
        row = (first if TRANSPOSED else own) + tl.arange(0, ROWS)[:, None]
        tile = dequantized(
            values, scales, head * each + start + row, row < used, own if TRANSPOSED else first,
            width, height, COLUMNS, FORMAT, SPAN, NATIVE,
        ).to(inputs.dtype)  # fmt: skip
        sums = dot(tl.trans(tile) if TRANSPOSED else tile, inputs, sums)
    output = own + tl.arange(0, OUTPUTS)[:, None]
    stored = (token < tokens) & (output < (width if TRANSPOSED else used))
    tl.store(at(out, (token, head, output)), sums, stored)
