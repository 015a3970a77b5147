"""Converts a model's config and its sampling settings to and from GGUF metadata.

For RoPE, llama.cpp divides each frequency by its entry in a tensor of divisors, applies the scaling
type, and multiplies queries and keys by `attn_factor` as well as by the factor that yarn implies.
"""

import math
import warnings
from collections.abc import Collection
from typing import Any, Literal

import torch
from torch import Tensor

from boostr.checkpoint.gguf import layout
from boostr.checkpoint.gguf.header import Entry, Metadata
from boostr.checkpoint.gguf.tensors import plain
from boostr.errors import CheckpointError
from boostr.models.config import Config
from boostr.models.families.common import LlamaStyleConfig, WindowsConfig
from boostr.models.families.mamba2 import Mamba2Config
from boostr.models.layers import RopeConfig
from boostr.models.layers.rope import divisors_of
from boostr.models.reader import Count, Positive, Reader

_EPS = "attention.layer_norm_rms_epsilon"
# GGUF's key for each size, and its key in a config.json.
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
# These keys do not affect llama.cpp's logits.
_IGNORED = {"tensor_data_layout", "pooling_type", "attention.layer_norm_epsilon"}
_IGNORED |= {"use_parallel_residual"}  # it is read only for other architectures
# These do not affect them as long as they have these values.
_NEUTRAL = {
    "attention.causal": True,
    "ssm.dt_b_c_rms": False,
    "rope.scaling.yarn_ext_factor": 1,
    **dict.fromkeys(("expert_count", "expert_used_count", "nextn_predict_layers"), 0),
    **dict.fromkeys(("attention.max_alibi_bias", "attention.clamp_kqv"), 0),
}
_MAMBA_CONTEXT = 1 << 20  # Mamba2 has no limit, but llama.cpp needs a number
_TYPE, _FACTOR, _GAIN = "rope.scaling.type", "rope.scaling.factor", "rope.scaling.attn_factor"
_ORIGINAL, _YARN = "rope.scaling.original_context_length", "rope.scaling.yarn_"
_ROPE_KEYS = (
    *("rope.freq_base", "rope.scale_linear", "rope.scaling.finetuned"),
    *(_TYPE, _FACTOR, _GAIN, _ORIGINAL),
    *(f"{_YARN}{key}" for key in ("beta_fast", "beta_slow", "attn_factor")),
)
_LLAMA3: dict[str, Any] = {
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_PENALTY = "general.sampling.penalty_repeat"
_SAMPLING = {
    "general.sampling.temp": "temperature",
    **{f"general.sampling.{name}": name for name in ("top_k", "top_p", "min_p")},
}


def read_config(metadata: Metadata, entries: dict[str, Entry]) -> dict[str, Any]:
    """Return the contents of a config.json. Any key that is not known to be harmless is refused."""
    top = Reader(metadata)
    top.get("general.type", Literal["model"], "model")
    architecture = top.get("general.architecture", Literal["llama", "mamba2", "qwen2", "qwen3"])
    prefix = f"{architecture}."
    own = {k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)}
    keys = Reader(own, prefix)
    if layout.EMBEDDING not in entries:
        raise CheckpointError(f"the tensor {layout.EMBEDDING} is missing")
    values: dict[str, Any] = {
        "model_type": architecture,
        "vocab_size": keys.get("vocab_size", int, entries[layout.EMBEDDING].shape[0]),
        "tie_word_embeddings": layout.HEAD not in entries,
        **{name: keys.get(key, int) for key, name in _SIZES.items()},
    }
    if architecture == "mamba2":
        return values | _read_mamba(keys)
    return values | _read_attention(keys, entries, architecture)


def _read_attention(keys: Reader, entries: dict[str, Entry], architecture: str) -> dict[str, Any]:
    values: dict[str, Any] = {name: keys.get(key, int) for key, name in _ATTENTION_SIZES.items()}
    heads, context = values["num_attention_heads"], values["max_position_embeddings"]
    width = keys.get("attention.key_length", int, keys.get("embedding_length", int) // heads)
    if not (queries := entries.get("blk.0.attn_q.weight")) or queries.shape[0] != heads * width:
        raise CheckpointError(f"blk.0.attn_q.weight is missing, or is not {heads} heads of {width}")
    window = keys.get(key := "attention.sliding_window", Count, 0)
    keys.require(not 0 < window < context, key, "absent, since llama.cpp does not apply it")
    read = "attention.head_count_kv", "attention.key_length", key
    whole = dict.fromkeys(("attention.value_length", "rope.dimension_count"), width)
    _refuse_others(keys, (*_ATTENTION_SIZES, *read, *_ROPE_KEYS), whole)
    divisors = plain(entry).read() if (entry := entries.get(layout.ROPE_DIVISORS)) else None
    if architecture != "qwen2":
        values["attention_bias"] = "blk.0.attn_q.bias" in entries
    if architecture == "llama":
        values["mlp_bias"] = "blk.0.ffn_up.bias" in entries
    return values | {
        "num_key_value_heads": keys.get("attention.head_count_kv", int, heads),
        "head_dim": width,
        "rms_norm_eps": keys.get(_EPS, float),
        "rope_parameters": _read_rope(keys, width, context, divisors),
    }


def _read_mamba(keys: Reader) -> dict[str, Any]:
    unused = dict.fromkeys(("feed_forward_length", "attention.head_count"), 0)
    _refuse_others(keys, (*_MAMBA_SIZES, "ssm.inner_size", "context_length"), unused)
    values: dict[str, Any] = {name: keys.get(key, int) for key, name in _MAMBA_SIZES.items()}
    inner, hidden = keys.get("ssm.inner_size", int), keys.get("embedding_length", int)
    keys.require(inner % values["num_heads"] == 0, "ssm.time_step_rank", f"a divisor of {inner}")
    return values | {
        "head_dim": inner // values["num_heads"],
        "expand": inner / hidden if inner % hidden else inner // hidden,
        "layer_norm_epsilon": keys.get(_EPS, float),
    }


def _refuse_others(keys: Reader, read: Collection[str], fixed: dict[str, int]) -> None:
    """Refuse any key that has not been `read` and does not have its `fixed` or neutral value."""
    fixed = _NEUTRAL | fixed
    for key in sorted(keys.values.keys() - {*read, *_SIZES, *_IGNORED, _EPS, "vocab_size"}):
        keys.require(key in fixed, key, "absent, since boostr does not implement it")
        keys.require(keys.values[key] == fixed[key], key, f"{fixed[key]} for boostr to load it")


def config_metadata(config: Config) -> tuple[Metadata, Tensor | None]:
    """Return the metadata and RoPE's divisors. Refuses a model that llama.cpp would run wrongly."""
    if (architecture := layout.ARCHITECTURES.get(config.model_type)) is None:
        families = ", ".join(layout.ARCHITECTURES)
        raise CheckpointError(f"its family is {config.model_type}, and boostr writes {families}")
    own, divisors = _sizes(config, _SIZES | {"vocab_size": "vocab_size"}), None
    if isinstance(config, Mamba2Config):
        own |= _mamba_metadata(config)
    else:
        assert isinstance(config, LlamaStyleConfig)
        rope, divisors = _rope_metadata(config.rope_parameters, architecture)
        own |= _attention_metadata(config, architecture) | rope
    named = {f"{architecture}.{key}": value for key, value in own.items()}
    return {"general.architecture": architecture, **named}, divisors


def _attention_metadata(config: LlamaStyleConfig, architecture: str) -> Metadata:
    if isinstance(config, WindowsConfig):
        for window in filter(None, map(config.layer_window, range(config.num_hidden_layers))):
            if window < config.context_length:
                raise CheckpointError(
                    f"its sliding_window of {window} is shorter than its context, and llama.cpp's "
                    f"{architecture} has no window"
                )
    width = config.num_attention_heads * config.head_dim
    if architecture == "qwen2" and width != config.hidden_size:
        raise CheckpointError("llama.cpp's qwen2 needs a head_dim of hidden_size over the heads")
    if architecture == "qwen3" and getattr(config, "attention_bias", False):
        raise CheckpointError("it has attention_bias, which llama.cpp's qwen3 lacks")
    # On loading, the context is multiplied by a linear scaling factor, but by no other kind.
    is_linear = config.rope_parameters.rope_type == "linear"
    return _sizes(config, _ATTENTION_SIZES) | {
        "context_length": config.max_position_embeddings if is_linear else config.context_length,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        _EPS: config.rms_norm_eps,
    }


def _mamba_metadata(config: Mamba2Config) -> Metadata:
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


def _read_rope(keys: Reader, head_dim: int, context: int, divisors: Tensor | None) -> Metadata:
    """Return the `rope_parameters` of a config.json."""
    kind = keys.get(_TYPE, Literal["none", "linear", "yarn"], "linear")
    stated = keys.get(_FACTOR, float, keys.get("rope.scale_linear", float, 0.0))
    factor = 1.0 if kind == "none" else stated or 1.0
    gain, theta = keys.get(_GAIN, float, 1.0), keys.get("rope.freq_base", Positive, 1e4)
    if kind == "yarn":
        keys.require(divisors is None, _TYPE, f"other than yarn beside {layout.ROPE_DIVISORS}")
        return {"rope_theta": theta, **_read_yarn(keys, factor, gain, context)}
    if divisors is None and gain == 1:
        scaling = {"rope_type": "linear", "factor": factor} if factor != 1 else {}
        return {"rope_theta": theta, "rope_type": "default", **scaling}
    divisors = torch.ones(head_dim // 2, device="cpu") if divisors is None else divisors.float()
    if divisors.shape != (head_dim // 2,) or not (divisors.isfinite() & (divisors > 0)).all():
        raise CheckpointError(f"{layout.ROPE_DIVISORS} must hold {head_dim // 2} numbers above 0")
    divisors = divisors * factor
    llama3 = {**_LLAMA3, "rope_theta": theta, "factor": float(f"{divisors.max():.6g}")}
    if gain == 1 and divisors.allclose(divisors_of(RopeConfig(head_dim=head_dim, **llama3))):
        return llama3
    # Any other divisors can be expressed as longrope, with equal short and long factors.
    return {
        "rope_type": "longrope",
        "rope_theta": theta,
        "factor": 1.0,
        "attention_factor": gain,
        "original_max_position_embeddings": context,
        **dict.fromkeys(("short_factor", "long_factor"), divisors.tolist()),
    }


def _read_yarn(keys: Reader, factor: float, gain: float, context: int) -> dict[str, Any]:
    implied = _yarn_gain(factor)
    # Converters fill it from either of two config keys, of which transformers reads only one.
    noted = keys.get(key := f"{_YARN}attn_factor", float, implied * gain)
    if not math.isclose(noted, implied * gain, rel_tol=1e-4):
        warnings.warn(f"{keys.prefix}{key} is not applied, here or in llama.cpp", stacklevel=2)
    betas = (key for key in ("beta_fast", "beta_slow") if keys.has(_YARN + key))
    return {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": keys.get(_ORIGINAL, Count, 0) or context,
        **({"attention_factor": implied * gain} if gain != 1 else {}),
        **{key: keys.get(_YARN + key, Positive) for key in betas},
    }


def _rope_metadata(rope: RopeConfig, architecture: str) -> tuple[Metadata, Tensor | None]:
    """Return the metadata and the divisors. Refuses a scaling that llama.cpp cannot reproduce."""
    kind, gain = rope.rope_type, rope.attention_factor
    metadata: Metadata = {"rope.freq_base": rope.rope_theta, "rope.dimension_count": rope.head_dim}
    divisors = None
    if kind == "linear":
        metadata |= {_TYPE: kind, _FACTOR: rope.factor}
    elif kind == "yarn" and (rope.beta_fast, rope.beta_slow, rope.truncate) == (32, 1, True):
        metadata |= {_TYPE: kind, _FACTOR: rope.factor}
        metadata[_ORIGINAL] = rope.original_max_position_embeddings
        gain /= _yarn_gain(rope.factor)
    elif kind == "dynamic" or rope.short_factor != rope.long_factor:
        raise CheckpointError(f"its rope_type is {kind}, but llama.cpp's RoPE is static")
    elif kind != "default" and architecture != "llama":
        what = "yarn with its own beta_fast, beta_slow or truncate" if kind == "yarn" else kind
        raise CheckpointError(f"its rope_type is {what}, which llama.cpp's {architecture} lacks")
    elif kind != "default":
        divisors = divisors_of(rope)
    return metadata | ({} if math.isclose(gain, 1) else {_GAIN: gain}), divisors


def _yarn_gain(factor: float) -> float:
    return 1 + 0.1 * math.log(max(factor, 1.0))


def read_sampling(metadata: Metadata) -> dict[str, Any]:
    """Return the file's sampling settings, as the keys of a generation config."""
    keys = Reader(metadata)
    found: dict[str, Any] = {
        name: keys.get(key, Count if name == "top_k" else float)
        for key, name in _SAMPLING.items()
        if keys.has(key) and not (name == "top_k" and metadata[key] == -1)  # -1 means no limit
    }
    found = found | {"do_sample": True} if found and found.get("temperature") != 0 else {}
    return found | ({"repetition_penalty": keys.get(_PENALTY, float)} if keys.has(_PENALTY) else {})


def sampling_metadata(generation: dict[str, Any]) -> Metadata:
    given = {"temperature": 1.0} | {k: v for k, v in generation.items() if v is not None}
    names = (_SAMPLING if given.get("do_sample") else {}) | {_PENALTY: "repetition_penalty"}
    return {
        key: max(int(given[name]), 0) if name == "top_k" else float(given[name])
        for key, name in names.items()
        if name in given
    }
