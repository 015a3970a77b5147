"""Qwen3: a norm on each head of the queries and keys, and Qwen2's sliding windows."""

from boostr.models.decoder import Decoder
from boostr.models.families.qwen2 import Qwen2Config
from boostr.models.gguf import Architecture, ropes, settings, tensors
from boostr.models.layers import Block, Rope
from boostr.models.registry import family


class Qwen3Config(Qwen2Config):
    head_dim: int = 128
    attention_bias: bool = False


GGUF = Architecture(
    "qwen3",
    tensors.TRANSFORMER,
    (*settings.TRANSFORMER, settings.only(attention_bias=False), settings.NO_WINDOW, ropes.rope()),
)


@family("qwen3", architecture="Qwen3ForCausalLM", gguf=GGUF)
def qwen3(config: Qwen3Config) -> Decoder:
    rope = Rope(config.rope_parameters)

    def block(layer: int) -> Block:
        norms = config.norm(config.head_dim), config.norm(config.head_dim)
        window = config.layer_window(layer)
        attention = config.attention(rope, window=window, norms=norms, bias=config.attention_bias)
        return config.block(attention, config.mlp())

    return config.decoder(block)
