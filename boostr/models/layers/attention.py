"""Grouped-query attention. B batch, S new tokens, G key heads, T cache slots, D head width."""

from dataclasses import dataclass
from typing import Self, cast

import torch
from torch import Tensor

from boostr import ops
from boostr.models.cache import State
from boostr.models.layers.block import Mixer
from boostr.models.layers.linear import Linear
from boostr.models.layers.rope import Rope
from boostr.models.step import Step


@dataclass(eq=False)
class AttentionState(State):
    keys: Tensor  # [B, G, T, D], after RoPE; a row's tokens lie at the front
    values: Tensor  # [B, G, T, D]

    def resized(self, batch: int, max_length: int) -> Self:
        _, heads, _, width = self.keys.shape
        return self.map(lambda t: t.new_empty(batch, heads, max_length, width, device="meta"))

    def used(self, length: int) -> Self:
        return self.map(lambda tensor: tensor[:, :, :length])


class Attention(Mixer):
    def __init__(
        self,
        dim: int,
        heads: int,
        kv_heads: int,
        head_dim: int,
        rope: Rope | None,
        *,
        bias: bool = False,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.kv_heads, self.head_dim, self.dropout = kv_heads, head_dim, dropout
        self.q_proj = Linear(dim, heads * head_dim, bias)
        self.k_proj = Linear(dim, kv_heads * head_dim, bias)
        self.v_proj = Linear(dim, kv_heads * head_dim, bias)
        self.o_proj = Linear(heads * head_dim, dim, bias)
        self.rope = rope

    def new_state(self, batch: int, max_length: int, dtype: torch.dtype) -> AttentionState:
        shape = (batch, self.kv_heads, max_length, self.head_dim)
        return AttentionState(torch.empty(shape, dtype=dtype), torch.empty(shape, dtype=dtype))

    def forward(self, x: Tensor, step: Step, state: AttentionState | None) -> Tensor:
        batch, length, _ = x.shape
        q, k, v = (
            projection(x).view(batch, length, -1, self.head_dim).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        if self.rope is not None:
            q, k = self.rope(q, k, step)
        if step.slots is not None:  # into the cache or, without one, together past the pads
            state = state or AttentionState(torch.zeros_like(k), torch.zeros_like(v))
            k = ops.write_cache(state.keys, k, step.slots)
            v = ops.write_cache(state.values, v, step.slots)
        dropout = self.dropout if self.training else 0.0
        if k.dtype != q.dtype:  # the model was cast after the cache was made
            k, v = k.to(q.dtype), v.to(q.dtype)
        mixed = ops.attention(q, k, v, spans=step.spans, dropout=dropout)
        return cast(Tensor, self.o_proj(mixed.transpose(1, 2).reshape(batch, length, -1)))
