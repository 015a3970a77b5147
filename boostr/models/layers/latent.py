"""Multi-head latent attention, as in DeepSeek-V2.

B batch, S new tokens, T tokens attended to, H heads, L the latent's width. A key has N channels
that are expanded from the latent, and R rotated ones that all heads share. A value has V channels.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self, cast

import torch
from torch import Tensor

from boostr import ops
from boostr.models.layers.attention import attend
from boostr.models.layers.attention_weights import weights_wanted
from boostr.models.layers.block import Mixer
from boostr.models.layers.heads import HeadProduct, head_product_of
from boostr.models.layers.keys import Visible
from boostr.models.layers.linear import Linear
from boostr.models.layers.norm import RMSNorm
from boostr.models.layers.rope import Rope
from boostr.models.parallel import Plan
from boostr.models.state import State
from boostr.models.step import Step

_EPS = 1e-6  # of the norms inside the layer, whatever the model's other norms use
_MOST_EXPANDED = 1 << 25  # elements of keys and values that a prefill expands at a time


@dataclass(eq=False)
class LatentState(State):
    latents: Tensor  # [B, 1, T, L + R]: each token's normalised latent, then its rotated key

    def resized(self, batch: int, max_length: int) -> Self:
        return self.map(lambda t: t.new_empty(batch, 1, max_length, t.shape[3], device="meta"))

    def used(self, length: int) -> Self:
        return self.map(lambda tensor: tensor[:, :, :length])

    def can_trim(self, held: int) -> bool:
        return True

    def trim(self, row: int, held: int, length: int) -> None:
        self.latents[row, :, length:held] = 0

    def _by_slot(self) -> list[Tensor]:
        return [self.latents]

    def _in_int8(self) -> State:
        raise ValueError(
            'kv_dtype="int8" does not support latent attention, whose cache holds a compressed '
            "latent instead of keys and values; leave kv_dtype out"
        )


class LatentAttention(Mixer):
    """Causal attention whose keys and values are all expanded from one narrow latent a token.

    The cache holds only the latents. A decode step does not expand them: it *absorbs* `kv_b_proj`
    into the query and the output, and attends to the latents themselves. That needs the weight, so
    if `kv_b_proj` has a hook, or is a layer of yours or of peft's, every step expands all of them.

    Args:
        rope: Rotates R channels, which is its `head_dim`.
        latent_dim, key_dim, value_dim: L, N and V.
        query_rank: The width of a bottleneck in the query's projection, if it has one.
        scale: Multiplies the scores. By default, `(N + R) ** -0.5`.
        bias: Whether the projections into the bottlenecks, and `o_proj`, have biases.
        dropout: The probability of dropping an attention weight in training.
    """

    def __init__(
        self,
        dim: int,
        heads: int,
        rope: Rope,
        *,
        latent_dim: int,
        key_dim: int,
        value_dim: int,
        query_rank: int | None = None,
        scale: float | None = None,
        bias: bool = False,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.heads, self.latent_dim, self.rope_dim = heads, latent_dim, rope.config.head_dim
        self.key_dim, self.value_dim, self.query_rank = key_dim, value_dim, query_rank
        width = key_dim + self.rope_dim
        self.scale, self.dropout = width**-0.5 if scale is None else scale, dropout
        if query_rank is None:
            self.q_proj = Linear(dim, heads * width, False)
        else:
            self.q_a_proj = Linear(dim, query_rank, bias)
            self.q_a_layernorm = RMSNorm(query_rank, _EPS)
            self.q_b_proj = Linear(query_rank, heads * width, False)
        self.kv_a_proj_with_mqa = Linear(dim, latent_dim + self.rope_dim, bias)
        self.kv_a_layernorm = RMSNorm(latent_dim, _EPS)
        self.kv_b_proj = Linear(latent_dim, heads * (key_dim + value_dim), False)
        self.o_proj = Linear(heads * value_dim, dim, bias)
        self.rope = rope

    def split_plan(self, plan: Plan) -> None:
        """Every rank computes and caches all the latents, since all heads read them."""
        plan.heads = heads = plan.divide(self.heads, self.value_dim)
        queries = "q_proj" if self.query_rank is None else "q_b_proj"
        plan.outputs(heads * (self.key_dim + self.rope_dim), queries)
        plan.outputs(heads * (self.key_dim + self.value_dim), "kv_b_proj")
        plan.inputs(heads * self.value_dim, "o_proj")
        plan.set(heads=heads.own)

    def new_state(self, batch: int, max_length: int, dtype: torch.dtype) -> LatentState:
        width = self.latent_dim + self.rope_dim
        return LatentState(torch.empty(batch, 1, max_length, width, dtype=dtype))

    def forward(self, x: Tensor, step: Step, state: LatentState | None) -> Tensor:
        if self.query_rank is None:
            q = self.q_proj(x)
        else:
            q = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x)))
        q = q.view(*x.shape[:2], self.heads, -1).transpose(1, 2)
        q, q_rotated = q.split([self.key_dim, self.rope_dim], -1)
        latent, k_rotated = self.kv_a_proj_with_mqa(x).split([self.latent_dim, self.rope_dim], -1)
        q_rotated, k_rotated = self.rope(q_rotated, k_rotated[:, None], step)
        latents = torch.cat([self.kv_a_layernorm(latent)[:, None], k_rotated], -1)
        if step.slots is not None:  # with no cache, this moves the real tokens together
            held = torch.zeros_like(latents) if state is None else state.latents
            latents = ops.write_cache(held, latents, step.slots)

        product = None if state is None else head_product_of(self.kv_b_proj)
        if product is not None and self._absorbing_is_cheaper(x.shape[1], step._longest):
            out = self._absorbed(q, q_rotated, latents.to(q.dtype), step, product)
        else:
            latents = latents if state is None else latents[:, :, : _longest(step)]
            q = torch.cat([q, q_rotated], -1)
            is_matrix = product is not None and not hasattr(self.kv_b_proj, "varies_by_row")
            out = self._in_groups(q, latents.to(q.dtype), step, may_split=is_matrix)
        return cast(Tensor, self.o_proj(out.reshape(*x.shape[:2], -1)))

    def _absorbing_is_cheaper(self, queries: int, keys: int | None) -> bool:
        """Absorbing projects the queries instead of the keys, but makes each score cost more."""
        if queries == 1 or keys is None:
            return True
        expanded = self.key_dim + self.value_dim
        more = queries * (keys - queries / 2) * (2 * self.latent_dim - expanded)
        return more < (keys - queries) * self.latent_dim * expanded

    def _absorbed(
        self, q: Tensor, q_rotated: Tensor, latents: Tensor, step: Step, product: HeadProduct
    ) -> Tensor:
        """Return [B * S, H, V]. A score q . (W latent) is (W^T q) . latent, and likewise values."""
        batch, heads, length, width = q.shape
        q = product(q.transpose(1, 2).flatten(0, 1), rows=(0, width), transposed=True)
        q = torch.cat([q.view(batch, length, heads, -1).transpose(1, 2), q_rotated], -1)
        mixed = self._attend(q, latents, latents[..., : self.latent_dim], step)
        return product(mixed.flatten(0, 1), rows=(width, width + self.value_dim))

    def _in_groups(self, q: Tensor, latents: Tensor, step: Step, *, may_split: bool) -> Tensor:
        """Return [B, S, H, V]. A long context is expanded for a few heads at a time."""
        each = self.key_dim + self.value_dim
        size = max(_MOST_EXPANDED // max(len(latents) * latents.shape[2] * each, 1), 1)
        if size >= self.heads or not may_split or weights_wanted(step):
            return self._expanded(q, latents, step, self.kv_b_proj)
        # Projecting the identity gives the weight in floats, with any adapter added.
        identity = torch.eye(self.latent_dim, dtype=q.dtype, device=q.device)
        weights = self.kv_b_proj(identity).t().contiguous().split(size * each)
        parts = [
            self._expanded(own, latents, step, partial(ops.linear, weight=weight))
            for own, weight in zip(q.split(size, 1), weights, strict=True)
        ]
        return torch.cat(parts, 2)

    def _expanded(
        self, q: Tensor, latents: Tensor, step: Step, expand: Callable[[Tensor], Tensor]
    ) -> Tensor:
        latent, k_rotated = latents.split([self.latent_dim, self.rope_dim], -1)
        both = expand(latent[:, 0]).unflatten(2, (q.shape[1], -1)).transpose(1, 2)
        k, v = both.split([self.key_dim, self.value_dim], -1)
        k = torch.cat([k, k_rotated.expand(*k.shape[:3], -1)], -1)
        return self._attend(q, k, v, step)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, step: Step) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        k, v = step._repeated(k, 2), step._repeated(v, 2)
        return attend(q, Visible((k, v), step.spans), step, scale=self.scale, dropout=dropout)


def _longest(step: Step) -> int:
    """Return how many of the cache's slots are in use. In a decode step, this prevents replay."""
    spans = cast(Tensor, step.spans)
    return step._longest or step.once("longest", lambda: max(int(spans.max()), 1))
