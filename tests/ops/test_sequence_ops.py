"""Attention, its cache and the convolution, against plain loops."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from boostr import ops
from boostr.ops import heads, integer


@given(queries=st.integers(1, 9), keys=st.integers(1, 200), width=st.sampled_from([8, 24, 80, 96]))
def test_attention_sees_exactly_its_span(backend, queries, keys, width):
    q, (k, v) = torch.randn(2, 6, queries, width), torch.randn(2, 2, 2, keys, width)
    spans = torch.randint(keys + 1, (2, queries, 2)).sort().values
    got = ops.attention(q, k, v, spans=spans)
    for b, h, s in torch.cartesian_prod(*map(torch.arange, (2, 6, queries))).tolist():
        seen = slice(*spans[b, s].tolist())
        weights = (k[b, h // 3, seen] @ q[b, h, s] / width**0.5).softmax(0)
        torch.testing.assert_close(got[b, h, s], weights @ v[b, h // 3, seen])


@given(queries=st.integers(1, 5), keys=st.integers(1, 120), values=st.sampled_from([3, 16, 70]))
def test_a_sink_takes_its_share_of_the_softmax(backend, queries, keys, values):
    q, k = torch.randn(1, 4, queries, 24), torch.randn(1, 2, keys, 24)
    v, sinks = torch.randn(1, 2, keys, values), torch.tensor([-torch.inf, -1.0, 3.0, 200.0])
    spans = torch.randint(keys + 1, (1, queries, 2)).sort().values
    leaves = [tensor.requires_grad_() for tensor in (q, k, v, sinks)]
    got = ops.attention(q, k, v, spans=spans, scale=0.3, sinks=sinks)
    want = torch.zeros_like(got) + 0 * sinks[1] + 0 * (q.sum() + k.sum() + v.sum())
    for h, s in torch.cartesian_prod(torch.arange(4), torch.arange(queries)).tolist():
        if (seen := slice(*spans[0, s].tolist())).start < seen.stop:
            scores = torch.cat([k[0, h // 2, seen] @ q[0, h, s] * 0.3, sinks[h, None]])
            want[0, h, s] = scores.softmax(0)[:-1] @ v[0, h // 2, seen]
    grad = torch.randn_like(got)
    got, want = ((out, *torch.autograd.grad(out, leaves, grad)) for out in (got, want))
    torch.testing.assert_close(got, want, atol=3e-5, rtol=1e-5)


@pytest.mark.parametrize("span", [(-1, 2), (0, 4)])
def test_a_span_outside_the_keys_is_refused(span, backend):
    q, k = torch.ones(1, 1, 1, 8), torch.ones(1, 1, 3, 8)
    with pytest.raises(ops.InvalidArgument, match="spans"):
        ops.attention(q, k, k, spans=torch.tensor([[span]]))


def test_write_cache_skips_pads_in_values_and_in_gradients(backend):
    slots = torch.tensor([[-1, 2, 0], [-1, -1, -1]])
    cache, new = torch.randn(2, 2, 4, 3), torch.randn(2, 2, 3, 3)
    want = cache.clone()
    want[0, :, [2, 0]] = new[0, :, 1:]
    assert torch.equal(ops.write_cache(cache.clone(), new, slots), want)
    wide = cache.double().requires_grad_(), new.double().requires_grad_()
    assert torch.autograd.gradcheck(
        lambda cache, new: ops.write_cache(cache.clone(), new, slots), wide
    )


@given(length=st.integers(1, 12), cut=st.integers(0, 12), taps=st.integers(1, 5))
def test_the_convolution_skips_pads_and_resumes_from_its_state(backend, length, cut, taps):
    x, weight, bias = torch.randn(1, length, 6), torch.randn(6, taps), torch.randn(6)
    mask, state = torch.rand(1, length) < 0.7, torch.zeros(1, taps - 1, 6)
    parts = [
        ops.causal_conv1d(x[:, part], weight, bias, state=state, mask=mask[:, part])
        for part in (slice(cut), slice(cut, None))
    ]
    real = F.pad(x[mask].T, (taps, 0))
    want = F.silu(F.conv1d(real, weight[:, None], bias, groups=6)).T[1:]
    torch.testing.assert_close(torch.cat(parts, 1)[mask], want)


@given(
    tokens=st.sampled_from([1, 1, 3, 65]),
    rows=st.sampled_from([(0, 16), (16, 48), (5, 39)]),
    width=st.sampled_from([7, 32, 96]),
    bits=st.sampled_from([4, 8]),
    group_size=st.sampled_from([12, 32, 64, 128]),
)
def test_each_head_is_multiplied_by_its_own_rows(backend, tokens, rows, width, bits, group_size):
    layout = {"shape": (3 * 48, width), "group_size": group_size}
    codes = integer.random_weight(3 * 48, width, bits, group_size)
    weight = integer.int_embedding(torch.arange(3 * 48), *codes, **layout, dtype=torch.float32)
    for transposed in False, True:
        own = [
            part[slice(*rows)] if transposed else part[slice(*rows)].T for part in weight.chunk(3)
        ]
        x, part = torch.randn(tokens, 3, len(own[0])), {"rows": rows, "transposed": transposed}
        want = torch.stack([x[:, h] @ own[h] for h in range(3)], 1)
        got = (
            heads.head_linear(x, weight, **part),
            heads.int_head_linear(x, *codes, **layout, **part),
        )
        torch.testing.assert_close(got, (want, want), atol=3e-5, rtol=1e-5)


@pytest.mark.parametrize(("count", "rows", "arg"), [(5, (0, 2), "x"), (3, (2, 5), "rows")])
def test_rows_that_a_head_lacks_are_refused(count, rows, arg):
    with pytest.raises(ops.InvalidArgument, match=f"'{arg}'"):
        heads.head_linear(torch.ones(1, count, 8), torch.ones(12, 8), rows=rows)
