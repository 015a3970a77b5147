"""Prints results and notes. Control characters are escaped, so text cannot drive the terminal."""

import io
import json
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

_CONTROLS = {
    code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"
}
_is_muted = False


def prepare() -> None:
    """Make the standard streams safe to write to, and show warnings as single lines."""
    # A file that is opened later would take a closed stream's descriptor, and get its output.
    if sys.stdout is None:
        reader, writer = os.pipe()
        os.close(reader)
        sys.stdout = _reopened(writer, 1)
    if sys.stderr is None:
        sys.stderr = _reopened(os.open(os.devnull, os.O_WRONLY), 2)
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):  # the locale may lack the model's characters
            stream.reconfigure(errors="backslashreplace")
    warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")


@contextmanager
def muted() -> Iterator[None]:
    """Print nothing in the block, since another rank prints the same."""
    global _is_muted
    _is_muted = True
    try:
        yield
    finally:
        _is_muted = False


def show(text: str, end: str = "\n") -> None:
    if not _is_muted:
        print(text.translate(_CONTROLS), end=end, flush=True)


def note(text: str, end: str = "\n") -> None:
    if _is_muted:
        return
    try:
        print(text.translate(_CONTROLS), end=end, file=sys.stderr, flush=True)
    except OSError:  # standard error is closed, which is no reason to stop
        discard(sys.stderr)


def discard(stream: TextIO) -> None:
    """Redirect a broken stream to the null device, or Python would fail to flush it at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _reopened(descriptor: int, number: int) -> TextIO:
    if descriptor != number:
        os.dup2(descriptor, number)
        os.close(descriptor)
    return open(number, "w", encoding="utf-8", closefd=False)


def show_json(value: dict[str, Any]) -> None:
    """Print strict JSON, in which NaN and infinity become null."""
    show(json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None)))


def show_table(rows: Iterable[Sequence[object]]) -> None:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        show("  ".join(map(str.ljust, row, widths)).rstrip())


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
