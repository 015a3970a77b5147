"""Gated DeltaNet, in the three forms that checkpoints store it in.

Shapes: B batch, S tokens, G key heads, H value heads, K key width, V value width.
"""

from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from boostr import ops
from boostr.models.layers.block import Mixer
from boostr.models.layers.linear import Linear
from boostr.models.layers.mamba2 import CausalConv, initial_dt_bias
from boostr.models.layers.norm import PostGatedRMSNorm
from boostr.models.parallel import Cut, Plan, joined
from boostr.models.state import State
from boostr.models.step import Step
from boostr.ops.arguments import wide_dtype


@dataclass(eq=False)
class DeltaState(State):
    conv: Tensor  # [B, taps-1, 2*G*K + H*V]: the convolution's latest inputs, the oldest first
    recurrent: Tensor  # [B, H, K, V], fp32: in 16 bits a slow decay would round to none


class DeltaMixer(Mixer):
    """Projections, a causal convolution, the gated delta rule, a gated norm and a projection.

    Each subclass holds the projections, the convolution and the norm as its checkpoints do.

    Args:
        key_heads, value_heads: Each key head serves value_heads / key_heads value heads.
        key_dim, value_dim: The width of one head.
        taps: The length of the convolution's kernel.
        beta_scale: The upper limit of beta. At 2, a token can flip the sign of a stored value.
        rate_init: The range of the decay rates, exp(A_log), that a new layer starts with.
        dt_init: The minimum, maximum and floor of the time steps that a new layer starts with.
            Without it, `dt_bias` starts at 1.
    """

    keeps_fp32 = True  # A_log and dt_bias, even when the model is loaded in 16 bits

    def __init__(
        self,
        dim: int,
        key_heads: int,
        value_heads: int,
        key_dim: int,
        value_dim: int,
        *,
        taps: int = 4,
        eps: float = 1e-6,
        beta_scale: float = 1.0,
        rate_init: tuple[float, float] = (0.01, 16.0),
        dt_init: tuple[float, float, float] | None = None,
    ) -> None:
        super().__init__()
        if key_heads < 1 or value_heads % key_heads:
            raise ValueError(f"{key_heads} key heads do not divide {value_heads} value heads")
        self.key_heads, self.value_heads = key_heads, value_heads
        self.key_dim, self.value_dim = key_dim, value_dim
        self.taps, self.beta_scale = taps, beta_scale
        self.rate_init, self.dt_init = rate_init, dt_init
        self.inner = value_heads * value_dim
        self.widths = (key_heads * key_dim, key_heads * key_dim, self.inner)  # of q, k and v
        self.dt_bias = nn.Parameter(torch.ones(value_heads))
        self.A_log = nn.Parameter(torch.zeros(value_heads))
        self._add_layers(dim, eps)

    def initialize_weights(self, std: float) -> None:
        draws = torch.rand(2, self.value_heads, dtype=torch.float32, device=self.A_log.device)
        least, most = self.rate_init
        self.A_log.copy_((most - (most - least) * draws[0]).log())  # never the log of 0
        if self.dt_init is None:
            self.dt_bias.fill_(1)
        else:
            self.dt_bias.copy_(initial_dt_bias(draws[1], *self.dt_init))

    def split_plan(self, plan: Plan) -> None:
        heads, key_heads = plan.divide_groups(self.value_heads, self.key_heads, self.value_dim)
        k, v = key_heads * self.key_dim, heads * self.value_dim
        self._plan_layers(plan, heads, k, v)
        plan.tensors(heads, "dt_bias", "A_log")
        plan.set(key_heads=key_heads.own, value_heads=heads.own)
        plan.set(inner=v.own, widths=(k.own, k.own, v.own))

    def new_state(self, batch: int, max_length: int, dtype: torch.dtype) -> DeltaState:
        conv = torch.empty(batch, self.taps - 1, sum(self.widths), dtype=dtype)
        shape = (batch, self.value_heads, self.key_dim, self.value_dim)
        return DeltaState(conv, torch.empty(shape, dtype=wide_dtype(conv)))

    def forward(self, x: Tensor, step: Step, state: DeltaState | None) -> Tensor:
        q, k, v, a, b, gate = self._project(x, step, None if state is None else state.conv)
        decoding = state is not None and x.shape[1] == 1 and step._journal is None
        tokens = x.shape[:1] if decoding else x.shape[:2]
        q, k = (t.view(*tokens, self.key_heads, self.key_dim) for t in (q, k))
        v = v.view(*tokens, self.value_heads, self.value_dim)
        a, b = (t.reshape(*tokens, self.value_heads) for t in (a, b))
        inputs = q, k, v, a, b, self.A_log, self.dt_bias
        mask = None if step.mask is None else step.mask.view(tokens)
        options: dict[str, Any] = dict(beta_scale=self.beta_scale, mask=mask)
        if state is not None and step._journal is not None:
            constants = self.A_log, self.dt_bias, self.beta_scale
            y = step._journal.advance(_delta_steps, state.recurrent, mask, inputs[:5], constants)
        elif state is not None and decoding:
            y = ops.gated_delta_step(*inputs, state.recurrent, **options)
        else:
            options["initial_state"] = None if state is None else state.recurrent
            whole = *map(step._repeated, inputs[:5]), *inputs[5:]
            y, final = ops.gated_delta_rule(*whole, seq_idx=step.seq_idx, **options)
            y = step._distinct(y)
            if state is not None:
                state.recurrent.copy_(final)
        gate = gate.view(*gate.shape[:-1], -1, self.value_dim)
        return self._output(y.view(gate.shape), gate)

    def _add_layers(self, dim: int, eps: float) -> None:
        raise NotImplementedError

    def _plan_layers(self, plan: Plan, heads: Cut, k: Cut, v: Cut) -> None:
        """Cut those layers, given the value heads, and the channels of the keys and the values."""
        raise NotImplementedError

    def _project(self, x: Tensor, step: Step, conv: Tensor | None) -> tuple[Tensor, ...]:
        """Return q, k and v after their convolution, and a, b and the output gate."""
        raise NotImplementedError

    def _output(self, y: Tensor, gate: Tensor) -> Tensor:
        """Normalise, gate and project y [B, S, ..., V]."""
        raise NotImplementedError


def _delta_steps(state: Tensor, mask: Tensor | None, *arguments: Any, **states: Tensor) -> Tensor:
    q, k, v, a, b, a_log, dt_bias, beta_scale = arguments
    inputs = q, k, v, a, b, a_log, dt_bias
    return ops.gated_delta_steps(*inputs, state, beta_scale=beta_scale, mask=mask, **states)


class GatedDeltaNet(DeltaMixer):
    """Qwen3.5's form: q, k and v share a projection and a convolution. See `DeltaMixer`."""

    def _add_layers(self, dim: int, eps: float) -> None:
        self._add_inputs(dim)
        self.conv1d = CausalConv(sum(self.widths), self.taps, False)
        self.norm = PostGatedRMSNorm(self.value_dim, eps)
        self.out_proj = Linear(self.inner, dim, False)

    def _add_inputs(self, dim: int) -> None:
        self.in_proj_qkv = Linear(dim, sum(self.widths), False)
        self.in_proj_z = Linear(dim, self.inner, False)
        self.in_proj_b = Linear(dim, self.value_heads, False)
        self.in_proj_a = Linear(dim, self.value_heads, False)

    def _plan_layers(self, plan: Plan, heads: Cut, k: Cut, v: Cut) -> None:
        self._plan_inputs(plan, heads, k, v)
        plan.outputs(k + k + v, "conv1d")
        plan.inputs(v, "out_proj")

    def _plan_inputs(self, plan: Plan, heads: Cut, k: Cut, v: Cut) -> None:
        plan.outputs(k + k + v, "in_proj_qkv")
        plan.outputs(v, "in_proj_z")
        plan.outputs(heads, "in_proj_b", "in_proj_a")

    def _project(self, x: Tensor, step: Step, conv: Tensor | None) -> tuple[Tensor, ...]:
        qkv, gate = self.in_proj_qkv(x), self.in_proj_z(x)
        a, b = self.in_proj_a(x), self.in_proj_b(x)
        return *self.conv1d(qkv, step, conv).split(self.widths, -1), a, b, gate

    def _output(self, y: Tensor, gate: Tensor) -> Tensor:
        return cast(Tensor, self.out_proj(self.norm(y, gate).flatten(2)))


class FusedGatedDeltaNet(GatedDeltaNet):
    """Qwen3-Next's form: two input projections, with their outputs grouped by key head."""

    def _add_inputs(self, dim: int) -> None:
        self.in_proj_qkvz = Linear(dim, sum(self.widths) + self.inner, False)
        self.in_proj_ba = Linear(dim, 2 * self.value_heads, False)

    def _plan_inputs(self, plan: Plan, heads: Cut, k: Cut, v: Cut) -> None:
        plan.outputs(joined(k, k, v, v, groups=self.key_heads), "in_proj_qkvz")
        plan.outputs(joined(heads, heads, groups=self.key_heads), "in_proj_ba")

    def _project(self, x: Tensor, step: Step, conv: Tensor | None) -> tuple[Tensor, ...]:
        by_head = *x.shape[:2], self.key_heads, -1
        widths = [width // self.key_heads for width in (*self.widths, self.inner)]
        *parts, gate = self.in_proj_qkvz(x).view(by_head).split(widths, -1)
        b, a = self.in_proj_ba(x).view(by_head).chunk(2, -1)
        qkv = torch.cat([part.flatten(2) for part in parts], -1)
        return *self.conv1d(qkv, step, conv).split(self.widths, -1), a, b, gate


class SplitGatedDeltaNet(DeltaMixer):
    """OLMo Hybrid's form: q, k and v each have a projection and a convolution. See `DeltaMixer`."""

    def _add_layers(self, dim: int, eps: float) -> None:
        self.q_proj, self.k_proj, self.v_proj = (Linear(dim, w, False) for w in self.widths)
        self.a_proj = Linear(dim, self.value_heads, False)
        self.b_proj = Linear(dim, self.value_heads, False)
        self.g_proj = Linear(dim, self.inner, False)
        convs = (CausalConv(width, self.taps, False) for width in self.widths)
        self.q_conv1d, self.k_conv1d, self.v_conv1d = convs
        self.o_norm = PostGatedRMSNorm(self.value_dim, eps)
        self.o_proj = Linear(self.inner, dim, False)

    def _plan_layers(self, plan: Plan, heads: Cut, k: Cut, v: Cut) -> None:
        plan.outputs(k, "q_proj", "k_proj", "q_conv1d", "k_conv1d")
        plan.outputs(v, "v_proj", "g_proj", "v_conv1d")
        plan.outputs(heads, "a_proj", "b_proj")
        plan.inputs(v, "o_proj")

    def _project(self, x: Tensor, step: Step, conv: Tensor | None) -> tuple[Tensor, ...]:
        q, k, v = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        others = self.a_proj(x), self.b_proj(x), self.g_proj(x)
        keys = self.widths[0]
        # Slices, because autograd forbids writing in place to what `split` returns.
        parts = slice(keys), slice(keys, 2 * keys), slice(2 * keys, None)
        held = [None if conv is None else conv[..., part] for part in parts]
        q, k = self.q_conv1d(q, step, held[0]), self.k_conv1d(k, step, held[1])
        return q, k, self.v_conv1d(v, step, held[2]), *others

    def _output(self, y: Tensor, gate: Tensor) -> Tensor:
        return cast(Tensor, self.o_proj(self.o_norm(y, gate).flatten(2)))
