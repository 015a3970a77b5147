"""Searches for the scales and offsets with which groups of values round best.

A group is the values that share a scale; in a K-quant, that is a sub-block. Each value is stored
as `scale * level - offset`. Tensors hold a group's S values along their first dimension.
"""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from boostr.quant.schemes import Scheme, inverse_of

_TRIES = 12  # scales, for a format with no offsets
_MARGINS = -0.3, 0.2, 0.7  # with offsets: how many steps each end of a group may lie past the codes
_HEADROOM = 1.05, 1.15  # how far past its first guess a subscale can go, with and without offsets


class Scales:
    """The scales and offsets [G, N] of the groups of a weight's columns [K, N].

    In a K-quant they are small integers times their block's `units`, which are fixed at the start.
    """

    def __init__(self, columns: Tensor, scheme: Scheme) -> None:
        self.scheme, self.span = scheme, scheme.span(columns.T.shape)
        self.has_offsets = scheme.layout.second is not None
        self.scales, self.offsets = columns.new_zeros(
            2, -(-len(columns) // self.span), columns.shape[1]
        )
        self.units: Tensor | None = None  # [2, G, N], of the scales and of the offsets
        if subbits := scheme.layout.subbits:
            self.per_block = scheme.block(columns.T.shape)[1] // self.span
            half = 1 << subbits - 1
            self.limits = (0, 2 * half - 1) if self.has_offsets else (-half, half - 1)
            guesses = self._first_guess(self.grouped(columns))
            blocks = torch.unflatten(torch.stack(guesses), 1, (-1, self.per_block)).movedim(2, 0)
            units = _extreme(blocks) / max(self.limits, key=abs) * _HEADROOM[not self.has_offsets]
            units = (units + units.sign() * 2**-25).half().float()  # a tiny one must not become 0
            self.units = units.repeat_interleave(self.per_block, 1)

    def grouped(self, columns: Tensor) -> Tensor:
        """View columns [K, N], in whole groups, as [S, G, N]."""
        return torch.unflatten(columns, 0, (-1, self.span)).transpose(0, 1)

    def search(self, groups: int | slice, values: Tensor, costs: Tensor) -> None:
        """Set some groups' scales, to minimise the squared errors in `values` times `costs` [S].

        Each candidate rounds the values, and least squares then refits it to the levels it chose.
        """
        scales, offsets = self._storable(groups, *self._candidates(values))
        shares, inverse = costs / costs.sum(), inverse_of(scales)

        def mean(x: Tensor) -> Tensor:
            return (shares @ x.flatten(1)).view(x.shape[1:])

        moments = []
        for factor, shift in zip(inverse, offsets * inverse, strict=True):
            levels = self.scheme.nearest_(torch.addcmul(shift, values, factor))
            moments.append([mean(levels), mean(levels * values), mean(levels.square_())])
        level, product, square = map(torch.stack, zip(*moments, strict=True))
        value = mean(values)
        if self.has_offsets:
            slopes = (product - level * value) * inverse_of(square - level * level)
            slopes = self._storable(groups, slopes, offsets)[0]
            refitted = self._storable(groups, slopes, slopes * level - value)
        else:
            refitted = self._storable(groups, product * inverse_of(square), offsets)
        scales, offsets = torch.stack([scales, refitted[0]]), torch.stack([offsets, refitted[1]])
        # The mean of (scale * level - offset - value) ** 2, less that of value ** 2.
        errors = scales * (scales * square - 2 * product)
        errors += offsets * (offsets + 2 * (value - scales * level))
        best = errors.flatten(0, 1).nan_to_num_(torch.inf).min(0, keepdim=True).indices
        self.scales[groups] = scales.flatten(0, 1).gather(0, best)[0]
        self.offsets[groups] = offsets.flatten(0, 1).gather(0, best)[0]

    def levels(self, groups: int | slice, values: Tensor) -> Tensor:
        ratios = (values + self.offsets[groups]).mul_(inverse_of(self.scales[groups]))
        return self.scheme.nearest_(ratios)

    def stored(self) -> tuple[Tensor, ...]:
        """Return the floats, then any subscales and subminimums, as `set_rows` takes them."""
        count = 1 + self.has_offsets
        if self.units is None:  # such a format stores what is added, not what is subtracted
            floats, small = torch.stack([self.scales, -self.offsets]), []
        else:
            floats = self.units[:, :: self.per_block]
            both = (torch.stack([self.scales, self.offsets]) * inverse_of(self.units)).round_()
            small = [part.T for part in both[:count]]
        return floats[:count].permute(2, 1, 0).flatten(1), *small

    def _first_guess(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scales and offsets with which the levels just cover the values."""
        lowest, highest = self.scheme.limits
        if not self.has_offsets:  # the sign maps the largest magnitude to the longer side
            return (scales := _extreme(values) / lowest), torch.zeros_like(scales)
        low = values.amin(0)
        low = low.clamp(max=0) if self.scheme.layout.subbits else low
        return (values.amax(0) - low) / highest, -low

    def _candidates(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return scales and offsets [candidates, ...] around the first guess."""
        scales, offsets = self._first_guess(values)
        shape, steps = (-1, *[1] * scales.dim()), (1 << self.scheme.bits) - 1
        if self.has_offsets:
            margins = scales.new_tensor([*itertools.product(_MARGINS, repeat=2)])
            below, above = (side.view(shape) for side in margins.T)
            scales = scales * (steps / (steps + below + above))
            return scales, offsets - below * scales
        # A smaller scale clips up to a step. With a larger one, the values may fall nearer levels.
        factors = scales.new_tensor(range(_TRIES)) / (_TRIES - 1)
        least = steps / (steps + 2)
        scales = scales * (least + factors * (1.15 - least)).view(shape)
        return scales, offsets.expand_as(scales)

    def _storable(
        self, groups: int | slice, scales: Tensor, offsets: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Round scales and offsets to the nearest that the format can hold."""
        if self.units is None:
            dtype = self.scheme.scale_dtype
            return scales.to(dtype).float(), offsets.to(dtype).float()
        scales, offsets = (
            (values * inverse_of(units)).round_().clamp_(*self.limits).mul_(units)
            for values, units in zip((scales, offsets), self.units[:, groups], strict=True)
        )
        return scales, offsets


def rounded(rows: Tensor, scheme: Scheme) -> tuple[Tensor, ...]:
    """Round rows [N, K] with the least squared error. Return the arguments of `set_rows`."""
    if not rows.isfinite().all():
        raise ValueError("it holds NaN or an infinity")
    columns = F.pad(rows.float(), (0, -rows.shape[1] % scheme.block(rows.shape)[1])).T
    found, every = Scales(columns, scheme), slice(None)
    values = found.grouped(columns).contiguous()
    found.search(every, values, values.new_ones(len(values)))
    return found.levels(every, values).permute(2, 1, 0).flatten(1), *found.stored()


def _extreme(values: Tensor) -> Tensor:
    """Return the values with the largest magnitude along the first dimension."""
    low, high = values.amin(0), values.amax(0)
    return torch.where(-low > high, low, high)
