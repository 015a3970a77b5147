"""`load`, which runs the stages of loading in order, and `from_config`."""

import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from boostr.checkpoint import adapter_loading, quantization_config
from boostr.checkpoint.building import build_on_meta, load_weights
from boostr.checkpoint.drawing import initialize_weights
from boostr.checkpoint.files import read_json
from boostr.checkpoint.matching import Matches, match_tensors, resolve_tied
from boostr.checkpoint.mtp import StoredMtp
from boostr.checkpoint.reading import (
    DTYPES,
    config_dtype,
    generation_keys,
    parse_config,
    read_checkpoint,
    read_generation_config,
)
from boostr.checkpoint.shares import split_matched
from boostr.checkpoint.source import Location, open_source
from boostr.checkpoint.tensors import FLOATS
from boostr.checkpoint.tokenizer import VOCABULARIES, find_tokenizer
from boostr.data.end_tokens import listed_ends
from boostr.errors import CheckpointError
from boostr.models import Decoder
from boostr.models.cache import parse_kv_dtype
from boostr.models.config import Config
from boostr.models.metadata import Origin, Unread
from boostr.models.parallel import split
from boostr.models.parallel.draws import share_generators
from boostr.models.reader import reading
from boostr.quant.schemes import Recipe
from boostr.runtime import ranks
from boostr.runtime.team import Team

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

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
    kv_dtype: torch.dtype | str | None = None,
    tensor_parallel: bool | int = False,
) -> Decoder:
    """Load a pretrained model, in eval mode.

    Args:
        source: A folder, a hub name or a GGUF file, which may be named as "owner/repo:Q4_K_M". It
            may be an adapter, which names its base.
        dtype: A torch dtype or its name. By default, the checkpoint's.
        device: By default, torch's default device. "auto" prefers CUDA. Under torchrun, "cuda" is
            this rank's card, which becomes the current one.
        quant: "fp8", "int8", "int4" or a mix such as "Q4_K_M", to quantise the weights as they are
            read.
        adapter: A LoRA adapter's folder or hub name. Only the adapter is left trainable.
        revision: A branch, tag or commit on the hub.
        tokenizer: A tokenizer, or another source to take one from.
        kv_dtype: "int8" keeps the cache's keys and values in eight bits, for long contexts.
        tensor_parallel: Under torchrun, split the model among all ranks, or among each group of so
            many neighbours. Every rank must call `load`, and reads only its share.

    Raises CheckpointError if the files are missing, corrupt or unsupported, MemoryError if the
    model does not fit, and ValueError for an unknown dtype, device, quant or kv_dtype. With
    `tensor_parallel`, an error on one rank is raised on all.
    """
    recipe = None if quant is None else Recipe(quant)
    options = dtype, device, adapter, revision, tokenizer, kv_dtype
    return load_as(recipe, source, *options, as_trained=True, tensor_parallel=tensor_parallel)


def load_as(
    recipe: Recipe | None,
    source: Location,
    dtype: torch.dtype | str | None,
    device: torch.device | str | int | None,
    adapter: Location | None,
    revision: str | None,
    tokenizer: Any,
    kv_dtype: torch.dtype | str | None = None,
    *,
    as_trained: bool = False,
    tensor_parallel: bool | int = False,
) -> Decoder:
    """`load` with any recipe. `as_trained` makes the default that of the adapter's training."""
    dtype, device, kv_dtype = parse_dtype(dtype), parse_device(device), parse_kv_dtype(kv_dtype)
    mesh, everyone = _join(tensor_parallel, device)

    # 1. Resolve the source. Small files are downloaded first, so finished weights mean all is here.
    with everyone.all_or_none("load"):
        base = open_source(source, revision)
    try:
        with everyone.all_or_none("load"):
            lora = None if adapter is None else adapter_loading.read_adapter(open_source(adapter))
            if lora is None and adapter_loading.is_adapter(base):
                lora = adapter_loading.read_adapter(base)
                base, revision = lora.open_base()
                dtype = dtype or lora.base_dtype
                recipe = recipe or (lora.recipe if as_trained else None)
            sources = [base] if lora is None else [lora.source, base]
            generation = read_generation_config(*sources)
            own_tokenizer = find_tokenizer(*sources) if tokenizer is None else None

            # 2. Parse the config and list the tensors.
            checkpoint = read_checkpoint(base)
            if checkpoint.warning:
                warnings.warn(checkpoint.warning, stacklevel=3)
            if lora is not None and (adapter is None or lora.names_base(base, revision)):
                lora.check_base(checkpoint, everyone)
            checkpoint = resolve_tied(checkpoint)

            # 3. Build the model on the meta device. 4. Match the names.
            with reading(base.name):
                model = checkpoint.built or build_on_meta(checkpoint.config)
            model.kv_dtype = kv_dtype
            matches = split_matched(model, match_tensors(model, checkpoint), mesh)
            dtype = dtype or config_dtype(checkpoint.config) or _stored_dtype(matches)

        # 5. Read the tensors.
        quant = recipe.format if recipe else None
        _require_same(model, mesh, everyone, dtype, quant, kv_dtype, lora and "with an adapter")
        load_weights(model, matches, dtype, device, recipe, base, everyone)

        # 6. Attach the origin, the adapter, the tokenizer and the generation defaults.
        with everyone.all_or_none("load"):
            model.metadata.origin = Origin(
                base.address, revision, base.offline(), model.dtype, quant, checkpoint.model_type
            )
            if checkpoint.unread:  # a save copies them from here
                model.metadata.unread = Unread([base.offline()], checkpoint.unread_shapes)
            if checkpoint.mtp:
                model.metadata.mtp = StoredMtp(checkpoint.mtp, checkpoint.config)
            if lora is not None:
                adapter_loading.apply_adapter(model, lora)
            defaults = checkpoint.generation_config
            model.generation_config = defaults if generation is None else generation
            if model.generation_config.get("eos_token_id") is None:  # or no answer would ever end
                model.metadata.config_eos_ids = listed_ends(defaults)
            _set_tokenizer(model, tokenizer, own_tokenizer or checkpoint.tokenizer)
    except OSError as error:
        raise CheckpointError(f"cannot read the weights of {base.name}: {error}") from error
    return model.eval()


def from_config(
    config: Mapping[str, Any] | Config | Location,
    *,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | int | None = None,
    tokenizer: Any = None,
    tensor_parallel: bool | int = False,
) -> Decoder:
    """Build a model with random weights, in eval mode.

    `config` is a dict, a Config, or the path of a config.json or of its folder. The other
    arguments and the errors are those of `load`. Any other kind of config raises TypeError.
    A split model has the weights that the first rank's seed would give to a whole one.
    """
    dtype, device = parse_dtype(dtype), parse_device(device)
    mesh, everyone = _join(tensor_parallel, device)
    with everyone.all_or_none("from_config"):
        model = _built(config)
        _set_tokenizer(model, tokenizer, None)
        if mesh is not None:
            split(model, mesh)
    dtype = dtype or config_dtype(model.config) or torch.get_default_dtype()
    _require_same(model, mesh, everyone, dtype)
    initialize_weights(model, dtype, device, everyone)
    return model.eval()


def _built(config: Mapping[str, Any] | Config | Location) -> Decoder:
    where = "the config"
    if isinstance(config, str | os.PathLike):
        path = Path(os.path.expanduser(config))
        path = path / "config.json" if path.is_dir() else path
        config, where = read_json(path), str(path)
    if not isinstance(config, Mapping | Config):
        kind = type(config).__name__
        raise TypeError(f"config must be a dict or a path, not a {kind}; try .to_dict()")
    with reading(where):
        config = config if isinstance(config, Config) else parse_config(dict(config))
        if config.source.get(quantization_config.KEY):
            raise CheckpointError(
                f"new weights are floats, so remove {quantization_config.KEY}; to open a "
                "quantised checkpoint, use load"
            )
        model = build_on_meta(config)
    model.generation_config = generation_keys(config)
    return model


def _join(tensor_parallel: bool | int, device: torch.device) -> tuple["DeviceMesh | None", Team]:
    """Return the mesh to split a model over, if any, and the ranks that load it together."""
    if (mesh := ranks.mesh(tensor_parallel, device)) is None:
        return None, ranks.ALONE
    share_generators(ranks.team(mesh), device)  # so that the program draws alike on these ranks
    return mesh, ranks.join(device)


def _require_same(
    model: Decoder, mesh: "DeviceMesh | None", everyone: Team, *options: object
) -> None:
    """Shares of different models would hang in a collective, or give wrong answers."""
    if mesh is not None:
        config = model.config
        sizes = config.num_hidden_layers, config.hidden_size, config.vocab_size
        with everyone.all_or_none("load"):  # so that the other groups learn of it
            ranks.team(mesh).same((config.model_type, *sizes, *options), "the model to load")


def _stored_dtype(matches: Matches) -> torch.dtype:
    floats = (part for parts in matches.values() for part in parts if part.dtype in FLOATS)
    return max(floats, key=lambda stored: stored.numel).dtype


def _set_tokenizer(model: Decoder, given: Any, default: Callable[[], Any] | None) -> None:
    if given is None:
        model.metadata.load_tokenizer = default
    elif not isinstance(given, str | os.PathLike):
        model.tokenizer = given
    elif (source := open_source(given, needed=VOCABULARIES)).gguf:
        from boostr.checkpoint.gguf.reading import read_gguf_tokenizer

        model.metadata.load_tokenizer = read_gguf_tokenizer(source)
    else:
        model.metadata.load_tokenizer = find_tokenizer(source)
    if given is not None and model.metadata.load_tokenizer is None:
        raise CheckpointError(f"{given} has no tokenizer.json or other vocabulary file")


def parse_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    if dtype is None or dtype == "auto":
        return None
    name = str(dtype).removeprefix("torch.")
    if found := DTYPES.get(_SHORT_NAMES.get(name, name)):
        return found
    raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")


def parse_device(device: torch.device | str | int | None) -> torch.device:
    if device is None:
        return torch.get_default_device()
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        # "cuda" must not reach torch first, or every rank would take memory on the first card.
        if (own := ranks.own_device(named := torch.device(device))) != named:
            torch.cuda.set_device(own)
        return torch.empty(0, device=own).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0]
        raise ValueError(f"cannot use the device {device!r}: {cause}") from error
