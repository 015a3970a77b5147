"""The causal depthwise convolution. B batch, S sequence, C channels, K taps."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from boostr.ops.arguments import Dims, InvalidArgument, check_choice, wide_dtype
from boostr.ops.checking import documents, normal, padding, sliced
from boostr.ops.registry import Sample, op


def _validate(x: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> None:
    dims = Dims()
    dims.floats("x", x, "BSC")
    dims.floats("weight", weight, "CK")
    if not dims["K"]:
        raise InvalidArgument("weight", "at least one tap", list(weight.shape))
    dims["J"] = dims["K"] - 1
    dims.optional_floats("bias", bias, "C")
    dims.optional_floats("state", options["state"], "BJC")
    dims.optional_mask("mask", options["mask"], "BS")
    dims.optional_integers("seq_idx", options["seq_idx"], "BS")
    check_choice("activation", options["activation"], ("silu", None))


def _samples(dtype: torch.dtype) -> Iterator[Sample]:
    for length, channels, taps in (1, 300, 4), (2, 7, 4), (40, 131, 4), (9, 20, 1), (13, 33, 7):
        args = sliced(dtype, 3, length, channels), normal(dtype, channels, taps, scale=0.5)
        bias, state = normal(dtype, channels), normal(dtype, 3, taps - 1, channels)
        mask, seq_idx = padding(3, length), documents(3, length)
        yield Sample(*args, activation=None)
        yield Sample(*args, bias, state=state)
        yield Sample(*args, bias, state=state, mask=mask)
        yield Sample(*args, bias, seq_idx=seq_idx)
        yield Sample(*args, bias, state=state, mask=mask, seq_idx=seq_idx)


@op(samples=_samples, validate=_validate)
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = "silu",
    state: Tensor | None = None,
    mask: Tensor | None = None,
    seq_idx: Tensor | None = None,
) -> Tensor:
    """Convolve each channel of x [B, S, C] with its taps in weight [C, K], and add bias [C].

    The last tap multiplies the current token. `activation` is "silu" or None. `state` [B, K-1, C]
    holds the inputs before x, and is updated in place. Tokens where `mask` [B, S] is False are
    skipped and give zeros. Where `seq_idx` [B, S] changes, a new document starts and earlier inputs
    count as zeros. Raises `InvalidArgument` for mismatched tensors or an unknown activation.
    """
    batch, length, channels = x.shape
    past, dtype = weight.shape[1] - 1, wide_dtype(x)
    rows = torch.arange(batch, device=x.device)[:, None]
    document = None if seq_idx is None else number_documents(seq_idx)
    inputs = x.to(dtype)
    if mask is not None:  # move the real tokens to the front
        order = (~mask).to(torch.uint8).argsort(dim=1, stable=True)
        inputs = inputs[rows, order]
        document = None if document is None else document[rows, order]
    before = inputs.new_zeros(batch, past, channels) if state is None else state.to(dtype)
    inputs = torch.cat([before, inputs], 1)
    document = None if document is None else F.pad(document, (past, 0))

    y = inputs.new_zeros(()) if bias is None else bias.to(dtype)
    for tap in range(past + 1):
        seen = inputs[:, tap : tap + length]
        if document is not None:
            same = document[:, tap : tap + length] == document[:, past:]
            seen = torch.where(same[..., None], seen, 0)
        y = y + seen * weight[:, tap].to(dtype)
    y = F.silu(y) if activation else y

    if state is not None and past:
        count = torch.full_like(rows, length) if mask is None else mask.sum(1, keepdim=True)
        latest = count + torch.arange(past, device=x.device)
        kept = inputs[rows, latest]
        if document is not None:
            same = document[rows, latest] == document[rows, latest[:, -1:]]
            kept = torch.where(same[..., None], kept, 0)
        state.copy_(kept)
    if mask is not None:
        y = torch.where(mask[..., None], y[rows, order.argsort(dim=1)], 0)
    return y.to(x.dtype)


def number_documents(seq_idx: Tensor) -> Tensor:
    """Renumber `seq_idx` from 0, so that each number marks one unbroken run of tokens."""
    return seq_idx.diff(dim=1, prepend=seq_idx[:, :1]).ne(0).cumsum(1)
