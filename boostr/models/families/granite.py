"""Granite: Llama with multipliers on the embedding, the scores, each branch and the logits."""

from collections.abc import Iterable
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
    logits_scaling: Positive = 1.0  # a divisor

    def _decoder(self, blocks: Iterable[Block], **options: Any) -> Decoder:
        scales = {"input_scale": self.embedding_multiplier, "logit_scale": 1 / self.logits_scaling}
        return super()._decoder(blocks, **scales, **options)


class GraniteConfig(BiasesConfig, MultipliersConfig):
    pass


@family("granite", architecture="GraniteForCausalLM")
def granite(config: GraniteConfig) -> Decoder:
    rope = Rope(config.rope_parameters)
    return config._decoder(
        config._block(
            config._attention(rope, scale=config.attention_multiplier, bias=config.attention_bias),
            config._mlp(bias=config.mlp_bias),
            scale=config.residual_multiplier,
        )
        for _ in range(config.num_hidden_layers)
    )
