"""Shows progress on standard error: a bar on a terminal, and an occasional line elsewhere."""

import contextlib
import sys
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, TextIO, TypeVar, cast

if TYPE_CHECKING:  # rich is imported on first use, since loading and generating do not need it
    from rich.console import Console

T = TypeVar("T")

SECONDS_A_LINE = 10


class StandardError:
    """Standard error with write errors ignored, so that work goes on if the stream is closed."""

    def __init__(self) -> None:
        # While a bar is shown, rich puts a proxy there that leads back to its console.
        self._stream: Any = getattr(sys.stderr, "rich_proxied_file", sys.stderr)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError, ValueError, AttributeError):  # broken, closed, or None
            self._stream.write(text)
            self._stream.flush()
        return len(text)

    def flush(self) -> None:
        """Do nothing, since `write` flushes."""

    def isatty(self) -> bool:
        return self._stream is not None and not self._stream.closed and self._stream.isatty()


def on_terminal() -> bool:
    return StandardError().isatty()


def plain_console() -> "Console":
    """Return a console on standard error that never interprets text as markup."""
    from rich.console import Console

    return Console(file=cast(TextIO, StandardError()), markup=False, highlight=False)


def tracked(items: Sequence[T], description: str, shown: bool | None) -> Iterator[T]:
    """Yield the items while showing progress. `shown=None` shows it only on a terminal."""
    console, printed = plain_console(), time.monotonic()
    if shown is not False and on_terminal():
        from rich.progress import track

        yield from track(items, description, console=console)
        return
    for done, item in enumerate(items, 1):
        yield item
        if shown and (done == len(items) or time.monotonic() > printed + SECONDS_A_LINE):
            console.print(f"{description}: {done}/{len(items)}")
            printed = time.monotonic()
