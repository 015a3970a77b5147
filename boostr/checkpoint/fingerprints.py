"""Checksums of weights, which show whether they have changed."""

import hashlib
import json
import zlib
from collections.abc import Iterable

import torch
from torch import Tensor

from boostr.checkpoint.tensors import Tensors


def of_tensors(tensors: Iterable[tuple[str, Tensor]], floats: torch.dtype | None = None) -> str:
    """Checksum named tensors. Casting to `floats` first makes the model's dtype irrelevant."""
    sums = {}
    for name, tensor in tensors:
        dtype = floats if floats and tensor.is_floating_point() else tensor.dtype
        sums[name] = _crc(chunk.to(dtype) for chunk in tensor.detach().flatten().split(1 << 22))
    return _digest(sums)


def of_stored(tensors: Tensors) -> str:
    """Checksum a checkpoint's tensors, in a way that does not depend on its sharding."""
    return _digest({k: [_crc(part.chunks()) for part in t.parts()] for k, t in tensors.items()})


def of_file_stats(tensors: Tensors) -> str:
    """Digest the files' sizes and times. While those are the same, `of_stored` is not needed."""
    stats = {str(path): path.stat() for path in {stored.path for stored in tensors.values()}}
    return _digest({name: (s.st_size, s.st_mtime_ns, s.st_ino) for name, s in stats.items()})


def _crc(chunks: Iterable[Tensor]) -> int:
    total = 0
    for chunk in chunks:
        total = zlib.crc32(chunk.cpu().contiguous().view(torch.uint8).numpy().data, total)
    return total


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
