"""Build a model on the meta device, allocate its weights, and fill them."""

import warnings
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from boostr.checkpoint.matching import Matches
from boostr.checkpoint.quant_tags import choose_file
from boostr.checkpoint.quantized import StoredQuantized, read_quantized, weight_for
from boostr.checkpoint.source import Source
from boostr.errors import CheckpointError
from boostr.models import Decoder
from boostr.models.config import Config
from boostr.models.registry import find_family
from boostr.models.wrappers import is_builtin
from boostr.quant import surgery, widening
from boostr.quant.schemes import GGUF_TYPES, Recipe
from boostr.quant.weights import QuantizedWeight, give_memory
from boostr.runtime.memory import allocate, format_size, require_memory

Quantized = Mapping[Tensor, QuantizedWeight]  # by the meta parameter that each replaces


def build_on_meta(config: Config) -> Decoder:
    try:
        with torch.device("meta"):
            return find_family(config.model_type).build(config)
    except (RuntimeError, OverflowError, TypeError) as error:
        if isinstance(error, TypeError) and "overflow" not in str(error).lower():
            raise  # a bug in the family's code
        cause = str(error).partition("\n")[0]  # torch's own stack trace may follow
        raise CheckpointError(f"the config's sizes cannot make a model: {cause}") from error


def load_weights(
    model: Decoder,
    matches: Matches,
    dtype: torch.dtype,
    device: torch.device,
    recipe: Recipe | None,
    source: Source,
) -> None:
    """Allocate the weights of a model on the meta device, and read each into its place."""
    for module, name, tensor in _tensors(model):
        if tensor.is_meta and name in module._non_persistent_buffers_set:
            raise CheckpointError(
                f"the buffer {name} of {type(module).__name__} is in no checkpoint, and layers are "
                'built on the meta device; create it with device="cpu"'
            )
    quantizable = {layer.weight for layer in surgery.float_layers(model).values()}
    quantized = {
        tensor: weight_for(parts, tensor.shape, device)
        for tensor, parts in matches.items()
        if isinstance(parts[0], StoredQuantized) and tensor in quantizable
    }
    _warn_of_widening(matches, quantized, device)
    can_quantize, stored = not surgery.rounded_format(quantized.values()), quantized
    if recipe is not None:
        held: Quantized = {p: quantized[p] for p in model.layers.parameters() if p in quantized}
        if surgery.rounded_format(held.values()) and not surgery.follows(model, held, recipe):
            tag = GGUF_TYPES.get(recipe.format, recipe.format)
            has_file = choose_file(source.remote_files, tag)
            hint = f". For its file in {tag}, name {source.repository}:{tag}" if has_file else ""
            raise CheckpointError(f"{source.name} {surgery.already(held.values())}{hint}")
        quantized = surgery.planned(model, recipe) | quantized
    floats = _allocate(model, quantized, dtype, device, stored if can_quantize else None)
    for tensor, parts in () if device.type == "meta" else matches.items():
        if tensor in floats:
            for part, row in zip(parts, floats[tensor].detach().view(len(parts), -1), strict=True):
                part.read_into(row)
        else:
            for part, weight in zip(parts, quantized[tensor].matrices(), strict=True):
                read_quantized(part, weight)


def _warn_of_widening(matches: Matches, quantized: Quantized, device: torch.device) -> None:
    pairs = [
        (first.empty_weight(tensor.shape), weight)
        for tensor, weight in quantized.items()
        if isinstance(first := matches[tensor][0], StoredQuantized)
        and first.scheme.format != weight.scheme.format
    ]
    if pairs:
        own, wide = (format_size(sum(w.nbytes for w in side)) for side in zip(*pairs, strict=True))
        names = {weight.scheme.format for weight, _ in pairs}
        rounded = ", ".join(sorted(name for name in names if not widening.is_exact(name)))
        cost = f"rounds those in {rounded} again" if rounded else "keeps their values"
        warnings.warn(
            f"{device.type} has no kernels for {', '.join(sorted(names))}, so those weights are "
            f"widened to int8. That takes {wide} instead of {own}, and {cost}",
            stacklevel=5,
        )


@torch.no_grad()
def initialize_weights(model: Decoder, dtype: torch.dtype, device: torch.device) -> None:
    """Allocate the weights of a model on the meta device, and give them random values."""
    _allocate(model, {}, dtype, device, None)
    if device.type == "meta":
        return
    # `initialize` covers only boostr's layers. A user's starts from its constructor's values.
    if users := [item for item in _tensors(model) if not is_builtin(item[0])]:
        with torch.device("cpu"):
            built = find_family(model.config.model_type).build(model.config)
        paths = {module: path for path, module in model.named_modules()}
        for module, name, tensor in users:
            tensor.copy_(getattr(built.get_submodule(paths[module]), name))
    model.initialize()


def _allocate(
    model: Decoder,
    quantized: Quantized,
    dtype: torch.dtype,
    device: torch.device,
    kept: Quantized | None,
) -> dict[Tensor, Tensor]:
    """Swap in real tensors, keeping ties. Return the unquantised ones, by the ones they replace.

    `kept` has the weights that `quant=` would leave as they are, or is None if that is no option.
    """

    def hint(free: int) -> str:
        sizes = {'dtype="bfloat16" (--dtype bfloat16)': _size(model, quantized, torch.bfloat16)}
        for quant in ("int8", "int4") if kept is not None else ():
            planned = {**surgery.planned(model, Recipe(quant)), **(kept or {})}
            sizes[f'quant="{quant}" (--quant {quant})'] = _size(model, planned, dtype)
        for option, size in sizes.items():
            if size <= free:
                return f"with {option} it needs {format_size(size)}"
        option, size = min(sizes.items(), key=lambda item: item[1])
        even = f"even with {option} it needs {format_size(size)}, so " if size < needed else ""
        return f"{even}choose a smaller model, or another device"

    require_memory("the model", needed := _size(model, quantized, dtype), device, hint)
    floats = [item for item in _tensors(model) if item[2] not in quantized]
    specs = {old: (old.shape, _dtype_of(module, old, dtype)) for module, _, old in floats}
    real = {
        old: nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
        for old, new in zip(specs, allocate([*specs.values()], device), strict=True)
    }
    for module, name, old in floats:
        setattr(module, name, real[old])
        if not old.is_meta:
            real[old].detach().copy_(old)
    surgery.swap_in(model, quantized)
    give_memory(quantized.values(), dtype, device)
    return real


def _tensors(model: Decoder) -> Iterator[tuple[nn.Module, str, Tensor]]:
    for module in model.modules():
        for named in *module.named_parameters(recurse=False), *module.named_buffers(recurse=False):
            yield module, *named


def _dtype_of(module: nn.Module, tensor: Tensor, dtype: torch.dtype) -> torch.dtype:
    if not isinstance(tensor, nn.Parameter):
        return tensor.dtype
    return torch.promote_types(dtype, torch.float32) if hasattr(module, "keeps_fp32") else dtype


def _size(model: Decoder, quantized: Quantized, dtype: torch.dtype) -> int:
    sizes = {t: t.numel() * _dtype_of(m, t, dtype).itemsize for m, _, t in _tensors(model)}
    return sum(quantized[t].nbytes if t in quantized else size for t, size in sizes.items())
