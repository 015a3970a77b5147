"""Projections and embeddings over quantised weights. They are called as the float ones are."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from boostr.labels import IGNORED_LABEL
from boostr.models.layers import Embedding, Head, Linear
from boostr.models.layers.linear import loss_forwards
from boostr.ops.arguments import has_values
from boostr.ops.context import same_backend
from boostr.ops.linear import summed_cross_entropy
from boostr.quant.weights import QuantizedWeight

_LOGITS = 1 << 21  # that a loss holds at a time
_LEAST_ROWS = 64  # of them; with fewer, dequantising the head for its gradient would show


class QuantizedLayer(nn.Module):
    def __init__(self, weight: QuantizedWeight) -> None:
        super().__init__()
        self.weight = weight

    def as_float(self, weight: nn.Parameter) -> nn.Module:
        """The layer that this one stands for, with that weight."""
        with torch.device("meta"):
            layer = self._float_layer()
        layer.weight = weight
        return layer.train(self.training)

    def _float_layer(self) -> nn.Module:
        raise NotImplementedError


class QuantizedLinear(QuantizedLayer):
    _kind: type[Linear] = Linear
    bias: nn.Parameter | None

    def __init__(self, weight: QuantizedWeight, bias: nn.Parameter | None, precise: bool) -> None:
        super().__init__(weight)
        self.out_features, self.in_features = weight.shape
        self._precise = precise
        self.register_parameter("bias", bias)

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(x.dtype)  # they differ under autocast
        return self.weight.project(x, bias, precise=self._precise)

    def _float_layer(self) -> nn.Module:
        layer = self._kind(self.in_features, self.out_features, bias=False)
        layer.register_parameter("bias", self.bias)
        return layer


class QuantizedHead(QuantizedLinear):
    _kind = Head

    def forward(self, x: Tensor, *, labels: Tensor | None = None) -> Tensor:
        """The logits or, given `labels`, their summed cross-entropy."""
        if labels is None:
            return super().forward(x)
        return loss_in_chunks(super().forward, x, labels, self.out_features)


loss_forwards.add(QuantizedHead.forward)


class QuantizedEmbedding(QuantizedLayer):
    def __init__(self, weight: QuantizedWeight) -> None:
        super().__init__(weight)
        self.num_embeddings, self.embedding_dim = weight.shape

    def forward(self, ids: Tensor) -> Tensor:
        return self.weight.look_up(ids, self.weight.dtype)

    def _float_layer(self) -> nn.Module:
        return Embedding(self.num_embeddings, self.embedding_dim)


# Whether quantised or not.
PROJECTIONS, TABLES = (nn.Linear, QuantizedLinear), (nn.Embedding, QuantizedEmbedding)


def loss_in_chunks(
    head: Callable[[Tensor], Tensor], x: Tensor, labels: Tensor, vocabulary: int
) -> Tensor:
    """The summed cross-entropy of head(x). The backward pass makes each chunk's logits again."""
    x, labels = x.flatten(0, -2), labels.flatten()
    if has_values(labels):
        x, labels = x[labelled := labels != IGNORED_LABEL], labels[labelled]

    def loss(rows: Tensor, targets: Tensor) -> Tensor:
        return summed_cross_entropy(head(rows), targets)

    size = max(_LOGITS // vocabulary, _LEAST_ROWS)
    losses = [
        checkpoint(
            loss, *chunk, use_reentrant=False, context_fn=lambda: (nullcontext(), same_backend())
        )
        if torch.is_grad_enabled()
        else loss(*chunk)
        for chunk in zip(x.split(size), labels.split(size), strict=True)
    ]
    return torch.stack(losses).sum()
