"""Reads a user's file as text, in pieces, so that neither the file nor a long line is held."""

import gzip
import io
import itertools
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from boostr.errors import DataError

PIECE = 1 << 14  # characters

_BAD_BYTE = re.compile("[\0\udc80-\udcff]")  # a NUL, or a byte that could not be decoded
_AS_TEXT = "save it as CSV UTF-8 or as plain text"
_AS_UTF8 = 'Save the file as UTF-8; in Excel, as "CSV UTF-8"'
_OTHER_FORMATS = {
    (b"PK\x03\x04",): f"a workbook, a Word document or a ZIP archive; {_AS_TEXT}, or unpack it",
    (b"\xd0\xcf\x11\xe0",): f"an Excel workbook or a Word document; {_AS_TEXT}",
    (b"{\\rtf",): "rich text; save it as plain text",
    (b"%PDF-",): "a PDF document; save it as plain text",
    (b"PAR1\x15",): "a Parquet file; give it a name that ends in .parquet",
    (b"ARROW1\0", b"\xff\xff\xff\xff"): "an Arrow file; save its rows as JSONL or CSV",
    (b"SQLite format 3\0",): "an SQLite database; save its rows as JSONL or CSV",
    (b"\x1f\x8b",): "compressed; unpack it, or give it a name that ends in .gz",
    (b"BZh91AY", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"): "compressed; unpack it first",
    (b"version https://git-lfs",): "a Git LFS pointer, not the file; run `git lfs pull`",
}


def read_pieces(path: Path) -> Iterator[str]:
    """Yield the text of a file, which may be gzipped, in the pieces that `decode` gives."""
    if os.path.isdir(path):
        raise DataError(f"{path} is a folder; name a file, or in Python a list of them")
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield from decode(file, str(path))
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise DataError(f"cannot read {path}: {cause}") from error


def suffix_of(path: Path) -> str:
    """Return the suffix in lower case, ignoring a final .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def decode(file: io.BufferedReader | gzip.GzipFile, name: str) -> Iterator[str]:
    """Yield the lines of a Unicode file, ending in "\\n". A long line comes in several pieces."""
    start, line, starts_line = file.peek(64), 1, True
    for signatures, what in _OTHER_FORMATS.items():
        if start.startswith(signatures):
            raise DataError(f"{name} is {what}")
    # This tells UTF-8, -16 and -32 apart by the first bytes. Code pages are refused, as chardet
    # and charset_normalizer guess them wrongly, and silently, for a third or more of short files.
    try:
        with io.TextIOWrapper(file, json.detect_encoding(start), "surrogateescape") as text:
            while piece := text.readline(PIECE):
                if found := _BAD_BYTE.search(piece):
                    byte = ord(found[0]) & 0xFF
                    cause = f"is not UTF-8 text (byte {byte:#x})" if byte else "holds a NUL byte"
                    raise DataError(f"{name}, line {line}: this {cause}. {_AS_UTF8}")
                # Concatenated files have a byte order mark where each of them began.
                yield piece.removeprefix("\ufeff") if starts_line else piece
                line += (starts_line := piece.endswith("\n"))
    except UnicodeError as error:
        raise DataError(f"{name} is not valid UTF-16 ({error}). {_AS_UTF8}") from None


def lines_of(pieces: Iterable[str]) -> Iterator[str]:
    """Join pieces into whole lines."""
    held: list[str] = []
    for piece in pieces:
        held.append(piece)
        if piece.endswith("\n"):
            line, held = "".join(held), []
            yield line
    if line := "".join(held):
        del held  # a file may be one vast line, which should not be in memory twice
        yield line


def unless_blank(pieces: Iterable[str]) -> Iterator[str] | None:
    """Return the same pieces, or None if they are all white space."""
    pieces, start = iter(pieces), []
    for piece in pieces:
        start.append(piece)
        if piece and not piece.isspace():
            return itertools.chain(start, pieces)
    return None
