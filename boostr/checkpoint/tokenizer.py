"""Tokenizers, which transformers loads on first use."""

import re
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from boostr.checkpoint.bounded import MAX_BYTES, read_whole
from boostr.checkpoint.json_file import MAX_VALUES, check_count, parse_object
from boostr.checkpoint.source import Source
from boostr.errors import CheckpointError

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt")
_SETTINGS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
_TEMPLATES = "additional_chat_templates"
TOKENIZER_FILES = (*_VOCABULARIES, *_SETTINGS, _TEMPLATES)
MAX_VOCABULARY_VALUES = 4 * MAX_VALUES  # the largest vocabularies have two million

_loading = threading.Lock()  # transformers' lazy imports fail when two threads start them


class LazyTokenizer:
    """Call it for the tokenizer. Until then, transformers is not imported.

    It holds the files' contents, since by then their folder may be gone, or another model's.
    """

    def __init__(self, folder: Path, files: dict[str, bytes]) -> None:
        self._folder, self._files = folder, files
        self._tokenizer: Any = None
        self._added: frozenset[int] | None = None

    def __call__(self) -> Any:
        with _loading:
            if self._tokenizer is None:
                with self._laid_out() as folder:
                    self._tokenizer = _load(folder, self._files, self._folder)
                self._files = {}
        return self._tokenizer

    def __eq__(self, other: object) -> bool:
        """Whether both are still unloaded, and have the same files."""
        return (
            isinstance(other, LazyTokenizer) and bool(self._files) and self._files == other._files
        )

    __hash__ = object.__hash__

    @property
    def added_ids(self) -> frozenset[int] | None:
        """Those of the tokens that may be special, if that is quicker to learn than by loading."""
        if self._tokenizer is None and self._added is None:
            with suppress(KeyError, TypeError, CheckpointError):
                files = self._files
                core = parse_object(files["tokenizer.json"], "", MAX_VOCABULARY_VALUES)
                end = parse_object(files.get("tokenizer_config.json", b"{}"), "").get("eos_token")
                added = {token["content"]: token["id"] for token in core["added_tokens"]}
                if end is None or (end["content"] if isinstance(end, dict) else end) in added:
                    self._added = frozenset(added.values())
        return self._added if self._tokenizer is None else None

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


def find_tokenizer(*sources: Source) -> LazyTokenizer | None:
    """From an adapter and then its base, say: the first with a vocabulary, under earlier settings.

    It downloads the files now, so that a model that has been loaded once also works offline.
    """
    found = [_contents(source) for source in sources]
    for number, files in enumerate(found):
        if files.keys() & _VOCABULARIES:
            config = {name: text for name, text in found[-1].items() if name == "config.json"}
            settings = {name: text for earlier in found[:number] for name, text in earlier.items()}
            return LazyTokenizer(sources[number].folder, config | files | settings)
    return None


def is_failure(error: BaseException) -> bool:
    """The tokenizers library raises bare Exceptions and, if it panics, what is not even that."""
    return isinstance(error, Exception) or type(error).__name__ == "PanicException"


def _contents(source: Source) -> dict[str, bytes]:
    vocabularies = _VOCABULARIES[:1] if source.find(_VOCABULARIES[0]) else _VOCABULARIES
    files, size = {}, 0
    for name in *vocabularies, *_SETTINGS, *source.names(_TEMPLATES), "config.json":
        if path := source.find(name):
            files[name] = read_whole(path)
            if (size := size + len(files[name])) > MAX_BYTES:
                raise CheckpointError(
                    f"{path} takes the tokenizer's files over {MAX_BYTES:,} bytes"
                )
    return files


def _load(folder: Path, files: dict[str, bytes], origin: Path) -> Any:
    """`files` are those in `folder`."""
    try:
        return _from_pretrained(folder, files)
    except BaseException as error:
        if not is_failure(error):
            raise
        kind = "" if isinstance(error, CheckpointError) else f"{type(error).__name__}: "
        raise CheckpointError(
            f"cannot load the tokenizer in {origin} ({kind}{error!s:.500}); replace its files, or "
            "name another source with tokenizer="
        ) from error


def _from_pretrained(folder: Path, files: dict[str, bytes]) -> Any:
    from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedConfig

    in_json = {name: content for name, content in files.items() if name.endswith(".json")}
    large = {name: in_json.pop(name) for name in _VOCABULARIES if name in in_json}
    settings = {name: parse_object(content, name) for name, content in in_json.items()}
    for name, content in large.items():
        check_count(content, name, MAX_VOCABULARY_VALUES)
    # transformers would validate the whole config, and refuse some that boostr can run.
    kind, stand_in = settings.get("config.json", {}).get("model_type", ""), PreTrainedConfig()
    stand_in.model_type = kind  # type: ignore[misc]
    if (
        not settings.get("tokenizer_config.json", {}).get("tokenizer_class")
        and kind in CONFIG_MAPPING
    ):
        stand_in = CONFIG_MAPPING[kind]()  # its class then chooses the tokenizer's, and its tokens
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            folder, config=stand_in, local_files_only=True, trust_remote_code=False
        )
    except Exception:
        for name, content in large.items():  # its errors do not say which file is at fault
            parse_object(content, name, MAX_VOCABULARY_VALUES)
        raise
    if "tokenizer.json" in files:
        tokenizer = _true_to_file(tokenizer, folder, files["tokenizer.json"])
    if not isinstance(tokenizer.chat_template, str | dict | None):
        raise CheckpointError("the chat_template in tokenizer_config.json is not text")
    tokenizer.decode(tokenizer.encode(""))  # some settings are first looked at here
    return tokenizer


def _true_to_file(tokenizer: Any, folder: Path, content: bytes) -> Any:
    """transformers' classes keep a file's vocabulary, but replace its rules with their own.

    The model was trained with the file's, so where the two differ, the generic class is used.
    """
    from tokenizers import Tokenizer
    from transformers import TokenizersBackend

    if type(tokenizer) is TokenizersBackend or not isinstance(tokenizer, TokenizersBackend):
        return tokenizer
    if _rules(Tokenizer.from_buffer(content)) == _rules(tokenizer.backend_tokenizer):
        return tokenizer
    defaults: dict[str, Any] = {
        **tokenizer.special_tokens_map,
        "padding_side": tokenizer.padding_side,
    }
    return TokenizersBackend.from_pretrained(folder, local_files_only=True, **defaults)


def _rules(core: Any) -> object:
    """All that decides the ids, but for the vocabulary."""
    steps = (step and step.__getstate__() for step in (core.normalizer, core.pre_tokenizer))
    options = (getattr(core.model, name, None) for name in ("byte_fallback", "ignore_merges"))
    return [re.sub(rb'"trim_offsets":\w+', b"", step or b"") for step in steps], [*options]
