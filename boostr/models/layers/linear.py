"""Projections and the embedding table."""

import torch
from torch import Tensor, nn

from boostr import ops
from boostr.ops.arguments import has_values
from boostr.ops.watch import hooks_of


class Linear(nn.Linear):
    def reset_parameters(self) -> None:
        if not self.weight.is_meta:  # drawing on the meta device imports torch's compiler
            super().reset_parameters()

    def initialize_weights(self, std: float) -> None:
        self.weight.normal_(0, std)
        if self.bias is not None:
            self.bias.zero_()

    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight, self.bias)


class Head(Linear):
    """The output projection. The loss runs inside it, since sharded weights are whole only here."""

    def forward(self, x: Tensor, *, labels: Tensor | None = None) -> Tensor:
        """The logits or, given `labels`, their summed cross-entropy."""
        if labels is None:
            return super().forward(x)
        return ops.linear_cross_entropy(x, self.weight, labels, self.bias)


# Those that take `labels` as Head's does.
loss_forwards: set[object] = {Head.forward}


def gives_loss(head: nn.Module) -> bool:
    """False for someone else's head, or one with a hook, since those deal in logits."""
    only_sharded = all(
        getattr(hook, "__module__", "").startswith("torch.distributed.fsdp")
        for hook in hooks_of(head)
    )
    return only_sharded and getattr(head.forward, "__func__", None) in loss_forwards


class Embedding(nn.Embedding):
    def forward(self, ids: Tensor) -> Tensor:
        table = self.weight
        trains = table.requires_grad and torch.is_grad_enabled()
        if trains and table.is_cpu and table.itemsize == 2 and has_values(ids):
            # On the CPU, torch would add up a frequent token's gradients in 16 bits.
            distinct, places = ids.unique(return_inverse=True)
            return nn.functional.embedding(places, super().forward(distinct).float()).to(
                table.dtype
            )
        return super().forward(ids)

    def reset_parameters(self) -> None:
        if not self.weight.is_meta:
            super().reset_parameters()

    def initialize_weights(self, std: float) -> None:
        self.weight.normal_(0, std)
