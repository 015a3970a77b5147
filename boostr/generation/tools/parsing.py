"""Parses one tool call. White space around the fixed parts of the syntax may vary."""

import functools
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from boostr.generation.tools import values
from boostr.generation.tools.syntax import ID, TAG, CallSyntax

_ARGUMENT_KEYS = "arguments", "parameters"  # models mix these up


class Parsed(NamedTuple):
    name: str
    arguments: dict[str, Any]
    id: str | None  # if the model wrote one
    end: int  # where the call's text ends


class CallParser:
    """Parses calls to the tools in `schemas`, which maps each name to its parameters' schema."""

    def __init__(self, syntax: CallSyntax, schemas: Mapping[str, Any]) -> None:
        if syntax.object_keys:  # the whole object is read as JSON, so its keys may be in any order
            opening, separator = syntax.opening.rpartition("{")[0], syntax.separator
            separator = separator and separator.rpartition("{")[0]
            end = syntax.end.partition("}")[2]
            syntax = replace(syntax, opening=opening, separator=separator, end=end)
        self.syntax, self._schemas = syntax, schemas
        names = "|".join(map(re.escape, sorted(schemas, key=len, reverse=True)))
        self._names = re.compile(rf"\s*({names})(?![\w-])")

    def parse(self, text: str, lead: str) -> Parsed | None:
        """Return the call that follows `lead` at the start of the text, if it is whole and valid.

        More text after a whole call never changes the result.
        """
        cursor, syntax = _Cursor(text), self.syntax
        try:
            cursor.need(_pattern(lead))
            if syntax.object_keys:
                name, arguments = self._object(cursor, *syntax.object_keys)
            else:
                name = cursor.need(self._names)[1]
                arguments = self._arguments(cursor, self._schemas[name])
            if isinstance(arguments, str):  # encoded twice
                arguments = values.JSON.decode(arguments)
            values.check_plain(arguments)
        except (ValueError, RecursionError):
            return None
        is_valid = isinstance(arguments, dict) and isinstance(name, str) and name in self._schemas
        return Parsed(name, arguments, cursor.id, cursor.at) if is_valid else None

    def _object(self, cursor: "_Cursor", name_key: str, arguments_key: str) -> tuple[Any, Any]:
        call = cursor.json()
        cursor.need(_pattern(self.syntax.end))
        if not isinstance(call, dict):
            raise ValueError("the call is not an object")
        cursor.id = str(call.get("id", "")) or None
        given = [call.pop(key) for key in {arguments_key, *_ARGUMENT_KEYS} if key in call]
        # With nothing to open a call, {"name": ...} alone is more likely an answer.
        if not given and call.keys() == {name_key} and self.syntax.opening.strip():
            given = [{}]
        (arguments,) = given
        return call.get(name_key), arguments

    def _arguments(self, cursor: "_Cursor", schema: Any) -> Any:
        syntax, arguments = self.syntax, dict[str, Any]()
        if syntax.style == "json":
            cursor.need(_pattern(syntax.first_key))
            arguments = cursor.json()
            cursor.need(_pattern(syntax.end))
            return arguments
        if cursor.take(_pattern(syntax.empty)):
            return arguments
        cursor.need(_pattern(syntax.first_key))
        # A key ends where the text that leads to its value starts.
        key_pattern = re.compile(rf"[^<>{{}}(),\n{re.escape(syntax.around_other[0].strip()[0])}]+")
        while True:
            if (key := cursor.need(key_pattern)[0].strip()) in arguments:
                raise ValueError("a key is repeated")
            if syntax.style == "bare":
                arguments[key] = self._bare_value(cursor, _property(schema, key))
            else:
                cursor.need(_pattern(syntax.around_other[0]))
                quote = syntax.around_string[1] * (syntax.style == "quoted")
                arguments[key], cursor.at = values.read_literal(cursor.text, cursor.at, quote)
            if cursor.take(_pattern(syntax.end)):
                return arguments
            cursor.need(_pattern(syntax.next_key))

    def _bare_value(self, cursor: "_Cursor", schemas: list[dict[str, Any]]) -> Any:
        """Read up to the first closing tag that another key, or the call's end, follows."""
        syntax = self.syntax
        (before_string, after), before_other = syntax.around_string, syntax.around_other[0]
        is_marked = before_string != before_other  # DeepSeek V3.2 says which values are strings
        if is_string := is_marked and cursor.take(_pattern(before_string)):
            before = before_string
        else:
            cursor.need(_pattern(before := before_other))
        following = "|".join(_pattern(part).pattern for part in (syntax.next_key, syntax.end))
        closing = re.compile(f"{re.escape(after.strip())}(?={following})")
        if not (found := closing.search(cursor.text, cursor.at)):
            raise ValueError("the value has no end")
        text, cursor.at = cursor.text[cursor.at : found.start()], found.end()
        if syntax.forbidden[0] in text:
            raise ValueError("the value was not closed before the next key")
        text = text.removeprefix(before[len(before.rstrip()) :])
        text = text.removesuffix(after[: -len(after.lstrip())])
        return text if is_string else values.typed(text, [] if is_marked else schemas)


class _Cursor:
    def __init__(self, text: str) -> None:
        self.text, self.at = text, 0
        self.id: str | None = None

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.text, self.at):
            self.at, self.id = found.end(), found.groupdict().get("id") or self.id
        return found

    def need(self, pattern: re.Pattern[str]) -> re.Match[str]:
        if found := self.take(pattern):
            return found
        raise ValueError(f"{pattern.pattern} is missing")

    def json(self) -> Any:
        self.need(re.compile(r"\s*"))
        value, self.at = values.JSON.raw_decode(self.text, self.at)
        return value


def _property(schema: Any, key: str) -> list[dict[str, Any]]:
    """Return the alternatives that a tool's schema has for the value of one key."""
    found = []
    for branch in values.branches(schema, schema):
        listed = branch.get("properties")
        other = branch.get("additionalProperties", True)
        found += values.branches(
            listed.get(key, other) if isinstance(listed, dict) else other, schema
        )
    return found


@functools.lru_cache(maxsize=256)
def _pattern(text: str) -> re.Pattern[str]:
    """Match a fixed part of a syntax. An id may be missing, together with its tag."""
    if found := re.search(f"({TAG.pattern})?{ID}", text):
        before, tag, after = map(
            _pattern, (text[: found.start()], found[1] or "", text[found.end() :])
        )
        return re.compile(rf"{before.pattern}(?:{tag.pattern}\s*(?P<id>[\w-]+))?{after.pattern}")
    return re.compile("".join(rf"\s*{re.escape(part)}" for part in re.findall(r"\w+|\S", text)))
