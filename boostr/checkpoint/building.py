"""Build a model on the meta device, allocate its weights, and fill them."""

import platform
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from boostr.checkpoint import shares
from boostr.checkpoint.matching import Matches
from boostr.checkpoint.quant_tags import choose_file
from boostr.checkpoint.quantized import StoredQuantized
from boostr.checkpoint.source import Source
from boostr.errors import CheckpointError
from boostr.models import Decoder
from boostr.models.config import Config
from boostr.models.parallel import Share
from boostr.models.registry import find_family
from boostr.quant import surgery
from boostr.quant.schemes import GGUF_TYPES, Recipe
from boostr.quant.weights import QuantizedWeight, give_memory
from boostr.runtime.memory import allocate, format_size, require_memory
from boostr.runtime.ranks import ALONE
from boostr.runtime.team import Team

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
    team: Team = ALONE,
) -> None:
    """Allocate the weights of a model on the meta device, and read each into its place.

    A split model reads only its shares. All the ranks of `team` call this, and fail together.
    """
    with team.all_or_none("load"):
        cuts = surgery.shares_by_tensor(model)
        quantized, kept = _choose_formats(model, matches, cuts, recipe, source)
    _require_memory(model, quantized, dtype, device, kept, team)
    with team.all_or_none("load"):
        floats = _allocate(model, quantized, dtype, device)
        for tensor, parts in () if device.type == "meta" else matches.items():
            if tensor in floats:
                shares.read_floats(parts, floats[tensor], cuts.get(tensor))
            else:
                shares.read_weight(parts, quantized[tensor])


def _choose_formats(
    model: Decoder,
    matches: Matches,
    cuts: Mapping[Tensor, Share],
    recipe: Recipe | None,
    source: Source,
) -> tuple[Quantized, Quantized | None]:
    """Return the weights to hold quantised, and `kept` for `_require_memory`."""
    for module, name, tensor in _tensors(model):
        if tensor.is_meta and name in module._non_persistent_buffers_set:
            raise CheckpointError(
                f"the buffer {name} of {type(module).__name__} is in no checkpoint, and layers are "
                'built on the meta device; create it with device="cpu"'
            )
    quantizable = {layer.weight for layer in surgery.float_layers(model).values()}
    stored = {
        tensor: shares.weight_of(parts, tensor.shape, cuts.get(tensor))
        for tensor, parts in matches.items()
        if isinstance(parts[0], StoredQuantized) and tensor in quantizable
    }
    kept = None if surgery.rounded_format(stored.values()) else stored
    if recipe is None:
        return stored, kept
    held: Quantized = {p: stored[p] for p in model.layers.parameters() if p in stored}
    if surgery.rounded_format(held.values()) and not surgery.follows(model, held, recipe):
        tag = GGUF_TYPES.get(recipe.format, recipe.format)
        has_file = choose_file(source.remote_files, tag)
        hint = f". For its file in {tag}, name {source.repository}:{tag}" if has_file else ""
        raise CheckpointError(f"{source.name} {surgery.already(held.values())}{hint}")
    return surgery.planned(model, recipe) | stored, kept


def allocate_floats(model: Decoder, dtype: torch.dtype, device: torch.device, team: Team) -> None:
    """Give zeros to all the weights of a model on the meta device."""
    _require_memory(model, {}, dtype, device, None, team)
    with team.all_or_none("from_config"):
        _allocate(model, {}, dtype, device)


def _require_memory(
    model: Decoder,
    quantized: Quantized,
    dtype: torch.dtype,
    device: torch.device,
    kept: Quantized | None,
    team: Team,
) -> None:
    """Raise MemoryError on every rank, before any allocates, unless all their weights fit.

    `kept` has the weights that `quant=` would leave as they are, or is None if that is no option.
    """
    own, place = (
        _size(model, quantized, dtype),
        platform.node() if device.type == "cpu" else team.rank,
    )
    beside = [size for at, size in team.gather((place, own), "memory") if at == place]
    what, needed = "the model", sum(beside)
    if team.size > 1:
        count = len(beside)
        what = f"holding the shares of {count} ranks" if count > 1 else "this rank's share"

    def hint(free: int) -> str:
        sizes = {'dtype="bfloat16" (--dtype bfloat16)': _size(model, quantized, torch.bfloat16)}
        for quant in ("int8", "int4") if kept is not None else ():
            planned = {**surgery.planned(model, Recipe(quant)), **(kept or {})}
            sizes[f'quant="{quant}" (--quant {quant})'] = _size(model, planned, dtype)
        sizes = {option: size * needed // own for option, size in sizes.items()}
        for option, size in sizes.items():
            if size <= free:
                return f"with {option} it needs {format_size(size)}"
        option, size = min(sizes.items(), key=lambda item: item[1])
        even = f"even with {option} it needs {format_size(size)}, so " if size < needed else ""
        return f"{even}choose a smaller model, or another device"

    with team.all_or_none("memory"):
        require_memory(what, needed, device, hint)


def _allocate(
    model: Decoder, quantized: Quantized, dtype: torch.dtype, device: torch.device
) -> dict[Tensor, Tensor]:
    """Swap in real tensors, keeping ties. Return the unquantised ones, by the ones they replace."""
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
