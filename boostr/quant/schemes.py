"""The ways to quantise a weight [N, K], and rounding to the nearest code in each."""

from dataclasses import dataclass
from numbers import Integral

import torch
import torch.nn.functional as F
from torch import Tensor

from boostr import ops
from boostr.ops.fp8 import Block, asked_block, grid_of

FORMATS = ("fp8", "int8", "int4")
FP8 = torch.float8_e4m3fn
GROUP_SIZE = 32


@dataclass(frozen=True)
class Scheme:
    format: str
    granularity: str | Block  # what shares a scale: "tensor", "row" or a block; (1, n) is a group

    @property
    def bits(self) -> int:
        return int(self.format[-1])

    @property
    def scale_dtype(self) -> torch.dtype:
        """Of the scales that boostr makes. A checkpoint's may differ."""
        return torch.float32 if self.format == "fp8" else torch.float16

    def block(self, shape: tuple[int, ...]) -> Block:
        return asked_block(shape, self.granularity)

    def grid(self, shape: tuple[int, ...]) -> Block:
        return grid_of(shape, self.block(shape))

    def grouped(self, rows: Tensor) -> Tensor:
        """[N, groups, group size], filled up with zeros."""
        size = self.block(rows.shape)[1]
        margin = -rows.shape[1] % size
        return torch.unflatten(F.pad(rows, (0, margin)) if margin else rows, 1, (-1, size))

    def scales_for(self, groups: Tensor) -> Tensor:
        """[N, groups, 1] in fp32, from each group's extreme, rounded to `scale_dtype`."""
        if self.format == "fp8":
            return ops.fp8_quantize(groups, granularity="row")[1]
        low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
        if self.format == "int8":
            return (high.maximum(-low) / 127).to(self.scale_dtype).float()
        # The code -8 has no opposite, so the scale's sign gives it to the largest magnitude.
        return (torch.where(-low > high, low, high) / -8).to(self.scale_dtype).float()

    def nearest_(self, ratios: Tensor) -> Tensor:
        """Round values over their scales to codes, in place."""
        if self.format == "fp8":
            largest = torch.finfo(FP8).max
            return ratios.copy_(ratios.clamp_(-largest, largest).to(FP8))
        return ratios.round_().clamp_(-(1 << self.bits - 1), (1 << self.bits - 1) - 1)


@dataclass(frozen=True)
class Recipe:
    """What a caller asks for. It raises ValueError unless that can be made."""

    format: str
    group_size: int = GROUP_SIZE
    embeddings: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.format, str) or self.format not in FORMATS:
            raise ValueError(f"quant must be one of {', '.join(FORMATS)}, not {self.format!r}")
        size = self.group_size
        if not isinstance(size, Integral) or isinstance(size, bool) or not 1 <= size < 2**31:
            raise ValueError(f"group_size must be a positive integer, not {size!r}")
        if self.format == "fp8" and size != GROUP_SIZE:
            raise ValueError("fp8 has a scale for each row, and takes no group_size")
        if not isinstance(self.embeddings, bool):
            raise ValueError(f"embeddings must be True or False, not {self.embeddings!r}")

    def scheme_for(self, path: str) -> Scheme | None:
        """For the projection or table at this path in a decoder. None leaves it in float."""
        in_blocks = path.startswith("layers.")
        if not (in_blocks or self.embeddings):
            return None
        if self.format == "fp8":
            return Scheme("fp8", "row")
        return Scheme(self.format if in_blocks else "int8", (1, int(self.group_size)))


def inverse_of(scales: Tensor) -> Tensor:
    """With 0 for a scale of 0, whose codes count for nothing."""
    return scales.reciprocal().masked_fill_(scales == 0, 0)
