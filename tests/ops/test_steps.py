"""On the CPU, a recurrence over a few tokens has the bits of one step for each."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from boostr import ops
from boostr.ops import delta, ssd


@pytest.mark.parametrize("is_ssd", [True, False])
@given(
    st.sampled_from([torch.float32, torch.bfloat16]),
    st.sampled_from([1, 5, 16, 19]),
    st.sampled_from([1, 23, 64]),
    st.sampled_from([1, 41, 64, 128, 215]),
)
def test_steps_have_the_bits_of_single_steps(is_ssd, dtype, length, rows, columns):
    if is_ssd:
        several, single, by_token = ops.ssd_steps, ops.ssd_step, (0, 1, 3, 4)
        args = ssd._random_inputs(dtype, (2, length), 4, rows, 2, columns)
    else:
        several, single, by_token = ops.gated_delta_steps, ops.gated_delta_step, range(5)
        args = delta._random_inputs(dtype, (2, length), 2, 4, rows, columns)
    mask, (initial, state, old) = torch.rand(2, length) < 0.8, torch.randn(3, 2, 4, rows, columns)
    got = several(*args, state, mask=mask, initial_state=initial, old_state=old)
    assert torch.equal(old, initial) and not got[~mask].any()
    for s, real in enumerate(mask.unbind(1)):
        token = (arg[:, s] if number in by_token else arg for number, arg in enumerate(args))
        assert torch.equal(got[real, s], single(*token, initial, mask=real)[real])
    assert torch.equal(state, initial)
