"""The scan's backward pass, which recomputes each chunk's state from the saved inputs."""

from collections.abc import Collection
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from boostr.ops.cuda import ssd
from boostr.ops.cuda.language import at, compact_dot, read, sigmoid
from boostr.ops.cuda.launch import blocks, launch, view
from boostr.ops.cuda.ssd import decay, own_chunk, same_document, tile, unlimited_steps


def backward(
    d_y: Tensor, d_final: Tensor, needs: Collection[str], *args: Tensor, **options: Any
) -> dict[str, Tensor]:
    x, dt, a, b, c = args
    size = ssd.tile_for(x.device, backward=True)
    documents, steps, sums, entering, _ = ssd.scan_states(x, dt, a, b, size, options)
    d_leaving, d_initial = ssd.chunk_states(d_y, c, None, sums, d_final, documents)

    # Each head and each tile of P has its own term in these, so that no sum needs atomics.
    batch, heads, chunks, _ = sums.shape
    parts = blocks(x.shape[3], size)
    d_x, d_dt = x.new_empty(x.shape), sums.new_empty(*dt.shape, parts)
    d_b, d_c = (sums.new_empty(*dt.shape, parts, b.shape[3]) for _ in range(2))
    by_head = sums.new_empty(2, heads, batch * chunks, parts)  # of a and of d
    launch(
        _chunk_gradients, (batch * chunks * heads, parts),
        *map(view, (d_x, d_dt, d_b, d_c, by_head, d_y, d_leaving, entering)),
        *map(view, (x, dt, a, b, c, options["d"], options["dt_bias"], steps, sums, documents)),
        view(options["mask"]), *ssd.sizes_of(x, b), *map(float, options["dt_limit"]),
        SOFTPLUS=bool(options["dt_softplus"]), TILE=size, num_warps=8, num_stages=1,
    )  # fmt: skip
    d_a, d_d = by_head.sum((2, 3))
    d_b, d_c = (t.view(*b.shape[:3], -1, b.shape[3]).sum(3) for t in (d_b, d_c))
    found = {"x": d_x, "dt": d_dt.sum(3), "a": d_a, "b": d_b, "c": d_c, "d": d_d}
    if "dt_bias" in needs:
        found["dt_bias"] = d_dt.sum((0, 1, 3), dtype=torch.float32)
    return found | {"initial_state": d_initial}


@triton.jit(do_not_specialize=["length"])
def _chunk_gradients(
    d_x: tl.tuple,
    d_dt: tl.tuple,
    d_b: tl.tuple,
    d_c: tl.tuple,
    by_head: tl.tuple,
    d_y: tl.tuple,
    d_leaving: tl.tuple,
    entering: tl.tuple,
    x: tl.tuple,
    dt: tl.tuple,
    a: tl.tuple,
    b: tl.tuple,
    c: tl.tuple,
    d: tl.tuple,
    bias: tl.tuple,
    steps: tl.tuple,
    sums: tl.tuple,
    documents: tl.tuple,
    mask: tl.tuple,
    length: tl.tensor,
    heads: tl.tensor,
    sharing: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    SOFTPLUS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Square tiles are indexed [output token, input token]."""
    batch, chunk, head = own_chunk(length, heads, TILE)
    part, group, start, offset = tl.program_id(1), head // sharing, chunk * TILE, tl.arange(0, TILE)
    token, end, p = start + offset, start + TILE - 1, part * TILE + offset
    live = token < length
    sizes = tl.load(at(steps, (batch, head, chunk, offset)))
    own = tl.load(at(sums, (batch, head, chunk, offset)))
    last = tl.load(at(sums, (batch, head, chunk, TILE - 1)))
    # The decay from the chunk's start to a token, from a token to the end, and between two tokens.
    from_start = decay(own, same_document(documents, batch, token, start - 1, length))
    to_end = decay(last - own, same_document(documents, batch, token, end, length))
    visible = offset[None, :] <= offset[:, None]
    visible &= same_document(documents, batch, token[:, None], token[None, :], length)
    between = decay(own[:, None] - own[None, :], visible)

    inputs = tile(x, batch, token, live, head, p, width)
    d_out = tile(d_y, batch, token, live, head, p, width)
    zeros = tl.zeros([TILE, TILE], tl.float32)
    pulls = compact_dot(d_out, tl.trans(inputs), zeros)
    d_scores = pulls * between * sizes[None, :]
    scores, d_inputs = zeros, zeros
    # Terms of the decay's gradient: what a token takes from the entering state, what it gives to
    # the leaving state, and what passes straight through from one to the other.
    taken, given = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32)
    through = tl.zeros([TILE], tl.float32)
    for column in range(0, depth, TILE):
        n = column + offset
        keys = tile(b, batch, token, live, group, n, depth)
        queries = tile(c, batch, token, live, group, n, depth)
        place = (batch, chunk, head, p[:, None], n[None, :])
        inside = (p[:, None] < width) & (n[None, :] < depth)
        state, d_state = read(entering, place, inside), read(d_leaving, place, inside)
        through += tl.sum(state * d_state, 1)
        scores = compact_dot(queries, tl.trans(keys), scores)
        d_inputs = compact_dot(keys, tl.trans(d_state), d_inputs)
        target = (batch, token[:, None], head, part, n[None, :])
        stored = live[:, None] & (n[None, :] < depth)
        d_queries = compact_dot(d_out, state, zeros) * from_start[:, None]
        taken += tl.sum(d_queries * queries, 1)
        tl.store(at(d_c, target), compact_dot(d_scores, keys, d_queries), stored)
        d_keys = compact_dot(inputs, d_state, zeros) * to_end[:, None]
        given += tl.sum(d_keys * keys, 1)
        tl.store(
            at(d_b, target),
            compact_dot(tl.trans(d_scores), queries, d_keys * sizes[:, None]),
            stored,
        )
    scores *= between
    d_inputs = compact_dot(tl.trans(scores), d_out, d_inputs * to_end[:, None]) * sizes[:, None]
    if d is not None:
        d_inputs += tl.load(at(d, (head,))).to(tl.float32) * d_out
    stored = live[:, None] & (p[None, :] < width)
    tl.store(at(d_x, (batch, token[:, None], head, p[None, :])), d_inputs, stored)

    # A token's rate, step * a, decays every term that goes from before it to it or a later token.
    pairs = scores * pulls
    before = offset[None, :] < offset[:, None]
    crossing = tl.where(before, pairs * sizes[None, :], 0.0)
    arriving = tl.sum(crossing, 1) - tl.sum(crossing, 0) + taken
    d_rates = tl.sum(tl.where(before, (given * sizes)[None, :], arriving[None, :]), 1)
    d_rates += tl.sum(through) * decay(
        last, same_document(documents, batch, start - 1, end, length)
    )
    d_steps = tl.sum(pairs, 0) + given + d_rates * tl.load(at(a, (head,))).to(tl.float32)

    real = live
    if mask is not None:
        real &= tl.load(at(mask, (batch, token)), live, other=0) != 0
    raw = read(dt, (batch, token, head), real)
    if bias is not None:
        raw += tl.load(at(bias, (head,))).to(tl.float32)
    free = unlimited_steps(raw, SOFTPLUS)
    d_steps *= sigmoid(raw) if SOFTPLUS else tl.where(raw >= 0, 1.0, 0.0)
    d_steps = tl.where(real & (free >= low) & (free <= high), d_steps, 0.0)
    tl.store(at(d_dt, (batch, token, head, part)), d_steps, live)
    number = tl.program_id(0) // heads
    tl.store(at(by_head, (0, head, number, part)), tl.sum(d_rates * sizes))
    tl.store(at(by_head, (1, head, number, part)), tl.sum(inputs.to(tl.float32) * d_out))
