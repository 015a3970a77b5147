"""Read the small files of a checkpoint, with limits so that a bad one cannot hang the process."""

import json
import math
import os
import re
from pathlib import Path
from typing import Any

from boostr.errors import CheckpointError

MAX_BYTES = 100_000_000  # for a file that is read whole; safetensors limits its header to this
MAX_NAME = 1024  # characters in the name of a tensor or a file
# A parsed JSON value takes up to 100 times its bytes, so values are counted before parsing.
MAX_VALUES = 4_000_000  # an index has two for each tensor, and the largest models have 200,000
MAX_CONFIG_VALUES = 1_000_000  # a config is also copied, and may list every module
MAX_DEPTH = 100  # leaves enough of Python's stack to copy the JSON and write it again
MAX_PATTERN = 100_000  # characters in a regular expression, once its repeats are expanded
MAX_MATCH_SECONDS = 1.0


def read_bytes(path: Path, count: int | None = None) -> bytes:
    """Return the whole file, or its first `count` bytes."""

    def opener(name: str, flags: int) -> int:
        """Open a pipe that has no writer as an empty file, where `open` would wait forever."""
        if not hasattr(os, "O_NONBLOCK"):
            return os.open(name, flags)
        os.set_blocking(descriptor := os.open(name, flags | os.O_NONBLOCK), True)
        return descriptor

    try:
        with open(path, "rb", opener=opener) as file:
            size = count or path.stat().st_size  # 0 for a pipe or a device
            if size <= MAX_BYTES and len(content := file.read(size or MAX_BYTES + 1)) <= MAX_BYTES:
                return content
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
    raise CheckpointError(f"{path} is over {MAX_BYTES:,} bytes, which is too large; replace it")


def read_json(path: Path, max_values: int = MAX_CONFIG_VALUES) -> dict[str, Any]:
    return parse_json(read_bytes(path), str(path), max_values)


def parse_json(content: bytes, name: str, max_values: int = MAX_VALUES) -> dict[str, Any]:
    """Parse a JSON object in UTF-8 or UTF-16. A bare `Infinity` is accepted."""
    refuse_lfs_pointer(content, name)
    check_value_count(content, name, max_values)
    too_deep = CheckpointError(f"{name} is nested over {MAX_DEPTH} deep; fix or replace it")
    try:
        value = json.loads(content)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        cause = error if content else "it is empty"
        raise CheckpointError(f"{name} is not valid JSON ({cause}); fix or replace it") from error
    if not isinstance(value, dict):
        raise CheckpointError(f"{name} must hold a JSON object, not a {type(value).__name__}")
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        inner = (outer.values() if isinstance(outer, dict) else outer for outer in level)
        level = [item for items in inner for item in items if type(item) in (dict, list)]
    if level:
        raise too_deep
    return value


def check_value_count(content: bytes, name: str, limit: int) -> None:
    """Count JSON's keys and values without parsing, by the punctuation that precedes each."""
    if len(content) > limit and sum(map(content.count, b"{[,:")) > limit:
        raise CheckpointError(f"{name} holds over {limit:,} keys and values; replace it")


def write_json(path: Path, value: dict[str, Any]) -> None:
    """Write strict JSON, with infinities spelled as transformers spells them."""
    strict = json.loads(json.dumps(value), parse_constant=lambda name: {"__float__": name})
    path.write_text(json.dumps(strict, indent=2, sort_keys=True) + "\n", encoding="utf-8")


class Pattern:
    """A regular expression from a config. `where` names its key, and `form` is put around it."""

    def __init__(self, text: str, where: str, form: str = "{}") -> None:
        import regex  # type: ignore[import-untyped]  # unlike re, it takes a timeout

        self._named = f"the pattern {text!r:.100} in {where}"
        # Compiling expands counted repeats. In a verbose pattern, spaces could hide a count.
        repeats = (int(n) or 1 for n in re.findall(r"\{0*(\d{1,9})", text[:MAX_PATTERN]))
        if len(text) * math.prod(repeats) > MAX_PATTERN or re.search(r"\(\?[a-z]{0,8}x", text):
            raise CheckpointError(f"{self._named} is too large")
        try:
            self._compiled = regex.compile(form.format(text), cache_pattern=False)
        except Exception as error:  # the parser raises more than regex.error
            raise CheckpointError(f"{self._named} is invalid: {error!s:.100}") from None

    def matches(self, name: str) -> bool:
        try:
            return self._compiled.match(name, timeout=MAX_MATCH_SECONDS) is not None
        except (TimeoutError, MemoryError):
            raise CheckpointError(f"{self._named} takes too long; list modules by name") from None


def check_name(name: str, where: object) -> str:
    if len(name) > MAX_NAME:
        raise CheckpointError(f"{where} has a name of over {MAX_NAME:,} characters: {name[:60]!r}")
    return name


def refuse_lfs_pointer(start: bytes, name: str) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{name} is a Git LFS pointer, not the file; run `git lfs pull`")


def damaged(path: Path, how: str) -> CheckpointError:
    return CheckpointError(f"{path} is damaged: {how}. Delete the file and download it again")


def truncated(path: Path, where: str) -> CheckpointError:
    return CheckpointError(f"{path} is truncated: it ends {where}. Delete it and download it again")
