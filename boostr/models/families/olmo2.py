"""OLMo 2: norms after each layer rather than before, and on the full width of q and k."""

from boostr.models.decoder import Decoder
from boostr.models.families.common import LlamaStyleConfig
from boostr.models.layers import Block, Branch, Rope
from boostr.models.registry import family


class Olmo2Config(LlamaStyleConfig):
    vocab_size: int = 50304
    rms_norm_eps: float = 1e-5
    attention_bias: bool = False
    _default_pad = 1


@family("olmo2", architecture="Olmo2ForCausalLM")
def olmo2(config: Olmo2Config) -> Decoder:
    rope = Rope(config.rope_parameters)
    heads = config.num_attention_heads, config.num_key_value_heads

    def block(layer: int) -> Block:
        norms = tuple(config.norm(count * config.head_dim) for count in heads)
        attention = config.attention(rope, norms=norms, bias=config.attention_bias)
        return Block(
            Branch(self_attn=attention, post_attention_layernorm=config.norm()),
            Branch(mlp=config.mlp(), post_feedforward_layernorm=config.norm()),
        )

    return config.decoder(block)
