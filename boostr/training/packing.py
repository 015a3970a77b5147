"""Makes model inputs of examples, and takes their loss."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from boostr.labels import IGNORED_LABEL
from boostr.models.modes import evaluating
from boostr.models.overrides import may_pack
from boostr.training.communicators import Communicator, all_sum
from boostr.training.examples import Example

# For a rank with no examples of its own, which must still take part in the others' collectives.
_FILLER = Example(np.zeros(2, np.int32), np.full(2, IGNORED_LABEL, np.int32))


def own_batches(examples: Sequence[Example], size: int, comm: Communicator) -> list[list[Example]]:
    """This rank's share of the examples. Every rank gets as many batches, though some be empty."""
    starts = range(comm.rank * size, len(examples) + comm.rank * size, size * comm.world_size)
    return [list(examples[start : start + size]) for start in starts]


def summed_losses(
    model: nn.Module,
    examples: Sequence[Example],
    device: torch.device,
    packing: bool,
    balancing: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Over their labelled tokens; and that with `balancing` times the routers' loss for each."""
    rows = examples or [_FILLER]
    inputs = _packed(rows) if packing and may_pack(model) else _padded(rows, masked=balancing > 0)
    given = {name: torch.from_numpy(ids).to(device, torch.int64) for name, ids in inputs}
    out = model(**given, num_items_in_batch=1, logits_to_keep=1)
    if out.aux_loss is None:
        return out.loss, out.loss
    weight = balancing * sum(example.trained for example in examples)
    return out.token_loss, out.token_loss + weight * out.aux_loss


def held_out_loss(
    model: nn.Module,
    examples: Sequence[Example],
    device: torch.device,
    batch_size: int,
    comm: Communicator,
) -> float:
    """The mean over all labelled tokens, in eval mode."""
    with evaluating(model):
        batches = own_batches(examples, batch_size, comm)
        total = sum(float(summed_losses(model, batch, device, True)[0]) for batch in batches)
    return all_sum(comm, total)[0] / sum(example.trained for example in examples)


def _packed(examples: Sequence[Example]) -> Iterator[tuple[str, Any]]:
    yield "input_ids", np.concatenate([example.ids for example in examples])[None]
    yield "labels", np.concatenate([example.labels for example in examples])[None]
    if len(examples) > 1:
        yield "position_ids", np.concatenate([np.arange(len(e.ids)) for e in examples])[None]


def _padded(examples: Sequence[Example], masked: bool) -> Iterator[tuple[str, Any]]:
    """On the right, where no real token sees a pad, so only the routers' loss needs a mask."""
    longest = max(len(example.ids) for example in examples)
    if masked:
        yield "attention_mask", np.stack([np.arange(longest) < len(e.ids) for e in examples])
    for name, rows, pad in (
        ("input_ids", [example.ids for example in examples], 0),
        ("labels", [example.labels for example in examples], IGNORED_LABEL),
    ):
        yield name, np.stack([np.pad(r, (0, longest - len(r)), constant_values=pad) for r in rows])
