"""Write a LoRA adapter in peft's format, and check that the base it names is still the model's."""

import math
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from boostr.checkpoint import adapter_config, adapter_experts, adapter_tokens, fingerprints
from boostr.checkpoint.adapter_config import ADAPTER_CONFIG, OWN_BASE, PREFIX, WEIGHT_FILES
from boostr.checkpoint.adapter_loading import factor_names, peft_family
from boostr.checkpoint.building import build_on_meta
from boostr.checkpoint.files import write_json
from boostr.checkpoint.gathering import plain_shares, whole
from boostr.checkpoint.matching import EMBEDDING, HEAD, match_tensors, resolve_tied
from boostr.checkpoint.quantized import StoredQuantized
from boostr.checkpoint.reading import read_checkpoint
from boostr.checkpoint.shares import cut_to, loads_as_part
from boostr.checkpoint.teamwork import collective, require_leading, team_of
from boostr.checkpoint.tensors import StoredTensor, Tensors, write_safetensors
from boostr.checkpoint.writing import find_original, write_generation_files, write_weights
from boostr.errors import CheckpointError
from boostr.lora import surgery
from boostr.models import Decoder
from boostr.models.metadata import Origin
from boostr.models.parallel import Share, shares
from boostr.models.wrappers import is_builtin
from boostr.quant.surgery import float_layers
from boostr.quant.weights import QuantizedWeight

Weight = Tensor | QuantizedWeight
# The config's keys in which an adapted model may differ from its base.
_FREE = "vocab_size", "vocab_size_per_layer_input", "tie_word_embeddings"


@dataclass(frozen=True)
class Base:
    """What an adapter records about its base model."""

    origin: Origin
    fingerprint: str | None = None  # None for a base inside the adapter's folder
    file_stats: str | None = None


def write_adapter(model: Decoder, staging: Path, folder: Path, base: Base | None) -> None:
    """Write into `staging` an adapter that will move to `folder`, and its base if that is None."""
    require_leading(model)
    cuts = shares(model)

    def gathered(name: str) -> Tensor:
        tensor: Tensor = whole(model, name, cuts.get(name))
        return tensor

    if base is None:
        (staging / OWN_BASE).mkdir()
        write_weights(model, staging / OWN_BASE, original := find_original(model), merged=False)
        write_generation_files(model, staging / OWN_BASE)
        model_type = original.model_type if original else None
        base = Base(Origin(str(folder.absolute() / OWN_BASE), model_type=model_type))
    family, layers = peft_family(model, base.origin.model_type), surgery.adapted_layers(model)
    stored_name, dropouts = family.checkpoint_name, [layer.dropout for layer in layers.values()]

    own_ranks = adapter_experts.needs_own_ranks(model, family)
    stacked: dict[str, Tensor] = {}
    parameters: dict[str, tuple[int, float]] = {}
    for _, _, stacks in adapter_experts.mixtures(model, family):
        adapted = [stack for stack in stacks if stack.is_adapted]
        for module, stack in adapter_experts.with_peft_paths(adapted):
            a, b, rank, scale = adapter_experts.join_factors(stack, own_ranks, gathered)
            parameters[stack.path] = rank, scale
            stacked |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
            layers = {path: layer for path, layer in layers.items() if path not in stack.layers}
    extras = _extra_weights(model)
    tensors = {stored_name(name): gathered(name) for name in extras}
    tensors |= {name: t.mT for name, t in tensors.items() if family.is_transposed(name)}
    for path, layer in layers.items():
        names = factor_names(stored_name(path), layer.base_layer)
        tensors |= dict(zip(names, (gathered(f"{path}.lora_{x}") for x in "AB"), strict=True))

    def peft_path(path: str) -> str:
        return family.adapter_name(f"{stored_name(path)}.").removesuffix(".")

    modules = {peft_path(path): (layer.rank, layer.scale) for path, layer in layers.items()}
    unadapted = [peft_path(path) for path in surgery.adaptable_layers(model)]
    if dropouts:
        values = adapter_config.config_values(modules, parameters, unadapted, base.origin)
        # peft copies other weights into the base's own tensors, which would leave these two tied.
        tables = [stored_name(path) for path in ("embed_tokens", "lm_head") if _was_untied(model)]
        saved = [path for path in tables if f"{path}.weight" in tensors]
        values |= {"modules_to_save": saved or None, "lora_dropout": max(dropouts)}
    else:
        values = adapter_config.common_values("TRAINABLE_TOKENS", base.origin)
    if any(family.is_transposed(f"{path}.weight") for path in modules):
        values["fan_in_fan_out"] = True
    adapter_tokens.add_to_adapter(model, family, tensors, values)
    write_json(staging / ADAPTER_CONFIG, values)

    metadata = {  # not in the config, since peft warns of keys that it does not know
        "boostr_base_quant": base.origin.quant,
        # Loading in another dtype would round the extra weights.
        "boostr_base_dtype": str(model.dtype).removeprefix("torch.") if extras else None,
        "boostr_base_fingerprint": base.fingerprint,
        "boostr_base_stamp": base.file_stats,
        "boostr_experts": "1" if own_ranks else None,  # see `join_factors`
    }
    tensors = {family.adapter_name(name): tensor for name, tensor in tensors.items()} | stacked
    tensors = {PREFIX + name: tensor for name, tensor in tensors.items()}
    notes = {key: value for key, value in metadata.items() if value}
    write_safetensors(staging / WEIGHT_FILES[0], tensors, **notes)


@collective
def find_base(model: Decoder, folder: Path) -> Base | None:
    """Return the base that an adapter in `folder` can name, or None if it must be saved too."""
    if _was_untied(model) and surgery.token_layers(model):
        return None  # peft cannot untie a table that has new tokens
    skipped = {surgery.plain_name(name) for name in _extra_weights(model)}
    if EMBEDDING in skipped and surgery.is_tied(model) and model.config.tie_word_embeddings:
        skipped.add(HEAD)
    base = unchanged_base(model, surgery.plain_state(model, merged=False), skipped)
    if base and (path := Path(base.origin.name)).name == OWN_BASE:
        # Another adapter's base may be deleted with it. This adapter's own needs no fingerprint.
        return Base(base.origin) if path.resolve() == folder.resolve() / OWN_BASE else None
    return base


def _was_untied(model: Decoder) -> bool:
    return model.config.tie_word_embeddings and not surgery.is_tied(model)


def _extra_weights(model: Decoder) -> dict[str, Tensor]:
    """Return the base weights to save with an adapter: trainable ones, and any it came with."""
    return {
        name: tensor
        for name, tensor in (*model.named_parameters(), *model.named_buffers())
        if ".lora_" not in name and (tensor.requires_grad or name in model.metadata.adapter_extras)
    } | users_buffers(model)


def users_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Return the persistent buffers of layers that are not boostr's, which training may change."""
    return {
        f"{path}.{name}": buffer
        for path, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if not is_builtin(module) and name not in module._non_persistent_buffers_set
    }


@torch.no_grad()
def unchanged_base(model: Decoder, weights: surgery.State, skipped: Collection[str]) -> Base | None:
    """Return the model's origin if its files still load as `weights`, apart from the `skipped`."""
    origin, team, sums = model.metadata.origin, team_of(model), None
    with team.all_or_none("save"):
        tensors = _unchanged_tensors(model, weights, skipped)
    if not all(team.gather(tensors is not None, "save")) or tensors is None or origin is None:
        return None
    with team.all_or_none("save"), suppress(CheckpointError, OSError):
        if team.rank == 0:
            sums = fingerprints.of_stored(tensors), fingerprints.of_file_stats(tensors)
    return Base(origin, *sums) if (sums := team.broadcast(sums, "save")) else None


def _unchanged_tensors(
    model: Decoder, weights: surgery.State, skipped: Collection[str]
) -> Tensors | None:
    """Return the tensors of the model's origin, if they load as this rank's `weights`."""
    origin, cuts = model.metadata.origin, plain_shares(model)
    if origin is None or origin.files is None or model.device.type == "meta":
        return None
    try:
        tensors = (checkpoint := read_checkpoint(origin.files)).tensors
        built = build_on_meta((checkpoint := resolve_tied(checkpoint)).config)
        free = {k: getattr(model.config, k) for k in _FREE if hasattr(model.config, k)}
        if type(built.config) is not type(model.config):
            return None
        if replace(built.config, **free) != model.config:
            return None
        matches = match_tensors(built, checkpoint)
        quantizable = {layer.weight for layer in float_layers(built).values()}
        with_tokens = {f"{p}.weight": layer for p, layer in surgery.token_layers(model).items()}
        for name, tensor in built.state_dict(keep_vars=True).items():
            parts = matches[tensor]
            is_coded = isinstance(parts[0], StoredQuantized) and tensor in quantizable
            weight, share = weights.get(name), cuts.get(name)
            if weight is not None and (layer := with_tokens.get(name)):
                weight, share = adapter_tokens.without_new_rows(layer, weight, len(tensor))
            if name not in skipped and not _loads_as(parts, is_coded, weight, share, origin):
                return None
        return tensors
    except (CheckpointError, OSError):  # the files were deleted, or replaced by something else
        return None


def _loads_as(
    parts: Sequence[StoredTensor],
    is_coded: bool,
    weight: Weight | None,
    share: Share | None,
    origin: Origin,
) -> bool:
    if weight is None or math.prod((share or weight).shape) != sum(part.numel for part in parts):
        return False
    if isinstance(weight, QuantizedWeight):
        loads_quantized = bool(origin.quant) or is_coded
        return loads_quantized and loads_as_part(parts, weight, share)
    if is_coded:
        return False
    parts = cut_to(parts, share)
    for part, ours in zip(parts, weight.reshape(len(parts), -1), strict=True):
        stored = torch.float32 if isinstance(part, StoredQuantized) else part.dtype
        part.read_into(theirs := torch.empty(len(ours), dtype=stored, device="cpu"))
        # A cast does not count as a change, since the adapter fits its base in any dtype.
        casts = (theirs.to(dtype).to(ours.dtype) for dtype in (ours.dtype, origin.dtype) if dtype)
        if not any(torch.equal(ours.cpu(), cast) for cast in casts):
            return False
    return True
