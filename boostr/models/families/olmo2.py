"""OLMo 2: norms after each layer rather than before, and on the full width of q and k."""

from boostr.models.decoder import Decoder
from boostr.models.families.common import LlamaStyleConfig
from boostr.models.gguf import Architecture, ropes, settings, tensors
from boostr.models.layers import Block, Branch, Rope
from boostr.models.registry import family


class Olmo2Config(LlamaStyleConfig):
    vocab_size: int = 50304
    rms_norm_eps: float = 1e-5
    attention_bias: bool = False
    _default_pad = 1

    def post_norm_block(self, rope: Rope | None, window: int | None = None) -> Block:
        heads = self.num_attention_heads, self.num_key_value_heads
        norms = tuple(self.norm(count * self.head_dim) for count in heads)
        attention = self.attention(rope, window=window, norms=norms, bias=self.attention_bias)
        return Block(
            Branch(self_attn=attention, post_attention_layernorm=self.norm()),
            Branch(mlp=self.mlp(), post_feedforward_layernorm=self.norm()),
        )


GGUF_SETTINGS = *settings.TRANSFORMER, settings.USUAL_HEAD_DIM, settings.only(attention_bias=False)
GGUF = Architecture(
    "olmo2",
    tensors.TRANSFORMER | tensors.POST_NORMS,
    (*GGUF_SETTINGS, ropes.rope(), settings.ignored(settings.WINDOW)),
    ties=False,
)


@family("olmo2", architecture="Olmo2ForCausalLM", gguf=GGUF)
def olmo2(config: Olmo2Config) -> Decoder:
    rope = Rope(config.rope_parameters)
    return config.decoder(lambda layer: config.post_norm_block(rope))
