"""Write a model's weights, config and tokenizer into a folder, in the layout of transformers.

Tensors that boostr does not run, such as a vision tower's, are copied from the source checkpoint.
"""

import shutil
import warnings
from collections.abc import Container, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from boostr.checkpoint import quantized_writing, saved_scales
from boostr.checkpoint.files import read_json, write_json
from boostr.checkpoint.gathering import Weight, WholeState
from boostr.checkpoint.matching import HEAD
from boostr.checkpoint.quantization_config import KEY, Layout, Modules, choose_layout, read_groups
from boostr.checkpoint.reading import GENERATION_CONFIG, Checkpoint, read_checkpoint
from boostr.checkpoint.source import Source
from boostr.checkpoint.tensors import (
    FLOATS,
    WEIGHTS,
    LazyTensor,
    Shape,
    Writable,
    write_safetensors,
)
from boostr.errors import CheckpointError
from boostr.lora.surgery import State, adapted_layers, is_tied, plain_name
from boostr.models import Decoder
from boostr.models.config import Config
from boostr.models.layers import Mamba2Mixer, Router
from boostr.models.registry import Family, expert_names, find_family
from boostr.quant.joined import JoinedWeight
from boostr.quant.layers import PROJECTIONS, STACKS, TABLES
from boostr.quant.weights import QuantizedWeight

# Config keys that describe the files that the model came from, and not the new ones.
_STALE = "auto_map", "_name_or_path", "torch_dtype", "transformers_version", "transformers_weights"


def write_weights(
    model: Decoder,
    folder: Path,
    original: Checkpoint | None,
    *,
    merged: bool = True,
    compact: bool = False,
) -> None:
    """Write the weights and config.json, with the unread parts of `original`.

    An adapter is merged into the weights, or left out if `merged` is false.
    """
    outer = original.outer_config if original else None
    family = find_family(model.config.model_type).inside(outer["model_type"] if outer else None)
    unties = merged and {"embed_tokens", "lm_head"} & adapted_layers(model).keys()
    config = replace(model.config, tie_word_embeddings=is_tied(model) and not unties)
    whole, stacks = WholeState(model, merged=merged), _weights_of(model, STACKS)

    def named(key: str, weight: Weight, *, values: bool = True) -> State:
        if isinstance(weight, JoinedWeight):  # only GGUF has a form for several formats
            shell = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
            weight = weight.dequantize() if values and weight.device.type != "meta" else shell
        return _renamed(stacks, family, {key: weight})

    state = {n: v for item in whole.shells.items() for n, v in named(*item, values=False).items()}
    # transformers renames a multimodal model's modules, and peft cannot adapt packed layers.
    layout = _layout(model, family, state, original, bool(outer) or not merged, compact)
    omits_head = config.tie_word_embeddings and config.transformers_ties
    omitted = family.checkpoint_name(HEAD) if omits_head else None

    def as_floats(weights: State) -> dict[str, QuantizedWeight]:
        return {
            name: value
            for name, value in weights.items()
            if isinstance(value, QuantizedWeight) and name != omitted
            if name.removesuffix(".weight") in layout.as_floats
        }

    def stored(key: str, weight: Weight) -> dict[str, Writable]:
        tensors: dict[str, Writable] = {}
        for name, value in named(key, weight).items():
            module = name.removesuffix(".weight")
            if name == omitted:
                if isinstance(value, QuantizedWeight) and module in layout.unpacked:
                    tensors[f"{name}_scale"] = value.stored()[1]  # transformers ties only the codes
            elif isinstance(value, Tensor):
                tensors[name] = value.mT if family.is_transposed(name) else value
            elif module in layout.as_floats:
                tensors[name] = _dequantized(value, family.is_transposed(name))
            else:
                tensors |= quantized_writing.to_tensors(name, value, layout)
        return tensors

    def scales(key: str, weight: Weight) -> dict[str, Writable]:
        pairs = as_floats(named(key, weight, values=False)).items()
        return {n: t for pair in pairs for n, t in saved_scales.scale_tensors(*pair).items()}

    tensors = (_unread(original, layout) if original else {}) | whole.converted(stored)
    notes = {saved_scales.HAS_SCALES: "1"} if as_floats(state) else {}
    write_safetensors(folder / WEIGHTS, tensors, **notes)
    if notes:
        saved_scales.write_scales(folder, as_floats(state), whole.converted(scales))
    write_json(folder / "config.json", _config_json(config, model.dtype, layout, outer))
    for path in original.processor_files if original else ():
        shutil.copyfile(path, folder / path.name)


def write_generation_files(model: Decoder, folder: Path) -> None:
    """Write the generation config, and the tokenizer if the model has one."""
    write_json(folder / GENERATION_CONFIG, model.generation_config)
    if model.metadata.load_tokenizer is not None:
        tokenizer = model.tokenizer
        try:
            tokenizer.save_pretrained(folder)
        except Exception as error:  # the tokenizers library reports a full disk as a bare Exception
            raise OSError(f"the tokenizer could not be written ({error})") from error


def _dequantized(weight: QuantizedWeight, transposed: bool) -> LazyTensor:
    dtype = torch.bfloat16 if weight.dtype == torch.float16 else weight.dtype  # for its range
    *stack, outputs, inputs = weight.shape
    shape = (*stack, inputs, outputs) if transposed else weight.shape
    return LazyTensor(shape, dtype, partial(weight.float_parts, dtype, transposed=transposed))


def _unread(original: Checkpoint, layout: Layout) -> dict[str, Writable]:
    """Return the tensors that boostr does not run, as floats unless the new config fits them."""
    if original.unread and (path := original.source.find("config.json")):
        with suppress(CheckpointError):  # what cannot be dequantised is still worth keeping
            values = read_json(path)
            groups = read_groups(values if values.get(KEY) else values.get("text_config") or {})
            if not layout.fp8_block or not quantized_writing.are_fp8_blocks(
                original.unread, groups, layout.fp8_block
            ):
                return quantized_writing.as_floats(original.unread, groups)
    return dict(original.unread)


def _renamed(stacks: Container[str], family: Family, state: State) -> State:
    """Use the checkpoint's names, and split each stack that it stores as a tensor per expert."""
    renamed = State()
    for key, value in state.items():
        name = family.checkpoint_name(key)
        if key in stacks and (names := expert_names(name, value.shape[0])) != [name]:
            parts = value.unbind() if isinstance(value, Tensor) else value.matrices()
            renamed |= dict(zip(names, parts, strict=True))
        else:
            renamed[name] = value
    return renamed


def _weights_of(model: Decoder, kinds: tuple[type[nn.Module], ...]) -> dict[str, Any]:
    modules = model.named_modules(remove_duplicate=False)
    return {plain_name(f"{p}.weight"): m.weight for p, m in modules if isinstance(m, kinds)}


def _layout(
    model: Decoder,
    family: Family,
    state: State,
    original: Checkpoint | None,
    must_dequantize: bool,
    compact: bool,
) -> Layout:
    if all(isinstance(value, Tensor) for value in state.values()):
        return Layout()

    def modules_of(*kinds: type[nn.Module]) -> dict[str, str]:
        """Map each such layer's name in the checkpoint to that of its weight."""
        names = _renamed(_weights_of(model, STACKS), family, _weights_of(model, kinds))
        return {name.removesuffix(".weight"): name for name in names}

    names = modules_of(*PROJECTIONS, *STACKS, Router, *TABLES)
    unread = original.unread if original else {}
    modules = Modules(
        {module: state[name] for module, name in names.items()},
        modules_of(*TABLES),
        family.checkpoint_name("lm_head"),
        modules_of(*STACKS),
        {module for module, name in names.items() if family.is_transposed(name)},
        [
            name.removesuffix(".weight")
            for name, stored in unread.items()
            if name.endswith(".weight") and len(stored.shape) == 2 and stored.dtype in FLOATS
        ],
        joins_floats=any(name.endswith(".q_conv1d.weight") for name in state),
    )
    has_mamba = any(isinstance(module, Mamba2Mixer) for module in model.modules())
    return choose_layout(modules, must_dequantize=must_dequantize or has_mamba, compact=compact)


def _config_json(
    config: Config, dtype: torch.dtype, layout: Layout, outer: dict[str, Any] | None
) -> dict[str, Any]:
    """Return the saved config, inside the multimodal config `outer` if there is one."""

    def without(values: dict[str, Any], *keys: str) -> dict[str, Any]:
        return {key: value for key, value in values.items() if key not in _STALE + keys}

    values = without(config.to_dict()) | {"dtype": str(dtype).removeprefix("torch.")}
    if architecture := find_family(config.model_type).architecture:
        values["architectures"] = [architecture]
    if layout.config:
        values[KEY] = layout.config
    if not outer:
        return values
    shared = "dtype", "tie_word_embeddings", KEY
    top = {key: values[key] for key in (*shared, "eos_token_id") if key in values}
    return without(outer, *shared) | top | {"text_config": without(values, "architectures", KEY)}


def _are_alike(one: Mapping[str, Shape], other: Mapping[str, Shape]) -> bool:
    """Compare modules, since a saved copy may hold as floats what the original has quantised."""
    modules = [{name.rpartition(".")[0] for name in shapes} for shapes in (one, other)]
    return modules[0] == modules[1] and all(one[k] == other[k] for k in one if k in other)


def find_original(model: Decoder, target: Path | None = None) -> Checkpoint | None:
    """Find a checkpoint with the model's unread tensors: its own, or a similar one at `target`."""
    unread = model.metadata.unread
    for source in unread.places if unread else ():
        with suppress(CheckpointError, OSError):
            found = read_checkpoint(source)
            if unread and _are_alike(found.unread_shapes, unread.shapes):
                return found
    if target is not None:
        with suppress(CheckpointError, OSError):
            found = read_checkpoint(Source(str(target), target))
            kinds = {(c.model_type, c.hidden_size) for c in (found.config, model.config)}
            if found.unread and len(kinds) == 1:
                return found
    if unread:  # an error would lose the language model too
        warnings.warn(
            f"{unread.places[0].name} is gone, and with it {next(iter(unread.shapes))} and the "
            "other tensors that boostr does not run; only the language model is saved",
            stacklevel=2,
        )
    return None
