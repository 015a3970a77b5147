"""GPTQ (Frantar et al., 2022): quantises a weight [N, K] to minimise the error in its outputs.

This version rounds the most active group of columns first, and searches for each group's scales
only on reaching it, when its values have absorbed the earlier groups' errors. It aims partly at the
float model's outputs, which cancels some of the error that earlier quantised blocks have made.
"""

import itertools

import torch
from torch import Tensor

from boostr import ops
from boostr.ops import integer
from boostr.quant.schemes import inverse_of
from boostr.quant.search import Scales
from boostr.quant.weights import QuantizedWeight

# The fraction of the earlier blocks' error that each projection tries to cancel. All of a block's
# projections see that error, so at 1 they overshoot together and ruin the model.
_CORRECTION = 1 / 3
_DAMPING = 0.1, 0.5  # with endless text, and what each input feature per token adds to that
_PANEL = 512  # rows of the Hessian in one matmul
_BAND = 1 << 24  # weights that are rounded together


class Statistics:
    """Sums over the inputs x [K] of some projections, in the quantised model.

    `hessian` [K, K] sums x x', in its lower triangle. A weight's entry in `drifts` [K, N] sums x
    times the amount by which its outputs fall short of those in the float model.
    """

    def __init__(self, width: int, device: torch.device) -> None:
        self.hessian = torch.zeros(width, width, dtype=torch.float32, device=device)
        self.drifts: dict[Tensor, Tensor] = {}
        self.tokens = 0

    def add(
        self, x: Tensor, exact: Tensor | None = None, shortfalls: dict[Tensor, Tensor] | None = None
    ) -> None:
        """Add tokens, given also their `exact` inputs in the float model.

        Each is normalised, so that the few with huge activations in either model do not dominate.
        """
        dtype, x = x.dtype, x.flatten(0, -2).float()
        sizes = x.norm(dim=1, keepdim=True)
        if exact is not None:
            sizes = sizes.maximum(exact.flatten(0, -2).float().norm(dim=1, keepdim=True))
        factors = inverse_of(sizes.masked_fill(sizes < 1e-30, 0))
        x, self.tokens = x * factors, self.tokens + len(x)
        for start in range(0, x.shape[1], _PANEL):
            end = start + _PANEL
            self.hessian[start:end, :end].addmm_(x[:, start:end].T, x[:, :end])
        columns = x.to(dtype).T.contiguous()  # a drift needs no more precision than the model has
        for weight, shortfall in (shortfalls or {}).items():
            if weight not in self.drifts:
                self.drifts[weight] = x.new_zeros(weight.T.shape)
            scaled = (shortfall.flatten(0, -2) * factors).to(dtype)
            self.drifts[weight] += ops.linear(columns, scaled.T.contiguous())


class Solver:
    """Rounds weights that have these inputs, and whose scales each cover `span` columns.

    If the Hessian is L L', errors E cost |E L|^2. Column j of E L depends only on columns j and
    later of E, so going backwards, each column can be rounded to cancel the later ones' errors.
    """

    def __init__(self, inputs: Statistics, span: int) -> None:
        power = inputs.hessian.diagonal()
        if not all(sums.sum().isfinite() for sums in (power, *inputs.drifts.values())):
            raise ValueError("the model's activations are not finite on the calibration text")
        groups = sorted(enumerate(power.cpu().split(span)), key=lambda own: float(own[1].mean()))
        order = [group * span + own.argsort(stable=True) for group, own in groups]
        self.order = torch.cat(order).to(power.device)  # the most active column is last
        self.groups = [group for group, _ in groups]
        self.starts = [0, *itertools.accumulate(map(len, order))]

        hessian = inputs.hessian.tril(-1)
        hessian = (hessian + hessian.T)[self.order].index_select(1, self.order)
        # Most of the correlations in a short text are chance, and fitting them does harm on other
        # text. So the fewer the tokens, the more the diagonal is strengthened.
        damping = _DAMPING[0] + _DAMPING[1] * len(power) / max(inputs.tokens, 1)
        damped = power + damping * (2 * power + power.mean()) if power.any() else power + 1
        hessian.diagonal().copy_(damped[self.order])
        factor = torch.linalg.cholesky(hessian)
        self.costs = factor.diagonal().square()
        self.feedback = factor.div_(factor.diagonal().clone())

    def fill(self, weight: QuantizedWeight, floats: Tensor, drift: Tensor | None = None) -> None:
        for rows in integer.bands(floats.shape, _BAND):
            columns = floats[rows].T.contiguous().float()
            found, columns = Scales(columns, weight.scheme), columns[self.order]
            targets = columns.clone()
            if drift is not None:
                pull = drift[self.order, rows]
                pull = torch.linalg.solve_triangular(
                    self.feedback, pull, upper=False, unitriangular=True
                )
                targets.addcdiv_(pull, self.costs[:, None], value=_CORRECTION)
            self._round(columns, targets, found, range(len(self.groups)))
            weight.set_rows(rows, targets[self.order.argsort()].T, *found.stored())

    def _round(self, columns: Tensor, targets: Tensor, found: Scales, part: range) -> None:
        """Round some groups. In place, their `targets` become levels and their `columns` errors."""
        start, end = self.starts[part.start], self.starts[part.stop]
        if half := len(part) // 2:  # halving passes nearly all the errors on in large matmuls
            middle = self.starts[part[half]]
            self._round(columns, targets, found, part[half:])
            feedback = self.feedback[middle:end, start:middle]
            targets[start:middle].addmm_(feedback.T, columns[middle:end])
            self._round(columns, targets, found, part[:half])
            return
        found.search(group := self.groups[part.start], targets[start:end], self.costs[start:end])
        scales, offsets = found.scales[group], found.offsets[group]
        inverse = inverse_of(scales)
        targets[start:end] += offsets
        columns[start:end] += offsets
        for j in reversed(range(start, end)):
            target = targets[j].addmv_(columns[j + 1 : end].T, self.feedback[j + 1 : end, j])
            columns[j].addcmul_(found.scheme.nearest_(target.mul_(inverse)), scales, value=-1)
