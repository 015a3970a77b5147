"""`save` and `save_adapter`."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from boostr.checkpoint import unread, widened
from boostr.checkpoint.adapter_config import ADAPTER_CONFIG
from boostr.checkpoint.adapter_writing import write_adapter
from boostr.checkpoint.adapters import ADAPTER_FILES, OWN_BASE
from boostr.checkpoint.atomic import claimed, replacing
from boostr.checkpoint.bases import Base, base_of
from boostr.checkpoint.contents import read_contents
from boostr.checkpoint.json_file import read_object, write_object
from boostr.checkpoint.loading import Location, find_own_tokenizer, read_generation
from boostr.checkpoint.savable import check_finite, check_fit
from boostr.checkpoint.shards import INDEX_SUFFIX, TORCH_WEIGHTS, WEIGHTS, own_shards
from boostr.checkpoint.source import is_gguf
from boostr.checkpoint.state_spaces import is_original
from boostr.checkpoint.tokenizer import TOKENIZER_FILES
from boostr.checkpoint.weight_files import write_weights
from boostr.errors import CheckpointError
from boostr.lora.surgery import adapted_layers
from boostr.models import Decoder
from boostr.models.decoder import unwrapped
from boostr.models.metadata import Origin

_GENERATION = "generation_config.json"


def save(model: Decoder, path: Location, *, compact: bool = False) -> None:
    """Write a folder that transformers also opens or, by its name, a GGUF file for llama.cpp.

    The tokenizer goes with it, and an adapter is merged into what is written. A checkpoint already
    there is replaced only once the new one is whole. No other file is touched. With `compact`,
    every quantised weight is stored at its own size, even if transformers then cannot open it.

    Raises CheckpointError if the model would not load as it is, or the folder holds an adapter.
    """
    check_fit(model := unwrapped(model))
    check_finite(model)
    if is_gguf(path):
        from boostr.checkpoint.gguf.writing import write_gguf

        return write_gguf(model, Path(os.path.expanduser(path)))
    with claimed(folder := folder_at(path)):
        refuse_adapter_in(folder)
        with writing(folder, earlier_files(folder, model)) as staging:
            write_checkpoint(model, staging, folder, compact=compact)


def save_adapter(model: Decoder, folder: Location) -> None:
    """Write the model's adapter as peft does. One already there is replaced, safely.

    A base that is stored nowhere as it now is goes into a subfolder. The tokenizer and the
    generation config are written if they are not the base's.

    Raises CheckpointError if the model would not load as it is, or the folder holds a checkpoint.
    """
    if not adapted_layers(model := unwrapped(model)):
        raise ValueError("this model has no adapter to save; use save, or call add_lora first")
    check_fit(model)
    check_finite(model)
    with claimed(folder := folder_at(folder)):
        refuse_checkpoint_in(folder)
        base = base_for(model, folder)
        has_own = any((folder / name).exists() for name in (_GENERATION, *TOKENIZER_FILES))
        texts = base is None or has_own or not _has_text_settings_of(model, base.origin)
        with writing(folder, earlier_adapter(folder, model, base, texts=texts)) as staging:
            write_with_base(model, staging, folder, base)
            if texts:
                write_text_settings(model, staging)


def base_for(model: Decoder, folder: Path) -> Base | None:
    """For an adapter in `folder`. None if the base must be written with it."""
    base = base_of(model)
    if base and (place := Path(base.origin.name)).name == OWN_BASE:
        # Another adapter's is no lasting home, and in this one's it needs no check on loading.
        return Base(base.origin) if place.resolve() == folder.resolve() / OWN_BASE else None
    return base


def write_with_base(model: Decoder, staging: Path, folder: Path, base: Base | None) -> None:
    """The adapter that will lie in `folder` and, if `base` is None, the model under it."""
    if base is None:
        (staging / OWN_BASE).mkdir()
        write_weights(
            model, staging / OWN_BASE, carried := unread.carried(model, None), merged=False
        )
        write_text_settings(model, staging / OWN_BASE)
        base = Base(Origin(str(folder.absolute() / OWN_BASE), model_type=carried.outer_type))
    write_adapter(model, staging, base)


def earlier_adapter(folder: Path, model: Decoder, base: Base | None, *, texts: bool) -> set[str]:
    """The files of the adapter that the model's would replace. `texts` includes the tokenizer's."""
    names = set(ADAPTER_FILES)
    if (folder / ADAPTER_CONFIG).exists():
        keeps_base = base is not None and Path(base.origin.name).name == OWN_BASE
        names.update([] if keeps_base else [OWN_BASE])
    return names.union(TOKENIZER_FILES if texts and model.metadata.load_tokenizer else ())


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


def check_writable(folder: Path) -> None:
    """Before any long work whose result is to go there. The folder need not exist yet."""
    nearest = next(
        place for place in (folder, *folder.absolute().parents) if os.path.lexists(place)
    )
    try:
        with tempfile.NamedTemporaryFile(dir=nearest, prefix=".boostr-"):
            pass
    except OSError as error:
        raise CheckpointError(f"cannot write to {folder}: {error.strerror}") from error


def _has_text_settings_of(model: Decoder, origin: Origin) -> bool:
    def described(tokenizer: Any) -> object:
        core = getattr(tokenizer, "backend_tokenizer", None)
        rules = core.to_str() if core else tokenizer.get_vocab()
        return rules, tokenizer.special_tokens_map, tokenizer.chat_template

    assert origin.files is not None
    homes, contents = [origin.files], read_contents(origin.files)
    if model.generation_config != read_generation(homes, contents.generation):
        return False
    own, theirs = model.metadata.load_tokenizer, find_own_tokenizer(homes, contents)
    if own is None or theirs is None:
        return own is None
    try:
        return own == theirs or described(own()) == described(theirs())
    except CheckpointError:  # the base's does not load, and perhaps that is the model's too
        return type(own) is type(theirs)


def folder_at(path: Location) -> Path:
    folder = Path(os.path.expanduser(path))
    if is_gguf(folder):
        raise CheckpointError(
            f"cannot write {folder}: give a folder, from which `boostr export` can make a GGUF file"
        )
    return folder


@contextlib.contextmanager
def writing(folder: Path, earlier: set[str]) -> Iterator[Path]:
    """Gives a place for files that then enter `folder` together, where they outdate `earlier`."""
    try:
        with replacing(folder, earlier) as staging:
            yield staging
    except OSError as error:
        raise CheckpointError(f"cannot save to {folder}: {error}") from error


def write_checkpoint(model: Decoder, staging: Path, folder: Path, *, compact: bool = False) -> None:
    """The one that will lie in `folder`, with any adapter merged in."""
    write_weights(model, staging, unread.carried(model, folder), compact=compact)
    write_text_settings(model, staging)
    unread.note_copy(model, folder)


def write_text_settings(model: Decoder, folder: Path) -> None:
    """The generation config, and the tokenizer if there is one."""
    write_object(folder / _GENERATION, model.generation_config)
    if model.metadata.load_tokenizer is not None:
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
    names, vocabulary = (
        {"config.json", WEIGHTS, TORCH_WEIGHTS, widened.SCALES},
        model.config.vocab_size,
    )
    # A model without a tokenizer keeps the folder's, unless that was for another vocabulary.
    if (
        model.metadata.load_tokenizer is not None
        or earlier.get("vocab_size", vocabulary) != vocabulary
    ):
        names.update(TOKENIZER_FILES)
    for index in WEIGHTS + INDEX_SUFFIX, TORCH_WEIGHTS + INDEX_SUFFIX:
        with contextlib.suppress(CheckpointError):
            names |= own_shards(folder / index)
        names.add(index)
    return names
