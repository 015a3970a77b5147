"""Reads users' JSONL, JSON, CSV and plain text, a record at a time."""

import codecs
import csv
import io
import itertools
import json
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from boostr.errors import DataError

Records = Iterator[tuple[int, Any]]  # each with the line that it starts on
IsHeader = Callable[[Sequence[str]], bool]

_JSON, _TABLES = (".jsonl", ".json", ".ndjson"), (".csv", ".tsv")
_TEXTS = (".txt", ".text", ".md", ".rst", "", *_TABLES)
_DELIMITERS = ",\t;|"
_TITLE_LINES = 20  # that may stand above a table's header
_SPACE = re.compile(r"\s*")
_LIST_ROW = re.compile(
    r'\[\s*(\d|\{\s*"(role|content)")'
)  # ids or messages, and not a list of rows
_UNDECODED = re.compile("[\0\udc80-\udcff]")


class Cells(dict[str, str]):
    """A table's row, in which a list is still JSON text."""


class PlainText(str):
    """A whole file that has no records."""


def read_records(path: Path, is_header: IsHeader, *, lenient: bool = False) -> Records:
    """JSON values, `Cells`, or one `PlainText`. If `lenient`, a broken JSON line is a `DataError`.

    A file whose suffix says neither JSON nor table is taken for one if it starts like one.
    """
    lines = _lines(path)
    start = list(itertools.islice(lines, _TITLE_LINES))
    lines, suffix = itertools.chain(start, lines), path.suffix.lower()
    first, *later = [line.strip() for line in start if line.strip()] or [""]
    if first.startswith("version https://git-lfs"):
        raise DataError(f"{path} is a Git LFS pointer, not the file; run `git lfs pull`")
    if suffix in _JSON or re.match(r'(\[\s*)?\{\s*"', "".join(start).lstrip()):
        if first.startswith("["):
            by_line = first.endswith("]") and bool(later)
            by_line |= suffix != ".json" and bool(_LIST_ROW.match(first))
        else:
            by_line = first.endswith("}") or (suffix != ".json" and first != "{")
        return _json_lines(path, lines, lenient) if by_line else _json(path, "".join(lines))
    if header := _find_header(start, is_header, sure=suffix in _TABLES):
        return _table(path, lines, *header)
    if suffix in _TABLES and first:
        raise DataError(
            f"{path} has no header with known columns: it starts {first!r:.200}. Add one, such as "
            "prompt,completion, or name the columns to use"
        )
    if suffix not in _TEXTS:
        warnings.warn(
            f"{path} is neither JSON nor a table, so it is read as one text", stacklevel=2
        )
    return iter([(1, PlainText("".join(lines)))])


def _lines(path: Path) -> Iterator[str]:
    """Each ends in a plain newline, whichever the file has. No other character ends a line."""
    try:
        with path.open("rb") as raw:  # opened once, since it may be a pipe
            wide = raw.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            text = io.TextIOWrapper(raw, "utf-16" if wide else "utf-8-sig", "surrogateescape")
            for number, line in enumerate(text, 1):
                if _UNDECODED.search(line):
                    raise DataError(
                        f"{path}, line {number}: this is not UTF-8 text. Save the file as JSONL, "
                        "JSON, CSV or plain text, in UTF-8"
                    )
                yield line
    except UnicodeError as error:
        raise DataError(f"{path} is not valid UTF-16 ({error}); save it as UTF-8") from None
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from error


def _json_lines(path: Path, lines: Iterable[str], lenient: bool) -> Records:
    for number, line in enumerate(lines, 1):
        if text := line.strip().removeprefix("\ufeff"):  # joined files keep their marks
            try:
                value = json.loads(text)
            except (ValueError, RecursionError) as error:
                value = _not_json(path, number, error)
                if not lenient:
                    raise value from None
            yield number, value


def _json(path: Path, text: str) -> Records:
    """An array's items, or values one after another."""
    decoder, at = json.JSONDecoder(), _past_space(text, 0)
    in_array = text.startswith("[", at)
    at, line, counted = _past_space(text, at + in_array), 1, 0
    while at < len(text) and not (in_array and text[at] == "]"):
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            raise _not_json(path, getattr(error, "lineno", line), error) from None
        yield line, value
        at = _past_space(text, at)
        at = _past_space(text, at + text.startswith(",", at))
    if in_array and text[at:].strip() != "]":
        fault = "more follows the array" if at < len(text) else "the array is never closed"
        raise _not_json(path, text.count("\n", 0, at) + 1, ValueError(fault))


def _past_space(text: str, at: int) -> int:
    found = _SPACE.match(text, at)
    return found.end() if found else at


def _not_json(path: Path, line: int, error: Exception) -> DataError:
    if isinstance(error, json.JSONDecodeError):
        error = ValueError(f"{error.msg}: column {error.colno}")
    return DataError(f"{path}, line {line}: this is not valid JSON ({error}); mend or remove it")


def _find_header(lines: list[str], is_header: IsHeader, sure: bool) -> tuple[int, str] | None:
    """How many lines stand above it, and the delimiter. `sure` says that the file is a table."""

    def cells(line: str, delimiter: str) -> list[str]:
        found = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
        return [cell.strip() for cell in found if cell.strip()]

    for above, line in enumerate(lines):
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
            names = cells(line, delimiter)
            # A line above that has as many cells would make this one a row, and not the header.
            widest = max((len(cells(title, delimiter)) for title in lines[:above]), default=0)
            no_prose = delimiter == "\t" or (delimiter != "|" and " " not in "".join(names))
            likely = sure or (len(names) > 1 and not widest and no_prose)
            if likely and len(names) > widest and is_header(names):
                return above, delimiter
    return None


def _table(path: Path, lines: Iterable[str], above: int, delimiter: str) -> Records:
    csv.field_size_limit(2**31 - 1)  # the module has no such limit for one reader alone
    lines = itertools.islice(lines, above, None)
    header = next(lines)
    spaced = f"{delimiter} " in header  # as typed by hand; else a leading space is the cell's own
    reader = csv.reader(
        itertools.chain([header], lines), delimiter=delimiter, strict=True, skipinitialspace=spaced
    )
    line = above + 1
    try:
        names = next(reader)
        while not names[-1].strip():
            names.pop()
        if repeated := [name for name in names if name.strip() and names.count(name) > 1]:
            raise csv.Error(f"two columns are named {repeated[0]!r}")
        line = above + reader.line_num + 1
        for cells in reader:
            if any(map(str.strip, cells)) and cells[: len(names)] != names:
                if len(cells) < len(names) or any(map(str.strip, cells[len(names) :])):
                    raise csv.Error(f"{len(cells)} cells stand under {len(names)} columns")
                yield line, Cells(zip(names, cells, strict=False))
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{path}, line {line}: {error}. A cell that holds {delimiter!r}, a line break or a "
            "quote must be quoted, with its own quotes doubled"
        ) from None
