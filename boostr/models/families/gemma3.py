"""Gemma 3: norms before and after each layer, GELU, and sliding windows with their own RoPE."""

from collections.abc import Mapping
from typing import Any, Literal

from boostr import ops
from boostr.models.config import DERIVED
from boostr.models.decoder import Decoder
from boostr.models.families.common import WindowsConfig, read_ropes
from boostr.models.gguf import Architecture, Setting, ropes, settings, tensors
from boostr.models.layers import Block, Branch, GatedMLP, OffsetRMSNorm, Rope, RopeConfig
from boostr.models.multimodal import SPELLINGS, WRAPPERS, Wrapper
from boostr.models.reader import Positive, Reader
from boostr.models.registry import family

WRAPPERS["gemma3"] = Wrapper(
    ("gemma3_text",),
    body="language_model.model",
    head="language_model.lm_head",
    overrides={"final_logit_softcapping": None},
)


class Gemma3Config(WindowsConfig):
    vocab_size: int = 262208
    hidden_size: int = 2304
    num_hidden_layers: int = 26
    intermediate_size: int = 9216
    num_attention_heads: int = 8
    num_key_value_heads: int = 4
    head_dim: int = 256
    max_position_embeddings: int = 131072
    tie_word_embeddings: bool = True
    rms_norm_eps: float = 1e-6
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    attention_bias: bool = False
    query_pre_attn_scalar: int = 256
    final_logit_softcapping: Positive | None = None  # as in transformers, scores have no cap
    sliding_window_pattern: int | None = None
    ropes: tuple[RopeConfig, RopeConfig] = DERIVED  # for full attention, then for sliding windows
    _default_pad = 0

    @classmethod
    def _read(cls, keys: Reader) -> dict[str, Any]:
        fields = super()._read(keys)
        key = "use_bidirectional_attention"
        keys.require(not keys.get(key, bool, False), key, "false, since boostr's models are causal")
        thetas = {"rope_theta": 1e6, "rope_local_base_freq": 1e4}
        defaults = [{"rope_theta": keys.get(k, Positive, theta)} for k, theta in thetas.items()]
        return fields | {"ropes": read_ropes(keys, (fields, fields), defaults)}

    def _is_sliding_by_default(self, layer: int) -> bool:
        return (layer + 1) % (self.sliding_window_pattern or 6) > 0


def _query_scalar(sizes: Mapping[str, Any]) -> int:
    """No key holds it. llama.cpp knows the 27B model, the one exception, by its depth."""
    is_27b = sizes["num_hidden_layers"] == 62
    return settings.usual_head_dim(sizes) if is_27b else int(sizes["head_dim"])


GGUF_SETTINGS = (
    settings.EPS,
    settings.windows(6),
    settings.optional("final_logit_softcapping", "final_logit_softcapping", float),
    settings.only(attention_bias=False),
)
GGUF = Architecture(
    "gemma3",
    tensors.plus_one(tensors.TRANSFORMER | tensors.POST_NORMS),
    (
        *settings.ATTENTION,
        settings.KV_HEADS,
        settings.MLP,
        *GGUF_SETTINGS,
        *ropes.two_ropes(lambda config: config.ropes, sliding_theta=1e4),
        Setting(lambda file, values: {"query_pre_attn_scalar": _query_scalar(values)}),
        settings.needs(
            lambda config: config.query_pre_attn_scalar == _query_scalar(vars(config)),
            "a query_pre_attn_scalar of head_dim or, with 62 layers, of hidden_size over the heads",
        ),
    ),
)


@family("gemma3_text", architecture="Gemma3ForCausalLM", spellings=SPELLINGS, gguf=GGUF)
def gemma3(config: Gemma3Config) -> Decoder:
    dim, ropes = config.hidden_size, [Rope(rope) for rope in config.ropes]

    def norm(width: int = dim) -> OffsetRMSNorm:
        return OffsetRMSNorm(width, config.rms_norm_eps)

    def block(layer: int) -> Block:
        attention = config.attention(
            ropes[config.is_sliding(layer)],
            window=config.layer_window(layer),
            scale=config.query_pre_attn_scalar**-0.5,
            norms=(norm(config.head_dim), norm(config.head_dim)),
            bias=config.attention_bias,
        )
        mlp = GatedMLP(dim, config.intermediate_size, activation=ops.geglu)
        return Block(
            Branch(input_layernorm=norm(), self_attn=attention, post_attention_layernorm=norm()),
            Branch(pre_feedforward_layernorm=norm(), mlp=mlp, post_feedforward_layernorm=norm()),
        )

    blocks, cap = map(block, range(config.num_hidden_layers)), config.final_logit_softcapping
    return Decoder(config, blocks, norm(), embedding_scale=dim**0.5, logit_cap=cap)
