"""LoRA on the stacked weights of a mixture's experts."""

from collections.abc import Iterable

from torch import Tensor, nn

from boostr.lora.layers import Adapted
from boostr.models.layers import MixtureOfExperts
from boostr.ops.expert_low_rank import add_expert_low_rank
from boostr.quant.layers import STACKS


class AdaptedStack(Adapted):
    """Each expert has factors of its own, along a first dimension."""

    def forward(self, x: Tensor, experts: Tensor) -> Tensor:
        out, factors = self.base_layer(x, experts), (self.lora_A, self.lora_B)
        return add_expert_low_rank(out, self._dropped(x), experts, *factors, self.scale)


def stacks_of(mixture: MixtureOfExperts) -> dict[str, nn.Module]:
    """Return the experts' projections by name, adapted or not. The down projection is last."""
    children = mixture.experts.named_children()
    return {n: m for n, m in children if isinstance(getattr(m, "base_layer", m), STACKS)}


def expert_targets(model: nn.Module, dropout: float) -> list[str]:
    """Return the paths that `add_lora(experts=True)` adapts, or say why it cannot."""
    if dropout:
        raise ValueError("experts=True needs dropout=0, since peft could not open the adapter")
    paths = [
        f"{path}.experts.{name}"
        for path, mixture in model.named_modules()
        if isinstance(mixture, MixtureOfExperts) and path.startswith("layers.")
        for name in stacks_of(mixture)
    ]
    if not paths:
        raise ValueError("experts=True needs a mixture of experts, and this model has no experts")
    return paths


def share_down_factors(model: nn.Module) -> None:
    """Give each mixture's adapted gate and up projections one A, which is the gate's.

    transformers joins the two in one parameter, so that is how peft adapts them.
    """
    for mixture in model.modules():
        if isinstance(mixture, MixtureOfExperts):
            joined = [*stacks_of(mixture).values()][:-1]
            if all(isinstance(layer, Adapted) for layer in joined):
                for layer in joined[1:]:
                    layer.lora_A = joined[0].lora_A


def have_one_down_factor(layers: Iterable[nn.Module]) -> bool:
    return len({id(getattr(layer, "lora_A", layer)) for layer in layers}) == 1
