"""A tensor in a file, read in small pieces so that loading holds no second copy."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from io import FileIO
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from boostr.errors import CheckpointError

_PIECE = 1 << 19  # elements
MAX_DIMS, MAX_ELEMENTS = 8, 1 << 40


@dataclass(frozen=True)
class Stored:
    name: str
    path: Path
    shape: tuple[int, ...]
    dtype: torch.dtype
    offset: int = 0  # of its bytes in the file
    loaded: Tensor | None = None  # its values, if they do not lie plainly in the file

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def parts(self) -> list["Stored"]:
        """The plain tensors that hold it."""
        return [self]

    def unstacked(self) -> list[Self]:
        """Its slices along the first dimension."""
        size = math.prod(self.shape[1:]) * self.dtype.itemsize
        return [
            replace(
                self,
                shape=self.shape[1:],
                offset=self.offset + i * size,
                loaded=None if self.loaded is None else self.loaded[i],
            )
            for i in range(self.shape[0])
        ]

    def read_into(self, target: Tensor) -> None:
        """Fill a contiguous tensor of any dtype, on any device."""
        flat = target.view(-1)
        if self.loaded is None and flat.is_cpu and flat.dtype == self.dtype:
            with self._open() as file:
                self._fill(file, flat)
            return
        for part, piece in zip(flat.split(_PIECE), self.pieces(), strict=True):
            part.copy_(piece)

    def read(self, rows: slice | None = None) -> Tensor:
        """In its own dtype, on the CPU: all of it, or a matrix's rows from start to stop."""
        if self.loaded is not None:
            return self.loaded if rows is None else self.loaded[rows]
        shape, skipped = self.shape, 0
        if rows is not None:
            shape, skipped = (rows.stop - rows.start, shape[1]), rows.start * shape[1]
        values = torch.empty(shape, dtype=self.dtype, device="cpu")
        with self._open(skipped) as file:
            self._fill(file, values.view(-1))
        return values

    def equals(self, other: "Stored") -> bool:
        pairs = zip(self.pieces(), other.pieces(), strict=True)
        same_kind = type(self) is type(other) and self.shape == other.shape
        return same_kind and all(bool((a == b).all()) for a, b in pairs)

    def pieces(self) -> Iterator[Tensor]:
        """Each is valid only until the next."""
        if self.loaded is not None:
            yield from self.loaded.reshape(-1).split(_PIECE)
            return
        buffer = torch.empty(min(_PIECE, self.count), dtype=self.dtype, device="cpu")
        with self._open() as file:
            for start in range(0, self.count, _PIECE):
                yield self._fill(file, buffer[: self.count - start])

    def _open(self, skipped: int = 0) -> FileIO:
        file = self.path.open("rb", buffering=0)
        file.seek(self.offset + skipped * self.dtype.itemsize)
        return file

    def _fill(self, file: FileIO, flat: Tensor) -> Tensor:
        room = flat.view(torch.uint8).numpy().data
        while room:
            count = file.readinto(room[: 64 << 20])  # short enough to let Ctrl-C through
            if not count:
                raise truncated(self.path, f"inside the tensor {self.name}")
            room = room[count:]
        return flat


def is_shape(sizes: Sequence[object]) -> bool:
    """A size of 0 counts as 1, or the others could be any at all and take no room in the file."""
    counts = [size or 1 for size in sizes if type(size) is int and size >= 0]
    return len(counts) == len(sizes) <= MAX_DIMS and math.prod(counts) <= MAX_ELEMENTS


def damaged(path: Path, how: str) -> CheckpointError:
    return CheckpointError(f"{path} is damaged: {how}. Delete the file and fetch it again")


def truncated(path: Path, where: str) -> CheckpointError:
    return CheckpointError(
        f"{path} is truncated: it ends {where}. A download or copy was probably cut short; "
        "delete the file and fetch it again"
    )
