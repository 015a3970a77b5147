"""The `boostr` command: argument parsing and display only."""

import os
import sys

from boostr.cli import ctrl_c, terminal
from boostr.errors import CheckpointError, DataError


def main() -> None:
    terminal.prepare()
    try:
        with ctrl_c.watched():
            from boostr.cli.app import app

            app(prog_name="boostr")
    except BrokenPipeError:  # the reader has seen enough; keep the exit from flushing again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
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
