"""Every kernel against its reference, on every library that this processor can run."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from boostr import ops
from boostr.ops.arguments import tensors_in
from boostr.ops.checking import DTYPES, assert_close, check_kernel, sample_calls
from boostr.ops.cpu import isa, launch
from boostr.ops.int8_cache import int8_attention, to_int8
from boostr.ops.registry import all_ops

KERNELS = [
    pytest.param(op, k, id=f"{op.name}-{k.backend}{'-backward' * k.differentiable}")
    for op in all_ops.values()
    for k in op.kernels
    if k.backend == "cpu"
]
dtypes = st.sampled_from(DTYPES)
pytestmark = pytest.mark.usefixtures("library")


def calls_for(op, kernel, dtype):
    """Gradients through a convolution's state, which is written in place, are the reference's."""
    calls = sample_calls(op, dtype)
    return [c for c in calls if not kernel.differentiable or c[1].get("state") is None]


def assert_like_reference(op, *args, **kwargs):
    with ops.trace() as calls:
        got = op(*args, **kwargs)
    assert calls == {(op.name, "cpu"): 1}
    with ops.use_backend("reference"):
        want = op(*args, **kwargs)
    for ours, theirs in zip(tensors_in([got]), tensors_in([want]), strict=True):
        assert_close(ours, theirs, op.name)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("op", "kernel"), KERNELS)
def test_it_matches_the_reference_on_every_sample(op, kernel, dtype):
    assert check_kernel(op, kernel, dtype) == len(calls_for(op, kernel, dtype))


@pytest.mark.parametrize("shared_pool", [True, False])
@pytest.mark.parametrize(("op", "kernel"), KERNELS)
def test_the_result_does_not_depend_on_the_thread_count(op, kernel, shared_pool, library, threads):
    def results(count):
        threads(count)
        torch.manual_seed(0)
        return tensors_in([kernel.run(*call) for call in calls_for(op, kernel, torch.float32)])

    library.share_threads(shared_pool)
    try:
        want = results(1)
        for count in 2, 3, 11:
            torch.testing.assert_close(results(count), want, atol=0, rtol=0)
    finally:
        library.share_threads(True)


@given(st.integers(1, 70), st.integers(1, 900), st.integers(1, 210), dtypes)
def test_linear_at_any_size(rows, width, outputs, dtype):
    x, weight = torch.randn(rows, width), torch.randn(outputs, width) / width**0.5
    assert_like_reference(ops.linear, x.to(dtype), weight.to(dtype), torch.randn(outputs).to(dtype))


@given(st.integers(1, 32), dtypes)
def test_a_row_of_a_small_batch_is_exactly_the_row_alone(rows, dtype):
    x, weight = torch.randn(rows, 131).to(dtype), torch.randn(77, 131).to(dtype)
    assert torch.equal(ops.linear(x, weight)[-1], ops.linear(x[-1], weight))


@given(
    st.sampled_from([1, 1, 2, 7, 50]),
    st.integers(0, 5000),
    st.integers(1, 13),
    st.integers(1, 130),
    dtypes,
)
def test_attention_at_any_size(queries, earlier, sharing, width, dtype):
    q = torch.randn(1, 2 * sharing, queries, width).to(dtype)
    k, v = torch.randn(2, 1, 2, earlier // queries + queries, width).to(dtype)
    assert_like_reference(ops.attention, q, k, v)
    (k, k_scales), (v, v_scales) = to_int8(k), to_int8(v)
    assert_like_reference(int8_attention, q, k, v, k_scales, v_scales)


@pytest.mark.parametrize("queries", [1, 3, 60])
@pytest.mark.parametrize("scale", [0.0, -0.2, 1e12])
def test_attention_with_any_scale(queries, scale):
    q, (k, v) = torch.randn(1, 1, queries, 16), torch.randn(2, 1, 1, 600, 16)
    later = torch.ones(queries, 600, dtype=torch.bool).triu(601 - queries)
    weights = (q @ k.mT * scale).masked_fill(later, -torch.inf)
    assert_close(ops.attention(q, k, v, scale=scale), weights.softmax(-1) @ v, "attention")


@pytest.mark.parametrize("width", [64, 1024])
def test_the_largest_codes_do_not_overflow_int8_attention(width):
    q = torch.zeros(1, 1, 1, width).index_fill(3, torch.tensor(0), 1)  # all ones, once transformed
    codes = torch.full((1, 1, 5000, width), -128, dtype=torch.int8)
    codes[:, :, ::2, : width // 2] = 127
    scales = torch.full((1, 1, 5000), 2**-10)
    want = int8_attention(q.double(), codes, codes, scales, scales)  # fp32's long sums drift
    assert_close(int8_attention(q, codes, codes, scales, scales), want.float(), "int8_attention")


@given(st.integers(1, 110), st.integers(1, 14), st.integers(1, 70), st.integers(1, 70), dtypes)
def test_the_scan_at_any_size(length, sharing, width, size, dtype):
    x, dt = torch.randn(1, length, 2 * sharing, width), torch.randn(1, length, 2 * sharing)
    b, c = torch.randn(2, 1, length, 2, size).to(dtype)
    assert_like_reference(
        ops.ssd_scan, x.to(dtype), dt.to(dtype), -torch.rand(2 * sharing), b, c, chunk_size=8
    )


@pytest.mark.parametrize("queries", [1, 20, 40])
def test_attention_never_reads_past_the_spans(queries):
    q, (k, v) = torch.randn(1, 2, queries, 16), torch.randn(2, 1, 1, 300, 16)
    for unused in slice(7), slice(150, None):
        k[:, :, unused] = v[:, :, unused] = torch.nan
    spans = torch.tensor([7, 150]).expand(1, queries, 2)
    assert ops.attention(q, k, v, spans=spans).isfinite().all()
    (k, k_scales), (v, v_scales) = to_int8(k), to_int8(v)
    assert int8_attention(q, k, v, k_scales, v_scales, spans=spans).isfinite().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_conversions_are_torchs_to_the_bit(dtype):
    def cast(values, dtype):
        out = torch.empty_like(values, dtype=dtype)
        launch.launch("cast", (out, values, None))
        return out

    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    ties = (every[1:].double() / 2 + every[:-1].double() / 2).float()
    wide = torch.cat(
        [every.float(), ties, ties.nextafter(-ties), ties.nextafter(2 * ties), ties * 1.5]
    )
    torch.testing.assert_close(
        cast(every, torch.float32), every.float(), atol=0, rtol=0, equal_nan=True
    )
    torch.testing.assert_close(cast(wide, dtype), wide.to(dtype), atol=0, rtol=0, equal_nan=True)


def test_the_exponential_is_accurate_over_its_range():
    x = torch.cat([torch.linspace(-80, 100, 100_001), torch.tensor([torch.inf, torch.nan])])
    want = torch.nn.functional.silu(x.double()).float()
    torch.testing.assert_close(
        ops.swiglu(x, torch.ones_like(x)), want, atol=0, rtol=6e-7, equal_nan=True
    )


def test_the_callers_floating_point_mode_is_left_as_it_was():
    ops.attention(*torch.randn(3, 1, 1, 4, 8))
    assert torch.tensor(1e-38) / 100 > 0


def test_torch_multiplies_many_bf16_rows_where_it_has_a_matrix_unit(monkeypatch):
    monkeypatch.setattr(isa, "has_matrix_unit", lambda: True)
    x, weight = torch.randn(2, 64, 300).bfloat16()
    assert torch.equal(ops.linear(x, weight), torch.nn.functional.linear(x, weight))
