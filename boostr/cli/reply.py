"""Prints a reply as it comes: the answer to standard output, and reasoning to standard error."""

from collections.abc import Iterable, Iterator

from boostr.cli import terminal


def shown(pieces: Iterable[tuple[str, str]]) -> Iterator[str]:
    """Print each (reasoning, text) piece, and then yield its text."""
    is_line_open = False  # on standard error
    try:
        for thought, text in pieces:
            if thought:
                terminal.note(thought, end="")
                is_line_open = not thought.endswith("\n")
            if text:
                terminal.note("\n" * is_line_open, end="")
                terminal.show(text, end="")
                is_line_open = False
            yield text
    finally:
        terminal.note("\n" * is_line_open, end="")
