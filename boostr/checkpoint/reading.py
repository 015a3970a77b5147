"""Parse a checkpoint's config and list its tensors, without reading the weights."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from boostr.checkpoint import gptq_config, quantization_config
from boostr.checkpoint.files import read_json
from boostr.checkpoint.grouping import group_parts
from boostr.checkpoint.quantization_config import Group
from boostr.checkpoint.saved_scales import with_saved_scales
from boostr.checkpoint.source import Source
from boostr.checkpoint.tensors import FLOATS, Tensors, TransposedTensor, list_weights
from boostr.errors import CheckpointError
from boostr.models import Decoder
from boostr.models.config import Config
from boostr.models.generation_config import GENERATION_KEYS, check_types
from boostr.models.mtp import MTP
from boostr.models.reader import Reader, reading
from boostr.models.registry import Family, Renamed, find_family, read_config

DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in FLOATS}
GENERATION_CONFIG = "generation_config.json"
_PROCESSOR_FILES = (
    *(f"{kind}preprocessor_config.json" for kind in ("", "video_", "audio_")),
    *("processor_config.json", "audio_tokenizer_config.json", "chat_template.json"),
)
_MTP_COPIES = re.compile(r"\.(embed_tokens|shared_head\.head)\.")  # of the model's own weights


@dataclass(frozen=True)
class ListedMtp:
    """The tensors of a multi-token prediction head, which nothing has checked yet."""

    files: tuple[Path, ...]
    arrange: "Callable[[Decoder], Checkpoint]"  # takes the head, on the meta device


@dataclass(frozen=True)
class Checkpoint:
    """What a file format supplies to the rest of loading."""

    source: Source
    config: Config
    family: Family  # its `checkpoint_name` gives the keys of `tensors`
    tensors: Tensors
    generation_config: dict[str, Any]  # used if there is no generation_config.json
    model_type: str | None = None  # as in config.json, where it may be a multimodal model's
    outer_config: dict[str, Any] | None = None  # a multimodal model's whole config.json
    processor_files: tuple[Path, ...] = ()  # a multimodal model's
    unread: Tensors = field(default_factory=dict)  # of parts that boostr does not run
    tokenizer: Callable[[], Any] | None = None  # if it is stored inside the weights' file
    warning: str | None = None
    built: Decoder | None = None  # on the meta device, if listing the tensors needed the model
    mtp: ListedMtp | None = None

    @property
    def unread_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: stored.shape for name, stored in self.unread.items()}


def read_checkpoint(source: Source) -> Checkpoint:
    if source.gguf:
        from boostr.checkpoint.gguf.reading import read_gguf

        return read_gguf(source)
    if (path := source.find("config.json")) is None:
        raise source.missing("config.json")
    values = read_json(path)
    with reading(f"config.json in {source.name}"):  # before any weights are downloaded
        config = parse_config(values)
        given = config.source.get(quantization_config.KEY)
        settings = gptq_config.beside_config(source, given)
        groups = quantization_config.read_groups({quantization_config.KEY: given and settings})
    family = find_family(config.model_type)
    listed = list_weights(source, gptq_config.weights_name(settings))
    # A tool's own file is often copied along with weights that it does not describe.
    if not given and any(name.endswith(".qweight") for name in listed):
        with reading(f"{' or '.join(gptq_config.CONFIG_FILES)} in {source.name}"):
            groups = quantization_config.read_groups({quantization_config.KEY: settings})
    unread = {name: t for name, t in listed.items() if is_unused(name, family, config)}
    tensors = {name: t for name, t in listed.items() if name not in unread}
    tensors = respelled(with_saved_scales(source, upright(tensors, family)), family)
    kept = {key: value for key, value in config.source.items() if key != quantization_config.KEY}
    is_multimodal = values.get("model_type") != config.model_type and "text_config" in values
    return Checkpoint(
        source,
        replace(config, source=kept),  # from here on, each layer knows how it is quantised
        family,
        _recut(group_parts(tensors, groups, family.checkpoint_name("embed_tokens"))),
        generation_keys(config),
        values.get("model_type"),
        values if is_multimodal else None,
        tuple(filter(None, map(source.find, _PROCESSOR_FILES))) if is_multimodal else (),
        unread,
        mtp=_list_mtp(source, config, unread, groups),
    )


def _list_mtp(
    source: Source, config: Config, unread: Tensors, groups: list[Group]
) -> ListedMtp | None:
    if (mtp := MTP.get(config.model_type)) is None or not mtp.fits(config):
        return None
    names = mtp.stored_names(config)
    starts = tuple(names.values())
    spelled = {re.sub(r"^model\.(?=mtp\.)", "", name): t for name, t in unread.items()}
    own = {k: t for k, t in spelled.items() if k.startswith(starts) and not _MTP_COPIES.search(k)}
    files = tuple({stored.path: None for stored in own.values()})
    return ListedMtp(files, partial(_arrange_mtp, source, names, own, groups)) if own else None


def _arrange_mtp(
    source: Source, names: dict[str, str], tensors: Tensors, groups: list[Group], head: Decoder
) -> Checkpoint:
    by_key = {
        key: stored + key.removeprefix(own)
        for key in head.state_dict()
        for own, stored in names.items()
        if key.startswith(own)
    }
    family = Renamed(**vars(find_family(head.config.model_type)), by_key=by_key)
    return Checkpoint(source, head.config, family, group_parts(tensors, groups, ""), {})


def parse_config(values: dict[str, Any]) -> Config:
    if is_state_spaces(values):
        values = _from_state_spaces(Reader(values))
    config = read_config(values)
    check_types(generation_keys(config))
    config_dtype(config)
    return config


def generation_keys(config: Config) -> dict[str, Any]:
    return {key: value for key in GENERATION_KEYS if (value := config.source.get(key)) is not None}


def read_generation_config(*sources: Source) -> dict[str, Any] | None:
    """Return the generation_config.json of the first source that has one."""
    for source in sources:
        if path := source.find(GENERATION_CONFIG):
            values = read_json(path)
            with reading(path):
                check_types(values)
            return values
    return None


def config_dtype(config: Config) -> torch.dtype | None:
    for key in "dtype", "torch_dtype":
        if (name := config.source.get(key)) not in (None, "auto"):
            dtype = DTYPES.get(str(name).removeprefix("torch."))
            Reader(config.source).require(dtype, key, f"one of {', '.join(DTYPES)}")
            return dtype
    return None


def is_unused(name: str, family: Family, config: Config) -> bool:
    """Return whether a stored tensor belongs to a part that boostr does not run."""
    return family.is_unused(name) or config.is_unused(family.canonical_name(name) or "")


def upright(tensors: Tensors, family: Family) -> Tensors:
    """Present the weights that the family stores transposed as [..., outputs, inputs]."""
    return tensors | {
        name: TransposedTensor.of(stored)
        for name, stored in tensors.items()
        if family.is_transposed(name) and len(stored.shape) > 1 and stored.dtype in FLOATS
    }


def respelled(tensors: Tensors, family: Family) -> Tensors:
    """Rename tensors to the family's current spelling, and drop those that it does not load."""
    renamed = Tensors()
    for given, stored in tensors.items():
        if (name := family.canonical_name(given)) in renamed:
            raise CheckpointError(f"{stored.path} holds both {given} and {renamed[name].name}")
        if name is not None:
            renamed[name] = stored
    return renamed


def _recut(tensors: Tensors) -> Tensors:
    """Cut the convolutions of a DeltaNet's q, k and v to the widths of their projections.

    transformers joins OLMo Hybrid's three when it loads them, and saves them as equal thirds.
    """
    for name in [name for name in tensors if name.endswith(".q_conv1d.weight")]:
        layer = name.removesuffix("q_conv1d.weight")
        names = [f"{layer}{x}_{kind}.weight" for kind in ("conv1d", "proj") for x in "qkv"]
        if all(name in tensors and tensors[name].shape for name in names):
            parts, widths = [tensors[n] for n in names[:3]], [tensors[n].shape[0] for n in names]
            are_alike = len({(part.shape[1:], part.dtype) for part in parts}) == 1
            if are_alike and widths[:3] != widths[3:] and sum(widths[:3]) == sum(widths[3:]):
                cuts = torch.cat([part.read() for part in parts]).split(widths[3:])
                for key, part, cut in zip(names, parts, cuts, strict=False):
                    tensors[key] = replace(part, shape=tuple(cut.shape), values=cut)
    return tensors


def is_state_spaces(values: dict[str, Any]) -> bool:
    """Return whether this is the config of an original Mamba2 (state-spaces/mamba2-*)."""
    return "model_type" not in values and {"d_model", "n_layer", "ssm_cfg"} <= values.keys()


def _from_state_spaces(keys: Reader) -> dict[str, Any]:
    """Translate such a config to the keys of transformers."""
    ssm = keys.inside("ssm_cfg")
    ssm.require(ssm.values.get("layer") == "Mamba2", "layer", "'Mamba2'; boostr has no Mamba 1")
    hidden, vocabulary = keys.get("d_model", int), keys.get("vocab_size", int, 50277)
    expand, head_dim = ssm.get("expand", int, 2), ssm.get("headdim", int, 64)
    inner = expand * hidden
    ssm.require(inner % head_dim == 0, "headdim", f"a divisor of expand * d_model = {inner}")
    for reader, implemented in (
        (keys, dict(d_intermediate=0, attn_layer_idx=[], rms_norm=True)),
        (ssm, dict(d_ssm=inner, D_has_hdim=False, rmsnorm=True, norm_before_gate=False)),
    ):
        for key, value in implemented.items():
            is_implemented = reader.values.get(key) in (None, value)
            reader.require(is_implemented, key, f"{value}, the only value that boostr implements")
    return {
        "model_type": "mamba2",
        "vocab_size": vocabulary + -vocabulary % keys.get("pad_vocab_size_multiple", int, 8),
        "hidden_size": hidden,
        "num_hidden_layers": keys.get("n_layer", int),
        "tie_word_embeddings": keys.get("tie_embeddings", bool, True),
        "residual_in_fp32": keys.get("residual_in_fp32", bool, True),
        "expand": expand,
        "head_dim": head_dim,
        "num_heads": inner // head_dim,
        "n_groups": ssm.get("ngroups", int, 1),
        "state_size": ssm.get("d_state", int, 128),
        "conv_kernel": ssm.get("d_conv", int, 4),
        "chunk_size": ssm.get("chunk_size", int, 256),
        "use_bias": ssm.get("bias", bool, False),
        "use_conv_bias": ssm.get("conv_bias", bool, True),
        "time_step_limit": ssm.get("dt_limit", tuple[float, float], (0.0, math.inf)),
        # These models use GPT-NeoX's tokenizer, whose only special token is 0.
        **{f"{k}_token_id": keys.values.get(f"{k}_token_id", 0) for k in ("bos", "eos", "pad")},
    }
