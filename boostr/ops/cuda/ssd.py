"""The four stages of the scan, and the scan built from them. `ops/ssd.py` has the shapes."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from boostr.ops.conv import number_documents
from boostr.ops.cuda.language import at, dot, limited, read
from boostr.ops.cuda.launch import block_for, blocks, capability, launch, view
from boostr.ops.ssd import Limit


def tile_for(device: torch.device, *, backward: bool = False) -> int:
    """Return a tile's side along L, P and N. The scan also uses it as the chunk length.

    A tile of 64 spills kilobytes of registers without tensor cores, which Triton does not use on a
    T4. In the backward pass it does so on every card but Hopper.
    """
    card = capability(device) or 90
    return 64 if card == 90 or (card >= 80 and not backward) else 32


def scan(x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, **options: Any) -> Any:
    size = tile_for(x.device)
    documents, steps, sums, entering, final = scan_states(x, dt, a, b, size, options)
    return _outputs(x, b, c, steps, sums, entering, options["d"], documents), final


def scan_states(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, size: int, options: dict[str, Any]
) -> Any:
    """Run the first three stages, which the backward pass repeats. `options` are the scan's."""
    documents = documents_of(options["seq_idx"])
    args = dt, a, options["dt_bias"], size, options["dt_softplus"]
    steps, sums = cumsum(*args, dt_limit=options["dt_limit"], mask=options["mask"])
    states = chunk_states(x, b, steps, sums, options["initial_state"], documents)
    return documents, steps, sums, *states


def cumsum(*args: Any, dt_limit: Limit, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    dt, a, dt_bias, chunk_size, dt_softplus = args
    batch, length, heads = dt.shape
    shape = batch, heads, blocks(length, chunk_size), chunk_size
    steps, sums = (dt.new_empty(shape, dtype=torch.float32) for _ in range(2))
    launch(
        _cumsum, (batch * shape[2], blocks(heads, 16)),
        *map(view, (steps, sums, dt, a, dt_bias, mask)), length, heads, chunk_size,
        *map(float, dt_limit), SOFTPLUS=bool(dt_softplus), TILE=_covering(dt, chunk_size),
    )  # fmt: skip
    return steps, sums


def chunk_state(
    x: Tensor, b: Tensor, dt_out: Tensor, dA_cumsum: Tensor, *, seq_idx: Tensor | None
) -> Tensor:
    return _own_states(x, b, dt_out, dA_cumsum, documents_of(seq_idx))


def state_passing(
    states: Tensor, dA_cumsum: Tensor, initial_state: Tensor | None, *, seq_idx: Tensor | None
) -> tuple[Tensor, Tensor]:
    entering = states.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    return entering, _pass_states(entering, dA_cumsum, initial_state, documents_of(seq_idx), False)


def chunk_scan(*args: Any, seq_idx: Tensor | None) -> Tensor:
    return _outputs(*args, documents_of(seq_idx))  # type: ignore[call-arg]


def chunk_states(
    x: Tensor,
    b: Tensor,
    steps: Tensor | None,
    sums: Tensor,
    initial: Tensor | None,
    documents: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return the state entering each chunk, and the final state.

    With `steps=None` it runs backwards: from y's gradient, c and the final state's gradient, it
    returns the gradients of the state leaving each chunk and of the initial state.
    """
    states = _own_states(x, b, steps, sums, documents)
    return states, _pass_states(states, sums, initial, documents, steps is None)


def documents_of(seq_idx: Tensor | None) -> Tensor | None:
    return None if seq_idx is None else number_documents(seq_idx)


def sizes_of(x: Tensor, b: Tensor) -> tuple[int, ...]:
    """Return S, H, the heads per group, P and N."""
    return *x.shape[1:3], x.shape[2] // b.shape[2], x.shape[3], b.shape[3]


def _covering(x: Tensor, chunk_size: int) -> int:
    return min(tile_for(x.device), block_for(chunk_size, 32))


def _own_states(
    x: Tensor, b: Tensor, steps: Tensor | None, sums: Tensor, documents: Tensor | None
) -> Tensor:
    batch, heads, chunks, size = sums.shape
    states = x.new_empty(batch, chunks, heads, x.shape[3], b.shape[3], dtype=torch.float32)
    side = _covering(x, size)
    launch(
        _chunk_state, (batch * chunks * heads, *(blocks(n, side) for n in states.shape[3:])),
        *map(view, (states, x, b, steps, sums, documents)), *sizes_of(x, b), size,
        TILE=side, num_stages=1,
    )  # fmt: skip
    return states


def _pass_states(
    states: Tensor, sums: Tensor, initial: Tensor | None, documents: Tensor | None, back: bool
) -> Tensor:
    """Overwrite each chunk's own state with the one entering it, and return the final state."""
    batch, chunks, heads, width, size = states.shape
    final = states.new_empty(batch, heads, width, size)
    launch(
        _state_passing, (batch * heads, blocks(width * size, 1024)),
        *(t if t is None else view(t.flatten(-2)) for t in (final, states, initial)),
        view(sums), view(documents), 0 if documents is None else documents.shape[1],
        heads, chunks, sums.shape[3], width * size, BACKWARDS=back, BLOCK=1024,
    )  # fmt: skip
    return final


def _outputs(
    x: Tensor,
    b: Tensor,
    c: Tensor,
    steps: Tensor,
    sums: Tensor,
    entering: Tensor,
    d: Tensor | None,
    documents: Tensor | None,
) -> Tensor:
    y, size = x.new_empty(x.shape), sums.shape[3]
    side = _covering(x, size)
    grid = sums.numel() // size, blocks(size, side), blocks(x.shape[3], side)
    launch(
        _chunk_scan, grid, *map(view, (y, x, b, c, steps, sums, entering, d, documents)),
        *sizes_of(x, b), size, TILE=side, num_stages=1,
    )  # fmt: skip
    return y


@triton.jit
def unlimited_steps(raw: tl.tensor, SOFTPLUS: tl.constexpr) -> tl.tensor:
    steps = tl.where(raw < 0, 0.0, raw)
    if SOFTPLUS:  # log(1 + small), corrected for the rounding of the sum
        small = tl.exp(-tl.abs(raw))
        rounded = (1 + small) - 1
        exact = rounded == 0
        steps += tl.where(exact, small, tl.log(1 + small) * small / tl.where(exact, 1.0, rounded))
    return steps


@triton.jit
def own_chunk(length: tl.tensor, heads: tl.tensor, size: tl.tensor) -> tl.tuple:
    """Return this program's batch row, chunk and head."""
    chunks, number = (length + size - 1) // size, tl.program_id(0)
    return number // heads // chunks, number // heads % chunks, number % heads


@triton.jit
def same_document(
    documents: tl.tuple, batch: tl.tensor, one: tl.tensor, other: tl.tensor, length: tl.tensor
) -> tl.tensor:
    """Return whether two tokens share a document. Indices outside the row are clamped."""
    same = tl.full([], True, tl.int1)
    if documents is not None:
        first = tl.load(at(documents, (batch, tl.maximum(tl.minimum(one, length - 1), 0))))
        second = tl.load(at(documents, (batch, tl.maximum(tl.minimum(other, length - 1), 0))))
        same = first == second
    return same


@triton.jit
def decay(gap: tl.tensor, visible: tl.tensor) -> tl.tensor:
    return tl.exp(tl.where(visible, gap, float("-inf")))


@triton.jit
def tile(
    x: tl.tuple,
    batch: tl.tensor,
    token: tl.tensor,
    live: tl.tensor,
    head: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
) -> tl.tensor:
    """Load a tile [tokens, columns] of x, b or c, in its own dtype."""
    inside = live[:, None] & (column[None, :] < width)
    return tl.load(at(x, (batch, token[:, None], head, column[None, :])), inside, other=0.0)


@triton.jit(do_not_specialize=["length"])
def _cumsum(
    steps: tl.tuple,
    sums: tl.tuple,
    dt: tl.tuple,
    a: tl.tuple,
    bias: tl.tuple,
    mask: tl.tuple,
    length: tl.tensor,
    heads: tl.tensor,
    size: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    SOFTPLUS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    batch, chunk, _ = own_chunk(length, 1, size)
    head = tl.program_id(1) * 16 + tl.arange(0, 16)[:, None]
    total = tl.zeros([16, 1], tl.float32)
    for first in range(0, size, TILE):
        offset = first + tl.arange(0, TILE)[None, :]
        token, inside = chunk * size + offset, (head < heads) & (offset < size)
        real = inside & (token < length)
        if mask is not None:
            real &= tl.load(at(mask, (batch, token)), token < length, other=0) != 0
        raw = read(dt, (batch, token, head), real)
        if bias is not None:
            raw += read(bias, (head,), head < heads)
        sizes = tl.where(real, limited(unlimited_steps(raw, SOFTPLUS), low, high), 0.0)
        rates = sizes * read(a, (head,), head < heads)
        tl.store(at(steps, (batch, head, chunk, offset)), sizes, inside)
        tl.store(at(sums, (batch, head, chunk, offset)), total + tl.cumsum(rates, 1), inside)
        total += tl.sum(rates, 1, keep_dims=True)


@triton.jit(do_not_specialize=["length"])
def _chunk_state(
    states: tl.tuple,
    x: tl.tuple,
    b: tl.tuple,
    steps: tl.tuple,
    sums: tl.tuple,
    documents: tl.tuple,
    length: tl.tensor,
    heads: tl.tensor,
    sharing: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    size: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    batch, chunk, head = own_chunk(length, heads, size)
    p = tl.program_id(1) * TILE + tl.arange(0, TILE)
    n = tl.program_id(2) * TILE + tl.arange(0, TILE)
    start, last = chunk * size, tl.load(at(sums, (batch, head, chunk, size - 1))).to(tl.float32)
    state = tl.zeros([TILE, TILE], tl.float32)
    for first in range(0, size, TILE):
        offset = first + tl.arange(0, TILE)
        token, place = start + offset, (batch, head, chunk, offset)
        live = (offset < size) & (token < length)
        own = read(sums, place, live)
        if steps is None:
            weights = decay(own, live & same_document(documents, batch, token, start - 1, length))
        else:
            reaches = live & same_document(documents, batch, token, start + size - 1, length)
            weights = decay(last - own, reaches) * read(steps, place, live)
        inputs = tile(x, batch, token, live, head, p, width) * weights[:, None]
        state = dot(tl.trans(inputs), tile(b, batch, token, live, head // sharing, n, depth), state)
    inside = (p[:, None] < width) & (n[None, :] < depth)
    tl.store(at(states, (batch, chunk, head, p[:, None], n[None, :])), state, inside)


@triton.jit(do_not_specialize=["length", "chunks"])
def _state_passing(
    final: tl.tuple,
    states: tl.tuple,
    initial: tl.tuple,
    sums: tl.tuple,
    documents: tl.tuple,
    length: tl.tensor,
    heads: tl.tensor,
    chunks: tl.tensor,
    size: tl.tensor,
    count: tl.tensor,
    BACKWARDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    batch, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    index = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = index < count
    state = tl.zeros([BLOCK], tl.float32)
    if initial is not None:
        state = read(initial, (batch, head, index), live)
    coming = tl.load(at(states, (batch, chunks - 1 if BACKWARDS else 0, head, index)), live, 0.0)
    for turn in range(chunks):
        chunk, own = chunks - 1 - turn if BACKWARDS else turn, coming
        place = at(states, (batch, chunk - 1 if BACKWARDS else chunk + 1, head, index))
        coming = tl.load(place, live & (turn + 1 < chunks), other=0.0)  # early, to hide its latency
        whole = same_document(documents, batch, chunk * size - 1, chunk * size + size - 1, length)
        kept = decay(tl.load(at(sums, (batch, head, chunk, size - 1))).to(tl.float32), whole)
        tl.store(at(states, (batch, chunk, head, index)), state, live)
        state = state * kept + own
    tl.store(at(final, (batch, head, index)), state, live)


@triton.jit(do_not_specialize=["length"])
def _chunk_scan(
    y: tl.tuple,
    x: tl.tuple,
    b: tl.tuple,
    c: tl.tuple,
    steps: tl.tuple,
    sums: tl.tuple,
    entering: tl.tuple,
    d: tl.tuple,
    documents: tl.tuple,
    length: tl.tensor,
    heads: tl.tensor,
    sharing: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    size: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    batch, chunk, head = own_chunk(length, heads, size)
    group, start = head // sharing, chunk * size
    offset = tl.program_id(1) * TILE + tl.arange(0, TILE)
    p = tl.program_id(2) * TILE + tl.arange(0, TILE)
    token = start + offset
    live = (offset < size) & (token < length)
    own = read(sums, (batch, head, chunk, offset), live)
    out = tl.zeros([TILE, TILE], tl.float32)
    for column in range(0, depth, TILE):
        n = column + tl.arange(0, TILE)
        inside = (n[:, None] < depth) & (p[None, :] < width)
        state = read(entering, (batch, chunk, head, p[None, :], n[:, None]), inside)
        out = dot(tile(c, batch, token, live, group, n, depth), state, out)
    out *= decay(own, same_document(documents, batch, token, start - 1, length))[:, None]
    for first in range(0, tl.program_id(1) * TILE + 1, TILE):
        earlier = first + tl.arange(0, TILE)
        source, place = start + earlier, (batch, head, chunk, earlier)
        there = (earlier < size) & (source < length)
        scores = tl.zeros([TILE, TILE], tl.float32)
        for column in range(0, depth, TILE):
            n = column + tl.arange(0, TILE)
            keys = tl.trans(tile(b, batch, source, there, group, n, depth))
            scores = dot(tile(c, batch, token, live, group, n, depth), keys, scores)
        visible = live[:, None] & (earlier[None, :] <= offset[:, None])
        visible &= same_document(documents, batch, token[:, None], source[None, :], length)
        scores *= decay(own[:, None] - read(sums, place, there)[None, :], visible)
        scores *= read(steps, place, there)[None, :]
        out = dot(scores, tile(x, batch, source, there, head, p, width), out)
    if d is not None:
        skip = tl.load(at(d, (head,))).to(tl.float32)
        out += skip * tile(x, batch, token, live, head, p, width)
    inside = live[:, None] & (p[None, :] < width)
    tl.store(at(y, (batch, token[:, None], head, p[None, :])), out, inside)
