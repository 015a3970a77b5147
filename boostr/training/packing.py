"""Packs or pads examples into a batch, and computes its loss."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from boostr.labels import IGNORED_LABEL
from boostr.models.modes import evaluating
from boostr.models.overrides import may_pack
from boostr.training.communicators import Communicator, all_sum
from boostr.training.examples import Example

# A rank that has no examples in a step runs this one, since it must join the others' collectives.
_FILLER = Example(np.zeros(2, np.int32), np.full(2, IGNORED_LABEL, np.int32))


def own_batches(examples: Sequence[Example], size: int, comm: Communicator) -> list[list[Example]]:
    """Return this rank's micro-batches. All ranks get the same number, so some may be empty."""
    starts = range(comm.rank * size, len(examples) + comm.rank * size, size * comm.world_size)
    return [list(examples[start : start + size]) for start in starts]


def model_inputs(
    examples: Sequence[Example], device: torch.device, packed: bool, masked: bool
) -> dict[str, Tensor]:
    """Return the model's arguments for one packed row, or else for padded ones."""
    rows = examples or [_FILLER]
    inputs = _packed(rows) if packed else _padded(rows, masked)
    return {name: ids.to(device, torch.int64) for name, ids in inputs.items()}


def summed_losses(
    model: nn.Module,
    examples: Sequence[Example],
    device: torch.device,
    packing: bool,
    aux_weight: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Return the loss summed over labelled tokens, without and with the load-balancing loss."""
    given = model_inputs(examples, device, packing and may_pack(model), masked=aux_weight > 0)
    out = model(**given, num_items_in_batch=1, logits_to_keep=1)
    if out.aux_loss is None:
        return out.loss, out.loss
    weight = aux_weight * sum(example.trained for example in examples)
    return out.token_loss, out.token_loss + weight * out.aux_loss


def held_out_loss(
    model: nn.Module,
    examples: Sequence[Example],
    device: torch.device,
    batch_size: int,
    comm: Communicator,
) -> float:
    """Return the mean loss over all labelled tokens, in eval mode."""
    with evaluating(model):
        batches = own_batches(examples, batch_size, comm)
        total = sum(float(summed_losses(model, batch, device, True)[0]) for batch in batches)
    return all_sum(comm, total)[0] / sum(example.trained for example in examples)


def _packed(rows: Sequence[Example]) -> dict[str, Tensor]:
    columns = {"input_ids": [e.ids for e in rows], "labels": [e.labels for e in rows]}
    if len(rows) > 1:
        columns["position_ids"] = [np.arange(len(e.ids), dtype=np.int32) for e in rows]
    return {name: torch.from_numpy(np.concatenate(parts))[None] for name, parts in columns.items()}


def _padded(rows: Sequence[Example], masked: bool) -> dict[str, Tensor]:
    """Pad on the right. No real token attends to a pad there, so only routers need a mask."""
    ids, labels = zip(*(map(torch.from_numpy, (e.ids, e.labels)) for e in rows), strict=True)
    columns = {"input_ids": (ids, 0), "labels": (labels, IGNORED_LABEL)}
    if masked:
        columns["attention_mask"] = tuple(map(torch.ones_like, ids)), 0
    return {name: pad_sequence([*parts], True, pad) for name, (parts, pad) in columns.items()}
