"""Carries the tensors that boostr does not run, such as a vision tower's, into what it saves."""

import contextlib
import shutil
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from boostr.checkpoint.contents import Contents, read_folder
from boostr.checkpoint.source import Source
from boostr.checkpoint.stored import Stored
from boostr.errors import CheckpointError
from boostr.models import Decoder
from boostr.models.metadata import Unread

_PROCESSOR_FILES = "preprocessor_config.json", "processor_config.json", "chat_template.json"
_OUTER_KEYS = "dtype", "tie_word_embeddings", "quantization_config"


@dataclass(frozen=True)
class Carried:
    tensors: Mapping[str, Stored] = field(default_factory=dict)
    outer_config: Mapping[str, Any] | None = None
    source: Source | None = None

    @property
    def outer_type(self) -> str | None:
        """The `model_type` of the multimodal model that is written, if one is."""
        return str(self.outer_config["model_type"]) if self.outer_config else None

    def config_around(self, values: dict[str, Any]) -> dict[str, Any]:
        """The language model's config.json, inside the multimodal one's if there is one."""
        if not (outer := self.outer_config):
            return values
        dropped = *_OUTER_KEYS, "torch_dtype", "auto_map", "_name_or_path", "transformers_version"
        text = {
            k: v for k, v in values.items() if k not in ("architectures", "quantization_config")
        }
        shared = {key: values[key] for key in (*_OUTER_KEYS, "eos_token_id") if key in values}
        return {k: v for k, v in outer.items() if k not in dropped} | shared | {"text_config": text}

    def copy_processor(self, folder: Path) -> None:
        for name in _PROCESSOR_FILES if self.outer_config else ():
            if self.source and (path := self.source.find(name)):
                shutil.copyfile(path, folder / name)


def unread_in(source: Source, contents: Contents) -> Unread | None:
    if not (tensors := contents.list_unread()):
        return None
    for name in _PROCESSOR_FILES if contents.outer_config else ():
        source.find(name)  # which downloads it
    shapes = {name: stored.shape for name, stored in tensors.items()}
    return Unread([source.on_disk()], shapes, contents.outer_config)


def carried(model: Decoder, target: Path | None) -> Carried:
    """From the model's own checkpoint or, failing that, from one of its kind that it replaces."""
    unread = model.metadata.unread
    for source in unread.places if unread else ():
        with contextlib.suppress(CheckpointError, OSError):
            tensors = read_folder(source).list_unread()
            if unread and {name: stored.shape for name, stored in tensors.items()} == unread.shapes:
                return Carried(tensors, unread.outer_config, source)
    if target is not None:
        with contextlib.suppress(CheckpointError, OSError):
            contents = read_folder(source := Source(str(target), target))
            sizes = ((c.model_type, c.hidden_size) for c in (contents.config, model.config))
            if len(set(sizes)) == 1 and (tensors := contents.list_unread()):
                return Carried(tensors, contents.outer_config, source)
    if unread:  # refusing would lose the language model too
        warnings.warn(
            f"{unread.places[0].name} is gone, and with it {next(iter(unread.shapes))} and the "
            "other tensors that boostr does not run; only the language model is saved",
            stacklevel=2,
        )
    return Carried()


def note_copy(model: Decoder, folder: Path) -> None:
    """The source may be deleted later, as Trainer deletes its older checkpoints."""
    if model.metadata.unread and all(
        place.folder != folder.absolute() for place in model.metadata.unread.places
    ):
        model.metadata.unread.places.append(Source(str(folder), folder.absolute()))
