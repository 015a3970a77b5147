"""A forward pass that advances a cache. Decode steps and tentative passes are replayed."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from boostr.models.cache import Cache
from boostr.models.journal import MOST_TOKENS
from boostr.models.output import Output
from boostr.models.step import Step, cached_table, ring_table, tentative_table
from boostr.ops import InvalidArgument
from boostr.runtime.foreign import has_users_code

if TYPE_CHECKING:
    from boostr.models.decoder import Decoder, Extras

Finish = Callable[[Output, Step], None]


def cached_pass(
    model: Decoder,
    tokens: Tensor,
    mask: Tensor | None,
    positions: Tensor | None,
    cache: Cache,
    may_replay: bool,
    extras: Extras,
    finish: Finish,
) -> tuple[Output, Step | None]:
    """Run the model. If a user's code raises an exception, the cache is left as it was.

    `finish` adds the logits and any loss to a pass that is not replayed.
    """
    length, is_compiling = tokens.shape[1], torch.compiler.is_compiling()
    builds_graph = _builds_graph(model, tokens, cache)
    may_replay = may_replay and not builds_graph

    def op_by_op(step: Step, lengths: list[int]) -> tuple[Output, Step]:
        needs_backup = not (is_compiling or builds_graph) and cache._backup.is_needed(lengths)
        if needs_backup and has_users_code(model):
            cache._backup.save(cache._lengths, lengths)
        finish(out := model._run_blocks(tokens, step, cache, extras), step)
        return out, step

    if cache._is_tentative:
        if builds_graph:
            raise RuntimeError("a tentative pass cannot have gradients")
        uncompiled = torch.compiler.disable(_tentative_pass) if is_compiling else _tentative_pass
        return uncompiled(model, tokens, mask, positions, cache, may_replay, op_by_op)
    table = cached_table(cache, length, mask, positions)
    with cache._advancing(tokens, mask, builds_graph) as lengths:
        if length > 1 or not may_replay:
            return op_by_op(Step.cached(table, mask, cache._windows, max(lengths)), lengths)

        def run(tokens: Tensor, table: Tensor, mask: Tensor | None = None) -> tuple[Tensor, ...]:
            return _with_logits(model, tokens, Step.cached(table, mask, cache._windows), cache)

        given = (tokens, table) if mask is None else (tokens, table, mask)
        if is_compiling:
            hidden, logits = run(*given)
        else:
            back_up = partial(cache._backup.save, cache._lengths, lengths)
            hidden, logits = cache.replay.run(run, given, model, cache.layers, back_up)
        return Output(hidden, kept_logits=logits), None


def _tentative_pass(
    model: Decoder,
    tokens: Tensor,
    mask: Tensor | None,
    positions: Tensor | None,
    cache: Cache,
    may_replay: bool,
    op_by_op: Callable[[Step, list[int]], tuple[Output, Step]],
) -> tuple[Output, Step | None]:
    batch, length = tokens.shape[:2]
    if length > MOST_TOKENS:
        expected = f"at most {MOST_TOKENS} tokens a row in a tentative pass"
        raise InvalidArgument("input_ids", expected, length)
    real = [[True] * length] * batch if mask is None else mask.tolist()
    table = tentative_table(cache, real, positions)
    if mask is None and batch > 1:  # so that passes with and without pads share a recording
        mask = torch.ones(batch, length, dtype=torch.bool, device=cache.device)
    drafts = cache._drafts_of(real)
    with cache._advancing(tokens, mask, False) as lengths:
        tentative = cache._tentative
        wrapped = [window for window in cache._windows if max(lengths) > window]
        shape = tentative.begin(drafts, length, wrapped)
        if not tentative.rolls_back:
            return op_by_op(Step.cached(table, mask, cache._windows, max(lengths)), lengths)

        def step_of(table: Tensor, *others: Tensor) -> Step:
            step = Step.cached(table, others[-1] if mask is not None else None, cache._windows)
            step._journal = tentative.open_journal()
            step._saved_slots = dict(zip(wrapped, others, strict=False))
            return step

        def run(tokens: Tensor, *tables: Tensor) -> tuple[Tensor, ...]:
            return _with_logits(model, tokens, step_of(*tables), cache)

        rings = [ring_table(cache, window) for window in wrapped]
        tables = (table, *rings) if mask is None else (table, *rings, mask)
        out: tuple[Output, Step | None]
        if may_replay:
            back_up = partial(cache._backup.save, cache._lengths, lengths)
            hidden, logits = shape.replay.run(run, (tokens, *tables), model, cache.layers, back_up)
            out = Output(hidden, kept_logits=logits), None
        else:
            out = op_by_op(step_of(*tables), lengths)
        tentative.end(shape)
        return out


def _with_logits(model: Decoder, tokens: Tensor, step: Step, cache: Cache) -> tuple[Tensor, Tensor]:
    hidden = model._hidden(tokens, step, cache, None)
    return hidden, model.compute_logits(hidden)


def _builds_graph(model: Decoder, tokens: Tensor, cache: Cache) -> bool:
    return torch.is_grad_enabled() and (
        tokens.requires_grad
        or any(parameter.requires_grad for parameter in model.parameters())
        or any(tensor.requires_grad for state in cache.layers for tensor in state.tensors())
    )
