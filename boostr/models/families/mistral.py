"""Mistral: Llama with sliding-window attention and no biases."""

from dataclasses import replace

from boostr.models.decoder import Decoder
from boostr.models.families import llama
from boostr.models.families.common import LlamaStyleConfig, WindowsConfig
from boostr.models.layers import Block, Rope
from boostr.models.multimodal import SPELLINGS
from boostr.models.registry import family


class MistralConfig(LlamaStyleConfig, WindowsConfig):
    intermediate_size: int = 14336
    num_key_value_heads: int = 8
    max_position_embeddings: int = 131072


GGUF = replace(llama.GGUF, loads=False)  # without a window it is Llama, and it loads as that


@family("mistral", architecture="MistralForCausalLM", spellings=SPELLINGS, gguf=GGUF)
def mistral(config: MistralConfig) -> Decoder:
    rope = Rope(config.rope_parameters)

    def block(layer: int) -> Block:
        return config.block(config.attention(rope, window=config.layer_window(layer)), config.mlp())

    return config.decoder(block)
