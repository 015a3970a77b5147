"""`load` and `from_config`."""

import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from boostr.checkpoint import matching, placing, quantization_config, quantized
from boostr.checkpoint.adapter_config import ADAPTER_CONFIG
from boostr.checkpoint.adapters import BASE_DTYPE, OWN_BASE, AdapterFiles, attach, open_adapter
from boostr.checkpoint.contents import (
    DTYPES,
    Contents,
    generation_keys,
    parse_config,
    read_contents,
    stated_dtype,
)
from boostr.checkpoint.json_file import read_object
from boostr.checkpoint.source import Source, open_source
from boostr.checkpoint.stored import Stored
from boostr.checkpoint.tokenizer import find_tokenizer
from boostr.checkpoint.unread import unread_in
from boostr.data.end_tokens import listed_ends
from boostr.errors import CheckpointError
from boostr.models import Decoder
from boostr.models.config import Config
from boostr.models.generation_config import check_types
from boostr.models.metadata import Origin
from boostr.models.reader import reading
from boostr.quant import surgery
from boostr.quant.schemes import GROUP_SIZE, Recipe
from boostr.quant.weights import QuantizedWeight

Location = str | os.PathLike[str]

_SHORT_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "half": "float16"}


def load(
    source: Location,
    *,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | int | None = None,
    quant: str | None = None,
    adapter: Location | None = None,
    revision: str | None = None,
    tokenizer: Any = None,
) -> Decoder:
    """Open a checkpoint's folder or a GGUF file, here or on the hub, in eval mode.

    `source` may be an adapter, whose config then names the base. With an adapter, only that is
    trainable. `dtype=None` keeps the checkpoint's. `device=None` is torch's default, and "auto"
    prefers CUDA. `quant` is "fp8", "int8" or "int4", to round the weights as they are read.
    `tokenizer` is another such source to take it from, or a tokenizer.
    """
    recipe = None if quant is None else Recipe(quant)
    return load_as(recipe, source, dtype, device, adapter, revision, tokenizer, as_trained=True)


def load_as(
    recipe: Recipe | None,
    source: Location,
    dtype: torch.dtype | str | None,
    device: torch.device | str | int | None,
    adapter: Location | None,
    revision: str | None,
    tokenizer: Any,
    *,
    as_trained: bool = False,
) -> Decoder:
    """`load` by any recipe. With none, and `as_trained`, an adapter's base is rounded as it was."""
    dtype, device = asked_dtype(dtype), asked_device(device)
    base = open_source(source, revision)
    try:
        lora = None if adapter is None else open_adapter(open_source(adapter))
        if lora is None and _opens_as_adapter(base):
            lora = open_adapter(base)
            base, revision = _open_base(lora)
            dtype = dtype or DTYPES.get(str(lora.notes.get(BASE_DTYPE)))
            if recipe is None and as_trained:
                recipe = lora.base_recipe

        # Small files first: then a download that got as far as the weights is whole.
        contents = read_contents(base)
        homes = [base] if lora is None else [lora.source, base]
        generation = read_generation(homes, contents.generation)
        own_tokenizer = None if tokenizer is not None else find_own_tokenizer(homes, contents)

        if contents.notice:  # before the weights, since it explains the wait, or a refusal
            warnings.warn(contents.notice, stacklevel=3)
        if lora is not None and (adapter is None or lora.names(base, revision)):
            lora.check_base(base.name, contents.list_tensors())
        model = _with_weights(base.name, contents, dtype, device, recipe)
        quant, files = recipe.format if recipe else None, base.on_disk()
        model.metadata.origin = Origin(
            base.address, revision, files, model.dtype, quant, contents.stated_type
        )
        model.metadata.unread = unread_in(base, contents)
        if generation.get("eos_token_id") is None:  # or no answer would ever end
            model.metadata.config_eos_ids = listed_ends(contents.generation)
        if lora is not None:
            attach(model, lora)
    except OSError as error:
        raise CheckpointError(f"cannot read the weights of {base.name}: {error}") from error
    return _finished(model, generation, own_tokenizer, tokenizer)


def from_config(
    config: Mapping[str, Any] | Config | Location,
    *,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | int | None = None,
    tokenizer: Any = None,
) -> Decoder:
    """A model with fresh weights, from a config.json or its contents, in eval mode."""
    dtype, device = asked_dtype(dtype), asked_device(device)
    where = "the config"
    if isinstance(config, str | os.PathLike):
        path = Path(os.path.expanduser(config))
        path = path / "config.json" if path.is_dir() else path
        config, where = read_object(path), str(path)
    if isinstance(config, Mapping):
        config = parse_config(dict(config), where)
    elif not isinstance(config, Config):
        raise TypeError(
            f"config must be a dict or a path, not a {type(config).__name__}; try .to_dict()"
        )
    if config.source.get(quantization_config.KEY):
        raise CheckpointError(
            f"fresh weights are floats, so remove {quantization_config.KEY} from {where}; to "
            "open a quantised checkpoint, use load"
        )
    with reading(where):
        model = placing.skeleton(config)
    dtype = dtype or stated_dtype(config) or torch.get_default_dtype()
    placing.materialise(model, {}, dtype, device, may_round=False)
    if device.type != "meta":
        placing.initialise(model)
    return _finished(model, generation_keys(config), None, tokenizer)


def _opens_as_adapter(source: Source) -> bool:
    """Beside a checkpoint, only an adapter that names that very one is applied.

    One that names another base has usually been merged into the checkpoint already.
    """
    if not (path := source.find(ADAPTER_CONFIG)):
        return False
    if (
        not source.find("config.json")
        or read_object(path).get("base_model_name_or_path") == source.address
    ):
        return True
    warnings.warn(
        f"{source.name} holds a checkpoint, and an adapter for another. This opens the checkpoint "
        "alone; to have both, also name the folder as the adapter",
        stacklevel=4,
    )
    return False


def _open_base(lora: AdapterFiles) -> tuple[Source, str | None]:
    """And its revision."""
    cure = "name the base as the model, and this folder as its adapter"
    if (base := lora.config.base) is None:
        raise CheckpointError(f"the adapter {lora.source.name} does not name its base; {cure}")
    # Wherever the folder was when it was written.
    if Path(base.name).name == OWN_BASE and (lora.source.folder / OWN_BASE).is_dir():
        return open_source(lora.source.folder / OWN_BASE), None
    try:
        source = open_source(base.name, base.revision)
        if not (source.gguf or source.find("config.json")):
            source.refuse_ggufs()
            raise CheckpointError(f"{source.name} has no config.json")
        return source, base.revision
    except CheckpointError as error:
        raise CheckpointError(
            f"cannot open the base of the adapter {lora.source.name}: {error}. If it moved, {cure}"
        ) from None


def read_generation(homes: list[Source], implied: dict[str, Any]) -> dict[str, Any]:
    for home in homes:
        if path := home.find("generation_config.json"):
            values = read_object(path)
            with reading(path):
                check_types(values)
            return values
    return implied


def find_own_tokenizer(homes: list[Source], contents: Contents) -> Callable[[], Any] | None:
    return find_tokenizer(*homes) or contents.tokenizer


def _with_weights(
    where: str,
    contents: Contents,
    dtype: torch.dtype | None,
    device: torch.device,
    recipe: Recipe | None,
) -> Decoder:
    config, tensors = contents.config, contents.list_tensors()
    model, stored = matching.paired(config, contents.family, tensors, where)
    floats = (part for parts in stored.values() for part in parts if part.dtype in matching.FLOATS)
    dtype = dtype or stated_dtype(config) or max(floats, key=lambda tensor: tensor.count).dtype
    weights = _quantized_weights(model, stored, recipe, where)
    is_coded = any(isinstance(tensor, quantized.Coded) for tensor in tensors.values())
    real = placing.materialise(model, weights, dtype, device, may_round=not is_coded)
    for shell, parts in () if device.type == "meta" else stored.items():
        if shell in real:
            for part, target in zip(parts, real[shell].detach().view(len(parts), -1), strict=True):
                part.read_into(target)
        else:
            for part, weight in zip(parts, weights[shell].matrices(), strict=True):
                quantized.read_into(weight, part)
    return model


def _quantized_weights(
    model: Decoder, stored: Mapping[Tensor, list[Stored]], recipe: Recipe | None, where: str
) -> dict[Tensor, QuantizedWeight]:
    """Empty ones for the parameters that are stored quantised, or else that the recipe covers."""
    coded = {
        shell: first.empty_weight(shell.shape)
        for shell, (first, *_) in stored.items()
        if isinstance(first, quantized.Coded)
    }
    if recipe is None:
        return coded
    in_blocks = nn.ModuleList(coded[p] for p in model.layers.parameters() if p in coded)
    held = surgery.format_of(in_blocks)
    if held and (recipe.format, recipe.group_size) != (held, GROUP_SIZE):
        raise CheckpointError(f"{where} {surgery.already(held)}")
    return surgery.planned(model, recipe) | coded


def _finished(
    model: Decoder, generation: dict[str, Any], own: Callable[[], Any] | None, tokenizer: Any
) -> Decoder:
    model.generation_config, model.metadata.load_tokenizer = generation, own
    if isinstance(tokenizer, str | os.PathLike):
        model.metadata.load_tokenizer = _tokenizer_of(open_source(tokenizer))
        if model.metadata.load_tokenizer is None:
            raise CheckpointError(f"{tokenizer} has no tokenizer.json or other vocabulary file")
    elif tokenizer is not None:
        model.tokenizer = tokenizer
    return model.eval()


def _tokenizer_of(source: Source) -> Callable[[], Any] | None:
    if not source.gguf:
        return find_tokenizer(source)
    from boostr.checkpoint.gguf.reading import read_gguf_tokenizer

    return read_gguf_tokenizer(source)


def asked_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    if dtype is None or dtype == "auto":
        return None
    name = str(dtype).removeprefix("torch.")
    if found := DTYPES.get(_SHORT_NAMES.get(name, name)):
        return found
    raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")


def asked_device(device: torch.device | str | int | None) -> torch.device:
    if device is None:
        return torch.get_default_device()
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(
            f"cannot use the device {device!r}: {str(error).splitlines()[0]}"
        ) from error
