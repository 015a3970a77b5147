"""Reads a checkpoint's multi-token prediction head, once speculation first asks for it."""

import warnings
from dataclasses import replace
from typing import Any

import torch

from boostr.checkpoint.building import build_on_meta, load_weights
from boostr.checkpoint.matching import match_tensors
from boostr.checkpoint.quantized import StoredQuantized
from boostr.checkpoint.reading import ListedMtp
from boostr.checkpoint.shares import split_matched
from boostr.errors import CheckpointError
from boostr.models import Decoder
from boostr.models.config import Config
from boostr.models.mtp import MTP, MtpHead
from boostr.models.parallel import group_of
from boostr.quant.schemes import Recipe
from boostr.quant.surgery import quantized_weights
from boostr.runtime import ranks
from boostr.runtime.team import Team


class StoredMtp:
    """A head that stays in its files until it is used. It is no part of the model's modules."""

    def __init__(self, listed: ListedMtp, config: Config) -> None:
        self._listed, self._config = listed, config
        self._stats = self._file_stats()
        self._recipe: Recipe | None = None  # the model's, when the head was read
        self.head: MtpHead | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"head": None}  # a copy of the model reads its own, if it speculates

    def head_for(self, model: Decoder) -> MtpHead | None:
        """Return the head, with the model's present device, dtype and quantisation.

        Returns None if its files have changed since the model was loaded, or if it does not fit in
        memory. Raises CheckpointError if it is damaged. A split model's ranks all call this, and
        get shares of the head.
        """
        recipe, head = _recipe_like(model), self.head
        mesh = group.mesh if (group := group_of(model)) else None
        try:
            with torch.inference_mode(False):
                if head is None or (
                    recipe != self._recipe and self._is_unchanged(ranks.team(mesh))
                ):
                    self.head = head = None
                    self.head = head = self._read(model, recipe, mesh)
                    self._recipe = recipe
                elif (head.device, head.dtype) != (model.device, model.dtype):
                    head.to(model.device, model.dtype)
        except (MemoryError, torch.OutOfMemoryError):
            self.head = None
            message = "the multi-token prediction head does not fit in memory, so it drafts nothing"
            warnings.warn(message, stacklevel=2)
            return None
        if head is not None and head.kv_dtype != model.kv_dtype:
            head.kv_dtype = model.kv_dtype
        return head

    def _read(self, model: Decoder, recipe: Recipe | None, mesh: Any) -> MtpHead | None:
        if not self._is_unchanged(team := ranks.team(mesh)):
            return None
        changes = MTP[self._config.model_type].changes
        try:
            with team.all_or_none("load"):
                head = MtpHead(build_on_meta(replace(self._config, **changes)))
                checkpoint = self._listed.arrange(head)
                matches = split_matched(head, match_tensors(head, checkpoint), mesh)
            if any(isinstance(parts[0], StoredQuantized) for parts in matches.values()):
                recipe = None  # rounding it again would add the two errors
            load_weights(head, matches, model.dtype, model.device, recipe, checkpoint.source, team)
        except (CheckpointError, OSError) as error:
            if self._is_unchanged(team):
                raise CheckpointError(
                    f"cannot draft with the multi-token prediction head: {error}. Without "
                    "speculate=True, the model does not need it"
                ) from error
            return None
        return head.requires_grad_(False).eval() if self._is_unchanged(team) else None

    def _is_unchanged(self, team: Team) -> bool:
        is_same = self._stats is not None and self._file_stats() == self._stats
        return all(team.gather(is_same, "the head's files"))

    def _file_stats(self) -> list[tuple[int, int, int]] | None:
        try:
            stats = [path.stat() for path in self._listed.files]
        except OSError:
            return None
        return [(stat.st_size, stat.st_mtime_ns, stat.st_ino) for stat in stats]


def _recipe_like(model: Decoder) -> Recipe | None:
    """Return the plain format that is nearest to most of the model's blocks. None means floats."""
    if not (weights := quantized_weights(model.layers)):
        return None
    wholes = (weight.cut.whole if weight.cut else weight for weight in weights)
    scheme = max(wholes, key=lambda weight: weight.shape.numel()).scheme
    return Recipe("fp8" if scheme.format == "fp8" else "int4" if scheme.bits <= 4 else "int8")
