"""SmolLM3: Llama, but every few layers have no RoPE, and those may have a sliding window."""

from boostr.models.decoder import Decoder
from boostr.models.families.common import BiasesConfig, WindowsConfig
from boostr.models.gguf import Architecture, ropes, settings, tensors
from boostr.models.layers import Block, Rope
from boostr.models.reader import Count, Reader
from boostr.models.registry import family


class SmolLM3Config(BiasesConfig, WindowsConfig):
    vocab_size: int = 128256
    hidden_size: int = 2048
    num_hidden_layers: int = 36
    num_attention_heads: int = 16
    num_key_value_heads: int = 4
    max_position_embeddings: int = 32768
    tie_word_embeddings: bool = True
    use_sliding_window: bool = False
    sliding_window: int | None = None
    no_rope_layers: tuple[Count, ...] | None = None  # despite the name, 1 for a layer with RoPE
    no_rope_layer_interval: int = 4
    _default_theta = 2e6
    _default_pad = 128004

    def _check(self, keys: Reader) -> None:
        super()._check(keys)
        self._check_each_layer(keys, "no_rope_layers")

    def uses_rope(self, layer: int) -> bool:
        if self.no_rope_layers is None:
            return (layer + 1) % self.no_rope_layer_interval > 0
        return self.no_rope_layers[layer] > 0

    def _is_sliding_by_default(self, layer: int) -> bool:
        return self.use_sliding_window and not self.uses_rope(layer)


GGUF = Architecture(
    "smollm3",
    tensors.PAIRED_TRANSFORMER,
    (
        *settings.TRANSFORMER,
        settings.NO_WINDOW,
        ropes.rope(),
        settings.only(attention_bias=False, mlp_bias=False),
        settings.needs(
            lambda c: all(c.uses_rope(i) == (i % 4 < 3) for i in range(c.num_hidden_layers)),
            "no_rope_layers with RoPE in all but every fourth layer",
        ),
    ),
)


@family("smollm3", architecture="SmolLM3ForCausalLM", gguf=GGUF)
def smollm3(config: SmolLM3Config) -> Decoder:
    rope = Rope(config.rope_parameters)

    def block(layer: int) -> Block:
        layer_rope, window = rope if config.uses_rope(layer) else None, config.layer_window(layer)
        attention = config.attention(layer_rope, window=window, bias=config.attention_bias)
        return config.block(attention, config.mlp(bias=config.mlp_bias))

    return config.decoder(block)
