"""Attention and its cache. B batch, H heads, G key heads, S queries, T keys, D head width."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from boostr.ops.arguments import (
    Dims,
    InvalidArgument,
    check_dtype,
    check_number,
    check_range,
    has_values,
)
from boostr.ops.attention_runs import aligned, in_runs, unshared
from boostr.ops.registry import op
from boostr.ops.samples import Sample, normal, padding, sliced


def _validate(
    q: Tensor, k: Tensor, v: Tensor, *, spans: Tensor | None, scale: float | None, dropout: float
) -> None:
    dims = Dims({"2": 2})
    dims.floats("q", q, "BHSD")
    dims.floats("k", k, "BGTD")
    dims.floats("v", v, "BGTD")
    check_dtype("k", k, q.dtype)
    check_dtype("v", v, q.dtype)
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
    dims.floats("cache", cache, "BGTD")
    dims.floats("new", new, "BGSD")
    dims.integers("slots", slots, "BS")
    check_range("slots", slots, -1, dims["T"] - 1)


def _samples(dtype: torch.dtype) -> Iterator[Sample]:
    sizes = [(1, 1, 1, 1, 2, 8), (2, 9, 3, 1, 300, 64), (3, 10, 2, 1, 70, 24), (1, 4, 4, 5, 9, 80)]
    sizes += [(2, 4, 2, 33, 33, 16), (1, 6, 2, 150, 290, 64), (2, 3, 1, 19, 140, 21)]
    for batch, heads, groups, queries, keys, width in sizes:
        q = sliced(dtype, batch, queries, heads, width).transpose(1, 2)
        k, v = normal(dtype, batch, groups, keys, width), sliced(dtype, batch, groups, keys, width)
        spans = torch.randint(keys + 1, (batch, queries, 2)).sort().values
        spans[-1, 0] = 1  # an empty span
        yield Sample(q, k, v)
        yield Sample(q, k, v, spans=spans, scale=0.3)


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
) -> Tensor:
    """Softmax attention of q [B, H, S, D] over k and v [B, G, T, D], giving [B, H, S, D].

    Head h reads key head h // (H / G). Query s sees the keys from `spans[b, s, 0]` up to, and not
    including, `spans[b, s, 1]`, and gives zeros if there are none. Without `spans` it is causal,
    with the last query at the last key. Scores are multiplied by `scale`, by default D ** -0.5.
    """
    queries, keys = q.shape[2], k.shape[2]
    if q.is_cuda and q.numel() and has_values(q) and (spans is None or has_values(spans)):
        if (mixed := in_runs(q, k, v, spans, scale, dropout)) is not None:
            return mixed
        q, (k, v) = aligned(q), unshared(q, k, v)
    if spans is None and queries == keys:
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
    mixed = F.scaled_dot_product_attention(
        q, k, v, attn_mask=visible, dropout_p=dropout, scale=scale, enable_gqa=True
    )
    return mixed.masked_fill(empty, 0)


@op(samples=_write_samples, validate=_validate_write)
def write_cache(cache: Tensor, new: Tensor, slots: Tensor) -> Tensor:
    """Store token s of new [B, G, S, D] at `slots[b, s]` of cache [B, G, T, D], and return cache.

    Works in place. A slot of -1 stores nothing; a row's other slots must differ.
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
