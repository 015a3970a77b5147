"""The kernels for experts, beyond their ops' samples."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from boostr import ops
from boostr.ops import experts, integer
from boostr.ops.checking import assert_close
from boostr.ops.cpu.launch import launch


def test_routing_by_hand(backend):
    logits = torch.tensor([[1.0, 4, 4, 2, 8, 1]]).log()
    weights, chosen = ops.route(logits, 2, normalize=False)
    assert chosen.tolist() == [[4, 1]] and weights[0].tolist() == pytest.approx([0.4, 0.2])
    bias = torch.tensor([0, 0, 0, 0.1, 0, 0])  # the scores are 1/2, 4/5, 4/5, 2/3, 8/9 and 1/2
    weights, chosen = ops.route(logits, 2, scoring="sigmoid", bias=bias, groups=3, scale=11)
    assert chosen.tolist() == [[2, 3]] and weights[0].tolist() == pytest.approx([6, 5])


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_the_choices_are_distinct_experts_whatever_the_logits(value, groups, backend):
    logits = torch.randn(9, 8).masked_fill(torch.rand(9, 8) < 0.7, value)
    chosen = ops.route(logits, 4, groups=groups)[1].sort().values
    assert chosen.diff().all() and 0 <= chosen.min() <= chosen.max() < 8


@given(
    st.integers(1, 300),
    st.integers(1, 3),
    st.integers(1, 9),
    st.integers(1, 70),
    st.integers(1, 230),
)
def test_expert_projections_at_any_size(threads, tokens, choices, count, width, outputs):
    threads(1 + outputs % 5)
    x, chosen = (
        integer.roundable(torch.float32, tokens, width)[0],
        torch.randint(count, (tokens, choices)),
    )
    codes = map(
        torch.stack,
        zip(*[integer.random_weight(outputs, width, 4, 32) for _ in range(count)], strict=True),
    )
    weight, height = torch.randn(count, outputs, width), 1 + tokens % 40
    fp8 = weight.to(torch.float8_e4m3fn), torch.rand(count, -(-outputs // height), 1)
    for op, args, kwargs in (
        (ops.expert_linear, [weight], {}),
        (experts.int_expert_linear, list(codes), dict(shape=(outputs, width), group_size=32)),
        (experts.fp8_expert_linear, fp8, dict(granularity=(height, width))),
    ):
        with ops.trace() as calls:
            got = op(x, chosen, *args, **kwargs)
        assert calls == {(op.name, "cpu"): 1}
        assert_close(got, op.reference(x, chosen, *args, **kwargs), op.name)


@pytest.mark.parametrize("expert", [-1, 3])
def test_an_expert_out_of_range_is_refused_by_the_op_and_by_the_kernel(expert):
    x, chosen, weight = torch.ones(2, 1, 4), torch.tensor([[0], [expert]]), torch.ones(3, 5, 4)
    with pytest.raises(ops.InvalidArgument, match="'experts': expected values from 0 to 2"):
        ops.expert_linear(x, chosen, weight)
    with pytest.raises(ValueError, match="outside the stack"):
        launch("expert_linear", (torch.empty(2, 1, 5), x, chosen, None, weight))
