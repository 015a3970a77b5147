"""The gated delta rule a chunk at a time, on the tensor cores. `ops/delta.py` has the shapes.

With S the state that enters a chunk, and q and k normalised, the chunk computes:

    changes = inverse @ (beta * (v - kept * k @ S))    inverse = (I + system)^-1
    y = kept * q @ S + scores @ changes                system = beta * left * (k @ k.T), j < i
    S = kept[-1] * S + (tail * k).T @ changes          scores = left * (q @ k.T), j <= i

left[i, j] is how much of token j's write is left at token i, `tail` is its last row, and `kept` is
how much of S is left. One kernel solves every chunk's system at once, and another carries the state
through the chunks. q and k enter the products as they are stored, so they are never rounded, and
their norms scale the results. A *slot* numbers the N triples of a batch row, a chunk and a head.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from boostr.ops.cuda.language import at, dot, read, sigmoid
from boostr.ops.cuda.launch import block_for, blocks, lacks_tensor_cores, launch, view
from boostr.ops.cuda.ssd import own_chunk, tile, unlimited_steps
from boostr.ops.delta import opens_document

# The matrices of `Solved.pairs`. Only the backward pass has the last two.
INVERSE, SCORES, SYSTEM, LEFT = map(tl.constexpr, range(4))
# The rows of `Solved.factors`. The scales normalise k and q.
BETA, K_SCALE, Q_SCALE, KEPT, TAIL = map(tl.constexpr, range(5))


class Tiling(NamedTuple):
    chunk: int  # tokens
    keys: int  # the state's rows, padded
    stages: int  # 2 if the next chunk is loaded during this one
    warps: int  # of the kernels that carry a state
    columns: int = 16  # of the state, that one program carries

    def of_carrying(self) -> dict[str, int]:
        sizes = {"L": self.chunk, "KEYS": self.keys, "COLUMNS": self.columns}
        return sizes | {"num_stages": self.stages, "num_warps": self.warps}


class Solved(NamedTuple):
    """What each chunk's tokens determine without the state."""

    pairs: Tensor  # [N, 2 or 4, L, L]
    factors: Tensor  # [N, 5, L]
    tiling: Tiling


def rule(*inputs: Tensor, initial_state: Tensor | None, **options: Any) -> tuple[Tensor, Tensor]:
    y = inputs[2].new_empty(inputs[2].shape)
    solved = solve(inputs, trains=False, **options)
    return y, carry(inputs, solved, initial_state, options["mask"], y=y)


def tiling_for(k: Tensor) -> Tiling:
    """Return tiles that spill few registers. They were chosen by compiling, not by timing.

    A T4 gets no tensor cores from Triton, and elsewhere only bf16 keys enter a product without
    being widened. The other cases have no registers to spare for loading ahead.
    """
    keys = block_for(k.shape[3], 32)
    if keys > 128 or lacks_tensor_cores(k.device):
        return Tiling(chunk=16, keys=keys, stages=1, warps=8)
    return Tiling(chunk=32, keys=keys, stages=2 if k.dtype == torch.bfloat16 else 1, warps=4)


def sizes_of(k: Tensor, v: Tensor) -> tuple[int, ...]:
    """Return S, H, the value heads per key head, K and V."""
    return *v.shape[1:3], v.shape[2] // k.shape[2], k.shape[3], v.shape[3]


def solve(
    inputs: tuple[Tensor, ...],
    *,
    trains: bool,
    beta_scale: float,
    seq_idx: Tensor | None,
    mask: Tensor | None,
) -> Solved:
    q, k, v, *gates = inputs
    tiling, (batch, length, heads, _) = tiling_for(k), v.shape
    size, slots = tiling.chunk, batch * blocks(length, tiling.chunk) * heads
    pairs = v.new_empty(slots, 4 if trains else 2, size, size, dtype=torch.float32)
    factors = pairs.new_empty(slots, 5, size)
    opens = None if seq_idx is None else opens_document(seq_idx, mask)
    launch(
        _solve, (slots,), *map(view, (pairs, factors, q, k, *gates, mask, opens)),
        *sizes_of(k, v)[:4], float(beta_scale),
        L=size, LEVELS=size.bit_length() - 1, TRAINS=trains, num_stages=1,
    )  # fmt: skip
    return Solved(pairs, factors, tiling)


def carry(
    inputs: tuple[Tensor, ...],
    solved: Solved,
    initial: Tensor | None,
    mask: Tensor | None,
    *,
    y: Tensor | None = None,
    states: Tensor | None = None,
    changes: Tensor | None = None,
) -> Tensor:
    """Return the final state. Fill y, or the entering `states` and the `changes`."""
    q, k, v, *_ = inputs
    batch, _, heads, width = v.shape
    final = solved.pairs.new_empty(batch, heads, k.shape[3], width)
    launch(
        _carry, (batch * heads * blocks(width, solved.tiling.columns),),
        *map(view, (final, y, states, changes, initial, q, k, v, *solved[:2], mask)),
        *sizes_of(k, v), **solved.tiling.of_carrying(),
    )  # fmt: skip
    return final


@triton.jit
def tokens_of(
    mask: tl.tuple, batch: tl.tensor, chunk: tl.tensor, length: tl.tensor, L: tl.constexpr
) -> tl.tuple:
    """Return a chunk's tokens, and which of them are real. The others may hold NaN."""
    token = chunk * L + tl.arange(0, L)
    real = token < length
    if mask is not None:
        real = tl.load(at(mask, (batch, token)), real, other=0) != 0
    return token, real


@triton.jit
def own_columns(heads: tl.tensor, width: tl.tensor, COLUMNS: tl.constexpr) -> tl.tuple:
    """Return this program's batch row, head and columns. A head's programs run side by side."""
    parts, number = (width + COLUMNS - 1) // COLUMNS, tl.program_id(0)
    column = number % parts * COLUMNS + tl.arange(0, COLUMNS)
    return number // parts // heads, number // parts % heads, column


@triton.jit
def factor(factors: tl.tuple, slot: tl.tensor, WHICH: tl.constexpr, L: tl.constexpr) -> tl.tensor:
    """Load a factor for each token, as [L, 1]."""
    return tl.load(at(factors, (slot,)) + (WHICH * L + tl.arange(0, L)[:, None]))


@triton.jit
def matrix(pairs: tl.tuple, slot: tl.tensor, WHICH: tl.constexpr, L: tl.constexpr) -> tl.tensor:
    """Return pointers to one [L, L] matrix."""
    offset = tl.arange(0, L)
    return at(pairs, (slot,)) + ((WHICH * L + offset[:, None]) * L + offset[None, :])


@triton.jit
def state_at(
    states: tl.tuple, slot: tl.tensor, key: tl.tensor, column: tl.tensor, KEYS: tl.constexpr
) -> tl.tensor:
    """Return pointers into `states` [N, V, KEYS]. A constant stride spares many registers."""
    return at(states, (slot,)) + (column * KEYS + key)


@triton.jit
def product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Return a @ b. Over the widest keys, the three TF32 products would spill kilobytes."""
    if a.shape[1] > 128 and a.dtype != tl.bfloat16:
        out = tl.dot(a.to(tl.float32), b, input_precision="ieee")
    else:
        out = dot(a, b, tl.zeros([a.shape[0], b.shape[1]], tl.float32))
    return out


@triton.jit
def store_tile(
    out: tl.tuple,
    values: tl.tensor,
    batch: tl.tensor,
    token: tl.tensor,
    length: tl.tensor,
    head: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
) -> None:
    inside = (token[:, None] < length) & (column[None, :] < width)
    tl.store(at(out, (batch, token[:, None], head, column[None, :])), values, inside)


@triton.jit
def _decays(log_decay: tl.tensor, L: tl.constexpr) -> tl.tuple:
    """Return left [L, L], kept [L] and tail [L].

    A difference of running sums would lose a weak decay that follows a strong one. So each term is
    split into a multiple of 1/512, whose sums are exact, and a rest, whose sums stay small.
    """
    log_decay = tl.where(log_decay < -128, -128.0, log_decay)  # whose exp is already 0
    steps = tl.ceil(log_decay * 512) * (1 / 512)
    coarse, fine = tl.cumsum(steps, 0), tl.cumsum(log_decay - steps, 0)
    gaps = (coarse[:, None] - coarse[None, :]) + (fine[:, None] - fine[None, :])
    offset = tl.arange(0, L)
    left = tl.exp(tl.where(offset[:, None] >= offset[None, :], gaps, float("-inf")))
    to_end = (tl.sum(steps) - coarse) + (tl.sum(log_decay - steps) - fine)
    return left, tl.exp(coarse + fine), tl.exp(to_end)


@triton.jit
def _inverted(system: tl.tensor, L: tl.constexpr, LEVELS: tl.constexpr) -> tl.tensor:
    """Return (I + system)^-1, by joining the inverses of diagonal blocks of twice the size in turn.

    No entry of a block's inverse exceeds beta. The shorter route, through powers of `system`,
    meets entries of 1e27 when keys repeat.
    """
    apart = tl.arange(0, L)[:, None] ^ tl.arange(0, L)[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -system, 0.0))
    for level in range(1, LEVELS):
        joining = tl.where(apart >> level == 1, system, 0.0)
        inverse -= product(product(inverse, joining), inverse)
    return inverse


@triton.jit(do_not_specialize=["length", "heads", "sharing"])
def _solve(
    pairs: tl.tuple,
    factors: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    a: tl.tuple,
    b: tl.tuple,
    a_log: tl.tuple,
    dt_bias: tl.tuple,
    mask: tl.tuple,
    opens: tl.tuple,
    length: tl.tensor,
    heads: tl.tensor,
    sharing: tl.tensor,
    depth: tl.tensor,
    beta_scale: tl.tensor,
    L: tl.constexpr,
    LEVELS: tl.constexpr,
    TRAINS: tl.constexpr,
) -> None:
    batch, chunk, head = own_chunk(length, heads, L)
    token, real = tokens_of(mask, batch, chunk, length, L)
    system, scores = tl.zeros([L, L], tl.float32), tl.zeros([L, L], tl.float32)
    k_squares, q_squares = tl.zeros([L], tl.float32), tl.zeros([L], tl.float32)
    for first in range(0, depth, L):
        key = first + tl.arange(0, L)
        keys = tile(k, batch, token, real, head // sharing, key, depth)
        queries = tile(q, batch, token, real, head // sharing, key, depth)
        system, scores = dot(keys, tl.trans(keys), system), dot(queries, tl.trans(keys), scores)
        k_squares += tl.sum(keys.to(tl.float32) * keys.to(tl.float32), 1)
        q_squares += tl.sum(queries.to(tl.float32) * queries.to(tl.float32), 1)
    k_scale = tl.rsqrt(k_squares + 1e-6)
    q_scale = tl.rsqrt(q_squares + 1e-6) * tl.rsqrt(tl.cast(depth, tl.float32))

    rate = -tl.exp(tl.load(at(a_log, (head,))).to(tl.float32))
    raw = read(a, (batch, token, head), real) + tl.load(at(dt_bias, (head,))).to(tl.float32)
    log_decay = tl.where(real, rate * unlimited_steps(raw, True), 0.0)
    if opens is not None:
        opening = tl.load(at(opens, (batch, token)), real, other=0) != 0
        log_decay = tl.where(opening, float("-inf"), log_decay)
    left, kept, tail = _decays(log_decay, L)
    beta = tl.where(real, beta_scale * sigmoid(read(b, (batch, token, head), real)), 0.0)

    slot, offset = tl.program_id(0), tl.arange(0, L)
    tl.store(at(factors, (slot, BETA, offset)), beta)
    tl.store(at(factors, (slot, K_SCALE, offset)), k_scale)
    tl.store(at(factors, (slot, Q_SCALE, offset)), q_scale)
    tl.store(at(factors, (slot, KEPT, offset)), kept)
    tl.store(at(factors, (slot, TAIL, offset)), tail)
    tl.store(matrix(pairs, slot, SCORES, L), scores * q_scale[:, None] * k_scale[None, :] * left)
    system = system * (beta * k_scale)[:, None] * k_scale[None, :] * left
    system = tl.where(offset[:, None] > offset[None, :], system, 0.0)
    if TRAINS:
        tl.store(matrix(pairs, slot, SYSTEM, L), system)
        tl.store(matrix(pairs, slot, LEFT, L), left)
    tl.store(matrix(pairs, slot, INVERSE, L), _inverted(system, L, LEVELS))


@triton.jit(do_not_specialize=["length", "heads", "sharing"])
def _carry(
    final: tl.tuple,
    y: tl.tuple,
    states: tl.tuple,
    all_changes: tl.tuple,
    initial: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    pairs: tl.tuple,
    factors: tl.tuple,
    mask: tl.tuple,
    length: tl.tensor,
    heads: tl.tensor,
    sharing: tl.tensor,
    depth: tl.tensor,
    width: tl.tensor,
    L: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    batch, head, column = own_columns(heads, width, COLUMNS)
    key, group, chunks = tl.arange(0, KEYS), head // sharing, (length + L - 1) // L
    inside = (key[:, None] < depth) & (column[None, :] < width)
    state = tl.zeros([KEYS, COLUMNS], tl.float32)
    if initial is not None:
        state = read(initial, (batch, head, key[:, None], column[None, :]), inside)
    for chunk in range(chunks):
        slot = (batch * chunks + chunk) * heads + head
        token, real = tokens_of(mask, batch, chunk, length, L)
        whole = tl.load(at(factors, (slot, KEPT, L - 1)))
        keys = tile(k, batch, token, real, group, key, depth)
        kept, k_scale = factor(factors, slot, KEPT, L), factor(factors, slot, K_SCALE, L)
        values = tile(v, batch, token, real, head, column, width).to(tl.float32)
        sides = (values - product(keys, state) * (kept * k_scale)) * factor(factors, slot, BETA, L)
        changes = product(tl.load(matrix(pairs, slot, INVERSE, L)), sides)
        if y is not None:
            out = product(tile(q, batch, token, real, group, key, depth), state)
            out *= kept * factor(factors, slot, Q_SCALE, L)
            out = dot(tl.load(matrix(pairs, slot, SCORES, L)), changes, out)
            store_tile(y, out, batch, token, length, head, column, width)
        else:
            place = state_at(states, slot, key[:, None], column[None, :], KEYS)
            tl.store(place, state, column[None, :] < width)
            store_tile(all_changes, changes, batch, token, length, head, column, width)
        state *= whole
        state = dot(tl.trans(keys), changes * (factor(factors, slot, TAIL, L) * k_scale), state)
    tl.store(at(final, (batch, head, key[:, None], column[None, :])), state, inside)
