"""Swaps a model's layers for adapted ones, and back."""

import dataclasses
import math
from collections.abc import Iterable
from numbers import Integral, Real

from torch import Tensor, nn

from boostr.lora.layers import Adapted, AdaptedEmbedding, AdaptedLinear, AdaptedStack, Base
from boostr.models import Decoder
from boostr.models.decoder import unwrapped
from boostr.quant.layers import STACKS, TABLES, QuantizedLayer
from boostr.quant.surgery import quantized_layers
from boostr.quant.weights import QuantizedWeight

State = dict[str, Tensor | QuantizedWeight]


def add_lora(
    model: Decoder,
    *,
    rank: int = 16,
    alpha: float = 32,
    targets: Iterable[str] | str | None = None,
    dropout: float = 0.0,
) -> Decoder:
    """Give projections an update of alpha / rank * B @ A, in place, and freeze everything else.

    `targets` are leaf names, such as "q_proj" or "lm_head"; by default, all in the blocks but the
    experts' and those that peft refuses.
    """
    given, model = model, unwrapped(model)
    if not isinstance(rank, Integral) or rank < 1:
        raise ValueError(f"rank must be a positive integer, not {rank!r}")
    if not isinstance(alpha, Real) or not 0 < float(alpha) < math.inf:
        raise ValueError(f"alpha must be a number above 0, not {alpha!r}")
    if not isinstance(dropout, Real) or not 0 <= float(dropout) < 1:
        raise ValueError(f"dropout must be a probability below 1, not {dropout!r}")
    if adapted_layers(model):
        raise ValueError("this model already has an adapter; train that, or call merge_lora first")
    paths = _targeted(model, targets)
    model.requires_grad_(False)
    for path in paths:
        adapt(model, path, int(rank), float(alpha) / int(rank), float(dropout)).draw()
    return given


def merge_lora(model: Decoder) -> Decoder:
    """Add the adapter's updates to the weights, in place, and make every parameter trainable.

    A quantised layer that has an update becomes a float one.
    """
    if not (layers := adapted_layers(model)):
        raise ValueError("this model has no adapter to merge")
    model.cache_pool.clear()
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


def adapted_layers(model: nn.Module) -> dict[str, Adapted]:
    return {path: layer for path, layer in model.named_modules() if isinstance(layer, Adapted)}


def adaptable_layers(model: Decoder) -> dict[str, Base]:
    modules = model.named_modules()
    return {path: layer for path, layer in modules if isinstance(layer, Base)}


def adapt(model: Decoder, path: str, rank: int, scale: float, dropout: float) -> Adapted:
    base = model.get_submodule(path)
    assert isinstance(base, Base)
    other = AdaptedStack if isinstance(base, STACKS) else AdaptedLinear
    kind = AdaptedEmbedding if isinstance(base, TABLES) else other
    model.set_submodule(path, layer := kind(base, rank, scale, dropout))
    return layer


def is_tied(model: Decoder) -> bool:
    return getattr(model.lm_head, "weight", 0) is getattr(model.embed_tokens, "weight", None)


def untie(model: Decoder) -> None:
    """Give the head a copy of the table, if the two share one that can change."""
    if is_tied(model) and isinstance(model.lm_head.weight, Tensor):
        head = getattr(model.lm_head, "base_layer", model.lm_head)
        head.weight = nn.Parameter(head.weight.detach().clone(), head.weight.requires_grad)


def plain_state(model: Decoder, *, merged: bool) -> State:
    """The `state_dict` of the model without its adapter, or with it merged.

    A quantised weight is one entry.
    """
    state: State = model.state_dict()
    for path, coded in quantized_layers(model).items():
        for name in coded.weight.state_dict():
            del state[f"{path}.weight.{name}"]
        state[f"{path}.weight"] = coded.weight
    for path, layer in adapted_layers(model).items():
        del state[f"{path}.lora_A"], state[f"{path}.lora_B"]
        if merged:
            state[f"{path}.base_layer.weight"] = layer.merged_weight()
    return {plain_name(name): tensor for name, tensor in state.items()}


def plain_name(name: str) -> str:
    return name.replace(".base_layer.", ".")


def peft_refuses(model: Decoder, path: str) -> bool:
    """Whether peft would refuse an adapter on this layer."""
    return path.rpartition(".")[2] in model.config.peft_refuses


def _targeted(model: Decoder, targets: Iterable[str] | str | None) -> list[str]:
    layers = adaptable_layers(model)
    if targets is None:
        plain = (path for path, layer in layers.items() if not isinstance(layer, STACKS))
        return [p for p in plain if p.startswith("layers.") and not peft_refuses(model, p)]
    names = [targets] if isinstance(targets, str) else list(targets)
    matches = {name: [p for p in layers if f".{p}".endswith(f".{name}")] for name in names}
    if unknown := [name for name in names if not matches[name]] or not names:
        leaves = ", ".join(dict.fromkeys(path.rpartition(".")[2] for path in layers))
        raise ValueError(
            f"targets must be names among {leaves}, not {unknown if names else names!r}"
        )
    return [path for path in layers if any(path in paths for paths in matches.values())]
