"""One token of the scan. `ops/ssd.py` has the shapes."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from boostr.ops.autograd import modified
from boostr.ops.cuda.language import at, limited, prefetch, read, touch, wait
from boostr.ops.cuda.launch import blocks, launch, view
from boostr.ops.cuda.ssd import unlimited_steps

MAX_DEPTH = 512
_VALUES = 8192  # of the state, per program


def step(*args: Tensor, logarithm: bool = False, **options: Any) -> Tensor:
    """Run `ssd_step`. With `logarithm`, `a` holds log(-a), as checkpoints store it."""
    x, dt, a, b, c, state = args
    others = options["d"], options["dt_bias"], options["mask"]
    batch, heads, width, depth = state.shape
    y, columns = x.new_empty(x.shape), 128 if depth <= 128 else MAX_DEPTH
    rows = _VALUES // columns
    launch(
        _step, (batch * heads, blocks(width, rows)),
        *map(view, (y, modified(state), x, dt, a, b, c, *others)),
        heads, heads // b.shape[1], width, depth, *map(float, options["dt_limit"]),
        SOFTPLUS=bool(options["dt_softplus"]), LOGARITHM=logarithm,
        DENSE=state.is_contiguous(), ROWS=rows, COLUMNS=columns, num_warps=8,
    )  # fmt: skip
    return y


@triton.jit
def _step(
    y: tl.tuple,
    state: tl.tuple,
    x: tl.tuple,
    dt: tl.tuple,
    a: tl.tuple,
    b: tl.tuple,
    c: tl.tuple,
    d: tl.tuple,
    bias: tl.tuple,
    mask: tl.tuple,
    heads: tl.tensor,
    sharing: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    SOFTPLUS: tl.constexpr,
    LOGARITHM: tl.constexpr,
    DENSE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    batch, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    first = tl.program_id(1) * ROWS
    if DENSE:
        prefetch(at(state, (batch, head, first)), tl.minimum(ROWS, width - first) * depth, HOPPER)
    touch(a, (head,), True, HOPPER)
    touch(d, (head,), True, HOPPER)
    touch(bias, (head,), True, HOPPER)
    wait(HOPPER)
    p, n = first + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    live = (p < width) & (n < depth)
    old = read(state, (batch, head, p, n), live)
    inputs = read(x, (batch, head, p), p < width)
    keys = read(b, (batch, head // sharing, n), n < depth)
    queries = read(c, (batch, head // sharing, n), n < depth)
    rate = tl.load(at(a, (head,))).to(tl.float32)
    raw = tl.load(at(dt, (batch, head))).to(tl.float32)
    skip = 0.0 if d is None else tl.load(at(d, (head,))).to(tl.float32)
    if bias is not None:
        raw += tl.load(at(bias, (head,))).to(tl.float32)
    size = limited(unlimited_steps(raw, SOFTPLUS), low, high)
    if mask is not None:
        size = tl.where(tl.load(at(mask, (batch,))) != 0, size, 0.0)
    new = old * tl.exp(size * (-tl.exp(rate) if LOGARITHM else rate)) + size * inputs * keys
    tl.store(at(state, (batch, head, p, n)), new, live)
    out = tl.sum(new * queries, 1, keep_dims=True) + skip * inputs
    tl.store(at(y, (batch, head, p)), out, p < width)
