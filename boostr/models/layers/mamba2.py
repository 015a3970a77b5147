"""Mamba2. Shapes: B batch, S tokens, H heads, P head width, G groups, N state, K taps."""

import math
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from boostr import ops
from boostr.models.layers.block import Mixer
from boostr.models.layers.linear import Linear
from boostr.models.layers.norm import GatedRMSNorm
from boostr.models.parallel import Cut, Plan
from boostr.models.state import State
from boostr.models.step import Step
from boostr.ops.arguments import wide_dtype


@dataclass(eq=False)
class Mamba2State(State):
    conv: Tensor  # [B, K-1, H*P + 2*G*N]: the convolution's latest inputs, the oldest first
    ssm: Tensor  # [B, H, P, N], fp32: in 16 bits a slow decay would round to none


class CausalConv(nn.Conv1d):
    """A depthwise convolution over [B, S, channels], then SiLU unless `activation` is None."""

    def __init__(
        self, channels: int, taps: int, bias: bool, *, activation: str | None = "silu"
    ) -> None:
        super().__init__(channels, channels, taps, groups=channels, bias=bias)
        self.activation = activation

    def reset_parameters(self) -> None:
        if not self.weight.is_meta:
            super().reset_parameters()

    def initialize_weights(self, std: float) -> None:
        nn.init.kaiming_uniform_(self.weight, math.sqrt(5))
        if self.bias is not None:
            self.bias.zero_()

    def forward(self, x: Tensor, step: Step, state: Tensor | None) -> Tensor:  # type: ignore[override]
        if step._journal is not None and state is not None and state.numel():
            constants = self.weight, self.bias, self.activation
            return step._journal.advance(_convolve, state, step.mask, [x], constants)
        options: dict[str, Any] = dict(state=state, mask=step.mask, seq_idx=step.seq_idx)
        x, taps = step._repeated(x), self.weight.squeeze(1)
        out = ops.causal_conv1d(x, taps, self.bias, activation=self.activation, **options)
        return step._distinct(out)


def _convolve(
    state: Tensor,
    mask: Tensor | None,
    *arguments: Any,
    initial_state: Tensor | None = None,
    old_state: Tensor | None = None,
) -> Tensor:
    x, weight, bias, activation = arguments
    if initial_state is not None:
        state.copy_(initial_state)
    if old_state is not None:
        old_state.copy_(state)
    taps = weight.squeeze(1)
    return ops.causal_conv1d(x, taps, bias, activation=activation, state=state, mask=mask)


def _ssd_steps(state: Tensor, mask: Tensor | None, *arguments: Any, **states: Tensor) -> Tensor:
    x, dt, b, c, a_log, d, dt_bias, dt_limit = arguments
    options = dict(d=d, dt_bias=dt_bias, dt_limit=dt_limit, **states)
    return ops.ssd_steps(x, dt, _rates(a_log), b, c, state, mask=mask, **options)


def _rates(a_log: Tensor) -> Tensor:
    return -a_log.to(wide_dtype(a_log)).exp()


def initial_dt_bias(shares: Tensor, low: float, high: float, floor: float) -> Tensor:
    """Turn uniform draws into biases whose softplus is log-uniform from `low` to `high`."""
    return (low * (high / low) ** shares).clamp(min=floor).expm1().log()


class Mamba2Mixer(Mixer):
    """A Mamba2 layer: a projection, a causal convolution, the SSM, a gated norm and a projection.

    Args:
        groups: How many sets of B and C, each `state_size` wide, the heads share.
        taps: The length of the convolution's kernel.
        chunk_size: How many tokens the scan takes at a time. It affects only speed and rounding.
        bias, conv_bias: Whether the projections, and the convolution, have biases.
        dt_limit: The range that the time step is clamped to.
        dt_init: The minimum, maximum and floor of the time steps that a new layer starts with.
        out_init_scale: Multiplies the initial weights of `out_proj`.
    """

    def __init__(
        self,
        dim: int,
        heads: int,
        head_dim: int,
        *,
        groups: int = 1,
        state_size: int = 128,
        taps: int = 4,
        chunk_size: int = 256,
        bias: bool = False,
        conv_bias: bool = True,
        eps: float = 1e-5,
        dt_limit: tuple[float, float] = (0.0, math.inf),
        dt_init: tuple[float, float, float] = (0.001, 0.1, 1e-4),
        out_init_scale: float = 1.0,
    ) -> None:
        super().__init__()
        self.heads, self.head_dim = heads, head_dim
        self.groups, self.state_size = groups, state_size
        self.taps, self.chunk_size, self.dt_limit = taps, chunk_size, dt_limit
        self.dt_init, self.out_init_scale = dt_init, out_init_scale
        self.inner = heads * head_dim
        self.channels = self.inner + 2 * groups * state_size
        self.in_proj = Linear(dim, self.inner + self.channels + heads, bias)
        self.conv1d = CausalConv(self.channels, taps, conv_bias)
        self.dt_bias = nn.Parameter(torch.zeros(heads))
        self.A_log = nn.Parameter(torch.zeros(heads))
        self.D = nn.Parameter(torch.ones(heads))
        self.norm: nn.Module = GatedRMSNorm(self.inner, eps, groups)
        self.out_proj = Linear(self.inner, dim, bias)

    def initialize_weights(self, std: float) -> None:
        share = torch.rand(self.heads, dtype=torch.float32, device=self.D.device)
        self.dt_bias.copy_(initial_dt_bias(share, *self.dt_init))
        self.A_log.copy_(torch.ones_like(share).cumsum(0).log())
        self.D.fill_(1)
        nn.init.kaiming_uniform_(self.out_proj.weight, math.sqrt(5)).mul_(self.out_init_scale)

    def split_plan(self, plan: Plan) -> None:
        heads, groups = plan.divide_groups(self.heads, self.groups, self.head_dim)
        inner, states = heads * self.head_dim, groups * self.state_size
        channels = inner + states + states
        self._plan_projection(plan, inner + channels + heads)
        plan.outputs(channels, "conv1d")
        plan.tensors(heads, "dt_bias", "A_log", "D")
        if hasattr(self.norm, "weight"):
            plan.norm(inner, "norm", getattr(self.norm, "groups", 1))
        plan.inputs(inner, "out_proj")
        plan.set(heads=heads.own, groups=groups.own, inner=inner.own, channels=channels.own)

    def _plan_projection(self, plan: Plan, outputs: Cut) -> None:
        plan.outputs(outputs, "in_proj")

    def new_state(self, batch: int, max_length: int, dtype: torch.dtype) -> Mamba2State:
        conv = torch.empty(batch, self.taps - 1, self.channels, dtype=dtype)
        shape = (batch, self.heads, self.head_dim, self.state_size)
        return Mamba2State(conv, torch.empty(shape, dtype=wide_dtype(conv)))

    def _project(self, x: Tensor, step: Step) -> Tensor:
        return cast(Tensor, self.in_proj(x))

    def forward(self, x: Tensor, step: Step, state: Mamba2State | None) -> Tensor:
        batch, length, _ = x.shape
        gate, xbc, dt = self._project(x, step).split([self.inner, self.channels, self.heads], -1)
        xbc = self.conv1d(xbc, step, None if state is None else state.conv)
        x, b, c = xbc.split([self.inner, *[self.groups * self.state_size] * 2], -1)

        decoding = state is not None and length == 1 and step._journal is None
        tokens = (batch,) if decoding else (batch, length)
        x, dt = x.view(*tokens, self.heads, -1), dt.view(*tokens, self.heads)
        b, c = b.view(*tokens, self.groups, -1), c.view(*tokens, self.groups, -1)
        mask = None if step.mask is None else step.mask.view(tokens)
        options: dict[str, Any] = dict(d=self.D, dt_bias=self.dt_bias, dt_limit=self.dt_limit)
        if state is not None and step._journal is not None:
            constants = self.A_log, self.D, self.dt_bias, self.dt_limit
            y = step._journal.advance(_ssd_steps, state.ssm, mask, [x, dt, b, c], constants)
        elif state is not None and decoding:
            y = ops.ssd_step(x, dt, _rates(self.A_log), b, c, state.ssm, mask=mask, **options)
        else:
            options.update(mask=mask, seq_idx=step.seq_idx, chunk_size=self.chunk_size)
            a, initial = _rates(self.A_log), None if state is None else state.ssm
            x, dt, b, c = map(step._repeated, (x, dt, b, c))
            y, final = ops.ssd_scan(x, dt, a, b, c, initial_state=initial, **options)
            y = step._distinct(y)
            if state is not None:
                state.ssm.copy_(final)
        return cast(Tensor, self.out_proj(self.norm(y.reshape(batch, length, -1), gate)))
