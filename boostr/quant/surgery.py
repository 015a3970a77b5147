"""Swaps a model's layers for quantised ones, and back."""

import warnings
from collections import Counter
from collections.abc import Iterable, Mapping

from torch import Tensor, nn

from boostr.models import Decoder
from boostr.models.layers import Linear
from boostr.models.layers.embedding import Embedding
from boostr.models.layers.linear import Head, StackedLinear
from boostr.models.overrides import forward_of
from boostr.models.parallel import Share, carry_split, shares
from boostr.quant.layers import (
    QuantizedEmbedding,
    QuantizedHead,
    QuantizedLayer,
    QuantizedLinear,
    QuantizedStack,
)
from boostr.quant.mixes import MIXES
from boostr.quant.parts import part_of
from boostr.quant.schemes import GROUP_SIZE, MXFP4, Recipe
from boostr.quant.weights import QuantizedWeight, new_weight
from boostr.runtime.memory import require_memory

FloatLayer = nn.Linear | nn.Embedding | StackedLinear

_PLAIN = Linear.forward, Head.forward, nn.Linear.forward, Embedding.forward, StackedLinear.forward
# Rounding these layers' inputs to 8 bits saves little time, and adds a third to the KL divergence.
_PRECISE = frozenset({"k_proj", "v_proj", "qkv_proj", "lm_head"})


def float_layers(model: nn.Module) -> dict[str, FloatLayer]:
    """Return the layers that can be quantised, by path. One with a custom `forward` cannot be."""
    return {
        path: layer
        for path, layer in model.named_modules(remove_duplicate=False)
        if isinstance(layer, FloatLayer)
        and "weight" in dict(layer.named_parameters(recurse=False))
        and _unsplit_forward(layer) in _PLAIN
    }


def _unsplit_forward(layer: nn.Module) -> object:
    forward = forward_of(layer)
    return getattr(forward, "__wrapped__", None) if "_split" in vars(layer) else forward


def shares_by_tensor(model: nn.Module) -> dict[Tensor, Share]:
    """Return the shares of a split model's float tensors. A whole model has none."""
    if not (by_name := shares(model)):
        return {}
    state = model.state_dict(keep_vars=True)
    return {state[name]: share for name, share in by_name.items() if name in state}


def quantized_layers(model: nn.Module) -> dict[str, QuantizedLayer]:
    modules = model.named_modules(remove_duplicate=False)
    return {path: layer for path, layer in modules if isinstance(layer, QuantizedLayer)}


def quantized_weights(model: nn.Module) -> list[QuantizedWeight]:
    """Return the quantised weights, with a tied one listed once."""
    return [module for module in model.modules() if isinstance(module, QuantizedWeight)]


def named_codes(model: nn.Module) -> list[tuple[str, Tensor]]:
    """Return each quantised layer's codes, with their name in the `state_dict`."""
    return [
        (name, codes)
        for path, layer in quantized_layers(model).items()
        for name, codes in layer.weight.named_buffers(f"{path}.weight")
        if name.rpartition(".")[2].startswith("codes")  # a JoinedWeight has some for each piece
    ]


def bytes_by_type(weights: Iterable[QuantizedWeight]) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for piece in (piece for weight in weights for piece in weight.pieces()):
        sizes[piece.scheme.label] += piece.nbytes
    return sizes


def format_of(model: nn.Module) -> str | None:
    """Return the format with the fewest bits among the weights, or None for a float model."""
    schemes = [weight.scheme for weight in quantized_weights(model)]
    return min(schemes, key=lambda scheme: scheme.bits).format if schemes else None


def refuse_quantized(model: Decoder) -> None:
    """Raise ValueError if a block is quantised. The embedding may be, as after `merge_lora`."""
    if rounded_format(held := quantized_weights(model.layers)):
        raise ValueError(f"the model {already(held)}")


def rounded_format(weights: Iterable[QuantizedWeight]) -> str | None:
    """Return `format_of` for the weights that bar quantising the others.

    MXFP4 does not. It is how a model's experts were trained, and the rest is published in floats.
    """
    return format_of(nn.ModuleList(weight for weight in weights if weight.scheme != MXFP4))


def follows(model: Decoder, weights: Mapping[Tensor, QuantizedWeight], recipe: Recipe) -> bool:
    """Return whether these weights, by the floats that they replace, are in the recipe's format.

    Other programs' mixes differ from ours in a few weights, so the closest mix counts.
    """
    if recipe.format not in MIXES:
        return (recipe.format, recipe.group_size) == (rounded_format(weights.values()), GROUP_SIZE)
    layers = float_layers(model)
    wholes = {floats: w.cut.whole if w.cut else w for floats, w in weights.items()}
    held = {p: wholes[layer.weight].scheme for p, layer in layers.items() if layer.weight in wholes}
    pairs = {(path, scheme) for path, scheme in held.items() if scheme != MXFP4}
    agreeing = {mix: len(pairs & {*Recipe(mix).schemes(model, layers).items()}) for mix in MIXES}
    return agreeing[recipe.format] == max(agreeing.values()) > len(pairs) / 2


def already(weights: Iterable[QuantizedWeight]) -> str:
    held = " and ".join(name for name, _ in bytes_by_type(weights).most_common())
    return (
        f"is already {held}, and rounding it again would add the two errors. Use it as it is, or "
        "name its float checkpoint as the model, with any adapter beside it. If it has none, "
        "`boostr export --dtype bfloat16` writes one"
    )


def planned(model: nn.Module, recipe: Recipe) -> dict[Tensor, QuantizedWeight]:
    """Map each float weight that the recipe covers to an unallocated quantised one."""
    layers = float_layers(model)
    foreign = [p for p, m in model.named_modules() if isinstance(m, FloatLayer) and p not in layers]
    if skipped := list(filter(recipe.covers, foreign)):
        names = ", ".join(skipped[:3]) + ", ..." * (len(skipped) > 3)
        warnings.warn(f"layers with code of their own stay in float: {names}", stacklevel=3)
    cuts, weights = shares_by_tensor(model), dict[Tensor, QuantizedWeight]()
    for path, scheme in recipe.schemes(model, layers).items():
        share = cuts.get(floats := layers[path].weight)
        weights[floats] = part_of(new_weight((share or floats).shape, scheme), share)
    return weights


def swap_in(model: nn.Module, weights: Mapping[Tensor, QuantizedWeight]) -> None:
    """Replace each layer whose weight is a key. Tied layers stay tied."""
    for path, layer in float_layers(model).items():
        if (weight := weights.get(layer.weight)) is None:
            continue
        new: QuantizedLayer
        if isinstance(layer, nn.Embedding):
            new = QuantizedEmbedding(weight, layer.padding_idx, getattr(layer, "gain", 1.0))
        elif isinstance(layer, StackedLinear):
            new = QuantizedStack(weight, layer.bias)
        else:
            kind = QuantizedHead if isinstance(layer, Head) else QuantizedLinear
            new = kind(weight, layer.bias, precise=not _PRECISE.isdisjoint(path.split(".")))
        model.set_submodule(path, carry_split(layer, new).train(layer.training))


def dequantize(model: nn.Module, only: QuantizedWeight | None = None) -> None:
    """Make float layers of all the quantised ones, or of those with this weight, in place."""
    floats: dict[int, nn.Parameter] = {}
    layers = quantized_layers(model)
    if only is None and (held := quantized_weights(model)):
        more = sum(w.shape.numel() * w.dtype.itemsize - w.nbytes for w in held)
        hint = "keep it quantised, or use a 16-bit dtype"
        require_memory("dequantising the model", more, held[0].device, lambda free: hint)
        del held  # the list would keep all the codes alive
    for path in list(layers):
        layer = layers.pop(path)  # frees each layer's codes once it has been converted
        if only in (None, layer.weight):
            if id(layer.weight) not in floats:
                floats[id(layer.weight)] = nn.Parameter(layer.weight.dequantize(), False)
            model.set_submodule(path, layer.as_float(floats[id(layer.weight)]))
