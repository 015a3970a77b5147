"""LFM2 with experts, and a sigmoid router, in all but its first layers."""

from torch import nn

from boostr.models.decoder import Decoder
from boostr.models.families import lfm2
from boostr.models.families.lfm2 import NAMES, Lfm2BaseConfig
from boostr.models.gguf import Architecture, settings, tensors
from boostr.models.layers import MixtureOfExperts
from boostr.models.layers.experts import SigmoidRouter
from boostr.models.reader import Count, Reader
from boostr.models.registry import family


class Lfm2MoeConfig(Lfm2BaseConfig):
    hidden_size: int = 2048
    intermediate_size: int = 7168
    moe_intermediate_size: int = 1792
    num_dense_layers: Count = 2
    num_experts: int = 32
    num_experts_per_tok: int = 4
    use_expert_bias: bool = True
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0

    def _check(self, keys: Reader) -> None:
        super()._check(keys)
        count = self.num_experts
        keys.require(self.num_experts_per_tok <= count, "num_experts_per_tok", f"at most {count}")


GGUF = Architecture(
    "lfm2moe",
    {**lfm2.GGUF.tensors, **tensors.experts(".feed_forward", names=lfm2.MLP_NAMES)},
    (
        *lfm2.GGUF_SETTINGS,
        settings.key("leading_dense_block_count", "num_dense_layers", int, 0),
        settings.key("expert_count", "num_experts"),
        settings.key("expert_used_count", "num_experts_per_tok"),
        settings.EXPERT_WIDTH,
        settings.SIGMOID,
        settings.only(use_expert_bias=True, norm_topk_prob=True, routed_scaling_factor=1.0),
    ),
)


@family(
    "lfm2_moe",
    architecture="Lfm2MoeForCausalLM",
    names=NAMES | {".gate.e_score_correction_bias": ".expert_bias"},
    gguf=GGUF,
)
def lfm2_moe(config: Lfm2MoeConfig) -> Decoder:
    def feed_forward(layer: int) -> nn.Module:
        if layer < config.num_dense_layers:
            return config.mlp(config.intermediate_size)
        router = SigmoidRouter(
            config.hidden_size,
            config.num_experts,
            config.num_experts_per_tok,
            bias=config.use_expert_bias,
            normalize=config.norm_topk_prob,
            scale=config.routed_scaling_factor,
            eps=1e-6,
        )
        experts = config.mlp(config.moe_intermediate_size, experts=config.num_experts)
        return MixtureOfExperts(router, experts)

    return config.decoder(feed_forward)
