"""Projections, and the language-model head, which also computes the loss."""

from typing import Any

import torch
from torch import Tensor, nn

from boostr import ops
from boostr.models.overrides import forward_of, hooks_of


class Linear(nn.Linear):
    """An `nn.Linear` that runs on boostr's kernels."""

    def reset_parameters(self) -> None:
        if not self.weight.is_meta:  # drawing would add 0.1 ms a layer to loading, for nothing
            super().reset_parameters()

    def initialize_weights(self, std: float) -> None:
        self.weight.normal_(0, std)
        if self.bias is not None:
            self.bias.zero_()

    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight, self.bias)


class StackedLinear(nn.Module):
    """A projection for each expert. Its weight is [experts, outputs, inputs]."""

    bias: nn.Parameter | None

    def __init__(
        self, experts: int, in_features: int, out_features: int, bias: bool = False
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(experts, out_features, in_features))
        biases = nn.Parameter(torch.zeros(experts, out_features)) if bias else None
        self.register_parameter("bias", biases)

    def extra_repr(self) -> str:
        return "experts={0}, in_features={2}, out_features={1}".format(*self.weight.shape)

    def initialize_weights(self, std: float) -> None:
        self.weight.normal_(0, std)
        if self.bias is not None:
            self.bias.zero_()

    def forward(self, x: Tensor, experts: Tensor) -> Tensor:
        return ops.expert_linear(x, experts, self.weight, bias=self.bias)


class Head(Linear):
    """The output projection. It computes the loss, since FSDP gathers its weight only in here."""

    def forward(self, x: Tensor, *, labels: Tensor | None = None, **loss: Any) -> Tensor:  # type: ignore[override]
        """Return the logits or, given `labels`, `ops.linear_cross_entropy` with these keywords."""
        if labels is None:
            return super().forward(x)
        return ops.linear_cross_entropy(x, self.weight, labels, self.bias, **loss)

    loss_forward = forward  # a head names the `forward` that takes labels; an override may not


def computes_loss(head: nn.Module) -> bool:
    """Whether the head can compute the loss. A user's head or hook needs to see the logits."""
    only_sharded = all(
        getattr(hook, "__module__", "").startswith("torch.distributed.fsdp")
        for hook in hooks_of(head)
    )
    return only_sharded and forward_of(head) is getattr(type(head), "loss_forward", False)


def times(x: Tensor, factor: float) -> Tensor:
    """Multiply, but skip the op when the factor is 1."""
    return x if factor == 1 else x * factor
