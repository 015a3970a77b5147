"""Writes to the KV cache, and attention for one query. `ops/attention.py` has the shapes."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from boostr.ops.autograd import modified
from boostr.ops.cuda.language import at, dot, read, release, touch, wait
from boostr.ops.cuda.launch import block_for, blocks, lacks_tensor_cores, launch, view
from boostr.ops.cuda.rope import angles

MAX_WIDTH, MAX_SHARING = 256, 32
_PROGRAMS = 256  # enough to keep a large GPU busy
_MAX_SPLITS = 64
_AHEAD = tl.constexpr(256)  # keys that a program prefetches
UNSPLIT = 256  # keys; up to here, a second kernel to join the parts would cost more than it gains


def write_cache(cache: Tensor, new: Tensor, slots: Tensor) -> Tensor:
    batch, groups, length, width = new.shape
    launch(
        _write, (batch * length, blocks(groups, 8), blocks(width, 128)),
        *map(view, (modified(cache), new, slots)),
        groups, length, cache.shape[2], width, DIMS=128,
    )  # fmt: skip
    return cache


def decode(
    q: Tensor, k: Tensor, v: Tensor, *, spans: Tensor | None, scale: float | None, **options: Any
) -> Tensor:
    return _attention(q, k, v, spans, scale, (options["sinks"], *(None,) * 6), 0)


def step(
    q: Tensor,
    new_k: Tensor,
    new_v: Tensor,
    k: Tensor,
    v: Tensor,
    slots: Tensor,
    spans: Tensor,
    scale: float | None,
    rope: tuple[Tensor, Tensor, Tensor] | None,
    sinks: Tensor | None,
) -> Tensor:
    rows = min(len(rope[0]), len(rope[1])) if rope else 0
    extras = sinks, new_k, new_v, slots, *(rope or (None,) * 3)
    return _attention(q, modified(k), modified(v), spans, scale, extras, rows)


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spans: Tensor | None,
    scale: float | None,
    extras: tuple[Tensor | None, ...],
    rows: int,
) -> Tensor:
    (batch, heads, _, width), (_, groups, keys, _) = q.shape, k.shape
    dims, splits = block_for(width, 64), count_splits(keys, batch * groups)
    # A pipeline needs much shared memory, which keeps the kernel from starting beside a projection.
    block, stages = min(16384 // dims, 128), 1
    scalar = lacks_tensor_cores(q.device)
    if q.itemsize == 4 or scalar:
        block = 16
    elif keys > 512 * splits:
        block, stages = block // 2, 3
    out = parts = q.new_empty(q.shape)
    weights = None
    if splits > 1:
        parts = q.new_empty(batch, heads, splits, width, dtype=torch.float32)
        weights = parts.new_empty(batch, heads, splits)
    launch(
        _attend, (batch * groups, splits), *map(view, (parts, weights, q, k, v, spans, *extras)),
        groups, heads // groups, keys, width, rows, float(width**-0.5 if scale is None else scale),
        HEADS=16 if heads <= 16 * groups else MAX_SHARING, DIMS=dims,
        KEYS=block, num_stages=stages, num_warps=8 if scalar and dims > 64 else 4,
    )  # fmt: skip
    if weights is not None:
        join(out, parts, weights)
    return out


def count_splits(keys: int, programs: int) -> int:
    """Split the keys by the cache's capacity, not its length, so one graph serves every step."""
    splits = min(blocks(keys, 128), blocks(_PROGRAMS, programs), _MAX_SPLITS)
    return 1 if keys <= UNSPLIT else splits


def join(out: Tensor, parts: Tensor, weights: Tensor) -> None:
    """Average parts [B, H, splits, V] into out [B, H, 1, V], by the softmax of their weights."""
    batch, heads, splits, width = parts.shape
    launch(
        _join, (batch * heads, blocks(width, 64)), *map(view, (out, parts, weights)),
        heads, splits, width, SPLITS=_MAX_SPLITS, DIMS=64,
    )  # fmt: skip


@triton.jit(do_not_specialize=["groups", "length", "keys"])
def _write(
    cache: tl.tuple,
    new: tl.tuple,
    slots: tl.tuple,
    groups: tl.tensor,
    length: tl.tensor,
    keys: tl.tensor,
    width: tl.tensor,
    DIMS: tl.constexpr,
) -> None:
    batch, token = tl.program_id(0) // length, tl.program_id(0) % length
    group = tl.program_id(1) * 8 + tl.arange(0, 8)[:, None]
    dim = tl.program_id(2) * DIMS + tl.arange(0, DIMS)[None, :]
    slot = tl.load(at(slots, (batch, token)))
    live = (group < groups) & (dim < width) & (slot >= 0) & (slot < keys)
    tl.store(
        at(cache, (batch, group, slot, dim)), read(new, (batch, group, token, dim), live), live
    )


@triton.jit
def _load_rotated(
    x: tl.tuple,
    batch: tl.tensor,
    head: tl.tensor,
    dim: tl.tensor,
    live: tl.tensor,
    width: tl.tensor,
    rope: tl.tuple,
) -> tl.tensor:
    """Load the single token of x, and apply RoPE if caches are given."""
    values = read(x, (batch, head, 0, dim), live)
    if rope[0] is not None:
        low, half = dim < width // 2, width // 2
        row, pair = tl.load(at(rope[2], (batch, 0))), tl.where(low, dim, dim - half)
        cos, sin = angles(rope[0], rope[1], row, rope[3], pair, dim < width, x[0].dtype.element_ty)
        partners = read(x, (batch, head, 0, tl.where(low, dim + half, pair)), live)
        values = values * cos + partners * tl.where(low, -sin, sin)
    return values.to(x[0].dtype.element_ty)


@triton.jit
def _span(spans: tl.tuple, batch: tl.tensor, keys: tl.tensor, KEYS: tl.constexpr) -> tl.tuple:
    """Return the row's first key, its end, and the keys in a split, bypassing the L1 cache."""
    start, end = 0, keys
    if spans is not None:
        start = tl.load(at(spans, (batch, 0, 0)), volatile=True)
        end = tl.load(at(spans, (batch, 0, 1)), volatile=True)
        start = tl.minimum(tl.maximum(start, 0), keys).to(tl.int32)
        end = tl.minimum(tl.maximum(end, 0), keys).to(tl.int32)
    return start, end, tl.maximum(tl.cdiv(end - start, tl.num_programs(1) * KEYS), 1) * KEYS


@triton.jit(do_not_specialize=["groups", "keys", "rows"])
def _attend(
    parts: tl.tuple,
    weights: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    spans: tl.tuple,
    sinks: tl.tuple,
    new_k: tl.tuple,
    new_v: tl.tuple,
    slots: tl.tuple,
    cos: tl.tuple,
    sin: tl.tuple,
    positions: tl.tuple,
    groups: tl.tensor,
    sharing: tl.tensor,
    keys: tl.tensor,
    width: tl.tensor,
    rows: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    DIMS: tl.constexpr,
    KEYS: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """Attend one group's heads over one split of the keys, and store the log-sum-exp too."""
    release(HOPPER)
    batch, group = tl.program_id(0) // groups, tl.program_id(0) % groups
    split, splits = tl.program_id(1), tl.num_programs(1)
    own, dim = tl.arange(0, HEADS)[:, None], tl.arange(0, DIMS)[None, :]
    head, live = group * sharing + own, (own < sharing) & (dim < width)
    if HOPPER:  # the span may not be written yet, so it serves only as a hint
        start, end, per_split = _span(spans, batch, keys, KEYS)
        early, line = tl.arange(0, _AHEAD)[:, None], tl.arange(0, DIMS // 32)[None, :] * 32
        coming = start + split * per_split + early
        wanted = (early < per_split) & (coming < end) & (line < width)
        touch(k, (batch, group, coming, line), wanted, HOPPER)
        touch(v, (batch, group, coming, line), wanted, HOPPER)
    wait(HOPPER)
    start, end, per_split = _span(spans, batch, keys, KEYS)
    rope = (cos, sin, positions, rows)
    query = _load_rotated(q, batch, head, dim, live, width, rope)
    if slots is not None:  # the one program that may read the new token stores it
        slot = tl.load(at(slots, (batch, 0)))
        new_key = _load_rotated(new_k, batch, group, dim, dim < width, width, rope)
        new_value = read(new_v, (batch, group, 0, dim), dim < width)
        owner = tl.minimum(tl.maximum(slot - start, 0) // per_split, splits - 1)
        stored = (dim < width) & (owner == split) & (slot >= 0) & (slot < keys)
        tl.store(at(k, (batch, group, slot, dim)), new_key, stored)
        tl.store(at(v, (batch, group, slot, dim)), new_value, stored)
        tl.debug_barrier()

    best, total = tl.full([HEADS, 1], float("-inf"), tl.float32), tl.zeros([HEADS, 1], tl.float32)
    if sinks is not None:  # which count in the first split
        best = tl.where(split == 0, read(sinks, (head,), own < sharing), best)
        total = tl.where(split == 0, 1.0, total)
    mixed = tl.zeros([HEADS, DIMS], tl.float32)
    end = tl.minimum(end, start + split * per_split + per_split)
    for first in range(start + split * per_split, end, KEYS):
        key = first + tl.arange(0, KEYS)
        place, there = (batch, group, key[:, None], dim), (key[:, None] < end) & (dim < width)
        block = tl.trans(tl.load(at(k, place), there, other=0.0))
        scores = dot(query, block, tl.zeros([HEADS, KEYS], tl.float32)) * scale
        scores = tl.where(key[None, :] < end, scores, float("-inf"))
        higher = tl.maximum(best, tl.max(scores, 1, keep_dims=True))
        probs, rescale = tl.exp(scores - higher), tl.exp(best - higher)
        values = tl.load(at(v, place), there, other=0.0)
        mixed = dot(probs.to(values.dtype), values, mixed * rescale)
        best, total = higher, total * rescale + tl.sum(probs, 1, keep_dims=True)
    total = tl.where(total == 0, 1.0, total)
    tl.store(at(parts, (batch, head, split, dim)), mixed / total, live)
    if weights is not None:
        tl.store(at(weights, (batch, head, split)), best + tl.log(total), own < sharing)


@triton.jit(do_not_specialize=["heads", "splits"])
def _join(
    out: tl.tuple,
    parts: tl.tuple,
    weights: tl.tuple,
    heads: tl.tensor,
    splits: tl.tensor,
    width: tl.tensor,
    SPLITS: tl.constexpr,
    DIMS: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    wait(HOPPER)
    batch, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    split, dim = tl.arange(0, SPLITS)[:, None], tl.program_id(1) * DIMS + tl.arange(0, DIMS)
    logs = tl.load(at(weights, (batch, head, split)), split < splits, other=float("-inf"))
    inside = (split < splits) & (dim[None, :] < width)
    values = read(parts, (batch, head, split, dim[None, :]), inside)
    best = tl.max(logs)
    probs = tl.exp(logs - tl.where(best == float("-inf"), 0.0, best))
    total = tl.sum(probs)
    mixed = tl.sum(values * probs, 0) / tl.where(total == 0, 1.0, total)
    tl.store(at(out, (batch, head, 0, dim)), mixed, dim < width)
