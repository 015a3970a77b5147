"""A model's config, to and from the metadata under its architecture's name."""

from collections.abc import Collection
from typing import Any

from torch import Tensor

from boostr.checkpoint.gguf import layout, rope
from boostr.checkpoint.gguf.header import Entry, Metadata
from boostr.checkpoint.gguf.tensors import plain
from boostr.errors import CheckpointError
from boostr.models.config import Config
from boostr.models.families.common import LlamaStyleConfig, WindowsConfig
from boostr.models.families.mamba2 import Mamba2Config
from boostr.models.reader import Reader

_EPS = "attention.layer_norm_rms_epsilon"
# Sizes, each with its key in a config.json.
_SIZES = {"embedding_length": "hidden_size", "block_count": "num_hidden_layers"}
_ATTENTION_SIZES = {
    "context_length": "max_position_embeddings",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
}
_MAMBA_SIZES = {
    "ssm.conv_kernel": "conv_kernel",
    "ssm.state_size": "state_size",
    "ssm.time_step_rank": "num_heads",
    "ssm.group_count": "n_groups",
}
# Keys that do not bear on the logits, and those that do not while they have these values.
_NOTES = (
    *("tensor_data_layout", "pooling_type", "attention.layer_norm_epsilon"),
    "use_parallel_residual",  # llama.cpp reads it only for other architectures
)
_IDLE = {
    "attention.causal": True,
    "ssm.dt_b_c_rms": False,
    "rope.scaling.yarn_ext_factor": 1,
    **dict.fromkeys(("expert_count", "expert_used_count", "nextn_predict_layers"), 0),
    **dict.fromkeys(("attention.max_alibi_bias", "attention.clamp_kqv"), 0),
}
_MAMBA_CONTEXT = 1 << 20  # it has no limit, but llama.cpp needs a number


def read_config(metadata: Metadata, entries: dict[str, Entry]) -> dict[str, Any]:
    """As the contents of a config.json. Refuses any key that it does not know to be harmless."""
    top = Reader(metadata)
    top.choice("general.type", "model", ("model",))
    architecture = top.choice("general.architecture", "", sorted({*layout.ARCHITECTURES.values()}))
    prefix = f"{architecture}."
    own = {k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)}
    keys = Reader(own, prefix)
    if layout.EMBEDDING not in entries:
        raise CheckpointError(f"the tensor {layout.EMBEDDING} is missing")
    values: dict[str, Any] = {
        "model_type": architecture,
        "vocab_size": keys.size("vocab_size", entries[layout.EMBEDDING].shape[0]),
        "tie_word_embeddings": layout.HEAD not in entries,
        **{name: keys.size(key) for key, name in _SIZES.items()},
    }
    if architecture == "mamba2":
        return values | _read_mamba(keys)
    return values | _read_attention(keys, entries, architecture)


def _read_attention(keys: Reader, entries: dict[str, Entry], architecture: str) -> dict[str, Any]:
    values: dict[str, Any] = {name: keys.size(key) for key, name in _ATTENTION_SIZES.items()}
    heads, context = values["num_attention_heads"], values["max_position_embeddings"]
    width = keys.size("attention.key_length", keys.size("embedding_length") // heads)
    if not (queries := entries.get("blk.0.attn_q.weight")) or queries.shape[0] != heads * width:
        raise CheckpointError(f"blk.0.attn_q.weight must be there, with {heads} heads of {width}")
    if 0 < keys.size("attention.sliding_window", 0, least=0) < context:
        raise keys.refuse("attention.sliding_window", "absent, since llama.cpp does not apply it")
    read = "attention.head_count_kv", "attention.key_length", "attention.sliding_window"
    whole = dict.fromkeys(("attention.value_length", "rope.dimension_count"), width)
    _refuse_others(keys, (*_ATTENTION_SIZES, *read, *rope.KEYS), whole)
    divisors = plain(entry).read() if (entry := entries.get(layout.ROPE_DIVISORS)) else None
    if architecture != "qwen2":
        values["attention_bias"] = "blk.0.attn_q.bias" in entries
    if architecture == "llama":
        values["mlp_bias"] = "blk.0.ffn_up.bias" in entries
    return values | {
        "num_key_value_heads": keys.size("attention.head_count_kv", heads),
        "head_dim": width,
        "rms_norm_eps": keys.number(_EPS),
        "rope_parameters": rope.read_rope(keys, width, context, divisors),
    }


def _read_mamba(keys: Reader) -> dict[str, Any]:
    unused = dict.fromkeys(("feed_forward_length", "attention.head_count"), 0)
    _refuse_others(keys, (*_MAMBA_SIZES, "ssm.inner_size", "context_length"), unused)
    values: dict[str, Any] = {name: keys.size(key) for key, name in _MAMBA_SIZES.items()}
    inner, hidden = keys.size("ssm.inner_size"), keys.size("embedding_length")
    if inner % values["num_heads"]:
        raise keys.refuse("ssm.time_step_rank", f"a number of heads that divides {inner}")
    return values | {
        "head_dim": inner // values["num_heads"],
        "expand": inner / hidden if inner % hidden else inner // hidden,
        "layer_norm_epsilon": keys.number(_EPS),
    }


def _refuse_others(keys: Reader, read: Collection[str], fixed: dict[str, int]) -> None:
    fixed = _IDLE | fixed
    for key, value in keys.values.items():
        if key in fixed and value != fixed[key]:
            raise keys.refuse(key, f"{fixed[key]}, the only value that boostr implements")
        if key not in (*fixed, *read, *_SIZES, *_NOTES, _EPS, "vocab_size"):
            raise keys.refuse(key, "absent, since boostr does not implement it")


def written_config(config: Config) -> tuple[Metadata, Tensor | None]:
    """And RoPE's divisors. Raises CheckpointError for a model that llama.cpp would run wrongly."""
    if (architecture := layout.ARCHITECTURES.get(config.model_type)) is None:
        families = ", ".join(layout.ARCHITECTURES)
        raise CheckpointError(f"its family is {config.model_type}, and boostr writes {families}")
    own, divisors = _sizes(config, _SIZES | {"vocab_size": "vocab_size"}), None
    if isinstance(config, Mamba2Config):
        own |= _written_mamba(config)
    else:
        assert isinstance(config, LlamaStyleConfig)
        turning, divisors = rope.written_rope(config.rope_parameters, architecture)
        own |= _written_attention(config, architecture) | turning
    named = {f"{architecture}.{key}": value for key, value in own.items()}
    return {"general.architecture": architecture, **named}, divisors


def _written_attention(config: LlamaStyleConfig, architecture: str) -> Metadata:
    if isinstance(config, WindowsConfig):
        for window in filter(None, map(config.layer_window, range(config.num_hidden_layers))):
            if window < config.context_length:
                raise CheckpointError(
                    f"its sliding_window of {window} is shorter than its context, and llama.cpp's "
                    f"{architecture} has no window"
                )
    if (
        architecture == "qwen2"
        and config.num_attention_heads * config.head_dim != config.hidden_size
    ):
        raise CheckpointError("llama.cpp's qwen2 needs a head_dim of hidden_size over the heads")
    if architecture == "qwen3" and getattr(config, "attention_bias", False):
        raise CheckpointError("it has attention_bias, which llama.cpp's qwen3 lacks")
    # A reader multiplies the context by a linear factor, but by no other.
    is_linear = config.rope_parameters.rope_type == "linear"
    return _sizes(config, _ATTENTION_SIZES) | {
        "context_length": config.max_position_embeddings if is_linear else config.context_length,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        _EPS: config.rms_norm_eps,
    }


def _written_mamba(config: Mamba2Config) -> Metadata:
    for key in "use_bias", "time_step_limit":
        if (value := getattr(config, key)) != getattr(Mamba2Config, key):
            raise CheckpointError(f"its {key} is {value}, which llama.cpp's mamba2 lacks")
    return _sizes(config, _MAMBA_SIZES) | {
        "ssm.inner_size": config.num_heads * config.head_dim,
        "context_length": _MAMBA_CONTEXT,
        "feed_forward_length": 0,
        "attention.head_count": 0,
        _EPS: config.layer_norm_epsilon,
    }


def _sizes(config: Config, fields: dict[str, str]) -> Metadata:
    return {key: getattr(config, name) for key, name in fields.items()}
