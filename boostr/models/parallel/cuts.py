"""Divides a dimension among ranks."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, pairwise

Ranges = tuple[range, ...]
_BLOCKS = 256, 128, 64, 32  # the widths in which weights are quantised
_SLACK = 9 / 8  # how much the largest part may grow for the sake of whole blocks


@dataclass(frozen=True)
class Cut:
    """The indices below `total` that each rank holds, in ascending order. They may overlap."""

    total: int
    all_ranges: tuple[Ranges, ...]
    rank: int

    @property
    def sizes(self) -> tuple[int, ...]:
        """How many indices each rank holds."""
        return tuple(sum(map(len, ranges)) for ranges in self.all_ranges)

    @property
    def own(self) -> int:
        """How many indices this rank holds."""
        return self.sizes[self.rank]

    def __add__(self, other: "Cut") -> "Cut":
        """Return the cut of a fused projection, with this section first."""
        return joined(self, other)

    def __mul__(self, width: int) -> "Cut":
        """Turn a cut of heads into one of their channels."""
        scaled = (
            tuple(range(part.start * width, part.stop * width) for part in ranges)
            for ranges in self.all_ranges
        )
        return Cut(self.total * width, tuple(scaled), self.rank)


def joined(*sections: Cut, groups: int = 1) -> Cut:
    """Return the cut of a fused projection, whose `sections` lie one after another.

    With `groups`, each section is in that many equal pieces. The first pieces of all come first.
    """
    all_ranges: list[list[range]] = [[] for _ in sections[0].all_ranges]
    place = 0
    for group in range(groups):
        for section in sections:
            width = section.total // groups
            start, shift = group * width, place - group * width
            for found, ranges in zip(all_ranges, section.all_ranges, strict=True):
                for part in ranges:
                    low, high = max(part.start, start), min(part.stop, start + width)
                    found.append(range(low + shift, high + shift))
            place += width
    return Cut(place, tuple(map(_merged, all_ranges)), sections[0].rank)


def _merged(ranges: Iterable[range]) -> Ranges:
    merged: list[range] = []
    for part in filter(None, ranges):
        start = merged.pop().start if merged and merged[-1].stop == part.start else part.start
        merged.append(range(start, part.stop))
    return tuple(merged)


def divided(count: int, ranks: int, width: int) -> list[range]:
    """Divide `count` items of `width` channels each, at whole blocks if that costs little."""
    finest = _in_units(count, ranks, 1)
    for block in _BLOCKS:
        parts = _in_units(count, ranks, block // math.gcd(block, width))
        if all(parts) and max(map(len, parts)) <= len(finest[0]) * _SLACK:
            return parts
    return finest


def _in_units(count: int, ranks: int, unit: int) -> list[range]:
    each, more = divmod(-(-count // unit), ranks)
    ends = accumulate(((each + (rank < more)) * unit for rank in range(ranks)), initial=0)
    return [range(start, min(stop, count)) for start, stop in pairwise(ends)]


def grouped(heads: int, groups: int, ranks: int, width: int) -> tuple[list[range], list[range]]:
    """Return each rank's heads, and the groups of keys that they share.

    A rank gets whole groups. With too few of those, it gets a copy of one and some of its heads.
    """
    size = heads // groups
    if groups >= ranks:
        own = divided(groups, ranks, size * width)
        return [range(part.start * size, part.stop * size) for part in own], own
    all_heads, all_groups = [], []
    for group, holders in enumerate(_in_units(ranks, groups, 1)):
        for part in divided(size, len(holders), width):
            all_heads.append(range(group * size + part.start, group * size + part.stop))
            all_groups.append(range(group, group + 1))
    return all_heads, all_groups
