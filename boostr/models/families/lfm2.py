"""LFM2 and LFM2.5: a gated short convolution in most layers, and attention in the rest."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal

from torch import nn

from boostr.models.config import DERIVED
from boostr.models.decoder import Decoder
from boostr.models.families.common import AttentionConfig
from boostr.models.gguf import Architecture, File, Setting, ropes, settings, tensors
from boostr.models.layers import Attention, Block, Branch, GatedMLP, RMSNorm, Rope, RopeConfig
from boostr.models.layers.short_conv import ShortConv
from boostr.models.reader import Count, Positive, Reader
from boostr.models.registry import family

NAMES = {"norm": "model.embedding_norm"}
MLP_NAMES = "w1", "w3", "w2"


class LiquidConfig(AttentionConfig):
    """What all of Liquid's families share."""

    vocab_size: int = 65536
    num_key_value_heads: int = 8
    max_position_embeddings: int = 128000
    tie_word_embeddings: bool = True
    norm_eps: float = 1e-5
    conv_bias: bool = False
    conv_L_cache: int = 3
    layer_types: tuple[Literal["conv", "full_attention"], ...] | None = None
    _default_pad = 0

    def _check(self, keys: Reader) -> None:
        super()._check(keys)
        self._check_each_layer(keys, "layer_types")

    def norm(self, width: int | None = None) -> RMSNorm:
        return RMSNorm(width or self.hidden_size, self.norm_eps)

    def conv(self) -> ShortConv:
        return ShortConv(self.hidden_size, self.conv_L_cache, bias=self.conv_bias)

    def mlp(self, width: int, **options: Any) -> GatedMLP:
        return GatedMLP(self.hidden_size, width, names=MLP_NAMES, **options)


class _Attention(Attention):
    _names = "out_proj", "q_layernorm", "k_layernorm"


class Lfm2BaseConfig(LiquidConfig):
    rope_parameters: RopeConfig = DERIVED
    full_attn_idxs: tuple[Count, ...] | None = None
    _aliases: ClassVar[tuple[tuple[str, str], ...]] = (("tie_embedding", "tie_word_embeddings"),)

    @classmethod
    def _read(cls, keys: Reader) -> dict[str, Any]:
        fields = super()._read(keys)
        return fields | {"rope_parameters": RopeConfig.read(keys, fields, theta=1e6)}

    def to_dict(self) -> dict[str, Any]:
        values = self.rope_parameters.written_into(super().to_dict())
        return values | {key: values[name] for key, name in self._aliases if key in values}

    def is_conv(self, layer: int) -> bool:
        if self.layer_types is not None:
            return self.layer_types[layer] == "conv"
        return self.full_attn_idxs is not None and layer not in self.full_attn_idxs

    def decoder(self, feed_forward: Callable[[int], nn.Module]) -> Decoder:
        rope = Rope(self.rope_parameters)

        def mixer(layer: int) -> dict[str, nn.Module]:
            if self.is_conv(layer):
                return {"conv": self.conv()}
            norms = self.norm(self.head_dim), self.norm(self.head_dim)
            return {"self_attn": self.attention(rope, kind=_Attention, norms=norms)}

        def block(layer: int) -> Block:
            return Block(
                Branch(operator_norm=self.norm(), **mixer(layer)),
                Branch(ffn_norm=self.norm(), feed_forward=feed_forward(layer)),
            )

        return Decoder(self, map(block, range(self.num_hidden_layers)), self.norm())


class Lfm2Config(Lfm2BaseConfig):
    hidden_size: int = 2560
    intermediate_size: int = 12288
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Positive | None = 1.0
    block_multiple_of: int = 256
    _aliases = (*Lfm2BaseConfig._aliases, ("block_ff_dim", "intermediate_size"))

    @property
    def mlp_width(self) -> int:
        if not self.block_auto_adjust_ff_dim:
            return self.intermediate_size
        width = int(2 * self.intermediate_size / 3)
        if self.block_ffn_dim_multiplier is None:
            return width
        width = int(self.block_ffn_dim_multiplier * width)
        return width + -width % self.block_multiple_of


def _read_layers(file: File, values: dict[str, Any]) -> dict[str, Any]:
    return settings.layer_types(file.each_layer(settings.KV_COUNT), "full_attention", "conv")


GGUF_SETTINGS = (
    *settings.ATTENTION,
    settings.USUAL_HEAD_DIM,
    settings.in_some_layers(
        settings.KV_COUNT, "num_key_value_heads", lambda c, i: not c.is_conv(i)
    ),
    Setting(_read_layers),
    settings.key(settings.RMS_EPS, "norm_eps", float),
    settings.key("shortconv.l_cache", "conv_L_cache"),
    settings.needs(lambda config: config.conv_L_cache > 1, "a conv_L_cache above 1"),
    settings.only(conv_bias=False),
    ropes.rope(),
    settings.MLP,
)
GGUF = Architecture(
    "lfm2",
    {
        **tensors.ENDS,
        **tensors.attention(),
        **tensors.mlp(".feed_forward", names=MLP_NAMES),
        **{f".conv.{name}": f"shortconv.{name}" for name in ("in_proj", "conv", "out_proj")},
        **{f".self_attn.{x}_layernorm": f"attn_{x}_norm" for x in "qk"},
        "norm": "token_embd_norm",
        ".operator_norm": "attn_norm",
        ".self_attn.out_proj": "attn_output",
        ".ffn_norm": "ffn_norm",
    },
    (
        *GGUF_SETTINGS,
        Setting(
            lambda file, values: {"block_auto_adjust_ff_dim": False},
            lambda config: {"feed_forward_length": config.mlp_width},
        ),
    ),
)


@family("lfm2", architecture="Lfm2ForCausalLM", names=NAMES, gguf=GGUF)
def lfm2(config: Lfm2Config) -> Decoder:
    return config.decoder(lambda layer: config.mlp(config.mlp_width))
