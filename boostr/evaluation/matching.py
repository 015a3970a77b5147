"""Decides whether a model's answer is the same as the reference."""

import json
import unicodedata
from decimal import Decimal
from typing import Any


def as_json(text: str) -> Any:
    """Return the object or array that the text holds, in a form to compare, or else None."""
    if text.lstrip()[:1] not in ("{", "["):
        return None
    try:
        # Decimal keeps every digit of a long number.
        return _comparable(json.loads(text.strip(), parse_int=Decimal, parse_float=Decimal))
    except (ValueError, RecursionError, ArithmeticError):
        return None


def matches(answer: str, reference: str) -> bool:
    if (wanted := as_json(reference)) is not None:
        return bool(as_json(answer) == wanted)
    return _normal(answer) == _normal(reference)


def may_match(start: str, reference: str, is_json: bool) -> bool:
    """Return whether an answer that starts like this could still match."""
    start, reference = _normal(start), _normal(reference)
    return reference.startswith(start[:1] if is_json else start)


def _normal(text: str) -> str:
    # In the decomposed form, an accent that comes as a token of its own extends the same prefix.
    return unicodedata.normalize("NFD", text.strip())


def _comparable(value: Any) -> Any:
    if isinstance(value, dict):
        return {_comparable(key): _comparable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(_comparable, value)]
    if isinstance(value, bool | float):  # to Python, true equals 1, and NaN differs from itself
        return (repr(value),)
    return unicodedata.normalize("NFD", value) if isinstance(value, str) else value
