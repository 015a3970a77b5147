"""Top log-probabilities, biases and penalties, and answers held to a regex or to choices."""

import re
from collections import Counter

import pytest
import tokenizers
import torch
import transformers

import boostr
import tiny
from boostr.generation.text import token_bytes
from chat_formats import FORMATS, GEMMA, HARMONY, QWEN

PROMPT = [3, 4, 5] * 4


@pytest.fixture(scope="module")
def model():
    return tiny.talker()


def logits_after(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0, -1].float()


def test_top_logprobs_are_the_models_own(model):
    options = dict(top_logprobs=3, max_new_tokens=4, temperature=2, seed=0, ignore_eos=True)
    done = boostr.generate(model, PROMPT, logit_bias={7: 5}, **options)
    for at, top in enumerate(done.top_logprobs):
        want = logits_after(model, PROMPT + done.tokens[:at]).log_softmax(-1)
        assert [*top] == want.topk(3).indices.tolist()
        assert [*top.values(), done.logprobs[at]] == pytest.approx(
            want[[*top, done.tokens[at]]].tolist(), abs=1e-4
        )
    deltas = list(boostr.stream(model, PROMPT, parts=True, logit_bias={7: 5}, **options))
    assert [top for delta in deltas for top in delta.top_logprobs] == done.top_logprobs


@pytest.mark.parametrize("speculate", [False, True])
@pytest.mark.parametrize(("presence", "frequency"), [(0, 0), (1.5, 0), (0, 0.7), (-0.5, 0.3)])
def test_biases_and_penalties_follow_openais_formula(model, presence, frequency, speculate):
    bias, want = {3: 3.0, 4: 2.5, 9: -100}, []
    for _ in range(16):
        scores = logits_after(model, PROMPT + want)
        scores[[*bias]] += torch.tensor([*bias.values()])
        for token, count in Counter(want).items():
            scores[token] -= presence + count * frequency
        want.append(int(scores.argmax()))
    options = dict(presence_penalty=presence, frequency_penalty=frequency, speculate=speculate)
    options |= dict(logit_bias={str(token): value for token, value in bias.items()})
    assert (
        boostr.generate(model, PROMPT, max_new_tokens=16, ignore_eos=True, **options).tokens == want
    )


def test_requests_with_different_options_share_a_batch(model):
    each = [
        {},
        {"top_logprobs": 2, "frequency_penalty": 1},
        {"regex": "[a-e]{3,9}", "top_logprobs": 4},
        {"choices": ["yes", "no"], "logit_bias": {5: 3}},
    ]
    want = [boostr.generate(model, PROMPT, max_new_tokens=12, **options) for options in each]
    with boostr.Engine(model) as engine:
        handles = [engine.submit(PROMPT, max_new_tokens=12, **options) for options in each]
        got = [handle.results()[0] for handle in handles]
    for one, other in zip(got, want, strict=True):
        assert one.tokens == other.tokens
        assert [*map(list, one.top_logprobs or ())] == [*map(list, other.top_logprobs or ())]


@pytest.mark.parametrize("speculate", [False, True])
@pytest.mark.parametrize("regex", [r"\d{3}/\d{2}", r"^(ab){4,6}$", r" [é\"]{1,3}\n", "(?i)ok|a?"])
def test_an_answer_matches_its_regex(model, regex, speculate):
    for seed in range(3):
        done = boostr.generate(
            model, "ab" * 9, regex=regex, temperature=2, seed=seed, speculate=speculate
        )
        assert re.fullmatch(regex, done.text) and done.finish_reason == "stop"


def test_an_answer_is_one_of_its_choices(model):
    choices = ["no", "no, thanks", 'a "b"\n/', "é"]
    answers = boostr.generate(model, "Hi", choices=choices, temperature=5, seed=0, n=24)
    assert len({done.text for done in answers}) > 2
    assert all(done.text in choices and done.finish_reason == "stop" for done in answers)


@pytest.mark.parametrize("form", [QWEN, GEMMA, HARMONY, FORMATS["GLM-4.7"]])
def test_choices_apply_after_reasoning(form):
    done = boostr.generate(form.model(), "Tide?", **form.saying(form.thought, choices=["Low"]))
    assert (done.text, done.reasoning) == ("Low", "Moon")


def test_a_stray_byte_stays_in_the_reasoning():
    ids = GEMMA.ids(GEMMA.thought.replace("\n<channel|>", "é<channel|>"))
    del ids[ids.index(*GEMMA.ids("<channel|>")) - 1]
    script = iter(ids)
    force = lambda _, scores: scores.index_fill(1, torch.tensor([next(script)]), 1e4)  # noqa: E731
    done = boostr.generate(GEMMA.model(), "Tide?", logits_processor=force)
    assert (done.text, done.reasoning) == ("High.", "Moon\ufffd")


def test_the_stop_string_that_matched_is_given():
    for stop in "gh", "</think>", "<|im_end|>":
        options = QWEN.saying(QWEN.thought, stop=["zz", stop])
        assert boostr.generate(QWEN.model(), "Tide?", **options).stop_string == stop


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"regex": "(a"}, "regex cannot be used"),
        ({"regex": "(?=a)b"}, "regex cannot be used"),
        ({"regex": "a" * 10_001}, "limit is 10,000"),
        ({"regex": "a", "choices": ["a"]}, "regex cannot be used with choices"),
        ({"regex": "a", "stop": "a"}, "stop cannot be used with regex"),
        ({"choices": []}, "choices must"),
        ({"choices": ["a" * 10**6]}, "limit is 1,000,000"),
        ({"json_schema": {"const": "a" * 10**6}}, "limit is 1,000,000"),
        ({"logit_bias": {10**6: 1}}, "outside the vocabulary"),
        ({"logit_bias": {1: 101}}, "logit_bias must"),
        ({"presence_penalty": 3}, "presence_penalty must"),
        ({"top_logprobs": 101}, "top_logprobs must"),
    ],
)
def test_bad_options_are_refused(model, options, cause):
    with pytest.raises(ValueError, match=cause):
        boostr.generate(model, "Hi", **options)


def test_tokens_bytes_join_to_the_text():
    vocabulary = {"▁": 0, "a": 1, "▁a": 2} | {f"<0x{byte:02X}>": 3 + byte for byte in range(256)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    steps = tokenizers.decoders.ByteFallback(), tokenizers.decoders.Metaspace()
    core.decoder = tokenizers.decoders.Sequence([*steps])
    pieces = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    text = " a é<|im_end|>\n\ufffd🌊"
    for tokenizer in pieces, QWEN.model().tokenizer:
        ids = tokenizer.encode(text, add_special_tokens=False)
        assert b"".join(token_bytes(tokenizer, [*ids, 9999])) == text.encode()
