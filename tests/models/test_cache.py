import math

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import tiny
from boostr import ops


@given(sizes=st.lists(st.integers(1, 17), min_size=1, max_size=5))
@example(sizes=[5, 1, 2, 16])
def test_any_split_gives_the_logits_of_one_pass(model, backend, no_grad, sizes):
    ids, cache = tiny.ids(2, sum(sizes)), model.new_cache(2, sum(sizes))
    parts = [model(part, cache=cache).logits for part in ids.split(sizes, 1)]
    tiny.assert_matches(torch.cat(parts, 1), model(ids).logits)


def test_the_mask_may_cover_all_tokens_so_far(model, backend, no_grad):
    ids, cache = tiny.ids(2, 8), model.new_cache(2, 8)
    mask = torch.tensor([[0, 0, 1, 1, 1, 0, 0, 1], [1, 1, 1, 1, 0, 0, 1, 1]]).bool()
    parts = [model(ids[:, :4], mask[:, :4], cache=cache).logits]
    parts += [model(ids[:, [at]], mask[:, : at + 1], cache=cache).logits for at in range(4, 8)]
    tiny.assert_matches(torch.cat(parts, 1)[mask], model(ids, mask).logits[mask])


def test_forks_and_selections_are_independent(model, no_grad):
    ids, cache = tiny.ids(2, 6), model.new_cache(2, 9)
    want = model(ids).logits[:, 4:]
    model(ids[:, :4], cache=cache)
    fork, chosen = cache.fork(max_length=6), cache.select(torch.tensor([1, 1, 0]))
    model(tiny.ids(2, 5), cache=cache)
    tiny.assert_matches(model(ids[:, 4:], cache=fork).logits, want)
    tiny.assert_matches(model(ids[[1, 1, 0], 4:], cache=chosen).logits, want[[1, 1, 0]])
    with pytest.raises(ops.InvalidArgument, match="rows"):
        cache.select([2])


def test_overflow_raises_before_anything_changes(model, no_grad):
    ids, cache = tiny.ids(1, 5), model.new_cache(1, 4)
    model(ids[:, :3], cache=cache)
    with pytest.raises(ops.InvalidArgument, match=r"room for 5 tokens.*max_length 4"):
        model(ids[:, 3:], cache=cache)
    tiny.assert_matches(model(ids[:, 3:4], cache=cache).logits, model(ids).logits[:, 3:4])


def test_a_cache_of_another_batch_or_family_is_refused(no_grad):
    llama, mamba = tiny.model("llama"), tiny.model("mamba2")
    for cache in (
        llama.new_cache(2, 4),
        mamba.new_cache(1, 4),
        tiny.model("llama", head_dim=6).new_cache(1, 4),
    ):
        with pytest.raises(ops.InvalidArgument, match="cache"):
            llama(tiny.ids(1, 2), cache=cache)


def test_gradients_flow_through_a_cache_until_it_is_detached(model):
    ids, cache = tiny.ids(2, 9), model.new_cache(2, 12)
    parameters = list(model.parameters())
    want = torch.autograd.grad(model(ids).logits[:, -1].sum(), parameters)
    for part in ids.split([5, 1, 3], 1):
        out = model(part, cache=cache)
    with torch.no_grad():  # must not spoil what the graph has saved
        model(ids[:, :1], cache=cache.fork())
    assert cache.detach() is cache
    with torch.no_grad():
        model(ids[:, :1], cache=cache)
    tiny.assert_matches(torch.autograd.grad(out.logits[:, -1].sum(), parameters), want)
    model(ids[:, :2], cache=cache).logits.sum().backward()  # would fail if it reached the old graph


def test_layers_have_their_documented_shapes():
    attention = tiny.model("llama").bfloat16().new_cache(3, 10).layers[0]
    mamba = tiny.model("mamba2").bfloat16().new_cache(3, 10).layers[0]
    assert attention.keys.shape == attention.values.shape == (3, 2, 10, 12)
    assert (mamba.conv.shape, mamba.ssm.shape) == ((3, 3, 112), (3, 8, 8, 12))
    assert (mamba.conv.dtype, mamba.ssm.dtype) == (torch.bfloat16, torch.float32)


def test_a_slow_decay_survives_in_a_bf16_model(no_grad):
    model = tiny.model("mamba2", use_conv_bias=False, time_step_limit=(0.001, 0.001)).bfloat16()
    model.layers[0].mixer.A_log.zero_()
    cache, silence = model.new_cache(1, 2000), torch.zeros(1, 1, 32).bfloat16()
    assert cache.layers[0].ssm.fill_(1).dtype == torch.float32
    for _ in range(2000):
        model(inputs_embeds=silence, cache=cache)
    assert (cache.layers[0].ssm / math.exp(-2) - 1).abs().max() < 0.01


def test_very_strong_decay_in_a_model(backend):
    model, ids = tiny.model("mamba2", chunk_size=256), tiny.ids(1, 516)
    with torch.no_grad():
        model.layers[0].mixer.A_log[3] = 20
        cache = model.new_cache(1, 516)
        got = torch.cat(
            [model(part, cache=cache).logits for part in ids.split([512, 1, 1, 1, 1], 1)], 1
        )
    model(ids, labels=ids).loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    tiny.assert_matches(got.double(), model.double()(ids).logits, 1e-3)


def test_a_cache_serves_across_autograd_modes(model):
    ids, cache, parts = tiny.ids(1, 6), model.new_cache(1, 6), []
    for part, mode in zip(
        ids.split(1, 1), [torch.enable_grad, torch.inference_mode, torch.no_grad] * 2, strict=True
    ):
        with mode():
            parts.append(model(part, cache=cache).logits)
    with torch.no_grad():
        tiny.assert_matches(torch.cat(parts, 1), model(ids).logits)
