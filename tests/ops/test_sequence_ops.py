"""Attention, its cache and the convolution, against plain loops."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from boostr import ops


@given(queries=st.integers(1, 9), keys=st.integers(1, 200), width=st.sampled_from([8, 24, 80, 96]))
def test_attention_sees_exactly_its_span(backend, queries, keys, width):
    q, (k, v) = torch.randn(2, 6, queries, width), torch.randn(2, 2, 2, keys, width)
    spans = torch.randint(keys + 1, (2, queries, 2)).sort().values
    got = ops.attention(q, k, v, spans=spans)
    for b, h, s in torch.cartesian_prod(*map(torch.arange, (2, 6, queries))).tolist():
        seen = slice(*spans[b, s].tolist())
        weights = (k[b, h // 3, seen] @ q[b, h, s] / width**0.5).softmax(0)
        torch.testing.assert_close(got[b, h, s], weights @ v[b, h // 3, seen])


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
