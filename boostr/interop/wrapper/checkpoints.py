"""The folders that `save_pretrained` writes, and their tensors when Trainer hands them back."""

import copy
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from boostr.checkpoint import saving
from boostr.checkpoint.adapters import ADAPTER_FILES, base_of, write_adapter
from boostr.checkpoint.loading import OWN_BASE
from boostr.checkpoint.placing import skeleton
from boostr.checkpoint.safetensors_file import write_safetensors
from boostr.checkpoint.shards import WEIGHTS
from boostr.errors import CheckpointError
from boostr.files.json_file import read_object, write_object
from boostr.files.source import Source
from boostr.files.tokenizer import TOKENIZER_FILES, find_tokenizer
from boostr.interop.wrapper.adapters import peft_layers
from boostr.lora.surgery import adapted_layers
from boostr.models import Decoder
from boostr.models.config import Config
from boostr.models.origin import Origin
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
    # transformers leaves the tokenizer to the caller, who may have saved a changed one already.
    has_tokenizer = any((folder / name).exists() for name in TOKENIZER_FILES)
    model._load_tokenizer = None if has_tokenizer else decoder._load_tokenizer
    saving.check_fit(model)
    if has_tokenizer and decoder._load_tokenizer and not _holds(folder, decoder.tokenizer):
        warnings.warn(
            f"{folder} keeps its tokenizer, whose vocabulary is not model.tokenizer's. If that is "
            "the wrong one, call model.tokenizer.save_pretrained on the folder",
            stacklevel=3,
        )
    if adapted_layers(model):
        _save_adapter(model, paths, folder)
    else:
        earlier = saving.earlier_files(folder, model).difference(TOKENIZER_FILES)
        with saving.writing(folder, earlier) as staging:
            saving.write_checkpoint(model, staging)
            _respell_rope(staging / "config.json")


def _holds(folder: Path, tokenizer: Any) -> bool:
    """Whether the folder's tokenizer has the same vocabulary."""
    try:
        load = find_tokenizer(Source(str(folder), folder))
        return load is not None and bool(load().get_vocab() == tokenizer.get_vocab())
    except CheckpointError:
        return False


def _respell_rope(path: Path) -> None:
    """As transformers 5 writes it. Trainer cannot resume beside the older keys for scaling."""
    values = read_object(path)
    if values.get("rope_scaling") and values["rope_scaling"] == values.get("rope_parameters"):
        older = "rope_scaling", "rope_theta"
        write_object(path, {key: value for key, value in values.items() if key not in older})


def _save_adapter(model: Decoder, paths: Paths, folder: Path) -> None:
    if (folder / "config.json").exists():
        raise CheckpointError(
            f"{folder} holds a checkpoint, which this model's adapter would overwrite. Choose "
            "another folder, or write the merged model with boostr.save"
        )
    with saving.writing(folder, set(ADAPTER_FILES)) as staging:
        if (base := base_of(model)) and Path(base.name).name == OWN_BASE:
            base = None  # it lies in an earlier checkpoint, which Trainer may delete
        if base is None:  # or it was made or changed in memory
            (staging / OWN_BASE).mkdir()
            saving.write_checkpoint(model, staging / OWN_BASE, merged=False)
        write_adapter(model, staging, base or Origin(str(folder.absolute() / OWN_BASE)))
        saving.write_text_settings(model, staging)
        # Trainer resumes from no other file. With no config.json, nothing else reads it.
        trained = {name: p for name, p in model.named_parameters() if _is_saved(name, p)}
        write_safetensors(staging / WEIGHTS, {_outer(n, paths): p for n, p in trained.items()})


def restored(
    decoder: Decoder, paths: Paths, given: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], set[str]]:
    """`given` under the wrapper's names, and the names that `save` leaves out on purpose."""
    family, state = find_family(decoder.config.model_type), dict(given)
    held = decoder.state_dict(keep_vars=True)
    known = {_outer(name, paths) for name in held}
    stored = {family.respelled(name): name for name in given if name not in known}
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
    twin = skeleton(decoder.config)
    twin.load_state_dict(values, assign=True)
    if decoder.lm_head.weight is decoder.embed_tokens.weight:
        twin.lm_head.weight = twin.embed_tokens.weight
    return twin


def _is_same(a: Tensor, b: Tensor) -> bool:
    plain = type(a.data) is type(b.data) is Tensor  # and not a shard
    return plain and (a.device, a.dtype) == (b.device, b.dtype) and a.is_set_to(b)
