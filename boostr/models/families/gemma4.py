"""Gemma 4: Gemma 3 with wider heads in the global layers, and with parts that vary by size.

The small models have per-layer embeddings, and their later layers borrow earlier layers' keys.
In the large ones, the global layers' keys are their values too, and one has experts.
"""

import re
from dataclasses import replace
from typing import Any, Literal

from torch import nn

from boostr import ops
from boostr.models.config import DERIVED, LIMITS
from boostr.models.decoder import Decoder
from boostr.models.families import gemma3
from boostr.models.families.common import ATTENTION_KINDS, WindowsConfig, read_ropes
from boostr.models.gguf import Architecture, File, Setting, Stored, ropes, settings, tensors
from boostr.models.layers import Branch, FusedGatedMLP, GatedMLP, Linear, RMSNorm, Rope, RopeConfig
from boostr.models.layers.block import ScaledBlock
from boostr.models.layers.norm import UnitRMSNorm
from boostr.models.layers.normed_experts import NormedMixture, NormedRouter
from boostr.models.layers.shared_keys import BorrowingAttention, LendingAttention
from boostr.models.multimodal import SPELLINGS, WRAPPERS, Wrapper
from boostr.models.per_layer_inputs import PerLayerDecoder, PerLayerInput
from boostr.models.reader import Count, Positive, Reader
from boostr.models.registry import WHOLE_STACKS, family

WRAPPERS["gemma4"] = Wrapper(("gemma4_text",))
WRAPPERS["gemma4_unified"] = Wrapper(("gemma4_unified_text",))
_ROPES = (
    dict(rope_type="proportional", rope_theta=1e6, partial_rotary_factor=0.25),
    dict(rope_theta=1e4),
)
_LENT = re.compile(r"model\.layers\.(\d{1,9})\.self_attn\.[kv]_(proj|norm)\.")


class Gemma4Config(WindowsConfig):
    vocab_size: int = 262144
    hidden_size: int = 2304
    num_hidden_layers: int = 30
    intermediate_size: int = 9216
    num_attention_heads: int = 8
    num_key_value_heads: int = 4
    head_dim: int = 256
    max_position_embeddings: int = 131072
    tie_word_embeddings: bool = True
    rms_norm_eps: float = 1e-6
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    attention_bias: bool = False
    sliding_window: int = 512
    final_logit_softcapping: Positive | None = None
    global_head_dim: int = 512
    num_global_key_value_heads: int | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: int = 0
    use_double_wide_mlp: bool = False  # in the layers that borrow keys
    vocab_size_per_layer_input: Count = 262144
    hidden_size_per_layer_input: Count = 256
    enable_moe_block: bool = False
    num_experts: int | None = None
    top_k_experts: int | None = None
    moe_intermediate_size: int | None = None
    ropes: tuple[RopeConfig, RopeConfig] = DERIVED  # for full attention, then for sliding windows
    _default_pad = 0

    @classmethod
    def _read(cls, keys: Reader) -> dict[str, Any]:
        fields = super()._read(keys)
        keys.get("use_bidirectional_attention", Literal["vision"], "vision")  # never among text
        if keys.has("per_layer_config"):  # transformers saves the global layers' sizes in this form
            sizes = cls._global_sizes(keys)
            fields["global_head_dim"] = sizes.get("head_dim", int, fields["head_dim"])
            fields["num_global_key_value_heads"] = sizes.get("num_key_value_heads", int | None)
        elif not fields["attention_k_eq_v"]:
            fields["num_global_key_value_heads"] = None
        wide = fields | {"head_dim": min(fields["global_head_dim"], LIMITS["head_dim"])}
        return fields | {"ropes": read_ropes(keys, (wide, fields), _ROPES)}

    @staticmethod
    def _global_sizes(keys: Reader) -> Reader:
        layers = keys.inside("per_layer_config")
        first, *others = [layers.inside(index) for index in layers.values] or [layers]
        is_known = first.values.keys() <= {"head_dim", "num_key_value_heads"}
        is_uniform = is_known and all(other.values == first.values for other in others)
        keys.require(is_uniform, "per_layer_config", "one head_dim and head count for all")
        return first

    def _check(self, keys: Reader) -> None:
        super()._check(keys)
        if listed := keys.values.get("per_layer_config"):
            wide = [i for i in range(self.num_hidden_layers) if not self.is_sliding(i)]
            is_global = {str(index).lstrip("0") for index in listed} == {str(i or "") for i in wide}
            keys.require(is_global, "per_layer_config", f"for the layers of full attention, {wide}")
        heads, key = self.num_attention_heads, "num_global_key_value_heads"
        keys.require(
            heads % (self.num_global_key_value_heads or 1) == 0, key, f"a divisor of {heads}"
        )
        kinds = [self.is_sliding(layer) for layer in range(self.num_hidden_layers)]
        can_lend = self.first_borrower > 0 and {*kinds[: self.first_borrower]} == {*kinds}
        keys.require(can_lend, "num_kv_shared_layers", "few enough to leave a layer of each kind")
        covers = self.vocab_size_per_layer_input >= self.vocab_size * bool(
            self.hidden_size_per_layer_input
        )
        keys.require(covers, "vocab_size_per_layer_input", "at least vocab_size")
        if self.enable_moe_block:
            count, key = keys.get("num_experts", int), "top_k_experts"
            keys.require(keys.get(key, int) <= count, key, f"at most {count}")
            keys.get("moe_intermediate_size", int)

    @property
    def first_borrower(self) -> int:
        return self.num_hidden_layers - self.num_kv_shared_layers

    def mlp_width(self, layer: int) -> int:
        is_double = self.use_double_wide_mlp and layer >= self.first_borrower
        return self.intermediate_size * (2 if is_double else 1)

    def is_sliding(self, layer: int) -> bool:
        return layer < self.num_hidden_layers - 1 and super().is_sliding(layer)

    def _is_sliding_by_default(self, layer: int) -> bool:
        return (layer + 1) % 6 > 0

    def is_unused(self, name: str) -> bool:
        """The published files have key and value projections even in the layers that borrow."""
        found = _LENT.match(name)
        return found is not None and self.first_borrower <= int(found[1]) < self.num_hidden_layers


class Gemma4UnifiedConfig(Gemma4Config):
    max_position_embeddings: int = 262144
    sliding_window: int = 1024

    @classmethod
    def _read(cls, keys: Reader) -> dict[str, Any]:
        return super()._read(keys) | {"hidden_size_per_layer_input": 0, "enable_moe_block": False}


_PER_LAYER = "embed_tokens_per_layer", "per_layer_model_projection", "per_layer_projection_norm"
_NAMES = {
    **{name: f"model.{name}" for name in _PER_LAYER},
    **{f".moe.experts.{name}.weight": f".experts.{name}" for name in WHOLE_STACKS},
    ".moe.experts": ".experts",
    ".moe.gate.weight": ".router.proj.weight",
    ".moe.gate": ".router",
    ".moe.norm": ".pre_feedforward_layernorm_2",
}


def _read_layers(file: File, values: dict[str, Any]) -> dict[str, Any]:
    """Read what differs between the layers. Their lists must then be the ones that this implies."""
    sliding = [kind == "sliding_attention" for kind in values["layer_types"]]
    file.require(not sliding[-1], settings.PATTERN, "false for the last layer")
    wide = [layer for layer, is_sliding in enumerate(sliding) if not is_sliding]
    heads, widths = file.each_layer(settings.KV_COUNT), file.each_layer("feed_forward_length")
    sizes = {"head_dim": values["global_head_dim"], "num_key_value_heads": heads[-1]}
    file.implied |= {settings.KV_COUNT: _kv_heads, "feed_forward_length": _mlp_widths}
    return {
        "num_key_value_heads": heads[sliding.index(any(sliding))],
        "per_layer_config": dict.fromkeys(map(str, wide), sizes),
        "attention_k_eq_v": file.has_tensor(f"blk.{wide[0]}.attn_k.weight")
        and not file.has_tensor(f"blk.{wide[0]}.attn_v.weight"),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "vocab_size_per_layer_input": values["vocab_size"],
    }


def _write_layers(config: Gemma4Config) -> dict[str, Any]:
    lists = {settings.KV_COUNT: _kv_heads(config), "feed_forward_length": _mlp_widths(config)}
    return {key: sizes if len(set(sizes)) > 1 else sizes[0] for key, sizes in lists.items()}


def _kv_heads(config: Gemma4Config) -> list[int]:
    usual = config.num_key_value_heads
    counts = config.num_global_key_value_heads or usual, usual
    return settings.each_layer(config, lambda layer: counts[config.is_sliding(layer)])


def _mlp_widths(config: Gemma4Config) -> list[int]:
    return settings.each_layer(config, config.mlp_width)


def _lends_as_llama_cpp(config: Gemma4Config) -> bool:
    last = config.first_borrower - 1
    is_usual = last > 0 and config.is_sliding(last - 1) and not config.is_sliding(last)
    return is_usual or not config.num_kv_shared_layers


def _is_borrowed(config: Gemma4Config, name: str) -> bool:
    found = re.match(r"blk\.(\d{1,9})\.attn_(k|v|k_norm)\.", name)
    return found is not None and int(found[1]) >= config.first_borrower


_DENSE = Architecture(
    "gemma4",
    {
        **tensors.TRANSFORMER,
        **tensors.POST_NORMS,
        **tensors.experts(".moe"),
        "embed_tokens_per_layer": "per_layer_token_embd",
        "per_layer_model_projection": "per_layer_model_proj",
        "per_layer_projection_norm": "per_layer_proj_norm",
        ".layer_scalar": "layer_output_scale.weight",
        ".per_layer_input_gate": "inp_gate",
        ".per_layer_projection": "proj",
        ".post_per_layer_input_norm": "post_norm",
        ".post_feedforward_layernorm_1": "post_ffw_norm_1",
        ".post_feedforward_layernorm_2": "post_ffw_norm_2",
        ".moe.norm": "pre_ffw_norm_2",
        ".moe.gate.per_expert_scale": "ffn_down_exps.scale",
        ".moe.experts.gate_up_proj": Stored(
            "ffn_gate_up_exps", otherwise=Stored(("ffn_gate_exps", "ffn_up_exps"), tensors.halves)
        ),
    },
    (
        settings.CONTEXT,
        settings.HEADS,
        *gemma3.GGUF_SETTINGS,
        settings.key("attention.key_length", "global_head_dim"),
        settings.key("attention.key_length_swa", "head_dim"),
        settings.implied("attention.value_length", lambda config: config.global_head_dim),
        settings.implied("attention.value_length_swa", lambda config: config.head_dim),
        settings.implied("rope.dimension_count_swa", lambda config: config.head_dim),
        settings.key("attention.shared_kv_layers", "num_kv_shared_layers", int, 0),
        settings.key("embedding_length_per_layer_input", "hidden_size_per_layer_input", int, 0),
        Setting(_read_layers, _write_layers),
        *ropes.two_ropes(
            lambda c: c.ropes, head_dim="global_head_dim", divisors="always", sliding_theta=1e4
        ),
        settings.needs(_lends_as_llama_cpp, "a window, then full attention, before shared layers"),
        settings.needs(
            lambda c: (
                c.vocab_size_per_layer_input == c.vocab_size or not c.hidden_size_per_layer_input
            ),
            "a vocab_size_per_layer_input of vocab_size",
        ),
    ),
    writes=lambda config: not config.enable_moe_block,
    skips=_is_borrowed,
)
_SPARSE = replace(
    _DENSE,
    settings=(
        *_DENSE.settings,
        settings.key("expert_count", "num_experts"),
        settings.key("expert_used_count", "top_k_experts"),
        settings.EXPERT_WIDTH,
        settings.only(enable_moe_block=True),
    ),
    loads=settings.has_experts,
    writes=True,
)


@family(
    "gemma4_text",
    architecture="Gemma4ForCausalLM",
    names=_NAMES,
    spellings=SPELLINGS,
    gguf=(_DENSE, _SPARSE),
)
@family(
    "gemma4_unified_text",
    config=Gemma4UnifiedConfig,
    architecture="Gemma4UnifiedForCausalLM",
    spellings=SPELLINGS,
    gguf=replace(_DENSE, loads=False),
)
def gemma4(config: Gemma4Config) -> Decoder:
    dim, eps, width = config.hidden_size, config.rms_norm_eps, config.hidden_size_per_layer_input
    ropes, first_borrower = [Rope(rope) for rope in config.ropes], config.first_borrower
    # Of each kind of layer, the last one that has keys of its own lends them.
    lenders = {config.is_sliding(layer): layer for layer in range(first_borrower)}.values()

    def norm(width: int = dim) -> RMSNorm:
        return RMSNorm(width, eps)

    def attention(layer: int) -> nn.Module:
        is_sliding, heads = config.is_sliding(layer), config.num_attention_heads
        kind, rope = ATTENTION_KINDS[is_sliding], ropes[is_sliding]
        size = rope.config.head_dim
        common: dict[str, Any] = dict(
            scale=1.0, bias=config.attention_bias, dropout=config.attention_dropout
        )
        if layer >= first_borrower:
            return BorrowingAttention(
                dim, heads, size, rope, borrows=kind, q_norm=norm(size), **common
            )
        kv_heads = None if is_sliding else config.num_global_key_value_heads
        return LendingAttention(
            *(dim, heads, kv_heads or config.num_key_value_heads, size, rope),
            window=config.layer_window(layer),
            norms=(norm(size), norm(size)),
            v_norm=UnitRMSNorm(size, eps),
            lends=kind if config.num_kv_shared_layers and layer in lenders else None,
            keys_are_values=config.attention_k_eq_v and not is_sliding,
            **common,
        )

    def feed_forward(layer: int) -> Branch:
        mlp = GatedMLP(dim, config.mlp_width(layer), activation=ops.geglu)
        dense = Branch(pre_feedforward_layernorm=norm(), mlp=mlp)
        if not config.enable_moe_block:
            return dense
        count, top_k, inner = config.num_experts, config.top_k_experts, config.moe_intermediate_size
        assert count and top_k and inner
        experts = FusedGatedMLP(dim, inner, activation=ops.geglu, experts=count)
        moe = NormedMixture(NormedRouter(dim, count, top_k, eps), experts, norm())
        sparse = Branch(moe=moe, post_feedforward_layernorm_2=norm())
        return dense.then(post_feedforward_layernorm_1=norm()).plus(sparse)

    def per_layer_input(layer: int) -> Branch:
        return Branch(
            per_layer_input_gate=Linear(dim, width, bias=False),
            per_layer_input=PerLayerInput(layer),
            per_layer_projection=Linear(width, dim, bias=False),
            post_per_layer_input_norm=norm(),
        )

    def block(layer: int) -> ScaledBlock:
        mixer = Branch(input_layernorm=norm(), self_attn=attention(layer))
        return ScaledBlock(
            mixer.then(post_attention_layernorm=norm()),
            feed_forward(layer).then(post_feedforward_layernorm=norm()),
            *[per_layer_input(layer)] if width else [],
        )

    blocks, cap = map(block, range(config.num_hidden_layers)), config.final_logit_softcapping
    options: dict[str, Any] = dict(
        embedding_scale=dim**0.5, logit_cap=cap, first_borrower=first_borrower
    )
    if not width:
        return Decoder(config, blocks, norm(), **options)
    rows = config.vocab_size_per_layer_input
    return PerLayerDecoder(config, blocks, norm(), rows=rows, width=width, eps=eps, **options)
