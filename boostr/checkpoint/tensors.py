"""List, read and write the tensors in safetensors files, `pytorch_model.bin` and their shards."""

import json
import math
import os
import pickle
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from boostr.checkpoint import files, slices
from boostr.checkpoint.atomic import write_steadily
from boostr.checkpoint.files import damaged
from boostr.checkpoint.slices import Ranges
from boostr.checkpoint.source import Source
from boostr.errors import CheckpointError

Shape = tuple[int, ...]

WEIGHTS, TORCH_WEIGHTS, INDEX_SUFFIX = "model.safetensors", "pytorch_model.bin", ".index.json"
FLOATS = torch.float32, torch.bfloat16, torch.float16, torch.float64
MAX_DIMS, MAX_ELEMENTS = 8, 1 << 40
MAX_COMPRESSION = 20  # a .bin file may unpack to this many times its size; weights hardly compress
_TORCH_SUFFIXES = ".bin", ".pt", ".pth"
_CHUNK = 1 << 19  # elements that are converted at a time
_IO_BYTES = 32 << 20  # in one system call, few enough to let Ctrl-C through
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


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a file, which is read straight into its destination.

    safetensors can only return a new tensor, and copying that doubles the time to read a model.
    Its unmapped slices each read the whole tensor, so reading by rows was 370 times slower.
    """

    name: str
    path: Path
    shape: Shape
    dtype: torch.dtype
    offset: int = 0  # of its first byte in the file
    values: Tensor | None = None  # held in memory if the file's bytes cannot be used as they are

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def parts(self) -> tuple["StoredTensor", ...]:
        """Return the tensors that make it up on disk. A quantised weight has several."""
        return (self,)

    def unbind(self) -> list[Self]:
        """Return its slices along the first dimension."""
        size = math.prod(self.shape[1:]) * self.dtype.itemsize
        held = [None] * self.shape[0] if self.values is None else self.values.unbind()
        return [
            replace(self, shape=self.shape[1:], offset=self.offset + i * size, values=values)
            for i, values in enumerate(held)
        ]

    def reshaped(self, *shape: int) -> Self:
        return replace(
            self, shape=shape, values=None if self.values is None else self.values.reshape(shape)
        )

    def cut(self, dim: int, ranges: Ranges) -> "StoredTensor":
        """Return these indices along one dimension. Reading it leaves the others in the file."""
        shape = self._shape_of_cut(dim, ranges)
        if self.values is not None:
            parts = [self.values.narrow(dim, run.start, len(run)) for run in ranges]
            values = parts[0] if len(parts) == 1 else torch.cat(parts, dim)
            return StoredTensor(self.name, self.path, shape, self.dtype, values=values)
        picks = tuple(ranges if d == dim else (range(n),) for d, n in enumerate(self.shape))
        return _Sliced(self.name, self.path, shape, self.dtype, stored=self, picks=picks)

    def _shape_of_cut(self, dim: int, ranges: Ranges) -> Shape:
        return *self.shape[:dim], slices.length(ranges), *self.shape[dim + 1 :]

    def by_rows(self) -> "StoredTensor":
        """Return the same tensor, in a form from which a few rows are quick to read."""
        return self

    def read(self, rows: slice | None = None) -> Tensor:
        """Return the whole tensor, or some of its rows, on the CPU in its stored dtype."""
        if self.values is not None:
            return self.values if rows is None else self.values[rows]
        shape = self.shape if rows is None else (rows.stop - rows.start, *self.shape[1:])
        values = torch.empty(shape, dtype=self.dtype, device="cpu")
        return self._fill(values, 0 if rows is None else rows.start * math.prod(shape[1:]))

    def read_into(self, target: Tensor) -> None:
        """Fill a contiguous tensor of any dtype, on any device."""
        if self.values is None and target.is_cpu and target.dtype == self.dtype:
            self._fill(target, 0)
            return
        for part, chunk in zip(target.view(-1).split(_CHUNK), self.chunks(), strict=True):
            part.copy_(chunk)

    def chunks(self) -> Iterator[Tensor]:
        """Yield the flattened values in chunks. Each chunk overwrites the one before."""
        if self.values is not None:
            yield from self.values.reshape(-1).split(_CHUNK)
            return
        buffer = torch.empty(min(_CHUNK, self.numel), dtype=self.dtype, device="cpu")
        for start in range(0, self.numel, _CHUNK):
            yield self._fill(buffer[: self.numel - start], start)

    def equals(self, other: "StoredTensor") -> bool:
        are_plain = type(self) is type(other) is StoredTensor and self.values is None
        if are_plain and other.values is None and replace(self, name=other.name) == other:
            return True  # `torch.save` stores a tied tensor once
        pairs = zip(self.chunks(), other.chunks(), strict=True)
        is_alike = type(self) is type(other) and self.shape == other.shape
        return is_alike and all(bool((a == b).all()) for a, b in pairs)

    def error(self, fault: str) -> CheckpointError:
        return CheckpointError(f"{self.path}: the tensor {self.name} {fault}")

    def _fill(self, target: Tensor, first_element: int) -> Tensor:
        unread = target.view(-1).view(torch.uint8).numpy().data
        with self.path.open("rb", buffering=0) as file:
            file.seek(self.offset + first_element * self.dtype.itemsize)
            while unread:
                if not (count := file.readinto(unread[:_IO_BYTES])):
                    raise files.truncated(self.path, f"inside the tensor {self.name}")
                unread = unread[count:]
        return target


@dataclass(frozen=True, kw_only=True)
class _Sliced(StoredTensor):
    """Some indices along each dimension of a tensor in a file. It can only be read or cut again."""

    stored: StoredTensor
    picks: tuple[Ranges, ...]

    def cut(self, dim: int, ranges: Ranges) -> "_Sliced":
        picks = *self.picks[:dim], slices.within(self.picks[dim], ranges), *self.picks[dim + 1 :]
        return replace(self, shape=self._shape_of_cut(dim, ranges), picks=picks)

    def read(self, rows: slice | None = None) -> Tensor:
        wanted = self if rows is None else self.cut(0, (range(rows.start, rows.stop),))
        return wanted._fill(torch.empty(wanted.shape, dtype=self.dtype, device="cpu"), 0)

    def read_into(self, target: Tensor) -> None:
        if target.is_cpu and target.dtype == self.dtype:
            self._fill(target, 0)
            return
        for rows in self._bands():
            target.view(self.shape)[rows] = self.read(rows)

    def chunks(self) -> Iterator[Tensor]:
        return (self.read(rows).view(-1) for rows in self._bands())

    def _bands(self) -> list[slice]:
        count, height = self.shape[0], max(_CHUNK // math.prod(self.shape[1:]), 1)
        return [slice(first, min(first + height, count)) for first in range(0, count, height)]

    def _fill(self, target: Tensor, first_element: int) -> Tensor:
        """Fill all of it. There is no other `first_element` than 0."""
        whole = self.stored
        for pairs in product(*map(slices.placed, self.picks)):
            box, places = zip(*pairs, strict=True)
            part = target.view(self.shape)[places]
            if part.shape[1:] == self.shape[1:] == whole.shape[1:]:  # one run of bytes
                whole._fill(part, box[0].start * math.prod(whole.shape[1:]))
                continue
            try:
                with self.path.open("rb") as file:
                    slices.read_box(file, whole.offset, whole.shape, box, part)
            except EOFError:
                raise files.truncated(self.path, f"inside the tensor {self.name}") from None
        return target


@dataclass(frozen=True, kw_only=True)
class TransposedTensor(StoredTensor):
    """A matrix or a stack of them, whose last two dimensions are swapped in the file."""

    stored: StoredTensor

    @classmethod
    def of(cls, stored: StoredTensor) -> Self:
        *stack, rows, columns = stored.shape
        return cls(stored.name, stored.path, (*stack, columns, rows), stored.dtype, stored=stored)

    def parts(self) -> tuple[StoredTensor, ...]:
        return (self.stored,)

    def unbind(self) -> list[Self]:
        return [self.of(matrix) for matrix in self.stored.unbind()]

    def cut(self, dim: int, ranges: Ranges) -> StoredTensor:
        last = len(self.shape) - 1
        return self.of(self.stored.cut({last: last - 1, last - 1: last}.get(dim, dim), ranges))

    def by_rows(self) -> StoredTensor:
        return StoredTensor(self.name, self.path, self.shape, self.dtype, values=self.read())

    def read(self, rows: slice | None = None) -> Tensor:
        """Some rows take as long to read as all of them."""
        return self.stored.read().mT[rows or slice(None)].contiguous()

    def read_into(self, target: Tensor) -> None:
        target.view(self.shape).copy_(self.stored.read().mT)

    def chunks(self) -> Iterator[Tensor]:
        return self.by_rows().chunks()


Tensors = dict[str, StoredTensor]


def is_valid_shape(shape: Shape) -> bool:
    """Count a size of 0 as 1, since an empty tensor's other sizes are not bounded by the file."""
    return len(shape) <= MAX_DIMS and math.prod(size or 1 for size in shape) <= MAX_ELEMENTS


def list_weights(source: Source, stem: str | None = None) -> Tensors:
    """List the tensors of a checkpoint's folder, downloading its weight files if need be.

    `stem` is another name that a GPTQ checkpoint's files may have. A lone file may have any name.
    """
    for name in WEIGHTS, TORCH_WEIGHTS, *([f"{stem}.safetensors", f"{stem}.bin"] if stem else []):
        if path := source.find(name):
            return list_file(path)
        if index := source.find(name + INDEX_SUFFIX):
            return _list_shards(source, index)
    for suffix in (".safetensors", ".bin") if stem else ():
        names = [name for name in source.list_files() if name.endswith(suffix) and "/" not in name]
        if len(names) == 1 and (path := source.find(names[0])):
            return list_file(path)
    raise source.missing(f"weights ({WEIGHTS}, {WEIGHTS}{INDEX_SUFFIX} or {TORCH_WEIGHTS})")


def _list_shards(source: Source, index: Path) -> Tensors:
    shards, tensors = _read_index(index), Tensors()
    for shard in sorted(set(shards.values())):
        if (path := source.find(shard)) is None:
            raise source.missing(f"{shard}, which {index.name} lists")
        # Only the folder is resolved: every file in the hub's cache is itself a link.
        if not path.parent.resolve().is_relative_to(source.folder.resolve()):
            raise CheckpointError(f"{index} names the shard {shard}, which a link puts outside")
        # A tensor that is in two shards is read from the one that the index names.
        tensors |= {k: v for k, v in list_file(path).items() if shards.get(k, shard) == shard}
    return tensors


def _read_index(index: Path) -> dict[str, str]:
    shards = files.read_json(index, files.MAX_VALUES).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(file, str) for file in shards.values()):
        raise CheckpointError(f"{index} needs a weight_map from tensor names to file names")
    return shards


def deletable_shards(index: Path) -> set[str]:
    """Return the files that are certainly this index's shards. A bad index could name any file."""
    shards = _read_index(index)

    def is_shard(file: str) -> bool:
        if file != Path(file).name or not os.path.isfile(path := index.parent / file):
            return False
        try:
            is_numbered = bool(re.search(r"-\d+-of-\d+\.(safetensors|bin)\Z", file))
            return is_numbered or any(shards.get(name) == file for name in list_file(path))
        except CheckpointError:
            return False

    return set(filter(is_shard, set(shards.values())))


def list_file(path: Path) -> Tensors:
    if path.suffix in _TORCH_SUFFIXES:
        return _list_torch_file(path)
    with _open_safetensors(path) as file:
        entries = [(name, file.get_slice(name)) for name in file.offset_keys()]
    tensors, end = [], path.stat().st_size
    # The library has checked that the tensors lie back to back, up to the end of the file.
    for name, entry in reversed(entries):
        _check_entry(path, name, shape := tuple(entry.get_shape()))
        if (dtype := _DTYPES.get(entry.get_dtype())) is None:
            raise CheckpointError(f"{path}: {name} has the unsupported dtype {entry.get_dtype()}")
        end -= math.prod(shape) * dtype.itemsize
        tensors.append(StoredTensor(name, path, shape, dtype, end))
    return {tensor.name: tensor for tensor in reversed(tensors)}


def read_metadata(path: Path) -> dict[str, str]:
    if path.suffix in _TORCH_SUFFIXES:
        return {}
    with _open_safetensors(path) as file:
        return file.metadata() or {}


def _open_safetensors(path: Path) -> Any:
    _read_magic(path)
    try:
        return safe_open(path, "pt", backend="pread")
    except SafetensorError as error:
        raise damaged(path, f"it is truncated or not safetensors ({error!s:.200})") from None


def _read_magic(path: Path) -> bytes:
    if not (start := files.read_bytes(path, 64)):
        raise damaged(path, "it is empty")
    files.refuse_lfs_pointer(start, str(path))
    return start


def _check_entry(path: Path, name: str, shape: Shape) -> None:
    files.check_name(name, path)
    if not is_valid_shape(shape):
        raise damaged(path, f"the tensor {name} has no valid shape")


@dataclass(frozen=True)
class LazyTensor:
    """A tensor that is computed only when it is written, one part after another."""

    shape: Shape
    dtype: torch.dtype
    parts: Callable[[], Iterable[Tensor]]
    is_gathered: bool = False  # from ranks, along with its neighbours in the mapping to write


Writable = Tensor | LazyTensor | StoredTensor


def write_safetensors(path: Path, tensors: Mapping[str, Writable], **metadata: str) -> None:
    """Write one tensor at a time.

    The library's writer needs them all in host memory at once, dequantised experts included, and
    Ctrl-C cannot stop it, which took a second for each 1.4 GB.
    """
    dtype_names = {dtype: name for name, dtype in _DTYPES.items()}
    # Putting the widest dtypes first aligns every tensor.
    ordered = sorted(tensors.items(), key=lambda item: (-item[1].dtype.itemsize, item[0]))
    entries: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    starts, end = {}, 0
    for name, tensor in ordered:
        if (is_meta := getattr(tensor, "is_meta", False)) or tensor.dtype not in dtype_names:
            cause = "on the meta device it has no values" if is_meta else f"it is {tensor.dtype}"
            raise CheckpointError(f"cannot save {name}: {cause}")
        starts[name] = end
        span = [end, end := end + math.prod(tensor.shape) * tensor.dtype.itemsize]
        entries[name] = dict(dtype=dtype_names[tensor.dtype], shape=tensor.shape, data_offsets=span)
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        is_gathered = any(getattr(tensor, "is_gathered", False) for _, tensor in ordered)
        for name, tensor in tensors.items() if is_gathered else ordered:
            if is_gathered:
                file.seek(8 + len(header) + starts[name])
            for values in parts_of(tensor) if all(tensor.shape) else ():
                flat = values.detach().contiguous().as_strided([values.numel()], [1])
                for part in flat.view(torch.uint8).split(_IO_BYTES):
                    write_steadily(file, part.cpu().numpy().data)


def parts_of(tensor: Writable) -> Iterable[Tensor]:
    if isinstance(tensor, Tensor):  # a transposed stack is copied one matrix at a time
        return (
            tensor.detach().unbind()
            if tensor.dim() == 3 and not tensor.is_contiguous()
            else [tensor]
        )
    return tensor.parts() if isinstance(tensor, LazyTensor) else [tensor.read()]


def _list_torch_file(path: Path) -> Tensors:
    """List the tensors of a `torch.save` file, without running any code from it.

    Where it can, this takes only their offsets from `torch.load`. Their values would be a second
    copy of the model in memory, or five times its size with `quant="int4"`.
    """
    is_archive = _read_magic(path).startswith(b"PK")
    try:
        in_place = is_archive and _is_uncompressed(path)
        tensors = _unpickle(path, "meta" if in_place else "cpu")
        if in_place and not all(t.is_contiguous() and _file_offset(t) for t in tensors.values()):
            in_place, tensors = False, _unpickle(path, "cpu")
    except CheckpointError:
        raise
    except pickle.UnpicklingError as error:
        raise damaged(path, "it is corrupt, or would have to run code to load") from error
    except Exception as error:  # a corrupt archive fails in many ways
        raise damaged(path, "it is truncated, or was not written by torch.save") from error
    listed = Tensors()
    for name, tensor in tensors.items():
        _check_entry(path, name, shape := tuple(tensor.shape))
        if in_place:
            offset, values = _file_offset(tensor), None
            is_whole = 0 <= offset <= path.stat().st_size - tensor.nbytes
        else:
            offset, values = 0, tensor.detach()
            is_whole = not tensor.is_meta and tensor.nbytes <= tensor.untyped_storage().nbytes()
        if not is_whole:
            raise damaged(path, f"the tensor {name} is larger than the values stored for it")
        listed[name] = StoredTensor(name, path, shape, tensor.dtype, offset, values)
    return listed


def _is_uncompressed(path: Path) -> bool:
    """Return whether the archive is as `torch.save` wrote it: uncompressed and little-endian."""
    with zipfile.ZipFile(path) as archive:
        size = sum(entry.file_size for entry in archive.infolist())
        if size > max(MAX_COMPRESSION * path.stat().st_size, files.MAX_BYTES):
            raise damaged(path, f"it would unpack to {size:,} bytes")
        return all(
            entry.compress_type == zipfile.ZIP_STORED
            and entry.flag_bits & 0x800  # torch sets this; another archiver moves the data
            and (not entry.filename.endswith("/byteorder") or archive.read(entry) == b"little")
            for entry in archive.infolist()
        )


def _file_offset(tensor: Tensor) -> int:
    """Return where a tensor that was loaded to the meta device is in its file, or 0 if unknown."""
    start = getattr(tensor.untyped_storage(), "_checkpoint_offset", None)
    return start + int(tensor.storage_offset()) * tensor.element_size() if start else 0


def _unpickle(path: Path, device: str) -> dict[str, Tensor]:
    content = torch.load(path, map_location=device, weights_only=True)
    if not isinstance(content, dict) or not all(
        isinstance(name, str)
        and isinstance(t, Tensor)
        and t.layout is torch.strided
        and not t.is_nested
        for name, t in content.items()
    ):
        raise CheckpointError(f"{path} is not a state dict; it must map names to tensors")
    return content
