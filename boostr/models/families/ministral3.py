"""Ministral 3 and Devstral 2: Mistral with yarn, and queries that grow with their position."""

from typing import Any

from boostr.models.decoder import Decoder
from boostr.models.families.common import LlamaStyleConfig
from boostr.models.gguf import Architecture, File, Setting, ropes, settings, tensors
from boostr.models.layers import Block, RopeConfig
from boostr.models.layers.rope import QueryScalingRope
from boostr.models.multimodal import SPELLINGS, WRAPPERS, Wrapper
from boostr.models.reader import Reader
from boostr.models.registry import family

WRAPPERS["mistral3"] = Wrapper(
    ("mistral", "ministral3"), body="language_model.model", head="language_model.lm_head"
)
_YARN = dict(rope_type="yarn", rope_theta=1e6, factor=16.0, original_max_position_embeddings=16384)
_YARN |= dict(mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1)


class Ministral3Config(LlamaStyleConfig):
    vocab_size: int = 131072
    num_hidden_layers: int = 34
    intermediate_size: int = 14336
    num_key_value_heads: int = 8
    head_dim: int = 128
    max_position_embeddings: int = 262144
    rms_norm_eps: float = 1e-5
    sliding_window: int | None = None
    _default_pad = 11

    @classmethod
    def _read_rope(cls, keys: Reader, fields: dict[str, Any]) -> RopeConfig:
        if not keys.has("rope_parameters"):
            keys = Reader({**keys.values, "rope_parameters": _YARN})
        return super()._read_rope(keys, fields)

    @property
    def query_growth(self) -> float:
        keys = Reader(self.rope_parameters.source, "rope_parameters.")
        return float(keys.get("llama_4_scaling_beta", float, 0.0))


_GROWTH = "attention.temperature_scale"


def _read_growth(file: File, values: dict[str, Any]) -> dict[str, Any]:
    growth = {"llama_4_scaling_beta": file.get(_GROWTH, float, 0.0)}
    return {"rope_parameters": values["rope_parameters"] | growth}


def _write_growth(config: Ministral3Config) -> dict[str, Any]:
    original = config.rope_parameters.original_max_position_embeddings
    return {_GROWTH: config.query_growth, ropes.ORIGINAL: original}


GGUF = Architecture(
    "mistral3",
    tensors.PAIRED_TRANSFORMER,
    (
        *settings.TRANSFORMER,
        settings.NO_WINDOW,
        ropes.rope(divisors="optional", log_unit=1.0),
        Setting(_read_growth, _write_growth),
    ),
)


@family("ministral3", architecture="Ministral3ForCausalLM", spellings=SPELLINGS, gguf=GGUF)
def ministral3(config: Ministral3Config) -> Decoder:
    rope = QueryScalingRope(config.rope_parameters, config.query_growth)

    def block(layer: int) -> Block:
        return config.block(config.attention(rope, window=config.sliding_window), config.mlp())

    return config.decoder(block)
