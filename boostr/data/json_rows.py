"""The rows of a JSON or JSONL file, each with its line, holding only one at a time."""

import itertools
import json
import re
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

from boostr.data.json_faults import json_fault
from boostr.errors import DataError

Records = Iterator[tuple[int, Any]]  # each with the line that it starts on
IsRow = Callable[[Collection[str]], bool]  # whether a row may have these columns

_AHEAD = 1 << 17  # characters read at a time, at least
_TOKEN = 16  # characters, more than in a keyword or an escape, which a read may cut in two
_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder()


def json_lines(path: Path, lines: Iterable[str], lenient: bool) -> Records:
    """If `lenient`, a broken line comes as a `DataError`."""
    for number, line in enumerate(lines, 1):
        if text := line.strip():
            try:
                value = json.loads(text.removesuffix(","))  # as cut from an array
            except (ValueError, RecursionError) as error:
                value = _not_json(path, number, json_fault(error), getattr(error, "colno", None))
                if not lenient:
                    raise value from None
            yield number, value


def json_values(path: Path, pieces: Iterator[str], is_row: IsRow) -> Records:
    """An array's items, those of an array in an object, or values one after another."""
    cursor = _Cursor(path, pieces)
    if cursor.take("["):
        yield from _items(cursor)
    elif cursor.peek() == "{" and not is_row(cursor.short_object()):
        if not (yield from _members(cursor, is_row)):
            yield from _values(cursor)
    else:
        yield from _values(cursor)
    if cursor.peek():
        raise cursor.fault("more follows the array")


def _values(cursor: "_Cursor") -> Records:
    cursor.take(",")
    while cursor.peek():
        yield cursor.line, cursor.value()
        cursor.take(",")


def _items(cursor: "_Cursor") -> Records:
    while not cursor.take("]"):
        if not cursor.peek():
            raise cursor.fault("the array is never closed")
        yield cursor.line, cursor.value()
        cursor.take(",")


def _members(cursor: "_Cursor", is_row: IsRow) -> Generator[tuple[int, Any], None, bool]:
    """The rows in an object such as {"data": [...]}, and then True; or else the object itself."""
    line, others, holder = cursor.line, dict[str, Any](), None
    cursor.take("{")
    while not cursor.take("}"):
        if not isinstance(name := cursor.value(), str) or not cursor.take(":"):
            raise cursor.fault("an object needs a quoted name and a colon here")
        if not cursor.take("["):
            others[name] = cursor.value()
        else:
            first = list(itertools.islice(items := _items(cursor), 1))
            fits = any(isinstance(row, dict) and is_row(row) for _, row in first)
            if not fits or is_row([*others, name]):
                others[name] = [item for _, item in itertools.chain(first, items)]
            elif holder is None:
                holder = name
                yield from itertools.chain(first, items)
            else:
                raise DataError(f"{cursor.path} has rows in {holder!r} and in {name!r}; keep one")
        cursor.take(",")
    if holder is None:
        yield line, others
    elif is_row(others):
        raise DataError(f"{cursor.path} is one row, and also has rows in {holder!r}; keep one")
    return holder is not None


class _Cursor:
    """A place in JSON text. What lies behind it is let go."""

    def __init__(self, path: Path, pieces: Iterator[str]) -> None:
        self.path, self.line = path, 1
        self._pieces, self._text, self._at = pieces, "", 0
        self._column = 0  # characters of `_text`'s first line that were let go

    def peek(self) -> str:
        """Moves to the next character that is not white space, and gives it; at the end, ""."""
        while True:
            found = _SPACE.match(self._text, self._at)
            self._move(found.end() if found else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self._at += 1
        return found

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut = error.pos > len(self._text) - _TOKEN or error.msg.startswith("Unterminated")
                if not (cut and self._read_more()):
                    self._move(error.pos)
                    raise self.fault(json_fault(error)) from None
            except (ValueError, RecursionError) as error:
                raise self.fault(json_fault(error)) from None
            else:
                if end <= len(self._text) - _TOKEN or not self._read_more():
                    self._move(end)
                    return value

    def short_object(self) -> Collection[str]:
        """The names in the object here, if it is short enough to hold. It does not move."""
        self._read_more()
        try:
            return list(_DECODER.raw_decode(self._text, self._at)[0])
        except (ValueError, RecursionError):
            return []

    def fault(self, cause: str) -> DataError:
        return _not_json(self.path, self.line, cause, self._columns_before() + 1)

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _columns_before(self) -> int:
        newline = self._text.rfind("\n", 0, self._at)
        return self._at + self._column if newline < 0 else self._at - newline - 1

    def _read_more(self) -> bool:
        """At least doubles what lies ahead, so that a long value is parsed only a few times."""
        more, wanted = [], max(len(self._text) - self._at, _AHEAD)
        while wanted > 0 and (piece := next(self._pieces, None)) is not None:
            more.append(piece)
            wanted -= len(piece)
        if more:
            self._column = self._columns_before()
            self._text, self._at = "".join([self._text[self._at :], *more]), 0
        return bool(more)


def _not_json(path: Path, line: int, cause: str, column: int | None) -> DataError:
    place = f"column {column}: " if column else ""
    return DataError(f"{path}, line {line}: this is not valid JSON ({place}{cause}); mend it")
