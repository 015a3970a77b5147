"""Bamba: Mamba2 mixers, with attention in a few layers, and an MLP in all."""

from boostr.models.decoder import Decoder
from boostr.models.families.hybrid import HybridConfig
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
    def _read_rope(cls, keys: Reader, head_dim: int, positions: int) -> RopeConfig:
        """Half of each head turns. Only a share inside the RoPE settings changes that."""
        halved = Reader({**keys.values, "partial_rotary_factor": 0.5})
        return RopeConfig.read(halved, head_dim, positions, partial=True)

    def _check(self, keys: Reader) -> None:
        super()._check(keys)
        if keys.number("z_loss_coefficient", 0.0):
            raise keys.refuse("z_loss_coefficient", "0, since boostr has no such loss")


@family("bamba", architecture="BambaForCausalLM", names={"norm": "model.final_layernorm"})
def bamba(config: BambaConfig) -> Decoder:
    rope = Rope(config.rope_parameters)

    def mixing(layer: int) -> Branch:
        if layer in (config.attn_layer_indices or ()):
            attention = config._attention(rope, bias=config.attention_bias)
            return Branch(input_layernorm=config._norm(), self_attn=attention)
        return Branch(input_layernorm=config._norm(), mamba=config._mamba())

    return config._decoder(
        Block(
            mixing(layer),
            Branch(pre_ff_layernorm=config._norm(), feed_forward=config._mlp(bias=config.mlp_bias)),
        )
        for layer in range(config.num_hidden_layers)
    )
