"""Swaps a model's layers for adapted ones, and back."""

import dataclasses
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import Field
from torch import Tensor, nn

from boostr.keywords import NonNegative, Positive, Size, validated
from boostr.lora.layers import (
    Adapted,
    AdaptedEmbedding,
    AdaptedLinear,
    Base,
    move_to_huge_pages,
)
from boostr.lora.stacks import AdaptedStack, expert_targets, share_down_factors
from boostr.lora.token_rows import TokenRows
from boostr.models import Decoder
from boostr.models.decoder import unwrapped
from boostr.models.parallel import group_of, shares
from boostr.models.parallel.draws import agree_on_draws
from boostr.models.wrappers import plain_path
from boostr.quant.layers import STACKS, TABLES, QuantizedLayer
from boostr.quant.surgery import quantized_layers
from boostr.quant.weights import QuantizedWeight
from boostr.runtime import ranks

# The layers with a row for each token. Only Gemma 4's small models have the last.
TABLE_PATHS = "embed_tokens", "lm_head", "embed_tokens_per_layer"

State = dict[str, Tensor | QuantizedWeight]
_Dropout = Annotated[NonNegative, Field(lt=1)]


def add_lora(
    model: Decoder,
    *,
    rank: int = 16,
    alpha: float = 32,
    targets: Iterable[str] | str | None = None,
    dropout: float = 0.0,
    experts: bool = False,
) -> Decoder:
    """Add a LoRA adapter to the model in place, freeze everything else, and return the model.

    The rows of any new tokens stay trainable. Every rank of a split model must call this. They
    all draw the factors from the first one's generator.

    Args:
        model: A float or quantised model that has no adapter yet.
        rank: The inner dimension of each update, which is alpha / rank * B @ A.
        alpha: Scales the update.
        targets: Names of layers, such as "q_proj" or "lm_head". The default is every projection
            in the blocks, except the experts' and those on which peft would refuse an adapter.
        dropout: The probability of dropping each of the adapter's inputs in training.
        experts: Also adapt every expert of a mixture, as peft's `target_parameters` do. With
            `targets=[]`, nothing else is adapted.

    Raises:
        ValueError: An argument is invalid, a target matches no layer, or there is an adapter.
    """
    given, model = model, unwrapped(model)
    rank, alpha = validated("rank", rank, Size), validated("alpha", alpha, Positive)
    dropout = validated("dropout", dropout, _Dropout)
    if adapted_layers(model):
        raise ValueError("this model already has an adapter; train that, or call merge_lora first")
    stacks = expert_targets(model, dropout) if validated("experts", experts, bool) else []
    paths = [] if stacks and targets in ([], ()) else _targeted(model, targets)
    if group := group_of(model):
        settings = rank, alpha, dropout, [*paths, *stacks]
        ranks.team(group.mesh).same(settings, "the arguments of add_lora")
        agree_on_draws(group, model.device)
    model.requires_grad_(False)
    for table in token_layers(model).values():
        table.lora_rows.requires_grad_()
    cuts = shares(model)
    for path in dict.fromkeys([*paths, *stacks]):
        adapt(model, path, rank, alpha / rank, dropout).initialize(cuts.get(f"{path}.weight"))
    if stacks:
        share_down_factors(model)
    gather_factors(model)
    return given


def merge_lora(model: Decoder) -> Decoder:
    """Merge the adapter into the model's weights in place, and return the model.

    Every parameter becomes trainable, and a quantised layer that was adapted becomes a float one.
    New tokens' rows go into their tables, and are rounded to the format of a quantised one.
    Raises ValueError if the model has no adapter.
    """
    if not has_adapter(model):
        raise ValueError("this model has no adapter to merge")
    model.cache_pool.clear()
    _merge_tokens(model)
    layers = adapted_layers(model)
    if {"embed_tokens", "lm_head"} & layers.keys():
        untie(model)
        model.config = dataclasses.replace(model.config, tie_word_embeddings=False)
    for path, layer in layers.items():
        if isinstance(base := layer.base_layer, QuantizedLayer):
            model.set_submodule(path, base.as_float(nn.Parameter(layer.merged_weight())))
        else:
            base.weight.detach().copy_(layer.merged_weight())
            model.set_submodule(path, base)
    model.metadata.origin, model.metadata.adapter_extras = None, set()
    return model.requires_grad_()


def _merge_tokens(model: Decoder) -> None:
    for path, weight in merged_tables(model).items():
        base: Any = model.get_submodule(path).base_layer
        if isinstance(weight, Tensor):
            base.weight.detach().copy_(weight)
        else:
            base.weight = weight
        model.set_submodule(path, base)


def has_adapter(model: nn.Module) -> bool:
    """Return whether the model has LoRA layers, or new tokens that have not been merged."""
    return any(isinstance(layer, Adapted | TokenRows) for layer in model.modules())


def trains_adapter(model: nn.Module) -> bool:
    """Return whether to save training as an adapter. With nothing frozen, new tokens are none."""
    trains_all = all(parameter.requires_grad for parameter in model.parameters())
    return bool(adapted_layers(model)) or (has_adapter(model) and not trains_all)


def tables(model: Decoder) -> dict[str, nn.Module]:
    return {path: model.get_submodule(path) for path in TABLE_PATHS if hasattr(model, path)}


def token_layers(model: nn.Module) -> dict[str, TokenRows]:
    return {path: layer for path, layer in model.named_modules() if isinstance(layer, TokenRows)}


def merged_tables(model: Decoder) -> State:
    """Return each table with its new tokens' rows in it, by path. Tied layers get the same one."""
    merged: dict[int, Tensor | QuantizedWeight] = {}
    for layer in (layers := token_layers(model)).values():
        if id(layer.weight) not in merged:
            merged[id(layer.weight)] = layer.merged_weight()
    return {path: merged[id(layer.weight)] for path, layer in layers.items()}


def adapted_layers(model: nn.Module) -> dict[str, Adapted]:
    return {path: layer for path, layer in model.named_modules() if isinstance(layer, Adapted)}


def adaptable_layers(model: Decoder) -> dict[str, Base]:
    modules = model.named_modules()
    taken = {f"{path}.base_layer" for path in token_layers(model)}
    return {path: layer for path, layer in modules if isinstance(layer, Base) and path not in taken}


def adapt(model: Decoder, path: str, rank: int, scale: float, dropout: float) -> Adapted:
    base = model.get_submodule(path)
    assert isinstance(base, Base)
    other = AdaptedStack if isinstance(base, STACKS) else AdaptedLinear
    kind = AdaptedEmbedding if isinstance(base, TABLES) else other
    model.set_submodule(path, layer := kind(base, rank, scale, dropout))
    return layer


def gather_factors(model: Decoder) -> None:
    layers = adapted_layers(model).values()
    move_to_huge_pages(factor for layer in layers for factor in (layer.lora_A, layer.lora_B))


def is_tied(model: Decoder) -> bool:
    return getattr(model.lm_head, "weight", 0) is getattr(model.embed_tokens, "weight", None)


def untie(model: Decoder) -> None:
    """Give the head its own copy of the embedding's weight, if they share a float one."""
    if is_tied(model) and isinstance(model.lm_head.weight, Tensor):
        head = getattr(model.lm_head, "base_layer", model.lm_head)
        head.weight = nn.Parameter(head.weight.detach().clone(), head.weight.requires_grad)


def plain_state(model: Decoder, *, merged: bool) -> State:
    """Return the `state_dict` with the adapter merged or left out, and quantised weights whole."""
    state: State = model.state_dict()
    for path, coded in quantized_layers(model).items():
        for name in coded.weight.state_dict():
            del state[f"{path}.weight.{name}"]
        state[f"{path}.weight"] = coded.weight
    for path, layer in adapted_layers(model).items():
        del state[f"{path}.lora_A"], state[f"{path}.lora_B"]
        if merged:
            state[f"{path}.base_layer.weight"] = layer.merged_weight()
    for path in token_layers(model):
        del state[f"{path}.lora_rows"]
    if merged:
        state |= {f"{path}.base_layer.weight": w for path, w in merged_tables(model).items()}
    return {plain_name(name): tensor for name, tensor in state.items()}


def plain_name(name: str) -> str:
    return name.replace(".base_layer.", ".")


def peft_refuses(model: Decoder, path: str) -> bool:
    """Whether peft would refuse an adapter on this layer."""
    return path.rpartition(".")[2] in model.config.peft_refuses


def _targeted(model: Decoder, targets: Iterable[str] | str | None) -> list[str]:
    layers = adaptable_layers(model)
    plain = {path: plain_path(model, path) for path in layers}  # a wrapped layer keeps its name
    if targets is None:
        paths = (path for path, layer in layers.items() if not isinstance(layer, STACKS))
        return [p for p in paths if p.startswith("layers.") and not peft_refuses(model, plain[p])]
    names = [targets] if isinstance(targets, str) else list(targets)
    if taken := [name for name in names if name in token_layers(model)]:
        raise ValueError(
            f"{taken[0]} has new tokens, which peft cannot combine with LoRA on the same layer. "
            "Their rows train without it: leave it out of the targets, or call merge_lora first"
        )
    matches = {
        name: [p for p in layers if any(f".{way}".endswith(f".{name}") for way in (p, plain[p]))]
        for name in names
    }
    if (unknown := [name for name in names if not matches[name]]) or not names:
        leaves = ", ".join(dict.fromkeys(path.rpartition(".")[2] for path in plain.values()))
        raise ValueError(f"targets must be names among {leaves}, not {unknown!r}")
    return [path for path in layers if any(path in paths for paths in matches.values())]
