"""Runs peft's LoRA layers on the kernel that fuses the update with the base projection."""

from typing import Any

from peft.tuners import lora
from torch import Tensor, nn

from boostr import ops
from boostr.models.layers import Linear
from boostr.models.overrides import runs_as
from boostr.quant.layers import QuantizedLayer


class FusedLinear(lora.Linear):
    """Uses the fused kernel for one plain adapter with no active dropout, and peft otherwise."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs or (name := self._only_adapter()) is None:
            return super().forward(x, *args, **kwargs)
        base: Any = self.base_layer
        down: Any = self.lora_A[name].weight
        up: Any = self.lora_B[name].weight
        return ops.lora_linear(x, base.weight, base.bias, down, up, self.scaling[name])

    def merge(self, *args: Any, **kwargs: Any) -> None:
        if isinstance(self.base_layer, QuantizedLayer):
            raise ValueError(
                "peft cannot merge into quantised weights. Save the adapter, and call "
                "boostr.merge_lora(boostr.load(folder, quant=...))"
            )
        super().merge(*args, **kwargs)

    def _only_adapter(self) -> str | None:
        names = [name for name in self.active_adapters if name in self.lora_A]
        if len(names) != 1 or self.disable_adapters or self.merged:
            return None
        [name] = names
        dropout, factors = self.lora_dropout[name], (self.lora_A[name], self.lora_B[name])
        is_plain = (
            name not in self.lora_variant  # such as DoRA
            and isinstance(self.scaling[name], float)
            and (type(dropout) is nn.Identity or not dropout.training)
            and runs_as(self.base_layer, Linear.forward)
            and all(runs_as(f, nn.Linear.forward) and f.bias is None for f in factors)
        )
        return name if is_plain else None


def fuse(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is lora.Linear:
            layer.__class__ = FusedLinear
