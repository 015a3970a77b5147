"""GLM-4.7-Flash: DeepSeek-V3's layers in other sizes, with a list of those that have experts."""

from dataclasses import replace
from typing import Any, Literal

from boostr.models.config import DERIVED, LIMITS
from boostr.models.families.deepseek import V3_GGUF, V3_MTP, DeepseekV3Config, deepseek_v3
from boostr.models.mtp import MTP
from boostr.models.reader import Count, Reader
from boostr.models.registry import family


class Glm4MoeLiteConfig(DeepseekV3Config):
    vocab_size: int = 154880
    hidden_size: int = 2048
    intermediate_size: int = 10240
    num_hidden_layers: int = 47
    num_attention_heads: int = 20
    max_position_embeddings: int = 202752
    rms_norm_eps: float = 1e-5
    q_lora_rank: int | None = 768
    qk_nope_head_dim: int = 192
    v_head_dim: int = 256
    first_k_dense_replace: Count = 1
    mlp_layer_types: tuple[Literal["dense", "sparse"], ...] = DERIVED
    moe_intermediate_size: int = 1536
    n_routed_experts: int = 64
    routed_scaling_factor: float = 1.8
    num_experts_per_tok: int = 4
    n_group: int = 1
    topk_group: int = 1

    @classmethod
    def _read(cls, keys: Reader) -> dict[str, Any]:
        fields = super()._read(keys)
        layers = range(min(fields["num_hidden_layers"], LIMITS["num_hidden_layers"]))
        kinds = ("dense" if n < fields["first_k_dense_replace"] else "sparse" for n in layers)
        return {"mlp_layer_types": tuple(kinds)} | fields

    def _check(self, keys: Reader) -> None:
        super()._check(keys)
        self._check_each_layer(keys, "mlp_layer_types")

    def has_experts(self, layer: int) -> bool:
        return self.mlp_layer_types[layer] == "sparse"


# Its files differ from DeepSeek-V3's only in their sizes.
GGUF = replace(
    V3_GGUF, loads=lambda file: file.values.get("vocab_size") == Glm4MoeLiteConfig.vocab_size
)
MTP["glm4_moe_lite"] = replace(
    V3_MTP, changes=dict(num_hidden_layers=1, mlp_layer_types=("sparse",))
)


family("glm4_moe_lite", config=Glm4MoeLiteConfig, architecture="Glm4MoeLiteForCausalLM", gguf=GGUF)(
    deepseek_v3
)
