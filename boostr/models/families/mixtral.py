"""Mixtral: Mistral with a mixture of experts in place of the MLP."""

from boostr.models.decoder import Decoder
from boostr.models.families.common import ExpertsConfig, LlamaStyleConfig
from boostr.models.gguf import Architecture, ropes, settings, tensors
from boostr.models.layers import Block, Branch, MixtureOfExperts, Rope, Router
from boostr.models.registry import family


class MixtralConfig(LlamaStyleConfig, ExpertsConfig):
    intermediate_size: int = 14336
    num_key_value_heads: int = 8
    max_position_embeddings: int = 131072
    rms_norm_eps: float = 1e-5
    sliding_window: int | None = None
    router_jitter_noise: float = 0.0
    _default_theta = 1e6
    _aliases = (("num_experts", "num_local_experts"),)


GGUF = Architecture(
    "llama",
    tensors.PAIRED_TRANSFORMER | tensors.experts(".block_sparse_moe", names=("w1", "w3", "w2")),
    (*settings.TRANSFORMER, *settings.EXPERTS, settings.NO_WINDOW, ropes.rope(divisors="optional")),
    loads=settings.has_experts,
)


@family(
    "mixtral",
    architecture="MixtralForCausalLM",
    spellings={
        r"\.mlp\.gate\.": ".block_sparse_moe.gate.",
        # Quantisation tools give the experts' projections Llama's names.
        **{
            rf"\.\w+(\.experts\.\d+)\.{theirs}_proj\.": rf".block_sparse_moe\1.{ours}."
            for theirs, ours in (("gate", "w1"), ("up", "w3"), ("down", "w2"))
        },
    },
    adapter_names={r"\.block_sparse_moe\.gate\.": ".mlp.gate."},
    gguf=GGUF,
)
def mixtral(config: MixtralConfig) -> Decoder:
    count, rope = config.num_local_experts, Rope(config.rope_parameters)

    def block(layer: int) -> Block:
        attention = config.attention(rope, window=config.sliding_window)
        experts = MixtureOfExperts(
            Router(config.hidden_size, count, config.num_experts_per_tok),
            config.mlp(names=("w1", "w3", "w2"), experts=count),
            jitter=config.router_jitter_noise,
        )
        return Block(
            Branch(input_layernorm=config.norm(), self_attn=attention),
            Branch(post_attention_layernorm=config.norm(), block_sparse_moe=experts),
        )

    return config.decoder(block)
