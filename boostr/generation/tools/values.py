"""Reads the values of a call's arguments, and finds the types that a schema allows for them."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

MAX_DEPTH = 64  # of nested values, so that nothing later runs out of stack

JSON = json.JSONDecoder(strict=False)  # models put real line breaks inside strings
_SPACE = re.compile(r"\s*")
_STRING = re.compile(r"""(?s)"[^"\\]*(?:\\.[^"\\]*)*"|'[^'\\]*(?:\\.[^'\\]*)*'""")
_ESCAPE = re.compile(r"(?s)\\(?:(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})|(.))")
_ESCAPED = dict(zip("ntrbf\\'\"", "\n\t\r\b\f\\'\"", strict=True))
_WORD = re.compile(r"[\w.+-]+")
_BARE_KEY = re.compile(r"[^:,{}\[\]]+")
_PYTHONS = {"True": "true", "False": "false", "None": "null"}
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}


def read_literal(text: str, at: int, quote: str = "", depth: int = 0) -> tuple[Any, int]:
    """Read a literal of JSON or Python, and return it and its end. Raises ValueError if bad.

    Keys need no quotes. A string may also stand between two of `quote`, with no escapes.
    """
    at = _skip(text, at)
    if quote and text.startswith(quote, at):
        end = text.index(quote, at := at + len(quote))
        return text[at:end], end + len(quote)
    if found := _STRING.match(text, at):
        return _unescaped(found[0]), found.end()
    if found := _WORD.match(text, at):
        return json.loads(_PYTHONS.get(found[0], found[0])), found.end()
    if not text.startswith(("[", "{"), at) or depth == MAX_DEPTH:
        raise ValueError("no value starts here")
    close, keys, items = "]" if text[at] == "[" else "}", list[str](), list[Any]()
    at = _skip(text, at + 1)
    while not text.startswith(close, at):
        if items:
            at = _skip(text, _past(",", text, at))
        if close == "}":
            if text.startswith(('"', "'", quote or '"'), at):
                key, at = read_literal(text, at, quote)
            elif found := _BARE_KEY.match(text, at):
                key, at = found[0].strip(), found.end()
            else:
                raise ValueError("no key starts here")
            keys.append(key)
            at = _past(":", text, _skip(text, at))
        item, at = read_literal(text, at, quote, depth + 1)
        items.append(item)
        at = _skip(text, at)
    return items if close == "]" else dict(zip(keys, items, strict=True)), at + 1


def typed(text: str, schemas: list[dict[str, Any]]) -> Any:
    """Return a value that was written as bare text, in a type that one of the schemas allows."""
    kinds = {schema.get("type") for schema in schemas}
    try:
        value, end = read_literal(text, 0)
    except ValueError:
        return text
    kind = type_of(value)
    fits = kind in kinds or (kind == "integer" and "number" in kinds)
    is_other = kind != "string" and (fits or "string" not in kinds)
    return value if is_other and not text[end:].strip() else text


def type_of(value: Any) -> str:
    return "null" if value is None else _TYPES.get(type(value), "object")


def branches(schema: Any, root: Any) -> list[dict[str, Any]]:
    """Return a schema's alternatives, each with one type or none. `root` is for its references."""
    return [*_branches(schema, root, set())]


def _branches(schema: Any, root: Any, followed: set[str]) -> Iterator[dict[str, Any]]:
    if not isinstance(schema, dict):
        yield from [{}] * (schema is not False)
        return
    key = next((k for k in ("$ref", "anyOf", "oneOf", "allOf", "const", "enum") if k in schema), "")
    rest, value = {k: v for k, v in schema.items() if k != key}, schema.get(key)
    listed = value if isinstance(value, list) else []
    if key in ("const", "enum"):
        for one in listed if key == "enum" else [value]:
            yield {"type": type_of(one), "const": one}
    elif not key:
        kinds = schema.get("type", "object" if "properties" in schema else None)
        for kind in kinds if isinstance(kinds, list) else [kinds]:
            yield schema | {"type": kind if isinstance(kind, str) else None}
    elif key == "$ref" and str(value) in followed:  # a cycle, or a repeat, adds no alternative
        return
    else:
        if key == "$ref":
            followed.add(str(value))
            listed = [_target(str(value), root)]
        elif key == "allOf":  # an approximation; a finished call is validated in full
            listed = [{k: v for one in listed if isinstance(one, dict) for k, v in one.items()}]
        for one in listed:
            yield from _branches(rest | one if isinstance(one, dict) else one, root, followed)


def _target(reference: str, root: Any) -> Any:
    for step in reference.split("/")[1:] if reference.startswith("#") else [""]:
        key = step.replace("~1", "/").replace("~0", "~")
        root = root.get(key) if isinstance(root, Mapping) else None
    return root


def check_plain(value: Any, depth: int = 0) -> None:
    """Raise ValueError for what JSON or UTF-8 cannot carry: NaN, infinity, a lone surrogate."""
    if depth > MAX_DEPTH:
        raise ValueError("the value is nested too deeply")
    if isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            check_plain(item, depth + 1)
    else:
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()


def _unescaped(literal: str) -> str:
    try:
        return str(JSON.decode(literal))
    except ValueError:
        return _ESCAPE.sub(
            lambda m: chr(min(int(m[1][1:], 16), 0x110000)) if m[1] else _ESCAPED.get(m[2], m[0]),
            literal[1:-1],
        )


def _skip(text: str, at: int) -> int:
    return found.end() if (found := _SPACE.match(text, at)) else at


def _past(mark: str, text: str, at: int) -> int:
    if not text.startswith(mark, at):
        raise ValueError(f"{mark} is missing")
    return at + 1
