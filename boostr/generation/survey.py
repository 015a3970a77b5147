"""What speculation must know of a model. Finding it out walks the modules, so it is kept."""

import weakref
from functools import cached_property
from itertools import chain

import torch
from torch import Tensor

from boostr.generation.draft_policy import Recordings
from boostr.models import Cache, Decoder
from boostr.models.overrides import forward_of, hooks_of, runs_as
from boostr.runtime.foreign import foreign_modules, has_users_code
from boostr.runtime.setting import op_setting

_FORWARD = Decoder.forward


class Survey:
    """Holds for as long as a cache's recorded decode step does, and refers to no module strongly.

    Each fact is found when it is first needed, so an answer that drafts nothing pays nothing.
    """

    def __init__(self, model: Decoder) -> None:
        self.recordings = Recordings()
        self._reference = weakref.ref(model)

    def is_exact(self, cache: Cache) -> bool:
        """Return whether drafts change no bit of any result, and no code of a user's sees them."""
        step = cache.replay.recorded  # torch's own kernels may round differently for more tokens
        is_exact = step is not None and step.is_native and cache.rolls_back and cache.drafts_exactly
        return is_exact and runs_as(self._model, _FORWARD) and self._is_pure

    def fingerprint(self) -> object:
        """Return a value that follows the changes to a pass that leave its recording valid."""
        edits, model = sum([tensor._version for tensor in self._weights]), self._model
        return edits, op_setting(), hooks_of(model), forward_of(model)

    @property
    def _model(self) -> Decoder:
        model = self._reference()
        assert model is not None
        return model

    @cached_property
    def _is_pure(self) -> bool:
        model = self._model
        training = (vars(module) for module in model.modules() if module.training)
        is_random = any(own.get("dropout") or own.get("jitter") for own in training)
        # Even a user's layer that is replayable may treat a longer pass differently.
        is_foreign = has_users_code(model) or [*foreign_modules(model, opt_in="")]
        return not is_random and not is_foreign

    @cached_property
    def _weights(self) -> list[Tensor]:
        tensors = chain(self._model.parameters(), self._model.buffers())
        return [tensor for tensor in tensors if not torch.is_inference(tensor)]


_surveys: weakref.WeakKeyDictionary[object, Survey] = weakref.WeakKeyDictionary()


def survey_of(model: Decoder, cache: Cache, is_unchanged: bool) -> Survey | None:
    """Return None if the model has changed since the cache's last plain step, if it had one."""
    key = cache.replay.recorded or cache.replay
    if not is_unchanged:
        _surveys.pop(key, None)
        return None
    if (survey := _surveys.get(key)) is None or survey._reference() is not model:
        _surveys[key] = survey = Survey(model)
    return survey
