"""Granite: Llama with multipliers on the embedding, the scores, each branch and the logits."""

from collections.abc import Callable
from typing import Any

from boostr.models.decoder import Decoder
from boostr.models.families.common import BiasesConfig, LlamaStyleConfig
from boostr.models.gguf import Architecture, ropes, settings, tensors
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


_MULTIPLIERS = "embedding_multiplier", "attention_multiplier", "residual_multiplier"
GGUF_MULTIPLIERS = (
    settings.key("embedding_scale", "embedding_multiplier", Positive, 1.0),
    settings.key(
        "attention.scale", "attention_multiplier", Positive, lambda v: v["head_dim"] ** -0.5
    ),
    settings.key("residual_scale", "residual_multiplier", Positive, 1.0),
    settings.key("logit_scale", "logits_scaling", Positive, 1.0),
    settings.needs(lambda c: all(getattr(c, name) for name in _MULTIPLIERS), "multipliers above 0"),
)
# Granite 4's models without Mamba2 layers have this architecture, and still have these keys.
GGUF_LEFTOVERS = settings.ignored(
    *(f"ssm.{key}" for key in ("conv_kernel", "state_size", "time_step_rank", "group_count")),
    *("ssm.inner_size", "expert_shared_feed_forward_length"),
)
GGUF = Architecture(
    "granite",
    tensors.PAIRED_TRANSFORMER,
    (
        *settings.TRANSFORMER,
        *settings.BIASES,
        *GGUF_MULTIPLIERS,
        GGUF_LEFTOVERS,
        ropes.rope(divisors="optional"),
    ),
)


@family("granite", architecture="GraniteForCausalLM", gguf=GGUF)
def granite(config: GraniteConfig) -> Decoder:
    rope, scale = Rope(config.rope_parameters), config.attention_multiplier

    def block(layer: int) -> Block:
        attention = config.attention(rope, scale=scale, bias=config.attention_bias)
        mlp = config.mlp(bias=config.mlp_bias)
        return config.block(attention, mlp, scale=config.residual_multiplier)

    return config.decoder(block)
