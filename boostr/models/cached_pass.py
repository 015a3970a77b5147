"""A forward pass that advances a cache. Decode steps and tentative passes are replayed."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from boostr.models.cache import Cache
from boostr.models.output import Output
from boostr.models.step import Step, cached_table

if TYPE_CHECKING:
    from boostr.models.decoder import Decoder


def cached_pass(
    model: Decoder,
    tokens: Tensor,
    mask: Tensor | None,
    positions: Tensor | None,
    cache: Cache,
    may_replay: bool,
    keeps_states: bool,
    finish: Callable[[Output, Step], None] = lambda out, step: None,
) -> tuple[Output, Step | None]:
    """Run the blocks and the final norm. A replayed pass also gives the logits, but no step."""
    length = tokens.shape[1]
    table = cached_table(cache, length, mask, positions)
    builds_graph = _builds_graph(model, tokens, cache)
    undoes = cache._is_tentative and cache.needs_marks
    cache._redo = (cache.fork(), model, tokens, mask) if undoes else None
    with cache._advancing(tokens, mask, builds_graph) as lengths:
        if may_replay and not builds_graph and length == 1:
            return _replayed(model, tokens, table, mask, cache), None
        step = Step.cached(table, mask, cache._windows, max(lengths))
        finish(out := model._run_blocks(tokens, step, cache, keeps_states), step)
        return out, step


def _replayed(
    model: Decoder, tokens: Tensor, table: Tensor, mask: Tensor | None, cache: Cache
) -> Output:
    def step(tokens: Tensor, table: Tensor, mask: Tensor | None = None) -> tuple[Tensor, ...]:
        hidden = model._hidden(tokens, Step.cached(table, mask, cache._windows), cache, None)
        return hidden, model.compute_logits(hidden)

    given = (tokens, table) if mask is None else (tokens, table, mask)
    if torch.compiler.is_compiling():
        hidden, logits = step(*given)
    else:
        hidden, logits = cache.replay.run(step, given, model, cache.layers)
    return Output(hidden, kept_logits=logits)


def _builds_graph(model: Decoder, tokens: Tensor, cache: Cache) -> bool:
    return torch.is_grad_enabled() and (
        tokens.requires_grad
        or any(parameter.requires_grad for parameter in model.parameters())
        or any(tensor.requires_grad for state in cache.layers for tensor in state.tensors())
    )
