"""Qwen3.5 and Qwen3.6: Gated DeltaNet in three layers of four, and gated attention in the rest.

Their RoPE has sections for an image's rows and columns. For text, all get the token's position.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

from boostr.models.decoder import Decoder
from boostr.models.families.common import DeltaConfig, LlamaStyleConfig, Silu
from boostr.models.layers import Block, Branch, OffsetRMSNorm, Rope, RopeConfig
from boostr.models.layers.attention import GatedAttention
from boostr.models.layers.delta import DeltaMixer, GatedDeltaNet
from boostr.models.multimodal import SPELLINGS, WRAPPERS, Wrapper
from boostr.models.reader import Reader
from boostr.models.registry import family

WRAPPERS["qwen3_5"] = Wrapper(("qwen3_5_text",), opens_as_text=True)
QWEN_SPELLINGS = {r"^(model\.)?mtp\.": None, **SPELLINGS}  # mtp is multi-token prediction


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


@family("qwen3_5_text", architecture="Qwen3_5ForCausalLM", spellings=QWEN_SPELLINGS)
def qwen3_5(config: Qwen35Config) -> Decoder:
    return config.hybrid(GatedDeltaNet, lambda layer: config.mlp())
