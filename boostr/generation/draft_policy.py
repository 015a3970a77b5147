"""Chooses how many tokens to draft, and from which source, by measured acceptance and cost.

It has no tensors and no clock. Costs are counted in plain decode steps, so that they stay true
when the machine's speed changes. A pass of length L runs the last token and L - 1 drafted ones.
"""

import bisect
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import median_low
from typing import NamedTuple

from boostr.generation.ngrams import LONGEST_MATCH

LENGTHS = 2, 4, 8, 16  # of passes. They are few, since each needs a recording of its own
NGRAMS, MODEL = "n-grams", "model"

# How often an n-gram's guess is right, by the shortest match of each class. A request starts from
# these, and learns its own.
_NGRAM_RATES = {1: 0.1, 2: 0.3, 3: 0.4, 4: 0.55, 6: 0.75, 10: 0.9, 20: 0.95}
_CLASS = [bisect.bisect([*_NGRAM_RATES], match) - 1 for match in range(LONGEST_MATCH + LENGTHS[-1])]
_PRIOR_WEIGHT, _MEMORY = 6, 32  # in guesses: what a starting rate counts for, and how far back
# Until they are measured: the cost of one more token in a pass, the cost of drafting one with a
# model, and how often that is right at each depth. They are hopeful, so that each gets a trial.
_TOKEN_COST, _DRAFT_COST, _MODEL_RATES = 0.15, 0.1, (0.75, 0.7, 0.7)
_LEAST_GAIN = 1.1  # a smaller expected speed-up is within the error of the estimates
_SAMPLES = 5  # the latest timings, whose median ignores an interruption
_FRESH = 8  # passes for which a plain step's time is taken to hold
_PATIENCE = 256  # decisions, after which a pass's worst timing is dropped
_HORIZON = 128  # tokens; an answer cannot be relied on to last longer
_TRIAL_SHARE, _SHORTEST_REST = 0.01, 64  # of the time, and in decisions: see `DrafterRecord`

_lock = threading.Lock()  # over the samples of `PassCosts`


class Plan(NamedTuple):
    length: int  # 1 is a plain step
    source: str = NGRAMS
    tokens: float = 1.0  # how many it is expected to give
    cost: float = 1.0  # for each of them


PLAIN = Plan(1)


class Rates:
    """For each class of guess, the running mean of how often it was right."""

    def __init__(self, priors: Iterable[float]) -> None:
        self.values = [*priors]
        self._weights = [_PRIOR_WEIGHT] * len(self.values)

    def note(self, kind: int, is_right: bool) -> None:
        self._weights[kind] = weight = min(self._weights[kind] + 1, _MEMORY)
        self.values[kind] += (is_right - self.values[kind]) / weight


class PassCosts:
    """What a model's passes cost, with their rollback. All of its requests share this."""

    def __init__(self, recording_seconds: float) -> None:
        self.of = {length: 1 + _TOKEN_COST * (length - 1) for length in LENGTHS}
        self.recording_seconds = recording_seconds  # a guess, until one has been timed
        self._recordings: deque[float] = deque(maxlen=3)
        self.samples: dict[int, deque[float]] = {n: deque(maxlen=_SAMPLES) for n in LENGTHS}
        self._age = 0

    def note(self, length: int, cost: float) -> None:
        with _lock:
            self.samples[length].append(max(cost, 1.0))
            self._estimate()

    def note_recording(self, seconds: float) -> None:
        self._recordings.append(max(seconds, 0))
        self.recording_seconds = median_low(self._recordings)

    def age(self) -> None:
        """Forget slowly, so that a length that was timed at a busy moment gets another chance."""
        self._age += 1
        if self._age % _PATIENCE == 0:
            with _lock:
                for samples in filter(None, self.samples.values()):
                    samples.remove(max(samples))
                self._estimate()

    def _estimate(self) -> None:
        """A length with under two timings is also judged by the others' cost for each token."""
        known = {n: median_low(samples) for n, samples in self.samples.items() if len(samples) > 1}
        slope = min(((cost - 1) / (n - 1) for n, cost in known.items()), default=_TOKEN_COST)
        self.of = {n: known.get(n) or min([1 + slope * (n - 1), *self.samples[n]]) for n in LENGTHS}


class DrafterRecord:
    """How well a draft model or a head has done for a model. It lasts as `PassCosts` does.

    Nothing is learnt of a drafter while it rests, so it is tried afresh from time to time: once
    the time that it lost is a hundredth of the time since.
    """

    def __init__(self) -> None:
        self._debt = 0.0  # the steps that it lost
        self._start()

    def _start(self) -> None:
        self.rates, self.cost = Rates(_MODEL_RATES), _DRAFT_COST  # of each drafted token
        self._costs: deque[float] = deque(maxlen=_SAMPLES)
        self._rested = 0

    def note(self, drafted: int, accepted: int, drafting: float, checking: float) -> None:
        for depth in range(min(accepted + 1, drafted)):
            self.rates.note(min(depth, len(_MODEL_RATES) - 1), depth < accepted)
        self._costs.append(drafting / drafted)
        # The first draft also reads the text so far, and the second may record the drafter's step.
        if len(self._costs) > 2:
            self.cost = (median_low if len(self._costs) == _SAMPLES else min)(self._costs)
        self._debt, self._rested = max(self._debt + drafting + checking - accepted - 1, 0), 0

    def rest(self) -> None:
        self._debt, self._rested = max(self._debt - _TRIAL_SHARE, 0), self._rested + 1
        if not self._debt and self._rested >= _SHORTEST_REST:
            self._start()


@dataclass
class Recordings:
    """The lengths that one cache has recorded, and the steps that each other would have saved."""

    lengths: set[int] = field(default_factory=set)
    forgone: dict[int, float] = field(default_factory=dict)
    tokens: float = 0  # over which they would have, since the last recording

    def add(self, length: int) -> bool:
        """Note a pass that has run, and return whether it was the first of its length."""
        if is_new := length not in self.lengths:
            self.lengths.add(length)
            self.forgone, self.tokens = {}, 0
        return is_new

    def worth_adding(
        self, better: Sequence[Plan], best: Plan, price: float, remaining: int
    ) -> Plan | None:
        """Return one of the `better` plans, if it is time to pay `price` steps to record it.

        Either this answer should soon repay that twice over, at the rate at which the length would
        have saved so far, or it would have saved so much that later calls should repay it.
        """
        cheapest = {plan.length: plan for plan in sorted(better, key=lambda plan: -plan.cost)}
        for length, plan in cheapest.items():
            saving = (best.cost - plan.cost) * best.tokens
            self.forgone[length] = self.forgone.get(length, 0) + saving
        forgone = self.forgone[length := max(cheapest, key=self.forgone.__getitem__)]
        expected = forgone / (self.tokens + 1) * min(remaining, _HORIZON)
        repays = forgone >= price / 2 and expected >= 2 * price
        return cheapest[length] if repays or forgone >= 4 * price else None


class Policy:
    """Decides for one request. Its first two steps are plain, and give the unit of cost."""

    def __init__(self, costs: PassCosts, record: DrafterRecord | None = None) -> None:
        self._costs, self.record = costs, record
        self._rates = Rates(_NGRAM_RATES.values())
        self._plain: deque[float] = deque(maxlen=_SAMPLES)  # seconds
        self._passes = 0  # since the last plain step

    def note_guess(self, match: int, is_right: bool) -> None:
        """Score the n-grams' guess of a token. That is free, whether or not it was run."""
        if match:
            self._rates.note(_CLASS[match], is_right)

    def note_plain(self, seconds: float, *, recorded: bool = False) -> None:
        if recorded:  # a longer pass takes about as long to record
            self._costs.note_recording(seconds)
        self._plain.append(max(seconds, 1e-9))
        self._passes = 0

    def note_pass(self, length: int, seconds: float, *, recorded: bool) -> float:
        """Take the time of a pass and its rollback, and return its cost without any recording."""
        costs, step = self._costs, median_low(self._plain)
        self._passes += 1
        if recorded:
            costs.note_recording(seconds - costs.of[length] * step)
            return costs.of[length]
        if self._passes > _FRESH and len(costs.samples[length]) > 2:
            self._plain.append(max(seconds / costs.of[length], 1e-9))
        else:
            costs.note(length, seconds / step)
        return seconds / step

    def note_draft(self, drafted: int, accepted: int, seconds: float, checking: float) -> None:
        """Take the outcome of a model's draft, its time, and the cost of the pass that ran it."""
        if self.record is not None:
            self.record.note(drafted, accepted, seconds / median_low(self._plain), checking)

    def choose(self, match: int, room: int, remaining: int, recordings: Recordings) -> Plan:
        """Plan a pass of at most `room` tokens, for an answer that may have `remaining` more."""
        if len(self._plain) < 2:
            return PLAIN
        self._costs.age()
        plans, most = [], min(remaining, LENGTHS[-1]) - 1
        if match:
            rates = self._rates.values
            plans += self._plans(NGRAMS, [rates[k] for k in _CLASS[match : match + most]], 0, room)
        if (record := self.record) is not None:
            rates = record.rates.values + record.rates.values[-1:] * most
            plans += self._plans(MODEL, rates[:most], record.cost, room)
        ready = (plan for plan in plans if plan.length in recordings.lengths)
        best = min(ready, key=lambda plan: plan.cost, default=PLAIN)
        if better := [plan for plan in plans if plan.cost < best.cost]:
            price = self._costs.recording_seconds / median_low(self._plain)
            best = recordings.worth_adding(better, best, price, remaining) or best
        recordings.tokens += best.tokens
        if record is not None and best.source != MODEL:
            record.rest()
        return best

    def _plans(self, source: str, rates: Sequence[float], drafting: float, room: int) -> list[Plan]:
        """List the passes that beat plain steps. A guess counts only if all before it are right."""
        plans, tokens, chance, counted = [], 1.0, 1.0, 0
        for length, cost in self._costs.of.items():
            if length > room or counted == len(rates) or chance < 0.02:
                break
            for rate in rates[counted : length - 1]:
                chance *= rate
                tokens += chance
                counted += 1
            cost += drafting * counted
            if tokens > cost * _LEAST_GAIN:
                plans.append(Plan(length, source, tokens, cost / tokens))
        return plans
