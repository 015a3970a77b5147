"""Llama: grouped-query attention with RoPE, and a SwiGLU MLP."""

from boostr.models.decoder import Decoder
from boostr.models.families.common import BiasesConfig
from boostr.models.gguf import Architecture, ropes, settings, tensors
from boostr.models.layers import Block, Rope
from boostr.models.registry import family


class LlamaConfig(BiasesConfig):
    @property
    def _padding_idx(self) -> None:
        """Unlike in transformers, the pad token's row trains: it is often the end token too."""
        return None


GGUF = Architecture(
    "llama",
    tensors.PAIRED_TRANSFORMER,
    (*settings.TRANSFORMER, *settings.BIASES, settings.NO_WINDOW, ropes.rope(divisors="optional")),
)


@family("llama", architecture="LlamaForCausalLM", gguf=GGUF)
def llama(config: LlamaConfig) -> Decoder:
    rope = Rope(config.rope_parameters)  # the layers share it, so angles are computed once a pass

    def block(layer: int) -> Block:
        attention = config.attention(rope, bias=config.attention_bias)
        return config.block(attention, config.mlp(bias=config.mlp_bias))

    return config.decoder(block)
