"""Reads some ranges of each dimension of a tensor in a file, and none of its other bytes."""

import math
import mmap
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

Ranges = tuple[range, ...]  # indices along one dimension, in the order in which they are wanted

_MAPPED_BYTES = 8 << 20  # of a file at a time


def length(ranges: Ranges) -> int:
    return sum(map(len, ranges))


def placed(ranges: Ranges) -> Iterator[tuple[range, slice]]:
    """Yield each range, and where it lies once all of them are joined."""
    for run, end in zip(ranges, accumulate(map(len, ranges)), strict=True):
        yield run, slice(end - len(run), end)


def within(outer: Ranges, inner: Ranges) -> Ranges:
    """Return the indices at the places `inner` of the indices `outer`."""
    runs = (
        run[max(wanted.start - at.start, 0) : max(wanted.stop - at.start, 0)]
        for wanted in inner
        for run, at in placed(outer)
    )
    return tuple(filter(None, runs))


def scaled(ranges: Ranges, times: int, per: int) -> Ranges:
    """Convert to another unit, of which there are `times` for every `per` indices. Rounds out."""
    return tuple(range(r.start * times // per, -(-r.stop * times // per)) for r in ranges)


def read_box(
    file: BinaryIO, offset: int, shape: Sequence[int], box: Sequence[range], target: Tensor
) -> None:
    """Fill `target` with the range `box[d]` of each dimension d of the tensor at `offset`.

    A share of a matrix's columns is a short run of bytes in each row. A system call for each would
    take minutes for a large mixture of experts, so the file is mapped, a few megabytes at a time.
    """
    size = target.element_size()
    row, bits = math.prod(shape[1:]) * size, getattr(torch, f"int{8 * size}")
    values = target.view(bits).numpy()
    inner = tuple(slice(run.start, run.stop) for run in box[1:])
    for first in range(0, len(box[0]), height := max(_MAPPED_BYTES // row, 1)):
        rows = box[0][first : first + height]
        band = np.frombuffer(
            _mapped(file, offset + rows.start * row, len(rows) * row), values.dtype
        )
        values[first : first + height] = band.reshape(-1, *shape[1:])[:, *inner]


def _mapped(file: BinaryIO, start: int, size: int) -> memoryview:
    """Return bytes that are unmapped along with the last view of them.

    Raises EOFError if the file ends before they do.
    """
    margin = start % mmap.ALLOCATIONGRANULARITY
    try:
        pages = mmap.mmap(
            file.fileno(), margin + size, access=mmap.ACCESS_READ, offset=start - margin
        )
        return memoryview(pages)[margin:]
    except (OSError, ValueError):  # some network file systems cannot map files
        file.seek(start)
        if len(content := file.read(size)) < size:
            raise EOFError from None
        return memoryview(content)
