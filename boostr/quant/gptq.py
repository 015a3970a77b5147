"""GPTQ (Frantar et al., 2022): quantises a weight [N, K] to minimise the error in its outputs.

This version uses activation ordering and static groups. It first corrects the weight towards the
float model's outputs, which cancels part of the error that earlier quantised blocks have made.
"""

import torch
from torch import Tensor

from boostr.quant.schemes import Scheme, inverse_of

_DAMPING = 0.03  # a fraction of the Hessian's mean diagonal, which guards against overfitting
# The fraction of the earlier blocks' error that each projection tries to cancel. All of a block's
# projections see that error, so at 1 they overshoot together and ruin the model.
_CORRECTION = 1 / 3

_SCALE_FACTORS = [1.1 - step / 40 for step in range(13)]  # tried on each group's scale
_BATCH = 128  # columns whose errors are propagated to the rest in one matmul


class Statistics:
    """Sums [K, K] over a projection's inputs x in the quantised model.

    `hessian` sums x x', and `drift` sums (the float model's input - x) x'.
    """

    def __init__(self, width: int, device: torch.device) -> None:
        self.hessian, self.drift = torch.zeros(2, width, width, dtype=torch.float32, device=device)

    def add(self, rounded: Tensor, exact: Tensor) -> None:
        """Add tokens, normalised so that the few with huge activations do not dominate."""
        x, exact = (tensor.flatten(0, -2).float() for tensor in (rounded, exact))
        sizes = x.norm(dim=1, keepdim=True).maximum(exact.norm(dim=1, keepdim=True))
        factors = inverse_of(sizes.masked_fill(sizes < 1e-30, 0))
        x, error = x * factors, (exact - x) * factors
        self.hessian.addmm_(x.T, x)
        self.drift.addmm_(error.T, x)


def quantize(weight: Tensor, inputs: Statistics, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """Return the codes [N, K], unpacked, and the scales [N, groups]."""
    if not (inputs.hessian.isfinite().all() and inputs.drift.isfinite().all()):
        raise ValueError("the model's activations are not finite on the calibration text")
    power = inputs.hessian.diagonal()
    order = power.argsort(stable=True)  # the most active column is last, and is rounded first
    back, hessian = order.argsort(), inputs.hessian[order][:, order]
    hessian.diagonal().add_(_DAMPING * power.mean() if power.any() else 1)
    factor = torch.linalg.cholesky(hessian)

    weight = weight.float()
    correction = torch.cholesky_solve((weight @ inputs.drift).T[order], factor)
    columns = weight.T[order] + _CORRECTION * correction
    scales = _best_scales(columns[back].T.contiguous(), factor.diagonal().square()[back], scheme)
    steps = scales.T[order // scheme.block(weight.shape)[1]]
    return _round_columns(columns, steps, factor / factor.diagonal(), scheme)[back].T, scales


def _round_columns(columns: Tensor, steps: Tensor, feedback: Tensor, scheme: Scheme) -> Tensor:
    """Return the codes of columns [K, N], whose scales are `steps`.

    If the Hessian is L L', errors E cost |E L|^2. Column j of E L depends only on columns j and
    later of E, so going backwards, each column can be rounded to cancel the later ones' errors.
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
    """Search for the scales with the least squared error, weighting the columns by `costs` [K]."""
    groups, costs = scheme.grouped(weight), scheme.grouped(costs[None])
    best = plain = scheme.scales_for(groups)
    least = torch.full_like(best, torch.inf)
    for factor in _SCALE_FACTORS:
        scales = (plain * factor).to(scheme.scale_dtype).float()
        errors = scheme.nearest_(groups * inverse_of(scales)).mul_(scales).sub_(groups)
        cost = errors.square_().mul_(costs).sum(-1, keepdim=True)
        best, least = torch.where(cost < least, scales, best), least.minimum(cost)
    return best[..., 0]
