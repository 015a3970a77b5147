import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from boostr.training import GradientBucketManager, NoOpCommunicator

F32, F16 = torch.float32, torch.float16


class Noting(NoOpCommunicator):
    def __init__(self):
        self.sizes = []

    def all_reduce(self, tensor):
        self.sizes.append(tensor.numel())
        return super().all_reduce(tensor)


@pytest.mark.parametrize(
    ("params", "limit", "sizes"),
    [
        ([(100, F32), (200, F32)], 25 << 20, [300]),
        ([(100, F32), (100, F32)], 200, [100, 100]),
        ([(25, F32), (25, F32), (1, F32)], 200, [50, 1]),
        ([(1, F32), (2, F16), (3, F16), (4, F32)], 200, [1, 5, 4]),
        ([], 200, []),
    ],
)
def test_buckets_close_on_overflow_or_another_dtype(params, limit, sizes):
    manager = GradientBucketManager(
        [(i, *p) for i, p in enumerate(params)], comm := Noting(), limit
    )
    manager.wait_and_unflatten()
    assert (manager.num_buckets(), comm.sizes) == (len(sizes), sizes)


@given(st.permutations(range(5)))
def test_buckets_leave_in_order_as_soon_as_they_can(order):
    manager = GradientBucketManager([(i, 2 * i + 2, F32) for i in range(5)], comm := Noting(), 1)
    grads = {i: torch.randn(i + 1, 2).t() for i in order}
    for count, i in enumerate(order, 1):
        manager.mark_grad_ready(i, grads[i])
        ready = min(set(range(6)) - set(order[:count]))
        assert comm.sizes == [2 * j + 2 for j in range(ready)]
    manager.mark_grad_ready("unknown", torch.ones(3))
    means = manager.wait_and_unflatten()
    manager.reset()
    manager.mark_grad_ready(1, torch.ones(4))
    assert manager.wait_and_unflatten()[0].tolist() == [0, 0]
    torch.testing.assert_close(means, grads, rtol=0, atol=0)


def test_a_gradient_that_does_not_fit_or_comes_too_late_is_refused():
    manager = GradientBucketManager([("a", 2, F32)], NoOpCommunicator(), 100)
    for wrong in torch.ones(3), torch.ones(2).half():
        with pytest.raises(ValueError, match="2 values of"):
            manager.mark_grad_ready("a", wrong)
    manager.mark_grad_ready("a", torch.ones(2))
    with pytest.raises(RuntimeError, match="reset"):
        manager.mark_grad_ready("a", torch.ones(2))
