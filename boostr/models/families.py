"""Model families, found by `model_type`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from boostr.errors import CheckpointError
from boostr.models.config import Config
from boostr.models.decoder import Decoder

Build = TypeVar("Build", bound=Callable[[Any], Decoder])


@dataclass(frozen=True)
class Family:
    config: type[Config]
    build: Callable[[Any], Decoder]
    architecture: str  # the class in transformers
    prefixes: Mapping[str, str]  # the checkpoint's name for each child of the decoder

    def checkpoint_name(self, name: str) -> str:
        """The name on disk of an entry in the decoder's `state_dict`."""
        child, dot, rest = name.partition(".")
        return self.prefixes.get(child, child) + dot + rest


_families: dict[str, Family] = {}


def family(
    model_type: str, *, config: type[Config], architecture: str, prefixes: Mapping[str, str]
) -> Callable[[Build], Build]:
    """Register the function that builds a decoder from this family's config."""

    def register(build: Build) -> Build:
        _families[model_type] = Family(config, build, architecture, prefixes)
        return build

    return register


def find_family(model_type: object) -> Family:
    if isinstance(model_type, str) and model_type in _families:
        return _families[model_type]
    found = "has no model_type" if model_type is None else f"has model_type {model_type!r:.200}"
    raise CheckpointError(f"the config {found}; boostr opens {', '.join(sorted(_families))}")
