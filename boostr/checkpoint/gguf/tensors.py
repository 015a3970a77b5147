"""A GGUF file's tensors, as the loader takes them: in the model's shapes and order of rows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from boostr.checkpoint.gguf import layout
from boostr.checkpoint.gguf.blocks import BLOCK, BY_BITS, FLOATS, from_blocks
from boostr.checkpoint.gguf.header import Entry, size_of
from boostr.checkpoint.quantized import Coded
from boostr.checkpoint.stored import Stored, damaged
from boostr.errors import CheckpointError
from boostr.models.config import Config
from boostr.ops.integer import bands
from boostr.quant.schemes import Scheme, inverse_of
from boostr.quant.weights import QuantizedWeight

# Their blocks too are an fp16 scale times 32 integers, which int8 holds as they are.
WIDENED = Type.Q5_0, Type.IQ4_NL


@dataclass(frozen=True, kw_only=True)
class Interleaved(Stored):
    """Queries or keys, which are read a whole head at a time."""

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
class Blocks(Coded):
    """A matrix of any quantised type. Those that our formats cannot hold are rounded to int8."""

    type: Type
    raw: Stored  # a row of bytes for each row

    def parts(self) -> list[Stored]:
        return [self.raw]

    def read_weight(self, weight: QuantizedWeight) -> None:
        try:
            for rows in weight.bands():
                self._read_band(weight, rows, self.raw.read(rows))
        except ValueError:
            raise damaged(self.path, f"{self.name} holds a scale that is not finite") from None

    def _read_band(self, weight: QuantizedWeight, rows: slice, raw: Tensor) -> None:
        if self.type in BY_BITS.values():
            words, scales = from_blocks(raw, self.scheme.bits)
            if not scales.isfinite().all():
                raise ValueError
            weight.write_codes(rows, words)
            weight.write_scales(rows, scales)
            return
        with np.errstate(all="ignore"):
            flat = gguf.dequantize(raw.numpy().reshape(1, -1), self.type)
        values = torch.from_numpy(flat).view(len(raw), -1)
        if self.type in WIDENED:
            groups = self.scheme.grouped(values)
            scales = raw.view(torch.float16).view(*groups.shape[:2], -1)[..., :1].float()
            codes = self.scheme.nearest_(groups * inverse_of(scales))
            weight.set_rows(rows, codes.flatten(1), scales[..., 0])
        else:
            weight.round_rows(rows, values.to(weight.device))


def stored_tensors(entries: dict[str, Entry], config: Config) -> Iterator[Stored]:
    for entry in entries.values():
        head = layout.interleaved_head(entry.name, config)
        if head and entry.shape[0] % head:
            raise _misshapen(entry, f"whole heads of {head} rows")
        yield _floats(entry, config, head) if entry.type in FLOATS else _blocks(entry, head)


def plain(entry: Entry) -> Stored:
    """Floats, as they lie."""
    if entry.type not in FLOATS:
        raise CheckpointError(f"{entry.path}: {entry.name} must be floats, not {entry.type.name}")
    return Stored(entry.name, entry.path, entry.shape, FLOATS[entry.type], entry.offset)


def _floats(entry: Entry, config: Config, head: int | None) -> Stored:
    stored = plain(entry)
    if shapes := layout.reshaped(entry.name, config):
        if entry.shape not in shapes and (1, *entry.shape) != shapes[1]:
            raise _misshapen(entry, str(list(shapes[1])))
        stored = replace(stored, shape=shapes[0])
    if entry.name.endswith(layout.DECAY):
        if not (rates := -stored.read().double()).gt(0).all():
            raise damaged(entry.path, f"{entry.name} holds a value that is not negative")
        return replace(stored, dtype=torch.float32, loaded=rates.log().float())
    if head and len(entry.shape) == 1:
        return replace(stored, loaded=layout.in_halves(stored.read(), head))
    return Interleaved(**vars(stored), head=head) if head else stored


def _blocks(entry: Entry, head: int | None) -> Blocks:
    if len(entry.shape) != 2:
        raise CheckpointError(
            f"{entry.path}: the tensor {entry.name} is {entry.type.name}, but only projections "
            "and embeddings can be quantised"
        )
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[entry.type][1]), np.uint8), entry.type)
    except NotImplementedError:
        raise CheckpointError(
            f"{entry.path}: boostr cannot read {entry.name}, whose type is {entry.type.name}; "
            "take another quantisation of the model"
        ) from None
    shape = entry.shape[0], size_of(entry.shape[1:], entry.type)
    raw = Stored(entry.name, entry.path, shape, torch.uint8, entry.offset)
    return Blocks(
        entry.name,
        entry.path,
        entry.shape,
        torch.uint8,
        scheme=Scheme("int4" if entry.type == Type.Q4_0 else "int8", (1, BLOCK)),
        type=entry.type,
        raw=Interleaved(**vars(raw), head=head) if head else raw,
    )


def _misshapen(entry: Entry, expected: str) -> CheckpointError:
    found = f"the tensor {entry.name} has shape {list(entry.shape)}"
    return damaged(entry.path, f"{found}, but its metadata implies {expected}")
