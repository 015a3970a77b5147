"""The eight-bit cache, `kv_dtype="int8"`."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import boostr
import tiny
import zoo
from boostr import ops
from boostr.evaluation.fidelity import compare
from boostr.models.layers import keys
from boostr.models.state import bytes_of
from boostr.ops.int8_cache import hadamard, hadamard_size, write_int8_cache
from boostr.runtime.replay import Replay

LATENT = [name for name in zoo.CONFIGS if "kv_lora_rank" in zoo.values(name)]


def eight_bit(name, **changes):
    model = zoo.model(name, **changes)
    model.kv_dtype = "int8"
    return model


def stored(x):
    """Returns what x [B, G, S, D] is worth after a stay in the cache."""
    codes, scales = torch.zeros_like(x, dtype=torch.int8), torch.zeros(x.shape[:3])
    write_int8_cache(codes, scales, x, torch.arange(x.shape[2]).expand(len(x), -1))
    return hadamard(codes * scales[..., None])


def in_parts(model, ids, sizes, mask=None):
    cache = model.new_cache(*ids.shape)
    masks = [None] * len(sizes) if mask is None else mask.split(sizes, 1)
    parts = zip(ids.split(sizes, 1), masks, strict=True)
    return torch.cat([model(*part, cache=cache).logits for part in parts], 1), cache


@pytest.mark.parametrize("name", [name for name in zoo.CONFIGS if name not in LATENT])
def test_it_acts_as_a_float_cache_of_the_same_rounded_values(name, no_grad, monkeypatch):
    """With padding, and with passes of one token, a few and many, which wrap every window."""
    model, ids, sizes = eight_bit(name), tiny.ids(2, 34), [4, 1, 1, 1, 20, 3, 1, 1, 2]
    mask = torch.ones_like(ids, dtype=torch.bool)
    mask[0, :2] = mask[1, 9:12] = False
    written = []

    def write(codes, scales, new, slots):
        written.append(kept := new.clone())
        return write_int8_cache(codes, scales, kept, slots)

    replayed, cache = in_parts(model, ids, sizes, mask)
    monkeypatch.setattr(Replay, "run", lambda _, step, inputs, *others: step(*inputs))
    monkeypatch.setattr(keys, "write_int8_cache", write)
    got, _ = in_parts(model, ids, sizes, mask)
    assert cache.replay.steps
    tiny.assert_matches(replayed[mask], got[mask], 1e-2)  # its last bits can change a code or two

    def write_rounded(state, k, v, slots):
        """Rounds the first run's values, since a last bit could round the other way."""
        first = written.pop(0), written.pop(0)
        tiny.assert_matches(k.transpose(1, 2)[slots >= 0], first[0].transpose(1, 2)[slots >= 0])
        return plain_write(state, *map(stored, first), slots)

    plain_write, model.kv_dtype = keys.AttentionState._write, None
    monkeypatch.setattr(keys.AttentionState, "_write", write_rounded)
    tiny.assert_matches(got[mask], in_parts(model, ids, sizes, mask)[0][mask])
    assert not written


@pytest.mark.parametrize("name", LATENT)
def test_latent_attention_is_refused_by_name(name):
    model = zoo.model(name)
    with pytest.raises(ValueError, match="latent attention"):
        model.kv_dtype = "int8"
    assert model.kv_dtype is None


@given(st.integers(1, 130))
def test_the_transform_undoes_itself(width):
    x = torch.randn(3, width)
    tiny.assert_matches(hadamard(hadamard(x)) / hadamard_size(width), x)


def test_a_large_channel_does_not_set_the_step_for_the_others(backend):
    x = torch.randn(1, 2, 200, 64)
    x[..., 5] += 300
    plain_error = 300 / 127 / 12**0.5  # of rounding to a step of the largest value over 127
    assert (stored(x) - x).square().mean().sqrt() < plain_error / 6


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("queries", [1, 3, 40])
@pytest.mark.parametrize("poisoned", range(3))
def test_a_nan_reaches_the_output(backend, dtype, queries, poisoned):
    q, k, v = tensors = torch.randn(3, 1, 1, 40, 64).to(dtype)
    tensors[poisoned, 0, 0, -1, 7] = torch.nan
    state = keys.AttentionState(k, v)._in_int8()
    held = state._write(k, v, torch.arange(40)[None])
    assert ops.int8_cache.int8_attention(q[:, :, -queries:], *held)[0, 0, -1].isnan().all()


def test_it_takes_half_the_memory_and_a_scale():
    model = eight_bit("llama", head_dim=64).bfloat16()
    size = bytes_of(model.new_cache(2, 50).layers)
    model.kv_dtype = None
    assert size / bytes_of(model.new_cache(2, 50).layers) == (64 + 4) / 128


def test_a_cache_too_large_says_what_would_fit():
    with pytest.raises(MemoryError, match=r"max_length=\d+"):
        eight_bit("llama").new_cache(1, 1 << 40)


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "bamba"])
@settings(max_examples=5)
@given(first=st.integers(1, 12), more=st.integers(1, 12))
def test_rows_are_copied_and_rewound_exactly(name, first, more):
    model, ids = eight_bit(name).requires_grad_(False), tiny.ids(2, first + more)
    cache = model.new_cache(2, 30)
    model(ids[:, :first], cache=cache)
    fork, snapshot, swapped = cache.fork(max_length=40), cache.snapshot(1), cache.select([1, 0])
    cache.mark(0)
    want = model(ids[:, first:], cache=cache).logits
    cache.trim(0, first)
    cache.restore(snapshot, 1)
    swapped.reorder_rows([1, 0])
    for other in cache, fork, swapped:
        assert other.kv_dtype == "int8"
        assert torch.equal(model(ids[:, first:], cache=other).logits, want)
    cache.reset_row(0)
    assert not any(tensor[0].any() for state in cache.layers for tensor in state.tensors())


def test_rows_do_not_move_between_two_kinds_of_cache(no_grad):
    model = zoo.model("llama")
    plain = model.new_cache(1, 4)
    want = model(ids := tiny.ids(1, 2), cache=plain.fork()).logits
    model.kv_dtype = torch.int8
    with pytest.raises(ops.InvalidArgument, match="kv_dtype='int8'"):
        model.new_cache(1, 4).copy_row(0, plain)
    assert torch.equal(model(ids, cache=plain).logits, want)  # a cache keeps its own kind


@pytest.mark.parametrize("name", ["llama", "gpt_oss", "bamba"])
def test_generation_goes_through_it(name):
    model, options = zoo.model(name), dict(max_new_tokens=9, temperature=0, ignore_eos=True)
    prompts = [tiny.ids(length).tolist() for length in (3, 17, 9)]
    boostr.generate_batch(model, prompts, **options)  # leaves float caches in the pool
    model.kv_dtype = "int8"
    with ops.trace() as calls:
        together = boostr.generate_batch(model, prompts, **options)
        alone = [boostr.generate(model, prompt, **options) for prompt in prompts]
        cached = boostr.generate(model, prompts[1], cache=model.new_cache(1, 40), **options)
    assert {call for call in calls if "attention" in call[0]} == {("int8_attention", "cpu")}
    assert [one.tokens for one in together] == [one.tokens for one in alone]
    assert cached.tokens == alone[1].tokens


def test_training_is_as_without_it_and_no_gradient_passes_through_it():
    plain, ids = zoo.model("llama").train(), tiny.ids(2, 9)
    model = copy.deepcopy(plain)
    model.kv_dtype = "int8"
    for one in plain, model:
        one(ids, labels=ids).loss.backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert torch.equal(ours.grad, theirs.grad)
    loss = model(ids, labels=ids, cache=model.new_cache(2, 9)).loss
    with pytest.raises(RuntimeError, match="no gradient passes through a cache"):
        loss.backward()


def test_load_takes_it_and_its_divergence_is_measured_through_the_cache(tmp_path):
    tiny.saved(tmp_path, "llama")
    model, ids = boostr.load(tmp_path, kv_dtype="int8"), tiny.ids(40).tolist()
    assert model.kv_dtype == copy.deepcopy(model).kv_dtype == "int8"
    reference = boostr.load(tmp_path, kv_dtype="auto")
    assert 1e-7 < compare(model, reference, [(ids, ids)]).kl_divergence < 1e-3


@pytest.mark.parametrize("value", ["int4", "", 8, True, torch.uint8, torch.bfloat16])
def test_a_bad_value_is_refused_before_any_file_is_opened(value):
    with pytest.raises(ValueError, match="kv_dtype must be int8"):
        boostr.load("/no/such/folder", kv_dtype=value)
