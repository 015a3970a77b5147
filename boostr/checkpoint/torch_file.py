"""A `pytorch_model.bin`. It is only ever unpickled with `weights_only=True`."""

import pickle
import zipfile
from pathlib import Path

import torch
from torch import Tensor

from boostr.checkpoint.stored import Stored
from boostr.errors import CheckpointError
from boostr.files.json_file import refuse_lfs_pointer


def list_torch_file(path: Path) -> dict[str, Stored]:
    with path.open("rb") as file:
        refuse_lfs_pointer(file.read(64), str(path))
    if _lies_plainly(path):  # then find where the tensors lie, and read them like any others
        tensors = _unpickle(path, "meta")
        offsets = {name: _offset(tensor) for name, tensor in tensors.items()}
        if None not in offsets.values():
            return {
                name: Stored(name, path, tuple(tensor.shape), tensor.dtype, offsets[name] or 0)
                for name, tensor in tensors.items()
            }
    return {
        name: Stored(name, path, tuple(tensor.shape), tensor.dtype, loaded=tensor.detach())
        for name, tensor in _unpickle(path, "cpu").items()
    }


def _lies_plainly(path: Path) -> bool:
    """Whether it is an uncompressed, little-endian archive, as `torch.save` writes."""
    try:
        with zipfile.ZipFile(path) as archive:
            return all(
                entry.compress_type == zipfile.ZIP_STORED
                # torch pads each header to align the data; another archiver would have moved it.
                and entry.flag_bits & 0x800
                and (not entry.filename.endswith("/byteorder") or archive.read(entry) == b"little")
                for entry in archive.infolist()
            )
    except zipfile.BadZipFile:
        return False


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
        raise CheckpointError(
            f"{path} is empty, truncated or damaged; delete the file and fetch it again"
        ) from error
    if not isinstance(content, dict) or not all(
        isinstance(name, str) and isinstance(value, Tensor) and value.layout is torch.strided
        for name, value in content.items()
    ):
        raise CheckpointError(f"{path} is not a state dict; it must map names to tensors")
    return content
