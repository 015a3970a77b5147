"""Replaces a file, or several files of a folder, as one change.

The files are written in a hidden folder, which one rename then marks as complete. Only after that
are they moved into place, and if the process dies meanwhile, the next reader or writer finishes.
"""

import contextlib
import os
import shutil
import sys
import threading
from collections.abc import Iterator, Set
from pathlib import Path
from typing import BinaryIO

from boostr.errors import CheckpointError

_STAGING, _COMPLETE = ".boostr-writing", ".boostr-written"
_OUTDATED = ".boostr-outdated"  # a folder in those, with an empty namesake of each file to remove
_CLAIM = ".boostr-lock"
_MOST_UNFLUSHED = 128 << 20  # bytes

_claims: dict[Path, tuple[int, int]] = {}  # the process and the thread that hold each


@contextlib.contextmanager
def replacing(folder: Path, outdated: Set[str]) -> Iterator[Path]:
    """Gives an empty folder to write in. If the block raises, `folder` is left as it was.

    Otherwise `outdated` names go from it as part of the change, unless they were written again.
    """
    folder.mkdir(parents=True, exist_ok=True)
    staging = folder / _STAGING
    with _locked(folder):
        _move_in(folder)
        shutil.rmtree(staging, ignore_errors=True)  # left by a process that was killed
        staging.mkdir()
        try:
            yield staging
            (staging / _OUTDATED).mkdir()
            for name in outdated - {path.name for path in staging.iterdir()}:
                if os.path.lexists(folder / name):
                    (staging / _OUTDATED / name).touch()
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


@contextlib.contextmanager
def claimed(folder: Path, file: str = "") -> Iterator[None]:
    """Makes this thread the only writer of a folder, or of a file in it.

    Raises CheckpointError if another is. A folder that is made for this and stays empty is removed.
    """
    owner, path = (
        (os.getpid(), threading.get_ident()),
        folder.resolve() / f"{_CLAIM}{file and '-'}{file}",
    )
    if _claims.get(path) == owner:
        yield
        return
    made = [place for place in path.parents if not os.path.lexists(place)]
    with contextlib.ExitStack() as undo:
        for place in reversed(made):
            undo.callback(_remove_if_empty, place)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            lock = undo.enter_context(path.open("ab"))
            # An owner removes the file as it leaves, so one that was opened before then is void.
            is_free = (
                not locked_by_another(lock)
                and path.exists()
                and os.path.samestat(os.fstat(lock.fileno()), path.stat())
            )
        except OSError as error:
            raise CheckpointError(f"cannot use {folder} as the output: {error.strerror}") from error
        if not is_free:
            raise CheckpointError(
                f"another run or save is writing to {folder / file}; wait for it, or choose "
                "another output"
            )
        undo.callback(_remove_quietly, path)
        _claims[path] = owner
        undo.callback(_claims.pop, path)
        yield


def locked_by_another(file: BinaryIO) -> bool:
    """If not, it is ours until it is closed, where the file system has locks."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False


def _remove_quietly(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def write_steadily(file: BinaryIO, content: memoryview) -> None:
    """Flushes as it goes, since no signal ends the wait for the disk, and gigabytes take long."""
    before = file.tell()
    file.write(content)
    if file.tell() // _MOST_UNFLUSHED > before // _MOST_UNFLUSHED:
        file.flush()
        os.fsync(file.fileno())


def finish_replacing(folder: Path) -> None:
    if (folder / _COMPLETE).exists():
        with _locked(folder):
            _move_in(folder)


def _move_in(folder: Path) -> None:
    complete = folder / _COMPLETE
    if complete.is_symlink() or not complete.is_dir():
        return
    for path in sorted(complete.iterdir()):
        if path.name != _OUTDATED:
            if path.is_dir():
                _remove(folder / path.name)
            path.replace(folder / path.name)
    for path in (complete / _OUTDATED).glob("*"):
        _remove(folder / path.name)
    _flush(folder)
    shutil.rmtree(complete)


def _remove(path: Path) -> None:
    """Of a link, only the link."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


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
