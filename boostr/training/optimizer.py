"""AdamW with loss scaling, and the schedule of its learning rate."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from boostr import ops
from boostr.training.options import Options
from boostr.training.weights import Weights

_FIRST_SCALE = 1024.0  # low enough that the first steps, which are few, do not overflow
_GROWTH_INTERVAL = 200


class Optimizer:
    def __init__(self, weights: Weights, options: Options, precision: str) -> None:
        self._weights, self._options = weights, options
        self._scales = precision in ("fp16", "fp8")
        self.means = {name: torch.zeros_like(master) for name, master in weights.masters.items()}
        self.squares = {name: torch.zeros_like(master) for name, master in weights.masters.items()}
        self.updates = 0  # steps that were not skipped
        self.loss_scale, self.growth_tracker = _FIRST_SCALE if self._scales else 1.0, 0

    def step(self, grads: list[Tensor], found_inf: bool, lr: float) -> None:
        """An overflow changes nothing but the loss scale."""
        if self._scales:
            self.loss_scale, self.growth_tracker = ops.dynamic_loss_scale_update(
                found_inf, self.loss_scale, self.growth_tracker, _GROWTH_INTERVAL, 0.5
            )
        if found_inf:
            return
        tensors = self._weights.masters.values(), grads, self.means.values(), self.squares.values()
        groups = [group for group in zip(*tensors, strict=True) if group[0].numel()]
        for decays in True, False:  # matrices decay; norms, biases and Mamba2's rates do not
            if chosen := [group for group in groups if (group[0].dim() > 1) == decays]:
                self._adamw(chosen, lr, self._options.weight_decay * decays)
        self.updates += 1
        self._weights.refresh()

    def _adamw(self, groups: Sequence[tuple[Tensor, ...]], lr: float, decay: float) -> None:
        masters, grads, means, squares = map(list, zip(*groups, strict=True))
        counts = masters[0].new_full((len(masters),), self.updates, dtype=torch.float32)
        adamw(
            masters, grads, means, squares, [], list(counts), fused=True, amsgrad=False,
            beta1=0.9, beta2=0.999, lr=lr, weight_decay=decay, eps=1e-8, maximize=False,
        )  # fmt: skip


def learning_rate(peak: float, done: int, steps: int, warmup: int | None) -> float:
    """For the step after `done`: a straight rise to the peak, then a cosine towards 0."""
    warmup = steps // 20 if warmup is None else warmup
    if done < warmup:
        return peak * (done + 1) / (warmup + 1)
    return peak * (1 + math.cos(math.pi * (done - warmup) / (steps - warmup))) / 2
