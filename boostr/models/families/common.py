"""Configs that several families share, with methods that build the layers they describe.

Fields have the names and defaults that transformers gives them. The defaults here are Llama's.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal

from torch import nn

from boostr.models.config import DERIVED, Config
from boostr.models.decoder import Decoder
from boostr.models.gguf import settings
from boostr.models.layers import (
    Attention,
    Block,
    Branch,
    GatedMLP,
    Mamba2Mixer,
    RMSNorm,
    RopeConfig,
)
from boostr.models.layers.delta import DeltaMixer
from boostr.models.reader import Probability, Reader

Silu = Literal["silu", "swish"]
ATTENTION_KINDS = "full_attention", "sliding_attention"


class AttentionConfig(Config):
    vocab_size: int = 32000
    hidden_size: int = 4096
    num_hidden_layers: int = 32
    intermediate_size: int = 11008
    num_attention_heads: int = 32
    num_key_value_heads: int = DERIVED
    head_dim: int = DERIVED
    max_position_embeddings: int = 2048
    attention_dropout: Probability = 0.0

    @classmethod
    def _read(cls, keys: Reader) -> dict[str, Any]:
        fields = super()._read(keys)
        heads, key = fields["num_attention_heads"], "num_key_value_heads"
        if key not in fields or keys.values.get(key, 0) is None:  # null overrides the default
            fields[key] = heads
        keys.require(heads % fields[key] == 0, key, f"a divisor of the {heads} attention heads")
        head_dim = fields.setdefault("head_dim", fields["hidden_size"] // heads)
        keys.require(head_dim, "head_dim", "given, since hidden_size is below the number of heads")
        return fields

    @property
    def context_length(self) -> int:
        return self.max_position_embeddings

    def attention(self, *args: Any, kind: type[Attention] = Attention, **options: Any) -> Attention:
        sizes = self.hidden_size, self.num_attention_heads, self.num_key_value_heads, self.head_dim
        return kind(*sizes, *args, dropout=self.attention_dropout, **options)


class LlamaStyleConfig(AttentionConfig):
    """Attention with RoPE and a SwiGLU MLP, each after an RMSNorm."""

    hidden_act: Silu = "silu"
    rms_norm_eps: float = 1e-6
    rope_parameters: RopeConfig = DERIVED
    _default_theta: ClassVar[float] = 1e4

    @classmethod
    def _read(cls, keys: Reader) -> dict[str, Any]:
        fields = super()._read(keys)
        return fields | {"rope_parameters": cls._read_rope(keys, fields)}

    @classmethod
    def _read_rope(cls, keys: Reader, fields: dict[str, Any]) -> RopeConfig:
        return RopeConfig.read(keys, fields, theta=cls._default_theta)

    def to_dict(self) -> dict[str, Any]:
        return self.rope_parameters.written_into(super().to_dict())

    @property
    def context_length(self) -> int:
        return self.rope_parameters.context_length

    def norm(self, width: int | None = None) -> nn.Module:
        return RMSNorm(width or self.hidden_size, self.rms_norm_eps)

    def mlp(self, **options: Any) -> GatedMLP:
        return GatedMLP(self.hidden_size, self.intermediate_size, **options)

    def block(self, attention: nn.Module, mlp: nn.Module, *, scale: float = 1.0) -> Block:
        return Block(
            Branch(input_layernorm=self.norm(), self_attn=attention),
            Branch(post_attention_layernorm=self.norm(), mlp=mlp),
            scale=scale,
        )

    def decoder(self, block: Callable[[int], Block], **options: Any) -> Decoder:
        """Build the whole model. `block` builds the block with a given index."""
        return Decoder(self, map(block, range(self.num_hidden_layers)), self.norm(), **options)


class BiasesConfig(LlamaStyleConfig):
    attention_bias: bool = False
    mlp_bias: bool = False


class WindowsConfig(AttentionConfig):
    """Some layers use sliding-window attention. `layer_types` says which, if it is given."""

    sliding_window: int | None = 4096
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None

    def _check(self, keys: Reader) -> None:
        super()._check(keys)
        self._check_each_layer(keys, "layer_types")

    def is_sliding(self, layer: int) -> bool:
        if self.layer_types is None:
            return self._is_sliding_by_default(layer)
        return self.layer_types[layer] == "sliding_attention"

    def _is_sliding_by_default(self, layer: int) -> bool:
        return True

    def layer_window(self, layer: int) -> int | None:
        return self.sliding_window if self.is_sliding(layer) else None


def read_ropes(
    keys: Reader, sizes: Sequence[Mapping[str, Any]], defaults: Sequence[Mapping[str, Any]]
) -> tuple[RopeConfig, ...]:
    """Read `rope_parameters` with an entry for full attention and one for sliding windows.

    `sizes`, `defaults` and the result are in that order too. `defaults` stand in for an absent
    entry or `rope_theta`. Older configs have `rope_scaling`, which is for full attention.
    """
    nested = keys.inside("rope_parameters") if keys.has("rope_parameters") else Reader({})
    expected = f"keyed by {ATTENTION_KINDS}"
    keys.require(not nested.values.keys() - ATTENTION_KINDS, "rope_parameters", expected)
    ropes = []
    for kind, own, default in zip(ATTENTION_KINDS, sizes, defaults, strict=True):
        settings = dict(nested.inside(kind).values if nested.has(kind) else default)
        if kind == "full_attention" and keys.has("rope_scaling"):
            settings |= keys.inside("rope_scaling").values
        theta = default["rope_theta"]
        ropes.append(RopeConfig.read(Reader({"rope_parameters": settings}), own, theta=theta))
    return tuple(ropes)


def with_ropes(values: dict[str, Any], ropes: Sequence[RopeConfig]) -> dict[str, Any]:
    """Return a config's `values` with the `rope_parameters` that `read_ropes` reads as `ropes`."""
    by_kind = dict(zip(ATTENTION_KINDS, map(RopeConfig.to_dict, ropes), strict=True))
    return values | {"rope_parameters": by_kind}


class ExpertsConfig(Config):
    """A mixture of experts with a softmax router."""

    num_local_experts: int = 8
    num_experts_per_tok: int = 2
    router_aux_loss_coef: float = 0.001
    output_router_logits: bool = False

    def _check(self, keys: Reader) -> None:
        super()._check(keys)
        count, top_k = self.num_local_experts, self.num_experts_per_tok
        keys.require(not count or 0 < top_k <= count, "num_experts_per_tok", f"from 1 to {count}")


class DeltaConfig(Config):
    """Gated DeltaNet in the layers that `layer_types` names, and attention in the others."""

    layer_types: tuple[Literal["linear_attention", "full_attention"], ...] | None = None
    linear_num_key_heads: int = 16
    linear_num_value_heads: int = 32
    linear_key_head_dim: int = 128
    linear_value_head_dim: int = 128
    linear_conv_kernel_dim: int = 4

    def _check(self, keys: Reader) -> None:
        super()._check(keys)
        self._check_each_layer(keys, "layer_types")
        heads, key = self.linear_num_value_heads, "linear_num_key_heads"
        keys.require(heads % self.linear_num_key_heads == 0, key, f"a divisor of {heads}")

    def is_linear(self, layer: int) -> bool:
        if self.layer_types is None:
            return self._is_linear_by_default(layer)
        return self.layer_types[layer] == "linear_attention"

    def _is_linear_by_default(self, layer: int) -> bool:
        raise NotImplementedError

    def delta_net(self, kind: type[DeltaMixer], **options: Any) -> DeltaMixer:
        heads = self.linear_num_key_heads, self.linear_num_value_heads
        widths = self.linear_key_head_dim, self.linear_value_head_dim
        return kind(self.hidden_size, *heads, *widths, taps=self.linear_conv_kernel_dim, **options)


def check_mamba(keys: Reader, key: str, groups: int, heads: int, limit: tuple[float, ...]) -> None:
    """Check the number of groups, which was read from `key`, and the limits on the time step."""
    keys.require(heads % groups == 0, key, f"a divisor of the {heads} heads, which {groups} is not")
    keys.require(limit[0] <= limit[1], "time_step_limit", "[low, high]")


class HybridConfig(LlamaStyleConfig):
    """The Mamba2 settings that bamba, granitemoehybrid and falcon_h1 share."""

    attention_bias: bool = False
    mamba_n_heads: int = 128
    mamba_expand: int = 2
    mamba_n_groups: int = 1
    mamba_d_state: int = 256
    mamba_d_conv: int = 4
    mamba_chunk_size: int = 256
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    time_step_limit: tuple[float, float] = (0.0, math.inf)

    @property
    def mamba_width(self) -> int:
        return self.mamba_expand * self.hidden_size

    def _check(self, keys: Reader) -> None:
        super()._check(keys)
        heads, width = self.mamba_n_heads, self.mamba_width
        keys.require(width % heads == 0, "mamba_n_heads", f"a divisor of the {width} channels")
        fits = keys.values.get("mamba_d_head") in (None, "auto", width // heads)
        keys.require(fits, "mamba_d_head", f"the mixer's channels per head, {width // heads}")
        check_mamba(keys, "mamba_n_groups", self.mamba_n_groups, heads, self.time_step_limit)

    def mamba(self, kind: type[Mamba2Mixer] = Mamba2Mixer, **options: Any) -> Mamba2Mixer:
        return kind(
            self.hidden_size,
            self.mamba_n_heads,
            self.mamba_width // self.mamba_n_heads,
            groups=self.mamba_n_groups,
            state_size=self.mamba_d_state,
            taps=self.mamba_d_conv,
            chunk_size=self.mamba_chunk_size,
            bias=self.mamba_proj_bias,
            conv_bias=self.mamba_conv_bias,
            eps=self.rms_norm_eps,
            dt_limit=self.time_step_limit,
            **options,
        )


GGUF_MAMBA = (
    *settings.state_space("mamba_d_conv", "mamba_d_state", "mamba_n_heads", "mamba_n_groups"),
    settings.implied("ssm.inner_size", lambda config: config.mamba_width),
    settings.only(mamba_proj_bias=False, time_step_limit=(0.0, math.inf)),
)
