"""Llama: grouped-query attention with RoPE, and a SwiGLU MLP."""

from dataclasses import dataclass
from typing import Any

from boostr.models.config import Config, Reader
from boostr.models.decoder import Decoder
from boostr.models.families import family
from boostr.models.layers import Attention, Block, GatedMLP, RMSNorm, Rope, RopeConfig


@dataclass(frozen=True, kw_only=True)
class LlamaConfig(Config):
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    rms_norm_eps: float
    attention_bias: bool
    attention_dropout: float
    mlp_bias: bool
    rope_parameters: RopeConfig

    @classmethod
    def read(cls, keys: Reader) -> dict[str, Any]:
        hidden, heads = keys.size("hidden_size", 4096), keys.size("num_attention_heads", 32)
        kv_heads = keys.size("num_key_value_heads", heads)
        head_dim = keys.size("head_dim", hidden // heads)
        positions = keys.size("max_position_embeddings", 2048)
        dropout = keys.number("attention_dropout", 0.0)
        keys.choice("hidden_act", "silu", ("silu", "swish"))
        if heads % kv_heads:
            raise keys.refuse("num_key_value_heads", f"a divisor of the {heads} attention heads")
        if dropout >= 1:
            raise keys.refuse("attention_dropout", "below 1")
        return dict(
            vocab_size=keys.size("vocab_size", 32000),
            hidden_size=hidden,
            num_hidden_layers=keys.size("num_hidden_layers", 32),
            tie_word_embeddings=keys.flag("tie_word_embeddings", False),
            initializer_range=keys.number("initializer_range", 0.02),
            intermediate_size=keys.size("intermediate_size", 11008),
            num_attention_heads=heads,
            num_key_value_heads=kv_heads,
            head_dim=head_dim,
            max_position_embeddings=positions,
            rms_norm_eps=keys.number("rms_norm_eps", 1e-6),
            attention_bias=keys.flag("attention_bias", False),
            attention_dropout=dropout,
            mlp_bias=keys.flag("mlp_bias", False),
            rope_parameters=RopeConfig.read(keys, head_dim, positions),
        )

    def to_dict(self) -> dict[str, Any]:
        return self.rope_parameters.written_into(super().to_dict())

    @property
    def context_length(self) -> int:
        return self.rope_parameters.context_length


@family(
    "llama",
    config=LlamaConfig,
    architecture="LlamaForCausalLM",
    prefixes={"embed_tokens": "model.embed_tokens", "layers": "model.layers", "norm": "model.norm"},
)
def llama(config: LlamaConfig) -> Decoder:
    dim, eps = config.hidden_size, config.rms_norm_eps
    rope = Rope(config.rope_parameters)  # shared, so that a pass computes its angles once

    def block() -> Block:
        attention = Attention(
            dim,
            config.num_attention_heads,
            config.num_key_value_heads,
            config.head_dim,
            rope,
            bias=config.attention_bias,
            dropout=config.attention_dropout,
        )
        return Block(
            input_layernorm=RMSNorm(dim, eps),
            self_attn=attention,
            post_attention_layernorm=RMSNorm(dim, eps),
            mlp=GatedMLP(dim, config.intermediate_size, bias=config.mlp_bias),
        )

    return Decoder(config, [block() for _ in range(config.num_hidden_layers)], RMSNorm(dim, eps))
