"""Checks around a split model's pass. Ranks that hold different values would compute nonsense."""

import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from boostr.models.parallel.draws import agree_on_draws
from boostr.ops.arguments import capturing, has_values
from boostr.ops.collectives import Group, stacked
from boostr.runtime import agreement, ranks

_ROUNDING = 0.01  # of a hidden state's norm; a layer that is whole may round otherwise on each rank


class Diverged(ValueError):
    """The ranks' hidden states differ, although they were given the same tokens."""


def begin_pass(group: Group, training: bool, tokens: Tensor, **others: Tensor | None) -> None:
    """Raise ValueError on every rank unless they were all given these arguments."""
    _uncompiled(_begin)(group, training, tokens, others)


def check_hidden(group: Group, hidden: Tensor) -> None:
    """Raise Diverged on every rank unless they all reached this last hidden state [B, S, D]."""
    _uncompiled(_check_hidden)(group, hidden)


def _uncompiled(function: Callable[..., None]) -> Any:
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def _begin(group: Group, training: bool, tokens: Tensor, others: dict[str, Tensor | None]) -> None:
    (team := ranks.team(group.mesh)).count_pass()
    if agreement.team() is not team:  # or else generation has compared its prompts already
        name = "inputs_embeds" if tokens.is_floating_point() else "input_ids"
        given = {name: _summary(tensor) for name, tensor in {name: tokens, **others}.items()}
        team.same_values(given | {"the training mode": str(training)}, "a pass of the model")
    if training:
        agree_on_draws(group, tokens.device)


def _summary(tensor: Tensor | None) -> str:
    """Floats may differ by rounding, so they are left to `check_hidden`."""
    if tensor is None:
        return "none"
    shape = f"the shape {list(tensor.shape)}"
    if tensor.is_floating_point() or not _is_readable(tensor):
        return shape
    return f"{shape} and the checksum {zlib.crc32(tensor.long().cpu().numpy().tobytes()):08x}"


def _check_hidden(group: Group, hidden: Tensor) -> None:
    if not _is_readable(hidden):
        return
    means = stacked(hidden.detach().mean((0, 1), dtype=torch.float32), group)
    if ((means - means[0]).norm(dim=1) > _ROUNDING * means[0].norm()).any():
        raise Diverged(
            "the ranks of this split model have computed different hidden states. A hook, a layer "
            "or a weight of yours must give the same values on every rank; if it is random, call "
            "torch.manual_seed with one seed on all of them first"
        )


def _is_readable(tensor: Tensor) -> bool:
    return has_values(tensor) and not capturing(tensor)
