"""Projections and the embedding table."""

from torch import Tensor, nn

from boostr import ops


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


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        if not self.weight.is_meta:
            super().reset_parameters()

    def initialize_weights(self, std: float) -> None:
        self.weight.normal_(0, std)
