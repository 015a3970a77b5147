"""Mamba2's state-space scan.

For each head, with B and C read from group h // (H / G):

    state = exp(dt * a) * state + dt * outer(x, b)
    y = state @ c + d * x

B batch, S sequence, H heads, P head width, G groups, N state, K chunks, L chunk length. Sums and
states are fp32 (fp64 for fp64 input). Where `seq_idx` [B, S] changes, a document starts from a zero
state. Tokens where `mask` is false leave the state as it is.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from boostr.ops import ssd_arguments as validate
from boostr.ops import ssd_samples as samples
from boostr.ops.arguments import wide_dtype
from boostr.ops.conv import number_documents
from boostr.ops.registry import op

NO_LIMIT = (0.0, math.inf)


@op(samples=samples.cumsum, validate=validate.cumsum)
def ssd_chunk_cumsum(
    dt: Tensor,
    a: Tensor,
    dt_bias: Tensor | None,
    chunk_size: int,
    dt_softplus: bool,
    *,
    dt_limit: tuple[float, float] = NO_LIMIT,
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Step sizes from dt [B, S, H], and the running sum of step * a within each chunk.

    Both are [B, H, K, L]. Steps past the end of the sequence are 0, so they decay nothing.
    """
    steps = _step_sizes(dt, dt_bias, dt_softplus, dt_limit, mask, wide_dtype(dt, a))
    steps = _chunked(steps, chunk_size).permute(0, 3, 1, 2).contiguous()
    return steps, (steps * a[:, None, None]).cumsum(-1)


@op(samples=samples.chunk_state, validate=validate.chunk_state)
def ssd_chunk_state(
    x: Tensor, b: Tensor, dt_out: Tensor, dA_cumsum: Tensor, *, seq_idx: Tensor | None = None
) -> Tensor:
    """The state [B, K, H, P, N] that each chunk of x [B, S, H, P] and b [B, S, G, N] leaves."""
    size, dtype = dt_out.shape[-1], wide_dtype(x, dt_out)
    reaches_end = None
    if seq_idx is not None:
        document, _ = _chunked_documents(seq_idx, size)
        reaches_end = document == document[..., -1:]
    weights = _decay(dA_cumsum[..., -1:], dA_cumsum, reaches_end) * dt_out
    inputs = _chunked(x.to(dtype), size) * weights.permute(0, 2, 3, 1)[..., None]
    inputs = inputs.unflatten(3, (b.shape[2], x.shape[2] // b.shape[2]))
    return torch.einsum("bklgrp,bklgn->bkgrpn", inputs, _chunked(b.to(dtype), size)).flatten(2, 3)


@op(samples=samples.state_passing, validate=validate.state_passing)
def ssd_state_passing(
    states: Tensor,
    dA_cumsum: Tensor,
    initial_state: Tensor | None = None,
    *,
    seq_idx: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The state entering each chunk [B, K, H, P, N], and the one after the last [B, H, P, N]."""
    dtype = wide_dtype(states, dA_cumsum)
    kept = dA_cumsum[..., -1].exp()  # [B, H, K]
    if seq_idx is not None:
        document, previous = _chunked_documents(seq_idx, dA_cumsum.shape[-1])
        kept = kept * (document[..., -1] == previous)
    if initial_state is None:
        passed = [states.new_zeros(states.shape[:1] + states.shape[2:], dtype=dtype)]
    else:  # a copy, so that the caller may overwrite its own before the backward pass
        passed = [initial_state.to(dtype, copy=True)]
    for own, decay in zip(states.unbind(1), kept.unbind(2), strict=True):
        passed.append(passed[-1] * decay[..., None, None] + own)
    return torch.stack(passed, 1)[:, :-1], passed[-1]


@op(samples=samples.chunk_scan, validate=validate.chunk_scan)
def ssd_chunk_scan(
    x: Tensor,
    b: Tensor,
    c: Tensor,
    dt_out: Tensor,
    dA_cumsum: Tensor,
    entering: Tensor,
    d: Tensor | None = None,
    *,
    seq_idx: Tensor | None = None,
) -> Tensor:
    """y [B, S, H, P]: the part from inside the chunk, the part from `entering`, and d * x."""
    size, dtype = dt_out.shape[-1], wide_dtype(x, dt_out)
    heads = (b.shape[2], x.shape[2] // b.shape[2])  # H as G groups of R
    xs, bs, cs = (_chunked(tensor.to(dtype), size) for tensor in (x, b, c))
    visible = torch.ones(size, size, dtype=torch.bool, device=x.device).tril()
    kept = dA_cumsum.exp()  # of the entering state, at each token
    if seq_idx is not None:
        document, previous = _chunked_documents(seq_idx, size)
        visible = visible & (document[..., :, None] == document[..., None, :])
        kept = kept * (document == previous[..., None])

    decay = _decay(dA_cumsum[..., :, None], dA_cumsum[..., None, :], visible)  # [B, H, K, L, L]
    scores = torch.einsum("bklgn,bkmgn->bgklm", cs, bs)[:, :, None]
    weights = scores * (decay * dt_out[..., None, :]).unflatten(1, heads)
    inside = torch.einsum("bgrklm,bkmgrp->bklgrp", weights, xs.unflatten(3, heads))
    carried = torch.einsum("bklgn,bkgrpn->bklgrp", cs, entering.to(dtype).unflatten(2, heads))
    y = inside.flatten(3, 4) + carried.flatten(3, 4) * kept.permute(0, 2, 3, 1)[..., None]
    if d is not None:
        y = y + xs * d[:, None]
    return y.flatten(1, 2)[:, : x.shape[1]].to(x.dtype)


@op(samples=samples.scan, validate=validate.scan)
def ssd_scan(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    *,
    d: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = True,
    dt_limit: tuple[float, float] = NO_LIMIT,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    seq_idx: Tensor | None = None,
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The recurrence over a sequence: y [B, S, H, P] and the final state [B, H, P, N].

    `chunk_size` changes only the rounding, and a fused kernel may choose its own.
    """
    size = max(min(chunk_size, x.shape[1]), 1)
    dt = dt.to(wide_dtype(x, dt))
    steps, sums = ssd_chunk_cumsum(dt, a, dt_bias, size, dt_softplus, dt_limit=dt_limit, mask=mask)
    states = ssd_chunk_state(x, b, steps, sums, seq_idx=seq_idx)
    entering, final = ssd_state_passing(states, sums, initial_state, seq_idx=seq_idx)
    return ssd_chunk_scan(x, b, c, steps, sums, entering, d, seq_idx=seq_idx), final


@op(samples=samples.step, validate=validate.step)
def ssd_step(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    state: Tensor,
    *,
    d: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = True,
    dt_limit: tuple[float, float] = NO_LIMIT,
    mask: Tensor | None = None,
) -> Tensor:
    """One token: y [B, H, P] from x [B, H, P], dt [B, H], and b and c [B, G, N].

    `state` [B, H, P, N] is moved on in place.
    """
    dtype = wide_dtype(x, state)
    steps = _step_sizes(dt, dt_bias, dt_softplus, dt_limit, mask, dtype)[..., None, None]
    b, c = (t.to(dtype).repeat_interleave(x.shape[1] // t.shape[1], 1)[:, :, None] for t in (b, c))
    wide = x.to(dtype)
    moved = (
        state.to(dtype, copy=True) * (steps * a[:, None, None]).exp() + steps * wide[..., None] * b
    )
    state.copy_(moved)
    y = (moved * c).sum(-1)
    return (y if d is None else y + wide * d[:, None]).to(x.dtype)


def _step_sizes(
    dt: Tensor,
    bias: Tensor | None,
    softplus: bool,
    limit: tuple[float, float],
    mask: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    steps = dt.to(dtype) if bias is None else dt.to(dtype) + bias.to(dtype)
    steps = (F.softplus(steps) if softplus else steps.clamp(min=0)).clamp(*limit)
    return steps if mask is None else torch.where(mask[..., None], steps, 0)


def _decay(later: Tensor, earlier: Tensor, visible: Tensor | None) -> Tensor:
    """How much is kept between two running sums; 0 where not `visible`."""
    gap = later - earlier
    # Equal sums are one and the same sum. Their two gradients would cancel only up to rounding,
    # which a large `a` then magnifies, so they get none. Sums of 0 (a = 0) still need theirs.
    gap = torch.where((gap != 0) | (later == 0), gap, 0)
    return (gap if visible is None else gap.masked_fill(~visible, -math.inf)).exp()


def _chunked(tensor: Tensor, size: int) -> Tensor:
    """[B, S, ...] as [B, K, L, ...], filled up with zeros."""
    padded = F.pad(tensor, (0, 0) * (tensor.dim() - 2) + (0, -tensor.shape[1] % size))
    return torch.unflatten(padded, 1, (padded.shape[1] // size, size))


def _chunked_documents(seq_idx: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The document of each token [B, 1, K, L], and of the token before each chunk [B, 1, K]."""
    document = number_documents(seq_idx)
    filler = document[:, -1:].expand(-1, -document.shape[1] % size)
    document = _chunked(torch.cat([document, filler], 1), size)[:, None]
    return document, F.pad(document[..., -1], (1, 0))[..., :-1]
