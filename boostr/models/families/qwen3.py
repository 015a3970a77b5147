"""Qwen3: a norm on each head of the queries and keys, and Qwen2's windows."""

from boostr.models.decoder import Decoder
from boostr.models.families.qwen2 import Qwen2Config
from boostr.models.layers import Block, Rope
from boostr.models.registry import family


class Qwen3Config(Qwen2Config):
    head_dim: int = 128
    attention_bias: bool = False


@family("qwen3", architecture="Qwen3ForCausalLM")
def qwen3(config: Qwen3Config) -> Decoder:
    rope = Rope(config.rope_parameters)

    def block(layer: int) -> Block:
        norms = config._norm(config.head_dim), config._norm(config.head_dim)
        attention = config._attention(
            rope, window=config.layer_window(layer), norms=norms, bias=config.attention_bias
        )
        return config._block(attention, config._mlp())

    return config._decoder(map(block, range(config.num_hidden_layers)))
