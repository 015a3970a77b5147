"""Attention and its cache.

B batch, H heads, G key heads, S queries, T keys, D width of a key, V width of a value.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_efficient_attention, can_use_flash_attention
from torch.utils.weak import WeakTensorKeyDictionary

from boostr.ops.arguments import (
    Dims,
    InvalidArgument,
    capturing,
    check_dtype,
    check_number,
    check_range,
    has_values,
)
from boostr.ops.checking import normal, padding, sliced
from boostr.ops.registry import Sample, op
from boostr.ops.torch_internals import flash_attention, version_of

_MAX_RUNS = 64
_cached_runs = WeakTensorKeyDictionary()  # all layers share the spans, so the GPU is read once


def _validate(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> None:
    dims = Dims({"2": 2})
    dims.floats("q", q, "BHSD")
    dims.floats("k", k, "BGTD")
    dims.floats("v", v, "BGTV")
    check_dtype("k", k, q.dtype)
    check_dtype("v", v, q.dtype)
    check_options(dims, k, **options)


def check_options(dims: Dims, k: Tensor, *, spans: Tensor | None, **options: Any) -> None:
    """Check the rest of a call to attention, once `dims` has the sizes of q, k and v."""
    scale, dropout = options["scale"], options["dropout"]
    dims.optional_floats("sinks", options["sinks"], "H")
    if not dims["G"] or dims["H"] % dims["G"]:
        raise InvalidArgument("k", f"a head count that divides H={dims['H']}", list(k.shape))
    if spans is None and dims["T"] < dims["S"]:
        raise InvalidArgument("k", f"at least S={dims['S']} keys", list(k.shape))
    dims.optional_integers("spans", spans, "BS2")
    check_range("spans", spans, 0, dims["T"])
    check_number("scale", 1.0 if scale is None else scale)
    check_number("dropout", dropout)
    if not 0 <= dropout < 1:
        raise InvalidArgument("dropout", "a probability below 1", dropout)


def _validate_write(cache: Tensor, new: Tensor, slots: Tensor) -> None:
    dims = Dims()
    are_codes = getattr(cache, "dtype", None) == torch.int8  # which are only ever moved
    check = partial(dims.of_dtype, dtype=torch.int8) if are_codes else dims.floats
    check("cache", cache, "BGTD")
    check("new", new, "BGSD")
    dims.integers("slots", slots, "BS")
    check_range("slots", slots, -1, dims["T"] - 1)


def _samples(dtype: torch.dtype) -> Iterator[Sample]:
    sizes = [(1, 1, 1, 1, 2, 8), (2, 9, 3, 1, 300, 64), (3, 10, 2, 1, 70, 24), (1, 4, 4, 5, 9, 80)]
    sizes += [(2, 4, 2, 33, 33, 16), (1, 6, 2, 150, 290, 64), (2, 3, 1, 19, 140, 21)]
    sizes += [(1, 16, 1, 1, 101, 150), (2, 3, 1, 8, 420, 64)]
    for batch, heads, groups, queries, keys, width in sizes:
        q = sliced(dtype, batch, queries, heads, width).transpose(1, 2)
        k, v = normal(dtype, batch, groups, keys, width), sliced(dtype, batch, groups, keys, width)
        spans = torch.randint(keys + 1, (batch, queries, 2)).sort().values
        spans[-1, 0] = 1  # an empty span
        yield Sample(q, k, v)
        yield Sample(q, k, v, spans=spans, scale=0.3)
        narrow = sliced(dtype, batch, groups, keys, width // 2 + 1)
        yield Sample(q, k, narrow, spans=spans, sinks=sliced(dtype, heads, step=2) * 3)
    latents, spans = normal(dtype, 1, 1, 260, 576), torch.tensor([[[0, 259], [1, 260]]])
    yield Sample(normal(dtype, 1, 3, 2, 576), latents, latents[..., :512], spans=spans)


def _write_samples(dtype: torch.dtype) -> Iterator[Sample]:
    for length, width in (1, 64), (11, 21):
        mask = padding(3, length)
        slots = torch.where(mask, mask.cumsum(1) + 2, -1)
        new = sliced(dtype, 3, length, 2, width).transpose(1, 2)
        yield Sample(normal(dtype, 3, 2, 15, width), new, slots)


@op(samples=_samples, validate=_validate, autocast=True)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    spans: Tensor | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
    sinks: Tensor | None = None,
) -> Tensor:
    """Return the attention [B, H, S, V] of q [B, H, S, D] over k [B, G, T, D] and v [B, G, T, V].

    Head h reads key head h // (H / G). Query s sees the keys in `range(*spans[b, s])`, and gives
    zeros if there are none. Without `spans`, attention is causal, with the last query at the last
    key. Scores are multiplied by `scale`, by default D ** -0.5, and `dropout` applies to the
    attention weights. `sinks` [H] gives each head one more score, which is not scaled: it takes
    its share of the softmax, but has no value. Raises `InvalidArgument` for mismatched tensors or a
    span outside the keys.
    """
    queries, keys = q.shape[2], k.shape[2]
    if q.is_cuda and q.numel() and has_values(q) and (spans is None or has_values(spans)):
        if sinks is None and (mixed := attend_in_runs(q, k, v, spans, scale, dropout)) is not None:
            return mixed
        q, (k, v) = _aligned(q), _repeat_heads(q, k, v)
    if spans is None and sinks is None and queries == keys:
        return F.scaled_dot_product_attention(
            q, k, v, dropout_p=dropout, is_causal=True, scale=scale, enable_gqa=True
        )
    if spans is None:
        ends = torch.arange(keys - queries + 1, keys + 1, device=q.device)
        spans = torch.stack([torch.zeros_like(ends), ends], -1)[None]
    elif spans.is_cpu and spans.numel() and has_values(spans):
        keys = max(int(spans.max()), 1)  # most of a cache is often still empty
        k, v = k[:, :, :keys], v[:, :, :keys]
    key = torch.arange(k.shape[2], device=q.device)
    starts, ends = spans[:, None, :, :1], spans[:, None, :, 1:]
    empty = starts >= ends
    visible = (starts <= key) & (key < ends) | empty  # a softmax over nothing would be NaN
    if sinks is not None:  # a sink is a key and a value of zeros, with its score in the mask
        k, v = (F.pad(tensor, (0, 0, 0, 1)) for tensor in (k, v))
        hidden = torch.where(F.pad(visible, (0, 1), value=True), 0.0, -torch.inf).to(q.dtype)
        visible = hidden + F.pad(sinks.to(q.dtype)[:, None, None], (len(key), 0))
    mixed = F.scaled_dot_product_attention(
        q, k, v, attn_mask=visible, dropout_p=dropout, scale=scale, enable_gqa=True
    )
    return mixed.masked_fill(empty, 0)


@op(samples=_write_samples, validate=_validate_write)
def write_cache(cache: Tensor, new: Tensor, slots: Tensor) -> Tensor:
    """Store token s of new [B, G, S, D] at `slots[b, s]` of cache [B, G, T, D], and return cache.

    The cache is changed in place. A slot of -1 stores nothing, and a row's other slots must differ.
    Raises `InvalidArgument` for mismatched tensors or a slot outside the cache.
    """
    if not slots.numel() or not cache.numel():
        return cache
    # A skipped token repeats one of its row's writes, so that no shape depends on the values.
    rows = torch.arange(len(slots), device=slots.device)[:, None]
    token = torch.arange(slots.shape[1], device=slots.device)
    source = torch.where(slots >= 0, token, slots.argmax(1, keepdim=True))
    target = slots[rows, source]
    safe = target.clamp(min=0)
    values = new[rows, :, source].to(cache.dtype)  # [B, S, G, D]
    values = torch.where(target[..., None, None] >= 0, values, cache[rows, :, safe])
    cache[rows, :, safe] = torch.where((source == token)[..., None, None], values, values.detach())
    return cache


class _Run(NamedTuple):
    """Consecutive queries with causal spans. The last one sees the keys from `start` to `end`."""

    queries: int
    start: int
    end: int


def attend_in_runs(
    q: Tensor, k: Tensor, v: Tensor, spans: Tensor | None, scale: float | None, dropout: float
) -> Tensor | None:
    """Compute `attention` on a GPU as a few causal runs, or return None if a mask is better.

    torch's fastest kernels take no mask. But the spans of a prompt, and of packed or padded rows,
    fall into a few runs that are each plain causal attention.
    """
    rows = [[_Run(q.shape[2], 0, k.shape[2])]] if spans is None else _runs(spans, k.shape[2])
    if rows is None:
        return None
    # [B, S, H, D] is the layout of the projections before and after, so nothing is copied.
    tensors = [_aligned(tensor).transpose(1, 2) for tensor in (q, k, v)]
    each = zip(rows, *(t.split(1) if len(rows) > 1 else [t] for t in tensors), strict=True)
    parts = [_attend_row(runs, *row, scale=scale, dropout=dropout) for runs, *row in each]
    return _cat(parts, 0).transpose(1, 2)


def is_fused_by_torch(q: Tensor, k: Tensor, v: Tensor, spans: Tensor | None) -> bool:
    """Return whether `attend_in_runs` would train on a GPU with no mask and no matrix of scores."""
    if not q.is_cuda or q.shape[3] % 8 or v.shape[3] != q.shape[3]:
        return False
    if spans is not None and not has_values(spans):
        return False
    like = q.new_empty(1, 1, 2, q.shape[3], requires_grad=True)
    settings = SDPAParams(like, like, like, None, 0.0, False, False)
    has_flash = can_use_flash_attention(settings)
    if not has_flash and not can_use_efficient_attention(settings):
        return False
    rows = [[_Run(q.shape[2], 0, k.shape[2])]] if spans is None else _runs(spans, k.shape[2])
    if rows is None:
        return False
    # Only the flash kernel is causal without a mask when keys precede the first query.
    return has_flash or all(run.end - run.start in (0, run.queries) for row in rows for run in row)


def _repeat_heads(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Repeat keys and values for each query head, which all but the flash kernels need."""
    sharing = q.shape[1] // k.shape[1]
    return k.repeat_interleave(sharing, 1), v.repeat_interleave(sharing, 1)


def _aligned(tensor: Tensor) -> Tensor:
    """Copy `tensor` unless it is aligned to 16 bytes, which some of torch's kernels assume."""
    steps = tensor.storage_offset(), *tensor.stride()[:-1]
    fits = tensor.stride(-1) == 1 and not any(step * tensor.itemsize % 16 for step in steps)
    return tensor if fits else tensor.clone(memory_format=torch.contiguous_format)


def _attend_row(runs: list[_Run], *tensors: Tensor, scale: float | None, dropout: float) -> Tensor:
    q, k, v = tensors
    counts = [run.queries for run in runs]
    starts = [0, *(run.end for run in runs)]
    if starts == [*(run.start for run in runs), k.shape[1]]:  # split has a cheaper backward pass
        lengths = [run.end - run.start for run in runs]
        keys, values = (_split(t, lengths) for t in (k, v))
    else:
        keys, values = ([t[:, run.start : run.end] for run in runs] for t in (k, v))
    parts = [
        _causal([t.transpose(1, 2) for t in part], scale, dropout).transpose(1, 2)
        for part in zip(_split(q, counts), keys, values, strict=True)
    ]
    return _cat(parts, 1)


def _cat(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _split(tensor: Tensor, lengths: list[int]) -> list[Tensor]:
    return [tensor] if len(lengths) == 1 else list(tensor.split(lengths, 1))


def _causal(tensors: list[Tensor], scale: float | None, dropout: float) -> Tensor:
    q, k, v = tensors
    if not k.shape[2]:
        return q.new_zeros(*q.shape[:3], v.shape[3])
    settings = SDPAParams(q, k, v, None, dropout, False, True)
    fits = q.shape[3] % 8 == 0 and v.shape[3] == q.shape[3]
    if q.is_cuda and fits and can_use_flash_attention(settings):
        # Called directly, this kernel aligns the last query with the last key. SDPA might also
        # pick cuDNN's kernel instead, which is compiled again for each new length.
        return flash_attention(q, k, v, dropout, is_causal=True, scale=scale)[0]  # type: ignore[no-any-return]
    mask, earlier = None, k.shape[2] - q.shape[2]
    if earlier:
        mask = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(earlier)
        if q.shape[2] < q.shape[3]:  # for few queries, the mask is less to repeat than the keys
            mask, stacked = mask.repeat(q.shape[1] // k.shape[1], 1), (*k.shape[:2], -1, q.shape[3])
            mixed = F.scaled_dot_product_attention(
                q.reshape(stacked), k, v, mask, dropout, scale=scale
            )
            return mixed.reshape(*q.shape[:3], -1)
    k, v = _repeat_heads(q, k, v)
    return F.scaled_dot_product_attention(q, k, v, mask, dropout, not earlier, scale=scale)


def _runs(spans: Tensor, keys: int) -> list[list[_Run]] | None:
    """Return each row's runs, or one row's if all are alike, or None if a mask is better."""
    if capturing(spans):
        return None
    if spans.is_inference():  # it has no version counter, so a change could not be detected
        return _find_runs(spans, keys)
    state = version_of(spans), keys
    if (known := _cached_runs.get(spans)) is None or known[0] != state:
        _cached_runs[spans] = known = state, _find_runs(spans, keys)
    return known[1]  # type: ignore[no-any-return]


def _find_runs(spans: Tensor, keys: int) -> list[list[_Run]] | None:
    spans = spans.cpu().clamp(0, keys)
    spans = spans * (spans[..., :1] < spans[..., 1:])
    starts, ends = (spans[:1] if (spans == spans[:1]).all() else spans).unbind(-1)
    empty = ends == 0
    follows = (starts.diff() == 0) & (ends.diff() == 1) & ~empty[:, :-1]
    closes = F.pad(~(follows | empty[:, 1:] & empty[:, :-1]), (0, 1), value=True)
    if closes.sum() > _MAX_RUNS or empty.all():
        return None
    rows = []
    for row, flags in enumerate(closes):
        lasts = flags.nonzero()[:, 0]
        counts = lasts.diff(prepend=lasts.new_tensor([-1]))
        columns = (column.tolist() for column in (counts, starts[row, lasts], ends[row, lasts]))
        rows.append([_Run(*run) for run in zip(*columns, strict=True)])
    return rows
