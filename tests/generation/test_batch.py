import itertools
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import boostr
import tiny
import zoo
from boostr.generation import prefixes
from boostr.models import Cache
from boostr.models.state import bytes_of

prompts = st.lists(st.lists(st.integers(0, tiny.VOCAB - 1), min_size=1, max_size=33), max_size=9)


@given(prompts=prompts, batch_size=st.integers(1, 5), temperature=st.sampled_from([0, 1.5]))
def test_a_row_is_the_same_prompt_alone(model, prompts, batch_size, temperature):
    # With many end tokens rows finish at all lengths, and later prompts take their places.
    options = dict(
        max_new_tokens=12,
        temperature=temperature,
        stop_tokens=range(12),
        repetition_penalty=1.2,
        logprobs=True,
    )
    answers = list(
        boostr.generate_batch(model, iter(prompts), batch_size=batch_size, seed=7, **options)
    )
    assert len(answers) == len(prompts)
    for row, got in enumerate(answers):
        want = boostr.generate(model, prompts[row], seed=7 + row, **options)
        assert (got.prompt_tokens, got.tokens, got.finish_reason) == (
            prompts[row],
            want.tokens,
            want.finish_reason,
        )
        assert got.logprobs == pytest.approx(want.logprobs, abs=1e-4)


def test_prompts_are_taken_lazily():
    counter = itertools.count()
    answers = boostr.generate_batch(
        tiny.model("llama"), ([n % 9] for n in counter), batch_size=3, max_new_tokens=4
    )
    assert [next(answers).prompt_tokens for _ in range(4)] == [[0], [1], [2], [3]]
    assert next(counter) == 6


def test_a_prompt_may_follow_from_the_answer_before_it():
    prompts = [[1]]
    options = dict(batch_size=1, max_new_tokens=2)
    answers = boostr.generate_batch(tiny.model("llama"), iter(prompts.pop, None), **options)
    for _ in range(3):
        prompts.append(next(answers).tokens)
    assert len(prompts) == 1


def test_one_long_answer_does_not_hold_the_other_rows_idle():
    model, steps = tiny.model("llama"), []
    model.register_forward_hook(lambda _, __, out: steps.append(out))
    lengths = [40] + [2] * 15

    def end(ids, scores):
        return scores.index_fill(1, ids.new_tensor(0 if len(ids[0]) > ids[0, 0] else 1), 99)

    options = dict(logits_processor=end, stop_tokens=0, batch_size=2)
    answers = boostr.generate_batch(model, [[n] for n in lengths], **options)
    assert [len(done.tokens) for done in answers] == lengths
    assert len(steps) == 40 + len(lengths) // 2  # the long answer's, and the prompts in pairs


@pytest.mark.parametrize("batch_size", [1, 3, 20])
def test_a_shared_prefix_is_read_once(model, batch_size):
    # One prefix for all, then one of two documents, then a question.
    opening, documents = tiny.ids(40).tolist(), [[1] * 30, [2] * 50]
    prompts = [opening + documents[n // 5] + [10 + n] * (3 + n) for n in range(10)]
    counts = tiny.reading(model)
    list(boostr.generate_batch(model, prompts, max_new_tokens=1, batch_size=batch_size))
    # The opening is seen to end where it does only once both documents are in sight.
    again = 40 * (batch_size < 3)
    assert sum(counts) == 40 + 30 + 50 + sum(range(3, 13)) + again


def test_a_prefix_that_returns_now_and_then_is_read_twice_at_most():
    model = tiny.model("mamba2")
    prompts = [[n % 5] * 50 + [n + 5] * 4 for n in range(25)]
    counts = tiny.reading(model)
    list(boostr.generate_batch(model, prompts, max_new_tokens=1, batch_size=1))
    assert sum(counts) == 2 * 5 * 50 + 25 * 4


def assert_as_alone(model, prompts, **options):
    options |= dict(max_new_tokens=3, logprobs=True, ignore_eos=True)
    answers = list(boostr.generate_batch(model, prompts, **options))
    options.pop("batch_size", None)
    for prompt, got in zip(prompts, answers, strict=True):
        want = boostr.generate(model, prompt, **options)
        assert got.tokens == want.tokens
        assert got.logprobs == pytest.approx(want.logprobs, abs=1e-4)


@settings(max_examples=10)
@given(prompts=st.lists(tiny.sentences(), min_size=2, max_size=8), batch_size=st.integers(1, 4))
def test_prompts_that_share_prefixes_are_answered_as_alone(model, prompts, batch_size):
    assert_as_alone(model, prompts, batch_size=batch_size)


@pytest.mark.parametrize("family", ["gemma3_text", "phi3", "granitemoehybrid", "falcon_h1"])
def test_prefixes_are_shared_past_a_window_and_never_across_a_change_of_rope(family):
    prefix = tiny.ids(50).tolist()  # phi3's RoPE changes past 64
    assert_as_alone(zoo.model(family), [prefix + [n] * n for n in (3, 30, 9, 13, 20)], batch_size=3)


def test_dynamic_rope_shares_a_prefix_only_within_its_trained_length():
    scaling = dict(rope_type="dynamic", factor=4.0)
    model = tiny.model("llama", max_position_embeddings=32, rope_scaling=scaling)
    assert_as_alone(model, [[7] * 20 + [n] * n for n in (3, 30, 9, 40, 30)])


def test_old_prefixes_are_let_go(monkeypatch):
    monkeypatch.setattr(prefixes, "_MAX_BYTES", 0)
    store = prefixes.Prefixes(tiny.model("llama"))
    for n in range(5):
        assert store.branch([n] * 30, [[n] * 20]).start == 18
    assert [prompt[0] for prompt in store._kept.values()] == [3, 4]


def test_a_batch_that_keeps_going_gives_each_failure_its_own_row(backend):
    model = tiny.model("llama")
    good = [[1, 2, 3, 4, 5, 6, 7], [4], [6, 7], [8]]
    options = dict(max_new_tokens=6, stop_tokens=9, batch_size=2, logprobs=True)
    want = list(boostr.generate_batch(model, good, **options))
    with torch.no_grad():  # what the second good prompt draws spoils its row, then and for ever
        spoiler = next(t for t in want[1].tokens if all(t not in d.tokens for d in want[::2]))
        model.embed_tokens.weight[spoiler] = torch.nan
    prompts = [good[0], [999], good[1], [1] * 600, None, [spoiler], [], good[2]]
    got = list(boostr.generate_batch(model, prompts, keep_going=True, **options))
    causes = [None, "999", "NaN", "600 tokens", "not None", "NaN", "empty", None]
    for done, cause in zip(got, causes, strict=True):
        assert (done.finish_reason == "error") == bool(cause)
        assert cause in done.error if cause else done.error is None
    assert [got[0].tokens, got[-1].tokens] == [want[0].tokens, want[2].tokens]


@pytest.mark.parametrize("batch_size", [1, 8, 64])
@pytest.mark.parametrize(
    ("family", "room", "lengths", "too_long"),
    [
        ("llama", 700, (5, 6, 7, 300, 8, 500, 120, 9, 4, 3), 500),
        ("llama", 200, (30,) * 20, None),
        ("mamba2", 2, (30,) * 6, None),
        ("mamba2", 20, (30,) * 40, None),
    ],
)
def test_as_many_rows_run_as_memory_holds(monkeypatch, family, room, lengths, too_long, batch_size):
    """`room` is in caches of one token. A prompt takes twice its size as it joins other rows."""
    too_long = too_long if batch_size > 1 else None  # alone, it is prefilled in place
    model, alive = tiny.model(family), weakref.WeakSet()
    prompts = [([1] * 20 + tiny.ids(n).tolist())[:n] for n in lengths]
    options = dict(max_new_tokens=4, keep_going=True)
    want = list(boostr.generate_batch(model, prompts, **options))
    model.cache_pool.clear()
    total = room * bytes_of(model.cache_spec(1, 1))

    def noted(self, *arguments, made=Cache.__init__):
        made(self, *arguments)
        alive.add(self)

    monkeypatch.setattr(Cache, "__init__", noted)
    monkeypatch.setattr("boostr.runtime.memory._SURELY_FITS", 0)
    monkeypatch.setattr(
        "boostr.runtime.host.free_memory", lambda: total - sum(bytes_of(c.layers) for c in alive)
    )
    got = boostr.generate_batch(model, prompts, batch_size=batch_size, **options)
    for length, ours, theirs in zip(lengths, got, want, strict=True):
        assert "tokens needs" in ours.error if length == too_long else ours == theirs


def test_an_answer_that_outgrows_memory_fails_alone(monkeypatch):
    model = tiny.model("llama")
    monkeypatch.setattr("boostr.generation.request._INITIAL_ANSWER", 2)
    monkeypatch.setattr("boostr.runtime.memory._SURELY_FITS", 0)
    monkeypatch.setattr(
        "boostr.runtime.host.free_memory", lambda: bytes_of(model.cache_spec(2, 30))
    )
    options = dict(max_new_tokens=12, keep_going=True)
    answers = boostr.generate_batch(model, [[1] * 20, [2]], **options)
    assert [done.finish_reason for done in answers] == ["error", "length"]
