"""Qwen3.5 and Qwen3.6: Gated DeltaNet in three layers of four, and gated attention in the rest.

Their RoPE has sections for an image's rows and columns. For text, all get the token's position.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from boostr.models.decoder import Decoder
from boostr.models.families.common import DeltaConfig, LlamaStyleConfig, Silu
from boostr.models.gguf import Architecture, File, Setting, Stored, ropes, settings, tensors
from boostr.models.layers import Block, Branch, OffsetRMSNorm, Rope, RopeConfig
from boostr.models.layers.attention import GatedAttention
from boostr.models.layers.delta import DeltaMixer, GatedDeltaNet
from boostr.models.mtp import MTP, Mtp
from boostr.models.multimodal import SPELLINGS, WRAPPERS, Wrapper
from boostr.models.reader import Reader
from boostr.models.registry import family

WRAPPERS["qwen3_5"] = Wrapper(("qwen3_5_text",), opens_as_text=True)
QWEN_SPELLINGS = {r"^(model\.)?mtp\.": None, **SPELLINGS}
MTP["qwen3_5_text"] = QWEN_MTP = Mtp(
    dict(num_hidden_layers=1, layer_types=("full_attention",)),
    {
        "enorm": "mtp.pre_fc_norm_embedding",
        "hnorm": "mtp.pre_fc_norm_hidden",
        "eh_proj": "mtp.fc",
        "layers.0": "mtp.layers.0",
        "norm": "mtp.norm",
    },
)


class Qwen35Config(LlamaStyleConfig, DeltaConfig):
    vocab_size: int = 248320
    intermediate_size: int = 12288
    num_attention_heads: int = 16
    num_key_value_heads: int = 4
    head_dim: int = 256
    max_position_embeddings: int = 32768
    attention_bias: bool = False
    full_attention_interval: int | None = None

    @classmethod
    def _read_rope(cls, keys: Reader, fields: dict[str, Any]) -> RopeConfig:
        values = {"partial_rotary_factor": 0.25, **keys.values}
        return RopeConfig.read(Reader(values), fields, partial=True)

    def _check(self, keys: Reader) -> None:
        super()._check(keys)
        keys.get("output_gate_type", Silu, "silu")  # of the DeltaNet's norm

    def _is_linear_by_default(self, layer: int) -> bool:
        return (layer + 1) % (self.full_attention_interval or 4) > 0

    def norm(self, width: int | None = None) -> nn.Module:
        return OffsetRMSNorm(width or self.hidden_size, self.rms_norm_eps)

    def hybrid(self, delta_net: type[DeltaMixer], mlp: Callable[[int], nn.Module]) -> Decoder:
        """Build the whole model. `mlp` builds the feed-forward layer with a given index."""
        rope, norm = Rope(self.rope_parameters), self.norm

        def mixer(layer: int) -> dict[str, nn.Module]:
            if self.is_linear(layer):
                return {"linear_attn": self.delta_net(delta_net, eps=self.rms_norm_eps)}
            norms, bias = (norm(self.head_dim), norm(self.head_dim)), self.attention_bias
            return {"self_attn": self.attention(rope, kind=GatedAttention, norms=norms, bias=bias)}

        return self.decoder(
            lambda layer: Block(
                Branch(input_layernorm=norm(), **mixer(layer)),
                Branch(post_attention_layernorm=norm(), mlp=mlp(layer)),
            )
        )


def _tiled(config: Qwen35Config, rows: Tensor) -> Tensor:
    """Order the value heads as llama.cpp does: the first of each key head, then the second, ..."""
    keys = config.linear_num_key_heads
    return rows.view(keys, config.linear_num_value_heads // keys, -1).transpose(0, 1).flatten()


def _values_tiled(config: Qwen35Config, rows: Tensor) -> Tensor:
    start = 2 * config.linear_num_key_heads * config.linear_key_head_dim
    return torch.cat([rows[:start], _tiled(config, rows[start:])])


def _read_layers(file: File, values: dict[str, Any]) -> dict[str, Any]:
    flags = settings.periodic(file, _INTERVAL, 4)
    flags = file.each_layer(_RECURRENT, bool) if file.has(_RECURRENT) else flags
    return settings.layer_types(flags, "linear_attention")


def _write_layers(config: Qwen35Config) -> dict[str, Any]:
    flags = settings.each_layer(config, config.is_linear)
    return {_RECURRENT: flags, _INTERVAL: [*flags, False].index(False) + 1}


def _write_sections(config: Qwen35Config) -> dict[str, Any]:
    """For text, any sections will do that give every frequency one of the three positions."""
    count = config.rope_parameters.head_dim // 2
    return {_SECTIONS: [(count + 2) // 3, (count + 1) // 3, count // 3, 0]}


_RECURRENT, _INTERVAL = "attention.recurrent_layers", "full_attention_interval"
_SECTIONS = "rope.dimension_sections"
GGUF_TENSORS = {
    **tensors.plus_one(tensors.TRANSFORMER | tensors.POST_NORMS),
    ".linear_attn.norm": "ssm_norm",
}
GGUF_SETTINGS = (
    *settings.ATTENTION,
    settings.KV_HEADS,
    settings.EPS,
    settings.SMALL_EPS,
    settings.only(attention_bias=False),
    Setting(_read_layers, _write_layers),
    *settings.state_space(
        "linear_conv_kernel_dim",
        "linear_key_head_dim",
        "linear_num_value_heads",
        "linear_num_key_heads",
    ),
    settings.inner_size("linear_num_value_heads", "linear_value_head_dim"),
    settings.needs(
        lambda config: config.linear_key_head_dim == config.linear_value_head_dim,
        "a linear_key_head_dim that equals linear_value_head_dim",
    ),
    ropes.rope(partial=True),
)
GGUF_SECTIONS = settings.ignored(_SECTIONS), Setting(write=_write_sections)
GGUF = Architecture(
    "qwen35",
    {
        **GGUF_TENSORS,
        ".linear_attn.in_proj_qkv": Stored("attn_qkv", _values_tiled),
        ".linear_attn.in_proj_z": Stored("attn_gate", _tiled),
        ".linear_attn.in_proj_a": Stored("ssm_alpha", _tiled),
        ".linear_attn.in_proj_b": Stored("ssm_beta", _tiled),
        ".linear_attn.conv1d": Stored("ssm_conv1d", _values_tiled),
        ".linear_attn.dt_bias": Stored("ssm_dt.bias", _tiled),
        ".linear_attn.A_log": Stored("ssm_a", _tiled, change=tensors.DECAY),
        ".linear_attn.out_proj": Stored("ssm_out", columns=_tiled),
    },
    (*GGUF_SETTINGS, *GGUF_SECTIONS, settings.MLP),
)


@family("qwen3_5_text", architecture="Qwen3_5ForCausalLM", spellings=QWEN_SPELLINGS, gguf=GGUF)
def qwen3_5(config: Qwen35Config) -> Decoder:
    return config.hybrid(GatedDeltaNet, lambda layer: config.mlp())
