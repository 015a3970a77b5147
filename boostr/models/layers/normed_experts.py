"""Gemma 4's mixture of experts, where the router and the experts each normalise the input."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from boostr import ops
from boostr.models.layers.experts import MixtureOfExperts, Router
from boostr.models.step import Step


class NormedRouter(Router):
    """A `Router` with an RMSNorm of its own, and a learned factor on each expert's weight."""

    def __init__(self, dim: int, experts: int, top_k: int, eps: float) -> None:
        super().__init__(dim, experts, top_k)
        self.scale = nn.Parameter(torch.ones(dim))
        self.per_expert_scale = nn.Parameter(torch.ones(experts))
        self.eps = eps

    def initialize_weights(self, std: float) -> None:
        super().initialize_weights(std)
        self.scale.fill_(1)
        self.per_expert_scale.fill_(1)

    def _logits(self, x: Tensor) -> Tensor:
        return super()._logits(ops.rms_norm(x, self.scale, self.eps) * x.shape[-1] ** -0.5)

    def forward(self, x: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        weights, experts = super().forward(x, step)
        return weights * F.embedding(experts, self.per_expert_scale[:, None])[..., 0], experts


class NormedMixture(MixtureOfExperts):
    """A `MixtureOfExperts` whose `norm` is for the experts' input, and not for the router's."""

    def __init__(self, gate: Router, experts: nn.Module, norm: nn.Module) -> None:
        super().__init__(gate, experts)
        self.norm = norm

    def _run_experts(self, x: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        return super()._run_experts(self.norm(x), weights, chosen)
