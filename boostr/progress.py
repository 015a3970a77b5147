"""Shows long work on standard error: a bar on a terminal, and a line now and then elsewhere."""

import sys
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import track

T = TypeVar("T")

SECONDS_A_LINE = 10


def on_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def plain_console() -> Console:
    """Standard error, with no text taken for markup."""
    return Console(stderr=True, markup=False, highlight=False)


def tracked(items: Sequence[T], description: str, shown: bool | None) -> Iterator[T]:
    """`shown=None` shows it only on a terminal."""
    console, printed = plain_console(), time.monotonic()
    if shown is not False and on_terminal():
        yield from track(items, description, console=console)
        return
    for done, item in enumerate(items, 1):
        yield item
        if shown and (done == len(items) or time.monotonic() > printed + SECONDS_A_LINE):
            console.print(f"{description}: {done}/{len(items)}")
            printed = time.monotonic()
