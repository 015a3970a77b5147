"""What peft needs of the layers, and what it must not do to them."""

import re
from typing import Any

from torch import nn

from boostr.checkpoint.bases import stored_base
from boostr.checkpoint.matching import EMBEDDING, HEAD
from boostr.interop.wrapper.paths import their_path
from boostr.lora.surgery import State, adapted_layers
from boostr.models import Decoder
from boostr.quant.layers import STACKS, TABLES, QuantizedLinear
from boostr.quant.surgery import quantized_layers


class CodedLinear(QuantizedLinear, nn.Linear):  # type: ignore[misc]
    """A quantised projection that peft will adapt, since it goes by the class."""


def make_adaptable(decoder: Decoder) -> None:
    """Nothing that the decoder computes or saves is changed."""
    for layer in decoder.modules():
        if type(layer) is QuantizedLinear:
            layer.__class__ = CodedLinear
        elif isinstance(layer, TABLES) and getattr(layer, "gain", 1) != 1:
            vars(layer)["embed_scale"] = layer.gain  # by which peft scales its update


def peft_layers(decoder: Decoder) -> dict[str, nn.Module]:
    """For each of peft's outermost wrappers, the layer that it wraps."""
    found: dict[str, nn.Module] = {}
    for path, layer in decoder.named_modules():
        is_theirs = any(kind.__module__.startswith("peft.") for kind in type(layer).__mro__)
        if is_theirs and not any(path.startswith(f"{outer}.") for outer in reversed(found)):
            while inner := layer._modules.get("base_layer", layer._modules.get("original_module")):
                layer = inner
            found[path] = layer
    return found


def check_peft(decoder: Decoder, configs: Any) -> None:
    """Refuses an adapter that would silently be another than it is on transformers' model."""
    if adapted_layers(decoder):
        raise ValueError(
            "this model already has a boostr adapter; train that, or call merge_lora before peft"
        )
    if _has_experts(decoder) and any(
        getattr(c, "target_parameters", None) for c in configs.values()
    ):
        raise ValueError(
            "peft cannot adapt the experts or routers of a boostr model, and its 'all-linear' "
            "includes them. Name the other projections in target_modules, or adapt the experts "
            "with boostr.add_lora(model, targets=...)"
        )
    for path, layer in peft_layers(decoder).items():
        child, dot, rest = path.partition(".")
        is_renamed = their_path(decoder, path) != their_path(decoder, child) + dot + rest
        if is_renamed or _has_experts(layer):
            raise ValueError(
                f"peft cannot adapt or save {path}, which a boostr model holds otherwise than "
                "its checkpoint's class does. Leave it out, or use boostr.add_lora"
            )


def _has_experts(module: nn.Module) -> bool:
    return any(isinstance(layer, STACKS) for layer in module.modules())


def base_has_changed(decoder: Decoder, was_resized: bool) -> bool:
    """Whether the weights under peft's layers are no longer those that were loaded.

    Resized tables do not count: peft stores those, if it can compare their size with the base's.
    """
    weights: State = decoder.state_dict()
    for path, layer in quantized_layers(decoder).items():
        weights[f"{path}.weight"] = layer.weight
    inner = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")
    plain = {inner.sub("", name): value for name, value in weights.items()}
    return stored_base(decoder, plain, (EMBEDDING, HEAD) * was_resized) is None


def remove_peft(decoder: Decoder, trained: set[str]) -> None:
    """Also undoes its freezing. `trained` names what was trainable when the model was wrapped."""
    for path, layer in peft_layers(decoder).items():
        decoder.set_submodule(path, layer)
    factors = {name for name, _ in decoder.named_parameters() if ".lora_" in name}
    for name, weight in decoder.named_parameters():  # `add_lora` may have been called since
        weight.requires_grad_(name in (trained if factors <= trained else factors))
