"""Writes a model's weights and its config.json, under the names of transformers."""

import dataclasses
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from boostr.checkpoint import quantization_config, quantized, quantized_layout, widened
from boostr.checkpoint.json_file import write_object
from boostr.checkpoint.matching import EMBEDDING, HEAD
from boostr.checkpoint.quantized_layout import Layout
from boostr.checkpoint.safetensors_file import Deferred, write_safetensors
from boostr.checkpoint.shards import WEIGHTS
from boostr.checkpoint.unread import Carried
from boostr.lora.surgery import State, adapted_layers, is_tied, plain_name, plain_state
from boostr.models import Decoder
from boostr.models.config import Config
from boostr.models.layers import Mamba2Mixer, Router
from boostr.models.registry import Family, by_expert, find_family
from boostr.quant.layers import PROJECTIONS, STACKS
from boostr.quant.weights import QuantizedWeight

# Keys that described the files that the model came from, and not those being written.
_OUTDATED = ("auto_map", "_name_or_path", "transformers_version", "transformers_weights")


def write_weights(
    model: Decoder, folder: Path, carried: Carried, *, merged: bool = True, compact: bool = False
) -> None:
    """Unless `merged`, an adapter is left out."""
    family = find_family(carried.outer_type or model.config.model_type)
    parted = merged and {"embed_tokens", "lm_head"} & adapted_layers(model).keys()
    config = dataclasses.replace(model.config, tie_word_embeddings=is_tied(model) and not parted)
    named = _on_disk(model, family, plain_state(model, merged=merged))
    # A multimodal model has other names in transformers' memory than on disk, and peft cannot adapt
    # layers that are still packed.
    layout = _layout(model, family, named, bool(carried.outer_type) or not merged, compact)
    head = family.checkpoint_name(HEAD)
    omits_head = config.tie_word_embeddings and config.transformers_ties
    tensors: dict[str, Tensor | Deferred] = {
        name: Deferred(stored.shape, stored.dtype, stored.read)
        for name, stored in carried.tensors.items()
    }
    scaled = {}
    for name, value in named.items():
        module = name.removesuffix(".weight")
        if name == head and omits_head:
            if isinstance(value, QuantizedWeight) and module in layout.unpacked:
                tensors[f"{name}_scale"] = value.stored()[1]  # transformers ties only the codes
        elif isinstance(value, Tensor):
            tensors[name] = value
        elif module in layout.widened:
            tensors[name], scaled[name] = widened.as_floats(value), value
        else:
            tensors |= quantized.tensors_of(name, value, is_packed=module not in layout.unpacked)
    write_safetensors(folder / WEIGHTS, tensors, **({widened.MARK: "1"} if scaled else {}))
    if scaled:
        widened.write_scales(folder, scaled)
    values = _config_values(model, config)
    values |= {quantization_config.KEY: layout.config} if layout.config else {}
    write_object(folder / "config.json", carried.config_around(values))
    carried.copy_processor(folder)


def _on_disk(model: Decoder, family: Family, held: State) -> State:
    """By the checkpoint's names, with stacks taken apart where it has a tensor for each expert."""
    stacks, named = _weight_names(model, STACKS), State()
    for own, value in held.items():
        name = family.checkpoint_name(own)
        if own in stacks and (names := by_expert(name, value.shape[0])) != [name]:
            parts = value.unbind() if isinstance(value, Tensor) else value.matrices()
            named |= dict(zip(names, parts, strict=True))
        else:
            named[name] = value
    return named


def _weight_names(model: Decoder, kinds: tuple[type[nn.Module], ...]) -> dict[str, Any]:
    """Each with its layer's weight."""
    modules = model.named_modules(remove_duplicate=False)
    return {plain_name(f"{p}.weight"): m.weight for p, m in modules if isinstance(m, kinds)}


def _layout(
    model: Decoder, family: Family, named: State, must_dequantize: bool, compact: bool
) -> Layout:
    def coded(weights: State) -> dict[str, QuantizedWeight | None]:
        values = {name: named[name] for name in _on_disk(model, family, weights)}
        return {
            name.removesuffix(".weight"): None if isinstance(value, Tensor) else value
            for name, value in values.items()
        }

    if all(isinstance(value, Tensor) for value in named.values()):
        return Layout()
    has_mamba = any(isinstance(module, Mamba2Mixer) for module in model.modules())
    return quantized_layout.plan(
        coded(_weight_names(model, (*PROJECTIONS, *STACKS, Router))),
        coded(
            {
                EMBEDDING: named[family.checkpoint_name(EMBEDDING)],
                HEAD: named[family.checkpoint_name(HEAD)],
            }
        ),
        coded(_weight_names(model, STACKS)).keys(),
        must_dequantize=has_mamba or must_dequantize,
        compact=compact,
    )


def _config_values(model: Decoder, config: Config) -> dict[str, Any]:
    values = {key: value for key, value in config.to_dict().items() if key not in _OUTDATED}
    dtype = str(model.dtype).removeprefix("torch.")
    architecture = find_family(config.model_type).architecture
    values.pop("torch_dtype", None)
    return values | {"dtype": dtype} | ({"architectures": [architecture]} if architecture else {})
