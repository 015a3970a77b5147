"""Reads an engine's prompts a slice at a time, starting from what its prefix store has kept."""

import contextlib
import itertools
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakSet

import torch
from torch import Tensor

from boostr.data.encoding import shared_length
from boostr.errors import CheckpointError
from boostr.generation import prefill
from boostr.generation.changes import ModelVersion
from boostr.generation.options import resolve
from boostr.generation.prefix_store import PrefixStore
from boostr.generation.prompt_scores import PromptScores, RecentScores
from boostr.generation.request import Request
from boostr.generation.stopping import EndTokens
from boostr.lora.rows import RowAdapted
from boostr.models import Cache, Decoder, Output
from boostr.models.overrides import may_pack
from boostr.models.segments import all_layers, layers_by_token
from boostr.ops import context
from boostr.runtime import agreement

SNAPSHOT_EVERY = 512  # tokens, at the most
# A snapshot ends a pass, and each pass reads all the weights. So one is skipped if it would save
# fewer tokens than this, and an old turn's if a later one is within twice as many.
WORTH_A_PASS = 64
_MOST_OVERTAKERS = 64  # how far down the queue to look for a short prompt


@dataclass
class Reading:
    """A prompt on its way into a cache of its own."""

    cache: Cache
    stops: deque[int]  # the lengths at which the remaining slices end
    scores: PromptScores | None


@dataclass
class _Trail:
    """What is needed to add a request's tokens to the store."""

    key: Hashable
    regime: tuple[int, ...]
    saved: int  # the row's length when it was last saved or restored


class Reader:
    def __init__(self, model: Decoder, watched: Decoder, budget: int) -> None:
        """`watched` is the caller's own model, whose weights `model` has."""
        self.store = PrefixStore(budget)
        self.readings: dict[Request, Reading] = {}
        self.changes = 0  # how often the model was found to have changed
        self._model, self._watched = model, watched
        self._version: ModelVersion | None = None
        self._ropes = prefill.ropes_of(model)
        self._scores = RecentScores()
        self._trails: dict[Request, _Trail] = {}  # of those begun since the model last changed
        self._has_overtaken = False
        self._may_group = False  # whether the model, as last checked, ignores pads and other rows
        self._may_keep = False  # whether a change to it would be noticed
        self._apart: WeakSet[Request] = WeakSet()  # those whose group has raised an exception

    def check_model(self) -> None:
        """If the model has changed, forget all that it computed before."""
        is_current = self._version is not None and self._version.is_current()
        if not agreement.everywhere(is_current, "the model's version"):
            self._version, self._ropes = ModelVersion(self._watched), prefill.ropes_of(self._model)
            self._may_group = agreement.everywhere(may_pack(self._watched), "packing")
            self._may_keep = agreement.everywhere(self._version.can_be_watched, "watching")
            self.changes += 1
            self.forget()

    def forget(self) -> None:
        self.store.clear()
        self._trails.clear()
        self._scores = RecentScores()

    def choose(self, waiting: Sequence[Request]) -> Request:
        """Return the oldest request, or between two of its slices one that needs just one."""
        may_overtake = waiting[0] in self.readings and not self._has_overtaken
        size = prefill.chunk_size(self._model.device)
        others = waiting[1:_MOST_OVERTAKERS] if may_overtake else ()
        begun = [request for request in others if request in self.readings]
        short = (r for r in others if len(r.prompt) - self._find(r)[0] <= size)
        chosen = next(itertools.chain(begun, short), waiting[0])
        self._has_overtaken = chosen is not waiting[0]
        return chosen

    def begin(self, request: Request) -> None:
        """Restore what the store has of the prompt, and plan the slices of the rest, if any."""
        self.check_model()
        prompt, scores = request.prompt, None
        cache, (start, seen) = self._model.new_cache(1, len(prompt)), self._find(request)
        key, regime = self._key(request), prefill.rope_regime(self._ropes, prompt)
        if request.options.prompt_logprobs:
            scores = PromptScores(self._model, request, self._scores.known(key, request))
        self.store.restore(key, prompt[:start], cache)
        request.cached_tokens = cache.length()
        if self._may_keep and self.store.budget:
            self._trails[request] = _Trail(key, regime, start)
        stops = agreement.leaders(self._stops(request, cache, seen), "a prompt's slices")
        self.readings[request] = Reading(cache, deque(stops), scores)

    def read(self, request: Request) -> Output:
        """Read the next slice of a prompt that has begun."""
        reading, prompt = self.readings[request], request.prompt
        cache, scores = reading.cache, reading.scores
        tokens = prompt[cache.length() : reading.stops.popleft()]
        out = prefill.one_pass(self._model, tokens, cache, len(prompt), last_only=scores is None)
        if scores is not None:
            scores.observe(cache, out)
        if reading.stops:
            self.save(request, cache, 0)
        elif scores is not None:
            scores.finish()
            if trail := self._trails.get(request):
                self._scores.add(trail.key, request, scores.scores)
        return out

    def group(self, waiting: Sequence[Request]) -> list[Request]:
        """Begin and return the first prompts, as far as reading them in one pass saves time.

        A pass has a fixed cost, about that of a sixteenth of a full slice. So each further prompt
        may bring so many pads, or so many tokens that it could have taken from the store later.
        """
        size = prefill.chunk_size(self._model.device)
        group: list[Request] = []
        counts: list[int] = []
        for request in waiting if self._may_group and len(waiting) > 1 else ():
            options, reading = request.options, self.readings.get(request)
            # Scores and drafters need their own pass's hidden states.
            if options.prompt_logprobs or options.speculate or request in self._apart:
                break
            start = reading.cache.length() if reading else self._find(request)[0]
            counts.append(len(request.prompt) - start)
            padded = max(counts) * len(counts)
            # A long prefix would take longer to copy into the group than a pass of its own takes.
            if max(start, padded) > size or padded - sum(counts) > len(group) * size // 16:
                break
            alike = (r.prompt for r in group if self.store.budget and r.adapter == request.adapter)
            shared = max((shared_length(other, request.prompt[:-1]) for other in alike), default=0)
            if shared - start > min(counts[-1] // 2, size // 16):
                break
            if reading is None:
                with agreement.suppress(Exception):  # it is raised again in the request's own turn
                    self.begin(request)
            if request not in self.readings or len(self.readings[request].stops) > 1:
                break
            group.append(request)
        return group

    def read_group(self, group: Sequence[Request]) -> tuple[Cache, Tensor, int] | None:
        """Return a cache with a row for each prompt, the logits [B, V], and the tokens read.

        After an exception this returns None, and each prompt is then read alone, to find whose.
        """
        branches = [prefill.Branch(r.prompt, len(r.prompt), self.readings[r].cache) for r in group]
        try:
            select(self._model, [request.adapter for request in group])
            cache = prefill.new_cache(self._model, branches)
            logits = prefill.last_logits(self._model, branches, cache)
        except Exception as error:
            agreement.confirm(error)
            self._apart.update(group)
            return None
        for request in group:
            del self.readings[request]
        return cache, logits, sum(branch.count for branch in branches)

    def is_due(self, request: Request) -> bool:
        """Return whether a running request's row should be saved before its next step."""
        trail, held = self._trails.get(request), len(request.prompt) + len(request.tokens) - 1
        # A whole prompt is saved once its first token is out, unless it only adds the header.
        least = request.header + 1 if len(request.tokens) == 1 else SNAPSHOT_EVERY
        return trail is not None and held - trail.saved >= least

    def save(self, request: Request, cache: Cache, row: int) -> None:
        """Add a request's row to the store, if reading its tokens afresh would give the same."""
        if (trail := self._trails.get(request)) is None or trail.saved == cache.length(row):
            return
        self.check_model()
        trail.saved, tokens = cache.length(row), cache.known_ids(row)
        longest = max(tokens, request.prompt, key=len)
        if request in self._trails and prefill.rope_regime(self._ropes, longest) == trail.regime:
            with agreement.suppress(MemoryError, torch.OutOfMemoryError):
                self.store.save(trail.key, tokens, cache, row)

    def release(self, request: Request) -> None:
        self.readings.pop(request, None)
        self._trails.pop(request, None)

    def _key(self, request: Request) -> Hashable:
        regime = prefill.rope_regime(self._ropes, request.prompt)
        return request.adapter, context.requested_backend(), regime

    def _find(self, request: Request) -> tuple[int, int]:
        """As `PrefixStore.find`. An answer needs the last token run, and a score its own."""
        key, most = self._key(request), len(request.prompt) - bool(request.budget)
        if request.options.prompt_logprobs:
            most = len(self._scores.known(key, request))
        return self.store.find(key, request.prompt[:most])

    def _stops(self, request: Request, cache: Cache, seen: int) -> list[int]:
        """Cut the rest of a prompt where snapshots are wanted, and then into even slices."""
        length, size = len(request.prompt), prefill.chunk_size(self._model.device)
        cuts = [cache.length(), length]
        if request in self._trails and layers_by_token(cache, length) != all_layers(cache):
            cuts[1:1], size = self._snapshots(request, cache.length(), seen), SNAPSHOT_EVERY
        stops = []
        for start, stop in itertools.pairwise(dict.fromkeys(cuts)):
            count = -((start - stop) // size)
            least, longer = divmod(stop - start, count)
            stops += [start + n * least + min(n, longer) for n in range(1, count + 1)]
        return stops

    def _snapshots(self, request: Request, start: int, seen: int) -> list[int]:
        """Return the lengths from which later prompts are likely to go their own way.

        They are the ends of turns, the place where this prompt left the earlier ones, and a few
        near the end of a long text without turns.
        """
        prompt = request.prompt
        last = len(prompt) - (request.header or (request.options.n > 1))
        ends = {token for token in set(prompt[start:last]) if token in self._turn_ends}
        turns = [at + 1 for at in range(start, last - 1) if prompt[at] in ends]
        kept = turns[-2:]
        for turn in reversed(turns[:-2]):
            if kept[0] - turn >= 2 * WORTH_A_PASS:
                kept.insert(0, turn)
        if not turns and last - start > 4 * SNAPSHOT_EVERY:
            kept += range(last - SNAPSHOT_EVERY, last, 2 * WORTH_A_PASS)
        kept += [seen] * (seen - start >= WORTH_A_PASS)
        return sorted({at for at in (*kept, last) if start < at < len(prompt)})

    @cached_property
    def _turn_ends(self) -> EndTokens:
        """The model's own end tokens, whatever a request asks to stop at."""
        with contextlib.suppress(CheckpointError):  # `score` works whatever the settings are
            return resolve(self._model, {}).end_tokens
        return EndTokens()


def select(model: Decoder, adapters: Sequence[str | None] | str | None) -> None:
    """Choose the adapter of each row, or one for all, if the model serves any."""
    if isinstance(model, RowAdapted):
        model.select(adapters)
