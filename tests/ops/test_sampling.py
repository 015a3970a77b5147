import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from boostr import ops


@given(
    temperature=st.sampled_from([0.3, 1.0, 2.5]),
    top_k=st.sampled_from([0, 1, 7, 500]),
    top_p=st.sampled_from([0.1, 0.8, 1.0]),
    min_p=st.sampled_from([0.0, 0.2]),
    penalty=st.sampled_from([1.0, 1.7]),
)
def test_draws_follow_transformers_distribution(backend, temperature, top_k, top_p, min_p, penalty):
    logits, seen, draws = torch.randn(1, 150) * 2, torch.randint(150, (1, 60)), 1000
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(penalty),
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k or 150),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ]
    want = transformers.LogitsProcessorList(steps)(seen, logits.clone())[0].softmax(0)
    tokens = ops.sample_token(
        logits.expand(draws, -1),
        (torch.arange(draws) + 0.5) / draws,  # evenly spread, so shares are exact to one draw
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        seen=seen.expand(draws, -1),
        repetition_penalty=penalty,
    )
    torch.testing.assert_close(
        tokens.bincount(minlength=150) / draws, want, atol=1.01 / draws, rtol=0
    )
    assert want[tokens].gt(0).all()


@pytest.mark.parametrize(
    "option", [{"temperature": 1e-4}, {"temperature": 1e-40}, {"top_p": 1e-4}, {"top_k": 1}]
)
def test_extreme_settings_give_the_greedy_token(option, backend):
    logits = torch.linspace(-30, 29, 1000).half().expand(3, -1).clone()
    logits[:, 123] = 30
    assert ops.sample_token(logits, torch.tensor([0.0, 0.5, 1.0]), **option).tolist() == [123] * 3


def test_ties_rank_by_id(backend):
    logits, uniform = torch.zeros(3, 5000), torch.tensor([0.0, 0.5, 0.999])
    assert ops.sample_token(logits).tolist() == [0, 0, 0]
    assert ops.sample_token(logits, uniform, top_k=3).tolist() == [0, 1, 2]
    assert ops.sample_token(logits, uniform, top_p=0.0007).tolist() == [0, 2, 3]


def test_a_top_k_above_the_vocabulary_is_no_limit(backend):
    logits, draws = torch.randn(1, 50).half().expand(200, -1), torch.rand(200)
    assert torch.equal(ops.sample_token(logits, draws, top_k=51), ops.sample_token(logits, draws))


def test_a_running_sum_that_rounds_unevenly_never_draws_an_excluded_token(monkeypatch):
    """A GPU adds in a tree, so its sums can differ in the last bit where they should be level."""
    logits = torch.tensor([-torch.inf, 0, -torch.inf, -torch.inf, 0, -torch.inf]).expand(4, -1)
    sums = torch.tensor([0, 1, 1 + 2**-23, 1 - 2**-24, 2 - 2**-23, 2]).expand(4, -1)
    monkeypatch.setattr(torch.Tensor, "cumsum", lambda *_: sums)
    uniform = torch.tensor([0, 0.5, 0.5 + 2**-23, 1 - 2**-24])
    assert ops.sample_token.reference(logits, uniform).tolist() == [1, 1, 4, 4]


@pytest.mark.parametrize("bad", [-1, 3])
def test_the_reference_gives_no_token_for_an_unknown_id_since_a_gpu_would_assert(bad):
    logits, seen = torch.tensor([[1.0, 3, 2]] * 2), torch.tensor([[1, bad], [1, 0]])
    assert ops.sample_token.reference(logits, seen=seen, repetition_penalty=2).tolist() == [-1, 2]
