"""Tells JSONL, JSON, CSV, Parquet and plain text apart, and reads each one record at a time."""

import itertools
import json
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from boostr.data import frames, tables
from boostr.data.fields import json_error
from boostr.data.text import lines_of, read_pieces, suffix_of
from boostr.errors import DataError

Records = Iterator[tuple[int, Any]]  # each with the line that it starts on
IsRow = Callable[[Collection[str]], bool]  # whether these column names make a row

_JSON = (".jsonl", ".json", ".ndjson")
_TEXTS = (".txt", ".text", ".md", ".rst")
_START = 20  # the lines, or pieces of lines, that decide a file's format
_OBJECTS = re.compile(r'\s*(\[\s*)?\{\s*"')
_LIST_ROW = re.compile(r'\[\s*(\d|\{\s*"(role|content)")')  # ids or messages, not a list of rows
_NOT_SPACE = re.compile(r"\S")
_READ_AHEAD = 1 << 17  # characters of JSON to buffer at a time, at least
_LONGEST_TOKEN = 16  # characters; a keyword or an escape this near the buffer's end may be cut
_DECODER = json.JSONDecoder()


@dataclass(frozen=True)
class PlainText:
    """A whole file that has no records. Its pieces are read lazily, and only once."""

    pieces: Iterator[str]


def has_data_suffix(name: str, *, text: bool = True) -> bool:
    """Return whether this names a file of rows or, with `text`, a file of plain text."""
    suffixes = *_JSON, *tables.SUFFIXES, ".xlsx", ".arrow", *(_TEXTS if text else ())
    return suffix_of(Path(name)) in suffixes or frames.is_parquet(Path(name))


def read_records(path: Path, is_row: IsRow, *, lenient: bool = False) -> Records:
    """Return the file's rows, or a single `PlainText`.

    If the suffix does not give the format, the first lines do. With `lenient`, a broken line of
    JSONL is yielded as a `DataError`, and reading goes on.
    """
    if frames.is_parquet(path):
        return enumerate(frames.parquet_rows(path), 1)
    pieces = read_pieces(path)
    start = list(itertools.islice(pieces, _START))
    pieces, suffix = itertools.chain(start, pieces), suffix_of(path)
    lines = list(lines_of(start))
    first, *later = [line.strip() for line in lines if line.strip()] or [""]
    if suffix in (*_JSON, *tables.SUFFIXES) and first.startswith("```"):
        raise DataError(f"{path} starts with a Markdown code fence; remove both lines of ```")
    if suffix in _JSON or _OBJECTS.match("".join(start)):
        if _is_jsonl(first, bool(later), suffix):
            return _jsonl_rows(path, lines_of(pieces), lenient)
        return _JsonReader(path, pieces).rows(is_row)
    if header := tables.find_header(path, lines, is_row):
        return tables.read_table(path, lines_of(pieces), *header)
    if suffix in tables.SUFFIXES:
        if not any(map(str.strip, pieces)):
            return iter(())
        raise DataError(
            f"{path} has no header with known columns: it starts {first!r:.200}. Add one, such as "
            "prompt,completion, or name the columns to use, as with --prompt-column"
        )
    if suffix not in (*_TEXTS, "") or not path.is_file():  # a pipe's name says nothing
        message = f"{path} starts like neither JSON nor a table, so it is read as plain text"
        warnings.warn(message, stacklevel=2)
    return iter([(1, PlainText(pieces))])


def _is_jsonl(first_line: str, more_follow: bool, suffix: str) -> bool:
    if first_line.startswith("["):
        is_row = suffix != ".json" and bool(_LIST_ROW.match(first_line))
        return is_row or (more_follow and first_line.endswith("]"))
    unfinished = suffix == ".json" or first_line.endswith(("{", "["))
    return more_follow and (first_line.endswith("}") or not unfinished)


def _jsonl_rows(path: Path, lines: Iterable[str], lenient: bool) -> Records:
    for number, line in enumerate(lines, 1):
        if text := line.strip():
            try:
                value = json.loads(text.removesuffix(","))  # a line may be copied from an array
            except (ValueError, RecursionError) as error:
                value = _invalid(path, number, getattr(error, "colno", 1), json_error(error))
                if not lenient:
                    raise value from None
            yield number, value


def _invalid(path: Path, line: int, column: int, cause: str) -> DataError:
    return DataError(f"{path}, line {line}: this is not valid JSON (column {column}: {cause})")


class _JsonReader:
    """Steps through the outer array or object of a JSON file, and has `json` parse each row.

    On 100 MB of chats, `json.load` takes 440 MB of memory and this takes 2. pyarrow needs JSONL.
    """

    def __init__(self, path: Path, pieces: Iterator[str]) -> None:
        self._path, self._pieces = path, pieces
        self._text, self._at, self._line, self._column = "", 0, 1, 1

    def rows(self, is_row: IsRow) -> Records:
        """Yield the items of an array, of an array inside an object, or values in succession."""
        if self._take("["):
            yield from self._items("]")
        elif self._peek() == "{" and not is_row(self._keys_ahead()):
            yield from self._wrapped_rows(is_row)
        else:
            yield from self._items("")
        if self._peek():
            raise self._error("more follows the array")

    def _items(self, end: str) -> Records:
        """Yield values up to the character `end`, or to the end of the file if that is empty."""
        while not self._take(end):
            if not self._peek():
                raise self._error("the array is never closed")
            yield self._line, self._value()
            self._take(",")

    def _wrapped_rows(self, is_row: IsRow) -> Records:
        """Yield the rows of {"data": [...]}. An object without such an array is itself a row."""
        line, others, holder = self._line, dict[str, Any](), None
        self._take("{")
        while not self._take("}"):
            if not isinstance(key := self._value(), str) or not self._take(":"):
                raise self._error("an object needs a quoted name and a colon here")
            if not self._take("["):
                others[key] = self._value()
            else:
                first = list(itertools.islice(items := self._items("]"), 1))
                has_rows = any(isinstance(row, dict) and is_row(row) for _, row in first)
                if not has_rows or is_row([*others, key]):
                    others[key] = [item for _, item in itertools.chain(first, items)]
                elif holder is None:
                    holder = key
                    yield from itertools.chain(first, items)
                else:
                    raise DataError(f"{self._path} has rows in {holder!r} and in {key!r}; keep one")
            self._take(",")
        if holder is None:
            yield line, others
            self._take(",")
            yield from self._items("")
        elif is_row(others):
            raise DataError(f"{self._path} is one row, and also has rows in {holder!r}; keep one")

    def _keys_ahead(self) -> Collection[str]:
        """Return the next object's keys without consuming it, if it fits in the buffer."""
        self._read_more()
        try:
            return list(_DECODER.raw_decode(self._text, self._at)[0])
        except (ValueError, RecursionError):
            return []

    def _value(self) -> Any:
        self._peek()
        while True:  # until the buffer holds all of the value
            safe_end = len(self._text) - _LONGEST_TOKEN
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                if end <= safe_end or not self._read_more():
                    self._advance(end)
                    return value
            except (ValueError, RecursionError) as error:
                end = getattr(error, "pos", self._at)
                if not ((end > safe_end or "Unterminated" in str(error)) and self._read_more()):
                    self._advance(end)
                    raise self._error(json_error(error)) from None

    def _peek(self) -> str:
        """Skip white space, and return the next character, or "" at the end of the file."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._advance(len(self._text))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def _take(self, character: str) -> bool:
        if found := self._peek() == character:
            self._advance(self._at + len(character))
        return found

    def _advance(self, to: int) -> None:
        if (newline := self._text.rfind("\n", self._at, to)) >= 0:
            self._line += self._text.count("\n", self._at, to)
        self._column = to - newline if newline >= 0 else self._column + to - self._at
        self._at = to

    def _read_more(self) -> bool:
        """At least double the unread text, so that a long value is parsed only a few times."""
        more, wanted = [], max(len(self._text) - self._at, _READ_AHEAD)
        while wanted > 0 and (piece := next(self._pieces, None)) is not None:
            more.append(piece)
            wanted -= len(piece)
        if more:
            self._text, self._at = "".join([self._text[self._at :], *more]), 0
        return bool(more)

    def _error(self, cause: str) -> DataError:
        return _invalid(self._path, self._line, self._column, cause)
