"""Checksums of all the values of some weights, to tell whether they are still the same ones."""

import hashlib
import json
import zlib
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from boostr.checkpoint.stored import Stored

_PIECE = 1 << 22  # elements


def of_tensors(tensors: Iterable[tuple[str, Tensor]], floats: torch.dtype | None = None) -> str:
    """With `floats`, those are first cast to it, so that a model's dtype makes no difference."""
    sums = {}
    for name, tensor in tensors:
        pieces = tensor.detach().flatten().split(_PIECE)
        casts = floats and tensor.is_floating_point()
        sums[name] = _checksum(piece.to(floats) if casts else piece for piece in pieces)
    return _digest(sums)


def of_files(tensors: Mapping[str, Stored]) -> str:
    """However they are split into shards."""
    return _digest(
        {
            name: [_checksum(part.pieces()) for part in stored.parts()]
            for name, stored in tensors.items()
        }
    )


def stamp(tensors: Mapping[str, Stored]) -> str:
    """Of their files' sizes and times. While that is the same, there is no need to read them."""
    files = {str(path): path.stat() for path in {stored.path for stored in tensors.values()}}
    return _digest({name: (s.st_size, s.st_mtime_ns, s.st_ino) for name, s in files.items()})


def _checksum(pieces: Iterable[Tensor]) -> int:
    total = 0
    for piece in pieces:
        total = zlib.crc32(piece.cpu().contiguous().view(torch.uint8).numpy().data, total)
    return total


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
