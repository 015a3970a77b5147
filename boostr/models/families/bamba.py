"""Bamba: Mamba2 mixers, with attention in a few layers, and an MLP in all."""

from typing import Any

from boostr.models.decoder import Decoder
from boostr.models.families.common import GGUF_MAMBA, HybridConfig
from boostr.models.gguf import Architecture, File, Setting, ropes, settings, tensors
from boostr.models.layers import Block, Branch, Rope, RopeConfig
from boostr.models.reader import Count, Reader
from boostr.models.registry import family


class BambaConfig(HybridConfig):
    vocab_size: int = 128000
    intermediate_size: int = 14336
    num_key_value_heads: int = 8
    max_position_embeddings: int = 262144
    rms_norm_eps: float = 1e-5
    mlp_bias: bool = False
    attn_layer_indices: tuple[Count, ...] | None = None
    _default_pad = 0

    @classmethod
    def _read_rope(cls, keys: Reader, fields: dict[str, Any]) -> RopeConfig:
        """RoPE rotates half of each head. As in transformers, the top-level key is ignored."""
        halved = Reader({**keys.values, "partial_rotary_factor": 0.5})
        return RopeConfig.read(halved, fields, partial=True)

    def _check(self, keys: Reader) -> None:
        super()._check(keys)
        key = "z_loss_coefficient"
        keys.require(keys.get(key, float, 0) == 0, key, "0, since boostr has no z-loss")

    def attends(self, layer: int) -> bool:
        return layer in (self.attn_layer_indices or ())


def _read_layers(file: File, values: dict[str, Any]) -> dict[str, Any]:
    heads = file.each_layer(settings.KV_COUNT)
    return {"attn_layer_indices": [layer for layer, count in enumerate(heads) if count]}


def _gguf(rows: tensors.Selection, *more: Setting, **options: Any) -> Architecture:
    table = {
        **tensors.TRANSFORMER,
        **tensors.attention(rows=rows),
        **tensors.mamba(".mamba", "mamba_n_groups"),
        **tensors.mlp(".feed_forward"),
        ".pre_ff_layernorm": "ffn_norm",
    }
    rules = (
        *settings.ATTENTION,
        settings.in_some_layers(settings.KV_COUNT, "num_key_value_heads", BambaConfig.attends),
        Setting(_read_layers),
        settings.MLP,
        settings.EPS,
        *settings.BIASES,
        *GGUF_MAMBA,
        settings.only(mamba_expand=2),
        ropes.rope(partial=True, divisors="optional"),
        settings.implied(ropes.FINETUNED, True),
    )
    return Architecture("granitehybrid", table, (*rules, *more), **options)


# llama.cpp's converter pairs the rows of whole heads, though only part of each turns, so llama.cpp
# runs those files wrongly. Ours pair the rows that turn, and have a key that says so.
_OURS = "rope.pairs_turning_rows"
GGUF = (
    _gguf(
        lambda config, rows: tensors.paired(config, rows, config.rope_parameters.head_dim),
        settings.implied(_OURS, True),
        loads=lambda file: file.has(_OURS),
    ),
    _gguf(tensors.paired, loads=lambda file: not file.has("logit_scale"), writes=False),
)


@family(
    "bamba", architecture="BambaForCausalLM", names={"norm": "model.final_layernorm"}, gguf=GGUF
)
def bamba(config: BambaConfig) -> Decoder:
    rope = Rope(config.rope_parameters)

    def block(layer: int) -> Block:
        if config.attends(layer):
            attention = config.attention(rope, bias=config.attention_bias)
            mixer = Branch(input_layernorm=config.norm(), self_attn=attention)
        else:
            mixer = Branch(input_layernorm=config.norm(), mamba=config.mamba())
        mlp = config.mlp(bias=config.mlp_bias)
        return Block(mixer, Branch(pre_ff_layernorm=config.norm(), feed_forward=mlp))

    return config.decoder(block)
