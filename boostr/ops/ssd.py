"""Mamba2's state-space scan.

For each head, with B and C read from group h // (H / G):

    state = exp(dt * a) * state + dt * outer(x, b)
    y = state @ c + d * x

B batch, S sequence, H heads, P head width, G groups, N state, K chunks, L chunk length. Sums and
states are fp32 (fp64 for fp64 input). Where `seq_idx` [B, S] changes, a document starts from a zero
state. Tokens where `mask` is False leave the state unchanged.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from boostr.ops.arguments import Dims, InvalidArgument, check_count, check_number, wide_dtype
from boostr.ops.checking import documents, normal, padding, sliced
from boostr.ops.conv import number_documents
from boostr.ops.registry import Sample, op

Limit = tuple[float, float]
NO_LIMIT = (0.0, math.inf)


def _validate_cumsum(*args: Any, dt_limit: Limit, mask: Tensor | None) -> None:
    dt, a, dt_bias, chunk_size, _ = args
    _check_steps(Dims(), "BS", dt, a, {"dt_bias": dt_bias, "dt_limit": dt_limit, "mask": mask})
    check_count("chunk_size", chunk_size)


def _validate_chunk_state(*args: Tensor, seq_idx: Tensor | None) -> None:
    x, b, dt_out, dA_cumsum = args
    _check_chunks(_check_inputs("BS", x, b=b), dt_out, dA_cumsum, seq_idx)


def _validate_state_passing(
    states: Tensor, dA_cumsum: Tensor, initial_state: Tensor | None, *, seq_idx: Tensor | None
) -> None:
    dims = Dims()
    dims.floats("states", states, "BKHPN")
    dims.floats("dA_cumsum", dA_cumsum, "BHKL")
    dims.optional_floats("initial_state", initial_state, "BHPN")
    dims.optional_integers("seq_idx", seq_idx, "BS")
    if seq_idx is not None:
        _check_chunk_count("seq_idx", dims)


def _validate_chunk_scan(*args: Tensor, seq_idx: Tensor | None) -> None:
    x, b, c, dt_out, dA_cumsum, entering, d = args
    dims = _check_inputs("BS", x, b=b, c=c)
    _check_chunks(dims, dt_out, dA_cumsum, seq_idx)
    dims.floats("entering", entering, "BKHPN")
    dims.optional_floats("d", d, "H")


def _validate_scan(x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, **options: Any) -> None:
    dims = _check_inputs("BS", x, b=b, c=c)
    _check_steps(dims, "BS", dt, a, options)
    check_count("chunk_size", options["chunk_size"])
    dims.optional_floats("d", options["d"], "H")
    dims.optional_floats("initial_state", options["initial_state"], "BHPN")
    dims.optional_integers("seq_idx", options["seq_idx"], "BS")


def _validate_step(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, state: Tensor, **options: Any
) -> None:
    dims = _check_inputs("B", x, b=b, c=c)
    _check_steps(dims, "B", dt, a, options)
    dims.floats("state", state, "BHPN")
    dims.optional_floats("d", options["d"], "H")


def _check_inputs(tokens: str, x: Tensor, **grouped: Tensor) -> Dims:
    dims = Dims()
    dims.floats("x", x, tokens + "HP")
    for arg, tensor in grouped.items():
        dims.floats(arg, tensor, tokens + "GN")
        if not dims["G"] or dims["H"] % dims["G"]:
            raise InvalidArgument(arg, f"groups G that divide H={dims['H']}", list(tensor.shape))
    return dims


def _check_steps(dims: Dims, tokens: str, dt: Tensor, a: Tensor, options: dict[str, Any]) -> None:
    dims.floats("dt", dt, tokens + "H")
    dims.floats("a", a, "H")
    dims.optional_floats("dt_bias", options["dt_bias"], "H")
    dims.optional_mask("mask", options["mask"], tokens)
    if not isinstance(limit := options["dt_limit"], tuple | list) or len(limit) != 2:
        raise InvalidArgument("dt_limit", "a pair (low, high)", limit)
    for bound in limit:
        check_number("dt_limit", bound)
    if not limit[0] <= limit[1]:
        raise InvalidArgument("dt_limit", "low <= high", limit)


def _check_chunks(dims: Dims, dt_out: Tensor, dA_cumsum: Tensor, seq_idx: Tensor | None) -> None:
    dims.floats("dt_out", dt_out, "BHKL")
    dims.floats("dA_cumsum", dA_cumsum, "BHKL")
    dims.optional_integers("seq_idx", seq_idx, "BS")
    _check_chunk_count("dt_out", dims)


def _check_chunk_count(arg: str, dims: Dims) -> None:
    if not dims["L"] or dims["K"] != -(-dims["S"] // dims["L"]):
        got = f"K={dims['K']} chunks of L={dims['L']} for S={dims['S']} tokens"
        raise InvalidArgument(arg, "just enough chunks to cover the sequence", got)


def _random_inputs(
    dtype: torch.dtype, tokens: tuple[int, ...], heads: int, width: int, groups: int, state: int
) -> tuple[Tensor, ...]:
    """Return x, dt, a, b and c, with a decay so slow that the state crosses chunks."""
    x, dt = sliced(dtype, *tokens, heads, width), sliced(dtype, *tokens, heads)
    b, c = (sliced(dtype, *tokens, groups, state) for _ in range(2))
    return x, dt, -torch.rand(heads) * 0.3, b, c


def _scan_samples(dtype: torch.dtype) -> Iterator[Sample]:
    sizes = (1, 1, 1, 1, 1), (7, 4, 8, 2, 16), (33, 6, 24, 3, 12), (101, 2, 64, 1, 128)
    for length, heads, width, groups, state in sizes:
        args = _random_inputs(dtype, (2, length), heads, width, groups, state)
        options: dict[str, Any] = {"d": normal(dtype, heads), "dt_bias": normal(dtype, heads)}
        options |= {"initial_state": torch.randn(2, heads, width, state), "chunk_size": 8}
        yield Sample(*args)
        yield Sample(*args, **options, dt_limit=(0.3, 1.2), mask=padding(2, length))
        yield Sample(*args, **options, dt_softplus=False, seq_idx=documents(2, length))


def step_samples(dtype: torch.dtype) -> Iterator[Sample]:
    for heads, width, groups, state in (1, 1, 1, 1), (6, 23, 3, 12), (4, 64, 1, 128), (2, 5, 2, 41):
        inputs = _random_inputs(dtype, (3,), heads, width, groups, state)
        args = *inputs, torch.randn(3, heads, width, state)
        options = {"d": normal(dtype, heads), "dt_bias": normal(dtype, heads)}
        yield Sample(*args, dt_softplus=False)
        yield Sample(*args, **options, dt_limit=(0.3, 1.2), mask=padding(3, 1)[:, 0])


def _cumsum_samples(dtype: torch.dtype) -> Iterator[Sample]:
    _, dt, a, _, _ = _random_inputs(dtype, (2, 19), 4, 1, 1, 1)
    yield Sample(dt, a, None, 8, False)
    yield Sample(dt, a, normal(dtype, 4), 5, True, dt_limit=(0.3, 1.2), mask=padding(2, 19))


def _random_chunks(dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Return x, b, c, dt_out, dA_cumsum and each chunk's state, for 19 tokens in chunks of 8."""
    x, _, a, b, c = _random_inputs(dtype, (2, 19), 4, 6, 2, 5)
    dt_out = (torch.rand(2, 4, 24) * (torch.arange(24) < 19)).view(2, 4, 3, 8)
    return x, b, c, dt_out, (dt_out * a[:, None, None]).cumsum(-1), torch.randn(2, 3, 4, 6, 5)


def _chunk_state_samples(dtype: torch.dtype) -> Iterator[Sample]:
    x, b, _, dt_out, sums, _ = _random_chunks(dtype)
    yield Sample(x, b, dt_out, sums)
    yield Sample(x, b, dt_out, sums, seq_idx=documents(2, 19))


def _state_passing_samples() -> Iterator[Sample]:
    *_, sums, states = _random_chunks(torch.float32)
    yield Sample(states, sums)
    yield Sample(states, sums, torch.randn(2, 4, 6, 5), seq_idx=documents(2, 19))


def _chunk_scan_samples(dtype: torch.dtype) -> Iterator[Sample]:
    yield Sample(*_random_chunks(dtype))
    yield Sample(*_random_chunks(dtype), normal(dtype, 4), seq_idx=documents(2, 19))


@op(samples=_cumsum_samples, validate=_validate_cumsum)
def ssd_chunk_cumsum(
    dt: Tensor,
    a: Tensor,
    dt_bias: Tensor | None,
    chunk_size: int,
    dt_softplus: bool,
    *,
    dt_limit: Limit = NO_LIMIT,
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the step sizes for dt [B, S, H], and the cumulative sum of step * a in each chunk.

    Both are [B, H, K, L]. Steps past the end of the sequence are 0, so they decay nothing. The
    arguments and errors are those of `ssd_scan`.
    """
    steps = _step_sizes(dt, dt_bias, dt_softplus, dt_limit, mask, wide_dtype(dt, a))
    steps = rearrange(_chunked(steps, chunk_size), "b k l h -> b h k l").contiguous()
    return steps, (steps * a[:, None, None]).cumsum(-1)


@op(samples=_chunk_state_samples, validate=_validate_chunk_state)
def ssd_chunk_state(
    x: Tensor, b: Tensor, dt_out: Tensor, dA_cumsum: Tensor, *, seq_idx: Tensor | None = None
) -> Tensor:
    """Return the state [B, K, H, P, N] that each chunk would leave if it started from zeros.

    `dt_out` and `dA_cumsum` come from `ssd_chunk_cumsum`. The rest is as in `ssd_scan`.
    """
    size, dtype = dt_out.shape[-1], wide_dtype(x, dt_out)
    reaches_end = None
    if seq_idx is not None:
        document, _ = _chunked_documents(seq_idx, size)
        reaches_end = document == document[..., -1:]
    weights = _decay(dA_cumsum[..., -1:], dA_cumsum, reaches_end) * dt_out
    inputs = _chunked(x.to(dtype), size) * rearrange(weights, "b h k l -> b k l h 1")
    inputs = rearrange(inputs, "b k l (g r) p -> b k l g r p", g=b.shape[2])
    states = torch.einsum("bklgrp,bklgn->bkgrpn", inputs, _chunked(b.to(dtype), size))
    return rearrange(states, "b k g r p n -> b k (g r) p n")


@op(samples=_state_passing_samples, validate=_validate_state_passing)
def ssd_state_passing(
    states: Tensor,
    dA_cumsum: Tensor,
    initial_state: Tensor | None = None,
    *,
    seq_idx: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the state entering each chunk [B, K, H, P, N], and the final state [B, H, P, N].

    `states` comes from `ssd_chunk_state`. The rest is as in `ssd_chunk_state` and `ssd_scan`.
    """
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


@op(samples=_chunk_scan_samples, validate=_validate_chunk_scan)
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
    """Return y [B, S, H, P], from each chunk's own tokens, the state entering it, and d * x.

    `entering` comes from `ssd_state_passing`. The rest is as in `ssd_chunk_state` and `ssd_scan`.
    """
    size, dtype = dt_out.shape[-1], wide_dtype(x, dt_out)
    heads = (b.shape[2], x.shape[2] // b.shape[2])  # H as G groups of R
    xs, bs, cs = (_chunked(tensor.to(dtype), size) for tensor in (x, b, c))
    visible = torch.ones(size, size, dtype=torch.bool, device=x.device).tril()
    kept = dA_cumsum.exp()  # the fraction of the entering state that is left at each token
    if seq_idx is not None:
        document, previous = _chunked_documents(seq_idx, size)
        visible = visible & (document[..., :, None] == document[..., None, :])
        kept = kept * (document == previous[..., None])

    decay = _decay(dA_cumsum[..., :, None], dA_cumsum[..., None, :], visible)  # [B, H, K, L, L]
    scores = torch.einsum("bklgn,bkmgn->bgklm", cs, bs)[:, :, None]
    weights = scores * (decay * dt_out[..., None, :]).unflatten(1, heads)
    inside = torch.einsum("bgrklm,bkmgrp->bklgrp", weights, xs.unflatten(3, heads))
    carried = torch.einsum("bklgn,bkgrpn->bklgrp", cs, entering.to(dtype).unflatten(2, heads))
    y = inside.flatten(3, 4) + carried.flatten(3, 4) * rearrange(kept, "b h k l -> b k l h 1")
    if d is not None:
        y = y + xs * d[:, None]
    return rearrange(y, "b k l h p -> b (k l) h p")[:, : x.shape[1]].to(x.dtype)


@op(samples=_scan_samples, validate=_validate_scan)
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
    dt_limit: Limit = NO_LIMIT,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    seq_idx: Tensor | None = None,
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Run Mamba2's recurrence over a sequence. Return y [B, S, H, P] and the final state.

    x is [B, S, H, P], dt is [B, S, H], b and c are [B, S, G, N], and a, d and `dt_bias` are [H].
    The step size is dt + `dt_bias`, through softplus if `dt_softplus` and otherwise ReLU, clamped
    to `dt_limit`. The state starts from `initial_state` [B, H, P, N] or zeros, is reset where
    `seq_idx` [B, S] changes, and skips tokens where `mask` [B, S] is False. `chunk_size` changes
    only the rounding, and a kernel may ignore it. Raises `InvalidArgument` for mismatched tensors
    or a bad limit or chunk size.
    """
    size = max(min(chunk_size, x.shape[1]), 1)
    dt = dt.to(wide_dtype(x, dt))
    steps, sums = ssd_chunk_cumsum(dt, a, dt_bias, size, dt_softplus, dt_limit=dt_limit, mask=mask)
    states = ssd_chunk_state(x, b, steps, sums, seq_idx=seq_idx)
    entering, final = ssd_state_passing(states, sums, initial_state, seq_idx=seq_idx)
    return ssd_chunk_scan(x, b, c, steps, sums, entering, d, seq_idx=seq_idx), final


@op(samples=step_samples, validate=_validate_step)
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
    dt_limit: Limit = NO_LIMIT,
    mask: Tensor | None = None,
) -> Tensor:
    """Run `ssd_scan` for one token, updating `state` [B, H, P, N] in place. Return y [B, H, P].

    The other arguments are those of `ssd_scan` without the dimension S, and so are the errors.
    """
    dtype = wide_dtype(x, state)
    steps = _step_sizes(dt, dt_bias, dt_softplus, dt_limit, mask, dtype)[..., None, None]
    b, c = (t.to(dtype).repeat_interleave(x.shape[1] // t.shape[1], 1)[:, :, None] for t in (b, c))
    wide = x.to(dtype)
    decay = (steps * a[:, None, None]).exp()
    updated = state.to(dtype, copy=True) * decay + steps * wide[..., None] * b
    state.copy_(updated)
    y = (updated * c).sum(-1)
    return (y if d is None else y + wide * d[:, None]).to(x.dtype)


def _step_sizes(
    dt: Tensor,
    bias: Tensor | None,
    softplus: bool,
    limit: Limit,
    mask: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    steps = dt.to(dtype) if bias is None else dt.to(dtype) + bias.to(dtype)
    steps = (F.softplus(steps) if softplus else steps.clamp(min=0)).clamp(*limit)
    return steps if mask is None else torch.where(mask[..., None], steps, 0)


def _decay(later: Tensor, earlier: Tensor, visible: Tensor | None) -> Tensor:
    """Return the decay between two cumulative sums, or 0 where not `visible`."""
    gap = later - earlier
    # A gap of 0 is a sum minus itself. Its two gradients would cancel only up to rounding, which a
    # large `a` magnifies, so it gets none. Sums that are 0 because a = 0 still need theirs.
    gap = torch.where((gap != 0) | (later == 0), gap, 0)
    return (gap if visible is None else gap.masked_fill(~visible, -math.inf)).exp()


def _chunked(tensor: Tensor, size: int) -> Tensor:
    """Reshape [B, S, ...] to [B, K, L, ...], padding the last chunk with zeros."""
    padded = F.pad(tensor, (0, 0) * (tensor.dim() - 2) + (0, -tensor.shape[1] % size))
    return torch.unflatten(padded, 1, (padded.shape[1] // size, size))


def _chunked_documents(seq_idx: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Return the document of each token [B, 1, K, L], and the one before each chunk [B, 1, K]."""
    document = number_documents(seq_idx)
    filler = document[:, -1:].expand(-1, -document.shape[1] % size)
    document = _chunked(torch.cat([document, filler], 1), size)[:, None]
    return document, F.pad(document[..., -1], (1, 0))[..., :-1]
