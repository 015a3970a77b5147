"""Read a GGUF file's tensors in the model's shapes and row order."""

from dataclasses import dataclass, replace

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from boostr.checkpoint.files import damaged
from boostr.checkpoint.gguf import layout
from boostr.checkpoint.gguf.header import Entry, size_of
from boostr.checkpoint.gguf.layout import FLOATS
from boostr.checkpoint.quantized import StoredQuantized
from boostr.checkpoint.tensors import StoredTensor
from boostr.errors import CheckpointError
from boostr.models.config import Config
from boostr.ops.integer import bands
from boostr.quant.blocks import SCHEMES, write_blocks
from boostr.quant.weights import QuantizedWeight, new_weight


@dataclass(frozen=True, kw_only=True)
class Interleaved(StoredTensor):
    """A query or key projection, whose rows llama.cpp permutes within each head."""

    head: int

    def read(self, rows: slice | None = None) -> Tensor:
        if rows is None:
            return layout.in_halves(super().read(), self.head)
        before = rows.start % self.head
        heads = super().read(slice(rows.start - before, rows.stop + -rows.stop % self.head))
        return layout.in_halves(heads, self.head)[before : before + rows.stop - rows.start]

    def read_into(self, target: Tensor) -> None:
        for rows in bands(self.shape, 1 << 19, self.head):
            target.view(self.shape)[rows] = self.read(rows)


@dataclass(frozen=True, kw_only=True)
class Blocks(StoredQuantized):
    """A quantised matrix, stored as rows of bytes. Rare types are loaded as int8."""

    type: Type

    def empty_weight(self, shape: tuple[int, ...]) -> QuantizedWeight:
        return new_weight(shape, self.scheme)

    def read_weight(self, weight: QuantizedWeight) -> None:
        try:
            for rows in weight.bands():
                self._read_rows(weight, rows, self.tensors[0].read(rows))
        except ValueError:
            raise damaged(self.path, f"{self.name} holds a scale that is not finite") from None

    def _read_rows(self, weight: QuantizedWeight, rows: slice, raw: Tensor) -> None:
        if self.type.name in SCHEMES:
            write_blocks(weight, rows, raw)
            return
        with np.errstate(all="ignore"):
            flat = gguf.dequantize(raw.numpy().reshape(1, -1), self.type)
        weight.round_rows(rows, torch.from_numpy(flat).view(len(raw), -1).to(weight.device))


def stored_tensor(entry: Entry, config: Config) -> StoredTensor:
    head = layout.interleaved_head(entry.name, config)
    if head and entry.shape[0] % head:
        raise _wrong_shape(entry, f"whole heads of {head} rows")
    if entry.type not in FLOATS:
        return _blocks(entry, head)
    stored = plain(entry)
    if shapes := layout.reshaped(entry.name, config):
        if entry.shape not in shapes and (1, *entry.shape) != shapes[1]:
            raise _wrong_shape(entry, str(list(shapes[1])))
        stored = replace(stored, shape=shapes[0])
    if entry.name.endswith(layout.DECAY):  # the file holds -exp(A_log)
        if not (rates := -stored.read().double()).gt(0).all():
            raise damaged(entry.path, f"{entry.name} holds a value that is not negative")
        return replace(stored, dtype=torch.float32, values=rates.log().float())
    if head and len(entry.shape) == 1:
        return replace(stored, values=layout.in_halves(stored.read(), head))
    return Interleaved(**vars(stored), head=head) if head else stored


def plain(entry: Entry) -> StoredTensor:
    """Return a float tensor exactly as the file stores it."""
    if entry.type not in FLOATS:
        raise CheckpointError(f"{entry.path}: {entry.name} must be floats, not {entry.type.name}")
    return StoredTensor(entry.name, entry.path, entry.shape, FLOATS[entry.type], entry.offset)


def _blocks(entry: Entry, head: int | None) -> Blocks:
    shape, kind = (entry.shape[0], size_of(entry.shape[1:], entry.type)), entry.type
    raw = StoredTensor(entry.name, entry.path, shape, torch.uint8, entry.offset)
    if len(entry.shape) != 2:
        raise raw.error(f"is {kind.name}, but only projections and embeddings can be quantised")
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        raise raw.error(f"is {kind.name}, which boostr cannot read; use another file") from None
    scheme = SCHEMES.get(kind.name, SCHEMES["Q8_0"])
    parts = (Interleaved(**vars(raw), head=head) if head else raw,)
    stored = raw.name, raw.path, entry.shape, raw.dtype
    return Blocks(*stored, scheme=scheme, tensors=parts, type=kind)


def _wrong_shape(entry: Entry, expected: str) -> CheckpointError:
    found = f"the tensor {entry.name} has shape {list(entry.shape)}"
    return damaged(entry.path, f"{found}, but its metadata implies {expected}")
