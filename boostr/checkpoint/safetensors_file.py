"""Safetensors files.

The header is read here because the library maps a file, which would hold every weight twice.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from boostr.checkpoint.stored import Stored, damaged, truncated
from boostr.errors import CheckpointError
from boostr.files.json_file import MAX_BYTES, parse_object, refuse_lfs_pointer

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


def _header(path: Path, size: int) -> tuple[dict[str, Any], int]:
    """And its length."""
    with path.open("rb") as file:
        start = file.read(64)
        refuse_lfs_pointer(start, str(path))
        if size <= 8:
            raise truncated(path, "before its header" if size else "at once: the file is empty")
        length = int.from_bytes(start[:8], "little")
        if length > MAX_BYTES or not start[8:].lstrip().startswith(b"{"):
            raise damaged(path, "it does not start with a safetensors header")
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


def write_safetensors(path: Path, tensors: Mapping[str, Tensor], **metadata: str) -> None:
    ends: dict[int, int] = {}  # by storage, of the bytes that are taken
    separate = {}
    for name, tensor in tensors.items():
        if tensor.is_meta:
            raise CheckpointError(f"cannot save {name}: on the meta device it has no values")
        tensor = tensor.detach().contiguous()
        storage, start = tensor.untyped_storage().data_ptr(), tensor.data_ptr()
        # The format cannot express sharing, but the experts of a stack need no copies.
        separate[name] = tensor.clone() if start < ends.get(storage, 0) else tensor
        ends[storage] = max(start + tensor.nbytes, ends.get(storage, 0))
    path.touch()
    mode = path.stat().st_mode  # the library ignores the umask
    save_file(separate, path, metadata={"format": "pt", **metadata})
    path.chmod(mode)


def _entry(path: Path, name: str, entry: Any, data_start: int) -> Stored:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [int(begin), int(end)]} if (
            len(shape) <= 8 and all(type(size) is int and size >= 0 for size in shape)
        ):
            if dtype not in _DTYPES:
                raise CheckpointError(f"{path}: boostr cannot read {name}, whose dtype is {dtype}")
            stored = Stored(name, path, tuple(shape), _DTYPES[dtype], data_start + begin)
            if end - begin == stored.count * stored.dtype.itemsize:
                return stored
    raise damaged(path, f"its header gives no valid shape and place for the tensor {name}")
