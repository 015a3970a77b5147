"""The backward kernels, beyond their ops' samples."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._pytree import tree_map_only

import tiny
from boostr import ops
from boostr.ops.arguments import tensors_in
from boostr.ops.checking import assert_close, documents, padding, sample_calls
from boostr.ops.cpu import isa, projections
from boostr.ops.registry import all_ops

TRAINED = [
    op
    for op in all_ops.values()
    if any(k.differentiable and k.backend == "cpu" for k in op.kernels)
]
every_op = pytest.mark.parametrize("op", TRAINED, ids=lambda op: op.name)


def trainable(op, args, kwargs):
    frozen = set(map(id, tiny.frozen(op, args, kwargs)))
    return [t for t in tensors_in([args, kwargs]) if t.is_floating_point() and id(t) not in frozen]


def gradients(op, args, kwargs, *, dtype=None, seed=torch.randn_like, trained=None):
    """Of the float inputs whose numbers are in `trained`; by default, of all."""
    leaves, floats = [], set(map(id, trainable(op, args, kwargs)))

    def leaf(tensor):
        if id(tensor) in floats:
            wanted = trained is None or len(leaves) in trained
            leaves.append(
                tensor := tensor.detach().to(dtype or tensor.dtype).requires_grad_(wanted)
            )
        return tensor

    args, kwargs = tree_map_only(torch.Tensor, leaf, (args, kwargs))
    outputs = tensors_in([op(*args, **kwargs)])
    torch.manual_seed(1)
    seeds = [seed(torch.empty(out.shape)).to(out.dtype) for out in outputs]
    seeds = [seed for seed, out in zip(seeds, outputs, strict=True) if out.requires_grad]
    outputs = [out for out in outputs if out.requires_grad]
    return torch.autograd.grad(outputs, [t for t in leaves if t.requires_grad], seeds)


def assert_like_float64(op, *args, options=None, **kwargs):
    with ops.trace() as calls:
        got = gradients(op, args, kwargs, **options or {})
    assert calls == {(op.name, "cpu"): 1}
    want = gradients(op, args, kwargs, dtype=torch.float64, **options or {})
    for number, (ours, exact) in enumerate(zip(got, want, strict=True)):
        assert_close(ours, exact.to(ours.dtype), f"gradient {number}")


def stateless_samples(op):
    return [call for call in sample_calls(op, torch.float32) if call[1].get("state") is None]


@every_op
@pytest.mark.parametrize(
    "seed",
    [
        lambda like: torch.ones(()).expand(like.shape),
        lambda like: torch.randn(*like.shape, 2)[..., 0],
        lambda like: torch.randn(like.shape[::-1]).permute(list(range(like.dim()))[::-1]),
    ],
    ids=["expanded", "sliced", "transposed"],
)
def test_an_incoming_gradient_may_have_any_strides(op, seed):
    args, kwargs = stateless_samples(op)[-2]
    assert_like_float64(op, *args, options={"seed": seed}, **kwargs)


@every_op
def test_each_input_may_be_the_only_one_trained(op):
    args, kwargs = stateless_samples(op)[-1]
    for number in range(len(trainable(op, args, kwargs))):
        assert_like_float64(op, *args, options={"trained": [number]}, **kwargs)


@every_op
@pytest.mark.parametrize("count", [1, 3, 11])
def test_any_number_of_threads(op, count, threads):
    threads(count)
    args, kwargs = stateless_samples(op)[-2]
    assert_like_float64(op, *args, **kwargs)


@given(st.integers(1, 90), st.integers(1, 900), st.integers(1, 210), st.integers(1, 40))
def test_lora_linear_at_any_size(rows, width, outputs, rank):
    sizes = (rows, width), (outputs, width), (outputs,), (rank, width), (outputs, rank)
    assert_like_float64(ops.lora_linear, *map(torch.randn, sizes), 0.7)


def test_a_sum_too_long_for_one_product():
    assert_like_float64(ops.linear, torch.randn(9000, 5), torch.randn(3, 5), None)
    assert_like_float64(ops.linear, torch.randn(2, 5), torch.randn(9000, 5), None)


@given(st.integers(2, 150), st.integers(0, 100), st.integers(1, 5), st.integers(2, 100))
def test_attention_at_any_size(queries, earlier, sharing, width):
    q, (k, v) = (
        torch.randn(1, 2 * sharing, queries, width),
        torch.randn(2, 1, 2, earlier + queries, width),
    )
    assert_like_float64(ops.attention, q, k, v)


@given(st.integers(2, 150), st.integers(1, 8), st.integers(1, 40), st.integers(1, 40))
def test_the_scan_at_any_size(length, sharing, width, size):
    heads, (b, c) = 2 * sharing, torch.randn(2, 2, length, 2, size)
    x, dt = torch.randn(2, length, heads, width), torch.randn(2, length, heads)
    options = dict(d=torch.randn(heads), initial_state=torch.randn(2, heads, width, size))
    options |= dict(mask=padding(3, length)[:2], seq_idx=documents(2, length) // 5)
    assert_like_float64(ops.ssd_scan, x, dt, -torch.rand(heads) / 10, b, c, **options)


def test_the_loss_is_taken_in_chunks_of_labelled_rows(monkeypatch):
    monkeypatch.setattr(projections.linear_cross_entropy, "logits_bytes", 1)
    monkeypatch.setattr("boostr.ops.chunked_loss._MIN_ROWS", 7)
    x, labels = torch.randn(50, 9), torch.randint(33, (50,))
    labels[::3] = -100
    assert_like_float64(ops.linear_cross_entropy, x, torch.randn(33, 9), labels, torch.randn(33))
    x[::3] = torch.nan  # never read
    assert ops.linear_cross_entropy(x, torch.randn(33, 9), labels).isfinite()


def test_a_scaled_fp16_loss_keeps_small_gradients():
    x, weight = torch.randn(4096, 8).half(), (torch.randn(8000, 8) / 50).half()
    args = x, weight, torch.randint(8000, (4096,))
    scaled = dict(seed=lambda like: torch.tensor(1024 / 4096))
    want = gradients(ops.linear_cross_entropy.reference, args, {}, dtype=torch.float32, **scaled)
    for ours, exact in zip(
        gradients(ops.linear_cross_entropy, args, {}, **scaled), want, strict=True
    ):
        assert (ours - exact).norm() < 0.01 * exact.norm()


def saved_by(function):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        function()
    return {tensor.data_ptr() for tensor in saved}


def test_a_frozen_projection_keeps_no_input():
    x, weight = torch.randn(40, 8, requires_grad=True), torch.randn(5, 8)
    assert saved_by(lambda: ops.linear(x, weight)) == {weight.data_ptr()}


def test_an_activation_is_recomputed_unless_it_was_changed_in_place():
    gate, up, weight = (torch.randn(40, 8, requires_grad=True) for _ in range(3))
    x = ops.swiglu(gate, up)
    assert x.data_ptr() not in saved_by(lambda: ops.linear(x, weight))
    for x in ops.swiglu(gate, up), ops.swiglu(gate, up).mul_(2):
        [grad] = torch.autograd.grad(ops.linear(x, weight).sum(), weight)
        torch.testing.assert_close(grad[0], x.sum(0))


def test_outputs_may_be_changed_in_place():
    x = torch.randn(1, 2, 5, 8, requires_grad=True)
    ops.linear(x, torch.eye(8)).mul_(3).sum().backward()
    assert (x.grad == 3).all()
    q = x.detach()
    [grad] = torch.autograd.grad(ops.attention(q, q, x).mul_(3).sum(), x)
    assert grad.sum().item() == pytest.approx(3 * x.numel())


def test_torch_multiplies_where_it_has_a_matrix_unit(monkeypatch):
    monkeypatch.setattr(isa, "has_matrix_unit", lambda: True)
    for op in ops.linear, ops.lora_linear, ops.linear_cross_entropy:
        args, kwargs = list(sample_calls(op, torch.bfloat16))[-2]
        want = gradients(op.reference, args, kwargs, dtype=torch.float32)
        for ours, exact in zip(gradients(op, args, kwargs), want, strict=True):
            assert (ours - exact).norm() < 0.01 * exact.norm()


def test_a_second_derivative_is_refused_and_not_dropped():
    x = torch.randn(3, 4, requires_grad=True)
    with pytest.raises(RuntimeError, match="reference"):
        torch.autograd.grad(ops.swiglu(x, x).sum(), x, create_graph=True)
