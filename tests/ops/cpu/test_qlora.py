"""The eight-bit backward pass through integer weights."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from boostr import ops
from boostr.ops import integer
from boostr.ops.checking import DTYPES, assert_close
from boostr.ops.cpu import isa
from boostr.ops.formats import FORMATS
from boostr.ops.qlora import qlora_cross_entropy, qlora_linear

RUN = 128  # outputs that share a step
pytestmark = pytest.mark.usefixtures("library")


@pytest.fixture(autouse=True)
def without_amx(monkeypatch):
    """Where torch has AMX for bf16, the backward pass stays in bf16."""
    monkeypatch.setattr(isa, "has_matrix_unit", lambda: False)


def dequantised(weight, layout):
    ids = torch.arange(layout["shape"][0])
    return integer.int_embedding(ids, *weight, **layout, dtype=torch.float32)


def gradients(grad, weight, layout, adapter=(None, None), int8=True):
    x = torch.ones(len(grad), layout["shape"][1], dtype=grad.dtype, requires_grad=True)
    with ops.trace() as calls:
        out = qlora_linear(x, *weight, None, *adapter, 0.5, **layout, int8_gradient=int8)
    assert calls == {("qlora_linear", "cpu"): 1}
    return torch.autograd.grad(out, [x, *(t for t in adapter if t is not None)], grad)


def half_steps(matrix, dim):
    """Half of each value's step. A step is at most twice the largest magnitude over 127."""
    runs = matrix.abs().split(RUN, dim)
    return torch.cat([run.amax(dim, True).expand_as(run) for run in runs], dim) / 254


@settings(max_examples=25)
@given(
    st.sampled_from(list(FORMATS)), st.integers(1, 40), st.integers(1, 600), st.integers(1, 300),
    st.integers(0, 99),
)  # fmt: skip
def test_the_error_is_no_more_than_rounding_to_eight_bits_makes(name, rows, outputs, width, seed):
    torch.manual_seed(seed)
    layout = dict(integer.format_layouts(outputs, width))[name]
    weight = integer.random_format(name, layout["shape"], layout["group_size"])
    floats = dequantised(weight, layout)
    grad = torch.randn(rows, outputs) * 10.0 ** torch.randint(-12, 6, (rows, 1))
    [got] = gradients(grad, weight, layout)
    error = got - grad @ floats
    slack, weight_slack = half_steps(grad, 1), 2 * half_steps(floats, 0)
    assert (error.abs() <= slack @ floats.abs() + (grad.abs() + slack) @ weight_slack).all()
    if got.numel() > 500:
        sizes = grad.norm(dim=1, keepdim=True)
        assert (error / sizes).norm() < 0.02 * (grad @ floats / sizes).norm()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "outputs", "width"), [(7, 300, 75), (2100, 40, 33)])
def test_values_that_eight_bits_hold_give_the_gradients_of_floats(dtype, rows, outputs, width):
    codes, grad = (
        torch.randint(-60, 61, (outputs, width)),
        torch.randint(-127, 128, (rows, outputs)),
    )
    codes[::RUN], codes[1::RUN], grad[:, ::RUN] = 127, -127, -127
    words = integer.tiled(integer.packed(codes, 8), 8).unflatten(1, (-1, 8)).contiguous()
    weight = words, integer.tiled(torch.full((outputs, 1), 2.0**-8)).contiguous()
    layout, grad = {"shape": (outputs, width), "group_size": width}, (grad / 128).to(dtype)
    adapter = [torch.randn(shape, requires_grad=True) for shape in [(5, width), (outputs, 5)]]
    want = gradients(grad, weight, layout, adapter, int8=False)
    for ours, theirs in zip(gradients(grad, weight, layout, adapter), want, strict=True):
        assert_close(ours.to(dtype), theirs.to(dtype), "a gradient")


def test_the_largest_products_do_not_overflow():
    weight = torch.full((16, 1, 8, 16), -1, dtype=torch.int32), torch.ones(16, 1, 16)
    grad = torch.tensor([[1.0], [-1.0]]).expand(2, 256)
    [got] = gradients(grad, weight, {"shape": (256, 32), "group_size": 32})
    torch.testing.assert_close(got, grad[:, :32] * 127 * 256, rtol=0.01, atol=0)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_row_keeps_its_bits_whatever_the_other_rows_hold(bad):
    weight, layout = integer.random_weight(300, 70, 4, 32), {"shape": (300, 70), "group_size": 32}
    grad = torch.randn(9, 300)
    grad[1, 277], grad[2] = bad, 0
    [got] = gradients(grad, weight, layout)
    assert not got[1].isfinite().any() and not got[2].any()
    assert torch.equal(got[5:6], gradients(grad[5:6], weight, layout)[0])


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_the_loss_takes_an_adapter_and_a_cap(reduction):
    weight, layout = integer.random_weight(150, 64, 8, 32), {"shape": (150, 64), "group_size": 32}
    x, labels = integer.roundable(torch.float32, 21, 64), torch.randint(150, (1, 21))
    labels[0, 0] = -100
    shapes = {"narrow": (1, 21, 3), "up": (150, 3)}
    terms = {name: torch.randn(shape, requires_grad=True) for name, shape in shapes.items()}
    options = dict(terms, cap=3.0, reduction=reduction)
    inputs, seeds = [x.requires_grad_(), *terms.values()], torch.randn(1, 21)

    def observed(loss):
        return loss.detach(), *torch.autograd.grad((loss * seeds).sum(), inputs)

    floats = dequantised(weight, layout)
    want = observed(ops.linear_cross_entropy.reference(x, floats, labels, **options))
    for backend in "cpu", "reference":
        with ops.use_backend(backend):
            got = observed(qlora_cross_entropy(x, *weight, labels, **layout, **options))
        for ours, theirs in zip(got, want, strict=True):
            assert_close(ours, theirs, backend)
