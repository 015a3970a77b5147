"""Tokenizers, which transformers loads on first use."""

import threading
from pathlib import Path
from typing import Any

from boostr.errors import CheckpointError
from boostr.files.json_file import read_object
from boostr.files.source import Source

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt")
_SETTINGS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
_TEMPLATES = "additional_chat_templates"
TOKENIZER_FILES = (*_VOCABULARIES, *_SETTINGS, _TEMPLATES)

_loading = threading.Lock()  # transformers' lazy imports fail when two threads start them


class LazyTokenizer:
    """Call it for the tokenizer. Until then, transformers is not imported."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tokenizer: Any = None

    def __call__(self) -> Any:
        with _loading:
            if self._tokenizer is None:
                self._tokenizer = _load(self._folder)
        return self._tokenizer


def find_tokenizer(source: Source) -> LazyTokenizer | None:
    """Downloads the files now, so that a model that has been loaded once also works offline."""
    if not source.find(_VOCABULARIES[0]) and not [*filter(source.find, _VOCABULARIES[1:])]:
        return None
    for name in *_SETTINGS, *source.names(_TEMPLATES):
        source.find(name)
    return LazyTokenizer(source.folder)


def _load(folder: Path) -> Any:
    from transformers import AutoTokenizer, PreTrainedConfig

    # transformers would validate the whole config, and refuse some that boostr can run.
    config = folder / "config.json"
    values = read_object(config) if config.is_file() else {}
    stand_in = PreTrainedConfig()
    stand_in.model_type = values.get("model_type", "")  # type: ignore[misc]
    try:
        return AutoTokenizer.from_pretrained(
            folder, config=stand_in, local_files_only=True, trust_remote_code=False
        )
    except Exception as error:  # the tokenizers library raises bare Exceptions
        raise CheckpointError(
            f"cannot load the tokenizer in {folder} ({type(error).__name__}: {error}); replace its "
            "files, or name another source with tokenizer="
        ) from error
