"""Takes tokens through a model a block at a time, and rounds each block to suit them."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from boostr.models import Decoder
from boostr.progress import tracked
from boostr.quant import gptq, surgery
from boostr.quant.calibration_text import WINDOW
from boostr.quant.weights import QuantizedWeight

Readers = tuple[Tensor, ...]  # the weights of the projections that read one tensor


@dataclass
class _Row:
    exact: Tensor  # [1, S, hidden], as the float model has it before the next block
    rounded: Tensor  # the same, from the blocks as they have been rounded
    others: tuple[Any, ...]  # a block's further arguments


def calibrate(
    model: Decoder,
    weights: Mapping[Tensor, QuantizedWeight],
    documents: list[list[int]],
    progress: bool | None,
) -> None:
    """Fills the blocks' `weights` again, and swaps them in."""
    rows = [_entering(model, row) for row in _packed(documents)]
    for block in tracked(list(model.layers), "calibrating blocks", progress):
        seen: dict[Readers, gptq.Inputs] = {}
        for row in rows:
            row.exact, exact = _watched(block, row.exact, row.others)
            for readers, x in _watched(block, row.rounded, row.others)[1].items():
                if readers not in seen:
                    seen[readers] = gptq.Inputs(x.shape[-1], x.device)
                seen[readers].add(x, exact[readers])
        for readers, inputs in seen.items():
            codes, scales = gptq.rounded(torch.cat(readers), inputs, weights[readers[0]].scheme)
            sizes = [len(tensor) for tensor in readers]
            for tensor, *own in zip(readers, codes.split(sizes), scales.split(sizes), strict=True):
                weights[tensor].set_rows(slice(0, len(tensor)), *own)
        surgery.swap_in(block, weights)
        for row in rows:
            row.rounded = block(row.rounded, *row.others)


def _watched(
    block: nn.Module, x: Tensor, others: tuple[Any, ...]
) -> tuple[Tensor, dict[Readers, Tensor]]:
    """The block's output, and the inputs of its projections."""
    readers: dict[Tensor, list[Tensor]] = {}

    def note(layer: nn.Linear, args: tuple[Tensor, ...]) -> None:
        readers.setdefault(args[0], []).append(layer.weight)

    with ExitStack() as hooks:
        for layer in surgery.float_layers(block).values():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_pre_hook(note))
        out = block(x, *others)
    return out, {tuple(weights): read for read, weights in readers.items()}


def _packed(documents: list[list[int]]) -> Iterator[list[list[int]]]:
    row: list[list[int]] = []
    for document in documents:
        if row and sum(map(len, row)) + len(document) > WINDOW:
            yield row
            row = []
        row.append(document)
    yield row


class _Reached(Exception):
    """Stops a pass at the first block, and carries that block's arguments."""


def _entering(model: Decoder, documents: list[list[int]]) -> _Row:
    def stop(block: nn.Module, args: tuple[Any, ...]) -> None:
        raise _Reached(*args)

    pairs = [pair for document in documents for pair in enumerate(document)]
    positions, ids = torch.tensor(pairs, device=model.device).T[:, None]
    try:
        with model.layers[0].register_forward_pre_hook(stop):
            model(ids, position_ids=positions)
    except _Reached as reached:
        return _Row(reached.args[0], reached.args[0], reached.args[1:])
    raise ValueError("calibration needs a model that calls its layers in turn")
