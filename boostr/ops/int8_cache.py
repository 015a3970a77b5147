"""Attention over keys and values that are stored in eight bits. Shapes are as in `attention.py`.

A token's key or value in one head is `hadamard(codes * scale)`. The transform spreads a few large
channels over all of them, so that those few do not set the step for the rest. It is symmetric, so
attention applies it to the queries and the output, and reads the codes as they are.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from boostr.ops.arguments import Dims, check_range, has_values, wide_dtype
from boostr.ops.attention import attention, check_options, write_cache
from boostr.ops.checking import normal, padding, sliced
from boostr.ops.registry import Sample, op


def hadamard_size(width: int) -> int:
    """Return how many channels are mixed together: the largest power of 2 that divides `width`."""
    return math.gcd(width, 1 << 30)


def hadamard(x: Tensor) -> Tensor:
    """Return the Walsh-Hadamard transform of each block of channels, in fp32 or wider.

    Applied twice, it multiplies by the block's size. The kernels add in this same order.
    """
    x = x.to(wide_dtype(x))
    for level in range(hadamard_size(x.shape[-1]).bit_length() - 1):
        low, high = x.unflatten(-1, (x.shape[-1] >> level + 1, 2, 1 << level)).unbind(-2)
        x = torch.stack([low + high, low - high], -2).flatten(-3)
    return x


def to_int8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return int8 codes [..., D] and fp32 scales [...]. A NaN stays in its scale."""
    x = hadamard(x.detach().float())
    step = x.abs().amax(-1, keepdim=True) * (1 / 127)
    codes = (x / step).nan_to_num(0, 0, 0).clamp(-127, 127).round().to(torch.int8)
    return codes, step[..., 0] / hadamard_size(x.shape[-1])


def _check_stored(dims: Dims, arg: str, codes: Tensor, scales: Tensor, letters: str) -> None:
    dims.of_dtype(arg, codes, letters, torch.int8)
    dims.of_dtype(f"{arg}_scales", scales, "BGT", torch.float32)


def _validate(
    q: Tensor, k: Tensor, v: Tensor, k_scales: Tensor, v_scales: Tensor, **options: Any
) -> None:
    dims = Dims({"2": 2})
    dims.floats("q", q, "BHSD")
    _check_stored(dims, "k", k, k_scales, "BGTD")
    _check_stored(dims, "v", v, v_scales, "BGTV")
    check_options(dims, k, **options)


def _validate_write(cache: Tensor, cache_scales: Tensor, new: Tensor, slots: Tensor) -> None:
    dims = Dims()
    _check_stored(dims, "cache", cache, cache_scales, "BGTD")
    dims.floats("new", new, "BGSD")
    dims.integers("slots", slots, "BS")
    check_range("slots", slots, -1, dims["T"] - 1)


def _samples(dtype: torch.dtype) -> Iterator[Sample]:
    sizes = [(1, 1, 1, 1, 2, 8), (2, 9, 3, 1, 300, 64), (3, 10, 2, 1, 70, 24), (1, 4, 4, 5, 9, 80)]
    sizes += [(1, 6, 2, 8, 333, 128), (1, 6, 2, 70, 210, 64), (2, 3, 1, 19, 140, 21)]
    for batch, heads, groups, queries, keys, width in sizes:
        q = sliced(dtype, batch, queries, heads, width).transpose(1, 2)
        (k, k_scales), (v, v_scales), (narrow, narrow_scales) = (
            to_int8(torch.randn(batch, groups, keys, n)) for n in (width, width, width // 2)
        )
        spans = torch.randint(keys + 1, (batch, queries, 2)).sort().values
        spans[-1, 0] = 1  # an empty span
        sinks = sliced(dtype, heads, step=2) * 3
        yield Sample(q, k, v, k_scales, v_scales)
        yield Sample(q, k, narrow, k_scales, narrow_scales, spans=spans, scale=0.1, sinks=sinks)


def _write_samples(dtype: torch.dtype) -> Iterator[Sample]:
    for length, width in (1, 64), (2, 256), (5, 24), (11, 21):
        mask = padding(3, length)
        new = sliced(dtype, 3, length, 2, width).transpose(1, 2)
        new[0, 0] = 0
        held = to_int8(normal(dtype, 3, 2, 15, width))
        yield Sample(*held, new, torch.where(mask, mask.cumsum(1) + 2, -1))


@op(samples=_samples, validate=_validate)
def int8_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_scales: Tensor,
    v_scales: Tensor,
    *,
    spans: Tensor | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
    sinks: Tensor | None = None,
) -> Tensor:
    """Return `attention` over the int8 codes and scales [B, G, T] that `write_int8_cache` wrote."""
    used = k.shape[2]
    if spans is not None and spans.is_cpu and spans.numel() and has_values(spans):
        used = max(int(spans.max()), 1)  # most of a cache is often still empty
    rotated = hadamard(q)
    k, v = (
        codes[:, :, :used] * scales[:, :, :used, None].to(rotated.dtype)
        for codes, scales in ((k, k_scales), (v, v_scales))
    )
    out = attention.reference(rotated, k, v, spans=spans, scale=scale, dropout=dropout, sinks=sinks)
    return hadamard(out).to(q.dtype)


@op(samples=_write_samples, validate=_validate_write)
def write_int8_cache(
    cache: Tensor, cache_scales: Tensor, new: Tensor, slots: Tensor
) -> tuple[Tensor, Tensor]:
    """Round `new` to eight bits, and store its codes and scales in place, as `write_cache` does."""
    codes, scales = to_int8(new)
    write_cache.reference(cache, codes, slots)
    write_cache.reference(cache_scales[..., None], scales[..., None], slots)
    return cache, cache_scales
