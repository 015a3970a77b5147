"""`save` and `save_adapter`."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from boostr.checkpoint import quantization_config, quantized
from boostr.checkpoint.adapters import ADAPTER_FILES, base_of, write_adapter
from boostr.checkpoint.loading import Location
from boostr.checkpoint.matching import HEAD
from boostr.checkpoint.placing import skeleton
from boostr.checkpoint.safetensors_file import write_safetensors
from boostr.checkpoint.shards import INDEX_SUFFIX, TORCH_WEIGHTS, WEIGHTS, own_shards
from boostr.checkpoint.state_spaces import is_original
from boostr.errors import CheckpointError
from boostr.files.atomic import replacing
from boostr.files.json_file import read_object, write_object
from boostr.files.source import is_gguf
from boostr.files.tokenizer import TOKENIZER_FILES
from boostr.lora.surgery import State, adapted_layers, is_tied, plain_name, plain_state
from boostr.models import Decoder
from boostr.models.config import Config
from boostr.models.decoder import unwrapped
from boostr.models.layers import Mamba2Mixer, Router
from boostr.models.registry import by_expert, find_family
from boostr.quant.layers import PROJECTIONS, STACKS, TABLES
from boostr.quant.weights import QuantizedWeight

# Keys that described the files that the model came from, and not those being written.
_OUTDATED = ("auto_map", "_name_or_path", "transformers_version", "transformers_weights")


def save(model: Decoder, path: Location) -> None:
    """Write a folder that transformers also opens or, by its name, a GGUF file for llama.cpp.

    The tokenizer goes with it, and an adapter is merged into what is written. A checkpoint already
    there is replaced only once the new one is whole. No other file is touched.
    """
    check_fit(model := unwrapped(model))
    if is_gguf(path):
        from boostr.checkpoint.gguf.writing import write_gguf

        return write_gguf(model, Path(os.path.expanduser(path)))
    folder = folder_at(path)
    with writing(folder, earlier_files(folder, model)) as staging:
        write_checkpoint(model, staging)


def save_adapter(model: Decoder, folder: Location) -> None:
    """Write the model's adapter as peft does. One already there is replaced, safely."""
    if not adapted_layers(model := unwrapped(model)):
        raise ValueError("this model has no adapter to save; use save, or call add_lora first")
    if (base := base_of(model)) is None and model._origin:
        warnings.warn(
            f"the base's weights have changed since they were loaded from {model._origin.name}, "
            "so the adapter names no base; save that too, or the merged model",
            stacklevel=2,
        )
    with writing(folder_at(folder), set(ADAPTER_FILES)) as staging:
        write_adapter(model, staging, base)


def folder_at(path: Location) -> Path:
    folder = Path(os.path.expanduser(path))
    if is_gguf(folder):
        raise CheckpointError(
            f"cannot write {folder}: give a folder, from which `boostr export` can make a GGUF file"
        )
    return folder


def check_fit(model: Decoder) -> None:
    """Refuses a model that its config would not build again."""
    held, expected = plain_state(model, merged=False), skeleton(model.config).state_dict()
    for name in sorted(held.keys() | expected.keys()):
        if name not in held or name not in expected or held[name].shape != expected[name].shape:
            raise CheckpointError(
                f"cannot save a model that no longer fits its config, since it could not be loaded "
                f"again: {name} was added, removed or resized. Save its state_dict() instead"
            )


@contextlib.contextmanager
def writing(folder: Path, earlier: set[str]) -> Iterator[Path]:
    """Gives a place for files that then enter `folder` together, where they outdate `earlier`."""
    try:
        with replacing(folder, earlier) as staging:
            yield staging
    except OSError as error:
        raise CheckpointError(f"cannot save to {folder}: {error}") from error


def write_checkpoint(model: Decoder, folder: Path, *, merged: bool = True) -> None:
    """Unless `merged`, an adapter is left out."""
    parted = merged and {"embed_tokens", "lm_head"} & adapted_layers(model).keys()
    config = dataclasses.replace(model.config, tie_word_embeddings=is_tied(model) and not parted)
    held = plain_state(model, merged=merged)
    once = {name: w for name, w in held.items() if name != HEAD or not config.tie_word_embeddings}
    write_safetensors(folder / WEIGHTS, _tensors(_on_disk(model, once)))
    write_object(folder / "config.json", _config_values(model, config) | _quantization(model, held))
    write_text_settings(model, folder)


def write_text_settings(model: Decoder, folder: Path) -> None:
    """The generation config, and the tokenizer if there is one."""
    write_object(folder / "generation_config.json", model.generation_config)
    if model._load_tokenizer is not None:
        tokenizer = model.tokenizer
        try:
            tokenizer.save_pretrained(folder)
        except Exception as error:  # the tokenizers library reports a full disk as a bare Exception
            raise OSError(f"the tokenizer could not be written ({error})") from error


def earlier_files(folder: Path, model: Decoder) -> set[str]:
    """The files of the checkpoint that `model` would replace, if there is one."""
    try:
        earlier = read_object(folder / "config.json")
    except CheckpointError:
        return set()
    if "model_type" not in earlier and not is_original(earlier):
        return set()
    names, vocabulary = {"config.json", WEIGHTS, TORCH_WEIGHTS}, model.config.vocab_size
    # A model without a tokenizer keeps the folder's, unless that was for another vocabulary.
    if model._load_tokenizer is not None or earlier.get("vocab_size", vocabulary) != vocabulary:
        names.update(TOKENIZER_FILES)
    for index in WEIGHTS + INDEX_SUFFIX, TORCH_WEIGHTS + INDEX_SUFFIX:
        with contextlib.suppress(CheckpointError):
            names |= own_shards(folder / index)
        names.add(index)
    return names


def _on_disk(model: Decoder, held: State) -> State:
    """By the checkpoint's names, with stacks taken apart where it has a tensor for each expert."""
    family, stacks = find_family(model.config.model_type), _weight_names(model, STACKS)
    named: State = {}
    for own, value in held.items():
        name = family.checkpoint_name(own)
        if own in stacks and (names := by_expert(name, value.shape[0])) != [name]:
            parts = value.unbind() if isinstance(value, Tensor) else value.matrices()
            named |= dict(zip(names, parts, strict=True))
        else:
            named[name] = value
    return named


def _weight_names(model: Decoder, kinds: tuple[type[nn.Module], ...]) -> list[str]:
    modules = model.named_modules()
    return [plain_name(f"{path}.weight") for path, layer in modules if isinstance(layer, kinds)]


def _tensors(named: State) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name, value in named.items():
        tensors |= {name: value} if isinstance(value, Tensor) else quantized.tensors_of(name, value)
    return tensors


def _quantization(model: Decoder, held: State) -> dict[str, Any]:
    """The config's key for it, if any weight is quantised."""

    def schemes(*kinds: type[nn.Module]) -> dict[str, Any]:
        named = _on_disk(model, {name: held[name] for name in _weight_names(model, kinds)})
        return {n.removesuffix(".weight"): getattr(w, "scheme", None) for n, w in named.items()}

    if not any(isinstance(value, QuantizedWeight) for value in held.values()):
        return {}
    linears, tables = schemes(*PROJECTIONS, *STACKS, Router), schemes(*TABLES)
    if any(scheme and by_expert(name, 1) == [name] for name, scheme in schemes(*STACKS).items()):
        warnings.warn(
            "this family keeps a layer's experts in one tensor, and transformers misreads those "
            "when they are quantised. For use there, export the model in bfloat16",
            stacklevel=2,
        )
    has_mamba = any(isinstance(module, Mamba2Mixer) for module in model.modules())
    is_standard = not (has_mamba or any(tables.values()))
    return {
        quantization_config.KEY: quantization_config.config_values(
            linears, tables, is_standard=is_standard
        )
    }


def _config_values(model: Decoder, config: Config) -> dict[str, Any]:
    values = {key: value for key, value in config.to_dict().items() if key not in _OUTDATED}
    dtype = str(model.dtype).removeprefix("torch.")
    architecture = find_family(config.model_type).architecture
    values.pop("torch_dtype", None)
    return values | {"dtype": dtype} | ({"architectures": [architecture]} if architecture else {})
