"""What a checkpoint holds, before any of its weights are read."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from boostr.checkpoint import (
    matching,
    quantization_config,
    quantized,
    shards,
    state_spaces,
    widened,
)
from boostr.checkpoint.json_file import read_object
from boostr.checkpoint.source import Source
from boostr.checkpoint.stored import Stored
from boostr.errors import CheckpointError
from boostr.models.config import Config
from boostr.models.generation_config import GENERATION_KEYS, check_types
from boostr.models.reader import Reader, reading
from boostr.models.registry import Family, find_family

DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in matching.FLOATS}


@dataclass(frozen=True)
class Contents:
    """Of a folder, or of a GGUF file."""

    config: Config
    family: Family  # with the names that its tensors have
    list_tensors: Callable[[], dict[str, Stored]]  # which may have to download them
    generation: dict[str, Any]  # for want of a generation_config.json
    stated_type: str | None = None  # the `model_type` in its config.json
    tokenizer: Callable[[], Any] | None = None  # one that has no files of its own
    notice: str | None = None  # for the user
    list_unread: Callable[[], dict[str, Stored]] = dict  # those that the family does not run
    outer_config: dict[str, Any] | None = None  # a multimodal model's config.json


def read_contents(source: Source) -> Contents:
    if not source.gguf:
        return read_folder(source)
    from boostr.checkpoint.gguf.reading import read_gguf

    return read_gguf(source)


def read_folder(source: Source) -> Contents:
    if (path := source.find("config.json")) is None:
        source.refuse_ggufs()
        raise CheckpointError(f"{source.name} has no config.json; give a checkpoint's own folder")
    values = read_object(path)
    config = parse_config(values, f"config.json in {source.name}")
    family = find_family(config.model_type)

    listed = functools.cache(functools.partial(shards.list_tensors, source))

    def list_unread() -> dict[str, Stored]:
        return {name: stored for name, stored in listed().items() if family.passes_over(name)}

    def list_tensors() -> dict[str, Stored]:
        tensors = matching.respelled(widened.with_scales(source, listed()), family)
        groups = quantization_config.read_groups(config.source)
        return quantized.gathered(tensors, groups, [family.checkpoint_name("embed_tokens")])

    stated = values.get("model_type")
    outer = values if stated != config.model_type and "text_config" in values else None
    return Contents(
        config,
        family,
        list_tensors,
        generation_keys(config),
        stated,
        list_unread=list_unread,
        outer_config=outer,
    )


def parse_config(values: dict[str, Any], where: str) -> Config:
    """Also checks the keys that are read later, before any weights are fetched."""
    with reading(where):
        if state_spaces.is_original(values):
            values = state_spaces.translated(values)
        config = find_family(values.get("model_type")).config.from_dict(values)
        quantization_config.read_groups(config.source)
        check_types(generation_keys(config))
        stated_dtype(config)
    return config


def generation_keys(config: Config) -> dict[str, Any]:
    return {
        key: config.source[key] for key in GENERATION_KEYS if config.source.get(key) is not None
    }


def stated_dtype(config: Config) -> torch.dtype | None:
    for key in "dtype", "torch_dtype":
        if (stated := config.source.get(key)) not in (None, "auto"):
            if dtype := DTYPES.get(str(stated).removeprefix("torch.")):
                return dtype
            raise Reader(config.source).refuse(key, f"one of {', '.join(DTYPES)}")
    return None
