"""Finds each tensor of a model in a GGUF file, and puts it in the model's shape and order."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from boostr.checkpoint.files import damaged
from boostr.checkpoint.gguf import layout
from boostr.checkpoint.gguf.header import Entry
from boostr.checkpoint.gguf.layout import Form
from boostr.checkpoint.gguf.tensors import Blocks, as_floats, gathered, in_file, joined
from boostr.checkpoint.matching import check_names
from boostr.checkpoint.quantized import StoredQuantized
from boostr.checkpoint.tensors import Shape, StoredTensor, Tensors, TransposedTensor
from boostr.models import Decoder
from boostr.models.config import Config
from boostr.models.layers.linear import StackedLinear
from boostr.quant.surgery import float_layers

# Converters have options to join these, whatever the architecture.
_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


@dataclass(frozen=True)
class Wanted:
    """A tensor of the model, which is on the meta device, and its form in the file."""

    key: str
    tensor: Tensor
    form: Form
    is_stack: bool
    is_matrix: bool  # of a layer that can be quantised


def arrange(
    model: Decoder, forms_of: Callable[[str], list[Form]], entries: dict[str, Entry], where: str
) -> list[tuple[Wanted, StoredTensor]]:
    """Return each tensor of the model, once, with its source. Every entry must find a place.

    `forms_of` takes a key of the `state_dict`.
    """
    stacks = {p for m in model.modules() if isinstance(m, StackedLinear) for p in m.parameters()}
    matrices = {layer.weight for layer in float_layers(model).values()}
    wanted: dict[Tensor, Wanted] = {}
    for key, tensor in model.state_dict(keep_vars=True).items():
        forms = forms_of(key)
        form = next((f for f in forms if all(name in entries for name in f.names)), forms[0])
        wanted.setdefault(tensor, Wanted(key, tensor, form, tensor in stacks, tensor in matrices))
    by_name = {name: own for own in wanted.values() for name in own.form.names}
    tensors = _unfused({name: in_file(entry) for name, entry in entries.items()}, by_name)
    check_names(dict.fromkeys(by_name), tensors, where)
    return [(own, _arranged(own, tensors, model.config)) for own in wanted.values()]


def _unfused(tensors: Tensors, wanted: dict[str, Wanted]) -> Tensors:
    """Cut the tensors that the file joins, but that are wanted apart."""
    for name in [name for name in tensors if name not in wanted and name.count(".") == 3]:
        kind = name.split(".")[2]
        names = [name.replace(kind, member) for member in _FUSED.get(kind, ())]
        are_missing = all(n in wanted and n not in tensors for n in names)
        if not (names and are_missing and all(wanted[n].form.names == (n,) for n in names)):
            continue
        shapes = [tuple(wanted[n].tensor.shape) for n in names]
        axis = int(is_stack := wanted[names[0]].is_stack)
        total = sum(shape[axis] for shape in shapes)
        whole = _fitted(tensors.pop(name), (*shapes[0][:axis], total, *shapes[0][axis + 1 :]))
        cuts = torch.arange(total, device="cpu").split([shape[axis] for shape in shapes])
        for member, shape, rows in zip(names, shapes, cuts, strict=True):
            tensors[member] = gathered([whole], shape, is_stack, rows)
    return tensors


def _arranged(wanted: Wanted, tensors: Tensors, config: Config) -> StoredTensor:
    form, shape = wanted.form, tuple(wanted.tensor.shape)
    found = [tensors[name] for name in form.names]
    if sum(stored.numel for stored in found) != math.prod(shape):  # before any rows are listed
        raise _wrong_shape(found, shape)
    parts = form.parts(config, shape, wanted.is_stack)
    found = [stored if wanted.is_matrix else as_floats(stored) for stored in found]
    found = [_fitted(stored, part.shape) for stored, part in zip(found, parts, strict=True)]
    rows = layout.places(parts)
    order = form.columns(config, shape[-1]) if wanted.is_matrix else None
    pieces, heads = [stored for stored in found if isinstance(stored, Blocks)], layout.heads(parts)
    is_mixed = heads or len({piece.type for piece in pieces}) > 1
    if is_mixed and len(pieces) == len(parts) and rows is not None and order is None:
        return joined(pieces, shape, rows, heads)
    sources = [
        TransposedTensor.of(as_floats(stored)) if part.transposed else stored
        for stored, part in zip(found, parts, strict=True)
    ]
    stored = gathered(sources, shape, wanted.is_stack, rows, order)
    if change := form.rule.change:
        values = change.from_file(as_floats(stored).read().double()).float()
        if not values.isfinite().all():
            raise damaged(stored.path, f"{stored.name} holds a value that is out of its range")
        return StoredTensor(stored.name, stored.path, shape, values.dtype, values=values)
    if len(shape) == 1 and rows is not None:
        return stored.by_rows()
    return stored


def _fitted(stored: StoredTensor, shape: Shape) -> StoredTensor:
    """Check a shape. Writers differ in whether they keep the dimensions of size 1."""
    if stored.shape == shape:
        return stored
    is_alike = [n for n in stored.shape if n != 1] == [n for n in shape if n != 1]
    if not is_alike or (isinstance(stored, StoredQuantized) and stored.shape[-1] != shape[-1]):
        raise _wrong_shape([stored], shape)
    return stored.reshaped(*shape)


def _wrong_shape(found: list[StoredTensor], expected: Shape) -> Exception:
    shapes = " and ".join(f"{stored.name} has shape {list(stored.shape)}" for stored in found)
    return damaged(found[0].path, f"{shapes}, but its metadata implies {list(expected)}")
