"""Chooses each token's experts, and sums their outputs. T tokens, E experts, J choices."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from boostr.ops import routing
from boostr.ops.cuda.language import at, read, sigmoid
from boostr.ops.cuda.launch import block_for, blocks, launch, view

MAX_EXPERTS = 4096  # one program holds them all
_COLUMNS = 512


def can_route(logits: Tensor, top_k: int, **_: Any) -> bool:
    return logits.shape[1] <= MAX_EXPERTS


def route(logits: Tensor, top_k: int, **options: Any) -> tuple[Tensor, Tensor]:
    tokens, count = logits.shape
    weights, experts = (
        logits.new_empty(tokens, top_k, dtype=t) for t in (torch.float32, torch.int64)
    )
    launch(
        _route, (tokens,), *map(view, (weights, experts, logits, options["bias"])),
        count, top_k, options["groups"], options["top_groups"], float(options["scale"]),
        float(options["eps"]),
        SIGMOID=options["scoring"] == "sigmoid", NORMALIZE=bool(options["normalize"]),
        GROUPED=options["groups"] > 1, RATED_BY=options["rated_by"], EXPERTS=block_for(count, 32),
        num_warps=1,
    )  # fmt: skip
    if logits.requires_grad and torch.is_grad_enabled():
        weights = routing.weights_of(logits, experts, **options)
    return weights, experts


def combine(outputs: Tensor, weights: Tensor) -> Tensor:
    tokens, choices, width = outputs.shape
    out = outputs.new_empty(tokens, width)
    launch(
        _combine, (tokens, blocks(width, _COLUMNS)), *map(view, (out, outputs, weights)),
        choices, width, COLUMNS=_COLUMNS,
    )  # fmt: skip
    return out


@triton.jit
def _highest(ranks: tl.tensor, free: tl.tensor, index: tl.tensor) -> tl.tuple:
    """Return the index and value of the first maximum among the `free` ranks, which have no NaN."""
    most = tl.max(tl.where(free, ranks, float("-inf")))
    return tl.min(tl.where(free & (ranks == most), index, index.shape[0])), most


@triton.jit
def _ordered(ranks: tl.tensor) -> tl.tensor:
    return tl.where(ranks == ranks, ranks, float("inf"))


@triton.jit
def _in_best_groups(
    ranks: tl.tensor,
    index: tl.tensor,
    size: tl.tensor,
    groups: tl.tensor,
    wanted: tl.tensor,
    RATED_BY: tl.constexpr,
) -> tl.tensor:
    rated = tl.zeros_like(ranks)
    for group in range(groups):
        own = index // size == group
        best, first = _highest(ranks, own, index)
        if RATED_BY == 2:
            first += _highest(ranks, own & (index != best), index)[1]
        rated = tl.where(index == group, first, rated)
    unopened, opened = index < groups, index < 0
    for _turn in range(wanted):
        chosen, _rating = _highest(_ordered(rated), unopened, index)
        unopened &= index != chosen
        opened |= index // size == chosen
    return opened


@triton.jit(do_not_specialize=["top_k", "groups", "top_groups"])
def _route(
    weights: tl.tuple,
    experts: tl.tuple,
    logits: tl.tuple,
    bias: tl.tuple,
    count: tl.tensor,
    top_k: tl.tensor,
    groups: tl.tensor,
    top_groups: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr,
    GROUPED: tl.constexpr,
    RATED_BY: tl.constexpr,
    EXPERTS: tl.constexpr,
) -> None:
    token, index = tl.program_id(0), tl.arange(0, EXPERTS)
    free = index < count
    ranks = tl.where(free, read(logits, (token, index), free), float("-inf"))
    if SIGMOID:
        scores = sigmoid(ranks)
    else:
        powers = tl.exp(ranks - tl.max(ranks))
        scores = powers / tl.sum(powers)
    if bias is not None:
        ranks = scores + read(bias, (index,), free)
    elif GROUPED:
        ranks = scores
    ranks = _ordered(ranks)
    if GROUPED:
        free = _in_best_groups(ranks, index, count // groups, groups, top_groups, RATED_BY)
    places = tl.full([EXPERTS], -1, tl.int32)  # each expert's rank among the choices
    for choice in range(top_k):
        best, _ = _highest(ranks, free, index)
        places = tl.where(index == best, choice, places)
        free &= index != best
    if NORMALIZE:
        scores /= tl.sum(tl.where(places >= 0, scores, 0.0)) + eps
    tl.store(at(weights, (token, places)), scores * scale, places >= 0)
    tl.store(at(experts, (token, places)), index, places >= 0)


@triton.jit
def _combine(
    out: tl.tuple,
    outputs: tl.tuple,
    weights: tl.tuple,
    choices: tl.tensor,
    width: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    token, column = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros([COLUMNS], tl.float32)
    for choice in range(choices):
        weight = tl.load(at(weights, (token, choice))).to(tl.float32)
        sums += read(outputs, (token, choice, column), column < width) * weight
    tl.store(at(out, (token, column)), sums, column < width)
