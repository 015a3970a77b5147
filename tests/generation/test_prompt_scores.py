"""Prompt log-probabilities and `n`, in the functions and in an engine."""

import pytest
import torch

import boostr
import tiny
import zoo

PROMPT = [*range(5, 85)]
SCORED = dict(prompt_logprobs=True, top_logprobs=3, ignore_eos=True)


def assert_scored(model, done):
    prompt = done.prompt_tokens
    want = model(torch.tensor([prompt])).logits[0, :-1].log_softmax(1)
    assert done.prompt_logprobs[0] is done.prompt_top_logprobs[0] is None
    chosen = want[range(len(prompt) - 1), prompt[1:]].tolist()
    assert done.prompt_logprobs[1:] == pytest.approx(chosen, abs=2e-4)
    for top, row in zip(done.prompt_top_logprobs[1:], want, strict=True):
        assert [*top.values()] == pytest.approx(row.topk(3).values.tolist(), abs=2e-4)
        assert [*top.values()] == pytest.approx(row[[*top]].tolist(), abs=2e-4)


@pytest.mark.parametrize("count", [0, 3])
@pytest.mark.parametrize("family", ["llama", "mamba2", "gemma4_text"])
def test_every_prompt_token_but_the_first_is_scored(family, count, monkeypatch):
    monkeypatch.setattr("boostr.generation.prefill._CHUNK", 32)
    model, options = zoo.model(family).eval(), SCORED | dict(max_new_tokens=count)
    with boostr.Engine(model) as engine:
        answers = [engine.generate(PROMPT, **options), boostr.generate(model, PROMPT, **options)]
        answers += boostr.generate_batch(model, [PROMPT, [7], PROMPT[:9]], **options)
        answers.append(engine.generate([7], **options))
    for done in answers:
        assert_scored(model, done)
        plain = boostr.generate(model, done.prompt_tokens, max_new_tokens=count, ignore_eos=True)
        assert (done.tokens, done.finish_reason) == (plain.tokens, "length")


@pytest.mark.parametrize(
    ("family", "cached"), [("llama", [0, 69, 69, 69, 0]), ("mamba2", [0, 0, 69, 69, 0])]
)
def test_a_cached_prefix_is_skipped_only_as_far_as_its_scores_are_known(family, cached):
    model, options = zoo.model(family).eval(), SCORED | dict(max_new_tokens=0)
    with boostr.Engine(model) as engine:
        engine.generate(PROMPT, max_new_tokens=1)
        prompts = [PROMPT, *(PROMPT[:70] + [n] * 4 for n in (3, 4, 90))]
        answers = [engine.generate(prompt, **options) for prompt in prompts]
        answers.append(engine.generate(PROMPT, **options | dict(top_logprobs=4)))
    assert [done.cached_tokens for done in answers] == cached
    for done in answers[:-1]:
        assert_scored(model, done)


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_answer_i_of_n_is_the_one_for_seed_plus_i(family):
    model, options = tiny.model(family), dict(temperature=1.0, max_new_tokens=5, ignore_eos=True)
    want = [boostr.generate(model, PROMPT, seed=seed, **options) for seed in range(7, 13)]
    assert boostr.generate(model, PROMPT, n=3, seed=7, **options) == want[:3]
    assert boostr.generate(model, PROMPT, n=1, seed=7, **options) == want[:1]
    batch = boostr.generate_batch(model, [PROMPT] * 2, n=3, seed=7, **options)
    assert [*batch] == [want[:3], want[3:]]
    with boostr.Engine(model, max_rows=2) as engine:
        assert (answers := engine.generate(PROMPT, n=3, seed=7, **options)) == want[:3]
    assert [done.cached_tokens for done in answers] == [0, 79, 79]


def test_what_cannot_be_given_is_refused():
    model = tiny.talker()
    for options in dict(n=2), dict(prompt_logprobs=True):
        with pytest.raises(ValueError, match="with cache"):
            boostr.generate(model, "a", cache=model.new_cache(1, 99), **options)
        with pytest.raises(ValueError, match="a stream gives"):
            boostr.stream(model, "a", parts=True, **options)
