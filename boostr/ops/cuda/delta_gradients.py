"""The backward pass of the gated delta rule. `delta_chunks.py` has the equations and the names.

It repeats the forward pass, keeping the state that enters each chunk, and carries the state's
gradient back through the chunks. The chunks are then independent. `sides` is what `inverse`
multiplies. No kernel uses atomics, so the gradients are the same in every run.

A token's decay scales whatever passes that token, and its gradient is summed over those terms
alone. The usual difference of two running sums would leave rounding errors where the decay is
strong, and the decay's rate would multiply them.
"""

from collections.abc import Collection
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from boostr.ops.autograd import NamedGradients
from boostr.ops.cuda.delta_chunks import (
    BETA,
    INVERSE,
    K_SCALE,
    KEPT,
    LEFT,
    Q_SCALE,
    SCORES,
    SYSTEM,
    TAIL,
    carry,
    factor,
    matrix,
    own_columns,
    product,
    sizes_of,
    solve,
    state_at,
    store_tile,
    tokens_of,
)
from boostr.ops.cuda.language import at, dot, read, sigmoid
from boostr.ops.cuda.launch import blocks, launch, view
from boostr.ops.cuda.ssd import own_chunk, tile, unlimited_steps

# The matrices of `d_pairs`: the gradients of q @ k.T and of k @ k.T, for q and k as stored.
_QK, _KK = map(tl.constexpr, range(2))
_COLUMNS = tl.constexpr(16)  # of V, in each step of a sum over them


def backward(
    d_y: Tensor,
    d_final: Tensor,
    needs: Collection[str],
    *inputs: Tensor,
    initial_state: Tensor | None,
    **options: Any,
) -> NamedGradients:
    (q, k, v, a, b, a_log, dt_bias), mask = inputs, options["mask"]
    solved = solve(inputs, trains=True, **options)
    pairs, factors, tiling = solved
    wide, slots, size = pairs.new_empty, len(pairs), tiling.chunk
    length, heads, _, depth, width = sizes = sizes_of(k, v)

    states, changes = wide(slots, width, tiling.keys), wide(v.shape)
    carry(inputs, solved, initial_state, mask, states=states, changes=changes)
    d_states, d_sides = wide(states.shape), wide(v.shape)
    d_initial, d_v, d_a, d_b = wide(d_final.shape), *(t.new_empty(t.shape) for t in (v, a, b))
    launch(
        _carry_back, (len(v) * heads * blocks(width, tiling.columns),),
        *map(view, (d_initial, d_states, d_sides, d_final, d_y, q, k, pairs, factors, mask)),
        *sizes, **tiling.of_carrying(),
    )  # fmt: skip

    d_pairs, d_decays = wide(slots, 2, size, size), wide(slots, size)
    given = *map(view, (d_y, d_sides, changes, factors, mask)), *sizes
    launch(
        _pair_gradients, (slots,), *map(view, (d_pairs, d_decays, d_v, d_b, b, pairs)), *given,
        L=size, num_stages=1,
    )  # fmt: skip
    q_parts, k_parts = wide(2, len(v), length, heads, depth)
    by_slot = wide(slots, 2)
    launch(
        _state_gradients, (slots,), *map(view, (q_parts, k_parts, d_a, by_slot)),
        *map(view, (d_pairs, d_decays, states, d_states, q, k, a, a_log, dt_bias)), *given,
        L=size, KEYS=tiling.keys, num_stages=1,
    )  # fmt: skip
    d_a_log, d_dt_bias = by_slot.view(-1, heads, 2).sum(0).unbind(1)
    d_q, d_k = (_through_norm(*pair, mask, tiling.keys) for pair in ((q, q_parts), (k, k_parts)))
    by_token = {"q": d_q, "k": d_k, "v": d_v, "a": d_a, "b": d_b}
    return {**by_token, "a_log": d_a_log, "dt_bias": d_dt_bias, "initial_state": d_initial}


def _through_norm(x: Tensor, parts: Tensor, mask: Tensor | None, keys: int) -> Tensor:
    """Return the gradient of q or k, from each value head's part with the norm held constant."""
    (batch, length, groups, depth), d_x = x.shape, x.new_empty(x.shape)
    launch(
        _norm_gradient, (batch * blocks(length, 16) * groups,), *map(view, (d_x, parts, x, mask)),
        length, groups, parts.shape[2] // groups, depth, L=16, KEYS=keys,
    )  # fmt: skip
    return d_x


@triton.jit(do_not_specialize=["length", "heads", "sharing"])
def _carry_back(
    d_initial: tl.tuple,
    d_states: tl.tuple,
    all_d_sides: tl.tuple,
    d_final: tl.tuple,
    d_y: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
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
    """Store the gradients of the state that leaves each chunk, and of `sides`."""
    batch, head, column = own_columns(heads, width, COLUMNS)
    key, group, chunks = tl.arange(0, KEYS), head // sharing, (length + L - 1) // L
    inside = (key[:, None] < depth) & (column[None, :] < width)
    d_state = read(d_final, (batch, head, key[:, None], column[None, :]), inside)
    for turn in range(chunks):
        chunk = chunks - 1 - turn
        slot = (batch * chunks + chunk) * heads + head
        token, real = tokens_of(mask, batch, chunk, length, L)
        whole = tl.load(at(factors, (slot, KEPT, L - 1)))
        place = state_at(d_states, slot, key[:, None], column[None, :], KEYS)
        tl.store(place, d_state, column[None, :] < width)
        keys = tile(k, batch, token, real, group, key, depth)
        d_out = tile(d_y, batch, token, real, head, column, width)
        kept, k_scale = factor(factors, slot, KEPT, L), factor(factors, slot, K_SCALE, L)
        d_changes = product(keys, d_state) * (factor(factors, slot, TAIL, L) * k_scale)
        d_changes = dot(tl.trans(tl.load(matrix(pairs, slot, SCORES, L))), d_out, d_changes)
        d_sides = product(tl.trans(tl.load(matrix(pairs, slot, INVERSE, L))), d_changes)
        store_tile(all_d_sides, d_sides, batch, token, length, head, column, width)
        d_erased = d_sides * (-kept * k_scale * factor(factors, slot, BETA, L))
        d_state = dot(tl.trans(keys), d_erased, d_state * whole)
        d_read = d_out.to(tl.float32) * (kept * factor(factors, slot, Q_SCALE, L))
        d_state = dot(tl.trans(tile(q, batch, token, real, group, key, depth)), d_read, d_state)
    tl.store(at(d_initial, (batch, head, key[:, None], column[None, :])), d_state, inside)


@triton.jit(do_not_specialize=["length", "heads", "sharing"])
def _pair_gradients(
    d_pairs: tl.tuple,
    d_decays: tl.tuple,
    d_v: tl.tuple,
    d_b: tl.tuple,
    b: tl.tuple,
    pairs: tl.tuple,
    d_y: tl.tuple,
    d_sides: tl.tuple,
    changes: tl.tuple,
    factors: tl.tuple,
    mask: tl.tuple,
    length: tl.tensor,
    heads: tl.tensor,
    sharing: tl.tensor,
    depth: tl.tensor,
    width: tl.tensor,
    L: tl.constexpr,
) -> None:
    """Store what pairs of tokens in one chunk give to the gradients, and those of v and b."""
    batch, chunk, head = own_chunk(length, heads, L)
    token, real = tokens_of(mask, batch, chunk, length, L)
    d_scores, d_system = tl.zeros([L, L], tl.float32), tl.zeros([L, L], tl.float32)
    slot, offset = tl.program_id(0), tl.arange(0, L)
    beta, d_log_beta = factor(factors, slot, BETA, L), tl.zeros([L], tl.float32)
    for first in range(0, width, _COLUMNS):
        column = first + tl.arange(0, _COLUMNS)
        change = tile(changes, batch, token, real, head, column, width)
        d_side = tile(d_sides, batch, token, real, head, column, width)
        d_out = tile(d_y, batch, token, real, head, column, width)
        d_scores = dot(d_out, tl.trans(change), d_scores)
        d_system = dot(-d_side, tl.trans(change), d_system)
        d_log_beta += tl.sum(d_side * change, 1)
        store_tile(d_v, d_side * beta, batch, token, length, head, column, width)
    d_raw = d_log_beta * sigmoid(-read(b, (batch, token, head), real))
    tl.store(at(d_b, (batch, token, head)), d_raw, token < length)

    row, other = offset[:, None], offset[None, :]
    left = tl.load(matrix(pairs, slot, LEFT, L)) * tl.load(at(factors, (slot, K_SCALE, other)))
    tl.store(matrix(d_pairs, slot, _QK, L), d_scores * left * factor(factors, slot, Q_SCALE, L))
    left *= beta * factor(factors, slot, K_SCALE, L)
    d_kk = tl.where(row > other, d_system * left, 0.0)
    tl.store(matrix(d_pairs, slot, _KK, L), d_kk + tl.trans(d_kk))
    # The pair (i, j) passes token t if j < t <= i.
    terms = d_scores * tl.load(matrix(pairs, slot, SCORES, L))
    terms += d_system * tl.load(matrix(pairs, slot, SYSTEM, L))
    from_earlier = product(terms, tl.where(row < other, 1.0, 0.0).to(d_y[0].dtype.element_ty))
    tl.store(at(d_decays, (slot, offset)), tl.sum(tl.where(row >= other, from_earlier, 0.0), 0))


@triton.jit(do_not_specialize=["length", "heads", "sharing"])
def _state_gradients(
    q_parts: tl.tuple,
    k_parts: tl.tuple,
    d_a: tl.tuple,
    by_slot: tl.tuple,
    d_pairs: tl.tuple,
    d_decays: tl.tuple,
    states: tl.tuple,
    d_states: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    a: tl.tuple,
    a_log: tl.tuple,
    dt_bias: tl.tuple,
    d_y: tl.tuple,
    d_sides: tl.tuple,
    changes: tl.tuple,
    factors: tl.tuple,
    mask: tl.tuple,
    length: tl.tensor,
    heads: tl.tensor,
    sharing: tl.tensor,
    depth: tl.tensor,
    width: tl.tensor,
    L: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Add what reading and writing the state give to the gradients of q, k and the decays."""
    batch, chunk, head = own_chunk(length, heads, L)
    token, real = tokens_of(mask, batch, chunk, length, L)
    slot, offset = tl.program_id(0), tl.arange(0, L)
    # The gradients of the logarithms of `kept` and `tail`, and of what is kept at the chunk's end.
    d_kept, d_tail = tl.zeros([L], tl.float32), tl.zeros([L], tl.float32)
    d_whole = tl.zeros([_COLUMNS, L], tl.float32)
    for start in range(0, depth, L):
        key = start + tl.arange(0, L)
        d_q, d_read = tl.zeros([L, L], tl.float32), tl.zeros([L, L], tl.float32)
        d_written = tl.zeros([L, L], tl.float32)
        for first in range(0, width, _COLUMNS):
            column = first + tl.arange(0, _COLUMNS)
            row, inside = column[:, None], column[:, None] < width  # the states are transposed
            state = tl.load(state_at(states, slot, key[None, :], row, KEYS), inside, other=0.0)
            d_state = tl.load(state_at(d_states, slot, key[None, :], row, KEYS), inside, other=0.0)
            d_whole += state * d_state
            d_q = dot(tile(d_y, batch, token, real, head, column, width), state, d_q)
            d_side = tile(d_sides, batch, token, real, head, column, width)
            d_read = dot(d_side, state, d_read)
            change = tile(changes, batch, token, real, head, column, width)
            d_written = dot(change, d_state, d_written)
        kept, k_scale = factor(factors, slot, KEPT, L), factor(factors, slot, K_SCALE, L)
        d_q *= kept * factor(factors, slot, Q_SCALE, L)
        d_read *= -kept * k_scale * factor(factors, slot, BETA, L)
        d_written *= factor(factors, slot, TAIL, L) * k_scale
        keys = tile(k, batch, token, real, head // sharing, key, depth)
        queries = tile(q, batch, token, real, head // sharing, key, depth)
        d_kept += tl.sum(d_q * queries + d_read * keys, 1)
        d_tail += tl.sum(d_written * keys, 1)
        d_k, d_qk = d_read + d_written, tl.load(matrix(d_pairs, slot, _QK, L))
        store_tile(q_parts, dot(d_qk, keys, d_q), batch, token, length, head, key, depth)
        d_k = dot(tl.trans(d_qk), queries, d_k)
        d_k = dot(tl.load(matrix(d_pairs, slot, _KK, L)), keys, d_k)
        store_tile(k_parts, d_k, batch, token, length, head, key, depth)

    passing = tl.where(offset[:, None] >= offset[None, :], d_kept[:, None], d_tail[:, None])
    d_log_decay = tl.load(at(d_decays, (slot, offset))) + tl.sum(passing, 0)
    d_log_decay += tl.sum(d_whole) * tl.load(at(factors, (slot, KEPT, L - 1)))
    rate = -tl.exp(tl.load(at(a_log, (head,))).to(tl.float32))
    raw = read(a, (batch, token, head), real) + tl.load(at(dt_bias, (head,))).to(tl.float32)
    d_steps = tl.where(real, d_log_decay * rate, 0.0)
    d_raw = d_steps * sigmoid(raw)
    tl.store(at(d_a, (batch, token, head)), d_raw, token < length)
    tl.store(at(by_slot, (slot, 0)), tl.sum(d_steps * unlimited_steps(raw, True)))
    tl.store(at(by_slot, (slot, 1)), tl.sum(d_raw))


@triton.jit(do_not_specialize=["length", "groups", "sharing"])
def _norm_gradient(
    d_x: tl.tuple,
    parts: tl.tuple,
    x: tl.tuple,
    mask: tl.tuple,
    length: tl.tensor,
    groups: tl.tensor,
    sharing: tl.tensor,
    depth: tl.tensor,
    L: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    batch, chunk, group = own_chunk(length, groups, L)
    token, real = tokens_of(mask, batch, chunk, length, L)
    key, total = tl.arange(0, KEYS), tl.zeros([L, KEYS], tl.float32)
    for member in range(sharing):
        total += tile(parts, batch, token, real, group * sharing + member, key, depth)
    values = tile(x, batch, token, real, group, key, depth).to(tl.float32)
    along = tl.sum(total * values, 1) / (tl.sum(values * values, 1) + 1e-6)
    store_tile(d_x, total - values * along[:, None], batch, token, length, group, key, depth)
