"""The log-probabilities that the model gave to each pair's answers before training.

No second model is held. An adapter's starting values are small, so they are kept and swapped in
when a pair first comes up. Without an adapter, the pairs of all steps are scored before the first.
Either way each pair is scored once, and the scores are part of the training state.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from boostr.errors import CheckpointError
from boostr.interrupts import interrupt_deferred
from boostr.models.modes import evaluating
from boostr.training.communicators import Communicator
from boostr.training.examples import Example
from boostr.training.objectives import Batch
from boostr.training.state import State

_KEYS, _SCORES, _START = "keys", "log_probs", "start/"  # in the state


class Reference:
    """Remembers the scores [2] of each pair, which `score` computes for a micro-batch.

    Kernels round differently in training and in evaluation. So that the first margins are exactly
    0, a pair is scored as the trained model will score it: in the same mode and micro-batch.
    """

    def __init__(
        self, state: State, score: Callable[[Batch], Tensor], comm: Communicator, swaps: bool
    ) -> None:
        self._state, self._score, self._comm, self._swaps = state, score, comm, swaps
        kept, weights = state.kept, state.weights
        if not state.losses:
            kept[_KEYS] = torch.zeros(0, dtype=torch.int64, device="cpu")
            kept[_SCORES] = torch.zeros(0, 2, dtype=torch.float64, device="cpu")
            for name, shard in weights.masters.items() if swaps else ():
                kept[_START + name] = weights.gather(name, shard).to("cpu", copy=True)
        started = weights.trained.items() if swaps else ()
        shapes = {_START + name: weights.whole_shape(name, p) for name, p in started}
        count = kept[_KEYS].numel() if _KEYS in kept else 0
        if {n: t.shape for n, t in kept.items()} != {
            _KEYS: (count,),
            _SCORES: (count, 2),
            **shapes,
        }:
            raise CheckpointError("cannot resume: the saved run holds no reference for this model")
        self._rows = {key: row for row, key in enumerate(kept[_KEYS].tolist())}

    def scores(self, pairs: Batch, training: bool) -> Tensor:
        """Return [pairs, 2], for pairs that were added."""
        return self._state.kept[_SCORES][[self._rows[_key(pair, training)] for pair in pairs]]

    def add(self, batch: Batch, passes: Sequence[Batch], training: bool) -> None:
        """Score any new pairs in `batch`, of which this rank runs the micro-batches `passes`."""
        keys = [_key(pair, training) for pair in batch]
        if not (new := [key for key in dict.fromkeys(keys) if key not in self._rows]):
            return
        if self._state.losses and not self._swaps:
            raise CheckpointError(
                "cannot resume on pairs that the saved run never scored: its reference was the "
                "model before training. Keep that run's steps and eval_data, or start a new run "
                "from its weights"
            )
        # For each new pair: its two scores, and 1 to count how often it was scored.
        sums = torch.zeros(len(new), 3, dtype=torch.float64, device="cpu")
        rows = {key: row for row, key in enumerate(new)}
        with self._as_at_start(), self._mode(training):
            for pairs in passes:
                for pair, scores in zip(pairs, self._score(pairs).detach().cpu(), strict=True):
                    if (row := rows.get(_key(pair, training))) is not None:
                        sums[row, :2], sums[row, 2] = scores, 1
        self._comm.all_reduce(sums := sums.to(self._comm.device))()
        kept, sums = self._state.kept, sums.cpu()
        with interrupt_deferred():
            self._rows |= {key: row for row, key in enumerate(new, len(kept[_KEYS]))}
            kept[_KEYS] = torch.cat([kept[_KEYS], kept[_KEYS].new_tensor(new)])
            kept[_SCORES] = torch.cat([kept[_SCORES], sums[:, :2] / sums[:, 2:]])

    @contextmanager
    def _as_at_start(self) -> Iterator[None]:
        if not self._state.losses:
            yield
            return
        weights, kept = self._state.weights, self._state.kept
        trained = {name: master.clone() for name, master in weights.masters.items()}
        try:
            self._load({name: weights.own_shard(name, kept[_START + name]) for name in trained})
            yield
        finally:
            self._load(trained)

    def _load(self, values: dict[str, Tensor]) -> None:
        with interrupt_deferred():
            for name, master in self._state.weights.masters.items():
                master.copy_(values[name])
            self._state.weights.refresh()

    @contextmanager
    def _mode(self, training: bool) -> Iterator[None]:
        """For training, keep gradients on so that its kernels run, but save nothing for them."""
        model = self._state.weights.model
        with ExitStack() as stack:
            if training:
                stack.enter_context(torch.enable_grad())
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_discard, _discard))
                # The head would compute its input's gradient along with the loss.
                norm = model.get_submodule("norm")
                stack.enter_context(norm.register_forward_hook(lambda _, __, out: out.detach()))
            else:
                stack.enter_context(evaluating(model))
            yield


def _key(pair: Example, training: bool) -> int:
    content = pair.ids.tobytes(), pair.labels.tobytes(), bytes([training])
    return int.from_bytes(hashlib.sha256(b"".join(content)).digest()[:8], signed=True)


def _discard(_: object) -> Tensor:
    return torch.empty(0)
