"""Reads the tokens that packed documents start with only once.

The row of T tokens shrinks to its S distinct ones, on which the projections and the MLPs run. A
mixer *repeats* the shared tokens only for its own core: attention repeats the keys and values, and
a convolution or a scan its inputs. Gradients add up over the repeats, so nothing is approximated.
"""

from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor, nn

from boostr.models.layers.rope import Rope
from boostr.models.output import Output
from boostr.models.overrides import users_code
from boostr.models.step import Repeats, Step


def without_repeats(model: nn.Module, ids: Tensor, step: Step) -> Step:
    """Return the step of the distinct tokens of a packed row [1, T], or `step` if all must stay.

    A user's layer may mix tokens in any way, so it has to see every document whole.
    """
    if len(ids) > 1 or ids.is_floating_point() or step.mask is not None or step.spans is None:
        return step
    sources = _sources(model, ids[0].cpu(), step.positions[0].cpu())
    is_first = sources == torch.arange(len(sources), device="cpu")
    if is_first.all() or users_code(model):
        return step
    firsts = is_first.nonzero()[:, 0].to(ids.device)
    repeats = Repeats(firsts, (is_first.cumsum(0) - 1)[sources].to(ids.device))
    return replace(
        step,
        positions=step.positions[:, firsts],
        extents=step.extents[:, firsts],
        tokens=step.tokens[:, : len(firsts)],
        spans=step.spans[:, firsts],
        _repeats=repeats,
    )


def with_repeats(out: Output, step: Step) -> Output:
    """Return the output of a pass on distinct tokens as that of the whole row."""
    if step._repeats is None:
        return out
    places = step._repeats.places
    return Output(
        step._repeated(out.last_hidden_state),
        hidden_states=out.hidden_states and tuple(map(step._repeated, out.hidden_states)),
        routes=tuple((a.index_select(0, places), b.index_select(0, places)) for a, b in out.routes),
    )


def _sources(model: nn.Module, ids: Tensor, positions: Tensor) -> Tensor:
    """Return [T]: each token's own index, or that of the token which it repeats."""
    sources = torch.arange(len(ids), device="cpu")
    bounds = sorted({0, *(positions == 0).nonzero()[:, 0].tolist(), len(ids)})
    ropes = {module for module in model.modules() if isinstance(module, Rope)}
    for (before, _), (start, end) in pairwise(pairwise(bounds)):
        extents = [int(part.max()) + 1 for part in (positions[before:start], positions[start:end])]
        if any(rope.regime(extents[0]) != rope.regime(extents[1]) for rope in ropes):
            continue  # RoPE turns the same tokens differently in documents of these lengths
        length = min(start - before, end - start)
        earlier, own = slice(before, before + length), slice(start, start + length)
        alike = (ids[earlier] == ids[own]) & (positions[earlier] == positions[own])
        shared = int(alike.cumprod(0).sum())
        sources[start : start + shared] = sources[before : before + shared]
    return sources
