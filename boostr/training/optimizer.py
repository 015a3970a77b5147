"""AdamW with dynamic loss scaling."""

from collections.abc import Mapping
from itertools import compress

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from boostr import ops
from boostr.training.weights import Weights

_INITIAL_SCALE = 1024.0  # low, since a short run cannot afford to skip its first steps
_GROWTH_INTERVAL = 200


class Optimizer:
    """Updates the fp32 master weights. Only matrices decay: not norms, biases or Mamba2's rates.

    The parameters named in `factors` get that multiple of the learning rate, and do not decay.
    """

    def __init__(
        self, weights: Weights, weight_decay: float, precision: str, factors: Mapping[str, float]
    ) -> None:
        self._weights = weights
        self._rules = [  # each parameter's multiple of the learning rate, and its decay
            (factors[name], 0.0) if name in factors else (1.0, weight_decay * (master.dim() > 1))
            for name, master in weights.masters.items()
        ]
        self._scales_loss = precision in ("fp16", "fp8")
        self.exp_avg = {name: torch.zeros_like(t) for name, t in weights.masters.items()}
        self.exp_avg_sq = {name: torch.zeros_like(t) for name, t in weights.masters.items()}
        self.updates = 0  # the number of steps that were not skipped
        self.loss_scale, self.growth_tracker = _INITIAL_SCALE if self._scales_loss else 1.0, 0

    def step(self, grads: list[Tensor], found_inf: bool, lr: float) -> None:
        """Update the weights. If the gradients overflowed, only the loss scale changes."""
        if self._scales_loss:
            self.loss_scale, self.growth_tracker = ops.dynamic_loss_scale_update(
                found_inf, self.loss_scale, self.growth_tracker, _GROWTH_INTERVAL, 0.5
            )
        if found_inf:
            return
        masters = self._weights.masters.values()
        rows = [*zip(masters, grads, self.exp_avg.values(), self.exp_avg_sq.values(), strict=True)]
        for factor, decay in dict.fromkeys(self._rules):
            alike = compress(rows, (rule == (factor, decay) for rule in self._rules))
            if group := [row for row in alike if row[0].numel()]:
                params, own_grads, exp_avg, exp_avg_sq = map(list, zip(*group, strict=True))
                steps = params[0].new_full((len(params),), self.updates, dtype=torch.float32)
                adamw(
                    params, own_grads, exp_avg, exp_avg_sq, [], list(steps), lr=lr * factor,
                    fused=True, weight_decay=decay, beta1=0.9, beta2=0.999, eps=1e-8,
                    amsgrad=False, maximize=False,
                )  # fmt: skip
        self.updates += 1
        self._weights.copies.equalize(self._weights.masters)
        self._weights.refresh()
