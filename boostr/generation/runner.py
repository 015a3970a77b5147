"""The runner: owns the cache in which requests decode, and makes the engine's forward passes."""

from collections.abc import Sequence
from dataclasses import replace
from operator import itemgetter

import torch
from torch import Tensor

from boostr.generation import prefill
from boostr.generation.lockstep import lockstep_of
from boostr.generation.next_tokens import add_tokens
from boostr.generation.prefixes import Prefixes
from boostr.generation.prompt_scores import PromptScores
from boostr.generation.request import Request
from boostr.generation.sampler import Sample
from boostr.generation.scoring import ScoreTree
from boostr.generation.speculation import Speculation
from boostr.models import Cache, Decoder, Output
from boostr.models.cache_pool import bucketed, bucketed_rows
from boostr.models.decoder import unwrapped
from boostr.models.inputs import id_column, vouched
from boostr.models.overrides import runs_as
from boostr.runtime import agreement
from boostr.runtime.devices import captures_graphs

_FORWARD = Decoder.forward
_IDLE_LENGTH = 64  # a row with no request decodes dummy tokens, and is reset after this many
_CAPTURE_TOKENS = 1024  # dummy tokens that take a GPU about as long as capturing a graph


class Runner:
    """Decodes up to `max_rows` requests together. With `cache`, it continues that one-row cache.

    A recorded step is valid for one shape of cache, so the shape changes as seldom as it can. Each
    shape comes from the model's pool, with its recording, if an earlier call left it there.
    """

    def __init__(self, model: Decoder, max_rows: int = 1, cache: Cache | None = None) -> None:
        model = unwrapped(model)  # replayed steps are faster than torch.compile's graphs
        self.max_rows, self.cache, self.keeps_cache = max_rows, cache, cache is not None
        self.scores, self.lockstep = ScoreTree(model), lockstep_of(model)
        self._model, self._prefixes = model, Prefixes(model)
        self._rows: dict[Request, int] = {}  # in the order of the rows
        self._prefilled: dict[Request, tuple[Cache, int]] = {}  # where each prompt lies meanwhile
        self._next_logits: Tensor | None = None  # if the next decode pass has already been made
        self._speculations: dict[Request, Speculation] = {}
        self._is_alone = max_rows == 1  # whether no request can join before the next step
        self._idle_tokens = 0  # decoded in vain, since the cache got its shape
        self.steps_owed = 0  # how many decode steps should follow the latest prefill
        self._trusted = False  # as given to `Scheduler.step`
        self._checked = False  # whether no user code has run since the recording was last checked

    @property
    def model(self) -> Decoder:
        return self._model

    @property
    def is_ahead(self) -> bool:
        """Whether a step has been started early, and must be decoded before a request joins."""
        return False

    def begin_step(self, trusted: bool) -> None:
        self._trusted, self._checked = trusted, self._checked and trusted

    @torch.no_grad()
    def prefill(self, waiting: Sequence[Request]) -> Sequence[Request]:
        """Prefill as many of the first requests as fill a pass, sample for them, and return them.

        Raises MemoryError before any of them has changed.
        """
        if waiting[0].options.prompt_logprobs:
            self._prefill_scored(waiting[0])
            return waiting[:1]
        if self.max_rows == 1:
            self._prefill_in_place(waiting[0], waiting[1:])
            return waiting[:1]
        model, prompts = self._model, [request.prompt for request in waiting]
        most = min(self.max_rows, prefill.max_group_rows(model, max(map(len, prompts))))
        requests: dict[prefill.Branch, Request] = {}
        for count, request in enumerate(waiting[:most], 1):
            requests[self._prefixes.branch(request.prompt, prompts[count:])] = request
            if sum(branch.count for branch in requests) >= prefill.chunk_size(model.device):
                break
        groups = prefill.grouped(model, [*requests])
        for group, cache in [(group, prefill.new_cache(model, group)) for group in groups]:
            logits = prefill.last_logits(model, group, cache)
            add_tokens([requests[branch] for branch in group], logits)
            self._prefilled |= {requests[branch]: (cache, row) for row, branch in enumerate(group)}
        return waiting[: len(requests)]

    def place(self, request: Request, upcoming: Sequence[Request]) -> None:
        """Copy a prefilled request into a free row. Raises MemoryError if there can be none."""
        if request not in self._rows:
            cache, row = self._free_row(request, upcoming)
            cache.copy_row(row, *self._prefilled.pop(request))
            self._rows = dict(sorted((self._rows | {request: row}).items(), key=itemgetter(1)))

    @torch.no_grad()
    def decode(self, *, may_shrink: bool) -> None:
        """Add a token to each request that has a row. `may_shrink` lets idle rows be dropped."""
        assert self.cache is not None
        if may_shrink and 2 * len(self._rows) <= self.cache.batch_size:
            with agreement.suppress(MemoryError):
                self._shrink(self.cache)
        logits, self._next_logits = self._next_logits, None
        if logits is not None or (logits := self._decode_last_tokens()) is not None:
            self._sample(logits)

    def release(self, request: Request) -> None:
        """Free whatever a request holds."""
        self._prefilled.pop(request, None)
        if self._rows.pop(request, None) is not None:
            self._next_logits = None
        if (speculation := self._speculations.pop(request, None)) is not None:
            speculation.close()

    def free_memory(self) -> bool:
        """With no request running, drop something that is kept for speed. False if nothing is."""
        if self.cache is not None and not self.keeps_cache:
            self.cache = None
            return True
        return self._clear_pool() or self._prefixes.free_memory()

    def close(self) -> None:
        if not self.keeps_cache:
            self._replace_cache(None)

    def _prefill_scored(self, request: Request) -> None:
        """Read the whole of a prompt whose tokens' log-probabilities are wanted."""
        model, prompt = self._model, request.prompt
        cache, scores = model.new_cache(1, len(prompt)), PromptScores(model, request)
        try:
            logits = prefill.extend(model, prompt, cache, observe=scores.observe, last_only=False)
        except FloatingPointError as error:
            agreement.confirm(error)
            return request.fail(error)
        scores.finish()
        if request.finish_reason is None:
            add_tokens([request], logits)
        self._prefilled[request] = cache, 0

    def _prefill_in_place(self, request: Request, upcoming: Sequence[Request]) -> None:
        """With one row, the prompt goes straight into the cache in which it will decode."""
        speculation = self._speculation_of(request)
        observe = speculation.observe if speculation else None
        if self.keeps_cache:
            tokens, cache = request.uncached, self._make_room(request, 0, len(request.uncached))
            if request.header and cache.needs_marks:
                settled, tokens = tokens[: -request.header], tokens[-request.header :]
                if settled:
                    later = len(tokens)
                    prefill.extend(self._model, settled, cache, upcoming=later, observe=observe)
                cache.mark()
        else:
            branch = self._prefixes.branch(request.prompt, (later.prompt for later in upcoming))
            tokens, (cache, _) = request.prompt[branch.start :], self._free_row(request, upcoming)
            cache.reset_row(0)
            if branch.source is not None:
                cache.restore(branch.source)
        logits = prefill.extend(self._model, tokens, cache, observe=observe)
        self._rows[request] = 0
        if request.finish_reason is None:
            self._sample(logits)

    def _sample(self, logits: Tensor) -> None:
        """Give each request that has a row its next token, from logits [requests, V]."""
        first, *_ = requests = [*self._rows]
        count = len(first.tokens)
        self._checked &= not any(request.options.logits_processor for request in requests)
        if self._can_run_ahead(first):
            sample = Sample(requests, logits)
            limit = max(logits.shape[1], (first.forced_token or 0) + 1)
            self._next_logits = self._forward(vouched(sample.ids.view(-1, 1), limit))
            sample.commit()
            if self.cache and (speculation := self._lone_speculation()):
                speculation.ran_ahead(self.cache)
        else:
            add_tokens(requests, logits)
        if self.keeps_cache and first.error is None and len(first.tokens) > count:
            # The caller's cache must hold every token given out, even if the stream is dropped.
            self._next_logits = self._decode_last_tokens()
            assert self.cache is not None
            self.cache.histories[0].has_answer = True

    def _can_run_ahead(self, request: Request) -> bool:
        """A GPU can start the next step before the token reaches the host, and so never idles."""
        cache = self.cache
        if cache is None or cache.replay.recorded is None or not cache.replay.recorded.asynchronous:
            return False
        return (
            self._is_alone
            and agreement.team().size == 1  # or else the token comes from the leader
            and cache.batch_size == 1
            and self._trusted
            and not (self.keeps_cache or request.options.logits_processor)
            and len(request.tokens) + 1 < request.budget
            and cache.length() < cache.max_length
            and not cache.crosses_rope_switch(0, 1)
            and self._unobserved()
            and not ((speculation := self._lone_speculation()) and speculation.wants_to_draft)
        )

    def _decode_last_tokens(self) -> Tensor | None:
        """Run each request's last token, and return logits [requests, V], or None if all fail."""
        if self.cache and (speculation := self._lone_speculation()):
            self._checked = self._checked or not self.cache.replay.outdated()
            if (logits := speculation.verified_logits(self._checked)) is not None:
                return logits
        for request, row in [*self._rows.items()]:
            try:
                self._make_room(request, row, 1)
            except MemoryError as error:
                agreement.confirm(error)
                request.fail(error)
                del self._rows[request]
        if not self._rows or (cache := self.cache) is None:
            return None
        if speculation := self._lone_speculation():
            return speculation.run(cache, self._forward, self._checked)
        last = {row: request.tokens[-1] for request, row in self._rows.items()}
        for row in range(cache.batch_size):
            if row not in last and cache.length(row) >= min(_IDLE_LENGTH, cache.max_length):
                cache.reset_row(row)
        logits = self._forward([last.get(row, 0) for row in range(cache.batch_size)])
        if max(last) < len(last):
            return logits if len(last) == cache.batch_size else logits[: len(last)]
        return logits.index_select(0, id_column([*last], cache.device, is_private=False)[:, 0])

    def _forward(self, tokens: Sequence[int] | Tensor) -> Tensor:
        """Run one token, or ids [rows, 1], in every row. Return the logits [rows, V]."""
        assert self.cache is not None
        replay, is_private = self.cache.replay, self._unobserved()
        if not isinstance(tokens, Tensor):
            tokens = id_column(tokens, self.cache.device, is_private=is_private)
        replay.trusted = self._checked and is_private
        try:
            out: Output = self._model(tokens, cache=self.cache)
        finally:
            replay.trusted = False
        self._checked = True
        if speculation := self._lone_speculation():
            speculation.observe(self.cache, out)
        return out.logits[:, -1]

    def _lone_speculation(self) -> Speculation | None:
        """Only a request that runs alone speculates. A batch already shares each weight's read."""
        is_lone = self.cache is not None and self.cache.batch_size == len(self._rows) == 1
        return self._speculation_of(next(iter(self._rows))) if is_lone else None

    def _speculation_of(self, request: Request) -> Speculation | None:
        if request not in self._speculations and Speculation.is_possible(self._model, request):
            self._speculations[request] = Speculation(self._model, request, self.keeps_cache)
        return self._speculations.get(request)

    def _make_room(self, request: Request, row: int, new: int) -> Cache:
        """Prepare a row for `new` more tokens: recompute stale keys, and grow the cache if full."""
        cache = self.cache
        assert cache is not None
        held = cache.length(row)
        if cache.crosses_rope_switch(row, new):
            tokens = cache.known_ids() if self.keeps_cache else request.prompt + request.tokens
            if not tokens:
                raise ValueError(
                    "past longrope's threshold the cached tokens must be read again, but this "
                    "cache was not filled from token ids; pass the whole prompt with a new cache"
                )
            fresh = cache._empty(1, held)
            prefill.extend(self._model, tokens[:held], fresh, upcoming=new)
            ids, scaled_for = fresh.histories[0].ids, fresh.histories[0].scaled_for
            history = cache.histories[row]  # whose marks hold stale keys too
            fresh.histories[0] = replace(history, ids=ids, scaled_for=scaled_for, marks=())
            cache.restore(fresh, row)
        self.cache = cache.with_capacity(held + new)
        return self.cache

    def _free_row(self, request: Request, upcoming: Sequence[Request]) -> tuple[Cache, int]:
        """Return the cache and a row of it for the request, after enlarging it if need be."""
        rows, length = (self.cache.batch_size, self.cache.max_length) if self.cache else (0, 0)
        if len(self._rows) == rows or length < request.capacity:
            self._grow([*self._rows, request], upcoming)
        assert self.cache is not None
        return self.cache, min(set(range(len(self._rows) + 1)).difference(self._rows.values()))

    def _grow(self, present: Sequence[Request], upcoming: Sequence[Request]) -> None:
        """Reshape for the upcoming requests too if memory allows, else for as few as must run."""
        if not self._rows:
            self._replace_cache(None)
        rows, device = self._rows_for(len(present) + len(upcoming)), self._model.device
        needed = max(request.capacity for request in present)
        length = bucketed(max([needed, *(request.capacity for request in upcoming)]), rows, device)
        while (rows, length) != (len(present), needed):
            with agreement.suppress(MemoryError):
                return self._reshape(rows, length)
            rows, length = rows if length > needed else max(rows // 2, len(present)), needed
        self._reshape(rows, needed)

    def _shrink(self, cache: Cache) -> None:
        """Drop the idle rows. If that takes a new graph, wait until they have cost as much."""
        shape, device = (self._rows_for(len(self._rows)), cache.max_length), cache.device
        self._idle_tokens += cache.batch_size - shape[0]
        is_due = not captures_graphs(device) or self._idle_tokens >= _CAPTURE_TOKENS
        if shape[0] < cache.batch_size and (is_due or self._model.cache_pool.has(*shape, device)):
            self._reshape(*shape)

    def _rows_for(self, count: int) -> int:
        rounds = captures_graphs(self._model.device)  # where an idle row costs next to nothing
        return min(bucketed_rows(count) if rounds else count, self.max_rows)

    def _reshape(self, rows: int, length: int) -> None:
        """Move the running requests to the first rows of a cache of this shape."""
        model, pool = self._model, self._model.cache_pool
        for speculation in self._speculations.values():
            speculation.settle()
        cache = pool.take(rows, length, model.device) if self._unobserved() else None
        try:
            cache = cache or model.new_cache(rows, length)
        except MemoryError as error:
            agreement.confirm(error)
            if not self._clear_pool():
                raise
            cache = model.new_cache(rows, length)
        for row, old in enumerate(self._rows.values()):
            assert self.cache is not None
            cache.copy_row(row, self.cache, old)
        self._rows = {request: row for row, request in enumerate(self._rows)}
        self._replace_cache(cache)

    def _clear_pool(self) -> bool:
        return agreement.anywhere(self._model.cache_pool.clear(), "clearing the pool")

    def _replace_cache(self, cache: Cache | None) -> None:
        old, self.cache, self._idle_tokens = self.cache, cache, 0
        if old is not None and self._unobserved():
            self._model.cache_pool.put(old)

    def _unobserved(self) -> bool:
        """Return whether no hook or override on the model itself can see, or keep, the cache."""
        return runs_as(self._model, _FORWARD)
