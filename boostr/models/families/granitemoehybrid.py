"""Granite 4: Mamba2 or attention in each layer, then a shared MLP, plus experts in some models."""

from typing import Literal

from boostr.models.decoder import Decoder
from boostr.models.families.common import ExpertsConfig, HybridConfig
from boostr.models.families.granite import MultipliersConfig
from boostr.models.layers import Block, Branch, FusedGatedMLP, MixtureOfExperts, Rope, Router
from boostr.models.reader import Count, Reader
from boostr.models.registry import family

Kind = Literal["linear_attention", "mamba", "full_attention", "attention"]
_PROJECTIONS = "input_linear", "output_linear"


class GraniteHybridConfig(HybridConfig, MultipliersConfig, ExpertsConfig):
    layer_types: tuple[Kind, ...] | None = None
    position_embedding_type: Literal["rope", "nope"] | None = None
    shared_intermediate_size: int = 1024
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2
    _aliases = (("layers_block_type", "layer_types"),)

    def _check(self, keys: Reader) -> None:
        super()._check(keys)
        self._check_each_layer(keys, "layer_types")


@family(
    "granitemoehybrid",
    architecture="GraniteMoeHybridForCausalLM",
    names={
        ".block_sparse_moe.gate": ".block_sparse_moe.router.layer",
        ".block_sparse_moe.experts": ".block_sparse_moe",
    },
    spellings={r"\.router\.weight$": ".router.layer.weight"},
    adapter_names={r"\.router\.layer\.": ".router."},
)
def granitemoehybrid(config: GraniteHybridConfig) -> Decoder:
    dim, count = config.hidden_size, config.num_local_experts
    rope = Rope(config.rope_parameters) if config.position_embedding_type == "rope" else None

    def mixer(layer: int) -> Branch:
        if config.layer_types and config.layer_types[layer] in ("full_attention", "attention"):
            scale = config.attention_multiplier
            attention = config.attention(rope, scale=scale, bias=config.attention_bias)
            return Branch(input_layernorm=config.norm(), self_attn=attention)
        return Branch(input_layernorm=config.norm(), mamba=config.mamba())

    def feed_forward() -> Branch:
        shared = FusedGatedMLP(dim, config.shared_intermediate_size, names=_PROJECTIONS)
        branch = Branch(post_attention_layernorm=config.norm(), shared_mlp=shared)
        if not count:
            return branch
        experts = FusedGatedMLP(dim, config.intermediate_size, names=_PROJECTIONS, experts=count)
        router = Router(dim, count, config.num_experts_per_tok)
        return branch.beside(block_sparse_moe=MixtureOfExperts(router, experts))

    return config.decoder(
        lambda layer: Block(mixer(layer), feed_forward(), scale=config.residual_multiplier)
    )
