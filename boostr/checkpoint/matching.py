"""Pairs a model's tensors with a checkpoint's, and refuses any that do not fit."""

import dataclasses

import torch
from torch import Tensor

from boostr.checkpoint import placing, quantization_config
from boostr.checkpoint.quantized import Coded
from boostr.checkpoint.stored import Stored
from boostr.errors import CheckpointError
from boostr.models import Decoder
from boostr.models.config import Config
from boostr.models.layers.linear import StackedLinear
from boostr.models.reader import reading
from boostr.models.registry import Family, by_expert
from boostr.quant.surgery import float_layers

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"


def respelled(tensors: dict[str, Stored], family: Family) -> dict[str, Stored]:
    """Under the names that the family writes, and without those that it does not read."""
    current: dict[str, Stored] = {}
    for given, stored in tensors.items():
        if (name := family.respelled(given)) is None:
            continue
        if name in current:
            raise CheckpointError(
                f"{stored.path} holds both {stored.name} and {current[name].name}"
            )
        current[name] = stored
    return current


def paired(
    config: Config, family: Family, tensors: dict[str, Stored], where: str
) -> tuple[Decoder, dict[Tensor, list[Stored]]]:
    """The model on the meta device, and what is stored for each of its tensors."""
    kept = {key: value for key, value in config.source.items() if key != quantization_config.KEY}
    config = dataclasses.replace(config, source=kept)  # the layers themselves say how they are held
    if config.tie_word_embeddings and not _merge_tied(tensors, family):
        config = dataclasses.replace(config, tie_word_embeddings=False)
    with reading(where):
        model = placing.skeleton(config)
    placing.require_values(model)
    return model, _matched(model, family, tensors, where)


def _merge_tied(tensors: dict[str, Stored], family: Family) -> bool:
    """Keep a tied table once, as the embedding. False if the two are stored and differ."""
    embedding, head = family.checkpoint_name(EMBEDDING), family.checkpoint_name(HEAD)
    if head in tensors:
        if embedding in tensors and not tensors[embedding].equals(tensors[head]):
            return False
        tensors.setdefault(embedding, tensors.pop(head))
    return True


def _matched(
    model: Decoder, family: Family, tensors: dict[str, Stored], where: str
) -> dict[Tensor, list[Stored]]:
    """What is stored for each parameter and buffer: a tensor, or for a stack each expert's."""
    stacks = {layer.weight for layer in model.modules() if isinstance(layer, StackedLinear)}
    wanted: dict[Tensor, list[str]] = {}
    room = 2 * len(tensors) + 1000  # for names; past that, there are too many even to list
    for own, shell in model.state_dict(keep_vars=True).items():
        name = family.checkpoint_name(own)
        if shell in stacks and by_expert(name, 1) != [name] and (room := room - len(shell)) < 0:
            raise CheckpointError(
                f"{where} has too few tensors for the config's {len(shell)} experts"
            )
        wanted.setdefault(shell, by_expert(name, len(shell)) if shell in stacks else [name])
    _check_names({name: None for names in wanted.values() for name in names}, tensors, where)
    projections = {layer.weight for layer in float_layers(model).values()}
    found = {}
    for shell, names in wanted.items():
        parts = [tensors[name] for name in names]
        whole = shell not in stacks or (len(parts[0].shape) == 3 and len(parts) == 1)
        for stored in parts:
            _check_fit(
                stored, shell.shape if whole else shell.shape[1:], shell, shell in projections
            )
            if _held_as(stored) != _held_as(parts[0]):
                raise CheckpointError(
                    f"{stored.path}: {stored.name} is not quantised as {parts[0].name} is, but a "
                    "layer's experts must all be alike"
                )
        found[shell] = parts[0].unstacked() if whole and shell in stacks else parts
    return found


def _check_names(wanted: dict[str, None], tensors: dict[str, Stored], where: str) -> None:
    faults = []
    if missing := [name for name in wanted if name not in tensors]:
        faults.append(f"is missing the tensors {_listed(missing)}")
    if unexpected := [tensors[name].name for name in tensors if name not in wanted]:
        faults.append(f"has the unexpected tensors {_listed(unexpected)}")
    if faults:
        raise CheckpointError(
            f"{where} {' and '.join(faults)}. Check that the config belongs to these weights, "
            "and that they were saved and downloaded whole"
        )


def _check_fit(stored: Stored, shape: torch.Size, shell: Tensor, is_projection: bool) -> None:
    if stored.shape != shape:
        raise CheckpointError(
            f"{stored.path}: the tensor {stored.name} has shape {list(stored.shape)}, but the "
            f"config implies {list(shape)}. Check that the two belong together"
        )
    may_be_coded = isinstance(stored, Coded) and is_projection
    if stored.dtype not in (*FLOATS, shell.dtype) and not may_be_coded:
        raise CheckpointError(
            f"{stored.path}: the tensor {stored.name} is {stored.dtype}, but only projections "
            "and embeddings can be quantised"
        )


def _held_as(stored: Stored) -> object:
    return (stored.scheme, stored.parts()[-1].dtype) if isinstance(stored, Coded) else None


def _listed(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
