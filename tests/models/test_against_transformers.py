import pytest
import torch

import boostr
import tiny
from boostr import ops
from boostr.models.registry import find_family

SHORT, LONG = [1.0, 1.1, 1.2, 1.4, 1.7, 2.0], [1.0, 1.5, 2.5, 4.0, 6.0, 8.0]
ORIGINAL = {"original_max_position_embeddings": 16}
SCALINGS = {
    "linear": dict(rope_type="linear", factor=4.0),
    "dynamic": dict(rope_type="dynamic", factor=4.0),
    "llama3": dict(
        rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL
    ),
    "yarn": dict(rope_type="yarn", factor=4.0),
    "yarn attention_factor": dict(rope_type="yarn", factor=4.0, attention_factor=1.0),
    "yarn mscale": dict(rope_type="yarn", factor=4.0, mscale=0.7, mscale_all_dim=1.3, **ORIGINAL),
    "yarn betas": dict(
        rope_type="yarn", factor=2.0, beta_fast=2, beta_slow=0.1, truncate=False, **ORIGINAL
    ),
    "longrope": dict(rope_type="longrope", short_factor=SHORT, long_factor=LONG, **ORIGINAL),
    "longrope factor": dict(
        rope_type="longrope", factor=9.0, short_factor=SHORT, long_factor=LONG, **ORIGINAL
    ),
}
VARIANTS = [
    ("llama", {}),
    ("llama", dict(attention_bias=True, mlp_bias=True, tie_word_embeddings=True)),
    ("llama", dict(num_key_value_heads=1, head_dim=20, rms_norm_eps=0.01)),
    ("llama", dict(num_key_value_heads=4)),
    ("mamba2", {}),
    ("mamba2", dict(use_bias=True, use_conv_bias=False, tie_word_embeddings=True, n_groups=1)),
    ("mamba2", dict(time_step_limit=(0.02, 0.05), conv_kernel=3, residual_in_fp32=False)),
    ("mamba2", dict(expand=3, num_heads=4, head_dim=24, n_groups=4, chunk_size=256)),
]


def scaled(name):
    return tiny.oracle(
        "llama", max_position_embeddings=32, rope_parameters=SCALINGS[name] | {"rope_theta": 500.0}
    )


@pytest.mark.parametrize(("family", "changes"), VARIANTS)
def test_logits_loss_and_hidden_states(family, changes, backend, no_grad):
    theirs, ids = tiny.oracle(family, **changes), tiny.ids(2, 61)
    labels = ids.masked_fill(torch.rand(2, 61) < 0.3, -100)
    want = theirs(ids, labels=labels, output_hidden_states=True)
    with ops.trace() as calls:
        got = tiny.twin(theirs)(ids, labels=labels, output_hidden_states=True)
    assert {name for _, name in calls} == {backend}
    tiny.assert_matches(got.logits, want.logits)
    tiny.assert_matches(got.loss, want.loss)
    tiny.assert_matches(got.hidden_states, want.hidden_states)


@pytest.mark.parametrize(("family", "changes"), VARIANTS)
def test_gradients(family, changes, backend):
    theirs, ids = tiny.oracle(family, **changes).train(), tiny.ids(2, 61)
    ours = tiny.twin(theirs).train()
    for model in ours, theirs:
        model(ids, labels=ids, num_items_in_batch=17).loss.backward()
    names = find_family(family)
    for name, parameter in ours.named_parameters():
        tiny.assert_matches(parameter.grad, theirs.get_parameter(names.checkpoint_name(name)).grad)


@pytest.mark.parametrize("length", [16, 17, 100])
@pytest.mark.parametrize("name", SCALINGS)
def test_every_rope_scaling_on_both_sides_of_its_threshold(name, length, backend, no_grad):
    theirs, ids = scaled(name), tiny.ids(1, length)
    tiny.assert_matches(tiny.twin(theirs)(ids).logits, theirs(ids).logits)


@pytest.mark.filterwarnings("ignore:`past_key_values`")
@pytest.mark.parametrize("name", SCALINGS)
def test_replayed_steps_cross_the_threshold_as_transformers_does(name, no_grad):
    theirs, past = scaled(name), None
    ours = tiny.twin(theirs)
    cache = ours.new_cache(1, 40)
    for ids in tiny.ids(40, 1, 1):
        want = theirs(ids, past_key_values=past, use_cache=True)
        past = want.past_key_values
        tiny.assert_matches(ours(ids, cache=cache).logits, want.logits)
    assert cache.replay.steps == 39


@pytest.mark.parametrize("name", ["dynamic", "longrope factor"])
def test_a_prompt_read_in_slices_uses_its_whole_length(name, no_grad, monkeypatch):
    monkeypatch.setattr("boostr.generation.prefill._CHUNK", 7)
    theirs, ids = scaled(name), tiny.ids(1, 60)
    done = boostr.generate(tiny.twin(theirs), ids[0], max_new_tokens=1, logprobs=True)
    assert done.logprobs[0] == pytest.approx(
        theirs(ids).logits[0, -1].log_softmax(0).max().item(), abs=1e-4
    )


def test_position_ids_with_gaps(backend, no_grad):
    theirs, ids, positions = (
        tiny.oracle("llama"),
        tiny.ids(2, 5),
        torch.tensor([[3, 4, 9, 10, 300]]),
    )
    want = theirs(ids, attention_mask=torch.ones_like(ids), position_ids=positions).logits
    ours = tiny.twin(theirs)
    tiny.assert_matches(ours(ids, position_ids=positions).logits, want)
    tiny.assert_matches(ours(ids, position_ids=positions, cache=ours.new_cache(2, 5)).logits, want)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_16_bit_models_are_about_as_close_to_fp32(family, dtype, backend, no_grad):
    theirs, ids = tiny.oracle(family).to(dtype).float(), tiny.ids(4, 64)
    exact, got = theirs(ids).logits, tiny.twin(theirs).to(dtype)(ids).logits
    want = theirs.to(dtype)(ids).logits
    assert got.dtype == want.dtype
    assert (got - exact).norm() <= 1.1 * (want - exact).norm()
