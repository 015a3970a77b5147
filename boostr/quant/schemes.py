"""Quantisation schemes for a weight [N, K]. Each value is a low-precision code times a scale."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field, StrictBool
from torch import Tensor, nn

from boostr import ops
from boostr.keywords import Size, validated
from boostr.ops import formats
from boostr.ops.formats import E2M1
from boostr.ops.fp8 import Block, asked_block, grid_of
from boostr.ops.integer import EXPONENTS, packed
from boostr.quant.mixes import ALIASES, MIXES, formats_of

OWN_FORMATS = ("fp8", "int8", "int4")  # those that a whole model can be rounded to
QUANTS = (*OWN_FORMATS, *MIXES)
FP8 = torch.float8_e4m3fn
GROUP_SIZE = 32
GGUF_TYPES = {"int4": "Q4_0", "int8": "Q8_0"}  # in groups of that size
# Projections to one gate for each token or head. They are tiny, and an error scales a whole output.
_GATES = {"shared_expert_gate", "in_proj_a", "in_proj_b", "in_proj_ba", "a_proj", "b_proj"}
_GroupSize = Annotated[Size, Field(lt=2**31)]


@dataclass(frozen=True)
class Scheme:
    format: str
    granularity: str | Block  # what shares a scale: "tensor", "row" or a block; (1, n) is a group

    @property
    def layout(self) -> formats.Format:
        """How the codes are held. For fp8, only the number of bits applies."""
        return formats.FORMATS["int8" if self.format == "fp8" else self.format]

    @property
    def bits(self) -> int:
        return self.layout.bits

    @property
    def label(self) -> str:
        """The format's name for messages, with its name in GGUF if that is another."""
        in_gguf = self.granularity == (1, GROUP_SIZE) and GGUF_TYPES.get(self.format)
        return f"{self.format} ({in_gguf})" if in_gguf else self.format

    @property
    def limits(self) -> tuple[float, float]:
        """The lowest and highest levels, which are what a scale multiplies."""
        return _limits(self.format)

    @property
    def scale_dtype(self) -> torch.dtype:
        """The dtype of the scales that boostr computes. A checkpoint's may differ."""
        return {"fp8": torch.float32, "mxfp4": EXPONENTS}.get(self.format, torch.float16)

    def block(self, shape: tuple[int, ...]) -> Block:
        return asked_block(shape, self.granularity)

    def span(self, shape: tuple[int, ...]) -> int:
        """Return how many values of a row share a scale: a group, or a K-quant's sub-block."""
        return self.layout.span if self.layout.subplanes else self.block(shape)[1]

    def grid(self, shape: tuple[int, ...]) -> Block:
        return grid_of(shape, self.block(shape))

    def unit(self, shape: tuple[int, ...], dim: int) -> int:
        """Return how many rows (dim 0) or columns (1) must stay together when a matrix is cut.

        A scale that all of them share is no obstacle, since each part can have a copy.
        """
        packed = self.layout.size if dim and self.format != "fp8" else 1
        return math.lcm(packed, self.block(shape)[dim] if self.grid(shape)[dim] > 1 else 1)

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
        """Round values, already divided by their scales, to the nearest levels in place."""
        if self.format == "mxfp4":
            return ratios.copy_(ratios.new_tensor(E2M1)[_nearest_e2m1(ratios)].copysign(ratios))
        lowest, highest = self.limits
        ratios.clamp_(lowest, highest)
        if self.format == "fp8":
            return ratios.copy_(ratios.to(FP8))
        if self.layout.table:
            halves = ratios.sub_(lowest).mul_(2).nan_to_num_().int().flatten()
            nearest = _nearest_by_halves(self.layout.table, ratios.device)
            return ratios.copy_(nearest.index_select(0, halves).view(ratios.shape))
        return ratios.round_()

    def stored(self, levels: Tensor, *subscales: Tensor) -> Tensor:
        """Convert the results of `nearest_` [N, K], and a K-quant's integers, to their words."""
        if self.format == "fp8":
            return levels.to(FP8)
        if self.format == "mxfp4":  # `packed` adds 8 to each
            levels = _nearest_e2m1(levels) + 8 * levels.signbit() - 8
        if self.format in formats.SYMMETRIC:
            return packed(levels, self.bits)
        if table := self.layout.table:
            levels = torch.bucketize(levels.contiguous(), levels.new_tensor(table))
        return self.layout.pack(formats.Fields(levels + self.layout.zero, *subscales))


MXFP4 = Scheme("mxfp4", (1, 32))


@dataclass(frozen=True)
class Recipe:
    """How to quantise a whole model, as `quantize` takes it. Raises ValueError if invalid."""

    format: str
    group_size: int = GROUP_SIZE
    embeddings: bool = True

    def __post_init__(self) -> None:
        known = {name.upper(): name for name in QUANTS} | ALIASES
        if not isinstance(self.format, str) or self.format.upper() not in known:
            raise ValueError(f"quant must be one of {', '.join(QUANTS)}, not {self.format!r}")
        object.__setattr__(self, "format", known[self.format.upper()])
        validated("embeddings", self.embeddings, StrictBool)
        size = validated("group_size", self.group_size, _GroupSize)
        if self.format == "fp8" and size != GROUP_SIZE:
            raise ValueError("fp8 has a scale for each row, and takes no group_size")
        if self.format in MIXES and size != GROUP_SIZE:
            raise ValueError(f"{self.format} has blocks of its own, and takes no group_size")

    def covers(self, path: str) -> bool:
        """Return whether the layer at this path is to be quantised, if its shape allows that."""
        is_wanted = path.startswith("layers.") or self.embeddings
        return is_wanted and _GATES.isdisjoint(path.split("."))

    def schemes(self, model: nn.Module, layers: Mapping[str, nn.Module]) -> dict[str, Scheme]:
        """Return the schemes of a model's layers by path, without those that stay in float."""
        if self.format in MIXES:
            names = formats_of(self.format, model, layers).items()
            found = {path: Scheme(name, (1, formats.FORMATS[name].size)) for path, name in names}
        else:
            fp8_tables = getattr(getattr(model, "config", None), "fp8_tables", True)
            found = {path: self._scheme_for(path, fp8_tables) for path in layers}
        return {path: scheme for path, scheme in found.items() if self.covers(path)}

    def _scheme_for(self, path: str, fp8_tables: bool) -> Scheme:
        in_blocks = path.startswith("layers.")
        if self.format == "fp8" and (in_blocks or fp8_tables):
            return Scheme("fp8", "row")
        return Scheme(self.format if in_blocks else "int8", (1, int(self.group_size)))


@functools.cache
def _limits(name: str) -> tuple[float, float]:
    if name == "fp8":
        return torch.finfo(FP8).min, torch.finfo(FP8).max
    held = formats.FORMATS[name]
    levels = held.table or range(-held.zero, (1 << held.bits) - held.zero)
    return min(levels), max(levels)


@functools.cache
def _nearest_by_halves(table: tuple[float, ...], device: torch.device) -> Tensor:
    """Return the nearest of these rising integers to each interval of a half between them."""
    levels = torch.tensor(table, dtype=torch.float32, device=device)
    middles = torch.arange(table[0] + 0.25, table[-1] + 0.5, 0.5, dtype=levels.dtype, device=device)
    return levels[torch.bucketize(middles, (levels[1:] + levels[:-1]) / 2)]


def _nearest_e2m1(values: Tensor) -> Tensor:
    sizes = values.new_tensor(E2M1)
    return torch.bucketize(values.abs().contiguous(), (sizes[1:] + sizes[:-1]) / 2)


def inverse_of(scales: Tensor) -> Tensor:
    """Return 1 / scales, with 0 where a scale is 0."""
    return scales.reciprocal().masked_fill_(scales == 0, 0)
