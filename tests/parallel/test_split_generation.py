"""A split model generates, scores and evaluates as a whole one does, and alike on every rank."""

import itertools
import os
import random
import signal
from concurrent.futures import CancelledError, ThreadPoolExecutor
from datetime import datetime

import pytest
import torch
from pytest import approx, raises

import boostr
import mtp_zoo
import ranks as launcher
import splits
import tiny
from boostr.checkpoint.teamwork import team_of
from boostr.errors import RankError
from boostr.generation import lockstep, speculation
from boostr.generation.api import started
from boostr.generation.options import resolve
from boostr.runtime import lifelines, memory, ranks

SHORT = dict(max_new_tokens=8, ignore_eos=True)
SHARED = [*range(5, 75)]
PROMPTS = [[*SHARED, 3, 4, 5], [7, 8], [*SHARED, 9, 9, 9, 9], [1], [*range(20)]]
LOOP = [5, 6, 7, 8] * 6


def pair(name, size=True):
    whole = splits.whole_model(name, vocab_size=tiny.FIRST_PIECE, max_position_embeddings=4096)
    split = splits.split_copy(whole.eval(), size)
    for model in whole, split:
        model.tokenizer = tiny.tokenizer(template=tiny.TEMPLATE)
        model.generation_config = {"eos_token_id": 2}
    return whole, split


def tokens(answers):
    return [answer.tokens for answer in answers]


def cycling(ids, scores):
    """Continues LOOP, so that n-grams guess right."""
    return scores.index_fill(1, ids[0, -4:-3], 100)


def failing_after(count):
    class Local(Exception):
        """It cannot be pickled."""

    def processor(ids, scores):
        if ids.shape[1] > count:
            raise Local("a processor failed")
        return scores

    return processor


def short_of_memory(patch, rank, free):
    """Only this rank is."""
    if ranks.rank() == rank:
        patch.setattr(memory, "_SURELY_FITS", 0)
        for home in "runtime.memory", "generation.prefill":
            patch.setattr(f"boostr.{home}.free_memory", lambda device: free)


def check_answers(whole, split):
    team = team_of(split)
    for options in (
        SHORT,
        SHORT | dict(temperature=1, seed=3, top_k=20, repetition_penalty=1.3),
        dict(temperature=1, seed=1, regex="[a-c]{3}-[0-9]{2}"),
        SHORT | dict(logit_bias={4 + ord("a"): 50}, stop="aaa"),
    ):
        want, got = (boostr.generate(model, "Hi", **options) for model in (whole, split))
        assert (got.tokens, got.text, got.finish_reason) == (
            want.tokens,
            want.text,
            want.finish_reason,
        )
    scored = dict(SHORT, top_logprobs=2, prompt_logprobs=True)
    want, got = (boostr.generate(model, [4, 5, 6], **scored) for model in (whole, split))
    assert got.logprobs == approx(want.logprobs, abs=1e-4)
    assert got.prompt_logprobs[1:] == approx(want.prompt_logprobs[1:], abs=1e-4)

    want, got = (boostr.generate_batch(m, PROMPTS, batch_size=3, **SHORT) for m in (whole, split))
    assert tokens(got) == tokens(want)
    want, got = (boostr.score(model, SHARED, [[3, 4], [3], [9]]) for model in (whole, split))
    assert got == approx(want, abs=1e-4)
    caches = {model: model.new_cache(1, 200) for model in (whole, split)}
    for turn in "Hi", "More":
        want, got = (boostr.generate(m, turn, cache=c, **SHORT) for m, c in caches.items())
        assert got.tokens == want.tokens

    torch.manual_seed(100 + ranks.rank())
    noisy = dict(SHORT, temperature=1, logits_processor=lambda _, s: s + torch.randn_like(s))
    drawn = team.same(tokens(boostr.generate(split, "Hi", n=3, **noisy)), "the answers")
    assert len({*map(tuple, drawn)}) == 3
    streams = [boostr.stream(split, text, temperature=1, **SHORT) for text in ("a", "b")]
    team.same([*itertools.zip_longest(*streams)], "two streams that are read in turn")


def check_evaluation(whole, split):
    assert boostr.perplexity(split, SHARED, window=32) == approx(
        boostr.perplexity(whole, SHARED, window=32), rel=1e-4
    )
    rows = [{"prompt": text, "completion": label} for text, label in ("ax", "by", "cx", "dy")]
    want, got = (boostr.evaluate(model, rows, hold_labels=True) for model in (whole, split))
    assert (got.loss, got.correct, got.answers) == (approx(want.loss, abs=1e-4), want.correct, 4)
    with raises(ValueError, match="the data's checksum differs"):
        boostr.evaluate(split, rows[team_of(split).rank :])
    with raises(ValueError, match="the text's checksum differs"):
        boostr.perplexity(split, SHARED[team_of(split).rank :])


def check_speculation(whole, split, patch):
    """Each rank's clock runs at random, so that they would choose other drafts."""
    draws = random.Random(ranks.rank())
    clock = itertools.accumulate(draws.choice([1, 1, 2, 30]) for _ in itertools.count())
    patch.setattr(speculation, "perf_counter", clock.__next__)
    patch.setattr("boostr.generation.draft_policy.Recordings.worth_adding", lambda _, b, *a: b[-1])
    for source, options in (
        ("n-grams", dict(speculate=True, logits_processor=cycling)),
        ("model", dict(speculate=whole)),
    ):
        options |= dict(max_new_tokens=24, ignore_eos=True)
        split.cache_pool.clear()
        request, run = started(split, LOOP, resolve(split, options))
        list(run)
        want = boostr.generate(whole, LOOP, **options | dict(speculate=False)).tokens
        assert request.tokens == want and request.accepted[source] > 0
        split.cache_pool.clear()
        with boostr.Engine(split) as engine:
            assert not engine.is_leader or engine.generate(LOOP, **options).tokens == want
    with raises(ValueError, match="a draft model cannot be split"):
        boostr.generate(whole, LOOP, speculate=split)


def check_own_head(folder, patch):
    whole, split = boostr.load(folder), boostr.load(folder, tensor_parallel=True)
    patch.setattr("boostr.generation.draft_policy.Recordings.worth_adding", lambda _, b, *a: b[-1])
    request, run = started(split, [3, 9], resolve(split, SHORT | dict(speculate=True)))
    list(run)
    assert request.tokens == boostr.generate(whole, [3, 9], **SHORT).tokens
    assert request.drafted["model"] > 0
    with boostr.Engine(split) as engine:
        if engine.is_leader:
            assert engine.generate([3, 9], speculate=True, **SHORT).tokens == request.tokens


def check_memory(whole, split, patch):
    want = tokens(boostr.generate_batch(whole, PROMPTS, **SHORT))
    if ranks.rank() == 0:
        split.cache_pool.clear()
    row = sum(t.nbytes for state in split.cache_spec(1, 100) for t in state.tensors())
    short_of_memory(patch, 1, 2 * row)
    assert tokens(boostr.generate_batch(split, PROMPTS, **SHORT)) == want
    with raises(MemoryError, match="has 0 MB free"):
        boostr.generate(split, [1], max_new_tokens=1000)
    with boostr.Engine(split, cache_bytes=(1 << 30, 2 * row)[ranks.rank()]) as engine:
        if engine.is_leader:
            handles = [engine.submit(p, **SHORT) for p in (*PROMPTS, [9] * 2000)]
            assert [handle.results()[0].tokens for handle in handles[:-1]] == want
            with raises(MemoryError):
                handles[-1].wait()
            assert 0 < engine.stats()["prefix_bytes"] <= engine.stats()["cache_bytes"] < 1 << 30


def check_mistakes(whole, split, patch):
    """Each one is an error on every rank, after which the ranks can go on."""
    rank = ranks.rank()
    for name, options in (
        ("the prompt", dict(prompt=[1, 2 + rank])),
        ("temperature", dict(temperature=rank)),
        ("max_new_tokens", dict(max_new_tokens=rank)),
        ("stop", dict(stop=["a", "b"][rank])),
    ):
        with raises(ValueError, match=f"the same arguments, but {name} differs: rank 0 has"):
            boostr.generate(split, **dict(prompt=[1]) | options)
    with raises(TypeError, match="nonsense"):
        boostr.generate(split, [1], **[{}, {"nonsense": 1}][rank])
    for prompts in [[1]] * rank, [[1]] * (1 + rank), [[1, 1000 * rank]]:
        with raises(ValueError, match="must be given the same arguments"):
            list(boostr.generate_batch(split, prompts, **SHORT))
    with raises(ValueError, match="the number of choices differs"):
        boostr.score(split, [1], [[2]] * rank)
    with raises(ValueError, match="max_rows differs"):
        boostr.Engine(split, max_rows=1 + rank)
    with raises(Exception, match="a processor failed"):
        boostr.generate(split, [1], logits_processor=failing_after([99, 2][rank]), **SHORT)

    next(stream := boostr.stream(split, "Hi", parts=True, **SHORT))
    with raises(RankError, match="read a stream as far as the others"):
        next(stream) if rank else boostr.generate(split, [1])
    hook = split.layers[rank].register_forward_hook(lambda *_: None)
    with raises(ValueError, match="make each change on every rank"):
        boostr.generate(split, [1])
    hook.remove()

    def ctrl_c(ids, scores):
        if rank and ids.shape[1] == 3:
            signal.raise_signal(signal.SIGINT)
        return scores

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with raises(KeyboardInterrupt):
        boostr.generate(split, [1], logits_processor=ctrl_c, **SHORT)

    patch.setattr(lockstep, "datetime", type("", (), {"now": lambda: datetime(2020 + rank, 1, 1)}))
    dated = dict(SHORT, template_args={"chat_template": "{{ strftime_now('%Y') }}"})
    for answer in boostr.generate(split, "", **dated), *boostr.generate_batch(split, [""], **dated):
        assert answer.tokens == boostr.generate(whole, answer.prompt_tokens, **SHORT).tokens
        assert "2020" in split.tokenizer.decode(answer.prompt_tokens)


def lead(engine, whole, split):
    want = tokens(boostr.generate_batch(whole, PROMPTS, **SHORT))
    endless = engine.submit([1], max_new_tokens=4000, ignore_eos=True)
    bad = engine.submit([1], logits_processor=failing_after(3), **SHORT)
    nested = engine.submit([1], logits_processor=lambda ids, _: split(ids).logits[:, -1])
    with ThreadPoolExecutor(3) as pool:
        assert tokens(pool.map(lambda prompt: engine.generate(prompt, **SHORT), PROMPTS)) == want
    with raises(Exception, match="a processor failed"):
        bad.wait()
    with raises(RuntimeError, match="an Engine is running"):
        nested.wait()
    endless.cancel()
    with raises(CancelledError):
        endless.wait()
    again = engine.generate(PROMPTS[0], **SHORT)
    assert again.tokens == want[0] and again.cached_tokens >= len(SHARED)
    choices = [[3, 4], [9]]
    assert engine.score(SHARED, choices) == approx(boostr.score(whole, SHARED, choices), abs=1e-4)
    engine.forget_prefixes()
    assert engine.generate(PROMPTS[0], **SHORT).cached_tokens == 0
    for options in (
        dict(temperature=1, seed=1, regex="[a-c]{3}"),
        dict(SHORT, logit_bias={4 + ord("a"): 50}, stop="aaa"),
        dict(SHORT, stop_tokens=boostr.generate(whole, "Hi", **SHORT).tokens[2]),
    ):
        assert (
            "".join(engine.stream("Hi", **options)) == boostr.generate(whole, "Hi", **options).text
        )
    assert len(engine.generate([4, 5], max_new_tokens=0, prompt_logprobs=True).prompt_logprobs) == 2


def check_engine(whole, split, patch):
    patch.setattr("boostr.generation.worker._REST_SECONDS", 0)
    with boostr.Engine(split, max_rows=4) as engine:
        assert engine.is_leader == (team_of(split).rank == 0)
        if engine.is_leader:
            with raises(RuntimeError, match="an Engine is running"):
                boostr.generate(split, [1])
            lead(engine, whole, split)
        else:
            with raises(RuntimeError, match=r"if engine\.is_leader"):
                engine.generate([1])
    boostr.Engine(split)  # one that is dropped gives the ranks back too
    assert (
        boostr.generate(split, [1], **SHORT).tokens == boostr.generate(whole, [1], **SHORT).tokens
    )


def check_hook_errors(whole, split):
    """An error that every rank raises in a pass fails only the request that causes it."""

    def refuse(module, inputs):
        if (inputs[0] == 77).any():
            raise KeyError("token 77")

    hook = split.embed_tokens.register_forward_pre_hook(refuse)
    with boostr.Engine(split) as engine:
        if engine.is_leader:
            good = engine.submit([1], **SHORT)
            for bad in engine.submit([77]), engine.submit([1], logit_bias={77: 100}):
                with raises(KeyError, match="token 77"):
                    bad.wait()
            assert good.results()[0].tokens == boostr.generate(whole, [1], **SHORT).tokens
    hook.remove()


def on_two_ranks(folder):
    models = pair("llama")
    check_answers(*models)
    check_evaluation(*models)
    check_hook_errors(*models)
    for check in check_speculation, check_memory, check_mistakes, check_engine:
        with pytest.MonkeyPatch.context() as patch:
            check(*models, patch)
    with pytest.MonkeyPatch.context() as patch:
        check_own_head(folder, patch)
    return boostr.generate(models[1], "Hi", temperature=1, **SHORT).tokens


def test_two_ranks(tmp_path):
    mtp_zoo.saved(tmp_path, "qwen3_5_text")
    first, second = launcher.run(2, on_two_ranks, tmp_path, timeout=200)
    assert first == second


def on_four_ranks():
    whole, split = pair("bamba")
    want = tokens(boostr.generate_batch(whole, PROMPTS[:3], **SHORT))
    assert tokens(boostr.generate_batch(split, PROMPTS[:3], **SHORT)) == want
    with boostr.Engine(split) as engine:
        if engine.is_leader:
            first = engine.generate(PROMPTS[0], **SHORT)
            longer = [*PROMPTS[0], *first.tokens, 6]
            second = engine.generate(longer, **SHORT)
            assert tokens([first, second]) == [
                want[0],
                boostr.generate(whole, longer, **SHORT).tokens,
            ]
            assert second.cached_tokens > len(PROMPTS[0])

    whole, split = pair("llama", 2)  # each pair of ranks works by itself
    prompt, options = (
        [[3], [4, 5]][ranks.rank() // 2],
        dict(SHORT, max_new_tokens=2 + ranks.rank() // 2),
    )
    want = boostr.generate(whole, prompt, **options).tokens
    assert boostr.generate(split, prompt, **options).tokens == want
    with boostr.Engine(split) as engine:
        return engine.is_leader and engine.generate(prompt, **options).tokens == want


def test_four_ranks_as_one_group_and_as_two():
    assert launcher.run(4, on_four_ranks, timeout=200) == [True, False, True, False]


def one_rank_fails(how):
    lifelines.PATIENCE_SECONDS = lifelines.GRACE_SECONDS = 0.5
    split = splits.split_copy(splits.whole_model("llama"))

    def fail(*_):
        if ranks.rank() == 1:
            if how == "dies":
                os.kill(os.getpid(), signal.SIGKILL)
            raise MemoryError("only here")

    split.layers[1].register_forward_hook(fail)
    with boostr.Engine(split) as engine:
        if engine.is_leader:
            engine.generate([1])


@pytest.mark.parametrize(
    ("how", "message"),
    [("dies", "rank 1 was killed"), ("raises", "rank 1 raised MemoryError: only here")],
)
def test_a_rank_that_fails_alone_ends_the_engine_with_a_message(how, message):
    leader, other = launcher.outcomes(2, one_rank_fails, how, timeout=100)
    assert leader.exit_code == 1 and other.exit_code != 0
    assert message in leader.error
