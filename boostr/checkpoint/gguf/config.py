"""Converts a config and the sampling settings to and from GGUF metadata, by a family's rules."""

from typing import Any, Literal

from torch import Tensor

from boostr import plugins
from boostr.checkpoint.gguf import layout
from boostr.checkpoint.gguf.header import Entry, Metadata
from boostr.checkpoint.gguf.tensors import as_floats, in_file
from boostr.errors import CheckpointError
from boostr.models.config import Config
from boostr.models.generation_config import LABELS
from boostr.models.gguf import Architecture, File, holds
from boostr.models.reader import Count, Reader
from boostr.models.registry import find_family, gguf_architectures

# These keys do not affect llama.cpp's logits, unless a family's rules read them.
_IGNORED = {"tensor_data_layout", "pooling_type", "attention.layer_norm_epsilon"}
_IGNORED |= {"use_parallel_residual", "rope.scaling.original_context_length"}
_IGNORED |= {f"rope.scaling.yarn_{key}" for key in ("beta_fast", "beta_slow", "attn_factor")}
# These do not affect them as long as they have one of these values.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "ssm.dt_b_c_rms": (False,),
    "rope.scaling.yarn_ext_factor": (1,),
    "expert_weights_norm": (False,),
    **dict.fromkeys(("expert_count", "expert_used_count"), (0,)),
    **dict.fromkeys(("expert_group_count", "expert_group_used_count"), (0, 1)),
    **dict.fromkeys(("expert_feed_forward_length", "expert_shared_feed_forward_length"), (0,)),
    **dict.fromkeys(("attention.max_alibi_bias", "attention.clamp_kqv"), (0,)),
}
_LABELS = f"boostr.{LABELS}"
_PENALTY = "general.sampling.penalty_repeat"
_SAMPLING = {
    "general.sampling.temp": "temperature",
    **{f"general.sampling.{name}": name for name in ("top_k", "top_p", "min_p")},
}


def read_config(
    metadata: Metadata, entries: dict[str, Entry], token_ids: dict[str, Any]
) -> tuple[Config, Architecture, dict[str, Entry]]:
    """Return the config, the architecture and the tensors of the weights that are run.

    Any key that is not known to be harmless is refused.
    """
    candidates = _candidates(Reader(metadata))
    prefix = f"{candidates[0][1].name}."
    own = {k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)}
    file = File(own, prefix, entries, lambda name: as_floats(in_file(entries[name])).read())
    if not (fitting := [pair for pair in candidates if holds(pair[1].loads, file)]):
        raise CheckpointError(f"boostr has no family for this kind of {prefix[:-1]} model")
    if layout.EMBEDDING not in entries:
        raise CheckpointError(f"the tensor {layout.EMBEDDING} is missing")
    model_type, architecture = fitting[0]
    values: dict[str, Any] = {
        "model_type": model_type,
        "vocab_size": file.get("vocab_size", int, entries[layout.EMBEDDING].shape[0]),
        "hidden_size": file.get("embedding_length", int),
        "num_hidden_layers": file.layers,
        "tie_word_embeddings": layout.HEAD not in entries,
    }
    for setting in architecture.settings:
        values |= setting.read(file, values)
    config = find_family(model_type).config.from_dict(values | token_ids)
    _check_other_keys(file, config)
    unused = tuple(f"blk.{block}." for block in range(file.layers, file.blocks))
    weights = {
        name: entry
        for name, entry in entries.items()
        if not (name in file.used or name.startswith(unused) or architecture.skips(config, name))
    }
    return config, architecture, weights


def _candidates(top: Reader) -> list[tuple[str, Architecture]]:
    """Return the families that have the file's architecture, those with a condition first."""
    if (kind := top.values.get("general.type")) in ("imatrix", "adapter"):
        held = "an importance matrix" if kind == "imatrix" else "a LoRA adapter"
        raise CheckpointError(f"it holds {held} for llama.cpp, and no model; name the model's file")
    name = top.get("general.architecture", str)
    if name == "clip" or top.values.get("general.type") == "mmproj":
        raise CheckpointError(
            "it is an mmproj file, which holds only an encoder of images or sound. Name the "
            "language model's file, which is published beside it"
        )
    top.get("general.type", Literal["model"], "model")
    if all(found.name != name for _, found in gguf_architectures()):
        plugins.load()
    known = sorted({found.name for _, found in gguf_architectures()})
    top.require(name in known, "general.architecture", f"one of {', '.join(known)}")
    named = [pair for pair in gguf_architectures() if pair[1].name == name]
    return sorted(named, key=lambda pair: not callable(pair[1].loads))


def _check_other_keys(file: File, config: Config) -> None:
    for key, value in file.implied.items():
        if file.has(key):
            expected = value(config) if callable(value) else value
            found = file.each_layer(key) if isinstance(expected, list) else file.values[key]
            file.require(found == expected, key, f"{expected} for boostr to load it")
    for key in sorted(file.values.keys() - file.used - file.implied.keys() - _IGNORED):
        file.require(key in _NEUTRAL, key, "absent, since boostr does not implement it")
        file.require(file.values[key] in _NEUTRAL[key], key, f"{_NEUTRAL[key][0]} for boostr")


def config_metadata(config: Config) -> Metadata:
    """Return the metadata, and by their names any tensors that hold settings.

    Refuses a model that llama.cpp would run differently.
    """
    architecture = layout.architecture_of(config)
    own: Metadata = {
        "vocab_size": config.vocab_size,
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
    }
    try:
        for setting in architecture.settings:
            own |= setting.write(config)
    except CheckpointError as error:
        cause = f"llama.cpp's {architecture.name} would run it differently: {error}"
        raise CheckpointError(cause) from None
    return {"general.architecture": architecture.name} | {
        key if isinstance(value, Tensor) else f"{architecture.name}.{key}": value
        for key, value in own.items()
        if value is not None
    }


def read_sampling(metadata: Metadata) -> dict[str, Any]:
    """Return the file's sampling settings, as the keys of a generation config."""
    keys = Reader(metadata)
    found: dict[str, Any] = {
        name: keys.get(key, Count if name == "top_k" else float)
        for key, name in _SAMPLING.items()
        if keys.has(key) and not (name == "top_k" and metadata[key] == -1)  # -1 means no limit
    }
    found = found | {"do_sample": True} if found and found.get("temperature") != 0 else {}
    found |= {LABELS: metadata[_LABELS]} if keys.has(_LABELS) else {}
    return found | ({"repetition_penalty": keys.get(_PENALTY, float)} if keys.has(_PENALTY) else {})


def sampling_metadata(generation: dict[str, Any]) -> Metadata:
    given = {"temperature": 1.0} | {k: v for k, v in generation.items() if v is not None}
    names = (_SAMPLING if given.get("do_sample") else {}) | {_PENALTY: "repetition_penalty"}
    labels = {_LABELS: list(generation[LABELS])} if generation.get(LABELS) else {}
    return labels | {
        key: max(int(given[name]), 0) if name == "top_k" else float(given[name])
        for key, name in names.items()
        if name in given
    }
