"""Granite 4: Mamba2 or attention in each layer, then a shared MLP, plus experts in some models."""

from typing import Any, Literal

from boostr.models.decoder import Decoder
from boostr.models.families.common import GGUF_MAMBA, ExpertsConfig, HybridConfig
from boostr.models.families.granite import GGUF_LEFTOVERS, GGUF_MULTIPLIERS, MultipliersConfig
from boostr.models.gguf import Architecture, File, Setting, Stored, ropes, settings, tensors
from boostr.models.layers import Block, Branch, FusedGatedMLP, MixtureOfExperts, Rope, Router
from boostr.models.reader import Count, Reader
from boostr.models.registry import family

Kind = Literal["linear_attention", "mamba", "full_attention", "attention"]
_PROJECTIONS = "input_linear", "output_linear"


class GraniteHybridConfig(HybridConfig, MultipliersConfig, ExpertsConfig):
    layer_types: tuple[Kind, ...] | None = None
    position_embedding_type: Literal["rope", "nope"] | None = None
    shared_intermediate_size: int = 1024
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2
    _aliases = (("layers_block_type", "layer_types"),)

    def _check(self, keys: Reader) -> None:
        super()._check(keys)
        self._check_each_layer(keys, "layer_types")

    def attends(self, layer: int) -> bool:
        return bool(self.layer_types and self.layer_types[layer] in ("full_attention", "attention"))


def _read_layers(file: File, values: dict[str, Any]) -> dict[str, Any]:
    """The key that says whether RoPE was fine-tuned here says whether there is RoPE at all."""
    kinds = settings.layer_types(file.each_layer(settings.KV_COUNT), *_KINDS)
    has_rope = file.get(ropes.FINETUNED, bool, True)
    return kinds | {"position_embedding_type": "rope" if has_rope else "nope"}


def _gguf(name: str, *, experts: bool, mamba: bool, **options: Any) -> Architecture:
    """llama.cpp has other architectures for the models that have no Mamba2 layers."""
    shared = "_shexp" * experts
    table = {
        **tensors.PAIRED_TRANSFORMER,
        **tensors.mamba(".mamba", "mamba_n_groups"),
        ".block_sparse_moe.gate": "ffn_gate_inp",
    }
    for path, suffix in (".shared_mlp", shared), (".block_sparse_moe.experts", "_exps"):
        both = f"ffn_gate{suffix}", f"ffn_up{suffix}"
        table[f"{path}.input_linear"] = Stored(both, tensors.halves)
        table[f"{path}.output_linear"] = f"ffn_down{suffix}"
    width = f"{'expert_shared_' * experts}feed_forward_length"
    rules = (
        *settings.ATTENTION,
        settings.in_some_layers(
            settings.KV_COUNT, "num_key_value_heads", GraniteHybridConfig.attends
        ),
        settings.EPS,
        settings.key(width, "shared_intermediate_size"),
        settings.if_tensor("attn_output.bias", "attention_bias"),
        *GGUF_MULTIPLIERS,
        ropes.rope(divisors="optional"),
        Setting(_read_layers, lambda c: {ropes.FINETUNED: c.position_embedding_type == "rope"}),
        *((*GGUF_MAMBA, settings.only(mamba_expand=2)) if mamba else (GGUF_LEFTOVERS, _NO_MAMBA)),
        *((settings.MLP, *settings.EXPERTS) if experts else _NO_EXPERTS),
    )

    def writes(config: GraniteHybridConfig) -> bool:
        has_mamba = not all(settings.each_layer(config, config.attends))
        return (bool(config.num_local_experts), has_mamba) == (experts, mamba)

    return Architecture(name, table, rules, writes=writes, **options)


_KINDS = "full_attention", "linear_attention"
_NO_MAMBA = Setting(lambda file, values: {"mamba_n_heads": 1})
_NO_EXPERTS = (
    settings.only(num_local_experts=0),
    settings.ignored("expert_shared_feed_forward_length"),
)
GGUF = (
    _gguf("granitehybrid", experts=False, mamba=True),
    _gguf("granitehybrid", experts=True, mamba=True, loads=settings.has_experts),
    _gguf("granitemoe", experts=True, mamba=False),
    _gguf(
        "granite",
        experts=False,
        mamba=False,
        loads=lambda file: file.values.get(ropes.FINETUNED) is False,
    ),
)


@family(
    "granitemoehybrid",
    architecture="GraniteMoeHybridForCausalLM",
    names={
        ".block_sparse_moe.gate": ".block_sparse_moe.router.layer",
        ".block_sparse_moe.experts": ".block_sparse_moe",
    },
    spellings={r"\.router\.weight$": ".router.layer.weight"},
    adapter_names={r"\.router\.layer\.": ".router."},
    gguf=GGUF,
)
def granitemoehybrid(config: GraniteHybridConfig) -> Decoder:
    dim, count = config.hidden_size, config.num_local_experts
    rope = Rope(config.rope_parameters) if config.position_embedding_type == "rope" else None

    def mixer(layer: int) -> Branch:
        if config.attends(layer):
            scale = config.attention_multiplier
            attention = config.attention(rope, scale=scale, bias=config.attention_bias)
            return Branch(input_layernorm=config.norm(), self_attn=attention)
        return Branch(input_layernorm=config.norm(), mamba=config.mamba())

    def feed_forward() -> Branch:
        shared = FusedGatedMLP(dim, config.shared_intermediate_size, names=_PROJECTIONS)
        branch = Branch(post_attention_layernorm=config.norm(), shared_mlp=shared)
        if not count:
            return branch
        experts = FusedGatedMLP(dim, config.intermediate_size, names=_PROJECTIONS, experts=count)
        router = Router(dim, count, config.num_experts_per_tok)
        return branch.beside(block_sparse_moe=MixtureOfExperts(router, experts))

    return config.decoder(
        lambda layer: Block(mixer(layer), feed_forward(), scale=config.residual_multiplier)
    )
