"""The gated short convolution of Liquid's models. Shapes: B batch, K taps."""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from boostr.models.layers.block import Mixer
from boostr.models.layers.linear import Linear
from boostr.models.layers.mamba2 import CausalConv
from boostr.models.parallel import Plan
from boostr.models.state import State
from boostr.models.step import Step


@dataclass(eq=False)
class ConvState(State):
    conv: Tensor  # [B, K-1, dim]: the convolution's latest inputs, the oldest first


class ShortConv(Mixer):
    """A causal depthwise convolution of `taps` tokens, with a gate before it and one after."""

    def __init__(self, dim: int, taps: int, *, bias: bool = False) -> None:
        super().__init__()
        self.dim, self.taps = dim, taps
        self.in_proj = Linear(dim, 3 * dim, bias)
        self.conv = CausalConv(dim, taps, bias, activation=None)
        self.out_proj = Linear(dim, dim, bias)

    def split_plan(self, plan: Plan) -> None:
        channels = plan.divide(self.dim)
        plan.outputs(channels + channels + channels, "in_proj")
        plan.outputs(channels, "conv")
        plan.inputs(channels, "out_proj")
        plan.set(dim=channels.own)

    def new_state(self, batch: int, max_length: int, dtype: torch.dtype) -> ConvState:
        return ConvState(torch.empty(batch, self.taps - 1, self.dim, dtype=dtype))

    def forward(self, x: Tensor, step: Step, state: ConvState | None) -> Tensor:
        before, after, x = self.in_proj(x).chunk(3, -1)
        mixed = self.conv(before * x, step, None if state is None else state.conv)
        return cast(Tensor, self.out_proj(after * mixed))
