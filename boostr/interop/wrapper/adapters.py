"""Prepares the layers for peft, and refuses adapters that would not match transformers'."""

import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from boostr.checkpoint.adapter_config import excluded_towers
from boostr.checkpoint.adapter_saving import unchanged_base
from boostr.checkpoint.matching import EMBEDDING, HEAD
from boostr.interop.wrapper.paths import transformers_path
from boostr.lora.surgery import State, has_adapter
from boostr.models import Decoder
from boostr.quant.layers import STACKS, TABLES, QuantizedLinear
from boostr.quant.surgery import quantized_layers


class AdaptableQuantizedLinear(QuantizedLinear, nn.Linear):  # type: ignore[misc]
    """A quantised projection that is also an `nn.Linear`, since peft finds targets by class."""


class PeftState:
    """Prepares a decoder for peft, without changing what it computes, and checks each adapter."""

    def __init__(self, decoder: Decoder) -> None:
        self.was_resized = False
        self._decoder, self._accepted = decoder, 0
        self._trainable = {name for name, p in decoder.named_parameters() if p.requires_grad}
        for layer in decoder.modules():
            if type(layer) is QuantizedLinear:
                layer.__class__ = AdaptableQuantizedLinear
            elif isinstance(layer, TABLES) and getattr(layer, "gain", 1) != 1:
                vars(layer)["embed_scale"] = layer.gain  # peft scales its update by this

    def check_later_adapters(self, wrapper: Any) -> None:
        """Accept any adapters after the first, which peft adds without telling the wrapper."""
        if len(configs := vars(wrapper).get("peft_config", ())) > self._accepted:
            self.accept(wrapper, configs)

    def accept(self, wrapper: Any, configs: Mapping[str, Any]) -> None:
        """Check the layers that peft has put in, and move them to the fused kernel."""
        from boostr.interop.wrapper import peft_lora  # only now is peft known to be installed

        if refusal := _refusal(self._decoder, configs):
            if "peft_config" not in vars(wrapper):  # so that another config can be tried
                self._remove_layers()
            raise ValueError(refusal)
        if wrapper.name_or_path and self._base_has_changed():
            warnings.warn(
                f"the weights are no longer those of {wrapper.name_or_path}, so peft's adapter "
                "will name no base. Save the base too, and give both when you load them",
                stacklevel=2,
            )
            wrapper.name_or_path = ""
            for config in configs.values():
                config.base_model_name_or_path = None
        if towers := excluded_towers([transformers_path(self._decoder, "layers")]):
            for config in configs.values():
                if hasattr(config, "exclude_modules"):
                    config.exclude_modules = _either(towers, config.exclude_modules)
        # TRL now gets its reference by disabling the adapter, so it needs no stand-in folder.
        wrapper.config.name_or_path = wrapper.name_or_path
        peft_lora.fuse(self._decoder)
        self._accepted = len(configs)

    def _base_has_changed(self) -> bool:
        """Whether the weights differ from those loaded, apart from resized ones that peft saves."""
        weights: State = self._decoder.state_dict()
        for path, layer in quantized_layers(self._decoder).items():
            weights[f"{path}.weight"] = layer.weight
        inner = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")
        plain = {inner.sub("", name): value for name, value in weights.items()}
        return unchanged_base(self._decoder, plain, (EMBEDDING, HEAD) * self.was_resized) is None

    def _remove_layers(self) -> None:
        """Take peft's layers out again, and unfreeze what it froze."""
        decoder, trainable = self._decoder, self._trainable
        for path, layer in peft_layers(decoder).items():
            decoder.set_submodule(path, layer)
        factors = {name for name, _ in decoder.named_parameters() if ".lora_" in name}
        for name, weight in decoder.named_parameters():  # `add_lora` may have been called since
            weight.requires_grad_(name in (trainable if factors <= trainable else factors))


def _either(pattern: str, excluded: str | Iterable[str] | None) -> str:
    """Add peft's `exclude_modules`, a pattern or the ends of paths, to a pattern."""
    if isinstance(excluded, str):
        return excluded if pattern in excluded else f"{pattern}|{excluded}"
    return "|".join([pattern, *(rf"(.*\.)?{re.escape(end)}" for end in sorted(excluded or ()))])


def peft_layers(decoder: Decoder) -> dict[str, nn.Module]:
    """Map the path of each of peft's outermost wrappers to the layer that it wraps."""
    found: dict[str, nn.Module] = {}
    for path, layer in decoder.named_modules():
        is_theirs = any(kind.__module__.startswith("peft.") for kind in type(layer).__mro__)
        if is_theirs and not any(path.startswith(f"{outer}.") for outer in reversed(found)):
            while inner := layer._modules.get("base_layer", layer._modules.get("original_module")):
                layer = inner
            found[path] = layer
    return found


def _refusal(decoder: Decoder, configs: Mapping[str, Any]) -> str | None:
    """Return why peft's adapter would differ from the same one on transformers' model, if so."""
    if has_adapter(decoder):
        return "this model already has a boostr adapter; train that, or call merge_lora before peft"
    targets_parameters = any(getattr(c, "target_parameters", None) for c in configs.values())
    if targets_parameters and _has_experts(decoder):
        return (
            "peft cannot adapt the experts or routers of a boostr model, and its 'all-linear' "
            "includes them. Name the other projections in target_modules, or adapt the experts "
            "with boostr.add_lora(model, targets=...)"
        )
    for path, layer in peft_layers(decoder).items():
        child, dot, rest = path.partition(".")
        expected = transformers_path(decoder, child) + dot + rest
        if transformers_path(decoder, path) != expected or _has_experts(layer):
            return (
                f"peft cannot adapt or save {path}, since boostr lays it out differently from "
                "transformers. Leave it out, or use boostr.add_lora"
            )
    return None


def _has_experts(module: nn.Module) -> bool:
    return any(isinstance(layer, STACKS) for layer in module.modules())
