"""A `pytorch_model.bin`. It is only ever unpickled with `weights_only=True`."""

import pickle
import zipfile
from pathlib import Path

import torch
from torch import Tensor

from boostr.checkpoint.bounded import MAX_BYTES, check_name
from boostr.checkpoint.json_file import refuse_lfs_pointer
from boostr.checkpoint.stored import Stored, damaged, is_shape, truncated
from boostr.errors import CheckpointError

MAX_GROWTH = 20  # times its size, past MAX_BYTES, when it is unpacked; weights hardly compress


def list_torch_file(path: Path) -> dict[str, Stored]:
    with path.open("rb") as file:
        refuse_lfs_pointer(start := file.read(64), str(path))
    if start.startswith(b"PK") and _lies_plainly(path):  # then read its tensors like any others
        tensors = _unpickle(path, "meta")
        offsets = {name: _offset(tensor) for name, tensor in tensors.items()}
        if None not in offsets.values():
            return {
                name: _in_place(name, path, t, offsets[name] or 0) for name, t in tensors.items()
            }
    return {name: _loaded(name, path, tensor) for name, tensor in _unpickle(path, "cpu").items()}


def _in_place(name: str, path: Path, tensor: Tensor, offset: int) -> Stored:
    if not 0 <= offset <= path.stat().st_size - tensor.nbytes:
        raise truncated(path, f"inside the tensor {name}")
    return Stored(name, path, tuple(tensor.shape), tensor.dtype, offset)


def _loaded(name: str, path: Path, tensor: Tensor) -> Stored:
    if tensor.is_meta or tensor.nbytes > tensor.untyped_storage().nbytes():
        raise damaged(path, f"the tensor {name} is larger than the values that are stored for it")
    return Stored(name, path, tuple(tensor.shape), tensor.dtype, loaded=tensor.detach())


def _lies_plainly(path: Path) -> bool:
    """Whether it is an uncompressed, little-endian archive, as `torch.save` writes."""
    try:
        with zipfile.ZipFile(path) as archive:
            entries = archive.infolist()
            is_plain = all(
                entry.compress_type == zipfile.ZIP_STORED
                # torch pads each header to align the data; another archiver would have moved it.
                and entry.flag_bits & 0x800
                and (not entry.filename.endswith("/byteorder") or archive.read(entry) == b"little")
                for entry in entries
            )
    except Exception as error:  # a garbled archive fails in many ways
        raise _unreadable(path) from error
    size = sum(entry.file_size for entry in entries)
    if size > max(MAX_GROWTH * path.stat().st_size, MAX_BYTES):
        raise damaged(path, f"it would unpack to {size:,} bytes")
    return is_plain


def _offset(tensor: Tensor) -> int | None:
    start: int | None = getattr(tensor.untyped_storage(), "_checkpoint_offset", None)
    if start is None or not tensor.is_contiguous():
        return None
    return start + int(tensor.storage_offset()) * tensor.element_size()


def _unpickle(path: Path, device: str) -> dict[str, Tensor]:
    try:
        content = torch.load(path, map_location=device, weights_only=True)
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"{path} is damaged, or holds more than tensors and would have to run code to load; "
            "fetch it again, or use a safetensors copy"
        ) from error
    except Exception as error:  # a cut or garbled archive fails in many ways
        raise _unreadable(path) from error
    if not isinstance(content, dict) or not all(
        isinstance(name, str) and isinstance(value, Tensor) and value.layout is torch.strided
        for name, value in content.items()
    ):
        raise CheckpointError(f"{path} is not a state dict; it must map names to tensors")
    for name, tensor in content.items():
        check_name(name, path)
        if tensor.is_nested or not is_shape(tensor.shape):
            raise damaged(path, f"the tensor {name} has no valid shape")
    return content


def _unreadable(path: Path) -> CheckpointError:
    return CheckpointError(
        f"{path} is empty, truncated or damaged; delete the file and fetch it again"
    )
