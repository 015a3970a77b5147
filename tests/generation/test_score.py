import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import boostr
import tiny
import zoo
from boostr.generation import prefill
from boostr.generation.request import ScoreRequest
from boostr.generation.runner import Runner
from boostr.generation.scheduler import Scheduler

pytestmark = pytest.mark.usefixtures("no_grad")


def scored(model, requests):
    return Scheduler(Runner(model)).run(requests)


def in_one_pass(model, context, continuation):
    logits = model(torch.tensor([context + continuation[:-1]])).logits[0, len(context) - 1 :]
    logprob = logits.float().log_softmax(1)[range(len(continuation)), continuation].sum()
    return pytest.approx(float(logprob), abs=1e-4, rel=1e-5), logits.argmax(
        1
    ).tolist() == continuation


@settings(max_examples=15)
@given(
    pairs=st.lists(st.tuples(tiny.sentences(), tiny.sentences()), min_size=1, max_size=12),
    size=st.sampled_from([7, 60, 512]),
)
def test_requests_score_as_they_would_alone(model, monkeypatch, pairs, size):
    monkeypatch.setattr(prefill, "_CHUNK", size)
    requests = [ScoreRequest(*pair) for pair in pairs]
    assert sorted(map(id, scored(model, requests))) == sorted(map(id, requests))
    assert [(r.logprob, r.greedy) for r in requests] == [in_one_pass(model, *p) for p in pairs]


@pytest.mark.parametrize("family", ["gemma3_text", "phi3", "granitemoehybrid", "falcon_h1"])
def test_scores_are_transformers(family, tmp_path):
    theirs = zoo.saved(tmp_path, family)
    prompt, choices = tiny.ids(50).tolist(), [tiny.ids(n).tolist() for n in (1, 4, 15, 16, 30)]
    want = [in_one_pass(theirs, prompt, choice)[0] for choice in choices]
    assert boostr.score(boostr.load(tmp_path), prompt, choices) == want


def test_a_greedy_continuation_is_known_as_one(model):
    tokens = boostr.generate(model, [1, 2], max_new_tokens=5).tokens
    requests = [ScoreRequest([1, 2], tokens), ScoreRequest([1, 2], [*tokens[:-1], tokens[-1] - 1])]
    list(scored(model, requests))
    assert [request.greedy for request in requests] == [True, False]


def test_what_requests_share_is_read_once(model):
    examples, counts = tiny.ids(40).tolist(), tiny.reading(model)
    questions = [examples + [n] * (10 + n) for n in range(5)]
    choices = [[20], [21], [22, 1, 1], [23, 1, 1, 1]]
    list(scored(model, [ScoreRequest(q, choice) for q in questions for choice in choices]))
    assert counts == [40, sum(range(10, 15)), 5 * (2 + 3)]


def test_a_group_keeps_to_its_share_of_memory(monkeypatch):
    model = tiny.model("mamba2")
    each = sum(t.nbytes for state in model.new_cache(1, 1).layers for t in state.tensors())
    monkeypatch.setattr(prefill, "_GROUP_BYTES", 3 * each)
    groups = prefill.grouped(model, [prefill.Branch([1] * 5, 5) for _ in range(7)])
    assert [len(group) for group in groups] == [3, 3, 1]


@pytest.mark.parametrize("quant", tiny.QUANTS)
def test_a_quantised_model_scores(quant):
    model = boostr.quantize(tiny.model("llama"), quant)
    want = [in_one_pass(model, [1] * 9, choice)[0].expected for choice in ([2], [3, 4, 5])]
    assert boostr.score(model, [1] * 9, [[2], [3, 4, 5]]) == pytest.approx(want, abs=1e-3)


def test_strings_follow_the_rule_for_prompts_and_a_choice_gains_no_token():
    model = tiny.talker(attention_dropout=0.5).train()
    letters = [4 + ord(letter) for letter in "ab"]
    for chat in None, False:
        prompt = boostr.generate(model, "Hi", chat=chat, max_new_tokens=0).prompt_tokens
        got = boostr.score(model, "Hi", iter(["ab", " a"]), chat=chat)
        assert got == boostr.score(model, prompt, [letters, torch.tensor([3, letters[0]])])
    assert model.training and boostr.score(model, "Hi", []) == []


@pytest.mark.parametrize(
    ("choices", "error", "cause"),
    [
        ("ab", TypeError, "list of strings"),
        ([3], TypeError, "a choice is"),
        (["a", ""], ValueError, "choice 1 is empty"),
        ([[999]], ValueError, "choice 0 has token id 999"),
        ([[1] * 511], ValueError, "2 tokens and choice 0 has 511.*512"),
    ],
)
def test_bad_choices_are_refused(choices, error, cause):
    with pytest.raises(error, match=cause):
        boostr.score(tiny.talker(), [1, 2], choices)
