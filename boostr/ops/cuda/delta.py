"""The gated delta rule for a few tokens. `ops/delta.py` has the recurrence and the shapes.

A state's columns do not interact, so each program keeps a few of them in registers, and takes them
through the tokens one by one. Longer sequences go to `delta_chunks.py`.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from boostr.ops.autograd import modified
from boostr.ops.cuda import delta_chunks
from boostr.ops.cuda.language import at, read, release, sigmoid, touch, wait
from boostr.ops.cuda.launch import block_for, blocks, launch, view
from boostr.ops.cuda.ssd import documents_of, unlimited_steps

MAX_KEY_WIDTH = 256
_FEW_TOKENS = 16  # for which one launch of the loop is less work than two launches for a chunk


def fits(q: Tensor, *_: object, **__: object) -> bool:
    return q.shape[-1] <= MAX_KEY_WIDTH


def in_chunks(q: Tensor, *_: object, **__: object) -> bool:
    return q.shape[1] > _FEW_TOKENS


def step(*args: Tensor, beta_scale: float, mask: Tensor | None) -> Tensor:
    *tokens, a_log, dt_bias, state = args
    inputs = *(tensor[:, None] for tensor in tokens), a_log, dt_bias
    mask = None if mask is None else mask[:, None]
    return _run(inputs, state, modified(state), mask, None, beta_scale).squeeze(1)


def rule(*args: Tensor, beta_scale: float, **options: Any) -> tuple[Tensor, Tensor]:
    q, _, v, *_ = args
    if in_chunks(q):
        return delta_chunks.rule(*args, beta_scale=beta_scale, **options)
    final = v.new_empty(len(v), v.shape[2], q.shape[3], v.shape[3], dtype=torch.float32)
    marks = options["mask"], documents_of(options["seq_idx"])
    return _run(args, options["initial_state"], final, *marks, beta_scale), final


def _run(
    inputs: tuple[Tensor, ...],
    initial: Tensor | None,
    final: Tensor,
    mask: Tensor | None,
    documents: Tensor | None,
    beta_scale: float,
) -> Tensor:
    q, _, v, *_ = inputs
    batch, length, heads, width = v.shape
    y, columns = v.new_empty(v.shape), 16
    launch(
        _recur, (batch * heads, blocks(width, columns)),
        *map(view, (y, final, initial, *inputs, mask, documents)),
        length, heads, heads // q.shape[2], q.shape[3], width, float(beta_scale),
        KEYS=block_for(q.shape[3], 32), COLUMNS=columns, num_warps=1,
    )  # fmt: skip
    return y


@triton.jit
def _token(inputs: tl.tuple, token: tl.tensor, live: tl.tensor, places: tl.tuple) -> tl.tuple:
    """Load q and k [K, 1], v [1, columns], a and b, as they are stored."""
    batch, group, head, key, column, depth, width = places
    return (
        tl.load(at(inputs[0], (batch, token, group, key)), live & (key < depth), other=0.0),
        tl.load(at(inputs[1], (batch, token, group, key)), live & (key < depth), other=0.0),
        tl.load(at(inputs[2], (batch, token, head, column)), live & (column < width), other=0.0),
        tl.load(at(inputs[3], (batch, token, head)), live, other=0.0),
        tl.load(at(inputs[4], (batch, token, head)), live, other=0.0),
    )


@triton.jit
def _inverse_length(vector: tl.tensor) -> tl.tensor:
    return tl.rsqrt(tl.sum(vector * vector, 0, keep_dims=True) + 1e-6)


@triton.jit(do_not_specialize=["length", "heads", "sharing"])
def _recur(
    y: tl.tuple,
    final: tl.tuple,
    initial: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    a: tl.tuple,
    b: tl.tuple,
    a_log: tl.tuple,
    dt_bias: tl.tuple,
    mask: tl.tuple,
    documents: tl.tuple,
    length: tl.tensor,
    heads: tl.tensor,
    sharing: tl.tensor,
    depth: tl.tensor,
    width: tl.tensor,
    beta_scale: tl.tensor,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    release(HOPPER)
    batch, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    key, first = tl.arange(0, KEYS)[:, None], tl.program_id(1) * COLUMNS
    column = first + tl.arange(0, COLUMNS)[None, :]
    inside = (key < depth) & (column < width)
    touch(initial, (batch, head, key, first), key < depth, HOPPER)
    touch(a_log, (head,), True, HOPPER)
    touch(dt_bias, (head,), True, HOPPER)
    wait(HOPPER)
    state = tl.zeros([KEYS, COLUMNS], tl.float32)
    if initial is not None:
        state = read(initial, (batch, head, key, column), inside)
    rate = -tl.exp(tl.load(at(a_log, (head,))).to(tl.float32))
    bias, document = tl.load(at(dt_bias, (head,))).to(tl.float32), 0
    inputs, places = (q, k, v, a, b), (batch, head // sharing, head, key, column, depth, width)
    coming = _token(inputs, 0, length > 0, places)
    for token in range(length):
        query, written, value, raw_a, raw_b = coming
        coming = _token(inputs, token + 1, token + 1 < length, places)  # to hide the loads' latency
        query, written = query.to(tl.float32), written.to(tl.float32)
        real = True if mask is None else tl.load(at(mask, (batch, token))) != 0
        decayed = state * tl.exp(rate * unlimited_steps(raw_a.to(tl.float32) + bias, True))
        if documents is not None:
            own = tl.where(real, tl.load(at(documents, (batch, token))).to(tl.int32), document)
            decayed, document = tl.where(own == document, decayed, 0.0), own
        factor = _inverse_length(written)
        change = value.to(tl.float32) - tl.sum(written * decayed, 0, keep_dims=True) * factor
        beta = beta_scale * sigmoid(raw_b.to(tl.float32))
        updated = decayed + written * (change * (factor * beta))
        out = tl.sum(query * updated, 0, keep_dims=True)
        out *= _inverse_length(query) * tl.rsqrt(tl.cast(depth, tl.float32))
        state = updated if mask is None else tl.where(real, updated, state)
        out = out if mask is None else tl.where(real, out, 0.0)
        tl.store(at(y, (batch, token, head, column)), out, column < width)
    tl.store(at(final, (batch, head, key, column)), state, inside)
