"""Phi-3 and Phi-4: fused projections, RoPE on part of each head, and often longrope."""

from typing import Any

from torch import nn

from boostr.models.decoder import Decoder
from boostr.models.families.common import LlamaStyleConfig
from boostr.models.gguf import Architecture, File, Setting, ropes, settings, tensors
from boostr.models.layers import Block, Branch, FusedAttention, FusedGatedMLP, Rope, RopeConfig
from boostr.models.reader import Probability, Reader
from boostr.models.registry import family


class Phi3Config(LlamaStyleConfig):
    vocab_size: int = 32064
    hidden_size: int = 3072
    intermediate_size: int = 8192
    max_position_embeddings: int = 4096
    original_max_position_embeddings: int = 4096
    rms_norm_eps: float = 1e-5
    sliding_window: int | None = None
    resid_pdrop: Probability = 0.0
    _default_pad = 32000

    @classmethod
    def _read_rope(cls, keys: Reader, fields: dict[str, Any]) -> RopeConfig:
        original = "original_max_position_embeddings"
        values = {original: fields[original], **keys.values}
        for place in filter(keys.has, ("rope_scaling", "rope_parameters")):
            own = keys.inside(place).values
            if own.get("rope_type", own.get("type")) in ("su", "yarn"):  # older names for longrope
                values[place] = {**own, "rope_type": "longrope"}
        return RopeConfig.read(Reader(values), fields, partial=True)

    @property
    def rope_switch_length(self) -> int | None:
        """Keys that were cached under longrope's short factors are wrong under its long ones."""
        rope = self.rope_parameters
        return rope.original_max_position_embeddings if rope.rope_type == "longrope" else None


def _read_lengths(file: File, values: dict[str, Any]) -> dict[str, Any]:
    """llama.cpp ignores the window, but the file has the original model's."""
    original = file.get(ropes.ORIGINAL, int, values["max_position_embeddings"])
    window = file.get(settings.WINDOW, int, 0) or None
    return {"original_max_position_embeddings": original, "sliding_window": window}


def _write_lengths(config: Phi3Config) -> dict[str, Any]:
    settings.refuse_window(config)
    original = config.original_max_position_embeddings
    return {ropes.ORIGINAL: original, settings.WINDOW: config.sliding_window or 0}


GGUF = Architecture(
    "phi3",
    tensors.TRANSFORMER | {".self_attn.qkv_proj": "attn_qkv", ".mlp.gate_up_proj": "ffn_up"},
    (
        *settings.TRANSFORMER,
        settings.USUAL_HEAD_DIM,
        Setting(_read_lengths, _write_lengths),
        ropes.rope(partial=True, longrope=True),
    ),
)


@family("phi3", architecture="Phi3ForCausalLM", gguf=GGUF)
def phi3(config: Phi3Config) -> Decoder:
    rope = Rope(config.rope_parameters)

    def dropout(name: str) -> dict[str, nn.Module]:
        return {name: nn.Dropout(config.resid_pdrop)} if config.resid_pdrop else {}

    def block(layer: int) -> Block:
        attention = config.attention(rope, kind=FusedAttention, window=config.sliding_window)
        mlp = FusedGatedMLP(config.hidden_size, config.intermediate_size)
        after_attention, after_mlp = dropout("resid_attn_dropout"), dropout("resid_mlp_dropout")
        return Block(
            Branch(input_layernorm=config.norm(), self_attn=attention, **after_attention),
            Branch(post_attention_layernorm=config.norm(), mlp=mlp, **after_mlp),
        )

    return config.decoder(block)
