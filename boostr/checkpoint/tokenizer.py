"""Find a checkpoint's tokenizer. transformers is imported only when the tokenizer is first used."""

import functools
import re
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from boostr.checkpoint.files import MAX_BYTES, MAX_VALUES, check_value_count, parse_json, read_bytes
from boostr.checkpoint.source import Source
from boostr.errors import CheckpointError

VOCABULARIES = "tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt"
_SETTINGS = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
_TEMPLATE, _TEMPLATES = "chat_template.jinja", "additional_chat_templates"
# A multimodal checkpoint may keep its chat template with the processor, and not the tokenizer.
_PROCESSOR_TEMPLATES = "chat_template.json", "processor_config.json"
TOKENIZER_FILES = *VOCABULARIES, *_SETTINGS, _TEMPLATE, _TEMPLATES, _PROCESSOR_TEMPLATES[0]
MAX_VOCABULARY_VALUES = 4 * MAX_VALUES  # the largest vocabularies have two million

Files = dict[str, bytes]
_loading = threading.Lock()  # transformers' lazy imports fail when two threads start them


class LazyTokenizer:
    """A function that builds a tokenizer on its first call, and then returns the same one.

    `light`, if given, builds a `LightTokenizer` that gives the same tokens.
    """

    def __init__(
        self,
        build: Callable[[], Any],
        files: Files | None = None,
        light: Callable[[], Any] | None = None,
    ) -> None:
        self._light = light
        self._build: Callable[[], Any] | None = build
        self._files = files or {}  # that it is built from, kept only until then
        self._tokenizer: Any = None
        self._added_ids: frozenset[int] | None = None

    def __call__(self) -> Any:
        with _loading:
            if self._build is not None:
                self._tokenizer = self._build()
                self._build, self._files, self._added_ids = None, {}, None
                self._light = None
        return self._tokenizer

    def lighten(self) -> None:
        """Build the light tokenizer instead, if there is one. It serves generation alone."""
        self._build = self._light or self._build

    def __eq__(self, other: object) -> bool:
        """Return whether neither has been built yet, and both have the same files."""
        return isinstance(other, LazyTokenizer) and {} != self._files == other._files

    __hash__ = object.__hash__

    @property
    def added_ids(self) -> frozenset[int] | None:
        """The ids of the tokens that may be special, if they are known without building it."""
        if self._added_ids is None:
            with suppress(KeyError, TypeError, CheckpointError):
                files = self._files
                core = parse_json(files["tokenizer.json"], "", MAX_VOCABULARY_VALUES)
                end = parse_json(files.get("tokenizer_config.json", b"{}"), "").get("eos_token")
                added = {token["content"]: token["id"] for token in core["added_tokens"]}
                if end is None or (end["content"] if isinstance(end, dict) else end) in added:
                    self._added_ids = frozenset(added.values())
        return self._added_ids


def find_tokenizer(*sources: Source) -> LazyTokenizer | None:
    """Use the first source with a vocabulary. Settings in earlier sources override its own.

    The files are read now, since by first use the folder may be gone or hold another model.
    """
    found = [_read_files(source) for source in sources]
    for number, own in enumerate(found):
        if own.keys() & VOCABULARIES:
            config = {name: text for name, text in found[-1].items() if name == "config.json"}
            earlier = {name: text for files in found[:number] for name, text in files.items()}
            files = config | own | earlier
            return LazyTokenizer(functools.partial(_load, sources[number].folder, files), files)
    return None


def is_failure(error: BaseException) -> bool:
    """Return whether tokenizers failed. Its panics are not even Exceptions, like Ctrl-C."""
    return isinstance(error, Exception) or type(error).__name__ == "PanicException"


def _read_files(source: Source) -> Files:
    vocabularies = VOCABULARIES[:1] if source.find(VOCABULARIES[0]) else VOCABULARIES
    files, size = {}, 0
    templates = _TEMPLATE, *source.list_files(_TEMPLATES), *_PROCESSOR_TEMPLATES
    for name in *vocabularies, *_SETTINGS, *templates, "config.json":
        if path := source.find(name):
            files[name] = read_bytes(path)
            if (size := size + len(files[name])) > MAX_BYTES:
                raise CheckpointError(f"{path} takes the tokenizer over {MAX_BYTES:,} bytes")
    return files


def _load(folder: Path, files: Files) -> Any:
    try:
        if _read_files(Source(str(folder), folder)) == files:
            return _from_pretrained(folder, files)
        with tempfile.TemporaryDirectory() as copy:
            for name, content in files.items():
                Path(copy, name).parent.mkdir(parents=True, exist_ok=True)
                Path(copy, name).write_bytes(content)
            return _from_pretrained(Path(copy), files)
    except BaseException as error:
        if not is_failure(error):
            raise
        kind = "" if isinstance(error, CheckpointError) else f"{type(error).__name__}: "
        raise CheckpointError(
            f"cannot load the tokenizer in {folder} ({kind}{error!s:.500}); replace its files, or "
            "name another source with tokenizer="
        ) from error


def _from_pretrained(folder: Path, files: Files) -> Any:
    from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedConfig

    in_json = {name: content for name, content in files.items() if name.endswith(".json")}
    vocabularies = {name: in_json.pop(name) for name in VOCABULARIES if name in in_json}
    processor = {name: in_json.pop(name) for name in _PROCESSOR_TEMPLATES if name in in_json}
    settings = {name: parse_json(content, name) for name, content in in_json.items()}
    for name, content in vocabularies.items():
        check_value_count(content, name, MAX_VOCABULARY_VALUES)
    # Pass a stand-in config, since transformers refuses some real ones that boostr can run.
    model_type, config = settings.get("config.json", {}).get("model_type", ""), PreTrainedConfig()
    config.model_type = model_type  # type: ignore[misc]
    names_class = settings.get("tokenizer_config.json", {}).get("tokenizer_class")
    if not names_class and model_type in CONFIG_MAPPING:
        config = CONFIG_MAPPING[model_type]()  # whose class then chooses the tokenizer's
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            folder, config=config, local_files_only=True, trust_remote_code=False
        )
    except Exception:
        for name, content in vocabularies.items():  # its errors do not say which file is at fault
            parse_json(content, name, MAX_VOCABULARY_VALUES)
        raise
    if "tokenizer.json" in files:
        tokenizer = _with_rules_of_file(tokenizer, folder, files["tokenizer.json"])
    origin = "tokenizer_config.json"
    for name, content in processor.items():
        if tokenizer.chat_template is None:
            origin, tokenizer.chat_template = name, parse_json(content, name).get("chat_template")
    if not isinstance(tokenizer.chat_template, str | dict | None):
        raise CheckpointError(f"the chat_template in {origin} is not text")
    tokenizer.decode(tokenizer.encode(""))  # some bad settings fail only here
    return tokenizer


def _with_rules_of_file(tokenizer: Any, folder: Path, content: bytes) -> Any:
    """Switch to transformers' generic class if this one splits text unlike tokenizer.json.

    Its model-specific classes keep only the vocabulary, but the model was trained with the file.
    """
    from tokenizers import Tokenizer
    from transformers import TokenizersBackend

    def rules(core: Any) -> object:
        steps = (step and step.__getstate__() for step in (core.normalizer, core.pre_tokenizer))
        options = (getattr(core.model, name, None) for name in ("byte_fallback", "ignore_merges"))
        return [re.sub(rb'"trim_offsets":\w+', b"", step or b"") for step in steps], [*options]

    if type(tokenizer) is TokenizersBackend or not isinstance(tokenizer, TokenizersBackend):
        return tokenizer
    if rules(Tokenizer.from_buffer(content)) == rules(tokenizer.backend_tokenizer):
        return tokenizer
    kept: dict[str, Any] = {**tokenizer.special_tokens_map, "padding_side": tokenizer.padding_side}
    return TokenizersBackend.from_pretrained(folder, local_files_only=True, **kept)
