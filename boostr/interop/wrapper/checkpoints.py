"""Writes the folders of `save_pretrained`, and renames their tensors when Trainer resumes."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from boostr.checkpoint import saving
from boostr.checkpoint.adapter_config import ADAPTER_CONFIG
from boostr.checkpoint.adapter_saving import find_base, write_adapter
from boostr.checkpoint.atomic import claimed, replacing
from boostr.checkpoint.building import build_on_meta
from boostr.checkpoint.files import read_json, write_json
from boostr.checkpoint.reading import is_unused
from boostr.checkpoint.savable import savable
from boostr.checkpoint.source import Source
from boostr.checkpoint.tensors import WEIGHTS, write_safetensors
from boostr.checkpoint.tokenizer import TOKENIZER_FILES, find_tokenizer
from boostr.checkpoint.writing import write_generation_files
from boostr.errors import CheckpointError
from boostr.interop.wrapper.adapters import peft_layers
from boostr.lora.surgery import adapted_layers, has_adapter, token_layers
from boostr.models import Config, Decoder
from boostr.models.registry import expert_names, find_family
from boostr.quant.layers import STACKS
from boostr.quant.surgery import quantized_layers

Paths = Mapping[str, str]  # the path in the wrapper of each of the decoder's children


def save(
    decoder: Decoder,
    paths: Paths,
    folder: Path,
    config: Config,
    generation: dict[str, Any],
    gathered: Mapping[str, Tensor] | None,
) -> None:
    """Save a checkpoint or an adapter, with the wrapper's `state_dict` if one was `gathered`."""
    if peft_layers(decoder):
        raise CheckpointError(
            "this model has peft's layers in it; save the PeftModel, or call merge_and_unload first"
        )
    model = copy.copy(decoder if gathered is None else _with_weights(decoder, paths, gathered))
    model.metadata = copy.copy(model.metadata)  # the changes below are only for the saved files
    model.config, model.generation_config = config, generation
    trained = {name: p for name, p in model.named_parameters() if _is_saved(name, p)}
    model = savable(model, as_adapter=has_adapter(model))
    with claimed(folder):
        if _keeps_tokenizer(folder, decoder):
            model.metadata.load_tokenizer = None
        if has_adapter(model):
            _save_adapter(model, {_in_wrapper(n, paths): p for n, p in trained.items()}, folder)
            return
        saving.refuse_adapter_in(folder)
        old = saving.old_checkpoint_files(folder, model)
        old.difference_update(() if model.metadata.load_tokenizer else TOKENIZER_FILES)
        with replacing(folder, old) as staging:
            saving.write_checkpoint(model, staging, folder)
            _drop_old_rope_keys(staging / "config.json")


def _keeps_tokenizer(folder: Path, decoder: Decoder) -> bool:
    """Whether to keep the folder's tokenizer, which the caller may have changed and saved there.

    One that was saved with an earlier model is replaced, unless it adds tokens to this model's.
    """
    try:
        if (load := find_tokenizer(Source(str(folder), folder))) is None:
            return False
        has_model = any((folder / name).exists() for name in ("config.json", ADAPTER_CONFIG))
        if not has_model or not decoder.metadata.load_tokenizer:
            return True
        return bool(load().get_vocab().items() > decoder.tokenizer.get_vocab().items())
    except CheckpointError:
        return False


def _drop_old_rope_keys(path: Path) -> None:
    """Keep only `rope_parameters`, since Trainer cannot resume if `rope_scaling` is there too."""
    values = read_json(path)
    if values.get("rope_scaling") and values["rope_scaling"] == values.get("rope_parameters"):
        older = "rope_scaling", "rope_theta"
        write_json(path, {key: value for key, value in values.items() if key not in older})


def _save_adapter(model: Decoder, trained: Mapping[str, Tensor], folder: Path) -> None:
    saving.refuse_checkpoint_in(folder)
    base = find_base(model, folder)
    with replacing(folder, saving.old_adapter_files(folder, model, base)) as staging:
        write_adapter(model, staging, folder, base)
        write_generation_files(model, staging)
        # Trainer resumes only from this file. Without a config.json, nothing else reads it.
        write_safetensors(staging / WEIGHTS, trained)


def rename_for_loading(
    decoder: Decoder, paths: Paths, given: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], set[str]]:
    """Return `given` under the wrapper's names, and the names that `save` leaves out on purpose."""
    family = find_family(decoder.config.model_type)
    state = {name: t for name, t in given.items() if not is_unused(name, family, decoder.config)}
    held = decoder.state_dict(keep_vars=True)
    outer = {name: _in_wrapper(name, paths) for name in held}
    # A file may have the wrapper's own names for its transposed weights, so the shapes must tell.
    shapes = {outer[name]: tensor.shape for name, tensor in held.items()}
    transposed = [name for name, t in state.items() if family.is_transposed(name) and t.dim() > 1]
    if any(state[name].shape != shapes.get(name) for name in transposed):
        state |= {name: state[name].mT.contiguous() for name in transposed}
    stored = {family.canonical_name(name): name for name in state.keys() - outer.values()}
    stacks = {f"{p}.weight" for p, layer in decoder.named_modules() if isinstance(layer, STACKS)}
    for name, tensor in held.items():
        whole = family.checkpoint_name(name)
        parts = expert_names(whole, len(tensor)) if name in stacks else [whole]
        if outer[name] not in state and all(part in stored for part in parts):
            values = [state.pop(stored[part]) for part in parts]
            state[outer[name]] = values[0] if parts == [whole] else torch.stack(values)

    if adapted := adapted_layers(decoder) | token_layers(decoder):
        if any(family.checkpoint_name(f"{path}.weight") in stored for path in adapted):
            raise CheckpointError(
                "these weights were saved without an adapter, but this model has one; load them "
                "before calling add_lora"
            )
    elif any(".lora_" in name for name in state) and not peft_layers(decoder):
        raise CheckpointError(
            "these weights are an adapter's, but this model has none; call add_lora first"
        )
    loaded = {id(tensor) for name, tensor in held.items() if outer[name] in state}
    codes = tuple(f"{path}.weight." for path in quantized_layers(decoder))
    return state, {
        outer[name]
        for name, tensor in held.items()
        if id(tensor) in loaded  # it is tied to a tensor that was given
        or (adapted and (name.startswith(codes) or not _is_saved(name, tensor)))
    }


def _is_saved(name: str, tensor: Tensor) -> bool:
    return tensor.requires_grad or ".lora_" in name


def _in_wrapper(name: str, paths: Paths) -> str:
    child, dot, rest = name.partition(".")
    return paths.get(child, child) + dot + rest


def _with_weights(decoder: Decoder, paths: Paths, gathered: Mapping[str, Tensor]) -> Decoder:
    """Return the decoder if it holds these very tensors, and otherwise a copy that does."""
    held = decoder.state_dict(keep_vars=True)
    try:
        values = {name: gathered[_in_wrapper(name, paths)] for name in held}
    except KeyError as missing:
        raise CheckpointError(f"cannot save a state_dict that lacks {missing}") from None
    if all(_is_same(values[name], tensor) for name, tensor in held.items()):
        return decoder
    if has_adapter(decoder) or quantized_layers(decoder):
        raise CheckpointError(
            "cannot save a different state_dict for a model that is quantised or has a "
            "boostr adapter; load it into the model first"
        )
    clone = build_on_meta(decoder.config)
    clone.load_state_dict(values, assign=True)
    if decoder.lm_head.weight is decoder.embed_tokens.weight:
        clone.lm_head.weight = clone.embed_tokens.weight
    clone.metadata.unread = decoder.metadata.unread
    return clone


def _is_same(a: Tensor, b: Tensor) -> bool:
    plain = type(a.data) is type(b.data) is Tensor  # an FSDP shard is a subclass
    return plain and (a.device, a.dtype) == (b.device, b.dtype) and a.is_set_to(b)
