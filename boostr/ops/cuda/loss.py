"""The output projection and its loss, computed one chunk of logits at a time."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from boostr.ops.chunked_loss import ChunkedLoss
from boostr.ops.cuda.language import at, read
from boostr.ops.cuda.launch import launch, view
from boostr.ops.cuda.projections import trained


def row_losses(logits: Tensor, labels: Tensor, differentiate: bool) -> Tensor:
    losses = logits.new_empty(len(logits), dtype=torch.float32)
    launch(
        _cross_entropy, (len(logits),), losses, view(logits), view(labels), logits.shape[1],
        DIFFERENTIATE=differentiate, COLUMNS=8192, num_warps=16,
    )  # fmt: skip
    return losses


linear_cross_entropy = ChunkedLoss(logits_bytes=256 << 20, kernels=trained, losses=row_losses)


@triton.jit
def _cross_entropy(
    losses: tl.tensor,
    logits: tl.tuple,
    labels: tl.tuple,
    width: tl.tensor,
    DIFFERENTIATE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A label outside the vocabulary gives NaN."""
    row = tl.program_id(0)
    label = tl.load(at(labels, (row,)))
    known = (label >= 0) & (label < width)
    chosen = tl.where(known, read(logits, (row, label), known), float("nan"))
    best, total = tl.full([], -3e38, tl.float32), tl.zeros([], tl.float32)
    for first in range(0, width, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        values = tl.load(at(logits, (row, column)), column < width, other=float("-inf"))
        higher = tl.maximum(best, tl.max(values).to(tl.float32))
        total = total * tl.exp(best - higher) + tl.sum(tl.exp(values.to(tl.float32) - higher))
        best = higher
    tl.store(losses + row, (best - chosen) + tl.log(total))
    if DIFFERENTIATE:
        tl.debug_barrier()  # every thread has read the chosen logit
        inverse = tl.where(known, 1 / total, float("nan"))
        for first in range(0, width, COLUMNS):
            column = first + tl.arange(0, COLUMNS)
            shares = tl.exp(read(logits, (row, column), column < width) - best) * inverse
            slopes = tl.where(column == label, shares - 1, shares)
            tl.store(at(logits, (row, column)), slopes, column < width)
