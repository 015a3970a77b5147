"""OLMo Hybrid: Gated DeltaNet in three layers of four, and OLMo 2's block in the rest."""

from typing import Any

from boostr.models.config import DERIVED, Config
from boostr.models.decoder import Decoder
from boostr.models.families.common import DeltaConfig
from boostr.models.families.olmo2 import Olmo2Config
from boostr.models.layers import Block, Branch, Rope
from boostr.models.layers.delta import SplitGatedDeltaNet
from boostr.models.reader import Positive, Reader
from boostr.models.registry import family


class OlmoHybridConfig(Olmo2Config, DeltaConfig):
    vocab_size: int = 100352
    hidden_size: int = 3840
    num_attention_heads: int = 30
    max_position_embeddings: int = 65536
    rms_norm_eps: float = 1e-6
    linear_num_key_heads: int = DERIVED
    linear_num_value_heads: int = DERIVED
    linear_key_head_dim: int = DERIVED
    linear_value_head_dim: int = DERIVED
    linear_allow_neg_eigval: bool = True
    linear_a_log_min: float = 0.0
    linear_a_log_max: float = 16.0
    linear_dt_min: Positive = 0.001
    linear_dt_max: Positive = 0.1
    linear_dt_init_floor: float = 1e-4
    has_rope: bool = DERIVED  # the published models say `"rope_theta": null`
    _default_pad = 100277

    @classmethod
    def _read(cls, keys: Reader) -> dict[str, Any]:
        fields = super()._read(keys)
        fields.setdefault("linear_num_value_heads", fields["num_attention_heads"])
        heads = fields.setdefault("linear_num_key_heads", fields["num_attention_heads"])
        width = fields.setdefault("linear_key_head_dim", int(0.75 * fields["hidden_size"] / heads))
        keys.require(width, "linear_key_head_dim", "given, since hidden_size is so small")
        fields.setdefault("linear_value_head_dim", 2 * width)
        nested = keys.values.get("rope_parameters") or {}
        theta = {"rope_theta": cls._default_theta, **keys.values, **nested}["rope_theta"]
        return fields | {"has_rope": theta is not None}

    def to_dict(self) -> dict[str, Any]:
        values = super().to_dict() if self.has_rope else Config.to_dict(self)
        return {key: value for key, value in values.items() if key != "has_rope"}

    def _is_linear_by_default(self, layer: int) -> bool:
        return layer % 4 != min(self.num_hidden_layers - 1, 3)


@family(
    "olmo_hybrid",
    architecture="OlmoHybridForCausalLM",
    spellings={
        r"^mtp\.": None,
        r"\.attention_layer_norm\.": ".input_layernorm.",
        r"\.feedforward_layer_norm\.": ".post_attention_layernorm.",
    },
)
def olmo_hybrid(config: OlmoHybridConfig) -> Decoder:
    rope = Rope(config.rope_parameters) if config.has_rope else None

    def block(layer: int) -> Block:
        if not config.is_linear(layer):
            return config.post_norm_block(rope)
        mixer = config.delta_net(
            SplitGatedDeltaNet,
            eps=1e-5,  # whatever the config says
            beta_scale=2.0 if config.linear_allow_neg_eigval else 1.0,
            rate_init=(config.linear_a_log_min, config.linear_a_log_max),
            dt_init=(config.linear_dt_min, config.linear_dt_max, config.linear_dt_init_floor),
        )
        return Block(
            Branch(input_layernorm=config.norm(), linear_attn=mixer),
            Branch(post_attention_layernorm=config.norm(), mlp=config.mlp()),
        )

    return config.decoder(block)
