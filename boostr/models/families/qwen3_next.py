"""Qwen3-Next and Qwen3-Coder-Next: Qwen3.5 with experts, and the DeltaNet's projections fused."""

import torch
from torch import Tensor, nn

from boostr.models.decoder import Decoder
from boostr.models.families.qwen3_5 import GGUF_TENSORS, QWEN_MTP
from boostr.models.families.qwen3_5_moe import GGUF_EXPERTS, GGUF_SETTINGS, Qwen35MoeConfig
from boostr.models.gguf import Architecture, Stored, settings, tensors
from boostr.models.layers.delta import FusedGatedDeltaNet
from boostr.models.mtp import MTP
from boostr.models.reader import Count
from boostr.models.registry import family

MTP["qwen3_next"] = QWEN_MTP


class Qwen3NextConfig(Qwen35MoeConfig):
    vocab_size: int = 151936
    num_hidden_layers: int = 48
    intermediate_size: int = 5632
    num_local_experts: Count = 512
    num_experts_per_tok: int = 10
    norm_topk_prob: bool = True
    decoder_sparse_step: int = 1
    mlp_only_layers: tuple[Count, ...] = ()


def _qkv_and_gate(config: Qwen3NextConfig, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The model's rows are grouped by key head, and the file's by what they project to."""
    heads, key = config.linear_num_key_heads, config.linear_key_head_dim
    value = config.linear_num_value_heads // heads * config.linear_value_head_dim
    *qkv, gate = (
        part.flatten() for part in rows.view(heads, -1).split([key, key, value, value], 1)
    )
    return torch.cat(qkv), gate


GGUF = Architecture(
    "qwen3next",
    {
        **GGUF_TENSORS,
        **GGUF_EXPERTS,
        ".linear_attn.in_proj_qkvz": Stored(
            ("attn_qkv", "attn_gate"), _qkv_and_gate, otherwise="ssm_in"
        ),
        ".linear_attn.in_proj_ba": "ssm_ba",
        ".linear_attn.conv1d": "ssm_conv1d",
        ".linear_attn.dt_bias": "ssm_dt.bias",
        ".linear_attn.A_log": Stored("ssm_a", change=tensors.DECAY),
        ".linear_attn.out_proj": "ssm_out",
    },
    (
        *GGUF_SETTINGS,
        settings.only(norm_topk_prob=True, decoder_sparse_step=1, mlp_only_layers=()),
        settings.needs(lambda config: config.num_local_experts, "experts"),
    ),
)


@family("qwen3_next", architecture="Qwen3NextForCausalLM", spellings={r"^mtp\.": None}, gguf=GGUF)
def qwen3_next(config: Qwen3NextConfig) -> Decoder:
    def mlp(layer: int) -> nn.Module:
        is_dense = layer in config.mlp_only_layers or (layer + 1) % config.decoder_sparse_step
        if is_dense or not config.num_local_experts:
            return config.mlp()
        return config.experts(normalize=config.norm_topk_prob)

    return config.hybrid(FusedGatedDeltaNet, mlp)
