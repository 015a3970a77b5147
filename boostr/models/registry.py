"""Model families, found by `model_type`."""

import difflib
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar, get_type_hints

from boostr import plugins
from boostr.errors import CheckpointError
from boostr.models.config import Config, key_types
from boostr.models.decoder import Decoder
from boostr.models.gguf import Architecture
from boostr.models.multimodal import WRAPPERS

Build = TypeVar("Build", bound=Callable[[Any], Decoder])

_LLAMA_NAMES = {child: f"model.{child}" for child in ("embed_tokens", "layers", "norm")}
_OBSOLETE = {r".*rotary_emb\.inv_freq$": ""}  # old checkpoints store this, and nothing reads it
# A layer's experts as transformers holds them in memory, and as some families store them.
WHOLE_STACKS = "gate_up_proj", "down_proj"
_GUIDE = 'see "A family of your own" in docs/families.md'


@dataclass(frozen=True)
class Family:
    """A registered model type. `family` describes the fields."""

    config: type[Config]
    build: Callable[[Any], Decoder]
    architecture: str | None
    names: Mapping[str, str]
    spellings: Mapping[str, str | None]
    adapter_names: Mapping[str, str]
    transposed: tuple[str, ...]
    gguf: tuple[Architecture, ...]

    def checkpoint_name(self, name: str) -> str:
        """Return the checkpoint's name for a module, or for a key of the `state_dict`."""
        child, dot, rest = name.partition(".")
        for own, theirs in self.names.items():
            if own.startswith("."):
                rest = f"{rest}.".replace(f"{own}.", f"{theirs}.")[:-1]
        return self.names.get(child, child) + dot + rest

    def adapter_name(self, name: str) -> str:
        """Convert a checkpoint's name to the one in transformers' model, which peft uses."""
        for pattern, replacement in self.adapter_names.items():
            name = re.sub(pattern, replacement, name, count=1)
        return name

    def canonical_name(self, name: str) -> str | None:
        """Convert a stored name to `checkpoint_name`'s spelling, or to None if it is not loaded."""
        return self._respelled(name) or None

    def is_unused(self, name: str) -> bool:
        """Whether a stored tensor is of a part that boostr does not run, such as a vision tower."""
        return self._respelled(name) is None

    def inside(self, outer_type: str | None) -> "Family":
        """Return the family with its names in a multimodal model, if `outer_type` is one."""
        if (wrapper := WRAPPERS.get(outer_type or "")) is None:
            return self
        names = {"lm_head": "lm_head", **self.names}
        children = {own: wrapper.stored_name(n) for own, n in names.items() if own[0] != "."}
        prefix = {} if wrapper.opens_as_text else {r"^model\.": "model.language_model."}
        return replace(self, names=names | children, adapter_names={**self.adapter_names, **prefix})

    def is_transposed(self, name: str) -> bool:
        """Whether a checkpoint stores this float weight as [..., inputs, outputs]."""
        return any(re.search(pattern, name) for pattern in self.transposed)

    def _respelled(self, name: str) -> str | None:
        for pattern, replacement in self.spellings.items():
            if re.search(pattern, name):
                if replacement is None:
                    return None
                name = re.sub(pattern, replacement, name, count=1)
        return name


@dataclass(frozen=True)
class Renamed(Family):
    """A family whose checkpoint names are listed one by one, by the `state_dict`'s keys."""

    by_key: Mapping[str, str]

    def checkpoint_name(self, name: str) -> str:
        return self.by_key.get(name, name)


def expert_names(name: str, count: int) -> list[str]:
    """Return the stored names of a stack of experts: one for each, or its own if stored whole."""
    before, found, after = name.rpartition(".experts.")
    if not found or after in WHOLE_STACKS:
        return [name]
    return [f"{before}{found}{expert}.{after}" for expert in range(count)]


_families: dict[str, Family] = {}


def family(
    model_type: str,
    *,
    config: type[Config] | None = None,
    architecture: str | None = None,
    names: Mapping[str, str] | None = None,
    spellings: Mapping[str, str | None] | None = None,
    adapter_names: Mapping[str, str] | None = None,
    transposed: Iterable[str] = (),
    gguf: Architecture | Iterable[Architecture] = (),
) -> Callable[[Build], Build]:
    """Decorate a function that builds a Decoder from a config, to register it for `model_type`.

    A later registration replaces an earlier one. Raises TypeError for a config that cannot be read.

    Args:
        config: The Config subclass. By default, the annotation of the function's parameter.
        architecture: The name of the model's class in transformers, for the saved config.
        names: Checkpoint names that differ from Llama's, for a child of the decoder or, if both
            names start with a dot, for a path inside the blocks.
        spellings: Regular expressions for other names that files use, each with its replacement,
            or with None for tensors that are not loaded but are kept on saving. A name that is
            replaced by "" is dropped.
        adapter_names: The same kind of replacements, applied to names when an adapter is saved.
        transposed: Regular expressions for the weights that are stored as [..., inputs, outputs].
        gguf: How GGUF files store it, if llama.cpp has it. Of several, the first that fits is used.
    """
    if not isinstance(model_type, str):
        raise TypeError('family takes the model_type first: @boostr.family("my_model")')

    def register(build: Build) -> Build:
        parameter = next(iter(inspect.signature(build).parameters), "")
        kind = config or get_type_hints(build).get(parameter, Config)
        if not (isinstance(kind, type) and issubclass(kind, Config)):
            raise TypeError(f"a family's config must be a subclass of Config, not {kind!r}")
        key_types(kind)
        all_names = {**_LLAMA_NAMES, **(names or {})}
        renames = {**(spellings or {}), **_OBSOLETE}, dict(adapter_names or {}), tuple(transposed)
        forms = (gguf,) if isinstance(gguf, Architecture) else tuple(gguf)
        _families[model_type] = Family(kind, build, architecture, all_names, *renames, forms)
        return build

    return register


def read_config(values: Mapping[str, Any]) -> Config:
    """Read the contents of a config.json, or of a multimodal one's language model."""
    if isinstance(kind := values.get("model_type"), str) and kind in WRAPPERS.keys() - _families:
        values = WRAPPERS[kind].text_config(values)
    return find_family(values.get("model_type"), values).config.from_dict(values)


def find_family(model_type: object, values: Mapping[str, Any] | None = None) -> Family:
    """Look up a family, loading plugins if it is unknown.

    Raises CheckpointError if none has it. The error names the family that is nearest by its name
    or, failing that, by the keys of the config's `values`.
    """
    if isinstance(model_type, str):
        if model_type not in _families:
            plugins.load()
        if model_type in _families:
            return _families[model_type]
    known = sorted({*_families, *WRAPPERS})
    if model_type is None:
        raise CheckpointError(f"the config has no model_type; boostr supports {', '.join(known)}")
    alike = difflib.get_close_matches(str(model_type)[:100].lower(), known, 1, 0.7)
    raise CheckpointError(
        f"the config has model_type {model_type!r:.200}, which boostr does not have. The nearest "
        f"family is {alike[0] if alike else _nearest_by_keys(values or {})}. To add one, {_GUIDE}; "
        f"if you have, first import its module. boostr supports {', '.join(known)}"
    )


def gguf_architectures() -> list[tuple[str, Architecture]]:
    """Return each `model_type` with each of its architectures, the latest families first."""
    return [(name, form) for name, found in reversed(_families.items()) for form in found.gguf]


def _nearest_by_keys(values: Mapping[str, Any]) -> str:
    text = values.get("text_config")
    given = set(text if isinstance(text, dict) else values)

    def likeness(name: str) -> tuple[int, bool, int]:
        keys = key_types(_families[name].config).keys()
        return len(keys & given), name == "llama", -len(keys)

    return max(_families, key=likeness)
