"""The `boostr` command: argument parsing and display only."""

import sys
from typing import NoReturn

from boostr.cli import ctrl_c, terminal
from boostr.errors import CheckpointError, DataError, RankError

# These are shown as a message alone. Any other exception is a bug, and keeps its traceback.
_USER_ERRORS = CheckpointError, DataError, ValueError, FloatingPointError
_SYSTEM_ERRORS = ImportError, MemoryError, OSError, RankError


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    terminal.prepare()
    try:
        with ctrl_c.watched():
            from boostr.cli.app import app

            app(prog_name="boostr")
    except SystemExit as ending:
        terminal.note("", end="")  # if standard error is closed, this discards what it holds
        if not isinstance(ending.__context__, BrokenPipeError):
            raise
        _end_as_on_sigpipe()  # typer and rich turn that error into status 1
    except BrokenPipeError:
        _end_as_on_sigpipe()
    except _USER_ERRORS + _SYSTEM_ERRORS as error:
        terminal.note(f"error: {error}")
        sys.exit(1)
    except RuntimeError as error:  # how torch reports a failed allocation
        if "can't allocate memory" not in str(error) and "out of memory" not in str(error):
            raise
        terminal.note(f"error: out of memory; try a smaller model, batch or length ({error})")
        sys.exit(1)


def _end_as_on_sigpipe() -> NoReturn:
    """Exit quietly with the shell's status for SIGPIPE: standard output's reader has gone."""
    terminal.discard(sys.stdout)
    sys.exit(141)
