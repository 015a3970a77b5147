"""Llama: grouped-query attention with RoPE, and a SwiGLU MLP."""

from boostr.models.decoder import Decoder
from boostr.models.families.common import BiasesConfig
from boostr.models.layers import Rope
from boostr.models.registry import family


class LlamaConfig(BiasesConfig):
    @property
    def _padding_idx(self) -> None:
        """The pad is often the end token too, and unlike in transformers, it trains."""
        return None


@family("llama", architecture="LlamaForCausalLM")
def llama(config: LlamaConfig) -> Decoder:
    rope = Rope(config.rope_parameters)  # shared, so that a pass computes its angles once
    return config._decoder(
        config._block(
            config._attention(rope, bias=config.attention_bias), config._mlp(bias=config.mlp_bias)
        )
        for _ in range(config.num_hidden_layers)
    )
