"""The recurrences for a few tokens, each computed exactly as a decode step would compute it.

The scans round differently. `ops/ssd.py` and `ops/delta.py` have the shapes.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from boostr.ops import delta, ssd
from boostr.ops.arguments import Dims, InvalidArgument
from boostr.ops.autograd import modified
from boostr.ops.checking import normal, padding
from boostr.ops.registry import Sample, op


def _validate_ssd(*args: Tensor, **options: Any) -> None:
    x, dt, a, b, c, state = args
    dims = ssd._check_inputs("BS", x, b=b, c=c)
    ssd._check_steps(dims, "BS", dt, a, options)
    _check_states(dims, "BHPN", state, options)
    dims.optional_floats("d", options["d"], "H")
    _check_length("x", x)


def _validate_delta(*args: Tensor, **options: Any) -> None:
    dims = delta._check_inputs("BS", *args[:-1], options["beta_scale"], options["mask"])
    _check_states(dims, "BHKV", args[-1], options)
    _check_length("q", args[0])


def _check_states(dims: Dims, shape: str, state: Tensor, options: dict[str, Any]) -> None:
    dims.floats("state", state, shape)
    for name in "initial_state", "old_state":
        dims.optional_floats(name, options[name], shape)


def _check_length(arg: str, x: Tensor) -> None:
    if not x.shape[1]:
        raise InvalidArgument(arg, "at least one token", list(x.shape))


def _ssd_samples(dtype: torch.dtype) -> Iterator[Sample]:
    def inputs(batch: int, heads: int, width: int, groups: int, size: int) -> list[Tensor]:
        tokens = ssd._random_inputs(dtype, (batch, 3), heads, width, groups, size)
        return [*tokens, torch.randn(batch, heads, width, size)]

    yield Sample(*inputs(1, 1, 3, 1, 128), dt_softplus=False)
    args, options = inputs(2, 2, 5, 1, 41), {"d": normal(dtype, 2), "dt_bias": normal(dtype, 2)}
    yield Sample(*args, **options, mask=padding(2, 3), **_other_states(args[-1]))


def _delta_samples(dtype: torch.dtype) -> Iterator[Sample]:
    def inputs(batch: int, *sizes: int) -> list[Tensor]:
        return [*delta._random_inputs(dtype, (batch, 3), *sizes), torch.randn(batch, *sizes[1:])]

    yield Sample(*inputs(1, 1, 1, 16, 32))
    args = inputs(2, 1, 2, 21, 13)
    yield Sample(*args, beta_scale=2.0, mask=padding(2, 3), **_other_states(args[-1]))


def _other_states(state: Tensor) -> dict[str, Tensor]:
    return {name: torch.randn_like(state) for name in ("initial_state", "old_state")}


@op(samples=_ssd_samples, validate=_validate_ssd)
def ssd_steps(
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
    dt_limit: ssd.Limit = ssd.NO_LIMIT,
    mask: Tensor | None = None,
    initial_state: Tensor | None = None,
    old_state: Tensor | None = None,
) -> Tensor:
    """Run `ssd_step` on each token of x [B, S, H, P] in turn, and return y [B, S, H, P].

    A token where `mask` [B, S] is False gives zeros. With `initial_state`, `state` starts from
    those values instead of its own. `old_state` receives a copy of the values that it starts from.
    """
    _start(state, initial_state, old_state)
    options: dict[str, Any] = dict(d=d, dt_bias=dt_bias, dt_softplus=dt_softplus, dt_limit=dt_limit)

    def step(x: Tensor, dt: Tensor, b: Tensor, c: Tensor, mask: Tensor | None) -> Tensor:
        return ssd.ssd_step(x, dt, a, b, c, state, mask=mask, **options)

    return _in_turn(step, (x, dt, b, c), mask)


@op(samples=_delta_samples, validate=_validate_delta)
def gated_delta_steps(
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
    initial_state: Tensor | None = None,
    old_state: Tensor | None = None,
) -> Tensor:
    """Run `gated_delta_step` on each token of v [B, S, H, V] in turn, and return y [B, S, H, V].

    `mask`, `initial_state` and `old_state` are as in `ssd_steps`.
    """
    _start(state, initial_state, old_state)

    def step(*token: Tensor, mask: Tensor | None) -> Tensor:
        arguments: Any = *token, a_log, dt_bias, state
        return delta.gated_delta_step(*arguments, beta_scale=beta_scale, mask=mask)

    return _in_turn(step, (q, k, v, a, b), mask)


def _start(state: Tensor, initial_state: Tensor | None, old_state: Tensor | None) -> None:
    if initial_state is not None:
        state.copy_(initial_state)
    if old_state is not None:
        modified(old_state).copy_(state)


def _in_turn(step: Callable[..., Tensor], inputs: Sequence[Tensor], mask: Tensor | None) -> Tensor:
    if mask is not None:  # a pad may hold NaN
        inputs = [x.where(mask.view(*mask.shape, *[1] * (x.dim() - 2)), 0) for x in inputs]
    outputs = [
        step(*(x[:, s] for x in inputs), mask=None if mask is None else mask[:, s])
        for s in range(inputs[0].shape[1])
    ]
    return torch.stack(outputs, 1)
