import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

import boostr
import tiny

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


def test_answers_before_a_bad_prompt_are_not_lost():
    answers = boostr.generate_batch(tiny.model("llama"), [[1], [2], [999], [3]], max_new_tokens=4)
    assert [len(next(answers).tokens) for _ in range(2)] == [4, 4]
    with pytest.raises(ValueError, match="999"):
        next(answers)


def test_one_string_is_not_taken_for_a_batch_of_letters():
    with pytest.raises(TypeError, match="iterable of prompts"):
        boostr.generate_batch(tiny.talker(), "Hello")
