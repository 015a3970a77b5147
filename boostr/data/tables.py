"""Reads CSV and TSV files, as spreadsheets save them and people type them."""

import csv
import itertools
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from boostr.data.text import suffix_of
from boostr.errors import DataError

SUFFIXES = (".csv", ".tsv")

_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\ud800"  # for a table of one column; decoded text never holds a surrogate
_SEP_LINE = re.compile(r'"?sep=([^\w\s"]|\t)')  # Excel's way to name the delimiter
_field_limit_lock = threading.Lock()


class Cells(dict[str, str]):
    """A row of a table. Every value is text, so a list in a cell has to be parsed as JSON."""


def find_header(
    path: Path, lines: list[str], is_header: Callable[[Sequence[str]], bool]
) -> tuple[int, str] | None:
    """Return the number of lines above the header and the delimiter, or None if there is none.

    This looks for known column names, since `csv.Sniffer` fails on titles and on single columns.
    """
    suffix = suffix_of(path)
    sep = _SEP_LINE.match(lines[0]) if lines else None
    ambiguous_line = None
    for above, line in enumerate(lines):
        titles = [title for title in lines[bool(sep) : above] if not title.startswith("#")]
        for delimiter in sorted(sep[1] if sep else _DELIMITERS, key=line.count, reverse=True):
            if not (names := _filled_cells(line, delimiter)) or not is_header(names):
                continue
            if not (sep or suffix in SUFFIXES) and _may_be_prose(lines[:above], line, delimiter):
                continue
            # Directly under a line with as many cells, this may be a row and not the header.
            widths = [len(_filled_cells(title, delimiter)) for title in titles]
            if widths and widths[-1] and max(widths) >= len(names):
                ambiguous_line = ambiguous_line or above + 1
            elif delimiter in line or sep:
                return above, delimiter
            else:  # In one column, a spreadsheet quotes only its own locale's delimiter.
                return above, "\t" if suffix == ".tsv" else _NO_DELIMITER
    if ambiguous_line:
        advice = f"If line {ambiguous_line} is one, remove the lines above it"
        raise DataError(f"{path} has no header at its top. {advice}")
    return None


def read_table(
    path: Path, lines: Iterable[str], above: int, delimiter: str
) -> Iterator[tuple[int, Cells]]:
    """Yield each row with its line number. Blank rows and repeated headers are skipped."""
    lines, line = itertools.islice(lines, above, None), above + 1
    header = next(lines)
    spaced = f"{delimiter} " in header  # typed by hand; otherwise a leading space is data
    reader = csv.reader(
        itertools.chain([header], lines), delimiter=delimiter, strict=True, skipinitialspace=spaced
    )
    try:
        names = _next_row(reader) or []
        while names and not names[-1].strip():
            names.pop()
        if repeated := [name for name, n in Counter(names).items() if name.strip() and n > 1]:
            raise DataError(f"{path}, line {line}: two columns are named {repeated[0]!r:.80}")
        line = above + reader.line_num + 1
        while (cells := _next_row(reader)) is not None:
            if any(map(str.strip, cells)) and cells[: len(names)] != names:
                if len(cells) < len(names) or any(map(str.strip, cells[len(names) :])):
                    raise csv.Error(f"the row has {len(cells)} cells, but the header {len(names)}")
                yield line, Cells(zip(names, cells, strict=False))
            line = above + reader.line_num + 1
    except csv.Error as error:
        cause = "text follows a closing quote" if "expected after" in str(error) else error
        raise DataError(
            f"{path}, line {line}: {cause}. A cell that holds the delimiter, a line break or a "
            "quote must be quoted, with its own quotes doubled"
        ) from None


def _next_row(reader: Iterator[list[str]]) -> list[str] | None:
    """Read a row with cells of any size. csv's limit is global, so it is restored each time."""
    with _field_limit_lock:
        limit = csv.field_size_limit(2**31 - 1)
        try:
            return next(reader, None)
        finally:
            csv.field_size_limit(limit)


def _filled_cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells if cell.strip()]


def _may_be_prose(above: list[str], line: str, delimiter: str) -> bool:
    """Return whether a line with known column names could just be a sentence, or Markdown."""
    if len(names := _filled_cells(line, delimiter)) < 2 or delimiter == "|":
        return True
    reads_as_sentence = f"{delimiter} " in line and " " in "".join(names)
    return delimiter != "\t" and (reads_as_sentence or any(map(str.strip, above)))
