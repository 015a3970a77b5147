"""Speculative decoding: runs guessed tokens with the last real one, in a single pass.

The pass gives logits after every guess. They are handed out one step at a time, for as long as
the token that the request samples is the one that was guessed. So sampling, stop rules and streams
work just as they do in plain steps, and a draft can change only the speed.

The ranks of a split model have their own clocks, so all of them follow the first one's plan.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from boostr.generation import prefill
from boostr.generation.draft_policy import (
    MODEL,
    PLAIN,
    DrafterRecord,
    PassCosts,
    Plan,
    Policy,
)
from boostr.generation.drafting import Drafter
from boostr.generation.head_drafter import HeadDrafter, own_drafter
from boostr.generation.model_drafter import ModelDrafter
from boostr.generation.ngrams import NGrams
from boostr.generation.request import Request
from boostr.generation.survey import Survey, survey_of
from boostr.models import Cache, Decoder, Output
from boostr.models.tentative import Draft
from boostr.ops import InvalidArgument
from boostr.runtime import agreement
from boostr.runtime.setting import op_setting

_RECORDING_SECONDS = 0.005  # for each layer, until a recording has been timed


@dataclass
class _Pass:
    """A tentative pass whose tokens are still being compared with the sampled ones."""

    cache: Cache
    start: int  # the cache's length before it
    draft: Draft  # the cache's note of it
    ids: list[int]  # the last real token, and then the draft
    out: Output
    plan: Plan
    survey: Survey
    fingerprint: object
    recorded: bool  # whether it was the first of its length
    drafting: float  # seconds
    seconds: float
    kept: int = 1  # how many of the ids are real so far


class Speculation:
    """Makes the decode passes of one request, while it has a cache of one row to itself."""

    @staticmethod
    def is_possible(model: Decoder, request: Request) -> bool:
        """By default, only the CPU's kernels are known to give the same bits in a longer pass."""
        asked = request.options.speculate
        return model.device.type == "cpu" if asked is None else asked is not False

    def __init__(self, model: Decoder, request: Request, is_callers_cache: bool) -> None:
        self.wants_to_draft = False  # if so, the runner must not start the next step early
        self._model, self._request, self._is_callers_cache = model, request, is_callers_cache
        self._drafter = _drafter_for(model, request)
        self._policy = _policy_for(model, request, self._drafter is not None)
        self._tokens: list[int] = []  # from position 0, with -1 for any that are unknown
        self._ngrams: NGrams | None = None  # built at the first decode step
        self._followed = 0  # how many of the request's new tokens those two have
        self._pass: _Pass | None = None
        self._settings: object = None  # as at the last pass
        self._ran_ahead_at: float | None = None
        self._has_given_up = False

    def observe(self, cache: Cache, out: Output) -> None:
        """Show the drafter the hidden states of a plain pass, which has just advanced the cache."""
        if self._drafter is not None:
            hidden = out.last_hidden_state[0]
            self._drafter.observe(cache.length() - len(hidden), hidden)

    def verified_logits(self, is_unchanged: bool) -> Tensor | None:
        """Return the logits [1, V] after the request's last token, if a draft has already run it.

        Otherwise the rest of the draft is undone. `is_unchanged` says that the model's modules
        are as they were when its decode step was recorded.
        """
        if (last := self._pass) is None:
            return None
        at = last.kept
        if (
            last.ids[at : at + 1] == self._request.tokens[-1:]
            and agreement.everywhere(
                is_unchanged and last.fingerprint == last.survey.fingerprint(), "a draft's logits"
            )
            and self._show(last.cache, last.draft, last.start + at + 1)
        ):
            last.kept += 1
            return last.out.logits[:, at]
        self.settle()
        return None

    def run(
        self, cache: Cache, plain_step: Callable[[Sequence[int]], Tensor], is_unchanged: bool
    ) -> Tensor:
        """Run the request's last token, with a draft if that pays. Return the logits [1, V]."""
        self.wants_to_draft, self._ran_ahead_at = False, None
        self._follow(cache, cache.length() + 1)
        survey = survey_of(self._model, cache, is_unchanged)
        settings, self._settings = self._settings, op_setting()
        # After any change a plain step comes first, since the survey goes by its recording.
        may_draft = survey is not None and settings == self._settings
        plan = self._plan(cache, survey) if survey and may_draft else PLAIN
        if agreement.team().size > 1:
            plan = self._leaders_plan(plan, cache, survey if may_draft else None)
        if survey and plan.length > 1:
            try:
                if (logits := self._run_draft(cache, plan, survey)) is not None:
                    return logits
            except MemoryError as error:  # the request may still fit without drafts
                agreement.confirm(error)
                self._has_given_up = True
        began, before = perf_counter(), cache.replay.recorded
        logits = plain_step(self._request.tokens[-1:])
        recorded = cache.replay.recorded not in (before, None)
        self._policy.note_plain(_finished(cache.device) - began, recorded=recorded)
        return logits

    def ran_ahead(self, cache: Cache) -> None:
        """Learn from a plain step that a GPU has started early, while it works on that step."""
        before, self._ran_ahead_at = self._ran_ahead_at, perf_counter()
        if before is not None:
            self._policy.note_plain(self._ran_ahead_at - before)
        if self._request.finish_reason is None:
            self._follow(cache, cache.length())
            survey = survey_of(self._model, cache, is_unchanged=True)
            self.wants_to_draft = survey is not None and self._plan(cache, survey).length > 1

    def settle(self) -> None:
        """Undo the drafted tokens that have not been accepted, and learn from their pass."""
        last, self._pass = self._pass, None
        if last is None:
            return
        cache, end, began = last.cache, last.start + last.kept, perf_counter()
        if self._show(cache, last.draft, end):
            cache.trim(0, reached := cache.nearest_trim(0, end))
            if reached < end:  # a user's own recurrent state goes back only to the pass's start
                prefill.extend(self._model, last.ids[reached - last.start : last.kept], cache)
        cache.forget_draft(last.draft)  # how far a later trim reaches must not depend on timing
        seconds = last.seconds + perf_counter() - began
        drafted, accepted, source = len(last.ids) - 1, last.kept - 1, last.plan.source
        self._request.drafted[source] += drafted
        self._request.accepted[source] += accepted
        cost = self._policy.note_pass(len(last.ids), seconds, recorded=last.recorded)
        if source == MODEL:
            self._policy.note_draft(drafted, accepted, last.drafting, cost)
        if self._drafter is not None:
            self._drafter.observe(last.start, last.out.last_hidden_state[0, : last.kept])

    @torch.no_grad()
    def close(self) -> None:
        self.settle()
        if isinstance(self._drafter, ModelDrafter):
            self._drafter.close()

    def _follow(self, cache: Cache, length: int) -> None:
        """Add the request's new tokens to the sequence, which is now `length` long."""
        request = self._request
        if self._ngrams is None:
            own = request.prompt + request.tokens
            before = length - len(own)  # the earlier turns in a caller's cache
            earlier = (cache.known_ids()[:before] if before else []) or [-1] * before
            self._tokens = earlier + own
            self._ngrams = NGrams(self._tokens)
        else:
            for token in request.tokens[self._followed :]:
                self._tokens.append(token)
                self._policy.note_guess(self._ngrams.match, self._ngrams.add(token))
        self._followed = len(request.tokens)

    def _plan(self, cache: Cache, survey: Survey) -> Plan:
        request, held = self._request, cache.length()
        if request.finish_reason is not None or self._has_given_up:
            return PLAIN
        assert self._ngrams is not None
        limit = min(cache.max_length, self._model.config.context_length or cache.max_length)
        remaining = request.budget - len(request.tokens)
        plan = self._policy.choose(self._ngrams.match, limit - held, remaining, survey.recordings)
        return PLAIN if plan is PLAIN or not self._allows(plan, cache, survey) else plan

    def _allows(self, plan: Plan, cache: Cache, survey: Survey) -> bool:
        if cache.crosses_rope_switch(0, plan.length):
            return False
        if self._request.options.speculate is None:
            return survey.is_exact(cache)
        return cache.rolls_back or not self._is_callers_cache

    def _leaders_plan(self, own: Plan, cache: Cache, survey: Survey | None) -> Plan:
        """Return the first rank's plan, if every rank can follow it."""
        if (plan := agreement.leaders(own, "a draft's plan")).length == 1:
            return PLAIN
        can_follow = survey is not None and self._allows(plan, cache, survey)
        return plan if agreement.everywhere(can_follow, "following a plan") else PLAIN

    def _draft(self, plan: Plan) -> list[int]:
        """A model's own head needs every rank. Only the first one runs a draft model."""
        assert self._ngrams is not None
        count, draft, leads = plan.length - 1, [], agreement.team().rank == 0
        if plan.source != MODEL:
            return self._ngrams.guess(count)
        if isinstance(self._drafter, HeadDrafter):
            draft = self._drafter.draft(self._tokens, count)
        else:
            with agreement.all_or_none("drafting"):
                if leads and self._drafter is not None:
                    draft = self._drafter.draft(self._tokens, count)
        return agreement.leaders(draft, "a draft")

    def _run_draft(self, cache: Cache, plan: Plan, survey: Survey) -> Tensor | None:
        """Return None if the drafter has no guess that the model can run."""
        began, last, start = perf_counter(), self._tokens[-1], cache.length()
        draft = self._draft(plan)
        drafted, size = perf_counter(), self._model.num_embeddings
        if not draft:
            self._policy.note_draft(plan.length - 1, 0, drafted - began, 1)
            return None
        ids = [t if 0 <= t < size else last for t in (last, *draft)]
        ids += [last] * (plan.length - len(ids))
        try:
            with cache.tentative():
                out: Output = self._model(torch.tensor([ids], device=cache.device), cache=cache)
        except InvalidArgument as error:  # such as an image's placeholder; the cache is unchanged
            agreement.confirm(error)
            return None
        finally:
            if cache.length() > start:
                self._show(cache, cache.draft(0), start + 1)
        # Only the pass itself shows these two.
        is_inexact = self._request.options.speculate is None and not cache.drafted_natively
        is_lasting = self._is_callers_cache and not cache.rolls_back
        if agreement.anywhere(is_inexact or is_lasting, "a draft's exactness"):
            cache.trim(0, start)
            self._has_given_up = True
            return None
        seconds = _finished(cache.device) - drafted
        is_new, state = survey.recordings.add(plan.length), survey.fingerprint()
        note = cache.draft(0)
        assert note is not None
        self._pass = _Pass(
            cache, start, note, ids, out, plan, survey, state, is_new, drafted - began, seconds
        )
        self.wants_to_draft = True
        return out.logits[:, 0]

    def _show(self, cache: Cache, draft: Draft | None, length: int) -> bool:
        """Make a caller's cache hold just the tokens given out, since a stream may be dropped.

        Returns False if the caller has used the cache since the pass, which undid the rest of it.
        """
        if not self._is_callers_cache:
            return True
        return cache.draft(0) is draft and cache.postpone_trim(0, length)


def _drafter_for(model: Decoder, request: Request) -> Drafter | None:
    asked = request.options.speculate
    if asked is None or isinstance(asked, bool):
        return own_drafter(model) if asked and not request.has_remote_drafter else None
    cache = request.options.cache
    capacity = request.capacity + (cache.length() if cache else 0)
    return ModelDrafter(asked, capacity, model.num_embeddings)


def _policy_for(model: Decoder, request: Request, has_drafter: bool) -> Policy:
    """Start from what earlier requests measured with the same number of threads."""
    timings, key = model.cache_pool.timings, torch.get_num_threads()
    if key not in timings:
        timings[key] = PassCosts(_RECORDING_SECONDS * len(model.layers)), WeakKeyDictionary()
    costs, records = timings[key]
    if not has_drafter:
        return Policy(costs)
    asked = request.options.speculate
    drafter = model.cache_pool if asked is True else asked  # the former stands for its own head
    return Policy(costs, records.setdefault(drafter, DrafterRecord()))


def _finished(device: torch.device) -> float:
    """Return the time once the device has done its work."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    return perf_counter()
