import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from boostr import ops

every_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16]
)


@every_dtype
def test_unscaling(dtype, backend):
    grad = torch.tensor([2, 4, 6, 8], dtype=dtype)
    with ops.trace() as calls:
        out, norm, found_inf = ops.fused_grad_unscale_clip(grad, 10, 2)
    assert calls == {("fused_grad_unscale_clip", backend): 1}
    assert (out.tolist(), out.dtype, found_inf) == ([1, 2, 3, 4], dtype, False)
    assert norm == pytest.approx(math.sqrt(30), rel=1e-15)
    assert grad.tolist() == [2, 4, 6, 8]


@every_dtype
def test_clipping_takes_one_norm_over_a_list(dtype, backend):
    grads = torch.tensor([20, 40, 60, 80], dtype=dtype).split([1, 3])
    out, norm, _ = ops.fused_grad_unscale_clip(list(grads), 1, 2)
    assert norm == pytest.approx(math.sqrt(3000))
    assert torch.cat(out).double().norm() == pytest.approx(1, abs=torch.finfo(dtype).eps + 1e-7)
    assert torch.cat(ops.fused_grad_unscale_clip(grads, 0, 2)[0]).tolist() == [10, 20, 30, 40]


@every_dtype
@given(st.integers(1, 3000), st.sampled_from([math.inf, -math.inf, math.nan]), st.data())
def test_an_inf_or_a_nan_anywhere_gives_zeros(dtype, backend, size, bad, data):
    grads = [torch.ones(5, dtype=dtype), torch.ones(size, dtype=dtype)]
    grads[1][data.draw(st.integers(0, size - 1))] = bad
    out, norm, found_inf = ops.fused_grad_unscale_clip(grads, 1, 2)
    assert (torch.cat(out).count_nonzero(), norm, found_inf) == (0, 0.0, True)


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_the_norm_is_summed_in_float64(backend, size):
    out, norm, found_inf = ops.fused_grad_unscale_clip(torch.full((100,), size), 1, 1)
    assert norm == pytest.approx(10 * size, rel=1e-6, abs=0) and not found_inf
    torch.testing.assert_close(out, torch.full((100,), min(size, 0.1)), rtol=1e-6, atol=0)


def test_a_result_too_large_for_its_dtype_is_an_overflow(backend):
    assert ops.fused_grad_unscale_clip(torch.tensor([6e4]).half(), 0, 0.5)[1:] == (0.0, True)


def test_an_empty_list(backend):
    assert ops.fused_grad_unscale_clip([], 1, 1) == ([], 0.0, False)


@pytest.mark.parametrize(
    ("arg", "args"),
    [
        ("dtype", (torch.ones(2, dtype=torch.int32), 1, 1)),
        ("dtype", ([torch.ones(2), torch.ones(2).to(torch.float8_e4m3fn)], 1, 1)),
        ("grad", ([None], 1, 1)),
        ("loss_scale", (torch.ones(2), 1, 0)),
        ("max_norm", (torch.ones(2), math.nan, 1)),
    ],
)
def test_a_bad_argument_is_named(arg, args, backend):
    with pytest.raises(ops.InvalidArgument, match=arg):
        ops.fused_grad_unscale_clip(*args)


def test_the_scale_grows_and_backs_off():
    assert ops.dynamic_loss_scale_update(False, 1024, 499, 500, 0.5) == (2048, 0)
    assert ops.dynamic_loss_scale_update(False, 1024, 498, 500, 0.5) == (1024, 499)
    assert ops.dynamic_loss_scale_update(True, 1024, 100, 500, 0.5) == (512, 0)


@pytest.mark.parametrize("found_inf", [False, True])
def test_the_scale_stays_finite_and_above_zero(found_inf):
    scale = 1.0
    for _ in range(1100):
        scale, _ = ops.dynamic_loss_scale_update(found_inf, scale, 0, 1, 0.5)
    assert 0 < torch.tensor(scale) < math.inf
