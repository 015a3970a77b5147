"""The embedding table."""

import math

import torch
from torch import Tensor, nn

from boostr.models.layers.linear import times
from boostr.ops.arguments import has_values


def apply_gain(rows: Tensor, gain: float) -> Tensor:
    """Multiply embeddings by `gain`, first rounded to their dtype as it was in Gemma's training."""
    step = 2.0 ** (math.frexp(gain)[1] - 1) * torch.finfo(rows.dtype).eps
    return times(rows, round(gain / step) * step)


class Embedding(nn.Embedding):
    """An embedding whose output is multiplied by `gain`."""

    def __init__(
        self, rows: int, dim: int, padding_idx: int | None = None, *, gain: float = 1.0
    ) -> None:
        super().__init__(rows, dim, padding_idx)
        self.gain = gain

    def forward(self, ids: Tensor) -> Tensor:
        table = self.weight
        trains = table.requires_grad and torch.is_grad_enabled()
        if trains and table.is_cpu and table.itemsize == 2 and has_values(ids):
            # Gather in fp32, or torch would sum a frequent token's gradients in 16 bits.
            distinct, places = ids.unique(return_inverse=True)
            rows = nn.functional.embedding(places, self._look_up(distinct).float())
            return apply_gain(rows.to(table.dtype), self.gain)
        return apply_gain(self._look_up(ids), self.gain)

    def _look_up(self, ids: Tensor) -> Tensor:
        if (split := vars(self).get("_split")) is None:
            return super().forward(ids)
        return nn.functional.embedding(ids, self.weight, split.own_row(self.padding_idx))

    def reset_parameters(self) -> None:
        if not self.weight.is_meta:  # where normal_ would import torch's compiler, taking a second
            super().reset_parameters()

    def initialize_weights(self, std: float) -> None:
        self.weight.normal_(0, std)
