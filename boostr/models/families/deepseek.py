"""DeepSeek-V2 and V3: latent attention, and routed experts beside shared ones."""

import math
import re
from collections.abc import Callable
from typing import Any, Literal

from torch import nn

from boostr.models.decoder import Decoder
from boostr.models.families.common import LlamaStyleConfig
from boostr.models.layers import GatedMLP, Rope, Router
from boostr.models.layers.experts import Fp32Router, SharedMixture, SigmoidRouter, check_groups
from boostr.models.layers.latent import LatentAttention
from boostr.models.reader import Count, Reader
from boostr.models.registry import family

_LAYER = re.compile(r"model\.layers\.([0-9]{1,9})\.")


class LatentConfig(LlamaStyleConfig):
    """What the families with latent attention share. The defaults are DeepSeek-V2's."""

    vocab_size: int = 102400
    attention_bias: bool = False
    kv_lora_rank: int = 512
    q_lora_rank: int | None = 1536
    qk_nope_head_dim: int = 128
    qk_rope_head_dim: int = 64
    v_head_dim: int = 128
    first_k_dense_replace: Count = 0
    moe_intermediate_size: int = 1407
    n_routed_experts: int = 64
    n_shared_experts: int = 2
    routed_scaling_factor: float = 1.0

    @classmethod
    def _read(cls, keys: Reader) -> dict[str, Any]:
        width = keys.get("qk_rope_head_dim", int, cls.qk_rope_head_dim)
        keys.require(width % 2 == 0, "qk_rope_head_dim", "even")
        # DeepSeek's own code reads this key and transformers does not, so they agree only on 1.
        keys.require(keys.get("moe_layer_freq", int, 1) == 1, "moe_layer_freq", "1")
        return super()._read(Reader({**keys.values, "head_dim": width}))

    def has_experts(self, layer: int) -> bool:
        return layer >= self.first_k_dense_replace

    def _score_scale(self) -> float:
        """Scaled RoPE sharpens the whole score, not only its rotated channels."""
        rope = self.rope_parameters
        strength = Reader(rope.source, "rope_scaling.").get("mscale_all_dim", float, 0.0)
        gain = 1 + 0.1 * strength * math.log(max(rope.factor, 1.0))
        return float(gain**2 / math.sqrt(self.qk_nope_head_dim + self.qk_rope_head_dim))

    def assemble(self, rope: Rope, router: Callable[[], Router], *, mlp_bias: bool) -> Decoder:
        dim, width = self.hidden_size, self.moe_intermediate_size

        def attention() -> LatentAttention:
            return LatentAttention(
                dim, self.num_attention_heads, rope, latent_dim=self.kv_lora_rank,
                key_dim=self.qk_nope_head_dim, value_dim=self.v_head_dim,
                query_rank=self.q_lora_rank, scale=self._score_scale(), bias=self.attention_bias,
                dropout=self.attention_dropout,
            )  # fmt: skip

        def mlp(layer: int) -> nn.Module:
            if not self.has_experts(layer):
                return self.mlp(bias=mlp_bias)
            shared = GatedMLP(dim, width * self.n_shared_experts, bias=mlp_bias)
            experts = GatedMLP(dim, width, experts=self.n_routed_experts)
            return SharedMixture(router(), experts, shared)

        return self.decoder(lambda layer: self.block(attention(), mlp(layer)))


class DeepseekV2Config(LatentConfig):
    mlp_bias: bool = False
    num_experts_per_tok: int | None = None
    scoring_func: Literal["softmax"] = "softmax"
    topk_method: Literal["greedy", "group_limited_greedy"] = "greedy"
    n_group: int | None = None
    topk_group: int | None = None
    _aliases = (("num_experts", "n_routed_experts"),)

    def _check(self, keys: Reader) -> None:
        super()._check(keys)
        reason = "false, since DeepSeek's code and transformers disagree on what true does"
        keys.require(not keys.get("norm_topk_prob", bool, False), "norm_topk_prob", reason)


@family("deepseek_v2", architecture="DeepseekV2ForCausalLM")
def deepseek_v2(config: DeepseekV2Config) -> Decoder:
    def router() -> Router:
        keys, count = Reader(config.to_dict()), config.n_routed_experts
        top_k, groups, top_groups = keys.get("num_experts_per_tok", int), 1, 1
        if config.topk_method == "group_limited_greedy":
            groups, top_groups = keys.get("n_group", int), keys.get("topk_group", int)
        check_groups(keys, count, top_k, groups, top_groups, rated_by=1)
        return Fp32Router(
            config.hidden_size, count, top_k, normalize=False, scale=config.routed_scaling_factor,
            groups=groups, top_groups=top_groups, rated_by=1,
        )  # fmt: skip

    rope = Rope(config.rope_parameters, interleaved=True)
    return config.assemble(rope, router, mlp_bias=config.mlp_bias)


class DeepseekV3Config(LatentConfig):
    vocab_size: int = 129280
    hidden_size: int = 7168
    intermediate_size: int = 18432
    num_hidden_layers: int = 61
    num_attention_heads: int = 128
    max_position_embeddings: int = 4096
    rope_interleave: bool = True
    first_k_dense_replace: Count = 3
    moe_intermediate_size: int = 2048
    n_routed_experts: int = 256
    n_shared_experts: int = 1
    routed_scaling_factor: float = 2.5
    num_experts_per_tok: int = 8
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    norm_topk_prob: bool = True
    n_group: int = 8
    topk_group: int = 4
    _aliases = (("num_local_experts", "n_routed_experts"),)

    def is_unused(self, name: str) -> bool:
        """The layers after the last one predict further tokens, and are not run."""
        found = _LAYER.match(name)
        extra = Reader(self.source).get("num_nextn_predict_layers", Count, 1)
        return bool(found and 0 <= int(found[1]) - self.num_hidden_layers < extra)

    def _check(self, keys: Reader) -> None:
        super()._check(keys)
        groups = self.n_group, self.topk_group
        check_groups(keys, self.n_routed_experts, self.num_experts_per_tok, *groups)


@family("deepseek_v3", architecture="DeepseekV3ForCausalLM")
def deepseek_v3(config: DeepseekV3Config) -> Decoder:
    def router() -> Router:
        return SigmoidRouter(
            config.hidden_size, config.n_routed_experts, config.num_experts_per_tok,
            normalize=config.norm_topk_prob, scale=config.routed_scaling_factor,
            groups=config.n_group, top_groups=config.topk_group,
        )  # fmt: skip

    rope = Rope(config.rope_parameters, interleaved=config.rope_interleave)
    return config.assemble(rope, router, mlp_bias=False)
