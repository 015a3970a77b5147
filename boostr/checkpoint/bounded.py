"""Reads files that may be anything: vast, endless, or a pipe that nobody writes to."""

import os
from pathlib import Path
from typing import BinaryIO

from boostr.errors import CheckpointError

MAX_BYTES = 100_000_000  # of what is read whole; it is the safetensors format's limit on a header
MAX_NAME = 1024  # characters, in the name of a tensor or a file


def open_at_once(path: Path) -> BinaryIO:
    """For reading. A pipe with no writer reads as empty, where `open` would wait for one."""

    def opener(name: str, flags: int) -> int:
        if not hasattr(os, "O_NONBLOCK"):
            return os.open(name, flags)
        os.set_blocking(descriptor := os.open(name, flags | os.O_NONBLOCK), True)
        return descriptor

    return open(path, "rb", opener=opener)


def read_whole(path: Path) -> bytes:
    try:
        with open_at_once(path) as file:
            size = path.stat().st_size  # 0 for a pipe or a device
            if size <= MAX_BYTES and len(content := file.read(size or MAX_BYTES + 1)) <= MAX_BYTES:
                return content
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
    raise CheckpointError(f"{path} is over {MAX_BYTES:,} bytes, which no such file is; replace it")


def check_name(name: str, where: object) -> str:
    if len(name) > MAX_NAME:
        raise CheckpointError(f"{where} has a name of over {MAX_NAME:,} characters: {name[:60]!r}")
    return name
