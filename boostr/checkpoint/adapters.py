"""LoRA adapters, in peft's format. Their tensors are named by transformers' module paths."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from boostr.checkpoint.adapter_config import ADAPTER_CONFIG, AdapterConfig, config_values
from boostr.checkpoint.matching import FLOATS, HEAD, respelled
from boostr.checkpoint.quantized import rounds_to
from boostr.checkpoint.safetensors_file import list_safetensors, read_metadata, write_safetensors
from boostr.checkpoint.stored import Stored
from boostr.checkpoint.torch_file import list_torch_file
from boostr.errors import CheckpointError
from boostr.files.json_file import read_object, write_object
from boostr.files.source import Source
from boostr.lora import surgery
from boostr.lora.layers import Adapted, Base
from boostr.models import Decoder
from boostr.models.origin import Origin
from boostr.models.reader import reading
from boostr.models.registry import by_expert, find_family
from boostr.quant.layers import STACKS, TABLES
from boostr.quant.schemes import FORMATS, Recipe
from boostr.quant.surgery import dequantize, named_codes, quantized_layers

ADAPTER_WEIGHTS, TORCH_ADAPTER_WEIGHTS = "adapter_model.safetensors", "adapter_model.bin"
ADAPTER_FILES = ADAPTER_CONFIG, ADAPTER_WEIGHTS, TORCH_ADAPTER_WEIGHTS
_PREFIX = "base_model.model."
# A key in the weights' metadata, since peft warns of unknown ones in a config.
_BASE_QUANT = "boostr_base_quant"


@dataclass(frozen=True)
class AdapterFiles:
    source: Source
    config: AdapterConfig
    tensors: dict[str, Stored]
    base_recipe: Recipe | None = None  # by which its base was rounded for training


def open_adapter(source: Source) -> AdapterFiles:
    if source.gguf:
        raise CheckpointError(f"{source.name} is a GGUF file; give an adapter in peft's format")
    if (path := source.find(ADAPTER_CONFIG)) is None:
        raise CheckpointError(f"{source.name} has no {ADAPTER_CONFIG}; give an adapter's folder")
    values = read_object(path)
    with reading(f"{ADAPTER_CONFIG} in {source.name}"):
        config = AdapterConfig.read(values)
    if path := source.find(ADAPTER_WEIGHTS):
        if (quant := read_metadata(path).get(_BASE_QUANT)) not in (None, *FORMATS):
            raise CheckpointError(f"{path} is for a base in {quant!r:.40}; upgrade boostr")
        return AdapterFiles(
            source, config, list_safetensors(path), Recipe(quant) if quant else None
        )
    if path := source.find(TORCH_ADAPTER_WEIGHTS):
        return AdapterFiles(source, config, list_torch_file(path))
    raise CheckpointError(f"{source.name} has no {ADAPTER_WEIGHTS}; fetch the adapter again")


@torch.no_grad()
def attach(model: Decoder, adapter: AdapterFiles) -> None:
    """Leaves only the adapter trainable."""
    given = {name.removeprefix(_PREFIX): stored for name, stored in adapter.tensors.items()}
    left = respelled(given, find_family(model.config.model_type))
    model.requires_grad_(False)
    for path, layer in surgery.adaptable_layers(model).items():
        paths = _their_paths(model, path, layer)
        names = [name for theirs in paths for name in _factor_names(theirs, layer)]
        if missing := [name for name in names if name not in left]:
            if len(missing) < len(names):
                raise CheckpointError(f"{adapter.source.name} is missing the tensor {missing[0]}")
            continue
        factors = [left.pop(name) for name in names]
        # As the file spells them, since that is what the config's patterns are for.
        spelled = {stored.name.removeprefix(_PREFIX).rpartition(".lora_")[0] for stored in factors}
        with reading(adapter.source.name):
            (rank, scale), *others = set(map(adapter.config.rank_and_scale, spelled))
        if others:
            raise _misfit(factors[0], "a layer's experts must all have one rank and alpha")
        if factors[0].shape[-2:-1] != (rank,):
            raise _misfit(factors[0], f"the config gives it rank {rank}")
        for stored, shape in zip(factors, _factor_shapes(layer, rank, len(paths)), strict=True):
            _check_fit(stored, shape)  # before the rank sizes any memory
        adapted = surgery.adapt(model, path, rank, scale, adapter.config.dropout)
        for stored, factor in zip(factors, _factors(adapted, len(paths)), strict=True):
            factor.copy_(_values(stored, factor))
    _replace_weights(model, left, adapter)
    if left:
        raise CheckpointError(
            f"{adapter.source.name} has the tensor {next(iter(left.values())).name}, for which the "
            "model has no place. Check that the adapter was made for this base"
        )
    if not surgery.adapted_layers(model):
        raise CheckpointError(f"{adapter.source.name} holds no LoRA tensors")


def write_adapter(model: Decoder, folder: Path, base: Origin | None) -> None:
    """Beside the factors go the base's own weights that are trainable, or came with the adapter."""
    on_disk = find_family(model.config.model_type).checkpoint_name
    layers = surgery.adapted_layers(model)
    tensors: dict[str, Tensor] = {}
    by_path: dict[str, Adapted] = {}
    for path, layer in layers.items():
        paths = _their_paths(model, path, layer.base_layer)
        names = [name for theirs in paths for name in _factor_names(theirs, layer.base_layer)]
        tensors |= dict(zip(names, _factors(layer, len(paths)), strict=True))
        by_path |= dict.fromkeys(paths, layer)
    for name, parameter in (*model.named_parameters(), *model.named_buffers()):
        if ".lora_" not in name and _goes_with_adapter(model, name, parameter):
            tensors[on_disk(name)] = parameter
    # peft writes other weights into the base's own, which would leave these two tied.
    parted = model.config.tie_word_embeddings and not surgery.is_tied(model)
    tables = [on_disk(path) for path in ("embed_tokens", "lm_head") if parted]
    whole = [path for path in tables if f"{path}.weight" in tensors]
    others = [on_disk(path) for path in surgery.adaptable_layers(model)]
    write_object(folder / ADAPTER_CONFIG, config_values(by_path, others, whole, base))
    metadata = {_BASE_QUANT: base.quant} if base and base.quant else {}
    theirs = find_family((base and base.model_type) or model.config.model_type).adapter_name
    named = {_PREFIX + theirs(name): tensor for name, tensor in tensors.items()}
    write_safetensors(folder / ADAPTER_WEIGHTS, named, **metadata)


def base_of(model: Decoder) -> Origin | None:
    """Unless weights that an adapter would not carry have changed since they were loaded."""
    kept = (
        (surgery.plain_name(name), tensor)
        for name, tensor in (*model.named_parameters(), *named_codes(model))
        if not _goes_with_adapter(model, name, tensor)
    )
    return model._origin if model._origin and model._origin.holds(kept) else None


def _goes_with_adapter(model: Decoder, name: str, parameter: Tensor) -> bool:
    return ".lora_" in name or parameter.requires_grad or name in model._adapter_extras


def _their_paths(model: Decoder, path: str, layer: Base) -> list[str]:
    theirs = find_family(model.config.model_type).checkpoint_name(path)
    return by_expert(theirs, layer.weight.shape[0]) if isinstance(layer, STACKS) else [theirs]


def _factors(layer: Adapted, paths: int) -> list[Tensor]:
    """A and then B, for each of its paths."""
    factors = layer.lora_A, layer.lora_B
    return list(factors) if paths == 1 else [f for pair in zip(*factors, strict=True) for f in pair]


def _factor_shapes(layer: Base, rank: int, paths: int) -> list[tuple[int, ...]]:
    """Those of `_factors`."""
    *stack, outputs, inputs = layer.weight.shape[:: -1 if isinstance(layer, TABLES) else 1]
    stack = stack if paths == 1 else []
    return [(*stack, rank, inputs), (*stack, outputs, rank)] * paths


def _factor_names(path: str, layer: nn.Module) -> list[str]:
    form = "{}.lora_embedding_{}" if isinstance(layer, TABLES) else "{}.lora_{}.weight"
    return [form.format(path, factor) for factor in "AB"]


def _replace_weights(model: Decoder, left: dict[str, Stored], adapter: AdapterFiles) -> None:
    """Those of `modules_to_save`, and the tables that peft stores beside an adapted head."""
    on_disk = find_family(model.config.model_type).checkpoint_name

    def is_whole(name: str) -> bool:
        path = f".{on_disk(name)}"
        return any(f".{module}." in path for module in adapter.config.whole_modules)

    for path, layer in quantized_layers(model).items():
        key, whole = on_disk(f"{path}.weight"), is_whole(f"{path}.weight")
        if key in left and not whole and rounds_to(left[key], layer.weight):
            del left[key]
        elif key in left or whole:
            dequantize(model, layer.weight)
    if is_whole(HEAD) or is_whole("embed_tokens.weight"):
        surgery.untie(model)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if (stored := left.pop(on_disk(name), None)) is None:
            if is_whole(name) and ".lora_" not in name:
                raise CheckpointError(
                    f"{adapter.source.name} is missing {on_disk(name)}, of modules_to_save"
                )
            continue
        values = _values(stored, parameter)
        if is_whole(name) or parameter.is_meta or not torch.equal(parameter, values):
            parameter.copy_(values).requires_grad_()
            model._adapter_extras.add(name)
    for name, buffer in model.named_buffers():
        if stored := left.pop(on_disk(name), None):
            buffer.copy_(_values(stored, buffer))
            model._adapter_extras.add(name)


def _values(stored: Stored, like: Tensor) -> Tensor:
    _check_fit(stored, like.shape)
    values = torch.empty_like(like)
    stored.read_into(values)
    return values


def _check_fit(stored: Stored, shape: tuple[int, ...]) -> None:
    if stored.shape != shape or stored.dtype not in FLOATS:
        raise _misfit(stored, f"the model needs floats of shape {list(shape)}")


def _misfit(stored: Stored, need: str) -> CheckpointError:
    return CheckpointError(
        f"{stored.path}: the tensor {stored.name} is {stored.dtype} of shape {list(stored.shape)}, "
        f"but {need}. Check that the adapter was made for this base"
    )
