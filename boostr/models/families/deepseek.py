"""DeepSeek-V2 and V3: latent attention, and routed experts beside shared ones."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

from torch import Tensor, nn

from boostr.errors import CheckpointError
from boostr.models.decoder import Decoder
from boostr.models.families.common import LlamaStyleConfig
from boostr.models.gguf import Architecture, File, Setting, Stored, ropes, settings, tensors
from boostr.models.layers import GatedMLP, Rope, Router
from boostr.models.layers.experts import Fp32Router, SharedMixture, SigmoidRouter, check_groups
from boostr.models.layers.latent import LatentAttention
from boostr.models.mtp import MTP, Mtp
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


def _read_heads(file: File, values: dict[str, Any]) -> dict[str, Any]:
    """The usual keys give the latent's sizes or, in early files, the heads'."""
    suffix = "_mla" * file.has("attention.key_length_mla")
    key, value = (file.get(f"attention.{x}_length{suffix}", int) for x in ("key", "value"))
    file.used |= {settings.KV_COUNT, "attention.key_length", "attention.value_length"}
    return {
        "qk_nope_head_dim": key - values["qk_rope_head_dim"],
        "v_head_dim": value,
        "num_key_value_heads": values["num_attention_heads"],
    }


def _write_heads(config: LatentConfig) -> dict[str, Any]:
    dense = settings.each_layer(config, config.has_experts).count(False)
    if any(map(config.has_experts, range(dense))):
        raise CheckpointError("it needs its dense layers to come first")
    return {
        "leading_dense_block_count": dense,
        settings.KV_COUNT: 1,
        "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
        "attention.value_length": config.kv_lora_rank,
        "attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
        "attention.value_length_mla": config.v_head_dim,
    }


def _scales_as_llama_cpp(config: LatentConfig) -> bool:
    """llama.cpp applies any factor for the rotated channels to the whole score as well."""
    own = config.rope_parameters
    is_even = own.source.get("mscale_all_dim") and own.attention_factor == 1
    return own.rope_type == "default" or bool(own.rope_type == "yarn" and is_even)


def _keys_and_values(config: LatentConfig, rows: Tensor) -> Sequence[Tensor]:
    by_head = rows.view(config.num_attention_heads, -1)
    return by_head[:, : config.qk_nope_head_dim], by_head[:, config.qk_nope_head_dim :]


def _gguf(*more: Setting, **options: Any) -> Architecture:
    table = {
        **tensors.TRANSFORMER,
        **tensors.experts(".mlp"),
        ".self_attn.q_a_proj": "attn_q_a",
        ".self_attn.q_a_layernorm": "attn_q_a_norm",
        ".self_attn.q_b_proj": "attn_q_b",
        ".self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
        ".self_attn.kv_a_layernorm": "attn_kv_a_norm",
        ".self_attn.kv_b_proj": Stored(
            ("attn_k_b", "attn_v_b"), _keys_and_values, transposed=True, otherwise="attn_kv_b"
        ),
    }
    rules = (
        *(settings.CONTEXT, settings.HEADS, settings.MLP, settings.EPS, settings.SMALL_EPS),
        settings.key("leading_dense_block_count", "first_k_dense_replace", int, 0),
        settings.key("rope.dimension_count", "qk_rope_head_dim"),
        settings.key("attention.kv_lora_rank", "kv_lora_rank"),
        settings.optional("attention.q_lora_rank", "q_lora_rank"),
        Setting(_read_heads, _write_heads),
        ropes.rope(head_dim="qk_rope_head_dim", log_unit=0.1, mscale=lambda all_dim: all_dim),
        settings.key("expert_count", "n_routed_experts"),
        settings.key("expert_used_count", "num_experts_per_tok"),
        settings.key("expert_shared_count", "n_shared_experts"),
        settings.EXPERT_WIDTH,
        settings.EXPERT_SCALE,
        settings.only(attention_bias=False),
        settings.needs(_scales_as_llama_cpp, "unscaled RoPE, or yarn with mscale = mscale_all_dim"),
        settings.needs(  # by which llama.cpp knows the Lite models
            lambda config: not config.q_lora_rank or config.num_hidden_layers not in (26, 27),
            "no q_lora_rank in a model of 26 or 27 layers",
        ),
    )
    return Architecture("deepseek2", table, (*rules, *more), **options)


def _read_groups(file: File, values: dict[str, Any]) -> dict[str, Any]:
    groups = settings.EXPERT_GROUPS.read(file, values)
    return groups | {"topk_method": "group_limited_greedy" if groups["n_group"] > 1 else "greedy"}


_V2_GGUF = _gguf(
    settings.SOFTMAX,
    Setting(_read_groups),
    settings.only(mlp_bias=False),
    settings.needs(  # llama.cpp rates a group by its two best experts, and V2 by its best
        lambda config: config.topk_method == "greedy" or config.topk_group == config.n_group,
        "a topk_method of greedy",
    ),
)
V3_GGUF = _gguf(
    settings.SIGMOID,
    settings.EXPERT_NORM,
    settings.EXPERT_GROUPS,
    settings.only(rope_interleave=True),
    loads=lambda file: file.has_tensor("exp_probs_b.bias"),
)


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


@family("deepseek_v2", architecture="DeepseekV2ForCausalLM", gguf=_V2_GGUF)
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
        """The layers after the last one are multi-token prediction heads."""
        found = _LAYER.match(name)
        extra = Reader(self.source).get("num_nextn_predict_layers", Count, 1)
        return bool(found and 0 <= int(found[1]) - self.num_hidden_layers < extra)

    def _check(self, keys: Reader) -> None:
        super()._check(keys)
        groups = self.n_group, self.topk_group
        check_groups(keys, self.n_routed_experts, self.num_experts_per_tok, *groups)


MTP["deepseek_v3"] = V3_MTP = Mtp(
    dict(num_hidden_layers=1, first_k_dense_replace=0),
    {
        **{name: "model.layers.{n}." + name for name in ("enorm", "hnorm", "eh_proj")},
        "layers.0": "model.layers.{n}",
        "norm": "model.layers.{n}.shared_head.norm",
    },
)


@family("deepseek_v3", architecture="DeepseekV3ForCausalLM", gguf=V3_GGUF)
def deepseek_v3(config: DeepseekV3Config) -> Decoder:
    def router() -> Router:
        return SigmoidRouter(
            config.hidden_size, config.n_routed_experts, config.num_experts_per_tok,
            normalize=config.norm_topk_prob, scale=config.routed_scaling_factor,
            groups=config.n_group, top_groups=config.topk_group,
        )  # fmt: skip

    rope = Rope(config.rope_parameters, interleaved=config.rope_interleave)
    return config.assemble(rope, router, mlp_bias=False)
