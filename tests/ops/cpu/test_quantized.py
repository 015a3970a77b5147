"""The kernels of quantised weights, on inputs that the ops' samples leave out."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from boostr import ops
from boostr.ops import integer
from boostr.ops.checking import assert_close
from boostr.ops.cpu import isa, quantized
from boostr.ops.formats import FORMATS, Fields
from boostr.quant.schemes import Scheme
from boostr.quant.weights import give_memory, new_weight

formats = st.sampled_from(["int8", "int4"])


def weight_of(values, format, group_size=32):
    weight = new_weight(values.shape, Scheme(format, "row" if format == "fp8" else (1, group_size)))
    give_memory([weight], torch.float32, torch.device("cpu"))
    for rows in weight.bands():
        weight.round_rows(rows, values[rows])
    return weight


@given(
    st.integers(1, 40),
    st.integers(1, 300),
    st.integers(1, 200),
    formats,
    st.sampled_from([32, 32, 64, 128, 7]),
    st.booleans(),
)
def test_the_error_is_within_that_of_rounding_x(rows, width, outputs, format, group_size, precise):
    weight = weight_of(torch.randn(outputs, width), format, group_size)
    x, values = torch.randn(rows, width) ** 3, weight.dequantize().double()
    groups = F.pad(x.double(), (0, -width % 32)).view(rows, -1, 32)
    sizes = groups.abs().amax(2)
    if format == "int8":
        pairs = (groups[..., ::2] + groups[..., 1::2]).abs().amax(2)
        sizes = sizes / 256 if precise else sizes.maximum(pairs)
    steps = sizes.repeat_interleave(32, 1)[:, :width] / FORMATS[format].input_steps
    with ops.trace() as calls:
        error = weight.project(x, None, precise=precise) - x.double() @ values.T
    assert calls == {("int_linear", "cpu"): 1}
    assert (error.abs() <= (steps / 2 + 1e-6 * x.abs()) @ values.abs().T).all()


@pytest.mark.parametrize("format", ["int8", "int4"])
@pytest.mark.parametrize("precise", [False, True])
def test_the_largest_sums_do_not_overflow(format, precise):
    weight = weight_of(torch.ones(2, 64), format)
    half = 1 << weight.scheme.bits - 1
    weight.set_rows(
        slice(0, 2), torch.tensor([[-half], [half - 1]]).expand(2, 64), torch.ones(2, 2)
    )
    x = torch.tensor([[1.0] * 64, [-1.0] * 64, [1.0, 1.0, -1.0, -1.0] * 16, [1.0, -1.0] * 32])
    want = x @ weight.dequantize().T
    # Two equal values of a pair may both round from 63.5 to 64.
    torch.testing.assert_close(
        weight.project(x, None, precise=precise), want, rtol=1 / 126, atol=1e-3
    )


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("rows", [6, 30])
def test_the_extreme_codes_and_inputs_of_any_format_do_not_overflow(name, rows):
    held, layout = FORMATS[name], dict(integer.format_layouts(16, 256))[name]
    codes, scales = integer.random_format(name, (16, 256), layout["group_size"])
    _, *small = held.unpack(integer.untiled(codes))
    ends = torch.tensor([7, 15] if name == "mxfp4" else [0, 2**held.bits - 1])
    choices = torch.arange(16)[:, None] >> torch.arange(256) // 8 % 4 & 1  # by quarters of a chunk
    codes.flatten(1, 2)[:] = integer.tiled(held.pack(Fields(ends[choices], *small)))
    signs = torch.arange(rows)[:, None] * 3 >> torch.arange(256) // 8 % 4 & 1
    x = 1.0 - 2 * signs
    if name in ("int8", "uint8", "IQ4_NL", "IQ4_XS"):  # their pairs of inputs count as magnitudes
        x[:, 1::2] = 0
    got = integer.int_linear(x, codes, scales, None, **layout)
    assert_close(got, integer.int_linear.reference(x, codes, scales, None, **layout), name)


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=8)
@given(st.integers(1, 300), st.integers(1, 250), st.integers(1, 600))
def test_a_row_of_any_batch_is_exactly_the_row_alone(threads, name, rows, outputs, width):
    layout = dict(integer.format_layouts(outputs, width))[name]
    weight = integer.random_format(name, layout["shape"], layout["group_size"])
    x, bias = torch.randn(rows, layout["shape"][1]), torch.randn(outputs)
    threads(1 + rows % 3)
    with ops.trace() as calls:
        together, alone = (integer.int_linear(t, *weight, bias, **layout) for t in (x, x[-1]))
    assert calls == {("int_linear", "cpu"): 2} and torch.equal(together[-1], alone)


def test_more_rows_than_are_rounded_at_a_time():
    weight, x = weight_of(torch.randn(3, 2_000), "int4"), torch.randn(600, 2_000)
    parts = [weight.project(part, None, precise=False) for part in x.split(10)]
    assert torch.equal(weight.project(x, None, precise=False), torch.cat(parts))


@pytest.mark.parametrize("format", ["fp8", "int8", "int4"])
def test_nan_and_infinity_affect_only_their_own_rows(format):
    x = torch.randn(5, 70)
    x[0, 3], x[1, 69], x[2], x[3] = torch.nan, -torch.inf, 0, 1e-40
    out = weight_of(torch.randn(20, 70), format).project(x, None, precise=False)
    assert out.isfinite().sum(1).tolist() == [0, 0, 20, 20, 20]


@pytest.mark.parametrize(("format", "group_size"), [("fp8", 32), ("int8", 20), ("int4", 32)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("matrix_unit", [False, True])
def test_a_weight_of_several_bands(format, group_size, dtype, matrix_unit, monkeypatch):
    monkeypatch.setattr(quantized, "_BAND", 1000)
    monkeypatch.setattr(isa, "has_matrix_unit", lambda: matrix_unit)
    weight = weight_of(torch.randn(75, 50), format, group_size)
    x = torch.randn(2, 20, 50).sign().to(dtype).requires_grad_()
    bias, grad = torch.randn(75).to(dtype), torch.randn(2, 20, 75).to(dtype)
    out = weight.project(x, bias, precise=False)
    values = weight.dequantize()
    assert_close(out, (x.detach().float() @ values.T + bias).to(dtype), "output")
    assert_close(
        torch.autograd.grad(out, x, grad)[0], (grad.float() @ values).to(dtype), "gradient"
    )
