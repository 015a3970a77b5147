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
from boostr.ops.cpu.launch import empty, launch


def attach() -> None:
    attach_op(write_cache, _write_cache, also=lambda cache, new, slots: writable(cache))
    attach_pair(attention, _attend, _backward, also=lambda q, k, v, **_: is_dense(k, v))


def _write_cache(cache: Tensor, new: Tensor, slots: Tensor) -> Tensor:
    launch("write_cache", (cache, new, slots))
    return modified(cache)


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
    kernel = "attention_decode" if q.shape[2] == 1 else "attention_tiled"
    tensors, scalars = (out, q, k, v, spans), (_score_scale(q, scale),)
    if sinks is None:
        launch(kernel, tensors, scalars)
    else:
        launch(f"{kernel}_sinks", (*tensors, sinks), scalars)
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
