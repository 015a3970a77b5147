"""Mixtures of experts. T tokens, E experts, J choices for each token."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from boostr import ops
from boostr.models.step import Step
from boostr.ops.arguments import wide_dtype


class Router(nn.Module):
    """Gives tokens [T, dim] weights and experts [T, J], by a softmax.

    It is no `nn.Linear`, so it is never quantised or adapted: a small error changes the choice.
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
        logits = ops.linear(x, self.weight)
        weights, experts = ops.route(logits, self.top_k, normalize=self.normalize)
        if step._note_route is not None:
            step._note_route((logits, experts))
        return weights, experts


class SigmoidRouter(Router):
    """Balanced by a bias on the choice, and not by a loss. `options` are those of `ops.route`."""

    _keeps_fp32 = True  # when a model is loaded in 16 bits
    e_score_correction_bias: Tensor

    def __init__(
        self, dim: int, experts: int, top_k: int, *, normalize: bool = True, **options: Any
    ) -> None:
        super().__init__(dim, experts, top_k, normalize=normalize)
        self.register_buffer("e_score_correction_bias", torch.zeros(experts, dtype=torch.float32))
        self.options = options

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A cast passes the bias by. Its values lie close, and 16 bits would merge them."""
        bias = self.e_score_correction_bias
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if self.e_score_correction_bias.dtype != bias.dtype:
            self.e_score_correction_bias = bias.to(self.e_score_correction_bias.device)
        return self

    def forward(self, x: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        dtype, bias = wide_dtype(x), self.e_score_correction_bias
        logits = ops.linear(x.to(dtype), self.weight.to(dtype))
        return ops.route(
            logits,
            self.top_k,
            scoring="sigmoid",
            normalize=self.normalize,
            bias=bias,
            **self.options,
        )


class MixtureOfExperts(nn.Module):
    """`experts` is an MLP of stacks. In training, inputs are multiplied by 1 +- up to `jitter`."""

    def __init__(self, gate: Router, experts: nn.Module, *, jitter: float = 0.0) -> None:
        super().__init__()
        self.gate, self.experts, self.jitter = gate, experts, jitter

    def forward(self, x: Tensor, step: Step) -> Tensor:
        rows = x.flatten(0, 1)
        if self.training and self.jitter:
            rows = rows * torch.empty_like(rows).uniform_(1 - self.jitter, 1 + self.jitter)
        return self._mixed(rows, *self.gate(rows, step)).view(x.shape)

    def _mixed(self, x: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        return ops.combine_experts(self.experts(x, chosen), weights)


def balancing_loss(routes: Sequence[tuple[Tensor, Tensor]], mask: Tensor | None) -> Tensor:
    """E times the sum of each expert's share of the tokens by its mean probability.

    `routes` has each layer's logits [T, E] and choices [T, J]; the layers are pooled, as
    transformers pools them. It is J when the load is even.
    """
    logits, chosen = (torch.stack(parts) for parts in zip(*routes, strict=True))
    chances = logits.to(wide_dtype(logits)).softmax(-1)
    real = torch.ones_like(chances[0, :, :1]) if mask is None else mask.reshape(-1, 1).to(chances)
    shares = real / (real.sum().clamp(min=1) * len(routes))
    load = torch.zeros_like(chances).scatter(2, chosen, 1.0)
    return logits.shape[2] * ((load * shares).sum((0, 1)) * (chances * shares).sum((0, 1))).sum()
