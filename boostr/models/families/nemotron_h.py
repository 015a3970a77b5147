"""Nemotron-H: each layer is Mamba2, attention with no RoPE, a squared-ReLU MLP, or experts."""

from typing import Any, Literal

from torch import Tensor, nn

from boostr.models.config import DERIVED, LIMITS
from boostr.models.decoder import Decoder
from boostr.models.families.common import AttentionConfig, Silu, check_mamba
from boostr.models.families.mamba2 import GGUF_LIMITS, GGUF_TENSORS, NAMES, MixerConfig
from boostr.models.gguf import Architecture, File, Setting, settings, tensors
from boostr.models.layers import Block, Branch, Linear, SquaredReluMLP
from boostr.models.layers.experts import SharedMixture, SigmoidRouter, check_groups
from boostr.models.mtp import GGUF_NAMES, MTP, Mtp
from boostr.models.parallel import Plan
from boostr.models.reader import Count, Reader
from boostr.models.registry import family

Kind = Literal["linear_attention", "mamba", "full_attention", "attention", "mlp", "moe"]
_LETTERS = {"M": "linear_attention", "*": "full_attention", "-": "mlp", "E": "moe"}


class NemotronHConfig(MixerConfig, AttentionConfig):
    vocab_size: int = 131072
    intermediate_size: int = 21504
    num_key_value_heads: int = 8
    head_dim: int = 128
    max_position_embeddings: int = 4096
    layers_block_type: tuple[Kind, ...] = DERIVED
    mlp_hidden_act: Literal["relu2"] = "relu2"
    mlp_bias: bool = False
    mamba_hidden_act: Silu = "silu"
    mamba_num_heads: int = 128
    mamba_head_dim: int = 64
    ssm_state_size: int = 128
    chunk_size: int = 128
    rescale_prenorm_residual: bool = True
    n_routed_experts: Count = 8
    num_experts_per_tok: int = 2
    moe_intermediate_size: int = 7688
    moe_shared_expert_intermediate_size: int = 7688
    moe_latent_size: int | None = None
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0
    n_group: int = 1
    topk_group: int = 1
    _aliases = (
        ("mamba_n_groups", "n_groups"),
        ("mamba_d_conv", "conv_kernel"),
        ("mamba_conv_bias", "use_conv_bias"),
        ("mamba_chunk_size", "chunk_size"),
        ("mamba_dt_limit", "time_step_limit"),
        ("layer_types", "layers_block_type"),
        ("num_local_experts", "n_routed_experts"),
    )
    peft_refuses = ("out_proj",)
    transformers_ties = False

    @classmethod
    def _read(cls, keys: Reader) -> dict[str, Any]:
        fields = super()._read(keys)
        if not fields.get("layers_block_type"):
            key, most = "hybrid_override_pattern", LIMITS["num_hidden_layers"]
            pattern = keys.get(key, str, "ME*-")
            is_valid = 0 < len(pattern) <= most and set(pattern) <= _LETTERS.keys()
            keys.require(is_valid, key, f"1 to {most:,} of the characters {' '.join(_LETTERS)}")
            fields["layers_block_type"] = tuple(map(_LETTERS.get, pattern))
        return fields | {"num_hidden_layers": len(fields["layers_block_type"])}

    def _check(self, keys: Reader) -> None:
        check_mamba(keys, "n_groups", self.n_groups, self.mamba_num_heads, self.time_step_limit)
        if "moe" in self.layers_block_type:
            groups = self.n_group, self.topk_group
            check_groups(keys, self.n_routed_experts, self.num_experts_per_tok, *groups)


class _Experts(SharedMixture):
    """Routed experts, which may run at a narrower latent width, plus a shared expert."""

    def __init__(self, config: NemotronHConfig) -> None:
        dim, count, latent = config.hidden_size, config.n_routed_experts, config.moe_latent_size
        router = SigmoidRouter(
            dim, count, config.num_experts_per_tok, normalize=config.norm_topk_prob,
            scale=config.routed_scaling_factor, groups=config.n_group, top_groups=config.topk_group,
        )  # fmt: skip
        experts = SquaredReluMLP(latent or dim, config.moe_intermediate_size, experts=count)
        width, bias = config.moe_shared_expert_intermediate_size, config.mlp_bias
        super().__init__(router, experts, SquaredReluMLP(dim, width, bias=bias))
        self.fc1_latent_proj = Linear(dim, latent, bias) if latent else nn.Identity()
        self.fc2_latent_proj = Linear(latent, dim, bias) if latent else nn.Identity()

    def split_plan(self, plan: Plan) -> None:
        super().split_plan(plan)
        plan.bias_once("fc2_latent_proj")

    def _run_experts(self, x: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        routed = super()._run_experts(self.fc1_latent_proj(x), weights, chosen)
        out: Tensor = self.fc2_latent_proj(routed)
        return out


def _read_layers(file: File, values: dict[str, Any]) -> dict[str, Any]:
    """A layer that has neither heads nor an MLP is Mamba2. Early files have only one eps."""
    heads, widths = file.each_layer(settings.KV_COUNT), file.each_layer("feed_forward_length")
    mlp = "E" if settings.has_experts(file) else "-"
    pattern = (mlp if w else "*" if h else "M" for h, w in zip(heads, widths, strict=True))
    eps = file.get(settings.RMS_EPS if file.has(settings.RMS_EPS) else _EPS, float)
    return {"hybrid_override_pattern": "".join(pattern), "layer_norm_epsilon": eps}


def _in_layers(key: str, field: str, *kinds: Kind) -> Setting:
    return settings.in_some_layers(key, field, lambda c, layer: c.layers_block_type[layer] in kinds)


_EPS = "attention.layer_norm_epsilon"
_SETTINGS = (
    *settings.ATTENTION,
    _in_layers(settings.KV_COUNT, "num_key_value_heads", "full_attention", "attention"),
    Setting(_read_layers, lambda c: dict.fromkeys((_EPS, settings.RMS_EPS), c.layer_norm_epsilon)),
    *settings.state_space("conv_kernel", "ssm_state_size", "mamba_num_heads", "n_groups"),
    settings.inner_size("mamba_num_heads", "mamba_head_dim"),
    GGUF_LIMITS,
    settings.ignored("rope.dimension_count", "rope.freq_base", "rope.scaling.finetuned"),
)
_DENSE = Architecture(
    "nemotron_h",
    {
        **GGUF_TENSORS,
        **tensors.attention(".mixer", tensors.paired),  # as converters do, though nothing turns
        **tensors.mlp(".mixer"),
        **tensors.experts(".mixer"),
        ".mixer.fc1_latent_proj": "ffn_latent_down",
        ".mixer.fc2_latent_proj": "ffn_latent_up",
    },
    (
        *_SETTINGS,
        _in_layers("feed_forward_length", "intermediate_size", "mlp"),
        settings.if_tensor("ffn_up.bias", "mlp_bias"),
    ),
    writes=lambda config: "moe" not in config.layers_block_type,
)
_SPARSE = Architecture(
    "nemotron_h_moe",
    _DENSE.tensors,
    (
        *_SETTINGS,
        _in_layers("feed_forward_length", "moe_intermediate_size", "moe"),
        settings.implied("expert_feed_forward_length", lambda config: config.moe_intermediate_size),
        settings.key("expert_count", "n_routed_experts"),
        settings.key("expert_used_count", "num_experts_per_tok"),
        settings.key("expert_shared_feed_forward_length", "moe_shared_expert_intermediate_size"),
        settings.implied("expert_shared_count", 1),
        settings.optional("moe_latent_size", "moe_latent_size"),
        settings.EXPERT_SCALE,
        settings.EXPERT_NORM,
        settings.EXPERT_GROUPS,
        settings.SIGMOID,
        settings.only(mlp_bias=False),
        settings.needs(lambda c: "mlp" not in c.layers_block_type, "experts or MLPs, but not both"),
    ),
)


def _has_usual_mtp(config: NemotronHConfig) -> bool:
    given = config.source.get
    kinds = given("mtp_layers_block_type") or given("mtp_hybrid_override_pattern") or "*E"
    return kinds in ("*E", ["attention", "moe"], ["full_attention", "moe"])


MTP["nemotron_h"] = Mtp(
    dict(num_hidden_layers=2, layers_block_type=("full_attention", "moe")),
    {
        **{name: f"mtp.layers.0.{name}" for name in ("enorm", "hnorm", "eh_proj")},
        **{name: f"mtp.{name}" for name in ("layers.0", "layers.1")},
        "norm": "mtp.layers.1.final_layernorm",
    },
    {**GGUF_NAMES, "layers.1.norm": "post_attention_norm"},
    _has_usual_mtp,
)


@family(
    "nemotron_h",
    architecture="NemotronHForCausalLM",
    names=NAMES,
    spellings={r"^mtp\.": None, r"^model\.": "backbone."},
    adapter_names={r"^backbone\.": "model."},
    gguf=(_DENSE, _SPARSE),
)
def nemotron_h(config: NemotronHConfig) -> Decoder:
    dim, sizes = config.hidden_size, (config.mamba_num_heads, config.mamba_head_dim)

    def mixer(kind: Kind) -> nn.Module:
        if kind == "mlp":
            return SquaredReluMLP(dim, config.intermediate_size, bias=config.mlp_bias)
        if kind in ("linear_attention", "mamba"):
            return config.mamba(*sizes, config.ssm_state_size)
        return _Experts(config) if kind == "moe" else config.attention()

    blocks = [Block(Branch(norm=config.norm(), mixer=mixer(k))) for k in config.layers_block_type]
    return Decoder(config, blocks, config.norm(), fp32_logits=True)
