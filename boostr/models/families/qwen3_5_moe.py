"""Qwen3.5 and Qwen3.6 with experts: many small ones, and a shared one with a gate."""

from typing import Any

from torch import nn

from boostr.models.decoder import Decoder
from boostr.models.families import qwen3_5
from boostr.models.families.common import ExpertsConfig
from boostr.models.families.qwen3_5 import QWEN_MTP, QWEN_SPELLINGS, Qwen35Config
from boostr.models.gguf import Architecture, settings, tensors
from boostr.models.layers import GatedMLP, Router
from boostr.models.layers.delta import GatedDeltaNet
from boostr.models.layers.gated_experts import GatedSharedMixture
from boostr.models.mtp import MTP
from boostr.models.multimodal import WRAPPERS, Wrapper
from boostr.models.registry import family

WRAPPERS["qwen3_5_moe"] = Wrapper(("qwen3_5_moe_text",), opens_as_text=True)
MTP["qwen3_5_moe_text"] = QWEN_MTP


class Qwen35MoeConfig(Qwen35Config, ExpertsConfig):
    hidden_size: int = 2048
    num_hidden_layers: int = 40
    num_key_value_heads: int = 2
    num_local_experts: int = 256
    num_experts_per_tok: int = 8
    moe_intermediate_size: int = 512
    shared_expert_intermediate_size: int = 512
    _aliases = (("num_experts", "num_local_experts"),)

    def to_dict(self) -> dict[str, Any]:
        values = super().to_dict()
        values["num_experts"] = values.pop("num_local_experts")
        return values

    def experts(self, *, normalize: bool = True) -> nn.Module:
        dim, count = self.hidden_size, self.num_local_experts
        return GatedSharedMixture(
            Router(dim, count, self.num_experts_per_tok, normalize=normalize),
            GatedMLP(dim, self.moe_intermediate_size, experts=count),
            GatedMLP(dim, self.shared_expert_intermediate_size),
        )


GGUF_EXPERTS = {
    **tensors.experts(".mlp"),
    **tensors.mlp(".mlp.shared_expert", "_shexp"),
    ".mlp.shared_expert_gate": "ffn_gate_inp_shexp",
}
GGUF_SETTINGS = (
    *qwen3_5.GGUF_SETTINGS,
    *settings.EXPERTS,
    settings.EXPERT_WIDTH,
    settings.key("expert_shared_feed_forward_length", "shared_expert_intermediate_size"),
    settings.key("feed_forward_length", "intermediate_size", int, 1),  # no layer has this size
)
GGUF = Architecture(
    "qwen35moe", {**qwen3_5.GGUF.tensors, **GGUF_EXPERTS}, (*GGUF_SETTINGS, *qwen3_5.GGUF_SECTIONS)
)


@family(
    "qwen3_5_moe_text", architecture="Qwen3_5MoeForCausalLM", spellings=QWEN_SPELLINGS, gguf=GGUF
)
def qwen3_5_moe(config: Qwen35MoeConfig) -> Decoder:
    return config.hybrid(GatedDeltaNet, lambda layer: config.experts())
