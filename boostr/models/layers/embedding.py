"""The embedding table."""

import math

import torch
from torch import Tensor, nn

from boostr.models.layers.linear import times
from boostr.ops.arguments import has_values


def amplified(rows: Tensor, gain: float) -> Tensor:
    """By an embedding's gain, which is first rounded to their dtype, as Gemma was trained."""
    step = 2.0 ** (math.frexp(gain)[1] - 1) * torch.finfo(rows.dtype).eps
    return times(rows, round(gain / step) * step)


class Embedding(nn.Embedding):
    def __init__(
        self, rows: int, dim: int, padding_idx: int | None = None, *, gain: float = 1.0
    ) -> None:
        super().__init__(rows, dim, padding_idx)
        self.gain = gain

    def forward(self, ids: Tensor) -> Tensor:
        return amplified(self._looked_up(ids), self.gain)

    def _looked_up(self, ids: Tensor) -> Tensor:
        table = self.weight
        trains = table.requires_grad and torch.is_grad_enabled()
        if trains and table.is_cpu and table.itemsize == 2 and has_values(ids):
            # On the CPU, torch would add up a frequent token's gradients in 16 bits.
            distinct, places = ids.unique(return_inverse=True)
            rows = super().forward(distinct).float()
            return nn.functional.embedding(places, rows).to(table.dtype)
        return super().forward(ids)

    def reset_parameters(self) -> None:
        if not self.weight.is_meta:
            super().reset_parameters()

    def initialize_weights(self, std: float) -> None:
        self.weight.normal_(0, std)
