import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from boostr import ops


def inputs(length, *, heads=4, width=3, groups=2, size=5, batch=2, dtype=torch.float32):
    shapes = dict(
        x=(batch, length, heads, width),
        dt=(batch, length, heads),
        b=(batch, length, groups, size),
        c=(batch, length, groups, size),
        d=(heads,),
        dt_bias=(heads,),
        initial_state=(batch, heads, width, size),
    )
    values = {name: torch.randn(shape, dtype=dtype) for name, shape in shapes.items()}
    return values | {"a": -torch.rand(heads, dtype=dtype)}


def recurrence(x, dt, a, b, c, d, dt_bias, initial_state, seq_idx=None, dt_limit=(0, math.inf)):
    """Token by token and head by head, in float64."""
    x, dt, a, b, c, d, dt_bias = (t.double() for t in (x, dt, a, b, c, d, dt_bias))
    group = torch.arange(len(a)) // (len(a) // b.shape[2])
    steps, state, ys = F.softplus(dt + dt_bias).clamp(*dt_limit), initial_state.double(), []
    for t in range(x.shape[1]):
        if seq_idx is not None and t:
            state = state * (seq_idx[:, t] == seq_idx[:, t - 1])[:, None, None, None]
        step = steps[:, t, :, None, None]
        state = (step * a[:, None, None]).exp() * state + step * x[:, t, ..., None] * b[
            :, t, group, None
        ]
        ys.append((state * c[:, t, group, None]).sum(-1) + d[:, None] * x[:, t])
    return torch.stack(ys, 1), state


def pieces(x, dt, a, b, c, d, dt_bias, initial_state, seq_idx, chunk_size):
    steps, sums = ops.ssd_chunk_cumsum(dt, a, dt_bias, chunk_size, True)
    states = ops.ssd_chunk_state(x, b, steps, sums, seq_idx=seq_idx)
    entering, final = ops.ssd_state_passing(states, sums, initial_state, seq_idx=seq_idx)
    return ops.ssd_chunk_scan(x, b, c, steps, sums, entering, d, seq_idx=seq_idx), final


def assert_near(got, want, tolerance):
    for ours, theirs in zip(got, want, strict=True):
        torch.testing.assert_close(ours.double(), theirs.double(), atol=tolerance, rtol=tolerance)


def gradients(outputs, values):
    total = sum((out * torch.arange(out.numel()).view(out.shape).cos()).sum() for out in outputs)
    return torch.autograd.grad(total, list(values.values()))


@pytest.mark.parametrize("scan", [pieces, ops.ssd_scan])
@given(
    length=st.integers(1, 20),
    chunk_size=st.integers(1, 24),
    groups=st.sampled_from([1, 2, 4]),
    packed=st.booleans(),
    decays=st.booleans(),
)
def test_outputs_and_gradients_are_the_recurrences(
    scan, length, chunk_size, groups, packed, decays
):
    values = inputs(length, groups=groups, dtype=torch.float64)
    values["a"] *= decays
    for tensor in values.values():
        tensor.requires_grad_()
    seq_idx = (torch.rand(2, length) < 0.3).cumsum(1) % 2 if packed else None  # numbers may recur
    got, want = (
        scan(**values, seq_idx=seq_idx, chunk_size=chunk_size),
        recurrence(**values, seq_idx=seq_idx),
    )
    assert_near(got, want, 1e-9)
    assert_near(gradients(got, values), gradients(want, values), 1e-9)


@pytest.mark.parametrize("length", [7, 8, 9, 33, 150])
def test_slow_decay_carries_state_across_chunks(length, backend):
    values = inputs(length) | {"a": torch.full((4,), -0.01)}
    assert_near(ops.ssd_scan(**values, chunk_size=8), recurrence(**values), 1e-4)


def test_steps_continue_a_scan_under_a_dt_limit(backend):
    values = inputs(9)
    want = recurrence(**values, dt_limit=(0.2, 0.9))
    state = values.pop("initial_state")
    ys = [
        ops.ssd_step(
            **{k: v[:, t] if v.dim() > 1 else v for k, v in values.items()},
            state=state,
            dt_limit=(0.2, 0.9),
        )
        for t in range(9)
    ]
    assert_near((torch.stack(ys, 1), state), want, 1e-5)


def test_very_strong_decay_stays_finite_and_right(backend):
    values = inputs(512)
    values["a"][1] = -math.exp(20)
    assert_near(ops.ssd_scan(**values, chunk_size=256), recurrence(**values), 1e-3)
    for tensor in values.values():
        tensor.requires_grad_()
    got = gradients(ops.ssd_scan(**values, chunk_size=100), values)
    for ours, theirs in zip(got, gradients(recurrence(**values), values), strict=True):
        assert (ours - theirs).norm() <= 1e-3 * theirs.norm()


def test_groups_go_to_neighbouring_heads(backend):
    values = inputs(5, heads=8)
    x, dt, a, b, c = (values[name] for name in ("x", "dt", "a", "b", "c"))
    b[:, :, 1] = 0
    scanned, _ = ops.ssd_scan(x, dt, a, b, c)
    stepped = ops.ssd_step(x[:, 0], dt[:, 0], a, b[:, 0], c[:, 0], torch.zeros(2, 8, 3, 5))
    for y in scanned[:, 0], stepped:
        assert y.ne(0).any(-1).all(0).tolist() == [True] * 4 + [False] * 4


def test_cumsum_pads_with_steps_of_zero():
    dt, a = torch.tensor([[[1.0], [-3.0], [2.0]]]), torch.tensor([-2.0])
    steps, sums = ops.ssd_chunk_cumsum(dt, a, torch.tensor([0.5]), 2, False)
    assert steps.tolist() == [[[[1.5, 0.0], [2.5, 0.0]]]]
    assert sums.tolist() == [[[[-3.0, -3.0], [-5.0, -5.0]]]]
    steps, _ = ops.ssd_chunk_cumsum(dt, a, None, 2, False, dt_limit=(0.25, 1.5))
    assert steps.tolist() == [[[[1.0, 0.25], [1.5, 0.0]]]]


def test_a_dt_that_is_not_3d_is_named():
    with pytest.raises(ops.InvalidArgument) as caught:
        ops.ssd_chunk_cumsum(torch.ones(4, 2), -torch.ones(2), None, 2, True)
    assert caught.value.arg == "dt"
