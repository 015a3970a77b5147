"""The tables in which a family says how GGUF files store it, and the parts that families share.

Nothing here reads a file or needs the gguf package. `checkpoint/gguf` applies the tables.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from boostr.models.gguf import ropes, settings, tensors
from boostr.models.gguf.settings import File, Setting
from boostr.models.gguf.tensors import Stored

__all__ = ["Architecture", "File", "Setting", "Stored", "ropes", "settings", "tensors"]


@dataclass(frozen=True)
class Architecture:
    """One of llama.cpp's architectures, as it applies to a family.

    Args:
        name: The value of `general.architecture`.
        tensors: GGUF's names by the model's, for a child of the decoder or, with a leading dot, for
            a path inside the blocks. A module's name also serves for its weight and its bias.
        settings: The metadata, apart from the vocabulary's size, the width and the depth.
        loads: Whether a file of this name is of this family. A function goes before a plain True.
        writes: Whether to write a model in this way, given its config.
        skips: Whether a model with this config does not run the file's tensor of this name.
        ties: Whether llama.cpp can use the embedding as the head. If not, a copy is written.
    """

    name: str
    tensors: Mapping[str, str | Stored]
    settings: Sequence[Setting]
    loads: bool | Callable[[File], bool] = True
    writes: bool | Callable[[Any], bool] = True
    skips: Callable[[Any, str], bool] = lambda config, name: False
    ties: bool | Callable[[Any], bool] = True


def holds(condition: bool | Callable[[Any], bool], subject: Any) -> bool:
    return condition(subject) if callable(condition) else condition
