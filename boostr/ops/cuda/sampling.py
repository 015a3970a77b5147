"""The greedy choice of the next token. torch takes five launches and 30 µs over one row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from boostr.ops.cuda.language import at
from boostr.ops.cuda.launch import launch, view


def is_greedy(logits: Tensor, uniform: Tensor | None, *, seen: Tensor | None, **_: object) -> bool:
    return uniform is None and seen is None


def greedy(logits: Tensor, *_: object, **__: object) -> Tensor:
    ids = logits.new_empty(len(logits), dtype=torch.int64)
    launch(_greedy, (len(logits),), ids, view(logits), logits.shape[1], COLUMNS=16384, num_warps=32)
    return ids


@triton.jit
def _greedy(ids: tl.tensor, logits: tl.tuple, width: tl.tensor, COLUMNS: tl.constexpr) -> None:
    """Store the first id with the highest logit, or -1 if there is a NaN or all are -inf."""
    row, offset = tl.program_id(0), tl.arange(0, COLUMNS)
    best, chosen = tl.full([COLUMNS], float("-inf"), tl.float32), offset
    for first in range(0, width, COLUMNS):
        column = first + offset
        values = tl.load(at(logits, (row, column)), column < width, other=float("-inf"))
        values = values.to(tl.float32)
        chosen = tl.where(values > best, column, chosen)
        best = tl.maximum(best, values, propagate_nan=tl.PropagateNan.ALL)
    highest = tl.max(tl.where(best == best, best, float("-inf")))
    found = tl.min(tl.where(best == best, tl.where(best == highest, chosen, width), -1))
    tl.store(ids + row, tl.where(highest > float("-inf"), found, -1))
