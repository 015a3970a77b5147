"""Sliding windows, whose cache is a ring."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import boostr
import tiny
import tiny_configs
import zoo
from boostr import ops
from boostr.evaluation.report import model_report
from tiny import assert_matches


@pytest.fixture(scope="module")
def model():
    return zoo.model("qwen2")  # a full layer, then a windowed one


def test_the_cache_holds_only_the_window(model):
    for room, slots in (3, [3, 3]), (100, [100, tiny_configs.WINDOW]):
        for cache in model.new_cache(2, room), model.new_cache(2, 4).fork(max_length=room):
            assert [state.keys.shape[2] for state in cache.layers] == slots
    assert model_report(model)["cache_bytes_at_context"] == (256 + tiny_configs.WINDOW) * 2 * 16 * 4


@given(st.lists(st.integers(1, 12), min_size=1, max_size=6), st.floats(0.3, 1), st.integers(0, 99))
def test_any_split_with_any_pads_gives_each_row_alone(model, no_grad, sizes, share, seed):
    torch.manual_seed(seed)
    ids = tiny.ids(2, sum(sizes))
    mask, cache, logits = torch.rand(ids.shape) <= share, model.new_cache(2, 1), []
    for part, real in zip(ids.split(sizes, 1), mask.split(sizes, 1), strict=True):
        cache = cache.fork(max_length=int(cache.lengths.max()) + part.shape[1]).select([1, 0])
        logits.append(model(part.flip(0), real.flip(0), cache=cache).logits.flip(0))
        cache = cache.select([1, 0])
    for got, row, real in zip(torch.cat(logits, 1), ids, mask, strict=True):
        if real.any():
            assert_matches(got[real], model(row[real][None]).logits[0])


def test_gradients_pass_through_a_ring(model):
    ids, cache = tiny.ids(1, 16), model.new_cache(1, 16)
    cached = torch.cat([model(part, cache=cache).logits for part in ids.split([4, 7, 1, 4], 1)], 1)
    got, want = (
        torch.autograd.grad(logits.square().mean(), list(model.parameters()))
        for logits in (cached, model(ids).logits)
    )
    assert_matches(got, want, 1e-5)


def test_a_batch_of_rings_gives_each_answer_alone(model):
    prompts = [tiny.ids(length).tolist() for length in (2, 13, 5, 7)]
    options = dict(max_new_tokens=9, ignore_eos=True)
    got = boostr.generate_batch(model, prompts, batch_size=3, **options)
    assert [d.tokens for d in got] == [boostr.generate(model, p, **options).tokens for p in prompts]


def test_a_cache_for_another_window_is_refused(no_grad):
    model = zoo.model("mistral")
    cache, model.layers[0].self_attn.window = model.new_cache(1, 9), 7
    with pytest.raises(ops.InvalidArgument, match="window of 7"):
        model(tiny.ids(1, 3), cache=cache)
