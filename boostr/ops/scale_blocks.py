"""Which values of a quantised tensor share a scale. The tensor is seen as a matrix [rows, last]."""

import math
from collections.abc import Sequence

from torch import Tensor

from boostr.ops.arguments import InvalidArgument

Granularity = str | Sequence[int]  # "tensor", "row", or a block's shape
Block = tuple[int, int]  # the height and width that share a scale


def asked_block(shape: Sequence[int], granularity: Granularity) -> Block:
    rows, width = (max(size, 1) for size in as_matrix(shape))
    match granularity:
        case "tensor":
            return rows, width
        case "row":
            return 1, width
        case [int(down), int(across)] if down > 0 and across > 0:
            if len(shape) != 2:
                raise InvalidArgument("granularity", "a block only for a matrix", list(shape))
            return min(down, rows), min(across, width)
    raise InvalidArgument("granularity", "'tensor', 'row' or a block's shape", repr(granularity))


def block_of(shape: Sequence[int], scale: Sequence[int], granularity: Granularity | None) -> Block:
    """With no granularity, the shape of the `scale` tells it."""
    rows, width = as_matrix(shape)
    if granularity is not None:
        return asked_block(shape, granularity)
    if math.prod(scale) == 1:
        return max(rows, 1), max(width, 1)
    if tuple(scale) in ((*shape[:-1], 1), tuple(shape[:-1])):
        return 1, max(width, 1)
    if len(shape) == len(scale) == 2 and all(scale) and not (rows % scale[0] or width % scale[1]):
        return rows // scale[0], width // scale[1]
    raise InvalidArgument(
        "granularity",
        f"the block shape, since scales {list(scale)} do not cut {list(shape)} into whole blocks",
        None,
    )


def grid_of(shape: Sequence[int], block: Block) -> Block:
    """How many blocks there are, down and across."""
    rows, width = as_matrix(shape)
    return -(-rows // block[0]), -(-width // block[1])


def scale_shape(shape: Sequence[int], granularity: Granularity) -> tuple[int, ...]:
    if isinstance(granularity, str):
        return () if granularity == "tensor" else (*shape[:-1], 1)
    return grid_of(shape, asked_block(shape, granularity))


def spread(scale: Tensor, shape: Sequence[int], block: Block) -> Tensor:
    """A scale, so that it broadcasts over the tensor as a matrix."""
    if not math.prod(shape):
        return scale.new_ones(())
    scale = scale.reshape(grid_of(shape, block))
    for dim, size in enumerate(as_matrix(shape)):
        if scale.shape[dim] not in (1, size):
            scale = scale.repeat_interleave(block[dim], dim).narrow(dim, 0, size)
    return scale


def as_matrix(shape: Sequence[int]) -> Block:
    return math.prod(shape[:-1]), math.prod(shape[-1:])
