"""Qwen3-Next and Qwen3-Coder-Next: Qwen3.5 with experts, and the DeltaNet's projections fused."""

from torch import nn

from boostr.models.decoder import Decoder
from boostr.models.families.qwen3_5_moe import Qwen35MoeConfig
from boostr.models.layers.delta import FusedGatedDeltaNet
from boostr.models.reader import Count
from boostr.models.registry import family


class Qwen3NextConfig(Qwen35MoeConfig):
    vocab_size: int = 151936
    num_hidden_layers: int = 48
    intermediate_size: int = 5632
    num_local_experts: Count = 512
    num_experts_per_tok: int = 10
    norm_topk_prob: bool = True
    decoder_sparse_step: int = 1
    mlp_only_layers: tuple[Count, ...] = ()


@family("qwen3_next", architecture="Qwen3NextForCausalLM", spellings={r"^mtp\.": None})
def qwen3_next(config: Qwen3NextConfig) -> Decoder:
    def mlp(layer: int) -> nn.Module:
        is_dense = layer in config.mlp_only_layers or (layer + 1) % config.decoder_sparse_step
        if is_dense or not config.num_local_experts:
            return config.mlp()
        return config.experts(normalize=config.norm_topk_prob)

    return config.hybrid(FusedGatedDeltaNet, mlp)
