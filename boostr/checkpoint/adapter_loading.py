"""Read a LoRA adapter in peft's format, and apply it to a model."""

import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from boostr.checkpoint import adapter_config, adapter_experts, adapter_tokens, fingerprints
from boostr.checkpoint.adapter_config import ADAPTER_CONFIG, OWN_BASE, PREFIX, AdapterConfig
from boostr.checkpoint.files import read_json
from boostr.checkpoint.matching import EMBEDDING, HEAD
from boostr.checkpoint.reading import DTYPES, Checkpoint, is_unused, respelled, upright
from boostr.checkpoint.shares import loads_as_part, read_floats
from boostr.checkpoint.source import Source, open_source
from boostr.checkpoint.teamwork import agreeing, unanimous
from boostr.checkpoint.tensors import FLOATS, StoredTensor, Tensors, list_file, read_metadata
from boostr.errors import CheckpointError
from boostr.lora import surgery
from boostr.lora.layers import outer_shape, table_share
from boostr.lora.stacks import share_down_factors
from boostr.lora.tokens import Rows, grow, train_rows
from boostr.models import Decoder
from boostr.models.parallel import shares
from boostr.models.parallel.resizing import set_table_rows
from boostr.models.reader import reading
from boostr.models.registry import Family, expert_names, find_family
from boostr.quant.layers import STACKS, TABLES, QuantizedEmbedding, QuantizedLayer
from boostr.quant.schemes import QUANTS, Recipe
from boostr.quant.surgery import dequantize, quantized_layers
from boostr.runtime.memory import require_memory
from boostr.runtime.team import Team

_TABLES = "embed_tokens", "lm_head"
CHECK_BASE = "Check that the adapter was made for this base"


@dataclass(frozen=True)
class Adapter:
    source: Source
    config: AdapterConfig
    tensors: Tensors
    metadata: Mapping[str, str]  # as `adapter_saving.write_adapter` writes it

    @property
    def base_dtype(self) -> torch.dtype | None:
        return DTYPES.get(self.metadata.get("boostr_base_dtype", ""))

    @property
    def recipe(self) -> Recipe | None:
        """How the base was quantised for training."""
        return Recipe(quant) if (quant := self.metadata.get("boostr_base_quant")) else None

    def names_base(self, source: Source, revision: str | None) -> bool:
        return (self.config.base, self.config.revision) == (source.address, revision)

    def open_base(self) -> tuple[Source, str | None]:
        """Return the base that the config names, and its revision."""
        name, hint = self.source.name, "name the base as the model, and this folder as its adapter"
        if self.config.base is None:
            raise CheckpointError(f"the adapter {name} does not name its base; {hint}")
        if Path(self.config.base).name == OWN_BASE and (self.source.folder / OWN_BASE).is_dir():
            return open_source(self.source.folder / OWN_BASE), None  # the folder may have moved
        try:
            source = open_source(self.config.base, self.config.revision)
            if not (source.gguf or source.find("config.json")):
                raise source.missing("config.json")
        except CheckpointError as error:
            message = f"cannot open the base of the adapter {name}: {error}. If it moved, {hint}"
            raise CheckpointError(message) from None
        return source, self.config.revision

    def check_base(self, base: Checkpoint, team: Team) -> None:
        """Refuse a base whose weights have changed, as they do if the adapter is merged into it.

        That may take reading all of them, so only the first rank of `team` does it.
        """
        if team.rank:
            return
        expected, stats = (self.metadata.get(f"boostr_base_{k}") for k in ("fingerprint", "stamp"))
        is_untouched = expected is None or stats == fingerprints.of_file_stats(base.tensors)
        if not is_untouched and expected != fingerprints.of_stored(base.tensors):
            raise CheckpointError(
                f"the base {base.source.name} has changed since the adapter {self.source.name} was "
                "saved. If the adapter was merged into it, load the base alone. Otherwise name a "
                "copy of the original as the model, and this folder as its adapter"
            )

    def rank_and_scale(self, path: str) -> tuple[int, float]:
        with reading(self.source.name):
            return self.config.rank_and_scale(path)

    def pop(self, tensors: Tensors, name: str) -> StoredTensor:
        if name not in tensors:
            raise CheckpointError(f"{self.source.name} is missing the tensor {name}")
        return tensors.pop(name)


def is_adapter(source: Source) -> bool:
    """Return whether to open a source as an adapter.

    An adapter beside a checkpoint counts only if it names that checkpoint as its base. One that
    names another base has usually been merged into the checkpoint already.
    """
    if not (path := source.find(ADAPTER_CONFIG)):
        return False
    names_it = read_json(path).get("base_model_name_or_path") == source.address
    if names_it or not source.find("config.json"):
        return True
    warnings.warn(
        f"{source.name} holds a checkpoint, and an adapter for another base. Only the checkpoint "
        "is loaded; to apply the adapter too, also name the folder as the adapter",
        stacklevel=4,
    )
    return False


def read_adapter(source: Source) -> Adapter:
    if source.gguf:
        raise CheckpointError(f"{source.name} is a GGUF file; give an adapter in peft's format")
    if (path := source.find(ADAPTER_CONFIG)) is None:
        raise source.missing(ADAPTER_CONFIG)
    values = read_json(path)
    with reading(f"{ADAPTER_CONFIG} in {source.name}"):
        config = AdapterConfig(values)
    if (path := next(filter(None, map(source.find, adapter_config.WEIGHT_FILES)), None)) is None:
        raise source.missing(adapter_config.WEIGHT_FILES[0])
    metadata = read_metadata(path)
    if (quant := metadata.get("boostr_base_quant")) not in (None, *QUANTS):
        raise CheckpointError(f"{path} is for a base in {quant!r:.40}; upgrade boostr")
    return Adapter(source, config, list_file(path), metadata)


@torch.no_grad()
def apply_adapter(model: Decoder, adapter: Adapter) -> None:
    """Add the adapter, and freeze all else. Every rank of a split model must call this."""
    with agreeing(model):
        _apply(model, adapter)


def _apply(model: Decoder, adapter: Adapter) -> None:
    """Each step removes the tensors that it has used."""
    family = peft_family(model, getattr(model.metadata.origin, "model_type", None))
    left = unprefixed(adapter)
    model.requires_grad_(False)
    router_updates = _adapt_experts(model, family, left, adapter)
    left = own_tensors(model, family, left)
    rows = adapter_tokens.take_rows(model, family, left, adapter.config, _misfit)
    _resize_vocabulary(model, family, left, adapter, rows)
    adapt_layers(model, family, left, adapter)
    _replace_weights(model, family, left, adapter)
    if why := adapter_tokens.refusal(model, rows):
        raise CheckpointError(f"cannot apply {adapter.source.name}: {why}. {CHECK_BASE}")
    train_rows(model, rows)
    for name, update in router_updates.items():  # a router cannot hold an adapter, so merge it
        model.get_parameter(name).add_(update).requires_grad_()
        model.metadata.adapter_extras.add(name)
    if left:
        raise next(iter(left.values())).error(f"has no place in the model. {CHECK_BASE}")
    if not surgery.has_adapter(model):
        raise CheckpointError(f"{adapter.source.name} holds no LoRA tensors")
    surgery.gather_factors(model)


def unprefixed(adapter: Adapter) -> Tensors:
    return {name.removeprefix(PREFIX): stored for name, stored in adapter.tensors.items()}


def own_tensors(model: Decoder, family: Family, left: Tensors) -> Tensors:
    """Return the tensors for the parts that boostr runs, under the family's checkpoint names."""
    # Beside a module of `modules_to_save`, peft may store the original and a second copy.
    left = {name: stored for name, stored in left.items() if ".original_module." not in name}
    for name in [*left]:
        if (plain := re.sub(r"\.(modules_to_save|token_adapter\.base_layer)\.", ".", name)) != name:
            left.setdefault(plain, left.pop(name))
    unused = {name: left.pop(name) for name in [*left] if is_unused(name, family, model.config)}
    model.metadata.unapplied = next(filter(lambda name: _has_effect(unused[name]), unused), None)
    return respelled(upright(left, family), family)


def _has_effect(stored: StoredTensor) -> bool:
    """Return False for a LoRA factor that starts out random, and for one that is still zero."""
    is_random = re.search(r"\.lora_(A\.weight|embedding_B)$", stored.name)
    return not is_random and any(chunk.float().any() for chunk in stored.chunks())


def peft_family(model: Decoder, base_type: str | None) -> Family:
    """Return the model's family, with peft's names for its base, which may be multimodal."""
    family = find_family(model.config.model_type)
    return replace(family, adapter_names=family.inside(base_type).adapter_names)


def factor_names(path: str, layer: nn.Module) -> list[str]:
    form = "{}.lora_embedding_{}" if isinstance(layer, TABLES) else "{}.lora_{}.weight"
    return [form.format(path, factor) for factor in "AB"]


def adapt_layers(model: Decoder, family: Family, left: Tensors, adapter: Adapter) -> None:
    cuts = shares(model)
    for path, layer in surgery.adaptable_layers(model).items():
        paths = [family.checkpoint_name(path)]
        if isinstance(layer, STACKS):  # it may have factors for each expert
            paths = expert_names(paths[0], layer.weight.shape[0])
        names = [name for theirs in paths for name in factor_names(theirs, layer)]
        if path.endswith(".base_layer") or left.keys().isdisjoint(names):
            continue
        factors = [adapter.pop(left, name) for name in names]
        # The config's patterns are for the paths as the file spells them.
        spelled = {stored.name.removeprefix(PREFIX).rpartition(".lora_")[0] for stored in factors}
        (rank, scale), *others = set(map(adapter.rank_and_scale, spelled))
        if others:
            raise _misfit(factors[0], "a layer's experts must all have one rank and alpha")
        if factors[0].shape[-2:-1] != (rank,):
            raise _misfit(factors[0], f"the config gives it rank {rank}")
        share = None if table_share(layer) else cuts.get(f"{path}.weight")
        shape = share.shape if share else outer_shape(layer)
        *stack, outputs, inputs = shape[:: -1 if isinstance(layer, TABLES) else 1]
        stack = stack if len(paths) == 1 else []
        for a, b in zip(factors[::2], factors[1::2], strict=True):  # before allocating by the rank
            _check_fit(a, (*stack, rank, inputs))
            _check_fit(b, (*stack, outputs, rank))
        adapted = surgery.adapt(model, path, rank, scale, adapter.config.dropout)
        own = adapted.factor_shares(share) if share else {}
        for parts, name in (factors[::2], "lora_A"), (factors[1::2], "lora_B"):
            read_floats(parts, getattr(adapted, name), own.get(name))


def _adapt_experts(
    model: Decoder, family: Family, left: Tensors, adapter: Adapter
) -> dict[str, Tensor]:
    """Apply the factors of `target_parameters`, and return the updates for the routers' weights."""

    def read(module: str, path: str, shape: tuple[int, ...]) -> tuple[Tensor, Tensor, float]:
        (count, outputs, inputs), (rank, scale) = shape, adapter.rank_and_scale(path)
        a, b = (
            _check_fit(adapter.pop(left, f"{module}.lora_{factor}.weight"), size).read()
            for factor, size in (("A", (count * rank, inputs)), ("B", (outputs, count * rank)))
        )
        return a.to(model.device, torch.float32), b.to(model.device, torch.float32), scale

    updates, were_joined, cuts = {}, "boostr_experts" in adapter.metadata, shares(model)
    ends = tuple(f".{end}" for end in adapter.config.target_parameters)
    for own, router, stacks in [*adapter_experts.mixtures(model, family)]:
        if f"{router}.lora_A.weight" in left:
            weight = model.get_parameter(f"{own}.weight")
            a, b, scale = read(router, f"{router}.weight", (1, *weight.shape))
            updates[f"{own}.weight"] = (b @ a * scale).to(weight.dtype)
        targeted = [stack for stack in stacks if f".{stack.path}".endswith(ends)]
        for module, stack in adapter_experts.with_peft_paths(targeted):
            if f"{module}.lora_A.weight" in left:  # `layers_to_transform` may have left it out
                a, b, scale = read(module, stack.path, stack.shape)
                for path, down, up in adapter_experts.split_factors(stack, a, b, were_joined):
                    layer = surgery.adapt(model, path, down.shape[1], scale, adapter.config.dropout)
                    share = cuts.get(f"{path}.weight")
                    cut = layer.factor_shares(share) if share else {}
                    for name, factor in ("lora_A", down), ("lora_B", up):
                        getattr(layer, name).copy_(
                            cut[name].take(factor) if name in cut else factor
                        )
    if not were_joined:
        share_down_factors(model)
    return updates


def _replace_weights(model: Decoder, family: Family, left: Tensors, adapter: Adapter) -> None:
    """Load `modules_to_save`, and any other base weights that the adapter's file holds."""

    def is_saved_module(name: str) -> bool:
        path = f".{family.checkpoint_name(name)}"
        return any(f".{module}." in path for module in adapter.config.modules_to_save)

    cuts = shares(model)
    for path, layer in quantized_layers(model).items():
        key, is_saved = family.checkpoint_name(f"{path}.weight"), is_saved_module(f"{path}.weight")
        weight, share = layer.weight, cuts.get(f"{path}.weight")
        is_same = key in left and not is_saved and len(weight.shape) == 2
        if is_same and unanimous(model, loads_as_part([left[key]], weight, share)):
            del left[key]
        elif key in left or is_saved:
            dequantize(model, layer.weight)
    if is_saved_module(HEAD) or is_saved_module(EMBEDDING):
        surgery.untie(model)
    for name, tensor in *model.named_parameters(remove_duplicate=False), *model.named_buffers():
        key, is_parameter = family.checkpoint_name(name), isinstance(tensor, nn.Parameter)
        is_saved = is_parameter and is_saved_module(name)
        if key in left:
            share, values = cuts.get(name), torch.empty_like(tensor)
            read_floats([_check_fit(left.pop(key), (share or tensor).shape)], values, share)
            is_kept = is_parameter and not is_saved and not tensor.is_meta
            if not (is_kept and unanimous(model, torch.equal(tensor, values))):
                tensor.copy_(values).requires_grad_(is_parameter)
                model.metadata.adapter_extras.add(name)
        elif is_saved and ".lora_" not in name:
            raise CheckpointError(f"{adapter.source.name} is missing {key}, of modules_to_save")


def _resize_vocabulary(
    model: Decoder, family: Family, left: Tensors, adapter: Adapter, tokens: Mapping[str, Rows]
) -> None:
    """Resize the embedding and the head to the adapter's own, or to fit the tokens that it adds."""
    paths, old = [*map(family.checkpoint_name, _TABLES)], model.num_embeddings
    embedding, head = (left.get(f"{p}.weight", left.get(f"{p}.base_layer.weight")) for p in paths)
    added = [sum(token >= old for token in tokens.get(path, ())) for path in _TABLES]
    size, width, tied = old + max(added), model.config.hidden_size, surgery.is_tied(model)
    if (table := embedding or head) and table.shape[1:] == (width,):
        size = table.shape[0] or old
    if size == old:
        return
    has_embedding, has_head = (count == size - old for count in added)  # all their new rows
    if has_embedding and has_head and not (embedding or head):
        return grow(model, size)
    if not ((embedding or has_embedding) and (head or has_head or tied)):
        raise CheckpointError(
            f"{adapter.source.name} has {size} tokens and its base has {old}, but it does not "
            "store both the embedding and the head; save it with save_embedding_layers=True"
        )
    held = size - old + model.embed_tokens.weight.shape[0]
    needed, weight = 2 * held * width * model.dtype.itemsize, None
    require_memory("the adapter's tables", needed, model.device, lambda _: "free some memory")
    for path in _TABLES:
        layer: Any = model.get_submodule(path)
        own = set_table_rows(layer, size)
        if weight is None or not tied:
            zeros = torch.zeros(len(own), width, dtype=model.dtype, device=model.device)
            weight = nn.Parameter(zeros, requires_grad=False)
            rows = layer.weight.dequantize() if isinstance(layer, QuantizedLayer) else layer.weight
            weight[: min(len(own), len(rows))] = rows[: len(own)]
            # A head that is not stored takes its new rows from the embedding.
            if embedding and own.stop > old and embedding.dtype in FLOATS:
                weight[old - own.start :] = embedding.read(slice(old, size))
        layer = layer.as_float(weight) if isinstance(layer, QuantizedLayer) else layer
        layer.weight = weight
        model.set_submodule(path, layer)
        model.metadata.adapter_extras.update((f"{path}.weight", f"{path}.base_layer.weight"))
    for layer in [*model.children()]:  # a second table grows too
        if isinstance(layer, QuantizedEmbedding):
            dequantize(model, layer.weight)
    grow(model, size)


def _check_fit(stored: StoredTensor, shape: tuple[int, ...]) -> StoredTensor:
    if stored.shape != shape or stored.dtype not in FLOATS:
        raise _misfit(stored, f"the model needs floats of shape {list(shape)}")
    return stored


def _misfit(stored: StoredTensor, why: str) -> CheckpointError:
    return stored.error(f"is {stored.dtype} {list(stored.shape)}, but {why}. {CHECK_BASE}")
