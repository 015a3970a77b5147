"""Match a model's parameters and buffers with a checkpoint's tensors, and check that they fit."""

from collections.abc import Container
from dataclasses import replace
from itertools import filterfalse

import torch
from torch import Tensor

from boostr.checkpoint.gptq import StoredGptq
from boostr.checkpoint.quantized import StoredQuantized
from boostr.checkpoint.reading import Checkpoint
from boostr.checkpoint.split_experts import with_experts_joined
from boostr.checkpoint.tensors import FLOATS, Shape, StoredTensor, Tensors
from boostr.errors import CheckpointError
from boostr.models import Decoder
from boostr.models.layers import Router
from boostr.models.layers.linear import StackedLinear
from boostr.models.registry import WHOLE_STACKS, expert_names
from boostr.quant.surgery import float_layers

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"

# For each tensor of the model, the stored tensor, or one for each expert if it is a stack.
Matches = dict[Tensor, list[StoredTensor]]


def resolve_tied(checkpoint: Checkpoint) -> Checkpoint:
    """Keep a tied weight only under the embedding's name, or untie it if the stored two differ."""
    embedding, head = map(checkpoint.family.checkpoint_name, (EMBEDDING, HEAD))
    tensors = dict(checkpoint.tensors)
    if not checkpoint.config.tie_word_embeddings or head not in tensors:
        return checkpoint
    if embedding in tensors and not tensors[embedding].equals(tensors[head]):
        return replace(checkpoint, config=replace(checkpoint.config, tie_word_embeddings=False))
    tensors.setdefault(embedding, tensors.pop(head))
    return replace(checkpoint, tensors=tensors)


def match_tensors(model: Decoder, checkpoint: Checkpoint) -> Matches:
    tensors, where = checkpoint.tensors, checkpoint.source.name
    stacks = {layer.weight for layer in model.modules() if isinstance(layer, StackedLinear)}
    wanted: dict[Tensor, list[str]] = {}
    # A bad config could ask for too many names even to list. A stack has one for each expert.
    slices = sum(t.shape[0] for t in tensors.values() if len(t.shape) == 3 and t.numel)
    budget = 2 * (len(tensors) + slices) + 1000
    for key, tensor in model.state_dict(keep_vars=True).items():
        name = checkpoint.family.checkpoint_name(key)
        is_split = tensor in stacks and expert_names(name, 1) != [name]
        if is_split and (budget := budget - len(tensor)) < 0:
            raise CheckpointError(f"{where} has too few tensors for {len(tensor)} experts")
        wanted.setdefault(tensor, expert_names(name, len(tensor)) if is_split else [name])
    all_names = {name: None for names in wanted.values() for name in names}
    tensors = _without_zero_biases(_with_stacks_split(tensors, all_names), all_names)
    # gpt-oss, whose stacks are transposed, interleaves its gate and up rows.
    tensors = with_experts_joined(tensors, filterfalse(checkpoint.family.is_transposed, all_names))
    packed = (name for name, stored in tensors.items() if isinstance(stored, StoredGptq))
    is_transposed = any(checkpoint.family.is_transposed(wanted[stack][0]) for stack in stacks)
    if is_transposed and any(".experts." in name for name in packed):
        raise CheckpointError(
            f"{where} has its experts in GPTQ's or AWQ's layout, which boostr does not support for "
            f"{checkpoint.config.model_type}. Use a version in MXFP4, in floats or in GGUF"
        )
    check_names(all_names, tensors, where)

    quantizable = {layer.weight for layer in float_layers(model).values()}
    quantizable |= {layer.weight for layer in model.modules() if isinstance(layer, Router)}
    matches = Matches()
    for tensor, names in wanted.items():
        parts = [tensors[name] for name in names]
        is_whole = tensor not in stacks or (len(parts[0].shape) == 3 and len(parts) == 1)
        shape = tensor.shape if is_whole else tensor.shape[1:]
        for stored in parts:
            _check_fit(stored, shape, tensor.dtype, tensor in quantizable)
            if _quantization(stored) != _quantization(parts[0]):
                raise stored.error(f"is not quantised like {parts[0].name}, in the same layer")
        matches[tensor] = parts[0].unbind() if is_whole and tensor in stacks else parts
    return matches


def _with_stacks_split(tensors: Tensors, wanted: Container[str]) -> Tensors:
    """Cut experts that are stored whole, as transformers holds them, if they are wanted singly."""
    found = dict(tensors)
    for name, stack in tensors.items():
        module, _, leaf = name.rpartition(".")
        kinds = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
        first = f"{module}.0.{kinds[0]}.weight"
        if leaf not in WHOLE_STACKS or first not in wanted or first in tensors:
            continue
        is_plain = type(stack) is StoredTensor and len(stack.shape) == 3 and stack.numel
        count, outputs, inputs = stack.shape if is_plain else (0, 0, 0)
        if f"{module}.{count - 1}.{kinds[0]}.weight" not in wanted or outputs % len(kinds):
            raise stack.error(f"is not a float stack of the config's experts: {list(stack.shape)}")
        parts = found.pop(name).reshaped(count * len(kinds), outputs // len(kinds), inputs)
        names = (f"{module}.{expert}.{kind}.weight" for expert in range(count) for kind in kinds)
        found |= dict(zip(names, parts.unbind(), strict=True))
    return found


def _without_zero_biases(tensors: Tensors, wanted: Container[str]) -> Tensors:
    """Drop the biases of zeros that AutoGPTQ gave to the layers that have none."""
    return {
        name: stored
        for name, stored in tensors.items()
        if name in wanted
        or not name.endswith(".bias")
        or not isinstance(tensors.get(name.removesuffix("bias") + "weight"), StoredGptq)
        or stored.read().float().any()
    }


def check_names(wanted: dict[str, None], tensors: Tensors, where: str) -> None:
    def listed(names: list[str]) -> str:
        return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")

    faults = []
    if missing := [name for name in wanted if name not in tensors]:
        faults.append(f"is missing the tensors {listed(missing)}")
    if unexpected := [tensors[name].name for name in tensors if name not in wanted]:
        faults.append(f"has the unexpected tensors {listed(unexpected)}")
    if faults:
        raise CheckpointError(
            f"{where} {' and '.join(faults)}. Check that the config belongs to these weights, "
            "and that they were saved and downloaded completely"
        )


def _check_fit(stored: StoredTensor, shape: Shape, dtype: torch.dtype, is_matrix: bool) -> None:
    if stored.shape != shape:
        raise stored.error(f"has shape {list(stored.shape)}, but the config implies {list(shape)}")
    if stored.dtype not in (*FLOATS, dtype) and not (is_matrix and _quantization(stored)):
        raise stored.error(f"is {stored.dtype}; only projections and embeddings can be quantised")


def _quantization(stored: StoredTensor) -> object:
    return isinstance(stored, StoredQuantized) and (stored.scheme, stored.parts()[-1].dtype)
