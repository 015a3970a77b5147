"""How `attention` uses torch's SDPA on a GPU. `attention.py` gives the letters.

The fastest kernels there take no mask. But the spans of a prompt, and of packed or padded rows,
come in a few runs that are each plainly causal.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.utils.weak import WeakTensorKeyDictionary

from boostr.ops.arguments import capturing

_MOST_RUNS = 64
_known = WeakTensorKeyDictionary()  # a pass gives every layer the same spans, so it waits once


class _Run(NamedTuple):
    """The last query sees the keys from `start` to `end`, and each earlier one a key fewer."""

    queries: int
    start: int
    end: int


def in_runs(
    q: Tensor, k: Tensor, v: Tensor, spans: Tensor | None, scale: float | None, dropout: float
) -> Tensor | None:
    """`attention`, or None if a mask would serve better."""
    rows = [[_Run(q.shape[2], 0, k.shape[2])]] if spans is None else _runs(spans, k.shape[2])
    if rows is None:
        return None
    # Tokens before heads, as the projections on both sides have them, so that nothing is copied.
    tensors = [aligned(tensor).transpose(1, 2) for tensor in (q, k, v)]
    each = zip(rows, *(t.split(1) if len(rows) > 1 else [t] for t in tensors), strict=True)
    parts = [_over_runs(runs, *row, scale=scale, dropout=dropout) for runs, *row in each]
    return _joined(parts, 0).transpose(1, 2)


def unshared(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Keys and values for each of q's heads. Only the flash kernels let heads share them."""
    sharing = q.shape[1] // k.shape[1]
    return k.repeat_interleave(sharing, 1), v.repeat_interleave(sharing, 1)


def aligned(tensor: Tensor) -> Tensor:
    """torch's kernels load 16 bytes at a time, and some do not check that they may."""
    steps = tensor.storage_offset(), *tensor.stride()[:-1]
    fits = tensor.stride(-1) == 1 and not any(step * tensor.itemsize % 16 for step in steps)
    return tensor if fits else tensor.clone(memory_format=torch.contiguous_format)


def _over_runs(runs: list[_Run], *tensors: Tensor, scale: float | None, dropout: float) -> Tensor:
    q, k, v = tensors
    counts = [run.queries for run in runs]
    starts = [0, *(run.end for run in runs)]
    if starts == [*(run.start for run in runs), k.shape[1]]:  # then no gradient is padded out
        lengths = [run.end - run.start for run in runs]
        keys, values = (_split(t, lengths) for t in (k, v))
    else:
        keys, values = ([t[:, run.start : run.end] for run in runs] for t in (k, v))
    parts = [
        _causal([t.transpose(1, 2) for t in part], scale, dropout).transpose(1, 2)
        for part in zip(_split(q, counts), keys, values, strict=True)
    ]
    return _joined(parts, 1)


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _split(tensor: Tensor, lengths: list[int]) -> list[Tensor]:
    return [tensor] if len(lengths) == 1 else list(tensor.split(lengths, 1))


def _causal(tensors: list[Tensor], scale: float | None, dropout: float) -> Tensor:
    q, k, v = tensors
    if not k.shape[2]:
        return torch.zeros_like(q)
    settings = SDPAParams(q, k, v, None, dropout, False, True)
    if q.is_cuda and q.shape[3] % 8 == 0 and can_use_flash_attention(settings):
        # Called by name, it lines the last query up with the last key. And torch might otherwise
        # pick cuDNN's kernel, which is compiled for each new length.
        flash = torch.ops.aten._scaled_dot_product_flash_attention
        return flash(q, k, v, dropout, is_causal=True, scale=scale)[0]  # type: ignore[no-any-return]
    mask, earlier = None, k.shape[2] - q.shape[2]
    if earlier:
        mask = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(earlier)
    k, v = unshared(q, k, v)
    return F.scaled_dot_product_attention(q, k, v, mask, dropout, not earlier, scale=scale)


def _runs(spans: Tensor, keys: int) -> list[list[_Run]] | None:
    """Those of each row, or of one if all are alike. None if a mask would serve better."""
    if capturing(spans):
        return None
    if spans.is_inference():  # which has no version to tell a change by
        return _find_runs(spans, keys)
    state = spans._version, keys
    if (known := _known.get(spans)) is None or known[0] != state:
        _known[spans] = known = state, _find_runs(spans, keys)
    return known[1]  # type: ignore[no-any-return]


def _find_runs(spans: Tensor, keys: int) -> list[list[_Run]] | None:
    spans = spans.cpu().clamp(0, keys)
    spans = spans * (spans[..., :1] < spans[..., 1:])
    starts, ends = (spans[:1] if (spans == spans[:1]).all() else spans).unbind(-1)
    empty = ends == 0
    follows = (starts.diff() == 0) & (ends.diff() == 1) & ~empty[:, :-1]
    closes = F.pad(~(follows | empty[:, 1:] & empty[:, :-1]), (0, 1), value=True)
    if closes.sum() > _MOST_RUNS or empty.all():
        return None
    rows = []
    for row, flags in enumerate(closes):
        lasts = flags.nonzero()[:, 0]
        counts = lasts.diff(prepend=lasts.new_tensor([-1]))
        columns = (column.tolist() for column in (counts, starts[row, lasts], ends[row, lasts]))
        rows.append([_Run(*run) for run in zip(*columns, strict=True)])
    return rows
