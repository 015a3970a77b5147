"""Output. Text from a model, a file or a user is never markup, and carries no escape codes."""

import io
import json
import sys
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

_CONTROLS = {
    code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"
}


def prepare() -> None:
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):  # the locale may lack the model's characters
            stream.reconfigure(errors="backslashreplace")
    warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")


def show(text: str, end: str = "\n") -> None:
    print(text.translate(_CONTROLS), end=end, flush=True)


def note(text: str, end: str = "\n") -> None:
    print(text.translate(_CONTROLS), end=end, file=sys.stderr, flush=True)


def show_json(value: dict[str, Any]) -> None:
    """Strict JSON: a number that is not finite becomes null."""
    print(json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None)), flush=True)


def show_table(rows: Iterable[Sequence[object]]) -> None:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        show("  ".join(map(str.ljust, row, widths)).rstrip())
