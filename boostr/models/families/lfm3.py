"""LFM3: LFM2 with sliding windows, a gate on each head, and norms after each layer too."""

from typing import Any, Literal

from torch import nn

from boostr.models.config import DERIVED
from boostr.models.decoder import Decoder
from boostr.models.families.common import read_ropes, with_ropes
from boostr.models.families.lfm2 import NAMES, LiquidConfig
from boostr.models.layers import Attention, Block, Branch, Rope, RopeConfig
from boostr.models.layers.attention import HeadGatedAttention
from boostr.models.reader import Reader
from boostr.models.registry import family

Kind = Literal["conv", "full_attention", "sliding_attention"]
_PATTERN: tuple[Kind, ...] = "sliding_attention", "conv", "full_attention", "conv"
_ROPES = (
    dict(rope_type="proportional", rope_theta=1e6, partial_rotary_factor=0.5),
    dict(rope_theta=1e4),
)


class Lfm3Config(LiquidConfig):
    vocab_size: int = 128000
    hidden_size: int = 2048
    num_hidden_layers: int = 24
    intermediate_size: int = 7680
    num_attention_heads: int = 16
    num_key_value_heads: int = 4
    head_dim: int = 128
    conv_L_cache: int = 7
    layer_types: tuple[Kind, ...] | None = None  # type: ignore[assignment]
    sliding_window: int | None = 256
    use_sandwich_norm: bool = True
    use_attention_gate: bool = True
    attention_bias: bool = False
    ropes: tuple[RopeConfig, RopeConfig] = DERIVED  # for full attention, then for sliding windows
    _aliases = (("rms_norm_eps", "norm_eps"),)
    _default_pad = 124893

    @classmethod
    def _read(cls, keys: Reader) -> dict[str, Any]:
        fields = super()._read(keys)
        by_kind = keys.inside("rope_parameters") if keys.has("rope_parameters") else Reader({})
        full = by_kind.inside("full_attention") if by_kind.has("full_attention") else Reader({})
        # The published config says "default" beside a factor of 0.5, and means "proportional".
        is_partial = full.get("partial_rotary_factor", float, 1.0) < 1
        if is_partial and full.values.get("rope_type", "default") == "default":
            meant = {"full_attention": {**full.values, "rope_type": "proportional"}}
            keys = Reader({**keys.values, "rope_parameters": {**by_kind.values, **meant}})
        return fields | {"ropes": read_ropes(keys, (fields, fields), _ROPES)}

    def to_dict(self) -> dict[str, Any]:
        return with_ropes(super().to_dict(), self.ropes)

    def kind(self, layer: int) -> Kind:
        if self.layer_types is None:
            return _PATTERN[layer % 4] if layer else "conv"
        return self.layer_types[layer]


@family(
    "lfm3",
    architecture="Lfm3ForCausalLM",
    names=NAMES | {".self_attn.g_proj": ".self_attn.gate_proj"},
    spellings={r"\.self_attn\.g_proj\.": ".self_attn.gate_proj."},
    adapter_names={r"\.self_attn\.gate_proj\.": ".self_attn.g_proj."},
)
def lfm3(config: Lfm3Config) -> Decoder:
    ropes, norm = [Rope(rope) for rope in config.ropes], config.norm

    def mixer(kind: Kind) -> dict[str, nn.Module]:
        if kind == "conv":
            return {"conv": config.conv()}
        is_sliding = kind == "sliding_attention"
        attention = config.attention(
            ropes[is_sliding],
            kind=HeadGatedAttention if config.use_attention_gate else Attention,
            window=config.sliding_window if is_sliding else None,
            norms=(norm(config.head_dim), norm(config.head_dim)),
            bias=config.attention_bias,
        )
        return {"self_attn": attention}

    def after(name: str) -> dict[str, nn.Module]:
        return {name: norm()} if config.use_sandwich_norm else {}

    def block(layer: int) -> Block:
        mlp = config.mlp(config.intermediate_size)
        return Block(
            Branch(
                operator_norm=norm(), **mixer(config.kind(layer)), **after("post_operator_norm")
            ),
            Branch(ffn_norm=norm(), feed_forward=mlp, **after("post_ffn_norm")),
        )

    return Decoder(config, map(block, range(config.num_hidden_layers)), norm())
