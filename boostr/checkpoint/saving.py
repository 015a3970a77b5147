"""`save`."""

import contextlib
import dataclasses
import os
import shutil
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from boostr.checkpoint.loading import Location, skeleton
from boostr.checkpoint.matching import HEAD
from boostr.checkpoint.shards import INDEX_SUFFIX, TORCH_WEIGHTS, WEIGHTS, read_index
from boostr.checkpoint.state_spaces import is_original
from boostr.errors import CheckpointError
from boostr.files.atomic import replacing
from boostr.files.json_file import read_object, write_object
from boostr.files.tokenizer import TOKENIZER_FILES
from boostr.models import Decoder
from boostr.models.config import Config
from boostr.models.families import find_family

# Keys that described the files that the model came from, and not those being written.
_OUTDATED = ("auto_map", "_name_or_path", "transformers_version", "transformers_weights")


def save(model: Decoder, path: Location) -> None:
    """Write a folder that transformers also opens, with the tokenizer if there is one.

    A checkpoint already there is replaced only once the new one is whole. No other file is touched.
    """
    folder = Path(os.path.expanduser(path))
    if folder.suffix == ".gguf":
        raise CheckpointError(f"cannot write {folder}: boostr saves folders, not GGUF files")
    model = getattr(model, "_orig_mod", model)  # inside torch.compile's wrapper
    tied = getattr(model.lm_head, "weight", None) is getattr(model.embed_tokens, "weight", None)
    config = dataclasses.replace(model.config, tie_word_embeddings=tied)
    tensors = _tensors(model, config)
    tokenizer = None if model._load_tokenizer is None else model.tokenizer
    try:
        earlier = _earlier_files(folder, config, tokenizer is not None)
        with replacing(folder) as staging:
            write_object(staging / "config.json", _config_values(model, config))
            write_object(staging / "generation_config.json", model.generation_config)
            save_file(tensors, staging / WEIGHTS, metadata={"format": "pt"})
            shutil.copymode(staging / "config.json", staging / WEIGHTS)  # safetensors ignores umask
            if tokenizer is not None:
                _save_tokenizer(tokenizer, staging)
            written = {file.name for file in staging.iterdir()}
        for name in earlier - written:
            shutil.rmtree(folder / name, ignore_errors=True)
            (folder / name).unlink(missing_ok=True)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"cannot save to {folder}: {error}") from error


def _tensors(model: Decoder, config: Config) -> dict[str, Tensor]:
    """By their names on disk. Refuses a model that its config would not build again."""
    held, expected = model.state_dict(), skeleton(config).state_dict()
    for name in sorted(held.keys() | expected.keys()):
        if name not in held or name not in expected or held[name].shape != expected[name].shape:
            raise CheckpointError(
                f"cannot save a model that no longer fits its config, since it could not be loaded "
                f"again: {name} was added, removed or resized. Save its state_dict() instead"
            )
        if held[name].is_meta:
            raise CheckpointError(f"cannot save {name}: on the meta device it has no values")
    if config.tie_word_embeddings:
        del held[HEAD]
    family, seen, tensors = find_family(config.model_type), set(), {}
    for name, tensor in held.items():
        storage = tensor.untyped_storage().data_ptr()  # the format cannot express sharing
        tensors[family.checkpoint_name(name)] = (
            tensor.clone() if storage in seen else tensor
        ).contiguous()
        seen.add(storage)
    return tensors


def _config_values(model: Decoder, config: Config) -> dict[str, Any]:
    values = {key: value for key, value in config.to_dict().items() if key not in _OUTDATED}
    dtype = str(model.dtype).removeprefix("torch.")
    architecture = find_family(config.model_type).architecture
    values.pop("torch_dtype", None)
    return {**values, "dtype": dtype, "architectures": [architecture]}


def _save_tokenizer(tokenizer: Any, folder: Path) -> None:
    try:
        tokenizer.save_pretrained(folder)
    except Exception as error:  # the tokenizers library reports a full disk as a bare Exception
        raise OSError(f"the tokenizer could not be written ({error})") from error


def _earlier_files(folder: Path, config: Config, with_tokenizer: bool) -> set[str]:
    """The files of the checkpoint that is being replaced, if there is one."""
    try:
        earlier = read_object(folder / "config.json")
    except CheckpointError:
        return set()
    if "model_type" not in earlier and not is_original(earlier):
        return set()
    names = {TORCH_WEIGHTS}
    # A model without a tokenizer keeps the folder's, unless that was for another vocabulary.
    if with_tokenizer or earlier.get("vocab_size", config.vocab_size) != config.vocab_size:
        names.update(TOKENIZER_FILES)
    for index in WEIGHTS + INDEX_SUFFIX, TORCH_WEIGHTS + INDEX_SUFFIX:
        with contextlib.suppress(CheckpointError):
            shards = set(read_index(folder / index).values())
            names |= {
                s for s in shards if s == Path(s).name and s.endswith((".safetensors", ".bin"))
            }
        names.add(index)
    return names
