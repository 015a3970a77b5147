"""Choosing the next token. B batch, V vocabulary."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from boostr.ops.arguments import Dims, InvalidArgument, check_number, check_range
from boostr.ops.checking import normal, sliced
from boostr.ops.registry import Sample, op


def _validate(logits: Tensor, uniform: Any, *, top_k: int, seen: Any, **numbers: float) -> None:
    dims = Dims()
    dims.floats("logits", logits, "BV")
    dims.optional_floats("uniform", uniform, "B")
    if not dims["V"]:
        raise InvalidArgument("logits", "at least one token", list(logits.shape))
    dims.optional_integers("seen", seen, "BL")
    check_range("seen", seen, 0, dims["V"] - 1)
    if not isinstance(top_k, int) or top_k < 0:
        raise InvalidArgument("top_k", "an integer, 0 or more", top_k)
    for arg, value in numbers.items():
        check_number(arg, value)
        if arg in ("top_p", "min_p") and not 0 <= value <= 1:
            raise InvalidArgument(arg, "a number from 0 to 1", value)
        if arg in ("temperature", "repetition_penalty") and not 0 < value < float("inf"):
            raise InvalidArgument(arg, "a finite number above 0", value)


def _samples(dtype: torch.dtype) -> Iterator[Sample]:
    for vocabulary in 1, 37, 3001:
        logits, uniform = normal(dtype, 8, vocabulary, scale=3), torch.rand(8)
        logits[0, 1::2] = -torch.inf
        logits[1] = logits[1].round()  # ties
        logits[2, -1] = torch.nan
        logits[3] = -torch.inf
        logits[4, -1] = torch.inf
        yield Sample(logits)
        yield Sample(sliced(dtype, 8, vocabulary), uniform)
        yield Sample(logits, uniform, temperature=0.7, top_p=0.9)
        yield Sample(logits, uniform, temperature=1e-40)
        yield Sample(logits, uniform, temperature=3.0, top_k=20, top_p=0.7, min_p=0.2)
        yield Sample(logits, uniform, top_k=1)
        yield Sample(logits, uniform, top_k=10**6, top_p=0.0)
        yield Sample(logits, uniform, min_p=0.05)
        seen = torch.randint(vocabulary, (8, vocabulary))
        yield Sample(logits, seen=seen, repetition_penalty=1.5)
        yield Sample(logits, uniform, top_p=0.8, seen=seen, repetition_penalty=0.7)


@op(samples=_samples, validate=_validate)
def sample_token(
    logits: Tensor,
    uniform: Tensor | None = None,
    *,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    seen: Tensor | None = None,
    repetition_penalty: float = 1.0,
) -> Tensor:
    """Return a token id [B] for each row of logits [B, V]: the likeliest, or a random draw.

    To draw, pass `uniform` [B], whose values from 0 up to 1 index the cumulative distribution in
    order of id. `repetition_penalty` on the ids `seen` [B, L], `temperature`, `top_k` (0 for no
    limit), `top_p` and `min_p` apply in that order, and ties rank by id. A row with a NaN, or with
    nothing above -inf, gives -1. Raises `InvalidArgument` for a bad tensor or setting.
    """
    wide = (
        logits.float()
        if seen is None
        else apply_repetition_penalty(logits, seen, repetition_penalty)
    )
    best, chosen = wide.max(-1, keepdim=True)
    if uniform is not None:
        tiny = torch.finfo(torch.float32).tiny
        weights = torch.where(wide == best, 1, ((wide - best) / max(temperature, tiny)).exp())
        if top_k or top_p < 1:
            order = wide.argsort(dim=-1, descending=True, stable=True)
            ranked = weights.gather(1, order)
            if top_k:
                ranked[:, top_k:] = 0
            if top_p < 1:
                mass = ranked.cumsum(-1)
                ranked[:, 1:] *= mass[:, :-1] < top_p * mass[:, -1:]
            weights = weights.scatter(1, order, ranked)
        weights = torch.where(weights >= min_p, weights, 0)
        # A GPU rounds each running sum differently, so they can rise at a token with no weight.
        mass = torch.where(weights > 0, weights.cumsum(-1), 0)
        total = mass.amax(-1, keepdim=True)
        is_reached = (mass > uniform[:, None] * total) | (mass == total)
        chosen = is_reached.to(torch.uint8).argmax(-1, keepdim=True)
    return torch.where(best > -torch.inf, chosen, -1)[:, 0]


def apply_repetition_penalty(logits: Tensor, seen: Tensor, penalty: float) -> Tensor:
    """Return logits [B, V] in fp32, with those of the ids `seen` [B, L] penalised once each."""
    wide, ids = logits.float(), seen.long().clamp(0, logits.shape[1] - 1)
    repeated = wide.gather(1, ids)
    penalised = torch.where(repeated < 0, repeated * penalty, repeated / penalty)
    # On a GPU nothing has checked the ids, so an unknown one gives NaN, and so no token.
    return wide.scatter(1, ids, torch.where((ids == seen).all(1, True), penalised, torch.nan))
