"""LoRA on the stacked weights of a mixture's experts."""

from torch import Tensor

from boostr import ops
from boostr.lora.layers import Adapted


class AdaptedStack(Adapted):
    """Each expert has factors of its own, along a first dimension."""

    def forward(self, x: Tensor, experts: Tensor) -> Tensor:
        out: Tensor = self.base_layer(x, experts)
        narrow = ops.expert_linear(self._dropped(x).to(self.lora_A.dtype), experts, self.lora_A)
        return (out + ops.expert_linear(narrow * self.scale, experts, self.lora_B)).to(out.dtype)
