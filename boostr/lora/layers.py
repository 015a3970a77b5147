"""Layers with a low-rank update. K input width, N output width, R rank."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from boostr import ops
from boostr.models.layers import Head, Linear
from boostr.models.layers.linear import loss_forwards
from boostr.ops.arguments import wide_dtype
from boostr.ops.linear import summed_cross_entropy
from boostr.ops.watch import runs_as
from boostr.quant.layers import TABLES, QuantizedHead, QuantizedLayer, loss_in_chunks

Base = nn.Linear | nn.Embedding | QuantizedLayer
_PLAIN = Linear.forward, Head.forward
_OF_THE_BASE = ("weight", "bias", "in_features", "out_features", "num_embeddings", "embedding_dim")


class Adapted(nn.Module):
    """`base_layer`, plus scale * lora_B [N, R] @ lora_A [R, K]. Both start as zeros.

    They are fp32 whatever the base is, so that any optimiser can train them.
    """

    def __init__(self, base: Base, rank: int, scale: float, dropout: float = 0.0) -> None:
        super().__init__()
        self.base_layer, self.scale, self.dropout = base, scale, dropout
        outputs, inputs = base.weight.shape[:: -1 if isinstance(base, TABLES) else 1]
        dtype, device = torch.promote_types(base.weight.dtype, torch.float32), base.weight.device
        self.lora_A = nn.Parameter(torch.zeros(rank, inputs, dtype=dtype, device=device))
        self.lora_B = nn.Parameter(torch.zeros(outputs, rank, dtype=dtype, device=device))
        self.training = base.training

    def __getattr__(self, name: str) -> Any:
        if name in _OF_THE_BASE:
            return getattr(self.base_layer, name)
        return super().__getattr__(name)

    def extra_repr(self) -> str:
        return f"rank={len(self.lora_A)}, scale={self.scale:g}, dropout={self.dropout:g}"

    def draw(self) -> None:
        """As peft does: one factor random and the other zero, so that the update starts at 0."""
        raise NotImplementedError

    def update(self) -> Tensor:
        """In the layout of the base's weight."""
        dtype = wide_dtype(self.lora_A)
        return self.lora_B.to(dtype) @ self.lora_A.to(dtype) * self.scale

    @torch.no_grad()
    def merged_weight(self) -> Tensor:
        """In float even for a quantised base, since rounding would take most of the update away."""
        weight = self.base_layer.weight
        values = weight if isinstance(weight, Tensor) else weight.dequantize(torch.float32)
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            return (values + self.update()).to(weight.dtype).contiguous()


class AdaptedLinear(Adapted):
    def draw(self) -> None:
        nn.init.kaiming_uniform_(self.lora_A, math.sqrt(5))

    def forward(self, x: Tensor, *, labels: Tensor | None = None) -> Tensor:
        """With `labels`, as `Head` takes them."""
        base: Any = self.base_layer
        if labels is not None and self._base_is_plain():
            narrow, up = self._narrowed(x, self.lora_A.dtype).to(x.dtype), self.lora_B.to(x.dtype)
            return ops.linear_cross_entropy(x, base.weight, labels, base.bias, narrow=narrow, up=up)
        if labels is not None and runs_as(base, QuantizedHead.forward):
            return loss_in_chunks(self.forward, x, labels, base.out_features)
        if self._base_is_plain() and not (self.training and self.dropout):
            out = ops.lora_linear(x, base.weight, base.bias, self.lora_A, self.lora_B, self.scale)
        else:
            out = base(x)
            # As the fused kernel does. An fp32 copy of each x would outweigh what the codes save.
            trains_on_codes = isinstance(base, QuantizedLayer) and torch.is_grad_enabled()
            dtype = x.dtype if trains_on_codes else self.lora_A.dtype
            update = ops.linear(self._narrowed(x, dtype), self.lora_B.to(dtype))
            # In place where it can be, since torch's own outputs leave holes in the heap.
            out = update.add_(out) if update.dtype == out.dtype else (out + update).to(out.dtype)
        return out if labels is None else summed_cross_entropy(out, labels)

    def _base_is_plain(self) -> bool:
        return any(runs_as(self.base_layer, forward) for forward in _PLAIN)

    def _narrowed(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        kept = F.dropout(x, self.dropout) if self.training and self.dropout else x
        return ops.linear(kept.to(dtype), self.lora_A.to(dtype)) * self.scale


loss_forwards.add(AdaptedLinear.forward)


class AdaptedEmbedding(Adapted):
    """K is the vocabulary."""

    def draw(self) -> None:
        nn.init.normal_(self.lora_B)

    def update(self) -> Tensor:
        return super().update().t()

    def forward(self, ids: Tensor) -> Tensor:
        out: Tensor = self.base_layer(ids)
        narrow = F.embedding(ids, self.lora_A.t()) * self.scale
        return (out + ops.linear(narrow, self.lora_B)).to(out.dtype)
