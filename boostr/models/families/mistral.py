"""Mistral: Llama with a sliding window, and never a bias."""

from boostr.models.decoder import Decoder
from boostr.models.families.common import LlamaStyleConfig, WindowsConfig
from boostr.models.layers import Rope
from boostr.models.registry import family


class MistralConfig(LlamaStyleConfig, WindowsConfig):
    intermediate_size: int = 14336
    num_key_value_heads: int = 8
    max_position_embeddings: int = 131072


@family("mistral", architecture="MistralForCausalLM")
def mistral(config: MistralConfig) -> Decoder:
    rope = Rope(config.rope_parameters)
    return config._decoder(
        config._block(config._attention(rope, window=config.layer_window(layer)), config._mlp())
        for layer in range(config.num_hidden_layers)
    )
