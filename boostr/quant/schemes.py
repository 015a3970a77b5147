"""Quantisation schemes for a weight [N, K]. Each value is a low-precision code times a scale."""

from dataclasses import dataclass
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field, StrictBool
from torch import Tensor

from boostr import ops
from boostr.keywords import Size, validated
from boostr.ops import formats
from boostr.ops.formats import E2M1
from boostr.ops.fp8 import Block, asked_block, grid_of
from boostr.ops.integer import EXPONENTS, packed

FORMATS = ("fp8", "int8", "int4")  # that boostr rounds to; it also reads "mxfp4"
FP8 = torch.float8_e4m3fn
GROUP_SIZE = 32
# Projections to one gate for each token or head. They are tiny, and an error scales a whole output.
_GATES = {"shared_expert_gate", "in_proj_a", "in_proj_b", "in_proj_ba", "a_proj", "b_proj"}
_GroupSize = Annotated[Size, Field(lt=2**31)]


@dataclass(frozen=True)
class Scheme:
    format: str
    granularity: str | Block  # what shares a scale: "tensor", "row" or a block; (1, n) is a group

    @property
    def bits(self) -> int:
        return 8 if self.format == "fp8" else formats.FORMATS[self.format].bits

    @property
    def scale_dtype(self) -> torch.dtype:
        """The dtype of the scales that boostr computes. A checkpoint's may differ."""
        return {"fp8": torch.float32, "mxfp4": EXPONENTS}.get(self.format, torch.float16)

    def block(self, shape: tuple[int, ...]) -> Block:
        return asked_block(shape, self.granularity)

    def grid(self, shape: tuple[int, ...]) -> Block:
        return grid_of(shape, self.block(shape))

    def grouped(self, rows: Tensor) -> Tensor:
        """Reshape rows to [N, groups, group size], padding the last group with zeros."""
        size = self.block(rows.shape)[1]
        margin = -rows.shape[1] % size
        return torch.unflatten(F.pad(rows, (0, margin)) if margin else rows, 1, (-1, size))

    def scales_for(self, groups: Tensor) -> Tensor:
        """Return fp32 scales [N, groups, 1] that cover each group, rounded to `scale_dtype`."""
        if self.format == "fp8":
            return ops.fp8_quantize(groups, granularity="row")[1]
        low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
        if self.format == "int8":
            return (high.maximum(-low) / 127).to(self.scale_dtype).float()
        # Codes run from -8 to 7, so the scale's sign is chosen to map the largest magnitude to -8.
        return (torch.where(-low > high, low, high) / -8).to(self.scale_dtype).float()

    def nearest_(self, ratios: Tensor) -> Tensor:
        """Round values, already divided by their scales, to the nearest codes in place."""
        if self.format == "fp8":
            largest = torch.finfo(FP8).max
            return ratios.copy_(ratios.clamp_(-largest, largest).to(FP8))
        if self.format == "mxfp4":
            return ratios.copy_(ratios.new_tensor(E2M1)[_nearest_e2m1(ratios)].copysign(ratios))
        return ratios.round_().clamp_(-(1 << self.bits - 1), (1 << self.bits - 1) - 1)

    def stored(self, codes: Tensor) -> Tensor:
        """Convert the results of `nearest_` [N, K] to their on-disk form."""
        if self.format == "mxfp4":  # `packed` adds 8 to each
            codes = _nearest_e2m1(codes) + 8 * codes.signbit() - 8
        return codes.to(FP8) if self.format == "fp8" else packed(codes, self.bits)


MXFP4 = Scheme("mxfp4", (1, 32))


@dataclass(frozen=True)
class Recipe:
    """How to quantise a whole model, as `quantize` takes it. Raises ValueError if invalid."""

    format: str
    group_size: int = GROUP_SIZE
    embeddings: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.format, str) or self.format not in FORMATS:
            raise ValueError(f"quant must be one of {', '.join(FORMATS)}, not {self.format!r}")
        validated("embeddings", self.embeddings, StrictBool)
        size = validated("group_size", self.group_size, _GroupSize)
        if self.format == "fp8" and size != GROUP_SIZE:
            raise ValueError("fp8 has a scale for each row, and takes no group_size")

    def scheme_for(self, path: str, *, fp8_tables: bool = True) -> Scheme | None:
        """Return the scheme for the layer at this path, or None to leave it in float."""
        in_blocks = path.startswith("layers.")
        if not (in_blocks or self.embeddings) or not _GATES.isdisjoint(path.split(".")):
            return None
        if self.format == "fp8" and (in_blocks or fp8_tables):
            return Scheme("fp8", "row")
        return Scheme(self.format if in_blocks else "int8", (1, int(self.group_size)))


def _nearest_e2m1(values: Tensor) -> Tensor:
    sizes = values.new_tensor(E2M1)
    return torch.bucketize(values.abs().contiguous(), (sizes[1:] + sizes[:-1]) / 2)


def inverse_of(scales: Tensor) -> Tensor:
    """Return 1 / scales, with 0 where a scale is 0."""
    return scales.reciprocal().masked_fill_(scales == 0, 0)
