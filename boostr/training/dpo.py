"""Direct preference optimisation (Rafailov et al., 2023)."""

from collections.abc import Iterable, Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from boostr.errors import DataError
from boostr.lora.surgery import trains_adapter
from boostr.models import Decoder
from boostr.models.output import Output
from boostr.models.overrides import may_pack, users_code
from boostr.progress import tracked
from boostr.runtime import ranks
from boostr.training import packing
from boostr.training.communicators import Communicator
from boostr.training.examples import Example, PreferencePair
from boostr.training.objectives import Batch, Objective, Sums
from boostr.training.options import Options
from boostr.training.reference import Reference
from boostr.training.state import State

_BETA = 0.1
_QUIET = "boostr.", "torch.distributed."  # where a layer is random only if it has a rate to say so


def objective_for(
    model: Decoder, first: Example, held_out: Batch, options: Options, comm: Communicator
) -> Objective:
    """Return the objective for data that starts with the example `first`."""
    are_pairs = isinstance(first, PreferencePair)
    if held_out and isinstance(held_out[0], PreferencePair) != are_pairs:
        has, lacks = ("the data", "eval_data") if are_pairs else ("eval_data", "the data")
        raise DataError(f"{has} has chosen and rejected, but {lacks} has not; give the same kind")
    if options.beta is not None and not are_pairs:
        raise ValueError("beta is for preferences, but the rows have no chosen and rejected")
    return (DPO if are_pairs else Objective)(model, options, comm)


class DPO(Objective):
    """The mean over pairs of -log sigmoid(the chosen answer's reward - the rejected one's).

    A reward is beta times the gain in the answer's log-probability since the run began.
    """

    adapter_lr, full_lr = 2e-5, 1e-6
    metrics = "loss", "reward_accuracy", "reward_margin", "chosen_reward", "rejected_reward"

    def __init__(self, model: Decoder, options: Options, comm: Communicator) -> None:
        super().__init__(model, options, comm)
        self._beta = options.beta or _BETA
        self._is_adapter = trains_adapter(model)
        self._shares_prompts = options.packing and not users_code(model)

    def settings(self) -> dict[str, Any]:
        return {"objective": "DPO", "beta": self._beta}

    def count(self, example: Example) -> int:
        return 1

    def tokens(self, example: Example) -> int:
        repeated = 0 if self._shares_prompts else cast(PreferencePair, example).shared
        return len(example.ids) + repeated

    def begin(self, state: State, batches: Iterable[Batch], held_out: Batch) -> None:
        self._model, device = state.weights.model, state.weights.device

        def score(pairs: Batch) -> Tensor:
            return self._read(self._model, pairs, device)[0]

        self._reference = Reference(state, score, self._comm, swaps=self._is_adapter)
        if not self._is_adapter:
            self.prepare(held_out, self.passes(held_out), training=False)
            shown = self._options.progress if ranks.rank() == 0 else False
            for batch in tracked(list(batches), "scoring the pairs before training", shown):
                self.prepare(batch, self.passes(batch))

    def prepare(self, batch: Batch, passes: Sequence[Batch], training: bool = True) -> None:
        _turn_off_dropout(self._model)
        self._reference.add(batch, passes, training)

    def summed(
        self, model: nn.Module, examples: Batch, device: torch.device
    ) -> tuple[Tensor, Sums]:
        scores, out = self._read(model, examples, device)
        before = self._reference.scores(examples, torch.is_grad_enabled()).to(device)
        chosen, rejected = (self._beta * (scores - before)).unbind(1)
        margins = chosen - rejected
        terms = torch.stack([-F.logsigmoid(margins), margins > 0, margins, chosen, rejected]).sum(1)
        loss = terms[0].float()
        if self.aux_weight and out.aux_loss is not None:
            loss = loss + self.aux_weight * len(examples) * out.aux_loss
        return loss, dict(zip(self.metrics, terms.tolist(), strict=True))

    def _read(self, model: nn.Module, pairs: Batch, device: torch.device) -> tuple[Tensor, Output]:
        return _read(model, pairs, device, self._options.packing, masked=self.aux_weight > 0)


def pair_log_probs(model: nn.Module, pairs: Batch, device: torch.device) -> Tensor:
    """Return [pairs, 2]: the log-probabilities of each pair's chosen and rejected answers."""
    return _read(model, pairs, device, packs=True, masked=False)[0]


def _read(
    model: nn.Module, pairs: Batch, device: torch.device, packs: bool, masked: bool
) -> tuple[Tensor, Output]:
    """Run both sequences of each pair in one pass. Return their log-probabilities in fp64."""
    sides = [side for pair in pairs for side in cast(PreferencePair, pair).sides()]
    packs = packs and may_pack(model)
    inputs = packing.model_inputs(sides, device, packs, masked)
    out: Output = model(**inputs, logits_to_keep=1, per_token=True, share_prefixes=True)
    losses = cast(Tensor, out.token_losses).double()
    if not sides:  # this rank has no pair, but its backward pass must still reach every layer
        return losses[:0, :2], out
    each = losses[0].split([len(side.ids) for side in sides]) if packs else losses
    return -torch.stack([own.sum() for own in each]).view(-1, 2), out


def _turn_off_dropout(model: nn.Module) -> None:
    """Its noise would count as reward. Other layers stay in training mode."""
    for module in model.train().modules():
        is_noisy = any(vars(module).get(name) for name in ("dropout", "jitter"))
        if is_noisy or not type(module).__module__.startswith(_QUIET):
            module.training = False
