"""Attention for several queries, or over a latent. `ops/attention.py` has the shapes.

The kernel reads each query's span on the device, so windows, pads and packed documents need no
mask, and a pass of a few tokens can be captured in a graph.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from boostr.ops.cuda import attention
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

_WIDEST_KEY, _WIDEST_VALUE = 576, 512  # those of a latent
_TOP_CODE = tl.constexpr(127.0)  # times a scale, it is as large as the values, so it fits fp16


def takes(q: Tensor, k: Tensor, v: Tensor, *, scale: float | None, **options: Any) -> bool:
    fits = k.shape[3] <= _WIDEST_KEY and v.shape[3] <= _WIDEST_VALUE
    return fits and (scale is None or scale > 0) and not options["dropout"]


def takes_wide(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> bool:
    """Heads this wide have no backward kernel, and fall back to the reference on their own."""
    return is_wide(k, v) and takes(q, k, v, **options)


def is_wide(k: Tensor, v: Tensor) -> bool:
    return max(k.shape[3], v.shape[3]) > attention.MAX_WIDTH


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    spans: Tensor | None,
    scale: float | None,
    sinks: Tensor | None,
    code_scales: Sequence[Tensor] = (),
    **_: object,
) -> Tensor:
    """If k and v are int8 codes, `code_scales` has their scales, and the result is in fp32."""
    (batch, heads, length, width), (groups, keys, value_width) = q.shape, v.shape[1:]
    channels, rows = channels_of(k, v), length * heads // groups
    in_keys = _are_first_channels(v, k) and channels["VALUE_DIMS"] == channels["DIMS"]
    tiling = _tiling(
        q, rows, max(channels["DIMS"] + channels["REST"], channels["VALUE_DIMS"]), in_keys
    )
    programs, splits = blocks(rows, tiling.rows) * batch * groups, 1
    if has_few_queries(q) or is_wide(k, v):
        splits = attention.count_splits(keys, programs)
    out = parts = empty_by_token(q, value_width, torch.float32 if code_scales else q.dtype)
    logs = None
    if splits > 1:  # each split is stored as if it were a head
        parts = q.new_empty(batch, length, heads * splits, value_width, dtype=torch.float32)
        parts, logs = parts.transpose(1, 2), parts.new_empty(parts.shape[:3]).transpose(1, 2)
    launch(
        _attend_many, (programs, splits),
        *map(view, (parts, logs, q, k, None if in_keys else v, spans, sinks)),
        *map(view, code_scales or (None, None)),
        batch * groups, groups, heads // groups, length, keys, width, value_width,
        score_scale(q, scale), **channels, **tiling.options(),
    )  # fmt: skip
    if logs is not None:
        by_token = [t.transpose(1, 2).flatten(0, 1) for t in (out, parts, logs)]
        attention.join(*(t.unflatten(1, (heads, -1)) for t in by_token))
    return out


def _are_first_channels(v: Tensor, k: Tensor) -> bool:
    """Return whether v is `k[..., :V]`, as in latent attention, so that one load gives both."""
    same_start = v.storage_offset() == k.storage_offset()
    alike = same_start and v.stride() == k.stride() and v.shape[3] <= k.shape[3]
    return alike and v.untyped_storage() is k.untyped_storage()


def _tiling(q: Tensor, rows: int, dims: int, in_keys: bool) -> Tiling:
    """Choose tiles that fit shared memory, and whose sums fit the registers."""
    roomy = shared_bytes(q.device) >= 160 << 10
    if INTERPRETED:  # whose time depends on the number of tiles, not on their size
        return Tiling(128, 128, 4, 1)
    if dims > 320 and (q.itemsize == 4 or lacks_tensor_cores(q.device)):  # both hold fp32 tiles
        return Tiling(16 if roomy else 8, 16, 8, 1)
    if lacks_tensor_cores(q.device):
        return Tiling(16 if rows <= 16 or dims > 128 else 32, 16, 4 if dims <= 256 else 8, 1)
    if q.itemsize == 4:
        return Tiling(32 if roomy or dims <= 128 else 16, 16, 4, 1)
    if dims > 320:
        own = 16 if rows <= 16 or not roomy else 32
        if capability(q.device) != 90:
            return Tiling(own, 32, 8, 3 if roomy and in_keys else 2)
        if rows > 128 and not in_keys:
            return Tiling(64, 32, 8, 2)
        return Tiling(own, 64 if in_keys else 32, own // 4, 3)
    keys = 64 if dims <= 128 else 32
    if rows <= 16:
        return Tiling(16, keys, 4, 2)
    if capability(q.device) == 90 and rows > 64:
        return Tiling(128, 64 if dims <= 192 else 32, 8, 3)
    return Tiling(64, keys, 4, 2)


@triton.jit(do_not_specialize=["pairs", "groups", "sharing", "length", "keys"])
def _attend_many(
    out: tl.tuple,
    logs: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    spans: tl.tuple,
    sinks: tl.tuple,
    k_scales: tl.tuple,
    v_scales: tl.tuple,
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
) -> None:
    """Attend a tile of rows over one split of its keys. With no v, the keys hold the values.

    `logs` gets the log-sum-exp of each split, by which they are joined.
    """
    batch, group, head, token = own_rows(pairs, groups, sharing, ROWS)
    live, split, splits = token < length, tl.program_id(1), tl.num_programs(1)
    starts, ends = load_spans(spans, batch, token, length, keys)
    # Some row sees the keys from `low` to `high`. All see those from `low` to `common`.
    low, high = tl.min(starts), tl.max(ends)
    common = tl.min(tl.where(live, tl.where(starts == low, ends, low), keys))
    per_split = tl.cdiv(tl.maximum(high - low, 0), splits * KEYS) * KEYS
    low += split * per_split
    high = tl.minimum(high, low + per_split)
    common = low + tl.maximum(tl.minimum(common, high) - low, 0) // KEYS * KEYS

    query = load_pieces(q, (batch, head[:, None], token[:, None], live[:, None]), width, DIMS, REST)
    best, total = start_softmax(sinks, head, live & (split == 0))
    mixed = tl.zeros([ROWS, VALUE_DIMS], tl.float32)
    factor = scale * LOG2_E
    for MASKED in tl.static_range(2):
        for first in range(common if MASKED else low, high if MASKED else common, KEYS):
            key = first + tl.arange(0, KEYS)
            there = key[:, None] < high if MASKED else tl.full([KEYS, 1], True, tl.int1)
            block = load_pieces(k, (batch, group, key[:, None], there), width, DIMS, REST)
            if k_scales is None:
                scores = scores_of(query, block, REST)
            else:  # every dtype holds the codes exactly, so the scales go on scores and weights
                codes = (block[0].to(query[0].dtype), block[1].to(query[0].dtype))
                scores = scores_of(query, codes, REST)
                scores *= read(k_scales, (batch, group, key), key < high)[None, :]
            if MASKED:
                visible = (key[None, :] >= starts[:, None]) & (key[None, :] < ends[:, None])
                scores = tl.where(visible, scores, float("-inf"))
            higher = tl.maximum(best, tl.max(scores, 1) * factor)
            probs, rescale = tl.exp2(scores * factor - higher[:, None]), tl.exp2(best - higher)
            if v is None:
                values = block[0]
            else:
                values = load_tile(
                    v, (batch, group, key[:, None], there), value_width, 0, VALUE_DIMS
                )
            best, total = higher, total * rescale + tl.sum(probs, 1)
            if v_scales is not None:
                probs *= read(v_scales, (batch, group, key), key < high)[None, :] * _TOP_CODE
                values = values.to(query[0].dtype)
            mixed = dot(probs.to(values.dtype), values, mixed * rescale[:, None])
    if v_scales is not None:
        mixed *= 1 / _TOP_CODE
    total, part = tl.where(total == 0, 1.0, total), head * splits + split
    place = (batch, part[:, None], token[:, None], live[:, None])
    store_tile(out, place, value_width, 0, mixed / total[:, None])
    if logs is not None:
        tl.store(at(logs, (batch, part, token)), (best + tl.log2(total)) / LOG2_E, live)
