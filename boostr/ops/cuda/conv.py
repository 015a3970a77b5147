"""The causal depthwise convolution. B batch, S sequence, C channels, K taps.

A *place* is an index among a row's real tokens, skipping pads. Negative places are in the state.
"""

from collections.abc import Collection
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from boostr.ops.autograd import modified
from boostr.ops.conv import number_documents
from boostr.ops.cuda.language import at, read, silu, silu_slope, touch, wait
from boostr.ops.cuda.launch import block_for, blocks, launch, view

# Per program. Only a row's first program reads the state, so it can safely overwrite it.
TOKENS, _CHANNELS = 16, 128


def forward(x: Tensor, weight: Tensor, bias: Any, *, state: Any, **options: Any) -> Tensor:
    order, activates = _order(options["mask"], options["seq_idx"]), bool(options["activation"])
    out = x.new_empty(x.shape)
    state = modified(state) if state is not None and state.numel() else None
    grid, sizes = _tiling(x, weight)
    launch(
        _convolve, grid, *map(view, (out, x, weight, bias, state)), *order,
        *x.shape[1:], SILU=activates, PAST=block_for(weight.shape[1] - 1, 1), **sizes,
    )  # fmt: skip
    return out


def backward(
    grad: Tensor, needs: Collection[str], x: Tensor, weight: Tensor, bias: Any, **options: Any
) -> dict[str, Tensor]:
    (grid, sizes), order = _tiling(x, weight), _order(options["mask"], options["seq_idx"])
    d_sums, d_x = x.new_empty(x.shape, dtype=torch.float32), x.new_empty(x.shape)
    trains = "weight" in needs or "bias" in needs
    parts = d_sums.new_empty(grid[0], weight.shape[1] + 1, len(weight)) if trains else None
    launch(
        _sum_gradients, grid, *map(view, (d_sums, parts, grad, x, weight, bias)), *order,
        *x.shape[1:], SILU=bool(options["activation"]), **sizes,
    )  # fmt: skip
    launch(
        _input_gradient, grid, *map(view, (d_x, d_sums, weight)), order[0], order[2],
        *x.shape[1:], **sizes,
    )  # fmt: skip
    if parts is None:
        return {"x": d_x}
    totals = parts.sum(0)
    return {"x": d_x, "weight": totals[:-1].t(), "bias": totals[-1]}


def _tiling(x: Tensor, weight: Tensor) -> tuple[tuple[int, int], dict[str, int]]:
    batch, length, channels = x.shape
    tokens = 1 if length == 1 else TOKENS
    grid = batch * blocks(length, tokens), blocks(channels, _CHANNELS)
    return grid, {"TAPS": weight.shape[1], "TOKENS": tokens, "CHANNELS": _CHANNELS}


def _order(mask: Tensor | None, seq_idx: Tensor | None) -> tuple[Any, Any, Any]:
    """Return each place's token [B, S], the count of real tokens [B], and each place's document."""
    documents = None if seq_idx is None else number_documents(seq_idx)
    if mask is None:
        return None, None, view(documents)
    order = (~mask).to(torch.uint8).argsort(dim=1, stable=True)
    return view(order), mask.sum(1), None if documents is None else view(documents.gather(1, order))


@triton.jit
def _own_tile(length: tl.tensor, TOKENS: tl.constexpr, CHANNELS: tl.constexpr) -> tl.tuple:
    parts = (length + TOKENS - 1) // TOKENS
    place = tl.program_id(0) % parts * TOKENS + tl.arange(0, TOKENS)[:, None]
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    return tl.program_id(0) // parts, place, channel


@triton.jit
def _look_up(table: tl.tuple, batch: tl.tensor, place: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Return a place's entry in `table`, or 0 outside the row. With no table, return the place."""
    found = place
    if table is not None:
        found = tl.load(at(table, (batch, place)), (place >= 0) & (place < length), other=0)
    return found


@triton.jit
def _seen(
    sources: tl.tuple,
    batch: tl.tensor,
    place: tl.tensor,
    observer: tl.tensor,
    channel: tl.tensor,
    length: tl.tensor,
    live: tl.tensor,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """Load the inputs at `place`, with zeros for those in another document than `observer`."""
    if sources[3] is not None:
        document = _look_up(sources[3], batch, observer, length)
        live = live & (_look_up(sources[3], batch, place, length) == document)
    token = _look_up(sources[2], batch, place, length)
    values = read(sources[0], (batch, token, channel), live & (place >= 0))
    if sources[1] is not None:
        values += read(sources[1], (batch, place + (TAPS - 1), channel), live & (place < 0))
    return values


@triton.jit
def _sums(
    sources: tl.tuple,
    weight: tl.tuple,
    bias: tl.tuple,
    batch: tl.tensor,
    place: tl.tensor,
    channel: tl.tensor,
    length: tl.tensor,
    channels: tl.tensor,
    TAPS: tl.constexpr,
) -> tl.tensor:
    live = (place < length) & (channel < channels)
    sums = tl.zeros(live.shape, tl.float32)
    if bias is not None:
        sums += read(bias, (channel,), channel < channels)
    for tap in tl.static_range(TAPS):
        seen = _seen(sources, batch, place - (TAPS - 1 - tap), place, channel, length, live, TAPS)
        sums += seen * read(weight, (channel, tap), channel < channels)
    return sums


@triton.jit(do_not_specialize=["length"])
def _convolve(
    out: tl.tuple,
    x: tl.tuple,
    weight: tl.tuple,
    bias: tl.tuple,
    state: tl.tuple,
    order: tl.tuple,
    counts: tl.tensor,
    documents: tl.tuple,
    length: tl.tensor,
    channels: tl.tensor,
    SILU: tl.constexpr,
    PAST: tl.constexpr,
    TAPS: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    batch, place, channel = _own_tile(length, TOKENS, CHANNELS)
    if TOKENS == 1:
        touch(weight, (channel, 0), channel < channels, HOPPER)
        touch(bias, (channel,), channel < channels, HOPPER)
        for earlier in tl.static_range(TAPS - 1):
            touch(state, (batch, earlier, channel), channel < channels, HOPPER)
    wait(HOPPER)
    sources = (x, state, order, documents)
    count = length if counts is None else tl.load(counts + batch)
    sums = _sums(sources, weight, bias, batch, place, channel, length, channels, TAPS)
    if state is not None:
        slot = tl.arange(0, PAST)[:, None]
        first = tl.program_id(0) == batch * ((length + TOKENS - 1) // TOKENS)
        kept = first & (slot < TAPS - 1) & (channel < channels)
        latest = _seen(
            sources, batch, count - (TAPS - 1) + slot, count - 1, channel, length, kept, TAPS
        )
        tl.debug_barrier()  # other threads have read the old state
        tl.store(at(state, (batch, slot, channel)), latest, kept)
    values = tl.where(place < count, silu(sums) if SILU else sums, 0.0)
    token = _look_up(order, batch, place, length)
    tl.store(at(out, (batch, token, channel)), values, (place < length) & (channel < channels))


@triton.jit(do_not_specialize=["length"])
def _sum_gradients(
    d_sums: tl.tuple,
    parts: tl.tuple,
    grad: tl.tuple,
    x: tl.tuple,
    weight: tl.tuple,
    bias: tl.tuple,
    order: tl.tuple,
    counts: tl.tensor,
    documents: tl.tuple,
    length: tl.tensor,
    channels: tl.tensor,
    SILU: tl.constexpr,
    TAPS: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Store the gradient before the activation, and partial sums for the weight and the bias."""
    batch, place, channel = _own_tile(length, TOKENS, CHANNELS)
    sources = (x, None, order, documents)
    count = length if counts is None else tl.load(counts + batch)
    real = (place < count) & (channel < channels)
    slopes = read(grad, (batch, _look_up(order, batch, place, length), channel), real)
    if SILU:
        sums = _sums(sources, weight, bias, batch, place, channel, length, channels, TAPS)
        slopes = tl.where(real, slopes * silu_slope(sums), 0.0)
    tl.store(at(d_sums, (batch, place, channel)), slopes, (place < length) & (channel < channels))
    if parts is not None:
        for tap in tl.static_range(TAPS + 1):
            terms = slopes
            if tap < TAPS:
                earlier = place - (TAPS - 1 - tap)
                terms *= _seen(sources, batch, earlier, place, channel, length, real, TAPS)
            target = at(parts, (tl.program_id(0), tap, channel))
            tl.store(target, tl.sum(terms, 0, keep_dims=True), channel < channels)


@triton.jit(do_not_specialize=["length"])
def _input_gradient(
    d_x: tl.tuple,
    d_sums: tl.tuple,
    weight: tl.tuple,
    order: tl.tuple,
    documents: tl.tuple,
    length: tl.tensor,
    channels: tl.tensor,
    TAPS: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    batch, place, channel = _own_tile(length, TOKENS, CHANNELS)
    sums = tl.zeros([TOKENS, CHANNELS], tl.float32)
    for tap in tl.static_range(TAPS):
        later = place + (TAPS - 1 - tap)
        live = (later < length) & (channel < channels)
        seen = _seen((d_sums, None, None, documents), batch, later, place, channel, length, live, 1)
        sums += seen * read(weight, (channel, tap), channel < channels)
    token = _look_up(order, batch, place, length)
    tl.store(at(d_x, (batch, token, channel)), sums, (place < length) & (channel < channels))
