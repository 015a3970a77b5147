"""Samples of the ops in `ssd`, whose docstring gives the letters."""

from collections.abc import Iterator

import torch
from torch import Tensor

from boostr.ops.samples import Sample, documents, normal, padding, sliced

_WIDE = torch.float32


def _inputs(
    dtype: torch.dtype, tokens: tuple[int, ...], heads: int, width: int, groups: int, state: int
) -> tuple[Tensor, ...]:
    """x, dt, a, b and c, with decay slow enough that state crosses chunks."""
    x, dt = sliced(dtype, *tokens, heads, width), sliced(dtype, *tokens, heads)
    b, c = (sliced(dtype, *tokens, groups, state) for _ in range(2))
    return x, dt, -torch.rand(heads) * 0.3, b, c


def scan(dtype: torch.dtype) -> Iterator[Sample]:
    sizes = (1, 1, 1, 1, 1), (7, 4, 8, 2, 16), (33, 6, 24, 3, 12), (101, 2, 64, 1, 128)
    for length, heads, width, groups, state in sizes:
        args = _inputs(dtype, (2, length), heads, width, groups, state)
        options = {
            "d": normal(dtype, heads),
            "dt_bias": normal(dtype, heads),
            "initial_state": normal(_WIDE, 2, heads, width, state),
            "chunk_size": 8,
        }
        yield Sample(*args)
        yield Sample(*args, **options, dt_limit=(0.3, 1.2), mask=padding(2, length))
        yield Sample(*args, **options, dt_softplus=False, seq_idx=documents(2, length))


def step(dtype: torch.dtype) -> Iterator[Sample]:
    for heads, width, groups, state in (1, 1, 1, 1), (6, 23, 3, 12), (4, 64, 1, 128), (2, 5, 2, 41):
        args = (
            *_inputs(dtype, (3,), heads, width, groups, state),
            normal(_WIDE, 3, heads, width, state),
        )
        options = {"d": normal(dtype, heads), "dt_bias": normal(dtype, heads)}
        yield Sample(*args, dt_softplus=False)
        yield Sample(*args, **options, dt_limit=(0.3, 1.2), mask=padding(3, 1)[:, 0])


def cumsum(dtype: torch.dtype) -> Iterator[Sample]:
    _, dt, a, _, _ = _inputs(dtype, (2, 19), 4, 1, 1, 1)
    yield Sample(dt, a, None, 8, False)
    yield Sample(dt, a, normal(dtype, 4), 5, True, dt_limit=(0.3, 1.2), mask=padding(2, 19))


def _chunked(dtype: torch.dtype) -> tuple[Tensor, ...]:
    """x, b, c, dt_out, dA_cumsum and a state for each chunk: 19 tokens in 3 chunks of 8."""
    x, _, a, b, c = _inputs(dtype, (2, 19), 4, 6, 2, 5)
    dt_out = (torch.rand(2, 4, 24) * (torch.arange(24) < 19)).view(2, 4, 3, 8)
    return x, b, c, dt_out, (dt_out * a[:, None, None]).cumsum(-1), normal(_WIDE, 2, 3, 4, 6, 5)


def chunk_state(dtype: torch.dtype) -> Iterator[Sample]:
    x, b, _, dt_out, sums, _ = _chunked(dtype)
    yield Sample(x, b, dt_out, sums)
    yield Sample(x, b, dt_out, sums, seq_idx=documents(2, 19))


def state_passing() -> Iterator[Sample]:
    *_, sums, states = _chunked(_WIDE)
    yield Sample(states, sums)
    yield Sample(states, sums, normal(_WIDE, 2, 4, 6, 5), seq_idx=documents(2, 19))


def chunk_scan(dtype: torch.dtype) -> Iterator[Sample]:
    yield Sample(*_chunked(dtype))
    yield Sample(*_chunked(dtype), normal(dtype, 4), seq_idx=documents(2, 19))
