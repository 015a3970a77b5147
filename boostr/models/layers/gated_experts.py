"""Qwen's mixture of experts, whose shared expert has a gate."""

from typing import cast

from torch import Tensor, nn

from boostr.models.layers.experts import MixtureOfExperts, Router
from boostr.models.layers.linear import Linear
from boostr.models.parallel import Plan
from boostr.models.step import Step


class GatedSharedMixture(MixtureOfExperts):
    """A `MixtureOfExperts` plus an MLP for every token, which a learned sigmoid weighs."""

    def __init__(self, gate: Router, experts: nn.Module, shared_expert: nn.Module) -> None:
        super().__init__(gate, experts)
        self.shared_expert = shared_expert
        self.shared_expert_gate = Linear(gate.weight.shape[1], 1, bias=False)

    def split_plan(self, plan: Plan) -> None:
        plan.include("experts", "shared_expert")

    def forward(self, x: Tensor, step: Step) -> Tensor:
        shared = self.shared_expert(x) * self.shared_expert_gate(x).sigmoid()
        return cast(Tensor, super().forward(x, step) + shared)
