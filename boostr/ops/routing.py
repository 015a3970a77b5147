"""Routes tokens to experts and combines the outputs. T tokens, E experts, J choices, N width."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from boostr.ops.arguments import (
    Dims,
    InvalidArgument,
    check_choice,
    check_count,
    check_number,
    wide_dtype,
)
from boostr.ops.checking import normal, sliced
from boostr.ops.registry import Sample, op

TINY = 1e-20  # keeps a sum of scores above 0


def _validate(logits: Tensor, top_k: int, *, groups: int, top_groups: int, **options: Any) -> None:
    dims = Dims()
    dims.floats("logits", logits, "TE")
    dims.optional_floats("bias", options["bias"], "E")
    check_choice("scoring", options["scoring"], ("softmax", "sigmoid"))
    check_number("scale", options["scale"])
    check_number("eps", options["eps"])
    check_choice("rated_by", rated_by := options["rated_by"], (1, 2))
    for arg, count in ("top_k", top_k), ("groups", groups), ("top_groups", top_groups):
        check_count(arg, count)
    if groups > 1 and (dims["E"] % groups or dims["E"] < rated_by * groups):
        expected = f"a divisor of E={dims['E']} that leaves at least {rated_by} in a group"
        raise InvalidArgument("groups", expected, groups)
    if top_groups > groups:
        raise InvalidArgument("top_groups", f"at most the {groups} groups", top_groups)
    if top_k > (eligible := dims["E"] // groups * top_groups):
        raise InvalidArgument("top_k", f"at most the {eligible} experts to choose from", top_k)


def _validate_combine(outputs: Tensor, weights: Tensor) -> None:
    dims = Dims()
    dims.floats("outputs", outputs, "TJN")
    dims.floats("weights", weights, "TJ")


def _samples(dtype: torch.dtype) -> Iterator[Sample]:
    yield Sample(normal(dtype, 1, 128), 8)
    yield Sample(sliced(dtype, 9, 5), 5, normalize=False)
    yield Sample(normal(dtype, 7, 70, scale=2).round(), 6, normalize=False)  # with many ties
    yield Sample(sliced(dtype, 5, 9, step=2), 2, scoring="sigmoid", normalize=False, scale=2.5)
    grouped = {"bias": normal(torch.float32, 12, scale=0.2), "groups": 4, "top_groups": 2}
    yield Sample(normal(dtype, 11, 12), 3, scoring="sigmoid", **grouped)
    yield Sample(normal(dtype, 11, 15), 4, groups=5, top_groups=2, rated_by=1, normalize=False)
    yield Sample(normal(dtype, 6, 8) - 3, 2, scoring="sigmoid", eps=0.1)


def _combine_samples(dtype: torch.dtype) -> Iterator[Sample]:
    for tokens, choices, width in (1, 8, 2100), (3, 1, 5), (19, 3, 33):
        yield Sample(sliced(dtype, tokens, choices, width), torch.rand(tokens, choices))


def _scores(logits: Tensor, scoring: str) -> Tensor:
    wide = logits.to(wide_dtype(logits))
    return wide.softmax(-1) if scoring == "softmax" else wide.sigmoid()


def _highest(values: Tensor, count: int) -> Tensor:
    return values.argsort(dim=-1, descending=True, stable=True)[..., :count]


def weights_of(
    logits: Tensor, experts: Tensor, *, scoring: str, normalize: bool, **options: Any
) -> Tensor:
    """Return the weights of the chosen experts, which is the differentiable part of `route`."""
    chosen = _scores(logits, scoring).gather(1, experts)
    if normalize:
        chosen = chosen / (chosen.sum(1, keepdim=True) + options["eps"])
    return chosen * float(options["scale"])


@op(samples=_samples, validate=_validate)
def route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    normalize: bool = True,
    scale: float = 1.0,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    rated_by: int = 2,
    eps: float = TINY,
) -> tuple[Tensor, Tensor]:
    """Return each token's `top_k` weights (fp32) and experts (int64), best first.

    Scores are the "softmax" or "sigmoid" of logits [T, E], as `scoring` says. Experts are ranked by
    score plus `bias` [E], and ties go to the first. With `groups`, they are chosen only from the
    `top_groups` groups whose best `rated_by` experts (1 or 2) rank highest together. A weight is
    the expert's score, divided by `eps` plus the sum of the chosen scores if `normalize`, times
    `scale`. Raises `InvalidArgument` for mismatched tensors, or counts that do not fit E.
    """
    ranks = logits.detach()
    if bias is not None or groups > 1:
        ranks = _scores(ranks, scoring) + (0 if bias is None else bias.detach())
    if groups > 1:
        grouped = rearrange(ranks, "t (g e) -> t g e", g=groups)
        best = _highest(grouped.topk(rated_by).values.sum(-1), top_groups)
        excluded = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter(1, best, False)
        ranks = grouped.masked_fill(excluded[..., None], -torch.inf).flatten(1)
    experts = _highest(ranks, top_k).contiguous()
    weights = weights_of(
        logits, experts, scoring=scoring, normalize=normalize, scale=scale, eps=eps
    )
    return weights, experts


@op(samples=_combine_samples, validate=_validate_combine)
def combine_experts(outputs: Tensor, weights: Tensor) -> Tensor:
    """Sum each token's outputs [T, J, N], weighted by weights [T, J], in the outputs' dtype.

    Raises `InvalidArgument` for mismatched tensors.
    """
    return (outputs * weights.to(wide_dtype(outputs))[..., None]).sum(1).to(outputs.dtype)


def combine_backward(
    grad: Tensor, needs: Collection[str], outputs: Tensor, weights: Tensor
) -> dict[str, Tensor | None]:
    """A backward pass in torch. It takes one choice at a time, to bound its fp32 copies."""
    wide, d_outputs, sums = grad.float(), outputs.new_empty(outputs.shape), []
    for choice in range(outputs.shape[1]):
        d_outputs[:, choice] = wide * weights[:, choice, None]
        sums.append((wide * outputs[:, choice]).sum(1))
    return {"outputs": d_outputs, "weights": torch.stack(sums, 1)}
