"""What a run minimises. The loop knows only this interface."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from boostr.models import Decoder
from boostr.models.layers import Router
from boostr.models.modes import evaluating
from boostr.training import packing
from boostr.training.communicators import Communicator, all_sum
from boostr.training.examples import Example
from boostr.training.options import Options
from boostr.training.state import State

Batch = Sequence[Example]
Sums = dict[str, float]  # the "loss" and any other metrics, each summed over a micro-batch


class Objective:
    """The cross-entropy of the labelled tokens. A subclass defines another loss."""

    adapter_lr, full_lr = 2e-4, 2e-5  # the default peak learning rates
    metrics: tuple[str, ...] = ("loss",)  # what `summed` reports

    def __init__(self, model: Decoder, options: Options, comm: Communicator) -> None:
        self._options, self._comm = options, comm
        routers = (module for module in model.modules() if isinstance(module, Router))
        trains_routers = any(router.weight.requires_grad for router in routers)
        self.aux_weight = model.config.router_loss[0] if trains_routers else 0.0
        # Cuts a step's examples into this rank's micro-batches. A run may replace it.
        self.passes: Callable[[Batch], list[list[Example]]]
        self.passes = partial(packing.own_batches, size=options.batch_size, comm=comm)

    def settings(self) -> dict[str, Any]:
        """Return the objective's own settings, which a resumed run must share."""
        return {"objective": "cross-entropy"}

    def count(self, example: Example) -> int:
        """Return how many terms an example adds to the mean: here, its labelled tokens."""
        return example.trained

    def tokens(self, example: Example) -> int:
        """Return how many tokens the model reads for an example."""
        return len(example.ids)

    def begin(self, state: State, batches: Iterable[Batch], held_out: Batch) -> None:
        """Prepare for the remaining `batches`, once `state` is restored. They are read lazily."""

    def prepare(self, batch: Batch, passes: Sequence[Batch], training: bool = True) -> None:
        """Prepare for a step or an evaluation on `batch`, of which this rank runs `passes`."""

    def summed(
        self, model: nn.Module, examples: Batch, device: torch.device
    ) -> tuple[Tensor, Sums]:
        """Return a micro-batch's summed loss to differentiate, and its sums to report."""
        packs = self._options.packing or not torch.is_grad_enabled()
        aux_weight = self.aux_weight * torch.is_grad_enabled()
        loss, with_aux = packing.summed_losses(model, examples, device, packs, aux_weight)
        return with_aux, {"loss": loss.item()}

    def means(self, sums: Sequence[Sums], batch: Batch) -> dict[str, float]:
        """Turn the sums of this rank's micro-batches into means over all ranks' `batch`."""
        totals = all_sum(self._comm, *(sum(one[name] for one in sums) for name in self.metrics))
        count = sum(map(self.count, batch))
        return {name: total / count for name, total in zip(self.metrics, totals, strict=True)}

    def held_out(self, model: nn.Module, examples: Batch, device: torch.device) -> dict[str, float]:
        """Return the mean "loss" and the other metrics, in eval mode."""
        self.prepare(examples, passes := self.passes(examples), training=False)
        with evaluating(model):
            return self.means([self.summed(model, b, device)[1] for b in passes], examples)
