"""The kernels for experts, beyond their ops' samples."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from boostr import ops
from boostr.ops import experts, integer
from boostr.ops.checking import assert_close, compare
from boostr.ops.clamped import clamped_swiglu
from boostr.ops.cpu.launch import launch
from boostr.ops.expert_low_rank import add_expert_low_rank
from boostr.ops.formats import FORMATS
from boostr.ops.qlora import qlora_linear
from boostr.quant.schemes import MXFP4, Scheme
from boostr.quant.weights import give_memory, new_weight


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
        integer.roundable(torch.float32, tokens, width, "int4")[0],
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


@given(
    st.sampled_from([1, 7, 450]),  # the last is more rows than a task takes at a time
    st.sampled_from([5, 96, 555, 1030]),
    st.integers(1, 420),
    st.sampled_from(["float", "fp8", "int4", "int8", "mxfp4"]),
    st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_the_gradients_at_any_size(threads, tokens, width, outputs, format, dtype):
    threads(1 + outputs % 3)
    scheme = {"fp8": Scheme("fp8", (24, 100)), "mxfp4": MXFP4}.get(format, Scheme(format, (1, 96)))
    x, bias = (
        torch.randn(n, m).to(dtype).requires_grad_() for n, m in ((tokens, width), (2, outputs))
    )
    chosen, grad = torch.randint(2, (tokens, 2)), torch.randn(tokens, 2, outputs).to(dtype)
    if format == "float":
        values = torch.randn(2, outputs, width).to(dtype)
        out = ops.expert_linear(x, chosen, values, bias=bias)
    else:
        give_memory([stack := new_weight((2, outputs, width), scheme)], dtype, x.device)
        for matrix in stack.matrices():
            grid, codes = scheme.grid(matrix.shape), scheme.nearest_(3 * torch.randn(matrix.shape))
            matrix.write_codes(slice(0, outputs), scheme.stored(codes))
            matrix.write_scales(slice(0, grid[0]), 2.0 ** torch.randint(-3, 3, grid))
        values, out = stack.dequantize(), stack.project_chosen(x, chosen, bias)
    picked = F.one_hot(chosen, 2).double().mT @ grad.double()  # [tokens, experts, outputs]
    want = picked.flatten(1) @ values.double().flatten(0, 1), picked.sum(0)
    for got, expected in zip(torch.autograd.grad(out, (x, bias), grad), want, strict=True):
        assert_close(got, expected.to(dtype), format)


@given(
    st.sampled_from([1, 7, 230]),
    st.integers(1, 3),
    st.sampled_from([5, 96, 555]),
    st.integers(1, 200),
    st.sampled_from([1, 16, 21, 70]),
    st.sampled_from([torch.float32, torch.bfloat16]),
    st.booleans(),
)
def test_low_rank_at_any_size(threads, tokens, choices, width, outputs, rank, dtype, by_choice):
    threads(1 + outputs % 4)
    out, x = (torch.randn(tokens, choices, size).to(dtype) for size in (outputs, width))
    down, up = torch.randn(4, rank, width) / width**0.5, torch.randn(4, outputs, rank) / rank**0.5
    args = out, x if by_choice else x[:, 0], torch.randint(3, (tokens, choices)), down, up, 0.5

    def run(args, kwargs):
        with ops.trace() as calls:
            result = add_expert_low_rank(*args)
        assert calls == {("add_expert_low_rank", "cpu"): 1}
        return result

    compare(add_expert_low_rank, run, (args, {}), None, True, "low rank")


@given(
    st.sampled_from(list(FORMATS)),
    st.sampled_from([1, 7, 450]),
    st.integers(1, 400),
    st.sampled_from([5, 96, 555]),
    st.booleans(),
)
def test_eight_bit_gradients_are_those_of_each_weight(threads, name, tokens, outputs, width, own):
    threads(1 + outputs % 3)
    layout = dict(integer.format_layouts(outputs, width))[name] | {"int8_gradient": True}
    each = [integer.random_format(name, layout["shape"], layout["group_size"]) for _ in range(2)]
    x = torch.randn(tokens, *[2] * own, layout["shape"][1], requires_grad=True)
    chosen, grad = torch.randint(2, (tokens, 2)), torch.randn(tokens, 2, outputs)
    out = experts.int_expert_linear(x, chosen, *map(torch.stack, zip(*each, strict=True)), **layout)
    rows = experts.by_choice(x, chosen)
    both = [qlora_linear(rows, *weight, None, None, None, 0.0, **layout) for weight in each]
    want = torch.where(chosen[..., None] == 0, *both)
    assert_close(*(torch.autograd.grad(y, x, grad)[0] for y in (out, want)), name)


@pytest.mark.parametrize("tokens", [33, 128, 129])
def test_deep_bf16_experts_on_each_side_of_the_choice_of_kernel(tokens):
    x, weight = torch.randn(tokens, 530).bfloat16(), torch.randn(2, 50, 530).bfloat16()
    got = ops.expert_linear(x, torch.ones(tokens, 1, dtype=torch.long), weight)
    assert_close(got[:, 0], (x.float() @ weight[1].float().T).bfloat16(), "expert_linear")


def test_the_clamped_swiglu_by_hand(backend):
    gate_up = torch.tensor([[9.0, 9, -9, -9, 2, 2, 0, 1]], requires_grad=True)
    out = clamped_swiglu(gate_up, alpha=0.0, limit=2.0)  # the sigmoid is always a half
    assert out.tolist() == [[3, 4.5, 3, 0]]
    assert torch.autograd.grad(out.sum(), gate_up)[0].tolist() == [[0, 0, -0.5, 0, 1.5, 1, 1, 0]]


@pytest.mark.parametrize("expert", [-1, 3])
def test_an_expert_out_of_range_is_refused_by_the_op_and_by_the_kernel(expert):
    x, chosen, weight = torch.ones(2, 1, 4), torch.tensor([[0], [expert]]), torch.ones(3, 5, 4)
    with pytest.raises(ops.InvalidArgument, match="'experts': expected values from 0 to 2"):
        ops.expert_linear(x, chosen, weight)
    with pytest.raises(ValueError, match="outside the stack"):
        launch("expert_linear", (torch.empty(2, 1, 5), x, chosen, None, weight))
