"""Pairs a model's parameters with a checkpoint's tensors, and refuses any that do not fit."""

import re

import torch
from torch import Tensor

from boostr.checkpoint.quantized import StoredCodes
from boostr.checkpoint.stored import Stored
from boostr.errors import CheckpointError
from boostr.models import Decoder
from boostr.models.families import Family
from boostr.quant.surgery import float_layers

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"

_OLD_SPELLINGS = (
    (re.compile(r"^model\.(?=backbone\.|lm_head\.)"), ""),  # some Codestral files
    (re.compile(r"^backbone\.embedding\."), "backbone.embeddings."),  # state-spaces
)


def respelled(tensors: dict[str, Stored]) -> dict[str, Stored]:
    """Under today's names, and without the RoPE buffers that old versions saved."""
    current: dict[str, Stored] = {}
    for name, stored in tensors.items():
        for pattern, replacement in _OLD_SPELLINGS:
            name = pattern.sub(replacement, name)
        if name in current:
            raise CheckpointError(
                f"{stored.path} holds both {stored.name} and {current[name].name}"
            )
        if not name.endswith("rotary_emb.inv_freq"):
            current[name] = stored
    return current


def merge_tied(tensors: dict[str, Stored], family: Family) -> bool:
    """Keep a tied table once, as the embedding. False if the two are stored and differ."""
    embedding, head = family.checkpoint_name(EMBEDDING), family.checkpoint_name(HEAD)
    if head in tensors:
        if embedding in tensors and not tensors[embedding].equals(tensors[head]):
            return False
        tensors.setdefault(embedding, tensors.pop(head))
    return True


def matched(
    model: Decoder, family: Family, tensors: dict[str, Stored], where: str
) -> dict[Tensor, Stored]:
    """The stored tensor for each of the model's parameters."""
    wanted = {family.checkpoint_name(name): tensor for name, tensor in model.named_parameters()}
    faults = []
    if missing := [name for name in wanted if name not in tensors]:
        faults.append(f"is missing the tensors {_listed(missing)}")
    if unexpected := [tensors[name].name for name in tensors if name not in wanted]:
        faults.append(f"has the unexpected tensors {_listed(unexpected)}")
    if faults:
        raise CheckpointError(
            f"{where} {' and '.join(faults)}. Check that config.json belongs to these weights, "
            "and that they were saved and downloaded whole"
        )
    projections = {layer.weight for layer in float_layers(model).values()}
    for name, parameter in wanted.items():
        stored = tensors[name]
        if stored.shape != parameter.shape:
            raise CheckpointError(
                f"{stored.path}: the tensor {stored.name} has shape {list(stored.shape)}, but the "
                f"config implies {list(parameter.shape)}. Check that the two belong together"
            )
        may_be_coded = isinstance(stored, StoredCodes) and parameter in projections
        if stored.dtype not in FLOATS and not may_be_coded:
            raise CheckpointError(
                f"{stored.path}: the tensor {stored.name} is {stored.dtype}, but only projections "
                "and embeddings can be quantised"
            )
    return {parameter: tensors[name] for name, parameter in wanted.items()}


def _listed(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
