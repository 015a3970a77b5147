"""The scheduler, on a scripted runner; then the real runner and its recorded steps."""

import copy
import gc
import types
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import boostr
import tiny
import zoo
from boostr.generation.options import resolve
from boostr.generation.request import Request, ScoreRequest
from boostr.generation.runner import Runner
from boostr.generation.scheduler import Scheduler
from boostr.runtime.replay import Replay


class Job:
    """Stands in for a request that ends after so many tokens."""

    def __init__(self, length):
        self.length, self.count, self.finish_reason = length, 0, None

    def advance(self):
        assert self.finish_reason is None
        self.count += 1
        self.finish_reason = "length" if self.count == self.length else None

    def fail(self, error):
        self.finish_reason = "error"


class ScriptedRunner:
    """Has memory for `fits` rows, and prefills two requests at a time."""

    keeps_cache = is_ahead = False
    steps_owed, lockstep = 0, None

    def __init__(self, max_rows, fits):
        self.max_rows, self.fits, self.rows, self.held, self.widths = max_rows, fits, [], set(), []

    def prefill(self, waiting):
        for job in waiting[:2]:
            job.advance()
            self.held.add(job)
        return waiting[:2]

    def place(self, job, upcoming):
        if len(self.rows) == self.fits:
            raise MemoryError
        self.rows.append(job)

    def decode(self, may_shrink):
        self.widths.append(len(self.rows))
        for job in self.rows:
            job.advance()

    def release(self, job):
        self.held.discard(job)
        self.rows = [other for other in self.rows if other is not job]

    begin_step = close = free_memory = lambda *_: False


@given(st.lists(st.integers(1, 9), max_size=12), st.integers(1, 5), st.integers(1, 6))
def test_every_request_finishes_once_within_the_rows_and_the_memory(lengths, max_rows, fits):
    runner, jobs = ScriptedRunner(max_rows, fits), [*map(Job, lengths)]
    finished = list(Scheduler(runner).run(jobs))
    assert sorted(map(id, finished)) == sorted(map(id, jobs))
    assert [job.count for job in jobs] == lengths and not runner.held
    assert all(0 < width <= min(max_rows, fits) for width in runner.widths)


def test_a_finished_row_goes_to_the_next_request_before_the_next_decode_step():
    runner = ScriptedRunner(2, 2)
    list(Scheduler(runner).run(map(Job, [7, 3, 3, 3])))
    assert runner.widths == [2] * 6


def test_a_runner_that_reads_slices_gets_the_steps_that_it_asks_for_between_them():
    class Slicing(ScriptedRunner):
        def prefill(self, waiting):
            self.widths.append("slice")
            waiting[0].slices -= 1
            self.steps_owed = 2 if waiting[0].slices else 0
            return [] if waiting[0].slices else super().prefill(waiting[:1])

    runner, jobs = Slicing(2, 2), [Job(7), Job(2)]
    jobs[0].slices, jobs[1].slices = 2, 3
    assert list(Scheduler(runner).run(jobs)) == jobs[::-1]
    assert runner.widths == ["slice"] * 3 + [1, 1, "slice"] * 2 + [2, 1]


def test_a_request_that_cannot_fit_alone_fails_and_the_others_go_on():
    jobs = [Job(3), Job(1), Job(2)]
    list(Scheduler(ScriptedRunner(2, 0)).run(jobs))
    assert [job.finish_reason for job in jobs] == ["error", "length", "error"]


@pytest.mark.parametrize("cancelled", range(3))
def test_a_request_can_be_cancelled_while_it_runs_is_prefilled_or_waits(cancelled):
    engine, jobs = Scheduler(runner := ScriptedRunner(1, 1)), [Job(5) for _ in range(3)]
    for job in jobs:
        engine.add(job)
    engine.step()
    assert [engine.running, [*engine.prefilled], [*engine.waiting]] == [[job] for job in jobs]
    engine.cancel(victim := jobs.pop(cancelled))
    assert list(engine.run([])) == jobs and victim.count <= 1 and not runner.held


def test_requests_with_their_own_options_join_and_leave_a_running_batch(model):
    settings = [
        dict(max_new_tokens=70, ignore_eos=True, logprobs=True),
        dict(max_new_tokens=30, ignore_eos=True),
        dict(max_new_tokens=9, temperature=1.5, seed=3, repetition_penalty=1.3),
    ]
    first, cancelled, last = requests = [
        Request(model, [5 + n] * (4 + n), resolve(model, given)) for n, given in enumerate(settings)
    ]
    scored, dropped = ScoreRequest([1, 2], [3, 4]), ScoreRequest([1, 2], [5] * 20)
    engine = Scheduler(Runner(model, 4))
    for request in *requests, scored, dropped:
        engine.add(request)
        engine.step()
    engine.cancel(cancelled)
    engine.cancel(dropped)
    assert list(engine.run([])) == [last, first]
    for request, options in zip(requests, settings, strict=True):
        want = boostr.generate(model, request.prompt, **options).tokens
        assert request.tokens == (want[: len(request.tokens)] if request is cancelled else want)
    assert scored.logprob == pytest.approx(boostr.score(model, [1, 2], [[3, 4]])[0], abs=1e-5)


@pytest.fixture
def recordings(monkeypatch):
    """Gains the batch size of each step that is recorded."""
    sizes, record = [], Replay._record

    def counting(self, backend, step, inputs, *others):
        sizes.append(len(inputs[0]))
        return record(self, backend, step, inputs, *others)

    monkeypatch.setattr(Replay, "_record", counting)
    return sizes


OPTIONS = dict(max_new_tokens=12, temperature=1.5, seed=0, stop_tokens=range(12), logprobs=True)
OPTIONS["speculate"] = False  # which makes recordings of its own, when the clock says so
PROMPTS = [[20 + n] * (3 + n) for n in range(6)]


@pytest.mark.parametrize("family", ["llama", "mamba2", "gemma3_text", "falcon_h1"])
def test_later_calls_record_nothing_and_give_the_same_bits(family, recordings):
    def work(model):
        answers = [boostr.generate(model, prompt, **OPTIONS) for prompt in PROMPTS]
        return answers + list(boostr.generate_batch(model, PROMPTS, batch_size=4, **OPTIONS))

    model = zoo.model(family)
    first = work(model)
    assert {1, 4} <= set(recordings) and recordings.count(1) <= 2
    recordings.clear()
    assert work(model) == first and not recordings
    assert first[5] == boostr.generate(copy.deepcopy(model), PROMPTS[5], **OPTIONS)


def halve_the_head(model):
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight / 2)


@pytest.mark.parametrize(
    "change",
    [
        halve_the_head,
        lambda model: model.layers.pop(0),
        lambda model: model.layers[0].register_forward_hook(lambda *args: args[-1] * 2),
        lambda model: setattr(model, "logit_scale", 3.0),
        lambda model: model.bfloat16(),
        lambda model: boostr.quantize(model, "int8"),
    ],
)
def test_a_kept_step_is_not_used_once_the_model_has_changed(change):
    model, fresh = tiny.model("llama"), tiny.model("llama")
    fresh.load_state_dict(model.state_dict())
    options = OPTIONS | dict(stop_tokens=())
    before = boostr.generate(model, PROMPTS[0], **options)
    change(model), change(fresh)
    after = boostr.generate(model, PROMPTS[0], **options)
    assert before != after == boostr.generate(fresh, PROMPTS[0], **options)


def test_a_cache_that_met_nan_is_clean_for_the_next_call(model):
    want = boostr.generate(model, [1, 2], **OPTIONS)
    row = model.embed_tokens.weight.data[90]
    kept = row.clone()
    row.fill_(torch.nan)
    [failed] = boostr.generate_batch(model, [[90] * 30], batch_size=1, keep_going=True, **OPTIONS)
    assert "NaN" in failed.error
    row.copy_(kept)
    assert boostr.generate(model, [1, 2], **OPTIONS) == want


def test_a_model_that_refers_to_itself_is_still_collected():
    model = tiny.model("llama")
    model.answer = types.MethodType(boostr.generate, model)
    model.answer([1, 2], max_new_tokens=3)
    assert model.cache_pool._caches
    model = weakref.ref(model)
    gc.collect()
    assert model() is None


def test_a_kept_cache_is_refused_once_its_memory_has_gone(monkeypatch):
    boostr.generate(model := tiny.model("llama"), [1, 2], max_new_tokens=3)
    monkeypatch.setattr("boostr.runtime.memory._SURELY_FITS", 0)
    monkeypatch.setattr("boostr.runtime.host.free_memory", lambda: 100)
    with pytest.raises(MemoryError, match="1 row of 5 tokens"):
        boostr.generate(model, [1, 2], max_new_tokens=3)
