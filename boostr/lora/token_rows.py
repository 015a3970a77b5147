"""Trainable rows for some of a vocabulary's tokens, in place of those of a frozen table.

N is the size of the vocabulary, C the number of such tokens, and K the width of a row.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from boostr import ops
from boostr.lora.layers import FORWARDED, Base, outer_shape, table_share
from boostr.models.layers.embedding import apply_gain
from boostr.models.layers.linear import computes_loss
from boostr.ops.arguments import wide_dtype
from boostr.ops.collectives import all_reduce
from boostr.ops.loss import cross_entropy, loss_in_chunks
from boostr.quant.resizing import with_rows
from boostr.quant.weights import QuantizedWeight

_FEW = 128  # with more tokens, a factor [N, C] would cost more than computing the logits twice


def rows_of(weight: Any, ids: Tensor) -> Tensor:
    """Return rows [C, K] of a float or quantised table, in at least fp32."""
    if isinstance(weight, QuantizedWeight):
        return weight.look_up(ids, torch.float32)
    return F.embedding(ids, weight).to(wide_dtype(weight))


def table_rows(table: Any, ids: Tensor, held: Any = None) -> Tensor:
    """Return `rows_of` a layer's weight, or of `held`, which has as many rows.

    Every rank of a split table must call this, and gets all the rows.
    """
    held = table.weight if held is None else held
    if (share := table_share(getattr(table, "base_layer", table))) is None:
        return rows_of(held, ids)
    [own] = share.ranges
    nearest = ids.clamp(own.start, own.stop - 1)
    rows = rows_of(held, nearest - own.start).masked_fill((nearest != ids)[:, None], 0)
    return all_reduce(rows, share.group)


class TokenRows(nn.Module):
    """Uses `lora_rows` [C, K] as the rows `ids` [C] of `base_layer`, which must be rising.

    The prefix marks the rows as an adapter's parameter. Tied layers share it.
    """

    ids: Tensor

    def __init__(self, base: Base, ids: list[int], rows: nn.Parameter) -> None:
        super().__init__()
        self.base_layer, self.lora_rows, self.training = base, rows, base.training
        self.register_buffer("ids", torch.tensor(ids, device=rows.device), persistent=False)

    def __getattr__(self, name: str) -> Any:
        if name in FORWARDED:
            return getattr(self.base_layer, name)
        return super().__getattr__(name)

    def extra_repr(self) -> str:
        return f"tokens={len(self.ids)}"

    @torch.no_grad()
    def merged_weight(self) -> Tensor | QuantizedWeight:
        """Return a copy of the base's weight that holds the rows, in the weight's own format."""
        weight: Any = self.base_layer.weight
        ids, rows = self.ids, self.lora_rows.detach()
        if share := table_share(self.base_layer):
            [own] = share.ranges
            is_own = (own.start <= ids) & (ids < own.stop)
            ids, rows = ids[is_own] - own.start, rows[is_own]
        if isinstance(weight, QuantizedWeight):
            return with_rows(weight, ids, rows) if len(ids) else weight
        merged: Tensor = weight.index_copy(0, ids, rows.to(weight.dtype))
        return merged


class TokenRowsEmbedding(TokenRows):
    places: Tensor  # int64 [N, 1]: each token's place among the rows, or 0 if it has none
    has_row: Tensor  # [N, 1]: 1 or 0

    def __init__(self, base: Base, ids: list[int], rows: nn.Parameter) -> None:
        super().__init__(base, ids, rows)
        places = self.ids.new_zeros(outer_shape(base)[0], 1)
        places[self.ids, 0] = torch.arange(len(ids), device=rows.device)
        has_row = torch.zeros_like(places, dtype=torch.float32).index_fill_(0, self.ids, 1)
        self.register_buffer("places", places, persistent=False)
        self.register_buffer("has_row", has_row, persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        old: Tensor = self.base_layer(ids)
        # A replayed step has native code for lookups and arithmetic only in floats. So the places
        # are looked up as raw bits, and a product stands in for `torch.where`.
        places = F.embedding(ids, self.places.view(torch.float32)).view(torch.int64)[..., 0]
        # In 16 bits, torch would sum a frequent token's gradients in 16 bits too.
        wide = self.lora_rows.to(wide_dtype(self.lora_rows))
        gain = getattr(self.base_layer, "gain", 1.0)
        new = apply_gain(F.embedding(places, wide).to(old.dtype), gain)
        is_new = F.embedding(ids, self.has_row).to(old.dtype)
        return old * (1 - is_new) + new * is_new


class TokenRowsHead(TokenRows):
    def __init__(self, base: Base, ids: list[int], rows: nn.Parameter) -> None:
        super().__init__(base, ids, rows)
        starts = [at for at, token in enumerate(ids) if not at or token != ids[at - 1] + 1]
        # For each run of consecutive tokens: its first id, and where its rows start and end.
        ends = [*starts[1:], len(ids)]
        self._runs = tuple((ids[at], at, end) for at, end in zip(starts, ends, strict=True))

    def forward(self, x: Tensor, *, labels: Tensor | None = None, **loss: Any) -> Tensor:
        """Return the logits or, given `labels`, their cross-entropy as `Head` does."""
        if labels is None:
            return self._logits(x)
        if not computes_loss(self.base_layer):
            return cross_entropy(self._logits(x), labels, **loss)
        if len(self.ids) > _FEW or loss.get("up") is not None:
            return loss_in_chunks(self._logits, x, labels, self.out_features, **loss)
        # The change to the rows is a low-rank term, whose second factor only picks their columns.
        change = self.lora_rows - table_rows(self.base_layer, self.ids)
        up = x.new_zeros(self.out_features, len(self.ids))
        up[self.ids, torch.arange(len(self.ids), device=x.device)] = 1
        narrow = ops.linear(x, change.to(x.dtype)).to(x.dtype)  # autocast may give another dtype
        total: Tensor = self.base_layer(x, labels=labels, **loss | {"narrow": narrow, "up": up})
        return total

    loss_forward = forward

    def as_plain(self) -> nn.Module:
        """Return a stand-in for code that reads a head's weight. Gradients reach the rows."""
        if table_share(self.base_layer):
            raise ValueError("this head is split over ranks, so no rank has its whole weight")
        weight, plain = self.weight, nn.Module()
        floats = weight if isinstance(weight, Tensor) else weight.dequantize()
        merged = floats.index_copy(0, self.ids, self.lora_rows.to(floats.dtype))
        vars(plain).update(weight=merged, bias=self.bias)
        return plain

    def _logits(self, x: Tensor) -> Tensor:
        logits: Tensor = self.base_layer(x)
        columns = self._columns(x).to(logits.dtype)
        if logits.requires_grad:  # autograd may forbid a change in place to a kernel's output
            return logits.index_copy(-1, self.ids, columns)
        for first, start, end in self._runs:  # a replayed step copies slices in native code
            logits[..., first : first + end - start] = columns[..., start:end]
        return logits

    def _columns(self, x: Tensor) -> Tensor:
        """Return the tokens' logits [..., C]."""
        columns, bias = ops.linear(x.to(self.lora_rows.dtype), self.lora_rows), self.bias
        return (
            columns if bias is None else columns + table_rows(self, self.ids, bias[:, None])[:, 0]
        )
