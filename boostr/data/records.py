"""Tells JSONL, JSON, tables, Parquet and plain text apart, and reads each a record at a time."""

import itertools
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from boostr.data import frames, tables
from boostr.data.json_rows import IsRow, Records, json_lines, json_values
from boostr.data.text import lines_of, read_pieces, suffix_of
from boostr.errors import DataError

_JSON = (".jsonl", ".json", ".ndjson")
_TEXTS = (".txt", ".text", ".md", ".rst", "")
_START = 20  # lines, or pieces of them, by which a file is judged
_OBJECTS = re.compile(r'\s*(\[\s*)?\{\s*"')
_LIST_ROW = re.compile(r'\[\s*(\d|\{\s*"(role|content)")')  # ids or messages, not a list of rows


@dataclass(frozen=True)
class PlainText:
    """A whole file that has no records. It is read as its pieces are taken, once."""

    pieces: Iterator[str]


def has_data_suffix(name: str, *, text: bool = True) -> bool:
    """Whether it ends as a file of rows does or, with `text`, a file of plain text."""
    suffixes = *_JSON, *tables.SUFFIXES, ".xlsx", ".arrow", *(filter(None, _TEXTS) if text else ())
    return suffix_of(Path(name)) in suffixes or frames.is_parquet(Path(name))


def read_records(path: Path, is_row: IsRow, *, lenient: bool = False) -> Records:
    """Rows, or one `PlainText`. If `lenient`, a broken JSON line is a `DataError`.

    A file whose suffix says neither JSON nor table is taken for one if it starts like one.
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
        if _has_a_row_a_line(first, bool(later), suffix):
            return json_lines(path, lines_of(pieces), lenient)
        return json_values(path, pieces, is_row)
    if header := tables.find_header(path, lines, is_row):
        return tables.read_table(path, lines_of(pieces), header)
    if suffix in tables.SUFFIXES:
        if not any(map(str.strip, pieces)):
            return iter(())
        raise DataError(
            f"{path} has no header with known columns: it starts {first!r:.200}. Add one, such as "
            "prompt,completion, or name the columns to use, as with --prompt-column"
        )
    if suffix not in _TEXTS or not path.is_file():  # a pipe has no suffix to say what was meant
        warnings.warn(
            f"{path} starts like neither JSON nor a table, so it is read as plain text",
            stacklevel=2,
        )
    return iter([(1, PlainText(pieces))])


def _has_a_row_a_line(first: str, more_follow: bool, suffix: str) -> bool:
    if first.startswith("["):
        is_row = suffix != ".json" and bool(_LIST_ROW.match(first))
        return is_row or (more_follow and first.endswith("]"))
    unfinished = suffix == ".json" or first.endswith(("{", "["))
    return more_follow and (first.endswith("}") or not unfinished)
