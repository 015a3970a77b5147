"""Grouped-query attention. Shapes: B batch, S new tokens, D head width."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from boostr import ops
from boostr.models.layers.block import Mixer
from boostr.models.layers.keys import AttentionState, visible
from boostr.models.layers.linear import Linear
from boostr.models.layers.rope import Rope
from boostr.models.step import Step
from boostr.ops.arguments import check_count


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
        self.o_proj = Linear(heads * head_dim, dim, bias if out_bias is None else out_bias)
        self.q_norm = norms[0] if norms else None
        self.k_norm = norms[1] if norms else None
        self.rope = rope

    def _add_projections(self, dim: int, bias: bool) -> None:
        self.q_proj, self.k_proj, self.v_proj = (Linear(dim, width, bias) for width in self._widths)

    def _project(self, x: Tensor) -> Sequence[Tensor]:
        return self.q_proj(x), self.k_proj(x), self.v_proj(x)

    def new_state(self, batch: int, max_length: int, dtype: torch.dtype) -> AttentionState:
        shape = (batch, self.kv_heads, min(max_length, self.window or max_length), self.head_dim)
        keys, values = (torch.empty(shape, dtype=dtype) for _ in range(2))
        return AttentionState(keys, values, self.window)

    def forward(self, x: Tensor, step: Step, state: AttentionState | None) -> Tensor:
        q, k, v = self._project(x)
        q, k = self._split_heads(q, self.q_norm), self._split_heads(k, self.k_norm)
        v = self._split_heads(v)
        if self.rope is not None:
            q, k = self.rope(q, k, step)
        k, v, spans = visible(k, v, step, state, self.window)
        dropout = self.dropout if self.training else 0.0
        if k.dtype != q.dtype:  # the model was cast after the cache was made
            k, v = k.to(q.dtype), v.to(q.dtype)
        out = ops.attention(q, k, v, spans=spans, scale=self.scale, dropout=dropout)
        return cast(Tensor, self.o_proj(out.transpose(1, 2).reshape(*x.shape[:2], -1)))

    def _split_heads(self, x: Tensor, norm: nn.Module | None = None) -> Tensor:
        """Apply the norm, if any, to [B, S, heads * D], and return [B, heads, S, D]."""
        tokens = x.shape[:2]
        if norm is not None:
            x = norm(x.view(*tokens, -1, len(cast(Tensor, norm.weight)))).to(x.dtype)
        return x.view(*tokens, -1, self.head_dim).transpose(1, 2)


class FusedAttention(Attention):
    """`Attention` with one projection, `qkv_proj`, for the queries, the keys and the values."""

    def _add_projections(self, dim: int, bias: bool) -> None:
        self.qkv_proj = Linear(dim, sum(self._widths), bias)

    def _project(self, x: Tensor) -> Sequence[Tensor]:
        return cast(Sequence[Tensor], self.qkv_proj(x).split(self._widths, -1))
