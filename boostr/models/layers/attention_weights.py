"""Attention that forms its weights, for `output_attentions`.

B batch, H heads, S new tokens, T columns, D head width. The columns are a row's tokens in order,
with its pads, wherever a layer stores their keys.
"""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from boostr.models.layers.keys import Visible
from boostr.models.step import Step
from boostr.ops.arguments import wide_dtype
from boostr.ops.int8_cache import hadamard

_NAME = "attention weights"  # among the values that a pass hands from layer to layer


@dataclass
class AttentionWeights:
    """Collects the weights [B, H, S, T] of each attention layer in one pass."""

    numbers: Tensor  # [B, T]: how many of its row's tokens come before a column, or -1 for a pad
    layers: list[Tensor] = field(default_factory=list)

    @classmethod
    def for_pass(cls, tokens: Tensor, mask: Tensor | None, held: list[int]) -> "AttentionWeights":
        """Lay out the columns as `mask` does. `held` tokens that it omits are left-padded."""
        (batch, length), device = tokens.shape[:2], tokens.device
        real = torch.ones(batch, length, dtype=torch.bool, device=device)
        real = real if mask is None else mask.to(device) != 0
        if real.shape[1] == length and any(held):
            distances = torch.arange(max(held), 0, -1, device=device)
            real = torch.cat([distances <= torch.tensor(held, device=device)[:, None], real], 1)
        return cls(torch.where(real, real.cumsum(1) - 1, -1))

    def attach(self, step: Step) -> None:
        step._handover.values[_NAME], step._looks_inside = self, True

    def attend(
        self,
        q: Tensor,
        keys: Visible,
        step: Step,
        *,
        scale: float | None = None,
        dropout: float = 0.0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Return what `ops.attention` would, by way of the weights, so that they get gradients."""
        (k, v, *scales), spans = keys.stored, keys.spans
        wide, (_, heads, length, width) = wide_dtype(q), q.shape
        own, columns = self.numbers[:, -length:, None], self.numbers[:, None]
        starts, ends = (0, own + 1) if spans is None else spans.split(1, -1)
        seen = (columns >= 0) & (columns <= own) & (columns > own - (ends - starts))  # [B, S, T]

        # Several queries see keys that lie in order, and a span ends with the query's own key. One
        # query may see a ring buffer, where token t lies in slot t % size.
        shift = torch.where(own >= 0, ends - 1 - own, k.shape[2]).amin(1)
        slots = (self.numbers + (0 if length == 1 else shift)) % k.shape[2]
        k, v, *scales = (_gathered(stored, slots) for stored in (k, v, *scales))
        if scales:
            k, v = (hadamard(codes * s[..., None]) for codes, s in zip((k, v), scales, strict=True))
        k, v = (t.to(wide).repeat_interleave(heads // t.shape[1], 1) for t in (k, v))

        scores = q.to(wide) @ k.mT * (width**-0.5 if scale is None else scale)
        is_pad = (own < 0)[:, None]  # a softmax over nothing would be NaN
        scores = scores.masked_fill(~(seen[:, None] | is_pad), -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(*q.shape[:3], 1)], -1)
        weights = scores.softmax(-1)[..., : k.shape[2]].masked_fill(is_pad, 0)
        whole = weights = F.dropout(weights, dropout).to(q.dtype)
        if step._split is not None:
            whole, weights = step._split.all_heads(weights)
        self.layers.append(whole)
        return (weights.to(wide) @ v).to(q.dtype)


def weights_wanted(step: Step) -> AttentionWeights | None:
    """Return what collects the attention weights of this pass, if they were asked for."""
    return step._handover.values.get(_NAME)


def _gathered(stored: Tensor, slots: Tensor) -> Tensor:
    """Return [B, G, T, ...] from a cache's tensor [B, G, slots, ...]."""
    rows = torch.arange(len(slots), device=slots.device)[:, None]
    return stored[rows, :, slots].transpose(1, 2)
