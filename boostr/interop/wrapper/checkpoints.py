"""The folders that `save_pretrained` writes, and their tensors when Trainer hands them back."""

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
from boostr.checkpoint.savable import check_savable
from boostr.checkpoint.source import Source
from boostr.checkpoint.tensors import WEIGHTS, write_safetensors
from boostr.checkpoint.tokenizer import TOKENIZER_FILES, find_tokenizer
from boostr.checkpoint.writing import write_generation_files
from boostr.errors import CheckpointError
from boostr.interop.wrapper.adapters import peft_layers
from boostr.lora.surgery import adapted_layers
from boostr.models import Decoder
from boostr.models.config import Config
from boostr.models.registry import by_expert, find_family
from boostr.quant.layers import STACKS
from boostr.quant.surgery import quantized_layers

Paths = Mapping[str, str]  # of the decoder's children in the wrapper


def save(
    decoder: Decoder,
    paths: Paths,
    folder: Path,
    config: Config,
    generation: dict[str, Any],
    gathered: Mapping[str, Tensor] | None,
) -> None:
    """`gathered` is a `state_dict` of the wrapper, to write in place of its present values."""
    if peft_layers(decoder):
        raise CheckpointError(
            "this model has peft's layers in it; save the PeftModel, or call merge_and_unload first"
        )
    model = copy.copy(decoder if gathered is None else _holding(decoder, paths, gathered))
    model.config, model.generation_config = config, generation
    check_savable(model)
    with claimed(folder):
        if _keeps_its_tokenizer(folder, decoder):
            model.metadata.load_tokenizer = None
        if adapted_layers(model):
            _save_adapter(model, paths, folder)
            return
        saving.refuse_adapter_in(folder)
        earlier = saving.old_checkpoint_files(folder, model)
        earlier.difference_update(() if model.metadata.load_tokenizer else TOKENIZER_FILES)
        with replacing(folder, earlier) as staging:
            saving.write_checkpoint(model, staging, folder)
            _respell_rope(staging / "config.json")


def _keeps_its_tokenizer(folder: Path, decoder: Decoder) -> bool:
    """transformers leaves the tokenizer to the caller, who may have saved a changed one already.

    One that came with an earlier model goes with that, unless it adds tokens to this model's.
    """
    try:
        load = find_tokenizer(Source(str(folder), folder))
        if load is None or not any(
            (folder / name).exists() for name in ("config.json", ADAPTER_CONFIG)
        ):
            return load is not None
        return (
            not decoder.metadata.load_tokenizer
            or load().get_vocab().items() > decoder.tokenizer.get_vocab().items()
        )
    except CheckpointError:
        return False


def _respell_rope(path: Path) -> None:
    """As transformers 5 writes it. Trainer cannot resume beside the older keys for scaling."""
    values = read_json(path)
    if values.get("rope_scaling") and values["rope_scaling"] == values.get("rope_parameters"):
        older = "rope_scaling", "rope_theta"
        write_json(path, {key: value for key, value in values.items() if key not in older})


def _save_adapter(model: Decoder, paths: Paths, folder: Path) -> None:
    saving.refuse_checkpoint_in(folder)
    base = find_base(model, folder)
    with replacing(folder, saving.old_adapter_files(folder, model, base)) as staging:
        write_adapter(model, staging, folder, base)
        write_generation_files(model, staging)
        # Trainer resumes from no other file. With no config.json, nothing else reads it.
        trained = {name: p for name, p in model.named_parameters() if _is_saved(name, p)}
        write_safetensors(staging / WEIGHTS, {_outer(n, paths): p for n, p in trained.items()})


def restored(
    decoder: Decoder, paths: Paths, given: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], set[str]]:
    """`given` under the wrapper's names, and the names that `save` leaves out on purpose."""
    family = find_family(decoder.config.model_type)
    state = {name: tensor for name, tensor in given.items() if not family.passes_over(name)}
    held = decoder.state_dict(keep_vars=True)
    known = {_outer(name, paths) for name in held}
    stored = {family.respelled(name): name for name in state if name not in known}
    stacks = {f"{p}.weight" for p, layer in decoder.named_modules() if isinstance(layer, STACKS)}
    for name, tensor in held.items():
        whole = family.checkpoint_name(name)
        parts = by_expert(whole, len(tensor)) if name in stacks else [whole]
        if _outer(name, paths) not in state and all(part in stored for part in parts):
            values = [state.pop(stored[part]) for part in parts]
            state[_outer(name, paths)] = values[0] if parts == [whole] else torch.stack(values)

    if adapted := adapted_layers(decoder):
        if any(family.checkpoint_name(f"{path}.weight") in stored for path in adapted):
            raise CheckpointError(
                "these weights are of a model with no adapter, but this one has one; load them "
                "before calling add_lora"
            )
    elif any(".lora_" in name for name in state) and not peft_layers(decoder):
        raise CheckpointError(
            "these weights are an adapter's, but this model has none; call add_lora as before"
        )
    loaded = {id(tensor) for name, tensor in held.items() if _outer(name, paths) in state}
    codes = tuple(f"{path}.weight." for path in quantized_layers(decoder))
    spared = {
        _outer(name, paths)
        for name, tensor in held.items()
        if id(tensor) in loaded  # it is tied to one that is there
        or (adapted and (name.startswith(codes) or not _is_saved(name, tensor)))
    }
    return state, spared


def _is_saved(name: str, tensor: Tensor) -> bool:
    return tensor.requires_grad or ".lora_" in name


def _outer(name: str, paths: Paths) -> str:
    child, dot, rest = name.partition(".")
    return paths.get(child, child) + dot + rest


def _holding(decoder: Decoder, paths: Paths, gathered: Mapping[str, Tensor]) -> Decoder:
    held = decoder.state_dict(keep_vars=True)
    if missing := [name for name in held if _outer(name, paths) not in gathered]:
        raise CheckpointError(f"cannot save a state_dict that lacks {_outer(missing[0], paths)}")
    values = {name: gathered[_outer(name, paths)] for name in held}
    if all(_is_same(values[name], tensor) for name, tensor in held.items()):
        return decoder
    if adapted_layers(decoder) or quantized_layers(decoder):
        raise CheckpointError(
            "cannot save another state_dict than its own for a model that is quantised or has a "
            "boostr adapter; load it into the model first"
        )
    twin = build_on_meta(decoder.config)
    twin.load_state_dict(values, assign=True)
    if decoder.lm_head.weight is decoder.embed_tokens.weight:
        twin.lm_head.weight = twin.embed_tokens.weight
    twin.metadata.unread = decoder.metadata.unread
    return twin


def _is_same(a: Tensor, b: Tensor) -> bool:
    plain = type(a.data) is type(b.data) is Tensor  # and not a shard
    return plain and (a.device, a.dtype) == (b.device, b.dtype) and a.is_set_to(b)
