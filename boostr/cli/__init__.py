"""The `boostr` command: argument parsing and display only."""

import sys
from typing import NoReturn

from boostr.cli import ctrl_c, terminal
from boostr.errors import CheckpointError, DataError


def main() -> None:
    terminal.prepare()
    try:
        with ctrl_c.watched():
            from boostr.cli.app import app

            app(prog_name="boostr")
    except SystemExit as ending:
        terminal.note("", end="")  # which finds out whether standard error has been closed
        if not isinstance(ending.__context__, BrokenPipeError):
            raise
        _end_as_on_sigpipe()  # typer and rich turn that error into status 1
    except BrokenPipeError:
        _end_as_on_sigpipe()
    except (
        CheckpointError,
        DataError,
        ValueError,
        FloatingPointError,
        ImportError,
        MemoryError,
        OSError,
    ) as error:
        terminal.note(f"error: {error}")
        sys.exit(1)
    except RuntimeError as error:  # how torch reports a failed allocation
        if "can't allocate memory" not in str(error) and "out of memory" not in str(error):
            raise
        terminal.note(f"error: out of memory; try a smaller model, batch or length ({error})")
        sys.exit(1)


def _end_as_on_sigpipe() -> NoReturn:
    """The reader of standard output has seen enough."""
    terminal.discard(sys.stdout)
    sys.exit(141)
