"""Rounds a weight [N, K] so that its outputs, not its values, stay near the float ones.

This is GPTQ (Frantar et al., 2022) with activation ordering and fixed groups. It first aims the
weight at the float model's outputs, which undoes part of the error that earlier blocks have made.
"""

import torch
from torch import Tensor

from boostr.quant.schemes import Scheme, inverse_of

_DAMPING = 0.03  # of the moments' mean diagonal; it guards against fitting the text too closely
# The share of the earlier error that each projection tries to undo. A block's projections all see
# that error, and follow one another, so at 1 they overshoot together and the model falls apart.
_CORRECTION = 1 / 3

_SCALE_FACTORS = [1.1 - step / 40 for step in range(13)]
_BATCH = 128  # columns whose errors reach the others in one product


class Inputs:
    """Sums [K, K] over the tokens that a projection has read."""

    def __init__(self, width: int, device: torch.device) -> None:
        # Of x x' for the rounded model's x, and of (the float model's x - x) x'.
        self.moments, self.drift = torch.zeros(2, width, width, dtype=torch.float32, device=device)

    def add(self, rounded: Tensor, exact: Tensor) -> None:
        """Tokens count alike. A few are thousands of times the size of the rest, sometimes in only
        one of the two models, and would else decide everything.
        """
        x, exact = (tensor.flatten(0, -2).float() for tensor in (rounded, exact))
        sizes = x.norm(dim=1, keepdim=True).maximum(exact.norm(dim=1, keepdim=True))
        factors = inverse_of(sizes.masked_fill(sizes < 1e-30, 0))
        x, error = x * factors, (exact - x) * factors
        self.moments.addmm_(x.T, x)
        self.drift.addmm_(error.T, x)


def rounded(weight: Tensor, inputs: Inputs, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """Codes [N, K] as plain numbers, and scales [N, groups]."""
    if not (inputs.moments.isfinite().all() and inputs.drift.isfinite().all()):
        raise ValueError("the model's activations are not finite on the calibration text")
    power = inputs.moments.diagonal()
    order = power.argsort(stable=True)  # the last is rounded first
    back, moments = order.argsort(), inputs.moments[order][:, order]
    moments.diagonal().add_(_DAMPING * power.mean() if power.any() else 1)
    factor = torch.linalg.cholesky(moments)

    weight = weight.float()
    correction = torch.cholesky_solve((weight @ inputs.drift).T[order], factor)
    columns = weight.T[order] + _CORRECTION * correction
    scales = _best_scales(columns[back].T.contiguous(), factor.diagonal().square()[back], scheme)
    steps = scales.T[order // scheme.block(weight.shape)[1]]
    return _fed_back(columns, steps, factor / factor.diagonal(), scheme)[back].T, scales


def _fed_back(columns: Tensor, steps: Tensor, feedback: Tensor, scheme: Scheme) -> Tensor:
    """The codes of columns [K, N], whose scales are `steps`.

    With moments L L', errors E cost |E L|^2. Column j of E L holds only columns j and later of E,
    so going backwards, each can be rounded to cancel what the later ones have left in it.
    """
    targets, inverse = columns.clone(), inverse_of(steps)
    errors, codes = torch.empty_like(columns), torch.empty_like(columns)
    for end in range(len(columns), 0, -_BATCH):
        start = max(end - _BATCH, 0)
        for j in reversed(range(start, end)):
            target = targets[j].addmv_(errors[j + 1 : end].T, feedback[j + 1 : end, j])
            scheme.nearest_(torch.mul(target, inverse[j], out=codes[j]))
            torch.addcmul(columns[j], codes[j], steps[j], value=-1, out=errors[j])
        targets[:start].addmm_(feedback[start:end, :start].T, errors[start:end])
    return codes


def _best_scales(weight: Tensor, costs: Tensor, scheme: Scheme) -> Tensor:
    """`costs` [K] are those of a squared error in each column, once it has been fed back."""
    groups, costs = scheme.grouped(weight), scheme.grouped(costs[None])
    best = plain = scheme.scales_for(groups)
    least = torch.full_like(best, torch.inf)
    for factor in _SCALE_FACTORS:
        scales = (plain * factor).to(scheme.scale_dtype).float()
        errors = scheme.nearest_(groups * inverse_of(scales)).mul_(scales).sub_(groups)
        cost = errors.square_().mul_(costs).sum(-1, keepdim=True)
        best, least = torch.where(cost < least, scales, best), least.minimum(cost)
    return best[..., 0]
