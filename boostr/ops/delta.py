"""The gated delta rule: linear attention that erases a key's old value before it writes the new.

For each value head, with q and k read from key head h // (H / G) and scaled to unit length:

    decay = exp(-exp(a_log) * softplus(a + dt_bias))
    beta = beta_scale * sigmoid(b)
    state = decay * state
    state = state + outer(k, beta * (v - k @ state))
    y = q @ state / sqrt(K)

`gated_delta_step` is this recurrence, and `gated_delta_rule` computes it a chunk at a time.

B batch, S sequence, G key heads, H value heads, K key width, V value width, L chunk length. Sums
and states are fp32 (fp64 for fp64 input). Where `seq_idx` [B, S] changes, a document starts from a
zero state. Tokens where `mask` is False leave the state unchanged, and give zeros.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from boostr.ops.arguments import Dims, InvalidArgument, check_number, wide_dtype
from boostr.ops.checking import documents, normal, padding, sliced
from boostr.ops.conv import number_documents
from boostr.ops.registry import Sample, op

_CHUNK = 64
_EPS = 1e-6  # added to the squared length of q and k
# Sample values this large keep the outputs clear of fp16's subnormals, which QEMU flushes to zero.
_LARGE = 32


def _validate_rule(*args: Tensor, **options: Any) -> None:
    dims = _check_inputs("BS", *args, options["beta_scale"], options["mask"])
    dims.optional_floats("initial_state", options["initial_state"], "BHKV")
    dims.optional_integers("seq_idx", options["seq_idx"], "BS")


def _validate_step(*args: Tensor, beta_scale: float, mask: Tensor | None) -> None:
    _check_inputs("B", *args[:-1], beta_scale, mask).floats("state", args[-1], "BHKV")


def _check_inputs(tokens: str, *args: Any) -> Dims:
    q, k, v, a, b, a_log, dt_bias, beta_scale, mask = args
    dims = Dims()
    dims.floats("q", q, tokens + "GK")
    dims.floats("k", k, tokens + "GK")
    dims.floats("v", v, tokens + "HV")
    if not dims["K"] or not dims["G"] or dims["H"] % dims["G"]:
        raise InvalidArgument("q", f"K > 0, and heads G that divide H={dims['H']}", list(q.shape))
    dims.floats("a", a, tokens + "H")
    dims.floats("b", b, tokens + "H")
    dims.floats("a_log", a_log, "H")
    dims.floats("dt_bias", dt_bias, "H")
    dims.optional_mask("mask", mask, tokens)
    check_number("beta_scale", beta_scale)
    if not 0 <= beta_scale <= 2:  # beyond that, the state grows exponentially
        raise InvalidArgument("beta_scale", "a number from 0 to 2", beta_scale)
    return dims


def _random_inputs(
    dtype: torch.dtype, tokens: tuple[int, ...], groups: int, heads: int, keys: int, values: int
) -> tuple[Tensor, ...]:
    """Return q, k, v, a, b, a_log and dt_bias, with a decay so slow that state crosses chunks."""
    q, k = (sliced(dtype, *tokens, groups, keys) for _ in range(2))
    a, b = (sliced(dtype, *tokens, heads) for _ in range(2))
    v = sliced(dtype, *tokens, heads, values).mul_(_LARGE)
    return q, k, v, a, b, normal(dtype, heads) - 3, normal(dtype, heads)


def _rule_samples(dtype: torch.dtype) -> Iterator[Sample]:
    for length, *sizes in (1, 1, 1, 3, 1), (7, 2, 4, 8, 16), (70, 1, 1, 96, 80), (37, 2, 6, 21, 35):
        args = _random_inputs(dtype, (2, length), *sizes)
        initial, mask, seq_idx = (
            torch.randn(2, *sizes[1:]) * _LARGE,
            padding(2, length),
            documents(2, length),
        )
        yield Sample(*args)
        yield Sample(*args, initial_state=initial, seq_idx=seq_idx)
        yield Sample(*args, beta_scale=2.0, initial_state=initial, mask=mask, seq_idx=seq_idx)


def _step_samples(dtype: torch.dtype) -> Iterator[Sample]:
    for sizes in (1, 1, 1, 1), (1, 2, 128, 128), (2, 2, 96, 192), (2, 6, 21, 35):
        args = *_random_inputs(dtype, (3,), *sizes), torch.randn(3, *sizes[1:]) * _LARGE
        yield Sample(*args)
        yield Sample(*args, beta_scale=2.0, mask=padding(3, 1)[:, 0])


@op(samples=_step_samples, validate=_validate_step)
def gated_delta_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    state: Tensor,
    *,
    beta_scale: float = 1.0,
    mask: Tensor | None = None,
) -> Tensor:
    """Run `gated_delta_rule` for one token, updating `state` [B, H, K, V] in place.

    Return y [B, H, V]. The other arguments are those of `gated_delta_rule` without the dimension S,
    and so are the errors.
    """
    inputs = _activated(q, k, v, a, b, a_log, dt_bias, beta_scale, mask)
    q, k, values, log_decay, beta = inputs
    decayed = state.to(values.dtype, copy=True) * log_decay.exp()[..., None, None]
    change = beta[..., None] * (values - (k[..., None] * decayed).sum(-2))
    updated = decayed + k[..., None] * change[..., None, :]
    state.copy_(updated)
    return (q[..., None] * updated).sum(-2).to(v.dtype)


@op(samples=_rule_samples, validate=_validate_rule)
def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    *,
    beta_scale: float = 1.0,
    initial_state: Tensor | None = None,
    seq_idx: Tensor | None = None,
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Run the gated delta rule over a sequence. Return y [B, S, H, V] and the final state.

    q and k are [B, S, G, K], and are normalised here. v is [B, S, H, V]. a and b are [B, S, H], and
    `a_log` and `dt_bias` are [H]. Each token decays the state by exp(-exp(a_log) * softplus(a +
    dt_bias)), and moves its key's value towards v by `beta_scale` * sigmoid(b). The state starts
    from `initial_state` [B, H, K, V] or zeros, is reset where `seq_idx` [B, S] changes, and skips
    tokens where `mask` [B, S] is False. Raises `InvalidArgument` for mismatched tensors, or a
    `beta_scale` outside 0 to 2.
    """
    batch, length, heads, width = v.shape
    size = max(min(_CHUNK, length), 1)
    q, k, values, log_decay, beta = _activated(q, k, v, a, b, a_log, dt_bias, beta_scale, mask)
    if seq_idx is not None:
        log_decay = log_decay.masked_fill(opens_document(seq_idx, mask)[..., None], -math.inf)
    q, k, values = (_chunked(tensor, size) for tensor in (q, k, values))
    log_decay, beta = (_chunked(tensor[..., None], size) for tensor in (log_decay, beta))

    # 1. How much of token j's write is left at token i, and of the entering state. Each pair gets
    # its own sum, since a difference of running sums loses a weak decay that follows a strong one.
    between = log_decay.expand(*log_decay.shape[:-1], size).tril(-1).cumsum(-2).exp().tril()
    kept = log_decay.cumsum(-2).exp()

    # 2. A token's change to the state depends on the earlier changes in its chunk, which is a
    # triangular system [L, L]. Its solution is `own - erased @ state` for any entering state.
    system, sides = beta * between * (k @ k.mT), beta * torch.cat([values, kept * k], -1)
    solved = torch.linalg.solve_triangular(system, sides, upper=False, unitriangular=True)
    own, erased = solved.split([width, k.shape[-1]], -1)

    # 3. Carry the state from chunk to chunk.
    if initial_state is None:
        state = values.new_zeros(batch, heads, k.shape[-1], width)
    else:  # a copy, so that the caller may overwrite its own before the backward pass
        state = initial_state.to(values.dtype, copy=True)
    terms = own, erased, kept * q, between * (q @ k.mT), k.mT * between[..., -1:, :], kept
    outputs = [values.new_zeros(batch, heads, 0, width)]
    for own, erased, reads, scores, writes, kept in zip(*terms, strict=True):
        changes = own - erased @ state
        outputs.append(reads @ state + scores @ changes)
        state = kept[..., -1:, :] * state + writes @ changes
    return torch.cat(outputs, 2)[:, :, :length].transpose(1, 2).contiguous().to(v.dtype), state


def _activated(*args: Any) -> tuple[Tensor, ...]:
    """Return q and k for each value head, v, the log of the decay, and beta. Pads get zeros."""
    *tensors, beta_scale, mask = args
    dtype = wide_dtype(*tensors)
    q, k, v, a, b, a_log, dt_bias = (tensor.to(dtype) for tensor in tensors)
    if mask is not None:  # first, since a pad may hold NaN
        q, k, v = (torch.where(mask[..., None, None], tensor, 0) for tensor in (q, k, v))
        a, b = (torch.where(mask[..., None], tensor, -math.inf) for tensor in (a, b))
    q, k = (t * (t.square().sum(-1, keepdim=True) + _EPS).rsqrt() for t in (q, k))
    q, k = (t.repeat_interleave(v.shape[-2] // t.shape[-2], -2) for t in (q, k))
    log_decay = -a_log.exp() * F.softplus(a + dt_bias)
    return q * q.shape[-1] ** -0.5, k, v, log_decay, beta_scale * b.sigmoid()


def opens_document(seq_idx: Tensor, mask: Tensor | None) -> Tensor:
    """Return whether each token is real, and in another document than the real one before it."""
    document = number_documents(seq_idx)
    if mask is not None:
        document = (document * mask).cummax(1).values
    return F.pad(document, (1, 0)).diff(dim=1) != 0


def _chunked(tensor: Tensor, size: int) -> Tensor:
    """Reshape [B, S, H, D] to [chunks, B, H, L, D], padding the last chunk with zeros."""
    padded = F.pad(tensor, (0, 0, 0, 0, 0, -tensor.shape[1] % size))
    return rearrange(padded, "b (c l) h d -> c b h l d", l=size)
