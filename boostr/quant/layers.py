"""Projections and embeddings over quantised weights. They are called as the float ones are."""

from typing import Any

import torch
from torch import Tensor, nn

from boostr.models.layers.embedding import Embedding, apply_gain
from boostr.models.layers.heads import HeadProduct
from boostr.models.layers.linear import Head, Linear, StackedLinear
from boostr.models.overrides import runs_as
from boostr.models.parallel import carry_split
from boostr.ops.loss import loss_in_chunks
from boostr.quant.weights import IntWeight, QuantizedWeight, StackedWeight


class QuantizedLayer(nn.Module):
    int8_gradients = True  # whether the backward pass may multiply by an integer weight in 8 bits

    def __init__(self, weight: QuantizedWeight) -> None:
        super().__init__()
        self.weight = weight

    def as_float(self, weight: nn.Parameter) -> nn.Module:
        """Return the equivalent float layer, with the given weight."""
        with torch.device("meta"):
            layer = self._float_layer()
        layer.weight = weight
        return carry_split(self, layer).train(self.training)

    def _float_layer(self) -> nn.Module:
        raise NotImplementedError

    def _bias_for(self, x: Tensor) -> Tensor | None:
        bias: Any = self.bias
        return None if bias is None else bias.to(x.dtype)  # they differ under autocast


class QuantizedLinear(QuantizedLayer):
    _kind: type[Linear] = Linear
    bias: nn.Parameter | None

    def __init__(self, weight: QuantizedWeight, bias: nn.Parameter | None, precise: bool) -> None:
        super().__init__(weight)
        self.out_features, self.in_features = weight.shape
        self._precise = precise
        self.register_parameter("bias", bias)

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad and torch.is_grad_enabled() and isinstance(self.weight, IntWeight):
            return self.project_trained(x)
        return self.weight.project(x, self._bias_for(x), precise=self._precise)

    def project_trained(self, x: Tensor, *adapter: Any) -> Tensor:
        """Project by an integer weight and any adapter's down, up and scale, for training."""
        assert isinstance(self.weight, IntWeight)
        return self.weight.project_trained(x, self._bias_for(x), *adapter, **self._products())

    def _products(self) -> dict[str, bool]:
        return {"precise": self._precise, "int8_gradient": self.int8_gradients}

    def head_product(self) -> HeadProduct | None:
        return self.weight.project_heads if runs_as(self, QuantizedLinear.forward) else None

    def _float_layer(self) -> nn.Module:
        layer = self._kind(self.in_features, self.out_features, bias=False)
        layer.register_parameter("bias", self.bias)
        return layer


class QuantizedHead(QuantizedLinear):
    _kind = Head

    def forward(self, x: Tensor, *, labels: Tensor | None = None, **loss: Any) -> Tensor:
        """Return the logits or, given `labels`, their cross-entropy as `Head` does."""
        if labels is None:
            return super().forward(x)
        if isinstance(self.weight, IntWeight):
            how = self._products()
            # Rounding the head's input adds far less noise to a gradient than sampling the batch.
            how["precise"] &= not (self.training and self.int8_gradients)
            return self.weight.cross_entropy(x, labels, self._bias_for(x), **how, **loss)
        return loss_in_chunks(super().forward, x, labels, self.out_features, **loss)

    loss_forward = forward


class QuantizedStack(QuantizedLayer):
    weight: StackedWeight
    bias: nn.Parameter | None

    def __init__(self, weight: QuantizedWeight, bias: nn.Parameter | None) -> None:
        super().__init__(weight)
        self.register_parameter("bias", bias)

    def forward(self, x: Tensor, experts: Tensor) -> Tensor:
        bias = self._bias_for(x)
        return self.weight.project_chosen(x, experts, bias, int8_gradient=self.int8_gradients)

    def _float_layer(self) -> nn.Module:
        count, outputs, inputs = self.weight.shape
        layer = StackedLinear(count, inputs, outputs)
        layer.register_parameter("bias", self.bias)
        return layer


class QuantizedEmbedding(QuantizedLayer):
    def __init__(self, weight: QuantizedWeight, padding_idx: int | None, gain: float) -> None:
        super().__init__(weight)
        self.padding_idx, self.gain = padding_idx, gain
        self.num_embeddings, self.embedding_dim = weight.shape

    def forward(self, ids: Tensor) -> Tensor:
        return apply_gain(self.weight.look_up(ids, self.weight.dtype), self.gain)

    def _float_layer(self) -> nn.Module:
        return Embedding(self.num_embeddings, self.embedding_dim, self.padding_idx, gain=self.gain)


# The float and quantised classes of each kind of layer, for `isinstance`.
PROJECTIONS, TABLES = (nn.Linear, QuantizedLinear), (nn.Embedding, QuantizedEmbedding)
STACKS = StackedLinear, QuantizedStack
