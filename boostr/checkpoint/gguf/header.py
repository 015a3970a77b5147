"""Parses the metadata and the table of tensors at the start of a GGUF file.

The gguf package's reader is not used, because it maps the file, trusts the lengths in it, and takes
ten seconds on a large vocabulary.
"""

import math
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGUFValueType
from gguf import GGMLQuantizationType as Type

from boostr.checkpoint import files
from boostr.checkpoint.files import MAX_BYTES, MAX_VALUES, damaged, truncated
from boostr.checkpoint.source import GGUF_MAGIC, Source
from boostr.errors import CheckpointError

Metadata = dict[str, Any]

_NUMBERS: dict[int, np.dtype[Any]] = {
    kind: np.dtype(kind.name.lower()).newbyteorder("<")
    for kind in GGUFValueType
    if kind not in (GGUFValueType.STRING, GGUFValueType.ARRAY)
}
MAX_NAMES = 100_000  # the limit on a file's keys, and on its tensors
_LENGTH = struct.Struct("<Q")
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


@dataclass(frozen=True)
class Entry:
    name: str
    path: Path
    shape: tuple[int, ...]  # in torch's order
    type: Type
    offset: int  # of its bytes in the file


def size_of(shape: tuple[int, ...], kind: Type) -> int:
    """Return the size of a tensor in bytes."""
    values, size = GGML_QUANT_SIZES[kind]
    return math.prod(shape) // values * size


def read_header(source: Source) -> tuple[Metadata, dict[str, Entry]]:
    """Return the metadata and the tensors of a GGUF file, or of all the parts of a split one."""
    assert source.gguf is not None
    metadata, entries = _read_part(source, source.gguf)
    if (count := metadata.get("split.count", 0)) in (0, 1):
        return metadata, entries
    named = _PART.fullmatch(source.gguf)
    if not named or type(count) is not int or int(named[2]) != count:
        raise CheckpointError(
            f"{source.name} is one of {count!r:.20} parts of a model; restore the parts' original "
            "names, which end like -00001-of-00002.gguf"
        )
    mixed = CheckpointError(f"the parts of {source.name} do not belong together; fetch them again")
    entries = {}
    for number in range(count):
        own, part = _read_part(source, f"{named[1]}-{number + 1:05}-of-{named[2]}.gguf")
        if own.get("split.no") != number:
            raise mixed
        metadata = metadata if number else own
        entries |= part
    if len(entries) != metadata.get("split.tensors.count"):
        raise mixed
    return metadata, entries


def _read_part(source: Source, name: str) -> tuple[Metadata, dict[str, Entry]]:
    if (path := source.find(name)) is None:
        raise CheckpointError(f"{source.name} is split, and lacks the part {name}; fetch that too")
    try:
        with path.open("rb") as file:
            return _Parser(file, path).parsed()
    except UnicodeDecodeError:
        raise damaged(path, "its header holds text that is not UTF-8") from None
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error


class _Parser:
    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file, self._path, self._size = file, path, path.stat().st_size
        self._at = 0
        self._values_left = MAX_VALUES  # shared by all arrays; a large vocabulary uses a third

    def parsed(self) -> tuple[Metadata, dict[str, Entry]]:
        self._check_start()
        tensors, keys = self._count(MAX_NAMES), self._count(MAX_NAMES)
        metadata: Metadata = {}
        for _ in range(keys):
            if (key := self._name()) in metadata:
                raise damaged(self._path, f"it has the key {key!r:.80} twice")
            metadata[key] = self._value(self._integer(4))
        table = {}
        for _ in range(tensors):
            if (name := self._name()) in table:
                raise damaged(self._path, f"it has the tensor {name!r:.80} twice")
            table[name] = (*self._shape_and_type(name), self._integer(8))
        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise damaged(self._path, "its general.alignment is not a power of two")
        start = self._at + -self._at % alignment
        entries = [Entry(n, self._path, *row[:2], start + row[2]) for n, row in table.items()]
        self._check_places(entries, alignment)
        return metadata, {entry.name: entry for entry in entries}

    def _check_start(self) -> None:
        files.refuse_lfs_pointer(start := self._file.read(64), str(self._path))
        if not start:
            raise damaged(self._path, "it is empty")
        self._file.seek(0)
        if self._take(4) != GGUF_MAGIC:
            raise damaged(self._path, "it does not start as a GGUF file does")
        if (version := self._integer(4)) not in (2, 3):
            found = "is big-endian" if version in (2 << 24, 3 << 24) else f"has version {version}"
            raise CheckpointError(
                f"{self._path} {found}; boostr reads little-endian GGUF files of versions 2 and 3"
            )

    def _check_places(self, entries: list[Entry], alignment: int) -> None:
        end = self._at
        for entry in sorted(entries, key=lambda entry: entry.offset):
            if entry.offset != end + -end % alignment:
                raise damaged(self._path, f"the tensor {entry.name} is not where it should be")
            if (end := entry.offset + size_of(entry.shape, entry.type)) > self._size:
                raise truncated(self._path, f"before the end of the tensor {entry.name}")
        if self._size > end + -end % alignment:
            raise damaged(self._path, f"{self._size - end} stray bytes follow its last tensor")

    def _shape_and_type(self, name: str) -> tuple[tuple[int, ...], Type]:
        if not 1 <= (dimensions := self._integer(4)) <= 4:
            raise damaged(self._path, f"the tensor {name!r:.80} has {dimensions} dimensions")
        shape = tuple(self._integer(8) for _ in range(dimensions))[::-1]
        if (number := self._integer(4)) not in GGML_QUANT_SIZES:
            raise CheckpointError(
                f"{self._path}: the tensor {name} has the unknown type {number}. If the file is "
                "not damaged, upgrade the gguf package, or take another quantisation"
            )
        if 0 in shape or shape[-1] % GGML_QUANT_SIZES[Type(number)][0]:
            raise damaged(self._path, f"the tensor {name} has the impossible shape {list(shape)}")
        return shape, Type(number)

    def _value(self, kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return self._text()
        if kind != GGUFValueType.ARRAY:
            [number] = self._numbers(kind, 1)
            # Parse the shortest decimal form, so that 1e-5 does not come back as 9.99999974e-6.
            return float(str(number)) if number.dtype.kind == "f" else number.item()
        kind, count = self._integer(4), self._count(self._values_left)
        self._values_left -= count
        if kind == GGUFValueType.STRING:
            return self._texts(count)
        return self._numbers(kind, count).tolist()

    def _numbers(self, kind: int, count: int) -> np.ndarray[Any, Any]:
        if kind not in _NUMBERS:
            raise damaged(self._path, f"its header has a value of the unknown type {kind}")
        dtype = _NUMBERS[kind]
        return np.frombuffer(self._take(count * dtype.itemsize), dtype)

    def _count(self, most: int) -> int:
        if (count := self._integer(8)) > most:
            raise damaged(self._path, f"its header gives the impossible count {count}")
        return count

    def _name(self) -> str:
        return files.check_name(self._text(), self._path)

    def _text(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode()

    def _texts(self, count: int) -> list[str]:
        """Read a vocabulary's strings from a buffer, three times as fast as `_text` would."""
        texts: list[str] = []
        while len(texts) < count:
            buffer, at = self._file.read(min(32 * count, 1 << 16)), 0
            length_at, append, size = _LENGTH.unpack_from, texts.append, len(buffer)
            for _ in range(count - len(texts) - 1):
                if (start := at + 8) > size or (end := start + length_at(buffer, at)[0]) > size:
                    break
                append(buffer[start:end].decode())
                at = end
            self._at += at
            self._file.seek(self._at)
            append(self._text())  # the last, or one that the buffer lacks: this checks the limits
        return texts

    def _integer(self, size: int) -> int:
        return int.from_bytes(self._take(size), "little")

    def _take(self, size: int) -> bytes:
        self._at += size
        if self._at > MAX_BYTES:
            raise damaged(self._path, f"its header claims to be over {MAX_BYTES:,} bytes")
        if self._at > self._size:
            raise truncated(self._path, "inside its header")
        return self._file.read(size)
