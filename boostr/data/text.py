"""Turns the bytes of a user's file into text, a piece at a time."""

import codecs
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from boostr.errors import DataError

PIECE = 1 << 14  # characters

_UNDECODED = re.compile("[\0\udc80-\udcff]")
_EXPORT = "save its rows as JSONL or CSV"
_AS_TEXT = "save it as CSV UTF-8 or as plain text"
_NOT_TEXT = {
    (b"PK\x03\x04",): f"a workbook, a Word document or a ZIP archive; {_AS_TEXT}, or unpack it",
    (b"\xd0\xcf\x11\xe0",): f"an Excel workbook or a Word document; {_AS_TEXT}",
    (b"{\\rtf",): "rich text; save it as plain text",
    (b"%PDF-",): "a PDF document; save it as plain text",
    (b"PAR1\x15",): "a Parquet file; give it a name that ends in .parquet",
    (b"ARROW1\0", b"\xff\xff\xff\xff"): f"an Arrow file; {_EXPORT}",
    (b"SQLite format 3\0",): f"an SQLite database; {_EXPORT}",
    (b"\x1f\x8b",): "compressed; unpack it, or give it a name that ends in .gz",
    (b"BZh91AY", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"): "compressed; unpack it first",
    (b"version https://git-lfs",): "a Git LFS pointer, not the file; run `git lfs pull`",
}


def read_pieces(path: Path) -> Iterator[str]:
    """As `decode` gives them."""
    try:
        if path.is_dir():
            raise DataError(f"{path} is a folder; name a file, or in Python a list of them")
        # It is opened only once, since it may be a pipe.
        with gzip.open(path) if is_gzip(path) else path.open("rb") as file:
            yield from decode(file, str(path))
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise DataError(f"cannot read {path}: {cause}") from error


def is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def suffix_of(path: Path) -> str:
    """In lower case, and for a compressed file the one before .gz."""
    return (Path(path.stem) if is_gzip(path) else path).suffix.lower()


def decode(file: io.BufferedReader | gzip.GzipFile, name: str) -> Iterator[str]:
    """Lines, with a long one in several pieces. Each ends in "\\n", whichever the file has.

    No other character ends a line.
    """
    start, line, starts_line = file.peek(64), 1, True
    for signatures, what in _NOT_TEXT.items():
        if start.startswith(signatures):
            raise DataError(f"{name} is {what}")
    wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        with io.TextIOWrapper(file, "utf-16" if wide else "utf-8", "surrogateescape") as text:
            while piece := text.readline(PIECE):
                if found := _UNDECODED.search(piece):
                    raise DataError(f"{name}, line {line}: {_fault(found[0])}")
                yield (
                    piece.removeprefix("\ufeff") if starts_line else piece
                )  # joined files have many
                line += (starts_line := piece.endswith("\n"))
    except UnicodeError as error:
        raise DataError(f"{name} is not valid UTF-16 ({error}); save it as UTF-8") from None


def lines_of(pieces: Iterable[str]) -> Iterator[str]:
    held: list[str] = []
    for piece in pieces:
        held.append(piece)
        if piece.endswith("\n"):
            line, held = "".join(held), []
            yield line
    if line := "".join(held):
        del held
        yield line


def unless_blank(pieces: Iterable[str]) -> Iterator[str] | None:
    """The same pieces, or None if they are all white space."""
    pieces, start = iter(pieces), []
    for piece in pieces:
        start.append(piece)
        if piece and not piece.isspace():
            return itertools.chain(start, pieces)
    return None


def _fault(character: str) -> str:
    if character == "\0":
        return (
            "this holds a NUL, so it is binary, padded, or UTF-16 with no byte order mark. Save "
            "the file as text in UTF-8"
        )
    return (
        f"this is not UTF-8 text (byte {ord(character) - 0xDC00:#x}). Save the file as UTF-8; in "
        'Excel, as "CSV UTF-8"'
    )
