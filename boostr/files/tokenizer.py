"""Tokenizers, which transformers loads on first use."""

import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
    """Call it for the tokenizer. Until then, transformers is not imported.

    It holds the files' contents, since by then their folder may be gone, or another model's.
    """

    def __init__(self, folder: Path, files: dict[str, bytes]) -> None:
        self._folder, self._files = folder, files
        self._tokenizer: Any = None

    def __call__(self) -> Any:
        with _loading:
            if self._tokenizer is None:
                with self._laid_out() as folder:
                    self._tokenizer = _load(folder, self._folder)
                self._files = {}
        return self._tokenizer

    @contextmanager
    def _laid_out(self) -> Iterator[Path]:
        if _contents(Source(str(self._folder), self._folder)) == self._files:
            yield self._folder
            return
        with tempfile.TemporaryDirectory() as folder:
            for name, content in self._files.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(content)
            yield Path(folder)


class DeferredTokenizer:
    """As `LazyTokenizer`, for one that a function builds."""

    def __init__(self, build: Callable[[], Any]) -> None:
        self._build: Callable[[], Any] | None = build
        self._tokenizer: Any = None

    def __call__(self) -> Any:
        with _loading:
            if self._build is not None:
                self._tokenizer, self._build = self._build(), None
        return self._tokenizer


def find_tokenizer(source: Source) -> LazyTokenizer | None:
    """Downloads the files now, so that a model that has been loaded once also works offline."""
    files = _contents(source)
    return LazyTokenizer(source.folder, files) if files.keys() & _VOCABULARIES else None


def _contents(source: Source) -> dict[str, bytes]:
    vocabularies = _VOCABULARIES[:1] if source.find(_VOCABULARIES[0]) else _VOCABULARIES
    names = *vocabularies, *_SETTINGS, *source.names(_TEMPLATES), "config.json"
    try:
        return {name: path.read_bytes() for name in names if (path := source.find(name))}
    except OSError as error:
        raise CheckpointError(f"cannot read the tokenizer of {source.name}: {error}") from error


def _load(folder: Path, origin: Path) -> Any:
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
            f"cannot load the tokenizer in {origin} ({type(error).__name__}: {error}); replace its "
            "files, or name another source with tokenizer="
        ) from error
