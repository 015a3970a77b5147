"""Qwen2 and Qwen2.5: biases on q, k and v, and optional sliding windows in the later layers."""

from boostr.models.decoder import Decoder
from boostr.models.families.common import LlamaStyleConfig, WindowsConfig
from boostr.models.gguf import Architecture, ropes, settings, tensors
from boostr.models.layers import Block, Rope
from boostr.models.reader import Count, Reader
from boostr.models.registry import family


class Qwen2Config(LlamaStyleConfig, WindowsConfig):
    vocab_size: int = 151936
    intermediate_size: int = 22016
    num_key_value_heads: int = 32
    max_position_embeddings: int = 32768
    use_sliding_window: bool = False
    sliding_window: Count | None = 4096
    max_window_layers: Count = 28

    def _check(self, keys: Reader) -> None:
        super()._check(keys)
        if self.use_sliding_window:
            keys.require(self.sliding_window != 0, "sliding_window", "above 0, or null")

    def is_sliding(self, layer: int) -> bool:
        return self.use_sliding_window and super().is_sliding(layer)

    def _is_sliding_by_default(self, layer: int) -> bool:
        return layer >= self.max_window_layers


GGUF = Architecture(
    "qwen2",
    tensors.TRANSFORMER,
    (*settings.TRANSFORMER, settings.USUAL_HEAD_DIM, settings.NO_WINDOW, ropes.rope()),
)


@family("qwen2", architecture="Qwen2ForCausalLM", gguf=GGUF)
def qwen2(config: Qwen2Config) -> Decoder:
    rope = Rope(config.rope_parameters)

    def block(layer: int) -> Block:
        window = config.layer_window(layer)
        attention = config.attention(rope, window=window, bias=True, out_bias=False)
        return config.block(attention, config.mlp())

    return config.decoder(block)
