"""The attention kernels on every kind of span, width and tile, and the models that rely on them."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import card
import tiny
import zoo
from boostr import ops
from boostr.ops import integer
from boostr.ops.checking import assert_close, documents, normal, padding
from boostr.ops.cuda import attention_gradients, prompt_attention
from boostr.ops.cuda.attention_tiles import Tiling
from boostr.ops.formats import FORMATS, SYMMETRIC
from boostr.ops.heads import int_head_linear
from boostr.ops.int8_cache import to_int8, write_int8_cache
from card import DEVICE

KINDS = "causal", "packed", "padded", "window", "prefix", "any"


@pytest.fixture(autouse=True)
def _own_kernels(monkeypatch):
    """Leave nothing to torch's kernels. In the interpreter, make small inputs span many tiles."""
    monkeypatch.setattr(attention_gradients, "is_fused_by_torch", lambda *_: False)
    if not card.PRESENT:
        by_rows, by_keys = Tiling(32, 16, 4, 1), Tiling(16, 32, 4, 1)
        monkeypatch.setattr(prompt_attention, "_tiling", lambda *_: Tiling(32, 32, 4, 1))
        monkeypatch.setattr(attention_gradients, "_tilings", lambda *_: (by_rows, by_keys))
        monkeypatch.setattr("boostr.ops.cuda.guard.Guarded._self_test", lambda *test: None)


def spans_of(kind, batch, length, keys):
    ends = torch.arange(keys - length + 1, keys + 1).expand(batch, length)
    starts = torch.zeros_like(ends)
    if kind == "packed":
        opens = documents(batch, length).diff(prepend=starts[:, :1]).bool()
        starts = torch.where(opens, ends - 1, 0).cummax(1).values
    elif kind == "padded":
        mask = padding(batch + 1, length)[:-1]
        ends = (mask.cumsum(1) + keys - length) * mask
    elif kind == "window":
        starts = (ends - 5).clamp(min=0)
    elif kind == "prefix":  # the later half of the queries sees a copy of the earlier keys
        ends = ends - (keys - length) * (torch.arange(length) < length // 2)
        starts = starts + length // 2 * (torch.arange(length) >= length // 2)
    elif kind == "any":
        return torch.randint(keys + 1, (batch, length, 2)).sort().values
    return None if kind == "causal" else torch.stack([starts, ends], -1)


def results(inputs, seed, spans, device, dtype):
    """Return the output, and the gradients of q, k, v and any sinks."""
    leaves = [tensor.to(device, dtype, copy=True).requires_grad_() for tensor in inputs]
    spans = None if spans is None else spans.to(device)
    out = ops.attention(*leaves[:3], spans=spans, sinks=leaves[3] if leaves[3:] else None)
    found = out, *torch.autograd.grad(out, leaves, seed.to(device, dtype))
    return [tensor.detach().cpu() for tensor in found]


def assert_trains_like_reference(inputs, spans):
    q, _, v, *_ = inputs
    seed = normal(q.dtype, *q.shape[:3], v.shape[3])
    with ops.trace() as calls:
        got = results(inputs, seed, spans, DEVICE, q.dtype)
    assert calls == {("attention", "cuda"): 1}
    with ops.use_backend("reference"):
        want = results(inputs, seed, spans, "cpu", torch.float64)
    for name, ours, theirs in zip(("out", "q", "k", "v", "sinks"), got, want, strict=False):
        # Within a few roundings of the largest value, or of one where the exact result is zero.
        # On a card, an fp32 product is three in TF32, which together keep three bits fewer.
        roundings = 2 if q.dtype != torch.float32 else 40 * 8 if card.PRESENT else 40
        bound = roundings * torch.finfo(q.dtype).eps * max(theirs.abs().max(), 1)
        assert (ours - theirs).abs().max() <= bound, name


@settings(max_examples=3)  # on a card, most examples take a compilation
@pytest.mark.parametrize("kind", KINDS)
@given(
    sizes=st.sampled_from(
        [(2, 3, 1, 21, 0), (1, 4, 2, 18, 23), (1, 1, 1, 70, 3), (2, 2, 2, 1, 40)]
    ),
    widths=st.one_of(st.just((192, 128)), st.tuples(st.integers(1, 256), st.integers(1, 256))),
    has_sinks=st.booleans(),
    dtype=st.sampled_from(card.DTYPES),
    seed=st.integers(0, 1000),
)
def test_gradients_with_any_spans_and_widths(kind, sizes, widths, has_sinks, dtype, seed):
    torch.manual_seed(seed)
    batch, heads, groups, length, earlier = sizes
    keys = length + earlier
    inputs = [normal(dtype, batch, heads, length, widths[0])]
    inputs += [normal(dtype, batch, groups, keys, width) for width in widths]
    inputs += [normal(dtype, heads, scale=3)] * has_sinks
    assert_trains_like_reference(inputs, spans_of(kind, batch, length, keys))


@pytest.mark.parametrize("programs", [1, 2])
def test_a_program_sums_over_several_heads(programs, monkeypatch):
    monkeypatch.setattr(attention_gradients, "_PROGRAMS", 2 * programs)
    inputs = torch.randn(1, 8, 19, 8), *torch.randn(2, 1, 2, 19, 8)
    assert_trains_like_reference(inputs, spans_of("window", 1, 19, 19))


def test_keys_outside_all_spans_are_not_used_and_get_no_gradient():
    q, (k, v), seed = torch.randn(1, 2, 5, 8), torch.randn(2, 1, 1, 90, 8), torch.randn(1, 2, 5, 8)
    spans = spans_of("window", 1, 5, 45)
    want = results((q, k, v), seed, spans, DEVICE, q.dtype)
    for unused in slice(36), slice(45, None):
        k[:, :, unused] = v[:, :, unused] = torch.nan
        assert not want[2][:, :, unused].any() and not want[3][:, :, unused].any()
    assert all(map(torch.equal, results((q, k, v), seed, spans, DEVICE, q.dtype), want))


def test_sinks_of_any_size():
    inputs = torch.randn(1, 3, 4, 8), *torch.randn(2, 1, 1, 4, 8)
    spans = torch.tensor([[[0, 0], [0, 1], [1, 3], [0, 4]]])
    assert_trains_like_reference((*inputs, torch.tensor([-torch.inf, -200.0, 200.0])), spans)


@card.every_dtype
@pytest.mark.parametrize(("batch", "heads", "length"), [(2, 16, 1), (1, 128, 1), (1, 20, 3)])
def test_attention_over_a_latent_cache(batch, heads, length, dtype):
    keys = 300 if heads < 128 or card.PRESENT else 40
    q, latents = normal(dtype, batch, heads, length, 576), normal(dtype, batch, 1, keys, 576)
    spans = spans_of("padded", batch, length, keys // 2) + torch.tensor([3, 9])
    with ops.use_backend("reference"):
        want = ops.attention(q.float(), latents.float(), latents[..., :512].float(), spans=spans)
    latents[:, :, int(spans.max()) :] = torch.nan
    q, latents, spans = card.on_card((q, latents, spans))
    assert prompt_attention._are_first_channels(latents[..., :512], latents)
    with ops.trace() as calls:
        got = ops.attention(q, latents, latents[..., :512], spans=spans)
    assert calls == {("attention", "cuda"): 1}
    assert_close(got.cpu(), want.to(dtype), "attention")


def test_values_that_only_overlap_the_keys_are_read_where_they_are():
    q, both = card.on_card((torch.randn(1, 1, 2, 8), torch.randn(1, 1, 6, 16)))
    for v in both[..., 1:9], both[..., :12], both[..., ::2]:
        want = ops.attention.reference(q.cpu(), both[..., :8].cpu(), v.cpu())
        assert_close(ops.attention(q, both[..., :8], v).cpu(), want, "attention")


REAL_WIDTHS = {
    "deepseek_v3": dict(
        kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128
    ),
    "gpt_oss": dict(head_dim=64),
}


@pytest.mark.parametrize("name", REAL_WIDTHS)
def test_heads_of_real_widths_need_no_reference(name):
    model = zoo.model(name, **zoo.shallow(name) | REAL_WIDTHS[name] | {"num_hidden_layers": 1})
    ours, ids = card.copy_of(model), tiny.ids(1, 7)
    with ops.trace() as calls:
        ours.train()(ids.to(DEVICE), labels=ids.to(DEVICE)).loss.backward()
        with torch.no_grad():
            cache, parts = ours.eval().new_cache(1, 7), ids.to(DEVICE).split([4, 2, 1], 1)
            got = torch.cat([ours(part, cache=cache).logits for part in parts], 1)
    assert calls["attention", "cuda"] == 4 and not calls["attention", "reference"]
    with ops.use_backend("reference"):
        want = model.train()(ids, labels=ids)
        want.loss.backward()
        tiny.assert_matches(got.cpu(), model.eval()(ids).logits.detach())
    for own, theirs in zip(ours.parameters(), model.parameters(), strict=True):
        if theirs.grad is not None:
            assert card.relative_error(own.grad, theirs.grad) < 1e-3


def test_the_int8_cache_gets_the_references_codes_at_any_magnitude():
    new = torch.randn(1, 7, 1, 24) * torch.tensor([0, 1e-30, 1e30, 1, 1, 1, 1])[:, None, None]
    new[0, 3, 0, 5], new[0, 4, 0, 5] = torch.nan, torch.inf
    new[0, 5, 0] = torch.tensor([127.0, 2.5, 3.5]).repeat_interleave(8) * (
        torch.arange(24) % 8 == 0
    )
    held = to_int8(torch.randn(1, 7, 3, 24))
    card.assert_like_reference(write_int8_cache, *held, new, torch.tensor([[1]]))


def test_a_model_decodes_from_an_int8_cache(no_grad):
    def logits(model, ids):
        cache = model.new_cache(1, 7)
        return torch.cat(
            [model(part, cache=cache).logits for part in ids.split([4, 1, 1, 1], 1)], 1
        )

    model, ids = tiny.model("llama", num_hidden_layers=1), tiny.ids(1, 7)
    model.kv_dtype = "int8"
    with ops.trace() as calls:
        got = logits(card.copy_of(model), ids.to(DEVICE))
    assert calls["int8_attention", "cuda"] == 4 and {backend for _, backend in calls} == {"cuda"}
    with ops.use_backend("reference"):
        assert card.relative_error(got, logits(model, ids)) < 1e-3


@pytest.mark.parametrize("format", FORMATS)
def test_a_heads_rows_of_any_format_multiply_both_ways(format):
    shape, size = (2 * 21, 256), FORMATS[format].size
    weight = integer.random_format(format, shape, size)
    layout = {"shape": shape, "group_size": size, "rows": (3, 20)}
    layout["format"] = None if format in SYMMETRIC else format
    card.assert_like_reference(int_head_linear, torch.randn(2, 2, 256), *weight, **layout)
    x = torch.randn(2, 2, 17)
    card.assert_like_reference(int_head_linear, x, *weight, **layout, transposed=True)
