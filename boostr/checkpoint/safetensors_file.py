"""Safetensors files.

The library maps a file to read it, which would hold every weight twice, and writes one in a single
call, which Ctrl-C cannot stop.
"""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from boostr.checkpoint.atomic import write_steadily
from boostr.checkpoint.bounded import MAX_BYTES, check_name, open_at_once
from boostr.checkpoint.json_file import parse_object, refuse_lfs_pointer
from boostr.checkpoint.stored import Stored, damaged, is_shape, truncated
from boostr.errors import CheckpointError

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_PIECE = 32 << 20  # bytes


@dataclass(frozen=True)
class Deferred:
    """A tensor that is made only when its turn comes to be written, and then freed."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    make: Callable[[], Tensor]


def _header(path: Path, size: int) -> tuple[dict[str, Any], int]:
    """And its length."""
    with open_at_once(path) as file:
        start = file.read(64)
        refuse_lfs_pointer(start, str(path))
        if size <= 8:
            raise truncated(path, "before its header" if size else "at once: the file is empty")
        length = int.from_bytes(start[:8], "little")
        if not start[8:].lstrip().startswith(b"{"):
            raise damaged(path, "it does not start with a safetensors header")
        if length > MAX_BYTES:
            raise damaged(path, f"its header claims to be over {MAX_BYTES:,} bytes")
        if 8 + length > size:
            raise truncated(path, "inside its header")
        file.seek(8)
        return parse_object(file.read(length), f"the header of {path}"), length


def read_metadata(path: Path) -> dict[str, Any]:
    found = _header(path, path.stat().st_size)[0].get("__metadata__")
    return found if isinstance(found, dict) else {}


def list_safetensors(path: Path) -> dict[str, Stored]:
    size = path.stat().st_size
    header, length = _header(path, size)
    header.pop("__metadata__", None)
    tensors = [_entry(path, name, entry, 8 + length) for name, entry in header.items()]

    end = 8 + length
    for tensor in sorted(tensors, key=lambda stored: (stored.offset, stored.count)):
        if tensor.offset != end:
            raise damaged(path, f"the tensor {tensor.name} does not follow the one before it")
        end += tensor.count * tensor.dtype.itemsize
        if end > size:
            raise truncated(path, f"inside the tensor {tensor.name}")
    if end < size:
        raise damaged(path, f"{size - end} stray bytes follow its last tensor")
    return {tensor.name: tensor for tensor in tensors}


def write_safetensors(
    path: Path, tensors: Mapping[str, Tensor | Deferred], **metadata: str
) -> None:
    # The widest dtypes go first, which aligns them all.
    ordered = sorted(tensors.items(), key=lambda item: (-item[1].dtype.itemsize, item[0]))
    entries: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for name, tensor in ordered:
        if (is_meta := getattr(tensor, "is_meta", False)) or tensor.dtype not in _NAMES:
            lack = "on the meta device it has no values" if is_meta else tensor.dtype
            raise CheckpointError(f"cannot save {name}: {lack}")
        place = [end, end := end + math.prod(tensor.shape) * tensor.dtype.itemsize]
        entries[name] = dict(dtype=_NAMES[tensor.dtype], shape=tensor.shape, data_offsets=place)
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for _, tensor in ordered:
            if all(tensor.shape):
                flat = (
                    (tensor.make() if isinstance(tensor, Deferred) else tensor)
                    .detach()
                    .contiguous()
                    .view(-1)
                )
                for piece in flat.as_strided(flat.shape, (1,)).view(torch.uint8).split(_PIECE):
                    write_steadily(file, piece.cpu().numpy().data)


def _entry(path: Path, name: str, entry: Any, data_start: int) -> Stored:
    check_name(name, path)
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [int(begin), int(end)]} if (
            is_shape(shape)
        ):
            if dtype not in _DTYPES:
                raise CheckpointError(
                    f"{path}: boostr cannot read {name}, whose dtype is {dtype:.40}"
                )
            stored = Stored(name, path, tuple(shape), _DTYPES[dtype], data_start + begin)
            if end - begin == stored.count * stored.dtype.itemsize:
                return stored
    raise damaged(path, f"its header gives no valid shape and place for the tensor {name}")
