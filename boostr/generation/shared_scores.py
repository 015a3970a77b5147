"""Scoring in an `Engine`, where a context is read through the kept prefixes, as a prompt is."""

from contextlib import nullcontext
from functools import partial

import torch

from boostr.generation import prefill
from boostr.generation.options import Options
from boostr.generation.reader import WORTH_A_PASS, Reader, select
from boostr.generation.reply_format import ReplyFormat
from boostr.generation.request import Request, ScoreRequest
from boostr.generation.scoring import ScoreTree
from boostr.models import Decoder
from boostr.models.modes import evaluating
from boostr.runtime import agreement


class SharedScores(ScoreTree):
    """Scores one call's choices at a time, so that an adapter or an error is that call's alone."""

    def __init__(self, model: Decoder, reader: Reader) -> None:
        super().__init__(model)
        self._reader = reader
        self._calls: dict[int, dict[ScoreRequest, None]] = {}  # by their context, a shared list
        self._current: dict[ScoreRequest, None] = {}
        self._context: Request | None = None  # the current call's, while it is being read

    def add(self, request: ScoreRequest) -> None:
        self._calls.setdefault(id(request.context), {})[request] = None

    def discard(self, request: ScoreRequest) -> None:
        super().discard(request)
        self._current.pop(request, None)
        self._calls.get(id(request.context), {}).pop(request, None)
        self._calls = {context: call for context, call in self._calls.items() if call}
        if not self._current:
            self._drop_context()

    @torch.no_grad()
    def step(self) -> list[ScoreRequest]:
        if is_new := not self._current:
            self._current = self._calls.pop(next(iter(self._calls)))
            self._added |= self._current
        select(self._model, next(iter(self._current)).adapter)
        try:
            if is_new:
                self._begin_context()
            if self._read_context():
                return []
            with evaluating(self._model) if self._model.training else nullcontext():
                finished = super().step()
        except Exception as error:
            agreement.confirm(error)
            finished = [*self._current]
            self._added, self._groups, self._reading = {}, [], None
            for request in finished:
                request.error = error.with_traceback(None)
        self._drop_context()
        for request in finished:
            del self._current[request]
        return finished

    def _begin_context(self) -> None:
        """Make a prompt of the context, but for the last token, whose logits the choices need."""
        model, first = self._model, next(iter(self._current))
        prompt, regime = first.context[:-1], partial(prefill.rope_regime, prefill.ropes_of(model))
        is_alike = all(regime(request.tokens) == regime(prompt) for request in self._current)
        # In training mode, the kept prefixes may have been read with dropout.
        if len(prompt) < WORTH_A_PASS or model.training or not is_alike:
            return
        form = ReplyFormat(lambda: model.tokenizer, {}, raw=True)
        options = Options(max_new_tokens=0, temperature=0, reply_format=form)
        self._context = Request(model, prompt, options)
        self._context.adapter = first.adapter
        self._reader.begin(self._context)
        self._prefix = self._reader.readings[self._context].cache

    def _read_context(self) -> bool:
        """Read a slice of the context, and return True, unless it has all been read."""
        if (context := self._context) is None or not self._reader.readings[context].stops:
            return False
        self._reader.read(context)
        self._reader.save(context, self._reader.readings[context].cache, 0)
        return True

    def _drop_context(self) -> None:
        if self._context is not None:
            self._reader.release(self._context)
        self._context = self._prefix = None
