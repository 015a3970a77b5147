"""`output_attentions` gives what transformers' eager attention does."""

import functools
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import boostr
import tiny
import zoo
from boostr.models.layers import latent

KINDS = ["llama", "mistral", "gpt_oss", "deepseek_v3", "gemma4_text", "gemma3_text", "phi3", "gpt2"]
KINDS += ["bamba", "falcon_h1", "qwen3_5_text", "lfm3"]


def pair(name, folder):
    theirs = zoo.saved(folder, name)
    theirs.set_attn_implementation("eager")
    return boostr.load(folder), theirs


def weights(model, *arguments, **options):
    return torch.stack(model(*arguments, output_attentions=True, **options).attentions)


@pytest.mark.parametrize("name", KINDS)
def test_they_match_transformers(name, tmp_path, no_grad):
    (ours, theirs), ids = pair(name, tmp_path), tiny.ids(2, 14)
    want, logits = weights(theirs, ids, use_cache=False), ours(ids).logits
    out = ours(ids, output_attentions=True)
    tiny.assert_matches(torch.stack(out.attentions), want)
    tiny.assert_matches(out.logits, logits)
    assert ours(ids).attentions is None

    cache, start = ours.new_cache(2, 20), 0
    with cache.prefilling([14, 14], last_only=True):
        for stop in 3, 4, 8, 9, 10, 14:  # a window of 5 wraps
            got = weights(ours, ids[:, start:stop], cache=cache)
            tiny.assert_matches(got, want[..., start:stop, :stop])
            start = stop

    packed = weights(ours, ids.view(1, -1), position_ids=torch.arange(14).repeat(2))[:, 0]
    tiny.assert_matches(packed[..., :14, :14], want[:, 0])
    tiny.assert_matches(packed[..., 14:, 14:], want[:, 1])
    assert not packed[..., 14:, :14].any()


shared_model = functools.cache(zoo.model)


@settings(max_examples=15)
@given(
    name=st.sampled_from(["gemma4_text", "deepseek_v3", "gpt_oss"]),
    mask=st.lists(st.tuples(st.booleans(), st.booleans()), min_size=12, max_size=12),
    cuts=st.sets(st.integers(1, 11), max_size=5),
)
def test_pads_get_no_weight_and_give_none(name, mask, cuts, no_grad):
    model, mask, ids = shared_model(name), torch.tensor(mask).T, tiny.ids(2, 12)
    whole = weights(model, ids, mask)
    for row, real in enumerate(mask):
        own = whole[:, row]
        assert not own[..., ~real].any() and not own[..., ~real, :].any()
        if real.any():
            tiny.assert_matches(
                own[..., real, :][..., real], weights(model, ids[row, real][None])[:, 0]
            )
    cache, bounds = model.new_cache(2, 12), [0, *sorted(cuts), 12]
    for start, stop in itertools.pairwise(bounds):
        got = weights(model, ids[:, start:stop], mask[:, :stop], cache=cache)
        tiny.assert_matches(got, whole[..., start:stop, :stop])


def test_rows_of_different_lengths_are_padded_on_the_left(no_grad):
    model, ids = zoo.model("mistral"), tiny.ids(2, 9)
    mask = torch.arange(9) >= torch.tensor([[0], [6]])
    model(ids[:, :8], mask[:, :8], cache=(cache := model.new_cache(2, 9)))
    got = weights(model, ids[:, 8:], cache=cache)
    tiny.assert_matches(got, weights(model, ids, mask)[..., 8:, :])


def test_an_int8_cache(no_grad):
    model, ids = zoo.model("mistral"), tiny.ids(1, 12)
    want, model.kv_dtype = weights(model, ids), "int8"
    cache, plain = model.new_cache(1, 12), model.new_cache(1, 12)
    for start, stop in (0, 4), (4, 8), (8, 9), (9, 12):
        out = model(ids[:, start:stop], cache=cache, output_attentions=True)
        tiny.assert_matches(torch.stack(out.attentions), want[..., start:stop, :stop], 0.01)
        tiny.assert_matches(out.logits, model(ids[:, start:stop], cache=plain).logits, 0.01)


def test_latent_attention_gives_all_its_heads_at_once(monkeypatch, no_grad):
    model, ids = zoo.model("deepseek_v3"), tiny.ids(1, 30)
    monkeypatch.setattr(latent, "_MOST_EXPANDED", 1)
    monkeypatch.setattr(latent.LatentAttention, "_absorbing_is_cheaper", lambda *_: False)
    tiny.assert_matches(weights(model, ids, cache=model.new_cache(1, 30)), weights(model, ids))


def test_they_get_the_gradients_that_transformers_gives(tmp_path):
    (ours, theirs), ids = pair("gpt_oss", tmp_path), tiny.ids(1, 9)
    ours.recompute = True
    outs = [model(ids, labels=ids, output_attentions=True) for model in (ours, theirs)]
    got, want = (torch.stack(torch.autograd.grad(out.loss, out.attentions)) for out in outs)
    tiny.assert_matches(got, want)


def test_a_model_without_attention_gives_none_of_them():
    assert tiny.model("mamba2")(tiny.ids(1, 4), output_attentions=True).attentions == ()


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_through_transformers_generate(name, tmp_path):
    (ours, theirs), ids = pair(name, tmp_path), tiny.ids(2, 7)
    ours, mask = boostr.as_transformers(ours), (torch.arange(7) >= torch.tensor([[0], [3]])).long()
    for model in ours, ours.model:
        tiny.assert_matches(weights(model, ids), weights(theirs, ids))
    options = dict(max_new_tokens=3, output_attentions=True, return_dict_in_generate=True)
    got, want = (m.generate(ids, attention_mask=mask, **options) for m in (ours, theirs))
    assert torch.equal(got.sequences, want.sequences) and len(got.attentions) == 3
    for step, pair_of_steps in enumerate(zip(got.attentions, want.attentions, strict=True)):
        own, other = (torch.stack(layers)[..., -1, :] for layers in pair_of_steps)
        assert own.shape[-1] == 7 + step
        # transformers leaves out the columns before a window.
        tiny.assert_matches(own[..., -other.shape[-1] :], other)
