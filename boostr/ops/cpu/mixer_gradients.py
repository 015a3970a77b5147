"""The differentiable kernels through which tokens see each other. The letters are their ops'."""

import math
from typing import Any

import torch
from torch import Tensor

from boostr.ops.cpu import forward
from boostr.ops.cpu.autograd import Function
from boostr.ops.cpu.launch import empty, launch
from boostr.ops.gradients import Gradients, first_order

_LANES = 16  # of the widest vector
_CHUNK = 48  # kChunk in csrc/kernels/ssd.h
_MOST_HEADS = 6  # whose states a thread keeps in its cache


def attention(
    q: Tensor, k: Tensor, v: Tensor, *, spans: Tensor | None, scale: float | None
) -> Tensor:
    return _Attention.run(q, k, v, spans, forward.score_scale(q, scale))


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    activation: str | None,
    mask: Tensor | None,
    seq_idx: Tensor | None,
) -> Tensor:
    return _Conv.run(x, weight, bias, mask, seq_idx, activation)


def ssd_scan(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    *,
    d: Tensor | None,
    dt_bias: Tensor | None,
    dt_softplus: bool,
    dt_limit: tuple[float, float],
    chunk_size: int,
    initial_state: Tensor | None,
    seq_idx: Tensor | None,
    mask: Tensor | None,
) -> tuple[Tensor, Tensor]:
    # A copy, so that the caller may overwrite its own before the backward pass.
    initial = None if initial_state is None else initial_state.clone()
    scalars = bool(dt_softplus), *dt_limit
    tensors = x, dt, a, b, c, d, dt_bias, mask, initial, seq_idx
    y, final = _Scan.apply(scalars, *tensors)  # type: ignore[no-untyped-call]
    return y, final


def _parts(tasks: int, least: int, most: int) -> int:
    """Into how many parts to cut each task, so that all threads have as much to do."""
    threads = torch.get_num_threads()
    if tasks * least >= 8 * threads:
        return least
    return min(math.ceil(math.ceil(tasks * least / threads) * threads / tasks), most)


def _padded(width: int) -> int:
    return width + -width % _LANES


def _summed(parts: Tensor) -> Tensor:
    return parts[0] if len(parts) == 1 else parts.sum(0)


class _Attention(Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, spans: Tensor | None, scale: float
    ) -> Tensor:
        ctx.scale = scale
        ctx.save_for_backward(q, k, v, spans)
        return forward.attention(q, k, v, spans=spans, scale=scale)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        q, k, v, spans = ctx.saved_tensors
        batch, groups, keys, width = k.shape
        parts = _parts(batch * groups, 1, q.shape[2])
        sums = empty((2, parts, batch, groups, keys, _padded(width)), torch.float32)
        d_q = forward.by_token(q)
        launch("attention_backward", (d_q, q, k, v, spans, grad, *sums), (ctx.scale,))
        d_k, d_v = (forward.by_token(k).copy_(_summed(own)[..., :width]) for own in sums)
        return d_q, d_k, d_v, None, None


class _Conv(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        mask: Tensor | None,
        seq_idx: Tensor | None,
        activation: str | None,
    ) -> Tensor:
        ctx.activates = activation is not None
        ctx.save_for_backward(x, weight, bias, mask, seq_idx)
        return forward.causal_conv1d(
            x, weight, bias, activation=activation, state=None, mask=mask, seq_idx=seq_idx
        )

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        x, weight, bias, mask, seq_idx = ctx.saved_tensors
        d_x, sums = empty(x.shape, x.dtype), None
        if any(ctx.needs_input_grad[1:3]):
            sums = empty((len(weight), weight.shape[1] + 1), torch.float32)
        tensors = d_x, x, weight, bias, grad, mask, seq_idx, sums
        launch("causal_conv1d_backward", tensors, (ctx.activates,))
        d_weight = None if sums is None else sums[:, :-1]
        d_bias = None if sums is None or bias is None else sums[:, -1]
        return d_x, d_weight, d_bias, None, None, None


class _Scan(Function):
    @staticmethod
    def forward(
        ctx: Any, scalars: tuple[bool, float, float], *tensors: Any
    ) -> tuple[Tensor, Tensor]:
        x, dt, a, b, c, d, dt_bias, mask, initial, seq_idx = tensors
        ctx.scalars = scalars
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        return forward.ssd_scan(
            x, dt, a, b, c,
            d=d, dt_bias=dt_bias, dt_softplus=scalars[0], dt_limit=scalars[1:], chunk_size=_CHUNK,
            initial_state=initial, seq_idx=seq_idx, mask=mask,
        )  # fmt: skip

    @staticmethod
    @first_order
    def backward(ctx: Any, d_y: Tensor | None, d_final: Tensor | None) -> Gradients:
        tensors = ctx.saved_tensors
        x, dt, _, b, _, d, dt_bias, _, initial, _ = tensors
        batch, length, heads, width = x.shape
        groups, size = b.shape[2:]
        sharing, wide = heads // groups, torch.float32
        parts = _parts(batch * groups, math.ceil(sharing / _MOST_HEADS), sharing)
        d_x, d_dt = empty(x.shape, x.dtype), empty(dt.shape, wide)
        d_b, d_c = empty((2, parts, *b.shape), wide)
        by_head = empty((batch, heads, 2), wide)
        d_initial = None if initial is None else empty(initial.shape, initial.dtype)
        states = batch, heads, math.ceil(length / _CHUNK), _padded(size), _padded(width)
        given = torch.zeros_like(x) if d_y is None else d_y, d_final
        results = d_dt, d_b, d_c, by_head, d_initial, empty(states, wide)
        launch("ssd_scan_backward", (d_x, *tensors, *given, *results), ctx.scalars)
        d_a, d_d = by_head.sum(0).unbind(1)
        return (
            *(None, d_x, d_dt, d_a, _summed(d_b), _summed(d_c)),
            None if d is None else d_d,
            None if dt_bias is None else d_dt.sum((0, 1)),
            *(None, d_initial, None),
        )
