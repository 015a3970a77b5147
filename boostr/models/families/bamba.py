"""Bamba: Mamba2 mixers, with attention in a few layers, and an MLP in all."""

from typing import Any

from boostr.models.decoder import Decoder
from boostr.models.families.common import HybridConfig
from boostr.models.layers import Block, Branch, Rope, RopeConfig
from boostr.models.reader import Count, Reader
from boostr.models.registry import family


class BambaConfig(HybridConfig):
    vocab_size: int = 128000
    intermediate_size: int = 14336
    num_key_value_heads: int = 8
    max_position_embeddings: int = 262144
    rms_norm_eps: float = 1e-5
    mlp_bias: bool = False
    attn_layer_indices: tuple[Count, ...] | None = None
    _default_pad = 0

    @classmethod
    def _read_rope(cls, keys: Reader, fields: dict[str, Any]) -> RopeConfig:
        """RoPE rotates half of each head. As in transformers, the top-level key is ignored."""
        halved = Reader({**keys.values, "partial_rotary_factor": 0.5})
        return RopeConfig.read(halved, fields, partial=True)

    def _check(self, keys: Reader) -> None:
        super()._check(keys)
        key = "z_loss_coefficient"
        keys.require(keys.get(key, float, 0) == 0, key, "0, since boostr has no z-loss")


@family("bamba", architecture="BambaForCausalLM", names={"norm": "model.final_layernorm"})
def bamba(config: BambaConfig) -> Decoder:
    rope = Rope(config.rope_parameters)

    def block(layer: int) -> Block:
        if layer in (config.attn_layer_indices or ()):
            attention = config.attention(rope, bias=config.attention_bias)
            mixer = Branch(input_layernorm=config.norm(), self_attn=attention)
        else:
            mixer = Branch(input_layernorm=config.norm(), mamba=config.mamba())
        mlp = config.mlp(bias=config.mlp_bias)
        return Block(mixer, Branch(pre_ff_layernorm=config.norm(), feed_forward=mlp))

    return config.decoder(block)
