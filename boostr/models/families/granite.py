"""Granite: Llama with multipliers on the embedding, the scores, each branch and the logits."""

from collections.abc import Callable
from typing import Any

from boostr.models.decoder import Decoder
from boostr.models.families.common import BiasesConfig, LlamaStyleConfig
from boostr.models.layers import Block, Rope
from boostr.models.reader import Positive
from boostr.models.registry import family


class MultipliersConfig(LlamaStyleConfig):
    embedding_multiplier: float = 1.0
    attention_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: Positive = 1.0  # logits are divided by it

    def decoder(self, block: Callable[[int], Block], **options: Any) -> Decoder:
        scales = {"input_scale": self.embedding_multiplier, "logit_scale": 1 / self.logits_scaling}
        return super().decoder(block, **scales, **options)


class GraniteConfig(BiasesConfig, MultipliersConfig):
    pass


@family("granite", architecture="GraniteForCausalLM")
def granite(config: GraniteConfig) -> Decoder:
    rope, scale = Rope(config.rope_parameters), config.attention_multiplier

    def block(layer: int) -> Block:
        attention = config.attention(rope, scale=scale, bias=config.attention_bias)
        mlp = config.mlp(bias=config.mlp_bias)
        return config.block(attention, mlp, scale=config.residual_multiplier)

    return config.decoder(block)
