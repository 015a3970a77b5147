"""Model families, found by `model_type`."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, get_type_hints

from boostr import plugins
from boostr.errors import CheckpointError
from boostr.models.config import Config, key_types
from boostr.models.decoder import Decoder

Build = TypeVar("Build", bound=Callable[[Any], Decoder])

_LLAMA_NAMES = {
    "embed_tokens": "model.embed_tokens",
    "layers": "model.layers",
    "norm": "model.norm",
}
_STALE = "rotary_emb.inv_freq"  # which old checkpoints hold, and nothing reads
_EXPERTS = ".experts."


@dataclass(frozen=True)
class Family:
    config: type[Config]
    build: Callable[[Any], Decoder]
    architecture: str | None
    names: Mapping[str, str]
    spellings: Mapping[str, str | None]
    adapter_names: Mapping[str, str]

    def checkpoint_name(self, name: str) -> str:
        """The name on disk of a module, or of an entry in the decoder's `state_dict`."""
        child, dot, rest = name.partition(".")
        for own, theirs in self.names.items():
            if own.startswith("."):
                rest = f"{rest}.".replace(f"{own}.", f"{theirs}.")[:-1]
        return self.names.get(child, child) + dot + rest

    def adapter_name(self, name: str) -> str:
        """From a name on disk, the one that peft knows: transformers' in memory."""
        for pattern, replacement in self.adapter_names.items():
            name = re.sub(pattern, replacement, name, count=1)
        return name

    def respelled(self, name: str) -> str | None:
        """A stored tensor's name as `checkpoint_name` gives it, or None if it is not read."""
        for pattern, replacement in self.spellings.items():
            if re.search(pattern, name):
                if replacement is None:
                    return None
                name = re.sub(pattern, replacement, name, count=1)
        return None if name.endswith(_STALE) else name

    def passes_over(self, name: str) -> bool:
        """Whether a stored tensor belongs to a part that is not run, and is no stale table."""
        return self.respelled(name) is None and not name.endswith(_STALE)


def by_expert(name: str, count: int) -> list[str]:
    """From a stack's name on disk, that of each expert's matrix, or itself if it lies whole."""
    before, found, after = name.rpartition(_EXPERTS)
    return [f"{before}{found}{expert}.{after}" for expert in range(count)] if found else [name]


_families: dict[str, Family] = {}


def family(
    model_type: str,
    *,
    config: type[Config] | None = None,
    architecture: str | None = None,
    names: Mapping[str, str] | None = None,
    spellings: Mapping[str, str | None] | None = None,
    adapter_names: Mapping[str, str] | None = None,
) -> Callable[[Build], Build]:
    """Register a function that builds a Decoder from a config. The latest for a type wins.

    `config` is by default the class that its parameter is annotated with. `architecture` is the
    class in transformers. `names` gives the checkpoint's name for a child of the decoder where that
    is not Llama's or, if both start with a dot, for a path inside the blocks. `spellings` maps
    patterns in stored names to replacements, or to None for tensors that are not read.
    `adapter_names` does so for the names in an adapter that is written.
    """
    if not isinstance(model_type, str):
        raise TypeError('family takes the model_type first: @boostr.family("my_model")')

    def register(build: Build) -> Build:
        kind = config or _annotated_config(build)
        if not (isinstance(kind, type) and issubclass(kind, Config)):
            raise TypeError(f"a family's config must be a subclass of Config, not {kind!r}")
        key_types(kind)
        every = {**_LLAMA_NAMES, **(names or {})}
        _families[model_type] = Family(
            kind, build, architecture, every, dict(spellings or {}), dict(adapter_names or {})
        )
        return build

    return register


def find_family(model_type: object) -> Family:
    if isinstance(model_type, str):
        if model_type not in _families:
            plugins.load()
        if model_type in _families:
            return _families[model_type]
    found = "has no model_type" if model_type is None else f"has model_type {model_type!r:.200}"
    raise CheckpointError(
        f"the config {found}; boostr opens {', '.join(sorted(_families))}. For a family of your "
        "own, first import the module that registers it"
    )


def _annotated_config(build: Callable[[Any], Decoder]) -> Any:
    return get_type_hints(build).get(next(iter(inspect.signature(build).parameters), ""), Config)
