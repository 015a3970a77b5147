"""Replaces a file, or several files of a folder, as one change.

The files are written in a hidden folder, which one rename then marks as complete. Only after that
are they moved into place, and if the process dies meanwhile, the next reader or writer finishes.
"""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

_STAGING, _COMPLETE = ".boostr-writing", ".boostr-written"


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Gives an empty folder to write in. If the block raises, `folder` is left as it was."""
    folder.mkdir(parents=True, exist_ok=True)
    staging = folder / _STAGING
    with _locked(folder):
        _move_in(folder)
        shutil.rmtree(staging, ignore_errors=True)  # left by a process that was killed
        staging.mkdir()
        try:
            yield staging
            for path in staging.rglob("*"):
                _flush(path)
            _flush(staging)
            staging.rename(folder / _COMPLETE)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
            _move_in(folder)


@contextlib.contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """Gives a path to write. If the block raises, the file at `path` is left as it was."""
    if path.is_dir():
        raise IsADirectoryError("it is a folder")
    path.parent.mkdir(parents=True, exist_ok=True)
    staging = path.with_name(f"{_STAGING}-file")  # one name, so that a kill leaves one at most
    with _locked(path.parent):
        try:
            staging.unlink(missing_ok=True)
            yield staging
            _flush(staging)
            staging.replace(path)
            _flush(path.parent)
        finally:
            staging.unlink(missing_ok=True)


def finish_replacing(folder: Path) -> None:
    if (folder / _COMPLETE).exists():
        with _locked(folder):
            _move_in(folder)


def _move_in(folder: Path) -> None:
    complete = folder / _COMPLETE
    if complete.is_symlink() or not complete.is_dir():
        return
    for path in sorted(complete.iterdir()):
        if path.is_dir():
            shutil.rmtree(folder / path.name, ignore_errors=True)
        path.replace(folder / path.name)
    _flush(folder)
    complete.rmdir()


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _flush(path: Path) -> None:
    # Some systems cannot flush a folder; any failure to flush a file is a failed write.
    with contextlib.suppress(*[OSError] * path.is_dir()), _opened(path) as descriptor:
        os.fsync(descriptor)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """One writer at a time, where the file system has locks."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    with _opened(folder) as descriptor:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
