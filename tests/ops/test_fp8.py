import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from boostr import ops
from boostr.ops.checking import assert_close
from boostr.ops.fp8 import FORMATS, fp8_embedding

every_format = pytest.mark.parametrize(("format", "dtype"), FORMATS.items())


def every_code(dtype):
    return torch.arange(256, dtype=torch.uint8).view(dtype)


@every_format
def test_it_is_torchs_cast_in_range_and_saturates_outside(format, dtype):
    values = every_code(dtype).float()
    values = values[values.isfinite()].sort().values
    ties = (values[1:] + values[:-1]) / 2
    inside = torch.cat([values, ties, ties.nextafter(2 * ties), ties.nextafter(-ties)])
    q, scale = ops.fp8_quantize(inside * 4, format=format, scale=4.0)
    assert q.dtype == dtype and scale == 4
    assert torch.equal(q.view(torch.uint8), (inside * 4 / 4).to(dtype).view(torch.uint8))

    outside, largest = torch.tensor([1e6, -1e30, torch.inf, torch.nan]), torch.finfo(dtype).max
    back = ops.fp8_dequantize(*ops.fp8_quantize(outside, format=format, scale=torch.tensor(1.0)))
    assert back[:3].tolist() == [largest, -largest, largest] and back[3].isnan()


@given(
    st.integers(1, 40),
    st.integers(1, 40),
    st.integers(1, 50),
    st.integers(1, 50),
    st.sampled_from(list(FORMATS)),
)
def test_each_block_has_the_scale_of_its_own_largest_value(rows, width, down, across, format):
    x, largest = torch.randn(rows, width), torch.finfo(FORMATS[format]).max
    q, scale = ops.fp8_quantize(x, format=format, granularity=(down, across))
    back = ops.fp8_dequantize(q, scale, granularity=(down, across))
    want = [[b.abs().max() / largest for b in band.split(across, 1)] for band in x.split(down)]
    assert torch.equal(scale, torch.tensor(want))
    assert (back - x).abs().le(x.abs() * torch.finfo(q.dtype).eps / 2 + 1e-5).all()
    again = ops.fp8_quantize(back, format=format, granularity=(down, across), scale=scale)[0]
    assert torch.equal(again.float(), q.float())


@pytest.mark.parametrize(
    ("shape", "granularity", "scale_shape"),
    [
        ((2, 3, 8), "tensor", ()),
        ((), "tensor", ()),
        ((0, 8), "tensor", ()),
        ((2, 3, 8), "row", (2, 3, 1)),
        ((8,), "row", (1,)),
        ((0, 8), "row", (0, 1)),
        ((6, 8), (3, 2), (2, 4)),
        ((6, 8), (3, 8), (2, 1)),
    ],
)
def test_the_scales_shape_tells_the_granularity(shape, granularity, scale_shape):
    x = torch.randn(shape).bfloat16()
    q, scale = ops.fp8_quantize(x, granularity=granularity)
    assert (q.shape, scale.shape, scale.dtype) == (shape, scale_shape, torch.float32)
    torch.testing.assert_close(ops.fp8_dequantize(q, scale), x.float(), rtol=1 / 16, atol=1e-4)


def test_zeros_stay_zeros_and_an_overflow_shows():
    x = torch.tensor([[0.0, 0.0], [1e-44, 0.0], [1.0, torch.inf], [3e38, -1e38]])
    back = ops.fp8_dequantize(*ops.fp8_quantize(x, granularity="row"))
    assert back.isfinite().all(1).tolist() == [True, True, False, True]
    assert not back[0].any()


@pytest.mark.parametrize(
    ("call", "arg"),
    [
        (lambda x, q: ops.fp8_quantize(x, format="e3m4"), "format"),
        (lambda x, q: ops.fp8_quantize(x, granularity="column"), "granularity"),
        (lambda x, q: ops.fp8_quantize(x, granularity=(0, 4)), "granularity"),
        (lambda x, q: ops.fp8_quantize(x[None], granularity=(2, 2)), "granularity"),
        (lambda x, q: ops.fp8_quantize(x.long()), "x"),
        (lambda x, q: ops.fp8_quantize(x, scale=1e-50), "scale"),
        (lambda x, q: ops.fp8_quantize(x, scale=torch.tensor(torch.inf)), "scale"),
        (lambda x, q: ops.fp8_quantize(x, scale=torch.zeros(())), "scale"),
        (lambda x, q: ops.fp8_quantize(x, granularity="row", scale=torch.ones(7)), "scale"),
        (lambda x, q: ops.fp8_dequantize(x, torch.ones(())), "q"),
        (lambda x, q: ops.fp8_dequantize(q, torch.ones(2, 2)), "granularity"),
        (lambda x, q: ops.fp8_dequantize(q, torch.ones(3, 2), granularity=(4, 3)), "scale"),
    ],
)
def test_a_bad_argument_is_named(call, arg):
    x = torch.randn(5, 7)
    with pytest.raises(ops.InvalidArgument) as error:
        call(x, x.to(torch.float8_e4m3fn))
    assert error.value.arg == arg


@every_format
@pytest.mark.parametrize("rows", [1, 3, 40])
def test_the_kernels_read_every_code_exactly(format, dtype, rows):
    codes, one = every_code(dtype)[None], torch.ones(1, 1)
    got = fp8_embedding(torch.tensor([0]), codes, one, granularity="row", dtype=torch.float32)
    torch.testing.assert_close(got, codes.float(), atol=0, rtol=0, equal_nan=True)
    finite = codes.float().nan_to_num(0, 0, 0)
    weight = torch.diag(finite[0]).to(dtype)
    with ops.trace() as calls:
        assert torch.equal(ops.fp8_linear(torch.ones(rows, 256), weight, one)[-1:], finite)
    assert calls == {("fp8_linear", "cpu"): 1}


@given(st.integers(1, 40), st.integers(1, 300), st.integers(1, 90), st.integers(1, 70))
def test_linear_at_any_size(rows, width, outputs, side):
    block = side, 71 - side
    q, scale = ops.fp8_quantize(torch.randn(outputs, width), granularity=block)
    x = torch.randn(rows, width)
    want = x @ ops.fp8_dequantize(q, scale, granularity=block).T
    assert_close(ops.fp8_linear(x, q, scale, granularity=block), want, "fp8_linear")


def test_scales_that_may_be_for_partial_blocks_need_their_granularity():
    x = torch.randn(256, 960)
    held = ops.fp8_quantize(x, granularity=(128, 128))
    with pytest.raises(ops.InvalidArgument, match=r"granularity.*blocks of 120 or 128"):
        ops.fp8_dequantize(*held)
    assert (ops.fp8_dequantize(*held, granularity=(128, 128)) - x).norm() < 0.04 * x.norm()


def test_subnormal_codes_count_when_torch_flushes_subnormals():
    q = torch.full((2, 64), 2.0**-9).to(torch.float8_e4m3fn)
    torch.set_flush_denormal(True)
    try:
        assert ops.fp8_linear(torch.ones(64), q, torch.ones(())).tolist() == [0.125] * 2
        assert torch.tensor(1e-38) / 100 == 0
    finally:
        torch.set_flush_denormal(False)
