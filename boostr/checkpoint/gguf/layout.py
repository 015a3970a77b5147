"""Applies a family's table of GGUF tensors: which tensors of a file hold one of the model's."""

import math
import re
from dataclasses import dataclass

import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from boostr.checkpoint.tensors import Shape
from boostr.errors import CheckpointError
from boostr.models.config import Config
from boostr.models.gguf import Architecture, Stored, holds
from boostr.models.mtp import Mtp
from boostr.models.registry import find_family

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
FLOATS = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}


@dataclass(frozen=True)
class Part:
    """A tensor of the file. It holds the model's `rows`, or all of them in order."""

    name: str
    shape: Shape
    rows: Tensor | None
    transposed: bool


@dataclass(frozen=True)
class Form:
    """One way in which a file holds a tensor of the model."""

    names: tuple[str, ...]
    rule: Stored

    def parts(self, config: Config, shape: Shape, is_stack: bool) -> list[Part]:
        """Return the file's tensors for a tensor of this shape."""
        stack, (count, *row) = tuple(shape[:is_stack]), shape[is_stack:]
        row = [math.prod(row)] if row else []  # a convolution's [1, taps] is [taps]
        if self.rule.rows is None:
            return [Part(self.names[0], (*stack, count, *row), None, False)]
        chosen = self.rule.rows(config, torch.arange(count, device="cpu"))
        parts: list[Part] = []
        each = [chosen] if isinstance(chosen, Tensor) else chosen
        for name, rows in zip(self.names, each, strict=True):
            own, transposed = (*stack, *rows.shape, *row), self.rule.transposed and not parts
            own = (*own[:-2], own[-1], own[-2]) if transposed else own
            parts.append(Part(name, own, rows, transposed))
        return parts

    def columns(self, config: Config, width: int) -> Tensor | None:
        """Return the model's column for each of the file's, unless they are the same."""
        if self.rule.columns is None:
            return None
        order = self.rule.columns(config, same := torch.arange(width, device="cpu"))
        return None if torch.equal(order, same) else order


def places(parts: list[Part]) -> Tensor | None:
    """Return where each of the model's rows is among those of the parts, unless they are alike."""
    listed = [part.rows.flatten() for part in parts if part.rows is not None]
    return torch.cat(listed).argsort() if listed else None


def heads(parts: list[Part]) -> int | None:
    """Return the number of heads if the first part holds a transposed matrix for each."""
    return parts[0].shape[0] if parts[0].transposed else None


def forms_of(architecture: Architecture, key: str) -> list[Form]:
    """Return the forms for a key of the `state_dict`. The first is the one that is written."""
    block, path, suffix = "", key, ""
    if key.startswith("layers."):
        _, layer, rest = key.split(".", 2)
        block, path = f"blk.{layer}.", f".{rest}"
    if path not in architecture.tensors:
        path, dot, leaf = path.rpartition(".")
        suffix = dot + leaf
    forms, entry = [], architecture.tensors.get(path)
    while entry is not None:
        rule = Stored(entry) if isinstance(entry, str) else entry
        names = (rule.names,) if isinstance(rule.names, str) else rule.names
        forms.append(Form(tuple(block + name + suffix for name in names), rule))
        entry = rule.otherwise
    if not forms:
        raise CheckpointError(f"llama.cpp's {architecture.name} has no tensor for {key}")
    return forms


def mtp_forms_of(architecture: Architecture, mtp: Mtp, block: int, key: str) -> list[Form]:
    """Return the forms for a key of a multi-token prediction head, which is all in one `block`."""
    module, _, leaf = key.rpartition(".")
    if (name := mtp.gguf.get(module)) is None:
        return forms_of(architecture, re.sub(r"^layers\.\d+", f"layers.{block}", key))
    norm = forms_of(architecture, "norm.weight")[0].rule
    rule = Stored(name, change=norm.change if module.endswith("norm") else None)
    return [Form((f"blk.{block}.{name}.{leaf}",), rule)]


def architecture_of(config: Config) -> Architecture:
    """Return the architecture that a model is written in."""
    for architecture in find_family(config.model_type).gguf:
        if holds(architecture.writes, config):
            return architecture
    raise CheckpointError(f"its family is {config.model_type}, which has no GGUF architecture")


def tensor_names(config: Config, key: str) -> tuple[str, ...]:
    """Return the GGUF tensors that a key of the `state_dict` is written as. Most are one."""
    return forms_of(architecture_of(config), key)[0].names


def column_order(config: Config, key: str, width: int) -> Tensor | None:
    """Return the `order` that a quantised weight needs for its blocks to be written as they are."""
    return forms_of(architecture_of(config), key)[0].columns(config, width)


def byte_order(order: Tensor, block: int, size: int) -> Tensor | None:
    """If an order of columns moves whole blocks, of `size` bytes each, return that of the bytes."""
    starts = order[::block, None]
    if (starts % block).any() or not torch.equal(order, _runs(starts, block)):
        return None
    return _runs(starts // block * size, size)


def _runs(starts: Tensor, length: int) -> Tensor:
    return (starts + torch.arange(length, device="cpu")).flatten()
