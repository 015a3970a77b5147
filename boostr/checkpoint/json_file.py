"""JSON files of settings."""

import json
import math
from pathlib import Path
from typing import Any

from boostr.checkpoint.bounded import read_whole
from boostr.errors import CheckpointError

# Parsed, a value takes up to a hundred times its bytes. An index has two for each tensor, a
# safetensors header twelve, and the largest models have some 200,000 tensors.
MAX_VALUES = 4_000_000
MAX_SETTINGS = 1_000_000  # in a config, which is also copied, and may list every module
MAX_DEPTH = 100  # which leaves room on Python's stack to copy it and to write it again


def read_object(path: Path, most: int = MAX_SETTINGS) -> dict[str, Any]:
    return parse_object(read_whole(path), str(path), most)


def parse_object(content: bytes, what: str, most: int = MAX_VALUES) -> dict[str, Any]:
    """Takes UTF-8 or UTF-16, with or without a byte order mark, and a bare `Infinity`."""
    refuse_lfs_pointer(content, what)
    check_count(content, what, most)
    too_deep = CheckpointError(f"{what} is nested over {MAX_DEPTH} deep; mend or replace it")
    try:
        value = json.loads(content)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        cause = error if content else "it is empty"
        raise CheckpointError(f"{what} is not valid JSON ({cause}); mend or replace it") from error
    if not isinstance(value, dict):
        raise CheckpointError(f"{what} must hold a JSON object, not a {type(value).__name__}")
    if _is_too_deep(value):
        raise too_deep
    return value


def check_count(content: bytes, what: str, most: int) -> None:
    """Before parsing, by the marks that come before each key and value."""
    if len(content) > most and sum(map(content.count, b"{[,:")) > most:
        raise CheckpointError(f"{what} holds over {most:,} keys and values; replace it")


def write_object(path: Path, value: dict[str, Any]) -> None:
    """Strict JSON, with infinities spelled as transformers 5 spells them."""
    text = json.dumps(_strict(value), indent=2, sort_keys=True, allow_nan=False)
    path.write_text(text + "\n", encoding="utf-8")


def refuse_lfs_pointer(start: bytes, what: str) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{what} is a Git LFS pointer, not the file; run `git lfs pull`")


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        inner = (outer.values() if isinstance(outer, dict) else outer for outer in level)
        level = [item for items in inner for item in items if type(item) in (dict, list)]
    return bool(level)


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return {"__float__": json.dumps(value)}
    return value
