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
    q: Tensor, k: Tensor, v: Tensor, *, spans: Tensor | None, scale: float | None
) -> Tensor:
    out = empty_by_token(q)
    kernel = "attention_decode" if q.shape[2] == 1 else "attention_tiled"
    launch(kernel, (out, q, k, v, spans), (_score_scale(q, scale),))
    return out


def _backward(
    grad: Tensor, needs: Needs, q: Tensor, k: Tensor, v: Tensor, **options: Any
) -> NamedGradients:
    batch, groups, keys, width = k.shape
    parts = count_parts(batch * groups, 1, q.shape[2])
    sums = empty((2, parts, batch, groups, keys, padded(width)), torch.float32)
    d_q, scale = empty_by_token(q), _score_scale(q, options["scale"])
    launch("attention_backward", (d_q, q, k, v, options["spans"], grad, *sums), (scale,))
    d_k, d_v = (empty_by_token(k).copy_(summed(own)[..., :width]) for own in sums)
    return {"q": d_q, "k": d_k, "v": d_v}
