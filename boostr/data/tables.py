"""The rows of a CSV or TSV file, as spreadsheets save them and people type them."""

import csv
import itertools
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from boostr.data.text import suffix_of
from boostr.errors import DataError

SUFFIXES = (".csv", ".tsv")

_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\ud800"  # which no decoded text holds
_EXCELS_HINT = re.compile(r'"?sep=([^\w\s"]|\t)')
_lifting = threading.Lock()


class Cells(dict[str, str]):
    """A row of a table, where even a list can only be text."""


@dataclass(frozen=True)
class Header:
    above: int  # lines
    delimiter: str


def find_header(
    path: Path, lines: list[str], is_header: Callable[[Sequence[str]], bool]
) -> Header | None:
    """Among a file's first lines. Unless the suffix says that it is a table, prose has none."""
    suffix = suffix_of(path)
    hint = _EXCELS_HINT.match(lines[0]) if lines else None
    sure, buried = suffix in SUFFIXES or bool(hint), None
    for above, line in enumerate(lines):
        titles = [title for title in lines[bool(hint) : above] if not title.startswith("#")]
        for delimiter in sorted(hint[1] if hint else _DELIMITERS, key=line.count, reverse=True):
            if not (names := _cells(line, delimiter)) or not is_header(names):
                continue
            widths = [len(_cells(title, delimiter)) for title in titles]
            if not sure and _may_be_prose(lines[:above], line, delimiter):
                continue
            # Right under a line that has as many cells, it may be a row, and not the header.
            if widths and widths[-1] and max(widths) >= len(names):
                buried = buried or above + 1
            elif delimiter in line or hint:
                return Header(above, delimiter)
            else:  # one column, in which a spreadsheet quotes only its own locale's delimiter
                return Header(above, "\t" if suffix == ".tsv" else _NO_DELIMITER)
    if buried:
        raise DataError(
            f"{path} has no header at its top. If line {buried} is one, remove the lines above it"
        )
    return None


def read_table(path: Path, lines: Iterable[str], header: Header) -> Iterator[tuple[int, Cells]]:
    above, delimiter = header.above, header.delimiter
    lines = itertools.islice(lines, above, None)
    first = next(lines)
    spaced = f"{delimiter} " in first  # as typed by hand; else a leading space is the cell's own
    reader = csv.reader(
        itertools.chain([first], lines), delimiter=delimiter, strict=True, skipinitialspace=spaced
    )
    line = above + 1
    try:
        records = _unlimited(reader)
        names = next(records)
        while names and not names[-1].strip():
            names.pop()
        if repeated := [name for name, n in Counter(names).items() if name.strip() and n > 1]:
            raise DataError(f"{path}, line {line}: two columns are named {repeated[0]!r:.80}")
        line = above + reader.line_num + 1
        for cells in records:
            if any(map(str.strip, cells)) and cells[: len(names)] != names:
                if len(cells) < len(names) or any(map(str.strip, cells[len(names) :])):
                    raise csv.Error(f"{len(cells)} cells stand under {len(names)} columns")
                yield line, Cells(zip(names, cells, strict=False))
            line = above + reader.line_num + 1
    except csv.Error as error:
        fault = (
            str(error)
            .replace(f"'{_NO_DELIMITER}'", "the line's end is")
            .replace("'\t'", "a tab is")
        )
        held = "" if delimiter == _NO_DELIMITER else f"{delimiter!r}, "
        raise DataError(
            f"{path}, line {line}: {fault}. A cell that holds {held}a line break or a quote must "
            "be quoted, with its own quotes doubled"
        ) from None


def _unlimited(reader: Iterator[list[str]]) -> Iterator[list[str]]:
    """Cells may have any size. csv's limit is the process's, so it is lifted a row at a time."""
    while True:
        with _lifting:
            limit = csv.field_size_limit(2**31 - 1)
            try:
                cells = next(reader, None)
            finally:
                csv.field_size_limit(limit)
        if cells is None:
            return
        yield cells


def _cells(line: str, delimiter: str) -> list[str]:
    """Those that are not blank."""
    found = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in found if cell.strip()]


def _may_be_prose(above: list[str], line: str, delimiter: str) -> bool:
    if len(names := _cells(line, delimiter)) < 2 or delimiter == "|":
        return True
    worded = f"{delimiter} " in line and " " in "".join(names)
    return delimiter != "\t" and (worded or any(map(str.strip, above)))
