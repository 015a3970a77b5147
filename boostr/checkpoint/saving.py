"""`save` and `save_adapter`, and the steps that training and the transformers wrapper share."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from boostr.checkpoint import adapter_saving, gptq_config, quant_tags, quantization_config, reading
from boostr.checkpoint.adapter_config import ADAPTER_CONFIG, OWN_BASE, WEIGHT_FILES
from boostr.checkpoint.adapter_saving import Base
from boostr.checkpoint.atomic import claimed, replacing
from boostr.checkpoint.files import read_json
from boostr.checkpoint.savable import savable
from boostr.checkpoint.saved_scales import SCALES
from boostr.checkpoint.source import Location, Source, is_gguf
from boostr.checkpoint.teamwork import saving_to
from boostr.checkpoint.tensors import (
    INDEX_SUFFIX,
    TORCH_WEIGHTS,
    WEIGHTS,
    deletable_shards,
    list_weights,
)
from boostr.checkpoint.tokenizer import TOKENIZER_FILES, find_tokenizer
from boostr.checkpoint.writing import find_original, write_generation_files, write_weights
from boostr.errors import CheckpointError
from boostr.lora.surgery import has_adapter
from boostr.models import Decoder
from boostr.models.decoder import unwrapped

_GENERATION_FILES = reading.GENERATION_CONFIG, *TOKENIZER_FILES


def save(
    model: Decoder,
    path: Location,
    *,
    compact: bool = False,
    max_shard_size: int | str | None = None,
) -> None:
    """Save a model and its tokenizer, with any adapter merged into the saved weights.

    A checkpoint that is already there is replaced only once the new one is complete. Every rank of
    a split model must call this. The first writes the files that a whole model would give.

    Args:
        path: A folder, which transformers can also open, or a `.gguf` file for llama.cpp.
        compact: Keep every quantised weight packed, even if transformers then cannot open it.
        max_shard_size: Split a GGUF file into parts with at most this many bytes of tensors each,
            such as "5GB". They are named like model-00001-of-00003.gguf.

    Raises CheckpointError if the model would not load back the same, if the folder holds an
    adapter, or if it cannot be written. Raises TypeError for a model that is not boostr's.
    """
    with saving_to(model := unwrapped(model), path) as writes:
        if not writes:
            return
        model = savable(model, as_adapter=False)
        if is_gguf(path):
            from boostr.checkpoint.gguf.writing import write_gguf

            return write_gguf(model, Path(os.path.expanduser(path)), max_shard_size)
        if max_shard_size is not None:
            raise ValueError(
                "max_shard_size is only for GGUF files; a folder gets one file of weights"
            )
        with claimed(folder := output_folder(path)):
            refuse_adapter_in(folder)
            with replacing(folder, old_checkpoint_files(folder, model)) as staging:
                write_checkpoint(model, staging, folder, compact=compact)


def save_adapter(model: Decoder, folder: Location) -> None:
    """Save the model's adapter and new tokens to `folder` in peft's format, replacing any there.

    If the base model's weights differ from its files, they are saved too, in a subfolder. So are
    the tokenizer and the generation config, if they differ from the base's. Every rank of a split
    model must call this.

    Raises ValueError if the model has no adapter, and CheckpointError if it would not load back
    the same, if the folder holds a checkpoint, or if it cannot be written.
    """
    if not has_adapter(model := unwrapped(model)):
        raise ValueError("this model has no adapter to save; use save, or call add_lora first")
    with saving_to(model, folder) as writes:
        if not writes:
            return
        model = savable(model, as_adapter=True)
        with claimed(folder := output_folder(folder)):
            refuse_checkpoint_in(folder)
            base = adapter_saving.find_base(model, folder)
            has_own = any((folder / name).exists() for name in _GENERATION_FILES)
            inherits = base is not None and not has_own and _generates_like(model, base)
            with replacing(folder, old_adapter_files(folder, model, base)) as staging:
                adapter_saving.write_adapter(model, staging, folder, base)
                if not inherits:
                    write_generation_files(model, staging)


def write_checkpoint(model: Decoder, staging: Path, folder: Path, *, compact: bool = False) -> None:
    """Write into `staging` a checkpoint that will be moved to `folder`."""
    write_weights(model, staging, find_original(model, folder), compact=compact)
    write_generation_files(model, staging)
    # The source of the unread tensors may be deleted later, as Trainer does to old checkpoints.
    unread, copy = model.metadata.unread, Source(str(folder), folder.absolute())
    if unread and copy not in unread.places:
        unread.places.append(copy)


def old_checkpoint_files(folder: Path, model: Decoder) -> set[str]:
    """Return the files to delete when `model` replaces the checkpoint in `folder`, if any."""
    try:
        old = read_json(folder / "config.json")
    except CheckpointError:
        return set()
    if "model_type" not in old and not reading.is_state_spaces(old):
        return set()
    names, size = {"config.json", WEIGHTS, TORCH_WEIGHTS, SCALES}, model.config.vocab_size
    names.update(gptq_config.CONFIG_FILES, ["quantization_config.json"])  # of the old weights
    with suppress(CheckpointError, OSError):  # GPTQ's tools give the weights names of their own
        source = Source(str(folder), folder)
        settings = gptq_config.beside_config(source, old.get(quantization_config.KEY))
        if stem := gptq_config.weights_name(settings):
            packed = (t for k, t in list_weights(source, stem).items() if k.endswith(".qweight"))
            names.update(stored.path.name for stored in packed if stored.path.parent == folder)
    # A model without a tokenizer keeps the folder's, unless that was for another vocabulary.
    if model.metadata.load_tokenizer is not None or old.get("vocab_size", size) != size:
        names.update(TOKENIZER_FILES)
    for index in WEIGHTS + INDEX_SUFFIX, TORCH_WEIGHTS + INDEX_SUFFIX:
        with suppress(CheckpointError, OSError):
            names |= deletable_shards(folder / index)
        names.add(index)
    return names


def old_adapter_files(folder: Path, model: Decoder, base: Base | None) -> set[str]:
    """Return the files to delete when the model's adapter replaces the one in `folder`."""
    names = {ADAPTER_CONFIG, *WEIGHT_FILES}
    names.update(TOKENIZER_FILES if model.metadata.load_tokenizer else ())
    keeps_base = base is not None and Path(base.origin.name).name == OWN_BASE
    return names | {OWN_BASE} if (folder / ADAPTER_CONFIG).exists() and not keeps_base else names


def output_folder(path: Location) -> Path:
    if is_gguf(folder := Path(os.path.expanduser(path))):
        raise CheckpointError(f"{folder} must be a folder; `boostr export` can then make it GGUF")
    _, colon, tag = folder.name.rpartition(":")
    if colon and quant_tags.TYPE.fullmatch(tag) and not folder.is_dir():
        raise CheckpointError(
            f"{folder} ends in a tag, which only chooses a file to read. Name a folder or a .gguf "
            f"file as the output; `boostr quantize --quant {tag}` chooses its format"
        )
    return folder


def refuse_adapter_in(folder: Path) -> None:
    if (folder / ADAPTER_CONFIG).exists():
        raise CheckpointError(
            f"{folder} holds an adapter, which transformers would apply to a checkpoint beside it; "
            "choose another folder"
        )


def refuse_checkpoint_in(folder: Path) -> None:
    if (folder / "config.json").exists():
        raise CheckpointError(
            f"{folder} holds a checkpoint, and an adapter needs a folder of its own. Choose "
            "another, or write the merged model with boostr.save"
        )


def _generates_like(model: Decoder, base: Base) -> bool:
    """Return whether the model still has the base's tokenizer and generation config."""

    def described(tokenizer: Any) -> object:
        core = getattr(tokenizer, "backend_tokenizer", None)
        rules = core.to_str() if core else tokenizer.get_vocab()
        return rules, tokenizer.special_tokens_map, tokenizer.chat_template

    source = base.origin.files
    assert source is not None
    checkpoint, stored = reading.read_checkpoint(source), reading.read_generation_config(source)
    if model.generation_config != (checkpoint.generation_config if stored is None else stored):
        return False
    ours, theirs = model.metadata.load_tokenizer, find_tokenizer(source) or checkpoint.tokenizer
    if ours is None or theirs is None:
        return ours is None
    try:
        return ours == theirs or described(ours()) == described(theirs())
    except CheckpointError:  # the base's tokenizer is broken, and the model's may be the same one
        return type(ours) is type(theirs)
