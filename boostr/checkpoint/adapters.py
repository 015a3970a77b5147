"""Reads LoRA adapters, in peft's format. Their tensors are named by transformers' module paths."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from boostr.checkpoint import adapter_experts, adapter_tables, fingerprints
from boostr.checkpoint.adapter_config import ADAPTER_CONFIG, AdapterConfig
from boostr.checkpoint.json_file import read_object
from boostr.checkpoint.matching import FLOATS, HEAD, respelled
from boostr.checkpoint.quantized import gives
from boostr.checkpoint.safetensors_file import list_safetensors, read_metadata
from boostr.checkpoint.source import Source
from boostr.checkpoint.stored import Stored
from boostr.checkpoint.torch_file import list_torch_file
from boostr.errors import CheckpointError
from boostr.lora import surgery
from boostr.lora.layers import Adapted, Base
from boostr.models import Decoder
from boostr.models.reader import reading
from boostr.models.registry import Family, by_expert, find_family
from boostr.quant.layers import STACKS, TABLES
from boostr.quant.schemes import FORMATS, Recipe
from boostr.quant.surgery import dequantize, quantized_layers

ADAPTER_WEIGHTS, TORCH_ADAPTER_WEIGHTS = "adapter_model.safetensors", "adapter_model.bin"
ADAPTER_FILES = ADAPTER_CONFIG, ADAPTER_WEIGHTS, TORCH_ADAPTER_WEIGHTS
OWN_BASE = "boostr_base"  # the subfolder of an adapter whose base is stored nowhere else
PREFIX = "base_model.model."
# Keys in the weights' metadata, since peft warns of unknown ones in a config.
BASE_QUANT, BASE_FINGERPRINT, BASE_STAMP = (
    f"boostr_base_{key}" for key in ("quant", "fingerprint", "stamp")
)
BASE_DTYPE = "boostr_base_dtype"  # given if it has weights of the base's, which another would round
OWN_EXPERTS = "boostr_experts"  # their factors are as `adapter_experts.joined` makes them


@dataclass(frozen=True)
class AdapterFiles:
    source: Source
    config: AdapterConfig
    tensors: dict[str, Stored]
    notes: Mapping[str, Any] = field(default_factory=dict)  # the metadata

    @property
    def base_recipe(self) -> Recipe | None:
        """By which its base was rounded for training."""
        return Recipe(quant) if (quant := self.notes.get(BASE_QUANT)) else None

    def names(self, source: Source, revision: str | None) -> bool:
        """Whether its config gives that as the base."""
        base = self.config.base
        return base is not None and (base.name, base.revision) == (source.address, revision)

    def check_base(self, name: str, tensors: Mapping[str, Stored]) -> None:
        """Refuses a base that has been replaced, as by a model with this adapter merged in."""
        expected = self.notes.get(BASE_FINGERPRINT)
        is_untouched = expected is None or self.notes.get(BASE_STAMP) == fingerprints.stamp(tensors)
        if not is_untouched and expected != fingerprints.of_files(tensors):
            raise CheckpointError(
                f"the base {name} has changed since the adapter {self.source.name} was saved. If "
                "the adapter was merged into it, load that alone; else name a copy or an earlier "
                "revision of the original as the model, and this folder as its adapter"
            )


def open_adapter(source: Source) -> AdapterFiles:
    if source.gguf:
        raise CheckpointError(f"{source.name} is a GGUF file; give an adapter in peft's format")
    if (path := source.find(ADAPTER_CONFIG)) is None:
        raise CheckpointError(f"{source.name} has no {ADAPTER_CONFIG}; give an adapter's folder")
    values = read_object(path)
    with reading(f"{ADAPTER_CONFIG} in {source.name}"):
        config = AdapterConfig.read(values)
    if path := source.find(ADAPTER_WEIGHTS):
        if (quant := (notes := read_metadata(path)).get(BASE_QUANT)) not in (None, *FORMATS):
            raise CheckpointError(f"{path} is for a base in {quant!r:.40}; upgrade boostr")
        return AdapterFiles(source, config, list_safetensors(path), notes)
    if path := source.find(TORCH_ADAPTER_WEIGHTS):
        return AdapterFiles(source, config, list_torch_file(path))
    raise CheckpointError(f"{source.name} has no {ADAPTER_WEIGHTS}; fetch the adapter again")


@torch.no_grad()
def attach(model: Decoder, adapter: AdapterFiles) -> None:
    """Leaves only the adapter trainable."""
    given = {name.removeprefix(PREFIX): stored for name, stored in adapter.tensors.items()}
    model.requires_grad_(False)
    routers = _attach_to_mixtures(model, given, adapter)
    left = respelled(adapter_tables.without_copies(given), find_family(model.config.model_type))
    adapter_tables.resize(model, left, adapter.config, adapter.source.name)
    for path, layer in surgery.adaptable_layers(model).items():
        if path.endswith(".base_layer"):
            continue
        paths = _their_paths(model, path, layer)
        names = [name for theirs in paths for name in factor_names(theirs, layer)]
        if missing := [name for name in names if name not in left]:
            if len(missing) < len(names):
                raise CheckpointError(f"{adapter.source.name} is missing the tensor {missing[0]}")
            continue
        factors = [left.pop(name) for name in names]
        # As the file spells them, since that is what the config's patterns are for.
        spelled = {stored.name.removeprefix(PREFIX).rpartition(".lora_")[0] for stored in factors}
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
    adapter_tables.replace_rows(model, left, adapter.config)
    for name, update in routers.items():  # a router takes no adapter here, so its update is merged
        model.get_parameter(name).add_(update).requires_grad_()
        model.metadata.adapter_extras.add(name)
    if left:
        raise CheckpointError(
            f"{adapter.source.name} has the tensor {next(iter(left.values())).name}, for which the "
            "model has no place. Check that the adapter was made for this base"
        )
    if not surgery.adapted_layers(model):
        raise CheckpointError(f"{adapter.source.name} holds no LoRA tensors")


def _attach_to_mixtures(
    model: Decoder, given: dict[str, Stored], adapter: AdapterFiles
) -> dict[str, Tensor]:
    """Takes the factors of `target_parameters` from `given`. Returns the routers' updates."""
    config, updates = adapter.config, {}

    def take(module: str, path: str, shape: tuple[int, int, int]) -> tuple[Tensor, Tensor, float]:
        (count, outputs, inputs), factors = shape, []
        with reading(adapter.source.name):
            rank, scale = config.rank_and_scale(path)
        for factor, size in ("A", (count * rank, inputs)), ("B", (outputs, count * rank)):
            if (stored := given.pop(name := f"{module}.lora_{factor}.weight", None)) is None:
                raise CheckpointError(f"{adapter.source.name} is missing the tensor {name}")
            _check_fit(stored, size)
            factors.append(stored.read().to(model.device, torch.float32))
        return factors[0], factors[1], scale

    def is_target(path: str) -> bool:
        return any(f".{path}".endswith(f".{end}") for end in config.parameters)

    for own, router, stacks in [*adapter_experts.mixtures(model, their_family(model))]:
        if f"{router}.lora_A.weight" in given:
            weight = model.get_parameter(f"{own}.weight")
            down, up, scale = take(router, f"{router}.weight", (1, len(weight), weight.shape[1]))
            updates[f"{own}.weight"] = (up @ down * scale).to(weight.dtype)
        for module, stack in adapter_experts.wrapped([s for s in stacks if is_target(s.path)]):
            if f"{module}.lora_A.weight" not in given:  # `layers_to_transform` may have left it out
                continue
            down, up, scale = take(module, stack.path, stack.shape)
            for path, a, b in adapter_experts.parted(
                stack, down, up, is_ours=OWN_EXPERTS in adapter.notes
            ):
                adapted = surgery.adapt(model, path, a.shape[1], scale, config.dropout)
                adapted.lora_A.copy_(a)
                adapted.lora_B.copy_(b)
    return updates


def their_family(model: Decoder, model_type: str | None = None) -> Family:
    """The family with the model's names on disk, and the names in peft of the base that it has."""
    stated = (
        model_type
        or (model.metadata.origin and model.metadata.origin.model_type)
        or model.config.model_type
    )
    own = find_family(model.config.model_type)
    return dataclasses.replace(own, adapter_names=find_family(stated).adapter_names)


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


def factor_names(path: str, layer: nn.Module) -> list[str]:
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
        if key in left and not whole and gives(left[key], layer.weight):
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
            model.metadata.adapter_extras.add(name)
    for name, buffer in model.named_buffers():
        if stored := left.pop(on_disk(name), None):
            buffer.copy_(_values(stored, buffer))
            model.metadata.adapter_extras.add(name)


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
