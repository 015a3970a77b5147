"""Mixtures of experts. Shapes: T tokens, E experts, J experts chosen for each token."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from boostr import ops
from boostr.models.parallel import Plan
from boostr.models.reader import Reader
from boostr.models.step import Step
from boostr.ops.arguments import wide_dtype


class Router(nn.Module):
    """Picks `top_k` experts for each token [T, dim], and returns their weights and indices [T, J].

    The weights are softmax probabilities, rescaled to sum to 1 if `normalize` is set. A router is
    not an `nn.Linear`, so it is never quantised or adapted: a small error would change its choice.
    """

    def __init__(self, dim: int, experts: int, top_k: int, *, normalize: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(experts, dim))
        self.top_k, self.normalize = top_k, normalize

    def extra_repr(self) -> str:
        return f"{self.top_k} of {len(self.weight)}"

    def initialize_weights(self, std: float) -> None:
        self.weight.normal_(0, std)

    def forward(self, x: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        logits = self._logits(x)
        weights, experts = ops.route(logits, self.top_k, normalize=self.normalize)
        if step._note_route is not None:
            step._note_route((logits, experts))
        return weights, experts

    def _logits(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight)


class Fp32Router(Router):
    """A router that scores in fp32, and has no balancing loss. `options` go to `ops.route`."""

    keeps_fp32 = True  # even when the model is loaded in 16 bits

    def __init__(self, dim: int, experts: int, top_k: int, **options: Any) -> None:
        super().__init__(dim, experts, top_k, normalize=options.pop("normalize", True))
        self.options = options

    def forward(self, x: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        return self._route(x)

    def _route(self, x: Tensor, **more: Any) -> tuple[Tensor, Tensor]:
        dtype = wide_dtype(x)
        logits = ops.linear(x.to(dtype), self.weight.to(dtype))
        return ops.route(logits, self.top_k, normalize=self.normalize, **self.options, **more)


class SigmoidRouter(Fp32Router):
    """A router that scores each expert on its own, and balances the load by a bias.

    The bias only changes which experts are chosen. With `bias=False`, there is none.
    """

    e_score_correction_bias: Tensor | None

    def __init__(
        self, dim: int, experts: int, top_k: int, *, bias: bool = True, **options: Any
    ) -> None:
        super().__init__(dim, experts, top_k, **options)
        zeros = torch.zeros(experts, dtype=torch.float32) if bias else None
        self.register_buffer("e_score_correction_bias", zeros)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keep the bias in fp32 when the module is cast: its values are too close for 16 bits."""
        bias = self.e_score_correction_bias
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        cast = self.e_score_correction_bias
        if bias is not None and cast is not None and cast.dtype != bias.dtype:
            self.e_score_correction_bias = bias.to(cast.device)
        return self

    def forward(self, x: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        return self._route(x, scoring="sigmoid", bias=self.e_score_correction_bias)


def check_groups(
    keys: Reader, experts: int, top_k: int, groups: int, top_groups: int, *, rated_by: int = 2
) -> None:
    """Check the settings of a router that chooses among groups, as read from a config."""
    size, rest = divmod(experts, groups)
    fits = not rest and top_groups <= groups and (size >= rated_by or groups == 1)
    keys.require(
        fits, "n_group", f"at least topk_group, and give equal groups of {rated_by} or more"
    )
    keys.require(top_k <= size * top_groups, "num_experts_per_tok", f"at most {size * top_groups}")


class MixtureOfExperts(nn.Module):
    """Runs each token through the experts that `gate` picks, and sums them by its weights.

    `experts` is an MLP that was built with `experts=`. In training, the inputs are multiplied by
    uniform noise between `1 - jitter` and `1 + jitter`.
    """

    def __init__(self, gate: Router, experts: nn.Module, *, jitter: float = 0.0) -> None:
        super().__init__()
        self.gate, self.experts, self.jitter = gate, experts, jitter

    def split_plan(self, plan: Plan) -> None:
        plan.include("experts")

    def forward(self, x: Tensor, step: Step) -> Tensor:
        rows = x.flatten(0, 1)
        if self.training and self.jitter:
            rows = rows * torch.empty_like(rows).uniform_(1 - self.jitter, 1 + self.jitter)
        return self._run_experts(rows, *self.gate(rows, step)).view(x.shape)

    def _run_experts(self, x: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        return ops.combine_experts(self.experts(x, chosen), weights)


class SharedMixture(MixtureOfExperts):
    """A `MixtureOfExperts` plus the MLP `shared_experts`, which every token goes through."""

    def __init__(self, gate: Router, experts: nn.Module, shared_experts: nn.Module) -> None:
        super().__init__(gate, experts)
        self.shared_experts = shared_experts

    def split_plan(self, plan: Plan) -> None:
        plan.include("experts", "shared_experts")

    def forward(self, x: Tensor, step: Step) -> Tensor:
        out: Tensor = super().forward(x, step) + self.shared_experts(x)
        return out


def balancing_loss(routes: Sequence[tuple[Tensor, Tensor]], mask: Tensor | None) -> Tensor:
    """Return the load-balancing loss, which is J when every expert gets as many tokens.

    It is E times the sum, over experts, of the share of tokens times the mean probability. `routes`
    has each layer's logits [T, E] and choices [T, J]. The layers are pooled, as in transformers.
    """
    logits, chosen = (torch.stack(parts) for parts in zip(*routes, strict=True))
    probs = logits.to(wide_dtype(logits)).softmax(-1)
    real = torch.ones_like(probs[0, :, :1]) if mask is None else mask.reshape(-1, 1).to(probs)
    shares = real / (real.sum().clamp(min=1) * len(routes))
    load = torch.zeros_like(probs).scatter(2, chosen, 1.0)
    return logits.shape[2] * ((load * shares).sum((0, 1)) * (probs * shares).sum((0, 1))).sum()
