import numpy as np
import pytest
import torch
import transformers

import boostr
import tiny
from boostr import generate

PROMPT = [5, 9, 11, 3]


@pytest.mark.parametrize("penalty", [1.0, 1.6])
@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_greedy_tokens_are_transformers(family, penalty, backend):
    theirs = tiny.oracle(family, eos_token_id=None)
    options = dict(max_new_tokens=25, repetition_penalty=penalty)
    want = theirs.generate(torch.tensor([PROMPT]), do_sample=False, **options)[0].tolist()
    done = generate(tiny.twin(theirs), PROMPT, **options)
    assert (done.prompt_tokens + done.tokens, done.finish_reason, done.logprobs) == (
        want,
        "length",
        None,
    )


def test_logits_processors_are_transformers_and_come_after_the_penalty():
    theirs = tiny.oracle("llama", eos_token_id=None)
    processors = transformers.LogitsProcessorList(
        [transformers.NoRepeatNGramLogitsProcessor(2), lambda ids, scores: scores - 1]
    )
    options = dict(max_new_tokens=25, repetition_penalty=1.3, logits_processor=processors)
    want = theirs.generate(torch.tensor([PROMPT]), do_sample=False, **options)[0, 4:].tolist()
    assert generate(tiny.twin(theirs), PROMPT, **options).tokens == want


def test_logprobs_are_the_models_own(model):
    done = generate(model, PROMPT, max_new_tokens=9, temperature=0.5, top_k=5, logprobs=True)
    logprobs = model(torch.tensor([PROMPT + done.tokens])).logits[0, 3:-1].log_softmax(-1)
    assert done.logprobs == pytest.approx(logprobs[range(9), done.tokens].tolist(), abs=1e-4)


def test_a_seed_repeats_and_leaves_torchs_generator_alone(model):
    def tokens(**options):
        return generate(model, PROMPT, max_new_tokens=12, temperature=1, **options).tokens

    state = torch.get_rng_state()
    assert tokens(seed=1) == tokens(seed=1) != tokens(seed=2)
    assert torch.equal(state, torch.get_rng_state())
    first, second = tokens(), tokens()
    torch.set_rng_state(state)
    assert tokens() == first != second


def test_sampling_is_on_only_if_the_checkpoint_or_the_caller_asks():
    model = tiny.model("llama")

    def samples(stored, **options):
        model.generation_config = stored
        return (
            len(
                {
                    *(
                        tuple(generate(model, PROMPT, max_new_tokens=8, seed=s, **options).tokens)
                        for s in range(4)
                    )
                }
            )
            > 1
        )

    assert not samples({"temperature": 0.9, "top_p": 0.9})
    assert samples({"do_sample": True})
    assert not samples({"do_sample": True}, temperature=0)
    assert not samples({"do_sample": True, "top_k": 1})
    assert samples({"do_sample": True, "top_k": 1}, top_k=0)
    assert all(
        samples({}, **{name: value})
        for name, value in dict(top_k=500, top_p=0.9, min_p=0.01).items()
    )
    assert not samples({}, temperature=None)


def test_there_is_no_hidden_top_k():
    done = generate(
        tiny.model("mamba2"), PROMPT, temperature=1, logits_processor=lambda ids, scores: scores * 0
    )
    assert len(done.tokens) == 256
    assert len(set(done.tokens)) > 50


def test_every_end_token_of_the_checkpoint_stops_also_after_saving(tmp_path):
    tiny.saved(tmp_path / "a", "llama", eos_token_id=2)
    tiny.edit_json(tmp_path / "a/generation_config.json", eos_token_id=[2, 7])
    boostr.save(boostr.load(tmp_path / "a"), tmp_path / "b")
    for folder in "ab":
        model = tiny.script(boostr.load(tmp_path / folder), [5, 7, 9])
        done = generate(model, PROMPT)
        assert (done.tokens, done.finish_reason) == ([5], "stop")
    assert generate(model, PROMPT, ignore_eos=True, max_new_tokens=3).tokens == [5, 7, 9]
    assert generate(model, PROMPT, ignore_eos=True, stop_tokens=[9]).tokens == [5, 7]
    (tmp_path / "a/generation_config.json").unlink()
    assert generate(tiny.script(boostr.load(tmp_path / "a"), [5, 7, 2]), PROMPT).tokens == [5, 7]


@pytest.mark.parametrize("script", [[5, 6, 2], [5, 6, 7, 8], [2]])
def test_a_cache_ends_up_with_the_prompt_and_exactly_the_tokens(model, no_grad, script):
    model.generation_config = {"eos_token_id": 2}
    cache = model.new_cache(1, 20)
    model(torch.tensor([[8, 8]]), cache=cache)
    forced = iter(script)
    force = lambda ids, scores: scores.index_fill(1, torch.tensor(next(forced)), 99)  # noqa: E731
    done = generate(model, PROMPT, cache=cache, max_new_tokens=3, logits_processor=force)
    want = model(torch.tensor([[8, 8, *PROMPT, *done.tokens, 1]])).logits[:, -1:]
    tiny.assert_matches(model(torch.tensor([[1]]), cache=cache).logits, want)


def test_a_cache_of_our_own_grows_with_the_answer(model, monkeypatch):
    want = generate(model, PROMPT, max_new_tokens=30, temperature=1, seed=0).tokens
    monkeypatch.setattr("boostr.generation.request._INITIAL_ANSWER", 2)
    assert generate(model, PROMPT, max_new_tokens=30, temperature=1, seed=0).tokens == want


def test_the_context_limits_the_prompt_and_the_answer():
    model = tiny.model("llama", max_position_embeddings=32)
    with pytest.raises(ValueError, match=r"40 tokens.*32"):
        boostr.stream(model, [1] * 40)
    done = generate(model, [1] * 29)
    assert (len(done.tokens), done.finish_reason) == (3, "length")
    assert len(generate(model, PROMPT, cache=model.new_cache(1, 6)).tokens) == 2
    assert generate(model, PROMPT, max_new_tokens=0).tokens == []


def test_ids_may_come_in_any_sequence_and_need_no_tokenizer():
    model = tiny.model("llama")
    done = generate(model, PROMPT, max_new_tokens=3)
    for prompt in tuple(PROMPT), torch.tensor(PROMPT), np.array(PROMPT):
        assert generate(model, prompt, max_new_tokens=3) == done
    with pytest.raises(boostr.CheckpointError, match="no tokenizer"):
        _ = done.text


@pytest.mark.parametrize(
    ("prompt", "options", "error", "message"),
    [
        (PROMPT, {"temprature": 1}, TypeError, "'temprature'; did you mean 'temperature'"),
        (PROMPT, {"batch_size": 2}, TypeError, "batch_size"),
        (PROMPT, {"temperature": -1}, ValueError, "temperature"),
        (PROMPT, {"temperature": float("nan")}, ValueError, "temperature"),
        (PROMPT, {"top_p": 1.5}, ValueError, "top_p"),
        (PROMPT, {"max_new_tokens": 2.5}, ValueError, "max_new_tokens"),
        (PROMPT, {"stop": [""]}, ValueError, "stop"),
        (PROMPT, {"logits_processor": lambda ids, scores: None}, ValueError, "logits_processor"),
        (
            PROMPT,
            {"logits_processor": lambda ids, scores: scores * torch.nan},
            FloatingPointError,
            "NaN",
        ),
        ([], {}, ValueError, "empty"),
        ([1, 999], {}, ValueError, "999"),
        (["a", "b"], {}, TypeError, "a prompt is"),
        ([{"text": "Hi"}], {}, ValueError, "'role' and 'content'"),
        ("\udc80", {}, ValueError, "Unicode"),
    ],
)
def test_bad_input_is_named(prompt, options, error, message):
    with pytest.raises(error, match=message):
        generate(tiny.talker(), prompt, **options)


@pytest.mark.parametrize("stored", [{"num_beams": 4}, {"eos_token_id": "2"}, {"top_p": 7}])
def test_a_stored_setting_that_cannot_be_followed_is_refused(stored):
    model = tiny.model("llama")
    model.generation_config = stored
    with pytest.raises(boostr.CheckpointError, match=next(iter(stored))):
        generate(model, PROMPT)
