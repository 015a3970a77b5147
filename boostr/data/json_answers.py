"""Tells an answer that is a JSON value from one that is messages, and writes it as text."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from boostr.data.messages import fields_of, is_message, looks_like_message


def is_json_answer(value: Any) -> bool:
    """Return whether this is an object or an array, and neither a message nor a list with one."""
    if isinstance(value, list | tuple):
        return not any(map(looks_like_message, value))
    is_part = isinstance(value, Mapping) and value.keys() == {"type", "text"}  # not a message
    return is_part or (is_message(value) and not looks_like_message(value))


@contextmanager
def hinting_at_json(answer: Any) -> Iterator[None]:
    """If an answer fails as messages, add to the error how to learn it as JSON."""
    try:
        yield
    except ValueError as error:
        if isinstance(answer, str | int | float):
            raise
        hint = "If the answer is JSON to learn, and not messages, give it as a string"
        raise ValueError(f"{error}. {hint}") from None


def json_text(value: Any, name: str) -> str:
    """Write one line, with a space after each comma and colon, and the keys in their order."""
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, default=_native)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"the row's {name} cannot be written as JSON: {error}") from None


def _native(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if is_message(value) and not isinstance(value, type):
        return dict(value) if isinstance(value, Mapping) else fields_of(value)
    raise TypeError(f"it holds {value!r:.60}")
