"""Qwen3-MoE: Qwen3's attention, with experts in some or all layers."""

from typing import Any

from torch import nn

from boostr.models.decoder import Decoder
from boostr.models.families import qwen3
from boostr.models.families.common import ExpertsConfig, LlamaStyleConfig
from boostr.models.gguf import Architecture, settings, tensors
from boostr.models.layers import Block, GatedMLP, MixtureOfExperts, Rope, Router
from boostr.models.reader import Count, Reader
from boostr.models.registry import family


class Qwen3MoeConfig(LlamaStyleConfig, ExpertsConfig):
    vocab_size: int = 151936
    hidden_size: int = 2048
    num_hidden_layers: int = 24
    intermediate_size: int = 6144
    num_key_value_heads: int = 4
    max_position_embeddings: int = 32768
    attention_bias: bool = False
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    num_local_experts: Count = 128
    num_experts_per_tok: int = 8
    moe_intermediate_size: int = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: int = 1
    mlp_only_layers: tuple[Count, ...] = ()

    @classmethod
    def _read(cls, keys: Reader) -> dict[str, Any]:
        fields = super()._read(keys)
        if not keys.has("num_local_experts"):  # published configs use the older name
            fields["num_local_experts"] = keys.get("num_experts", Count, cls.num_local_experts)
        return fields

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"num_experts": self.num_local_experts}


GGUF = Architecture(
    "qwen3moe",
    tensors.TRANSFORMER | tensors.experts(".mlp"),
    (
        *qwen3.GGUF.settings,
        *settings.EXPERTS,
        settings.EXPERT_WIDTH,
        settings.only(norm_topk_prob=True, decoder_sparse_step=1, mlp_only_layers=()),
        settings.needs(lambda config: config.num_local_experts, "experts"),
    ),
)


@family("qwen3_moe", architecture="Qwen3MoeForCausalLM", gguf=GGUF)
def qwen3_moe(config: Qwen3MoeConfig) -> Decoder:
    dim, count, rope = config.hidden_size, config.num_local_experts, Rope(config.rope_parameters)
    window = config.sliding_window if config.use_sliding_window else None

    def mlp(layer: int) -> nn.Module:
        if not count or layer in config.mlp_only_layers or (layer + 1) % config.decoder_sparse_step:
            return config.mlp()
        return MixtureOfExperts(
            Router(dim, count, config.num_experts_per_tok, normalize=config.norm_topk_prob),
            GatedMLP(dim, config.moe_intermediate_size, experts=count),
        )

    def block(layer: int) -> Block:
        norms = config.norm(config.head_dim), config.norm(config.head_dim)
        attention = config.attention(rope, window=window, norms=norms, bias=config.attention_bias)
        return config.block(attention, mlp(layer))

    return config.decoder(block)
