"""The tokens and the strings at which an answer ends."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

from boostr.checkpoint.tokenizer import LazyTokenizer
from boostr.data.end_tokens import all_ends
from boostr.errors import CheckpointError
from boostr.models import Decoder


class EndTokens:
    """The `listed` end tokens and, given a model, those of its tokenizer and chat template.

    Loading a tokenizer takes seconds, which a caller who passes token ids should not have to pay.
    So it is loaded only once the model generates one of the tokenizer's added tokens.
    """

    def __init__(
        self,
        listed: Collection[int] = (),
        model: Decoder | None = None,
        template_args: Mapping[str, Any] | None = None,
    ) -> None:
        self._listed, self._template_args = frozenset(listed), template_args or {}
        self._model = model if model is not None and model.metadata.load_tokenizer else None
        load = None if model is None else model.metadata.load_tokenizer
        self._candidates = load.added_ids if isinstance(load, LazyTokenizer) else None

    def __contains__(self, token: int) -> bool:
        if self._candidates is not None and token not in self._candidates:
            return token in self._listed
        return token in self.all

    @cached_property
    def all(self) -> frozenset[int]:
        if (model := self._model) is not None:
            with contextlib.suppress(CheckpointError):  # ids must work with a broken tokenizer
                configs = model.generation_config, model.config.source
                return self._listed.union(all_ends(*configs, model.tokenizer, self._template_args))
        return self._listed


class StopFilter:
    """Passes text on up to the first stop string, holding back what might be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = set(stops), ""
        self.match: str | None = None  # the stop string that was reached

    @property
    def stopped(self) -> bool:
        return self.match is not None

    def add(self, piece: str, *, last: bool = False) -> str:
        if self.stopped:
            return ""
        text = self._held + piece
        if found := [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            safe, self.match = min(found)
        else:
            starts = (i for i in range(len(text)) for s in self._stops if s.startswith(text[i:]))
            safe = len(text) if last else next(starts, len(text))
        self._held = text[safe:]
        return text[:safe]
