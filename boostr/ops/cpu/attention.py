"""The Python side of attention. The forward functions follow the rule in `forward.py`."""

from typing import Any

import torch
from torch import Tensor

from boostr.ops.arguments import writable
from boostr.ops.attention import attention, write_cache
from boostr.ops.autograd import NamedGradients, modified
from boostr.ops.cpu.attaching import attach_op, attach_pair, is_dense
from boostr.ops.cpu.forward import empty_by_token
from boostr.ops.cpu.gradients import Needs, count_parts, padded, summed
from boostr.ops.cpu.launch import empty, launch, readable
from boostr.ops.int8_cache import int8_attention, write_int8_cache

# The decode kernel is the faster for up to this many (query, head) pairs to a key head.
_FEW_COLUMNS = 48
_FEW_QUERIES = 16  # it takes these in any case, since it rounds each as a decode step would


def attach() -> None:
    attach_op(write_cache, _write_cache, also=lambda cache, *_: writable(cache), reads=_reads)
    attach_op(
        write_int8_cache, _write_int8_cache, also=lambda c, s, *_: writable(c, s), reads=_reads
    )
    attach_op(int8_attention, _attend_int8, reads=_reads)
    attach_pair(attention, _attend, _backward, also=lambda q, k, v, **_: is_dense(k, v))


def _reads(*values: object) -> bool:
    """As `readable`, but also for dense rows of int8."""
    codes = [v for v in values if isinstance(v, Tensor) and v.dtype == torch.int8]
    others = (v for v in values if getattr(v, "dtype", None) != torch.int8)
    return readable(*others) and readable(*codes, rare=True) and is_dense(*codes)


def _write_cache(cache: Tensor, new: Tensor, slots: Tensor) -> Tensor:
    launch("write_cache", (cache, new, slots))
    return modified(cache)


def _write_int8_cache(
    cache: Tensor, cache_scales: Tensor, new: Tensor, slots: Tensor
) -> tuple[Tensor, Tensor]:
    launch("write_int8_cache", (cache, cache_scales, new, slots))
    return modified(cache), modified(cache_scales)


def _kernel_for(q: Tensor, k: Tensor) -> str:
    _, heads, queries, _ = q.shape
    is_few = queries <= _FEW_QUERIES or queries * heads <= _FEW_COLUMNS * k.shape[1]
    return "attention_decode" if is_few else "attention_tiled"


def _score_scale(q: Tensor, scale: float | None) -> float:
    return q.shape[3] ** -0.5 if scale is None else scale


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    spans: Tensor | None,
    scale: float | None,
    sinks: Tensor | None,
) -> Tensor:
    out = empty_by_token(q[..., :1].expand(-1, -1, -1, v.shape[3]))
    kernel, tensors, scalars = _kernel_for(q, k), (out, q, k, v, spans), (_score_scale(q, scale),)
    if sinks is None:
        launch(kernel, tensors, scalars)
    else:
        launch(f"{kernel}_sinks", (*tensors, sinks), scalars)
    return out


def _attend_int8(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_scales: Tensor,
    v_scales: Tensor,
    *,
    spans: Tensor | None,
    scale: float | None,
    sinks: Tensor | None,
) -> Tensor:
    out = empty_by_token(q[..., :1].expand(-1, -1, -1, v.shape[3]))
    tensors = out, q, k, v, spans, sinks, k_scales, v_scales
    launch(f"int8_{_kernel_for(q, k)}", tensors, (_score_scale(q, scale),))
    return out


def _backward(
    grad: Tensor, needs: Needs, q: Tensor, k: Tensor, v: Tensor, **options: Any
) -> NamedGradients:
    parts = count_parts(k.shape[0] * k.shape[1], 1, q.shape[2])
    sums = [empty((parts, *t.shape[:3], padded(t.shape[3])), torch.float32) for t in (k, v)]
    d_sinks = empty(q.shape[:3], torch.float32) if "sinks" in needs else None
    d_q, scale = empty_by_token(q), _score_scale(q, options["scale"])
    tensors = grad, q, k, v, options["spans"], d_q, *sums, d_sinks, options["sinks"]
    launch("attention_backward", tensors, (scale,))
    d_k, d_v = (
        empty_by_token(like).copy_(summed(own)[..., : like.shape[3]])
        for like, own in zip((k, v), sums, strict=True)
    )
    return {"q": d_q, "k": d_k, "v": d_v, "sinks": None if d_sinks is None else d_sinks.sum((0, 2))}
