"""Replace a file, or several files in a folder, so that a crash leaves the old ones or the new.

New files are written to a hidden folder, which one rename marks as complete. Only then are they
moved into place. If the process dies during the move, the next reader or writer finishes it.
"""

import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Set
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from boostr.errors import CheckpointError

_STAGING, _COMPLETE, _LOCK = ".boostr-writing", ".boostr-written", ".boostr-lock"
_TO_DELETE = ".boostr-outdated"  # a subfolder with an empty file named after each file to delete
_SYNC_BYTES = 128 << 20

_owners: dict[Path, tuple[int, int]] = {}  # the process and thread that hold each lock file


@contextmanager
def replacing(folder: Path, outdated: Set[str]) -> Iterator[Path]:
    """Yield an empty folder, whose files enter `folder` together unless the block raises.

    The `outdated` files are deleted in the same change, unless they were written again.
    """
    staging = folder / _STAGING
    with _locked(folder, f"save to {folder}"):
        _move_in(folder)
        shutil.rmtree(staging, ignore_errors=True)  # left by a process that was killed
        staging.mkdir()
        try:
            yield staging
            (staging / _TO_DELETE).mkdir()
            for name in outdated - {path.name for path in staging.iterdir()}:
                if os.path.lexists(folder / name):
                    (staging / _TO_DELETE / name).touch()
            for path in *staging.rglob("*"), staging:
                _sync(path)
            staging.rename(folder / _COMPLETE)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
            _move_in(folder)


@contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """Yield a path to write, which replaces `path` unless the block raises."""
    staging = path.with_name(f"{_STAGING}-file")  # a fixed name, so that kills leave at most one
    with _locked(path.parent, f"save to {path}"):
        if path.is_dir():
            raise IsADirectoryError("it is a folder")
        try:
            staging.unlink(missing_ok=True)
            yield staging
            _sync(staging)
            staging.replace(path)
            _sync(path.parent)
        finally:
            staging.unlink(missing_ok=True)


def finish_replacing(folder: Path) -> None:
    """Finish a save that was killed while it moved its files into place."""
    if os.path.exists(folder / _COMPLETE):
        with _locked(folder, f"finish an interrupted save in {folder}"):
            _move_in(folder)


@contextmanager
def claimed(folder: Path, file: str = "") -> Iterator[None]:
    """Make this thread the only writer of a folder or of a file in it, or raise CheckpointError.

    A folder that is created for this and stays empty is removed again.
    """
    owner = os.getpid(), threading.get_ident()
    path = folder.resolve() / (f"{_LOCK}-{file}" if file else _LOCK)
    if _owners.get(path) == owner:
        yield
        return
    with ExitStack() as undo:
        for parent in reversed(path.parents):
            if not os.path.lexists(parent):
                undo.callback(_ignoring_errors, parent.rmdir)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            lock = undo.enter_context(path.open("ab")).fileno()
            # The last owner deletes the file as it leaves, so we may have locked a deleted one.
            is_ours = _lock(lock, blocking=False) and path.exists()
            is_ours = is_ours and os.path.samestat(os.fstat(lock), path.stat())
        except OSError as error:
            raise CheckpointError(f"cannot use {folder} as the output: {error.strerror}") from error
        if not is_ours:
            raise CheckpointError(
                f"another run or save is writing to {folder / file}; wait, or choose another output"
            )
        undo.callback(_ignoring_errors, path.unlink)
        _owners[path] = owner
        undo.callback(_owners.pop, path)
        yield


def check_writable(folder: Path) -> None:
    """Fail before any long work if `folder`, which need not exist yet, cannot be written to."""
    nearest = next(filter(os.path.lexists, (folder, *folder.absolute().parents)))
    try:
        tempfile.NamedTemporaryFile(dir=nearest, prefix=".boostr-").close()
    except OSError as error:
        raise CheckpointError(f"cannot write to {folder}: {error.strerror}") from error


def write_steadily(file: BinaryIO, content: memoryview) -> None:
    """Write, and sync every 128 MB. Ctrl-C could not interrupt one long sync at the end."""
    before = file.tell()
    file.write(content)
    if file.tell() // _SYNC_BYTES > before // _SYNC_BYTES:
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def _locked(folder: Path, action: str) -> Iterator[None]:
    """Wait for a folder's other writers, and report an OSError as a failure of `action`."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            with suppress(OSError):  # Windows cannot open a folder
                _lock(_open(folder, stack), blocking=True)
            yield
    except OSError as error:
        raise CheckpointError(f"cannot {action}: {error}") from error


def _move_in(folder: Path) -> None:
    complete = folder / _COMPLETE
    if complete.is_symlink() or not complete.is_dir():
        return
    for path in sorted(complete.iterdir()):
        if path.name != _TO_DELETE:
            if path.is_dir():
                _delete(folder / path.name)
            path.replace(folder / path.name)
    for path in (complete / _TO_DELETE).glob("*"):
        _delete(folder / path.name)
    _sync(folder)
    shutil.rmtree(complete)


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _ignoring_errors(action: Callable[[], None]) -> None:
    with suppress(OSError):
        action()


def _open(path: Path, stack: ExitStack) -> int:
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    stack.callback(os.close, descriptor)
    return descriptor


def _sync(path: Path) -> None:
    # Some systems cannot sync a folder, but a file that cannot be synced is a failed write.
    with suppress(*[OSError] * path.is_dir()), ExitStack() as stack:
        os.fsync(_open(path, stack))


def _lock(descriptor: int, *, blocking: bool) -> bool:
    from filelock import lock_descriptor

    with suppress(OSError):  # some network file systems have no locks
        return lock_descriptor(descriptor, blocking=blocking)
    return True
