"""`generate_batch`: rows decode together, and a finished row's place goes to the next prompt."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from boostr.generation import passes, sampler
from boostr.generation.completion import Completion, Draft
from boostr.generation.options import Options, resolve
from boostr.generation.prompts import Prompt, encode
from boostr.models import Cache, Decoder

_READ_AHEAD = 4  # batches of prompts that may be taken while the oldest is unanswered


def generate_batch(
    model: Decoder, prompts: Iterable[Prompt], **options: Any
) -> Iterator[Completion]:
    """Answer each prompt as `generate` would, lazily and in order, `batch_size` at a time.

    Prompt i uses `seed + i`. A bad prompt raises when its turn comes, after the answers before it.
    """
    if isinstance(prompts, str | Mapping):
        raise TypeError("generate_batch takes an iterable of prompts; for one, use generate")
    return _answers(model, iter(prompts), resolve(model, options, batch=True))


def _answers(model: Decoder, prompts: Iterator[Prompt], options: Options) -> Iterator[Completion]:
    drafts = (
        Draft(model, encode(model, prompt, options), options, row=row)
        for row, prompt in enumerate(prompts)
    )
    waiting: deque[Draft] = deque()  # in the prompts' order
    rows = _Rows(model, options)
    failure: Exception | None = None
    exhausted = yielded = False
    while waiting or not exhausted:
        room = min(rows.vacancies(), _READ_AHEAD * options.batch_size - len(waiting))
        room = 0 if exhausted else room
        admitted: list[Draft] = []
        try:
            while len(admitted) < room:
                admitted.append(next(drafts))
        except Exception as error:
            exhausted, failure = True, None if isinstance(error, StopIteration) else error
        waiting += admitted
        rows.admit([draft for draft in admitted if draft.finish_reason is None])
        rows.step(shrink=exhausted, undisturbed=not (room or yielded or options.logits_processor))
        yielded = False
        while waiting and waiting[0].finish_reason is not None:
            yielded = True
            yield waiting.popleft().completion()
    if failure is not None:
        raise failure


class _Rows:
    """The drafts that share a cache. It keeps its shape, so that its recorded step stays valid."""

    def __init__(self, model: Decoder, options: Options) -> None:
        self._model, self._options = model, options
        self._cache: Cache | None = None
        self._drafts: dict[int, Draft] = {}  # by row of the cache

    def vacancies(self) -> int:
        return self._options.batch_size - len(self._drafts)

    def admit(self, drafts: list[Draft]) -> None:
        """Each prompt is read alone, so no work goes into padding."""
        for draft in drafts:
            own = self._model.new_cache(1, len(draft.prompt))
            sampler.extend([draft], passes.prefill(self._model, draft.prompt, own), self._options)
            if draft.finish_reason is None:
                length = max(passes.room(len(d.prompt), d.budget) for d in drafts)
                cache = self._cache or self._model.new_cache(len(drafts), length)
                cache = self._cache = passes.with_room(cache, length)
                row = min(set(range(len(self._drafts) + 1)) - self._drafts.keys())
                if row == len(cache._lengths):  # the first prompts did not fill a batch
                    cache = self._cache = cache.select([*range(row), *[0] * self.vacancies()])
                cache._put(row, own)
                self._drafts[row] = draft

    def step(self, *, shrink: bool, undisturbed: bool) -> None:
        if self._cache is None or not self._drafts:
            return
        if shrink and 2 * len(self._drafts) <= len(self._cache._lengths):
            self._cache = self._cache.select(list(self._drafts))
            self._drafts = dict(enumerate(self._drafts.values()))
        tokens = [0] * len(self._cache._lengths)
        for row in range(len(tokens)):
            if draft := self._drafts.get(row):
                tokens[row] = draft.tokens[-1]
                if passes.goes_stale(self._model, self._cache, row, 1):
                    passes.refresh(self._model, self._cache, row, draft.prompt + draft.tokens, 1)
            else:
                self._cache._lengths[row] = 0  # a vacant row idles at its first position
        self._cache = passes.with_room(self._cache, max(self._cache._lengths) + 1)
        logits = passes.decode(self._model, tokens, self._cache, undisturbed=undisturbed)
        rows = sorted(self._drafts)
        logits = logits if len(rows) == len(tokens) else logits[rows]
        sampler.extend([self._drafts[row] for row in rows], logits, self._options)
        self._drafts = {row: d for row, d in self._drafts.items() if d.finish_reason is None}
