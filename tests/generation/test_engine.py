"""`boostr.Engine`: many callers at once, none of whom can harm another."""

import functools
import gc
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import boostr
import tiny
import zoo
from boostr.generation import QueueFull
from boostr.generation.request import Request
from boostr.generation.scheduler import Scheduler
from boostr.generation.shared_runner import SharedRunner
from boostr.models import decoder
from boostr.models.layers import Block, Branch
from boostr.models.state import State, bytes_of
from boostr.runtime.replay import Replay
from boostr.runtime.tape import Tape

LONG = dict(max_new_tokens=400, ignore_eos=True)
SHORT = dict(max_new_tokens=8, ignore_eos=True)
PATIENCE = 60  # seconds, after which a caller counts as stuck


class Gate:
    """A logits_processor that holds up the engine at its nth token, until the block ends."""

    def __init__(self, nth=1):
        self.left, self.reached, self.opened = nth, threading.Event(), threading.Event()

    def __call__(self, _, scores):
        self.left -= 1
        if not self.left:
            self.reached.set()
            assert self.opened.wait(PATIENCE)
        return scores

    def __enter__(self):
        assert self.reached.wait(PATIENCE)

    def __exit__(self, *_):
        self.opened.set()


def together(engine, *calls):
    """Submit (prompt, options) pairs before the engine's next step, and return their handles."""
    first = engine.submit([1], logits_processor=(gate := Gate()), max_new_tokens=1, deltas=False)
    with gate:
        handles = [engine.submit(prompt, deltas=False, **options) for prompt, options in calls]
    first.wait(PATIENCE)
    return handles


def tokens_of(handle):
    return handle.results(PATIENCE)[0].tokens


def assert_empty(engine):
    stats = engine.stats()
    assert stats["running"] == stats["waiting"] == stats["row_tokens"] == 0


@pytest.fixture
def llama():
    return tiny.talker()


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_many_threads_get_what_the_functions_give(family):
    model = tiny.talker(family)

    def ask(n, generate, stream, score):
        prompt, options = f"Question {n}" * (n % 3 + 1), dict(max_new_tokens=4 + n, seed=n, top_k=9)
        if n % 4 == 3:
            return pytest.approx(score(prompt, ["yes", "no"]), abs=1e-4)
        if n % 4 == 2:
            return [*stream(prompt, parts=True, **options)]
        return "".join(stream(prompt, **options)) if n % 4 else generate(prompt, **options)

    calls = boostr.generate, boostr.stream, boostr.score
    want = [ask(n, *(functools.partial(call, model) for call in calls)) for n in range(16)]
    with boostr.Engine(model, max_rows=5) as engine, ThreadPoolExecutor(8) as pool:
        got = pool.map(lambda n: ask(n, engine.generate, engine.stream, engine.score), range(16))
        assert [getattr(one, "expected", one) for one in got] == want
        assert_empty(engine)
        assert engine.stats()["completed"] == 16


@pytest.fixture(scope="module", params=["bamba", "gemma3_text"])
def lasting(request):
    model = zoo.model(request.param).eval()
    options = dict(max_new_tokens=12, ignore_eos=True, temperature=1.0, seed=5)
    with boostr.Engine(model, max_rows=4, cache_bytes=200_000) as engine:
        yield (
            engine,
            options,
            functools.cache(lambda p: boostr.generate(model, p, **options).tokens),
        )


@settings(max_examples=10)
@given(st.lists(st.tuples(tiny.sentences(), st.integers(0, 12), st.integers(0, 9)), max_size=9))
def test_any_sequence_of_submits_and_cancels_leaves_right_answers_and_no_row(lasting, actions):
    engine, options, alone = lasting
    handles = []

    def cancel_another(victim, tokens, scores):
        if victim < len(handles) and tokens.shape[1] % 3 == 0:
            handles[victim].cancel()
        return scores

    calls = [
        (p, options | dict(max_new_tokens=n, logits_processor=functools.partial(cancel_another, v)))
        for p, n, v in actions
    ]
    handles += together(engine, *calls)
    victims = {victim for *_, victim in actions}
    for number, (handle, (prompt, count, _)) in enumerate(zip(handles, actions, strict=True)):
        try:
            assert tokens_of(handle) == alone(tuple(prompt))[:count]
        except CancelledError:
            assert number in victims
    assert_empty(engine)


def test_a_long_prompt_is_read_between_steps_and_a_short_one_overtakes_it(llama, monkeypatch):
    monkeypatch.setattr("boostr.generation.prefill._CHUNK", 150)
    with boostr.Engine(llama) as engine:
        read, calls = tiny.reading(llama), [([5] * 3, LONG), ([6] * 450, SHORT), ([7] * 9, SHORT)]
        running, long, short = together(engine, *calls)
        long.wait(PATIENCE), short.wait(PATIENCE), running.cancel()
    passes = "".join({150: "L", 9: "s"}.get(count, ".") for count in read).strip(".")
    assert passes.replace(".", "") == "LsLL" and "LL" not in passes


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_a_long_prompt_is_scored_between_steps(family, monkeypatch):
    model, asked = tiny.model(family), ([5, 6, 7] * 50, [[3], [4, 5] * 40, [4, 5] * 30])
    want = boostr.score(model, *asked)
    monkeypatch.setattr("boostr.generation.prefill._CHUNK", 50)
    with boostr.Engine(model) as engine:
        running = engine.submit([5], deltas=False, logits_processor=(gate := Gate(2)), **LONG)
        with ThreadPoolExecutor(1) as pool:
            with gate:
                read, scores = tiny.reading(model), pool.submit(engine.score, *asked)
                while not (engine.stats()["waiting"] or scores.done()):
                    time.sleep(0.002)
            assert scores.result(PATIENCE) == pytest.approx(want, abs=1e-3)
        running.cancel()
    passes = "".join("S" if count > 16 else "." for count in read)
    assert passes.count("S") > 3 and "SS" not in passes


def test_each_batch_size_is_recorded_once_and_rows_grow_as_needed(monkeypatch):
    for home in "generation.shared_runner", "models.rows":
        monkeypatch.setattr(f"boostr.{home}.HUGE_PAGE_LENGTH", 16)
    model, sizes, record = tiny.model("llama"), [], Replay._record
    calls = [([n] * 5, dict(max_new_tokens=5 * n, ignore_eos=True)) for n in range(1, 10)]
    want = [boostr.generate(model, prompt, **options).tokens for prompt, options in calls]

    def counting(self, backend, step, inputs, *others):
        sizes.append(len(inputs[0]))
        return record(self, backend, step, inputs, *others)

    with boostr.Engine(model) as engine:
        for _ in range(3):
            handles = together(engine, *((p, o | dict(speculate=False)) for p, o in calls))
            assert [*map(tokens_of, handles)] == want
            monkeypatch.setattr(Replay, "_record", counting)
        assert engine._worker._driver.runner.cache.max_length == 64
    assert sizes and len(sizes) == len(set(sizes))


def test_a_smaller_batch_is_recorded_only_once_it_has_lasted(monkeypatch):
    model, sizes, record = tiny.model("llama"), [], Replay._record
    calls = [([n] * 5, dict(max_new_tokens=2 + n, ignore_eos=True)) for n in range(7)]
    calls.append(([9], dict(speculate=False, max_new_tokens=60, ignore_eos=True)))
    want = [boostr.generate(model, prompt, **options).tokens for prompt, options in calls]

    def counting(self, backend, step, inputs, *others):
        sizes.append(len(inputs[0]))
        return record(self, backend, step, inputs, *others)

    monkeypatch.setattr(Replay, "_record", counting)
    with boostr.Engine(model) as engine:
        assert [*map(tokens_of, together(engine, *calls))] == want and sizes == [8, 1]
        assert [*map(tokens_of, together(engine, *calls[:7]))] == want[:7]
        assert_empty(engine)


@pytest.fixture
def passes(monkeypatch):
    """A list that gains the shape of each pass, which a hook would change. Token 13 raises."""
    shapes, run = [], decoder.cached_pass

    def noting(model, tokens, *others):
        shapes.append(tuple(tokens.shape))
        return 1 / 0 if (tokens == 13).any() else run(model, tokens, *others)

    monkeypatch.setattr(decoder, "cached_pass", noting)
    return shapes


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_short_prompts_share_a_pass_and_are_kept(family, passes):
    model = tiny.model(family)
    prompts = [[20 + n, *range(30, 37 + 3 * n)] for n in range(4)]
    with boostr.Engine(model, max_rows=3) as engine:
        for _ in range(2):
            calls = [
                (p, dict(seed=len(p), top_k=9, logit_bias={13: -100}, **SHORT)) for p in prompts
            ]
            want = [boostr.generate(model, prompt, **options) for prompt, options in calls]
            passes.clear()
            got = [handle.results(PATIENCE)[0] for handle in together(engine, *calls)]
            assert got == want and any(rows == 3 and length > 1 for rows, length in passes)
            prompts = [[*done.prompt_tokens, *done.tokens, 5, 6] for done in got]
        assert all(done.cached_tokens >= 15 for done in got)


def test_prompts_are_read_apart_to_share_a_beginning_or_to_find_a_fault(llama, passes):
    options, common = dict(max_new_tokens=1), [*range(20, 90)]
    with boostr.Engine(llama) as engine:
        first, second = together(engine, ([*common, 5], options), ([*common, 6], options))
        assert second.results(PATIENCE)[0].cached_tokens == len(common)
        first, bad, last = together(engine, *(([token, 7], options) for token in (12, 13, 14)))
        with pytest.raises(ZeroDivisionError):
            bad.wait(PATIENCE)
        assert tokens_of(first) == boostr.generate(llama, [12, 7], **options).tokens
        assert tokens_of(last) and (3, 2) in passes


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_score_reads_a_context_once_and_shares_it_with_answers(family, passes):
    model, context, choices = tiny.model(family), [*range(20, 90)] * 2, [[3], [4, 5, 6]]
    want = [boostr.score(model, [*context, *more], choices) for more in ([], [], [7, 8])]
    with boostr.Engine(model) as engine:
        for number, more in enumerate([[], [], [7, 8]]):
            passes.clear()
            assert engine.score(context + more, choices) == pytest.approx(want[number], abs=1e-3)
            assert (sum(length for _, length in passes) < 10) == (number > 0)
        assert engine.generate(context, max_new_tokens=1).cached_tokens == len(context) - 1
        assert not engine._worker._driver.runner.reader.readings


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_rows_take_memory_for_their_tokens_and_not_for_their_limits():
    def resident():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * 4096

    model = tiny.model("llama", max_position_embeddings=1 << 30, head_dim=64)
    with boostr.Engine(model, max_rows=4096, cache_bytes=0) as engine:  # 8 GB, if all were taken
        engine.generate([5] * 600, max_new_tokens=2)
        before, options = resident(), dict(max_new_tokens=10**6, ignore_eos=True, deltas=False)
        handles = [engine.submit([5] * 9, **options) for _ in range(63)]
        handles.append(engine.submit([6], logits_processor=(gate := Gate(3)), **options))
        with gate:
            assert engine.stats()["running"] == 64 and resident() - before < 48 << 20
            handles.clear()


def assert_staggered_requests_are_right(model, engine):
    """The others join a first request that has run alone, and it ends alone."""
    calls = [
        ([n] * 5, dict(max_new_tokens=c, ignore_eos=True)) for n, c in enumerate([40, 3, 9, 5])
    ]
    want = [boostr.generate(model, prompt, **options).tokens for prompt, options in calls]
    gate, add = Gate(9), Request.add
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Request, "add", lambda *arguments: gate(None, add(*arguments)))
        handles = [engine.submit(calls[0][0], deltas=False, **calls[0][1])]
        with gate:
            handles += [engine.submit(p, deltas=False, **options) for p, options in calls[1:]]
        assert [*map(tokens_of, handles)] == want
    longer = calls[0][0] + want[0] + [3]
    done = engine.generate(longer, **SHORT)
    assert done.cached_tokens >= 44 and done == boostr.generate(model, longer, **SHORT)


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_requests_join_one_whose_next_step_has_been_started_early(family, monkeypatch):
    """The CPU stands in for a GPU, whose recorded step is asynchronous and whose pages are real."""
    monkeypatch.setattr(Tape, "asynchronous", True)
    monkeypatch.setattr("boostr.ops.cpu.memory.HAS_LAZY_PAGES", False)
    with boostr.Engine(model := tiny.model(family)) as engine:
        assert_staggered_requests_are_right(model, engine)


def test_a_users_own_state_is_batched_and_kept():
    @dataclass
    class Total(State):
        total: torch.Tensor

    class RunningSum(torch.nn.Module):
        def new_state(self, batch, max_length, dtype):
            return Total(torch.empty(batch, 1, 48, dtype=dtype))

        def forward(self, x, step, state):
            sums = x.cumsum(1) + state.total
            state.total = sums[:, -1:].clone()
            return sums

    model = tiny.model("llama")
    model.layers[0] = Block(Branch(mixer=RunningSum()))
    with boostr.Engine(model) as engine:
        assert_staggered_requests_are_right(model, engine)


def test_an_engine_that_has_rested_keeps_its_prefixes(llama, monkeypatch):
    rested, rest = threading.Event(), SharedRunner.rest
    monkeypatch.setattr("boostr.generation.worker._REST_SECONDS", 0)
    monkeypatch.setattr(
        SharedRunner, "rest", lambda self: (rest(self), self.cache and rested.set())
    )
    with boostr.Engine(llama) as engine:
        first = engine.generate("Hello", **SHORT)
        assert sys.platform != "linux" or rested.wait(PATIENCE)
        assert (done := engine.generate("Hello", **SHORT)) == first and done.cached_tokens


def test_a_lone_request_speculates():
    with boostr.Engine(model := tiny.model("llama")) as engine:
        handle = engine.submit([5, 6, 7] * 9, deltas=False, speculate=model, **LONG)
        assert tokens_of(handle) == boostr.generate(model, [5, 6, 7] * 9, **LONG).tokens
        handle = engine.submit([5, 6, 7] * 9, deltas=False, logit_bias={5: 100}, **LONG)
        assert tokens_of(handle) == [5] * 400 and handle._requests[0].accepted.total() > 100


@pytest.mark.parametrize("how", ["cancel", "drop", "close stream", "drop stream", "callback"])
def test_a_caller_who_leaves_frees_the_row_within_a_step(llama, how):
    with boostr.Engine(llama, max_rows=1) as engine:
        start = engine.stream if "stream" in how else engine.submit
        left = start("Hello", logits_processor=(gate := Gate(3)), **LONG)
        with gate:
            if how == "callback":
                left.on_update(lambda: 1 / 0)
            elif how == "cancel":
                left.cancel()
            elif how == "close stream":
                left.close()
            else:
                del left
        assert len(engine.generate("Next", **SHORT).tokens) == 8
        assert gate.left == 0 and engine.stats()["cancelled"] == 1


def test_a_reader_who_does_not_read_holds_up_no_one(llama):
    with boostr.Engine(llama, max_rows=1) as engine:
        slow, other = engine.stream("a", **SHORT), engine.generate("a", **SHORT)
        assert "".join(slow) == other.text


def broken(tokens, scores):
    return scores if tokens.shape[1] < 6 else 1 / 0


@pytest.mark.parametrize(
    ("processor", "error"),
    [
        (lambda *_: 1 / 0, ZeroDivisionError),
        (broken, ZeroDivisionError),
        (lambda t, s: s * (1 if t.shape[1] < 6 else torch.nan), FloatingPointError),
        (lambda t, s: s if t.shape[1] < 6 else None, ValueError),
    ],
)
def test_a_failing_processor_fails_only_its_request(llama, processor, error):
    good = [5, 6], dict(temperature=1.0, seed=1, **SHORT)
    with boostr.Engine(llama) as engine:
        first, bad, last = together(engine, good, ([7] * 3, dict(logits_processor=processor)), good)
        with pytest.raises(error):
            bad.wait(PATIENCE)
        want = boostr.generate(llama, good[0], **good[1]).tokens
        assert tokens_of(first) == tokens_of(last) == want
        assert_empty(engine)


@pytest.mark.parametrize("is_torn", [False, True])
@pytest.mark.parametrize("error", [ZeroDivisionError, MemoryError])
@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_an_exception_in_the_model_fails_only_the_request_that_caused_it(family, error, is_torn):
    model, good = tiny.model(family), dict(logit_bias={13: -100}, **SHORT)
    want = boostr.generate(model, [5, 6], **good).tokens

    def refuse(_, arguments, options):
        if (arguments[0] == 13).any():
            options["cache"]._torn |= {*range(options["cache"].batch_size * is_torn)}
            raise error

    model.register_forward_pre_hook(refuse, with_kwargs=True)
    with boostr.Engine(model) as engine:
        calls = ([5, 6], good), ([7], dict(logit_bias={13: 100})), ([5, 6], good), ([13, 7], {})
        first, in_a_step, last, in_its_prompt = together(engine, *calls)
        with pytest.raises(error):
            engine.score([13, 5], [[6]])
        for bad in in_a_step, in_its_prompt:
            with pytest.raises(error):
                bad.wait(PATIENCE)
        assert tokens_of(first) == tokens_of(last) == want
        assert engine.generate([5, 6], **good).tokens == want


def test_a_prompt_that_cannot_fit_fails_and_the_others_go_on(monkeypatch):
    model = tiny.model("llama")
    monkeypatch.setattr("boostr.runtime.memory._SURELY_FITS", 0)
    monkeypatch.setattr("boostr.runtime.memory.free_memory", lambda _: 50_000)
    with boostr.Engine(model) as engine:
        first, big, last = together(engine, ([5], SHORT), ([6] * 500, SHORT), ([5], SHORT))
        with pytest.raises(MemoryError, match="needs"):
            big.wait(PATIENCE)
        assert tokens_of(first) == tokens_of(last)


@pytest.mark.parametrize("is_hopeless", [False, True])
def test_a_prompt_that_lacks_memory_holds_up_no_one_if_hopeless_or_cancelled(
    is_hopeless, monkeypatch
):
    model, options = tiny.model("llama"), dict(deltas=False, speculate=False, **LONG)
    size = bytes_of(model.cache_spec(1, 100))
    free = [1 << 30]
    monkeypatch.setattr("boostr.runtime.memory._SURELY_FITS", 0)
    monkeypatch.setattr("boostr.runtime.memory.free_memory", lambda _: free[0])
    with boostr.Engine(model) as engine:
        engine.generate([7] * 300, max_new_tokens=1)
        gates = first, second, last = Gate(2), Gate(9), Gate(40)
        running = engine.submit([5], logits_processor=gates, **options)
        with first:
            free[0] = size - 1
            big = engine.submit([6] * (500 if is_hopeless else 100), deltas=False, **SHORT)
            small = engine.submit([8], deltas=False, **SHORT)
        with second:
            assert big.done == is_hopeless
            assert (engine.stats()["prefix_bytes"] > size) == is_hopeless
            big.cancel()
        with last:
            assert small.done
            running.cancel()
        with pytest.raises(MemoryError if is_hopeless else CancelledError):
            big.wait(PATIENCE)
    assert tokens_of(small) == boostr.generate(model, [8], **SHORT).tokens


def test_the_thread_survives_an_exception_in_the_engine_itself(llama, monkeypatch):
    with boostr.Engine(llama) as engine:
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            patch.setattr(Scheduler, "step", lambda *_, **__: sys.exit())
            engine.generate("a")
        assert engine.generate("a", **SHORT) == boostr.generate(llama, "a", **SHORT)


def test_waiting_on_the_engines_own_thread_is_refused(llama):
    with boostr.Engine(llama) as engine, pytest.raises(RuntimeError, match="engine's thread"):
        engine.generate("a", logits_processor=lambda *_: engine.generate("b"))


def test_a_full_queue_refuses_at_once(llama):
    with boostr.Engine(llama, max_rows=1, max_queue=1) as engine:
        handles = [engine.submit("a", logits_processor=(gate := Gate(2)), **SHORT)]
        with gate:
            handles.append(engine.submit("b", **SHORT))
            assert engine.stats().items() >= {"running": 1, "waiting": 1}.items()
            with pytest.raises(QueueFull):
                engine.submit("c")
            with pytest.raises(TimeoutError):
                handles[1].wait(0)
        assert [len(tokens_of(handle)) for handle in handles] == [8, 8]
        assert len(engine.generate("c", n=2, **SHORT)) == 2


@pytest.mark.parametrize("cancel", [False, True])
def test_closing_ends_or_cancels_every_request(llama, cancel):
    engine = boostr.Engine(llama, max_rows=1)
    handles = [engine.submit("a", logits_processor=(gate := Gate(2)), **SHORT)]
    with gate:
        handles.append(engine.submit("b", **SHORT))
        engine._worker.close(cancel=cancel, wait=False)
    engine.close()
    for handle in handles:
        assert handle.done
        if cancel:
            with pytest.raises(CancelledError):
                list(handle)
        else:
            assert sum(len(delta.tokens) for delta in handle) == 8
    with pytest.raises(RuntimeError, match="closed"):
        engine.generate("a")
    assert engine.stats()["prefix_bytes"] == 0


def test_a_dropped_engine_finishes_its_streams_and_then_lets_go_of_the_model():
    engine = boostr.Engine(model := tiny.talker())
    thread, reference = engine._worker.thread, weakref.ref(model)
    deltas = engine.stream("a", parts=True, **SHORT)
    del engine, model
    assert sum(len(delta.tokens) for delta in deltas) == 8
    del deltas
    thread.join(PATIENCE)
    gc.collect()
    assert not thread.is_alive() and reference() is None


def test_a_process_can_exit_in_the_middle_of_an_answer():
    values = {"model_type": "llama", **tiny.CONFIGS["llama"], "max_position_embeddings": 10**7}
    code = (
        f"import boostr; engine = boostr.Engine(boostr.from_config({values}))\n"
        "engine.generate([1], max_new_tokens=2)\n"
        "handle = engine.submit([1], deltas=False, max_new_tokens=10**6, ignore_eos=True)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=PATIENCE)
    assert (done.returncode, done.stderr) == (0, b"")


def test_the_callers_backend_threads_and_seed_are_used(llama):
    seen, threads = set(), torch.get_num_threads()

    def note(_, scores):
        seen.add(torch.get_num_threads())
        return scores

    with boostr.Engine(llama) as engine:
        running = engine.submit("Hello", max_new_tokens=30, ignore_eos=True)
        with boostr.ops.use_backend("reference"), boostr.ops.trace() as calls:
            assert engine.generate("Hello", **SHORT).cached_tokens == 0
        assert running.done and {backend for _, backend in calls} == {"reference"}
        try:
            torch.set_num_threads(threads + 1)
            engine.generate("a", logits_processor=note, max_new_tokens=1)
        finally:
            torch.set_num_threads(threads)
        torch.manual_seed(3)
        want = boostr.generate(llama, "a", temperature=2.0, **SHORT)
        torch.manual_seed(3)
        assert engine.generate("a", temperature=2.0, **SHORT) == want and seen == {threads + 1}


def test_adapters_share_a_batch_but_no_prefix(tmp_path):
    tiny.saved(tmp_path / "base", "llama")
    models = {name: boostr.load(tmp_path / "base", device="cpu") for name in (None, "a", "b")}
    for name in "ab":
        boostr.add_lora(models[name], rank=2)
        for weight in (w for n, w in models[name].named_parameters() if "lora_B" in n):
            weight.data.normal_(std=0.2)
        boostr.save_adapter(models[name], tmp_path / name)
    prompt, options = [5, 6, 7] * 4, dict(logprobs=True, ignore_eos=True)
    with boostr.Engine(models[None], adapters={name: tmp_path / name for name in "ab"}) as engine:
        asked = [(None, 3), ("a", 5), ("b", 60), ("a", 9)]
        calls = [(prompt, options | dict(adapter=a, max_new_tokens=n)) for a, n in asked]
        answers = [handle.results(PATIENCE)[0] for handle in together(engine, *calls)]
        for done, (name, count) in zip(answers, asked, strict=True):
            want = boostr.generate(models[name], prompt, max_new_tokens=count, **options)
            assert done.logprobs == pytest.approx(want.logprobs, abs=1e-3)
            scores = boostr.score(models[name], prompt, [[3], [4, 5]])
            assert engine.score(prompt, [[3], [4, 5]], adapter=name) == pytest.approx(scores, 1e-4)
        assert [done.cached_tokens for done in answers] == [0, 0, 0, 11]
        with pytest.raises(ValueError, match="unknown adapter 'c'; this engine has 'a', 'b'"):
            engine.generate(prompt, adapter="c")


def test_bad_arguments_are_refused_on_the_callers_thread(llama):
    for name, value in ("max_rows", 0), ("cache_bytes", -1), ("max_queue", "many"):
        with pytest.raises(ValueError, match=name):
            boostr.Engine(llama, **{name: value})
    with boostr.Engine(llama, max_rows=1, max_queue=1) as engine:
        with pytest.raises(TypeError, match="its own cache"):
            engine.submit("a", cache=llama.new_cache(1, 9))
        with pytest.raises(ValueError, match="n must be at most"):
            engine.submit("a", n=3)
        with pytest.raises(ValueError, match="no room"):
            engine.stream("a" * 600)
        assert engine.score("a", []) == [] and engine.generate("a", max_new_tokens=0).text == ""
