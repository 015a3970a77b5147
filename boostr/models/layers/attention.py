"""Grouped-query attention. Shapes: B batch, S new tokens, D head width."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from boostr import ops
from boostr.models.layers.attention_weights import weights_wanted
from boostr.models.layers.block import Mixer
from boostr.models.layers.keys import AttentionState, Visible, in_turns, visible
from boostr.models.layers.linear import Linear
from boostr.models.layers.rope import Rope
from boostr.models.parallel import Cut, Plan
from boostr.models.step import Step
from boostr.ops.arguments import check_count
from boostr.ops.int8_cache import int8_attention


class Attention(Mixer):
    """Causal attention with `heads` query heads, which share `kv_heads` heads of keys and values.

    Args:
        rope: Rotates the queries and keys. Without it, the layer does not see positions.
        window: How many keys a query sees, its own included. By default, all earlier ones.
        scale: Multiplies the scores. By default, `head_dim ** -0.5`.
        norms: For the queries and the keys, before RoPE. Each is as wide as one head or as all.
        bias: Whether the projections have biases. `out_bias` overrides it for `o_proj`.
        dropout: The probability of dropping an attention weight in training.
    """

    _names = "o_proj", "q_norm", "k_norm"  # as in the checkpoint

    def __init__(
        self,
        dim: int,
        heads: int,
        kv_heads: int,
        head_dim: int,
        rope: Rope | None = None,
        *,
        window: int | None = None,
        scale: float | None = None,
        norms: tuple[nn.Module, nn.Module] | None = None,
        bias: bool = False,
        out_bias: bool | None = None,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        check_count("window", 1 if window is None else window)
        self.heads, self.kv_heads, self.head_dim = heads, kv_heads, head_dim
        self.window, self.scale, self.dropout = window, scale, dropout
        self._widths = heads * head_dim, kv_heads * head_dim, kv_heads * head_dim
        self._add_projections(dim, bias)
        out = Linear(heads * head_dim, dim, bias if out_bias is None else out_bias)
        for name, layer in zip(self._names, (out, *(norms or (None, None))), strict=True):
            setattr(self, name, layer)
        self.rope = rope

    def _add_projections(self, dim: int, bias: bool) -> None:
        self.q_proj, self.k_proj, self.v_proj = (Linear(dim, width, bias) for width in self._widths)

    def _project(self, x: Tensor) -> Sequence[Tensor]:
        return self.q_proj(x), self.k_proj(x), self.v_proj(x)

    def split_plan(self, plan: Plan) -> None:
        heads, kv_heads = plan.divide_groups(self.heads, self.kv_heads, self.head_dim)
        q, kv, (out, *norms) = heads * self.head_dim, kv_heads * self.head_dim, self._names
        plan.heads = heads
        self._plan_projections(plan, heads, q, kv)
        plan.inputs(q, out)
        for cut, name in zip((q, kv), norms, strict=True):
            plan_head_norm(plan, cut, self, name)
        plan.set(heads=heads.own, kv_heads=kv_heads.own, _widths=(q.own, kv.own, kv.own))

    def _plan_projections(self, plan: Plan, heads: Cut, q: Cut, kv: Cut) -> None:
        plan.outputs(q, "q_proj")
        plan.outputs(kv, "k_proj", "v_proj")

    def new_state(self, batch: int, max_length: int, dtype: torch.dtype) -> AttentionState:
        shape = (batch, self.kv_heads, min(max_length, self.window or max_length), self.head_dim)
        keys, values = (torch.empty(shape, dtype=dtype) for _ in range(2))
        return AttentionState(keys, values, self.window)

    def forward(self, x: Tensor, step: Step, state: AttentionState | None) -> Tensor:
        return self._project_out(self._attend(*self._project(x), step=step, state=state))

    def _attend(self, *qkv: Tensor, step: Step, state: AttentionState | None) -> Tensor:
        """Return [B, S, heads, D], from the projections' outputs."""
        (q, k, v), (_, q_norm, k_norm) = qkv, self._names
        q = split_heads(q, self.head_dim, getattr(self, q_norm))
        k = split_heads(k, self.head_dim, getattr(self, k_norm))
        v = split_heads(v, self.head_dim)
        if self.rope is not None:
            q, k = self.rope(q, k, step)
        return self._mix(q, visible(k, v, step, state, self.window), step)

    def _mix(self, q: Tensor, keys: Visible, step: Step, **options: Any) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        return attend(q, keys, step, scale=self.scale, dropout=dropout, **options)

    def _project_out(self, heads: Tensor) -> Tensor:
        return cast(Tensor, getattr(self, self._names[0])(heads.flatten(2)))


class FusedAttention(Attention):
    """`Attention` with one projection, `qkv_proj`, for the queries, the keys and the values."""

    _fused = "qkv_proj"  # as in the checkpoint

    def _add_projections(self, dim: int, bias: bool) -> None:
        self.add_module(self._fused, Linear(dim, sum(self._widths), bias))

    def _plan_projections(self, plan: Plan, heads: Cut, q: Cut, kv: Cut) -> None:
        plan.outputs(q + kv + kv, self._fused)

    def _project(self, x: Tensor) -> Sequence[Tensor]:
        return cast(Sequence[Tensor], getattr(self, self._fused)(x).split(self._widths, -1))


class GatedAttention(Attention):
    """`Attention` whose `q_proj` also gives a sigmoid gate for each channel of each head."""

    def _add_projections(self, dim: int, bias: bool) -> None:
        queries, keys, values = self._widths
        self.q_proj = Linear(dim, 2 * queries, bias)
        self.k_proj, self.v_proj = Linear(dim, keys, bias), Linear(dim, values, bias)

    def _plan_projections(self, plan: Plan, heads: Cut, q: Cut, kv: Cut) -> None:
        super()._plan_projections(plan, heads, q * 2, kv)

    def forward(self, x: Tensor, step: Step, state: AttentionState | None) -> Tensor:
        both, k, v = self._project(x)
        q, gate = both.unflatten(-1, (self.heads, -1)).chunk(2, -1)
        return self._project_out(self._attend(q, k, v, step=step, state=state) * gate.sigmoid())


class HeadGatedAttention(Attention):
    """`Attention` with a projection `g_proj`, which gives a sigmoid gate for each head."""

    def _add_projections(self, dim: int, bias: bool) -> None:
        super()._add_projections(dim, bias)
        self.g_proj = Linear(dim, self.heads, bias=False)

    def _plan_projections(self, plan: Plan, heads: Cut, q: Cut, kv: Cut) -> None:
        super()._plan_projections(plan, heads, q, kv)
        plan.outputs(heads, "g_proj")

    def forward(self, x: Tensor, step: Step, state: AttentionState | None) -> Tensor:
        heads = self._attend(*self._project(x), step=step, state=state)
        return self._project_out(heads * self.g_proj(x).sigmoid()[..., None])


class SinkAttention(Attention):
    """`Attention` with a learned logit for each head, which takes a share of the softmax."""

    def _add_projections(self, dim: int, bias: bool) -> None:
        super()._add_projections(dim, bias)
        self.sinks = nn.Parameter(torch.zeros(self.heads))

    def _plan_projections(self, plan: Plan, heads: Cut, q: Cut, kv: Cut) -> None:
        super()._plan_projections(plan, heads, q, kv)
        plan.tensors(heads, "sinks")

    def initialize_weights(self, std: float) -> None:
        self.sinks.normal_(0, std)

    def _mix(self, q: Tensor, keys: Visible, step: Step, **options: Any) -> Tensor:
        return super()._mix(q, keys, step, sinks=self.sinks, **options)


def split_heads(x: Tensor, head_dim: int, norm: nn.Module | None = None) -> Tensor:
    """Apply the norm, if any, to [B, S, heads * D] or [B, S, heads, D]. Return [B, heads, S, D]."""
    tokens = x.shape[:2]
    if norm is not None:
        x = norm(x.view(*tokens, -1, _width(norm) or head_dim)).to(x.dtype)
    return x.view(*tokens, -1, head_dim).transpose(1, 2)


def plan_head_norm(plan: Plan, channels: Cut, layer: Any, name: str) -> None:
    """Cut the layer's norm of that name if it spans all heads. One for each head stays whole."""
    norm = getattr(layer, name)
    if norm is not None and _width(norm) not in (None, layer.head_dim):
        plan.norm(channels, name)


def _width(norm: nn.Module) -> int | None:
    """Return the size of the weight of a norm, or of the norm inside a wrapper."""
    for layer in norm.modules():
        if isinstance(weight := getattr(layer, "weight", None), Tensor) and weight.dim() == 1:
            return len(weight)
    return None


def attend(q: Tensor, keys: Visible, step: Step, **options: Any) -> Tensor:
    """Run `ops.attention` on queries [B, heads, S, D], and return [B, S, heads, D]."""
    if step._split is not None and options.get("dropout"):
        with step._split.own_draws(q.device):
            return _attended(q, keys, step, **options)
    return _attended(q, keys, step, **options)


def _attended(q: Tensor, keys: Visible, step: Step, **options: Any) -> Tensor:
    if weights := weights_wanted(step):
        return weights.attend(q, keys, step, **options).transpose(1, 2)
    if keys.turns is not None:  # a tentative pass, whose tokens attend one at a time
        return torch.cat([attend(*turn, step, **options) for turn in in_turns(q, keys)], 1)
    (k, v, *scales), spans = keys.stored, keys.spans
    if scales:
        return int8_attention(q.detach(), k, v, *scales, spans=spans, **options).transpose(1, 2)
    if k.dtype != q.dtype:  # the model was cast after the cache was made
        k, v = k.to(q.dtype), v.to(q.dtype)
    return ops.attention(q, k, v, spans=spans, **options).transpose(1, 2)
