"""The backward pass of attention. `ops/attention.py` has the shapes.

As in FlashAttention-2, the weights P are recomputed tile by tile from each row's log-sum-exp, so
memory is linear in the tokens. With dP = dO V^T, and `means` the sum of P * dP over a row, the
scores' gradient is dS = P * (dP - means). Then dQ = dS K, dK = dS^T Q and dV = P^T dO.

One kernel sums over keys for dQ, and another over queries for dK and dV. Both recompute dS. In
return nothing is added atomically, so the gradients repeat to the bit.

FlashAttention takes `means` from the saved output, as dO . O. But where one key has most of the
weight, dP - means cancels, and leaves little but the output's rounding to 16 bits. So a first pass
over the keys finds `means` in fp32, with the log-sum-exp, and the forward pass saves nothing.
"""

from collections.abc import Collection
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from boostr.ops.attention import is_fused_by_torch
from boostr.ops.autograd import NamedGradients
from boostr.ops.cuda import prompt_attention
from boostr.ops.cuda.attention_tiles import (
    LOG2_E,
    Tiling,
    channels_of,
    empty_by_token,
    has_few_queries,
    load_pieces,
    load_spans,
    load_tile,
    own_rows,
    score_scale,
    scores_of,
    start_softmax,
    store_tile,
)
from boostr.ops.cuda.language import at, dot, read
from boostr.ops.cuda.launch import (
    INTERPRETED,
    blocks,
    capability,
    lacks_tensor_cores,
    launch,
    shared_bytes,
    view,
)

_PROGRAMS = 512  # a few for each of a large GPU's multiprocessors, since their work is uneven


def takes(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> bool:
    """Training stays on torch's own kernels where those need no mask."""
    if prompt_attention.is_wide(k, v) or not prompt_attention.takes(q, k, v, **options):
        return False
    trains = torch.is_grad_enabled() and any(t.requires_grad for t in (q, k, v))
    return not (
        trains and options["sinks"] is None and is_fused_by_torch(q, k, v, options["spans"])
    )


def backward(
    grad: Tensor,
    needs: Collection[str],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    spans: Tensor | None,
    scale: float | None,
    sinks: Tensor | None,
    **_: object,
) -> NamedGradients:
    (batch, heads, length, width), (groups, keys, value_width) = q.shape, v.shape[1:]
    sharing, channels = heads // groups, channels_of(k, v)
    sizes = batch * groups, groups, sharing, length, keys, width, value_width, score_scale(q, scale)
    by_rows, by_keys = _tilings(q, sum(channels.values()))
    options = channels | {"PRECISE": has_few_queries(q)}
    d_q = empty_by_token(q, width)
    means, logs = (q.new_empty(q.shape[:3], dtype=torch.float32) for _ in range(2))
    launch(
        _query_gradients, (blocks(length * sharing, by_rows.rows) * batch * groups,),
        *map(view, (d_q, means, logs, grad, q, k, v, spans, sinks)), *sizes,
        **options, **by_rows.options(),
    )  # fmt: skip
    found: NamedGradients = {"q": d_q}
    if sinks is not None and "sinks" in needs:  # a sink's value is zero, and so is its dP
        weights = (sinks.float()[:, None] * LOG2_E.value - logs).exp2()
        found["sinks"] = -(weights * means).sum((0, 2)).to(sinks.dtype)
    if "k" not in needs and "v" not in needs:
        return found

    tiles = blocks(keys, by_keys.keys)
    readers = q.new_empty(batch, tiles, 2, dtype=torch.int32)
    clipped = q.new_empty(batch, 2, length, dtype=torch.int32)
    launch(
        _find_readers, (batch * tiles,), *map(view, (readers, clipped, spans)), tiles, length, keys,
        KEYS=by_keys.keys, TOKENS=1024,
    )  # fmt: skip
    # With few tiles of keys, the heads that share them are split among programs, and summed after.
    programs = tiles * batch * groups
    parts = max(n for n in range(1, max(_PROGRAMS // programs, 1) + 1) if sharing % n == 0)
    dtype = k.dtype if parts == 1 else torch.float32
    sums = [k.new_empty(batch, keys, groups * parts, t.shape[3], dtype=dtype) for t in (k, v)]
    launch(
        _key_gradients, (programs, parts), *(view(each.transpose(1, 2)) for each in sums),
        *map(view, (means, logs, grad, q, k, v, clipped, readers)), *sizes,
        **options, **by_keys.options(),
    )  # fmt: skip
    if parts > 1:
        sums = [each.unflatten(2, (groups, parts)).sum(3).to(k.dtype) for each in sums]
    return found | {"k": sums[0].transpose(1, 2), "v": sums[1].transpose(1, 2)}


def _tilings(q: Tensor, dims: int) -> tuple[Tiling, Tiling]:
    """Return the tiles for dQ, and for dK and dV. `dims` is the channels of a key and a value."""
    if INTERPRETED:  # whose time depends on the number of tiles, not on their size
        return Tiling(128, 128, 4, 1), Tiling(128, 128, 4, 1)
    if q.itemsize == 4 or lacks_tensor_cores(q.device):
        own = 32 if dims <= 128 else 16 if dims <= 320 or shared_bytes(q.device) > 64 << 10 else 8
        return Tiling(own, 16, 4, 1), Tiling(16, own, 4, 1)
    if capability(q.device) == 90:
        if dims <= 320:
            return Tiling(128, 64, 8, 2), Tiling(64 if dims <= 128 else 32, 128, 8, 2)
        return Tiling(128, 32, 8, 2), Tiling(32, 32, 8, 2)
    if dims <= 256:
        return Tiling(64, 32, 4, 2), Tiling(32 if dims <= 128 else 16, 64, 4, 2)
    return Tiling(32, 16, 4, 2), Tiling(16, 32, 8, 2)


@triton.jit
def _add_product(a: tl.tensor, b: tl.tensor, sums: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    """Return sums + a @ b, with `a` rounded to b's dtype. If PRECISE, also add what that loses."""
    rounded = a.to(b.dtype)
    if PRECISE and b.dtype != tl.float32:
        sums = dot((a - rounded).to(b.dtype), b, sums)
    return dot(rounded, b, sums)


@triton.jit(do_not_specialize=["pairs", "groups", "sharing", "length", "keys"])
def _query_gradients(
    d_q: tl.tuple,
    means: tl.tuple,
    logs: tl.tuple,
    grad: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    spans: tl.tuple,
    sinks: tl.tuple,
    pairs: tl.tensor,
    groups: tl.tensor,
    sharing: tl.tensor,
    length: tl.tensor,
    keys: tl.tensor,
    width: tl.tensor,
    value_width: tl.tensor,
    scale: tl.tensor,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
    REST: tl.constexpr,
    VALUE_DIMS: tl.constexpr,
    PRECISE: tl.constexpr,
) -> None:
    """Store dQ, `means` and the log-sum-exp, in base 2, for a tile of rows."""
    batch, group, head, token = own_rows(pairs, groups, sharing, ROWS)
    live = token < length
    starts, ends = load_spans(spans, batch, token, length, keys)
    place = (batch, head[:, None], token[:, None], live[:, None])
    query = load_pieces(q, place, width, DIMS, REST)
    d_out = load_tile(grad, place, value_width, 0, VALUE_DIMS)
    low, high, factor = tl.min(starts), tl.max(ends), scale * LOG2_E
    best, total = start_softmax(sinks, head, live)
    mean = tl.zeros([ROWS], tl.float32)
    d_first, d_rest = tl.zeros(query[0].shape, tl.float32), tl.zeros(query[1].shape, tl.float32)
    for SECOND in tl.static_range(2):
        for first in range(low, high, KEYS):
            key = first + tl.arange(0, KEYS)
            seen = (batch, group, key[:, None], key[:, None] < high)
            block = load_pieces(k, seen, width, DIMS, REST)
            values = load_tile(v, seen, value_width, 0, VALUE_DIMS)
            visible = (key[None, :] >= starts[:, None]) & (key[None, :] < ends[:, None])
            scores = tl.where(visible, scores_of(query, block, REST) * factor, float("-inf"))
            d_probs = dot(d_out, tl.trans(values), tl.zeros([ROWS, KEYS], tl.float32))
            if SECOND:
                d_scores = tl.exp2(scores - best[:, None]) * (d_probs - mean[:, None])
                d_first = _add_product(d_scores, block[0], d_first, PRECISE)
                if REST > 0:
                    d_rest = _add_product(d_scores, block[1], d_rest, PRECISE)
            else:
                higher = tl.maximum(best, tl.max(scores, 1))
                probs, rescale = tl.exp2(scores - higher[:, None]), tl.exp2(best - higher)
                best, total = higher, total * rescale + tl.sum(probs, 1)
                mean = mean * rescale + tl.sum(probs * d_probs, 1)
        if not SECOND:
            total = tl.where(total == 0, 1.0, total)
            best, mean = best + tl.log2(total), mean / total
    tl.store(at(logs, (batch, head, token)), best, live)
    tl.store(at(means, (batch, head, token)), mean, live)
    store_tile(d_q, place, width, 0, d_first * scale)
    if REST > 0:
        store_tile(d_q, place, width, DIMS, d_rest * scale)


@triton.jit(do_not_specialize=["tiles", "length", "keys"])
def _find_readers(
    readers: tl.tuple,
    clipped: tl.tuple,
    spans: tl.tuple,
    tiles: tl.tensor,
    length: tl.tensor,
    keys: tl.tensor,
    KEYS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Store the range of the queries that see a tile of keys, and the spans in 32 bits."""
    batch, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    low, high = tl.zeros([TOKENS], tl.int32) + length, tl.zeros([TOKENS], tl.int32)
    for first in range(0, length, TOKENS):
        token = first + tl.arange(0, TOKENS)
        starts, ends = load_spans(spans, batch, token, length, keys)
        sees = (starts < (tile + 1) * KEYS) & (ends > tile * KEYS)
        low, high = tl.where(sees, tl.minimum(low, token), low), tl.where(sees, token + 1, high)
        tl.store(at(clipped, (batch, 0, token)), starts, (token < length) & (tile == 0))
        tl.store(at(clipped, (batch, 1, token)), ends, (token < length) & (tile == 0))
    tl.store(at(readers, (batch, tile, 0)), tl.min(low))
    tl.store(at(readers, (batch, tile, 1)), tl.max(high))


@triton.jit(do_not_specialize=["pairs", "groups", "sharing", "length", "keys"])
def _key_gradients(
    d_k: tl.tuple,
    d_v: tl.tuple,
    means: tl.tuple,
    logs: tl.tuple,
    grad: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    clipped: tl.tuple,
    readers: tl.tuple,
    pairs: tl.tensor,
    groups: tl.tensor,
    sharing: tl.tensor,
    length: tl.tensor,
    keys: tl.tensor,
    width: tl.tensor,
    value_width: tl.tensor,
    scale: tl.tensor,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
    REST: tl.constexpr,
    VALUE_DIMS: tl.constexpr,
    PRECISE: tl.constexpr,
) -> None:
    """Store dK and dV for a tile of keys, summed over one part of the heads that share them.

    Scores are held as [KEYS, ROWS], so that no product needs them transposed.
    """
    number, parts = tl.program_id(0), tl.num_programs(1)
    batch, group, tile = number % pairs // groups, number % groups, number // pairs
    part, own = group * parts + tl.program_id(1), sharing // parts
    key = tile * KEYS + tl.arange(0, KEYS)[:, None]
    block = load_pieces(k, (batch, group, key, key < keys), width, DIMS, REST)
    values = load_tile(v, (batch, group, key, key < keys), value_width, 0, VALUE_DIMS)
    d_first, d_rest = tl.zeros(block[0].shape, tl.float32), tl.zeros(block[1].shape, tl.float32)
    d_values, factor = tl.zeros([KEYS, VALUE_DIMS], tl.float32), scale * LOG2_E
    low, high = tl.load(at(readers, (batch, tile, 0))), tl.load(at(readers, (batch, tile, 1)))
    # One loop over tokens and heads keeps the pipeline full even if a window is short.
    for turn in range(tl.cdiv(tl.maximum(high - low, 0), ROWS) * own):
        head, token = part * own + turn % own, low + turn // own * ROWS + tl.arange(0, ROWS)
        live = token < high
        place = (batch, head, token[:, None], live[:, None])
        query = load_pieces(q, place, width, DIMS, REST)
        d_out = load_tile(grad, place, value_width, 0, VALUE_DIMS)
        starts = tl.load(at(clipped, (batch, 0, token)), live, other=0)
        ends = tl.load(at(clipped, (batch, 1, token)), live, other=0)
        visible = (key >= starts[None, :]) & (key < ends[None, :])
        log = read(logs, (batch, head, token), live)
        probs = tl.where(
            visible, tl.exp2(scores_of(block, query, REST) * factor - log[None, :]), 0.0
        )
        d_values = _add_product(probs, d_out, d_values, PRECISE)
        d_probs = dot(values, tl.trans(d_out), tl.zeros([KEYS, ROWS], tl.float32))
        d_probs -= read(means, (batch, head, token), live)[None, :]
        # Not `probs * d_probs` alone: the unused slots of a cache may hold NaN.
        d_scores = tl.where(visible, probs * d_probs, 0.0)
        d_first = _add_product(d_scores, query[0], d_first, PRECISE)
        if REST > 0:
            d_rest = _add_product(d_scores, query[1], d_rest, PRECISE)
    stored = (batch, part, key, key < keys)
    store_tile(d_v, stored, value_width, 0, d_values)
    store_tile(d_k, stored, width, 0, d_first * scale)
    if REST > 0:
        store_tile(d_k, stored, width, DIMS, d_rest * scale)
