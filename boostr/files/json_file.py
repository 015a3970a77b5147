"""JSON files of settings."""

import json
import math
from pathlib import Path
from typing import Any

from boostr.errors import CheckpointError

MAX_BYTES = 100_000_000  # the safetensors format's limit on a header; indexes are far smaller


def read_object(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            if path.stat().st_size > MAX_BYTES:
                raise CheckpointError(f"{path} is over {MAX_BYTES} bytes; it is not a JSON config")
            return parse_object(file.read(), str(path))
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error


def parse_object(content: bytes, what: str) -> dict[str, Any]:
    """Takes UTF-8 or UTF-16, with or without a byte order mark, and a bare `Infinity`."""
    refuse_lfs_pointer(content, what)
    try:
        value = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{what} is not valid JSON ({error}); mend or replace it") from error
    if not isinstance(value, dict):
        raise CheckpointError(f"{what} must hold a JSON object, not a {type(value).__name__}")
    return value


def write_object(path: Path, value: dict[str, Any]) -> None:
    """Strict JSON, with infinities spelled as transformers 5 spells them."""
    text = json.dumps(_strict(value), indent=2, sort_keys=True, allow_nan=False)
    path.write_text(text + "\n", encoding="utf-8")


def refuse_lfs_pointer(start: bytes, what: str) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{what} is a Git LFS pointer, not the file; run `git lfs pull`")


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return {"__float__": json.dumps(value)}
    return value
