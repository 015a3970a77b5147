"""LoRA layers. In shapes, K is the input width, N the output width and R the rank."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from boostr import ops
from boostr.models.layers import Linear
from boostr.models.layers.embedding import apply_gain
from boostr.models.layers.heads import HeadProduct, head_product_of, plus_low_rank
from boostr.models.layers.linear import Head, StackedLinear, computes_loss
from boostr.models.overrides import runs_as
from boostr.models.parallel import Share, shares
from boostr.ops.arguments import wide_dtype
from boostr.ops.loss import cross_entropy
from boostr.ops.low_rank import add_low_rank
from boostr.quant.layers import TABLES, QuantizedHead, QuantizedLayer, QuantizedLinear
from boostr.quant.weights import IntWeight
from boostr.runtime.memory import allocate

Base = nn.Linear | nn.Embedding | StackedLinear | QuantizedLayer
_PLAIN = Linear.forward, Head.forward
FORWARDED = ("weight", "bias", "in_features", "out_features", "num_embeddings", "embedding_dim")


def table_share(layer: nn.Module) -> Share | None:
    """Return which rows this rank holds of a split embedding or head, or None for other layers."""
    return shares(layer).get("weight") if "_split" in vars(layer) else None


def outer_shape(layer: Any) -> tuple[int, ...]:
    """Return the shape of the weight that the layer acts as. A split table acts as a whole one."""
    layer = getattr(layer, "base_layer", layer)
    return tuple((table_share(layer) or layer.weight).shape)


class Adapted(nn.Module):
    """Adds scale * lora_B [N, R] @ lora_A [R, K] to the weight of `base_layer`.

    The factors are fp32 on any base, so that any optimiser can train them. They start as zeros.

    On a rank's share of a projection, the factor on the side that is cut is a share too, and the
    other is copied. On a split embedding or head, both are copied.
    """

    def __init__(self, base: Base, rank: int, scale: float, dropout: float = 0.0) -> None:
        super().__init__()
        self.base_layer, self.scale, self.dropout = base, scale, dropout
        *stack, outputs, inputs = outer_shape(base)[:: -1 if isinstance(base, TABLES) else 1]
        dtype, device = torch.promote_types(base.weight.dtype, torch.float32), base.weight.device
        self.lora_A = nn.Parameter(torch.zeros(*stack, rank, inputs, dtype=dtype, device=device))
        self.lora_B = nn.Parameter(torch.zeros(*stack, outputs, rank, dtype=dtype, device=device))
        self.training = base.training

    def __getattr__(self, name: str) -> Any:
        if name in FORWARDED:
            return getattr(self.base_layer, name)
        return super().__getattr__(name)

    @property
    def rank(self) -> int:
        return self.lora_A.shape[-2]

    def extra_repr(self) -> str:
        return f"rank={self.rank}, scale={self.scale:g}, dropout={self.dropout:g}"

    def factor_shares(self, weight: Share) -> dict[str, Share]:
        """Return the share of the factor that is cut along with the weight."""
        *stack, outputs, inputs = weight.shape
        if weight.dim == len(stack):
            return {"lora_B": weight.along((*stack, outputs, self.rank), weight.dim)}
        return {"lora_A": weight.along((*stack, self.rank, inputs), weight.dim)}

    def initialize(self, weight: Share | None = None) -> None:
        """Make one factor random and leave the other zero, as peft does.

        `weight` is the share of the base's weight. The whole factor is drawn on every rank.
        """
        own = self.lora_A.detach()
        share = self.factor_shares(weight).get("lora_A") if weight else None
        whole = own if share is None else own.new_empty(share.shape)
        nn.init.kaiming_uniform_(whole.flatten(0, -2), math.sqrt(5))
        if share is not None:
            own.copy_(share.take(whole))

    def _dropped(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.dropout) if self.training and self.dropout else x

    def update(self) -> Tensor:
        """Return the low-rank update, in the layout of the base's weight."""
        dtype = wide_dtype(self.lora_A)
        down, up = self.lora_A.to(dtype), self.lora_B.to(dtype)
        if (tokens := table_share(self.base_layer)) and isinstance(self.base_layer, TABLES):
            down = tokens.along(down.shape, 1).take(down)
        elif tokens:
            up = tokens.along(up.shape, 0).take(up)
        return up @ down * self.scale

    @torch.no_grad()
    def merged_weight(self) -> Tensor:
        """Return weight + update, in float: quantising the sum would lose most of the update."""
        weight = self.base_layer.weight
        values = weight if isinstance(weight, Tensor) else weight.dequantize(torch.float32)
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            return (values + self.update()).to(weight.dtype).contiguous()


class AdaptedLinear(Adapted):
    def forward(self, x: Tensor, *, labels: Tensor | None = None, **loss: Any) -> Tensor:
        """Return the projection or, given `labels`, its cross-entropy as `Head` does."""
        return self._projected(x) if labels is None else self._loss(x, labels, **loss)

    loss_forward = forward

    def head_product(self) -> HeadProduct | None:
        base, drops = head_product_of(self.base_layer), self.training and self.dropout
        if base is None or drops or not runs_as(self, AdaptedLinear.forward):
            return None
        return plus_low_rank(base, self.lora_A, self.lora_B, self.scale)

    def _projected(self, x: Tensor) -> Tensor:
        base: Any = self.base_layer
        adapter, drops = (self.lora_A, self.lora_B, self.scale), self.training and self.dropout
        if self._base_is_plain() and not drops:
            return ops.lora_linear(x, base.weight, base.bias, *adapter)
        if (self.training or torch.is_grad_enabled()) and self._base_is_integer() and not drops:
            return base.project_trained(x, *adapter)  # type: ignore[no-any-return]
        out: Tensor = base(x)
        if not (self.training or torch.is_grad_enabled()):
            return add_low_rank(out, x, *adapter)
        # QLoRA computes the update in x's dtype, as the fused kernel does. In fp32, each projection
        # would save a copy of x for backward, which more than doubles a block's activation memory.
        trains_on_codes = isinstance(base, QuantizedLayer) and torch.is_grad_enabled()
        dtype = x.dtype if trains_on_codes else self.lora_A.dtype
        update = ops.linear(self._narrowed(x, dtype), self.lora_B.to(dtype))
        # Add in place where possible, since torch's own allocations fragment the heap.
        return update.add_(out) if update.dtype == out.dtype else (out + update).to(out.dtype)

    def _loss(self, x: Tensor, labels: Tensor, **loss: Any) -> Tensor:
        base: Any = self.base_layer
        is_split = "_split" in vars(base) and computes_loss(base)
        if not (is_split or runs_as(base, Head.forward) or runs_as(base, QuantizedHead.forward)):
            return cross_entropy(self._projected(x), labels, **loss)
        narrow, up = self._narrowed(x, self.lora_A.dtype).to(x.dtype), self.lora_B.to(x.dtype)
        if loss.get("narrow") is not None:  # two low-rank terms are one of their total rank
            narrow, up = torch.cat([narrow, loss["narrow"]], -1), torch.cat([up, loss["up"]], -1)
        return base(x, labels=labels, **loss | {"narrow": narrow, "up": up})  # type: ignore[no-any-return]

    def _base_is_plain(self) -> bool:
        return any(runs_as(self.base_layer, forward) for forward in _PLAIN)

    def _base_is_integer(self) -> bool:
        base = self.base_layer
        return runs_as(base, QuantizedLinear.forward) and isinstance(base.weight, IntWeight)

    def _narrowed(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return ops.linear(self._dropped(x).to(dtype), self.lora_A.to(dtype)) * self.scale


class AdaptedEmbedding(Adapted):
    """An adapted embedding, for which K is the size of the vocabulary."""

    def initialize(self, weight: Share | None = None) -> None:
        nn.init.normal_(self.lora_B)

    def update(self) -> Tensor:
        return super().update().t()

    def forward(self, ids: Tensor) -> Tensor:
        base: Any = self.base_layer
        out: Tensor = base(ids)
        narrow = F.embedding(ids, self.lora_A.t(), base.padding_idx) * self.scale
        narrow = apply_gain(narrow, getattr(base, "gain", 1.0))
        return (out + ops.linear(narrow, self.lora_B)).to(out.dtype)


def move_to_huge_pages(factors: Iterable[Tensor]) -> None:
    """A decode step reads hundreds of small factors, and would miss the TLB on each 4 KiB."""
    on_cpu = [tensor for tensor in factors if tensor.is_cpu]
    for tensor, place in zip(on_cpu, allocate([(t.shape, t.dtype) for t in on_cpu]), strict=True):
        tensor.data = place.copy_(tensor.detach())
