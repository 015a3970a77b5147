"""Single ops under torch.compile. tests/interop/test_compile.py covers whole models."""

import contextlib
import dataclasses

import numpy as np
import pytest
import torch

from boostr import ops
from boostr.ops import checking, registry
from boostr.ops.arguments import tensors_in
from boostr.ops.compiling import backward, library, probing

BUILT_IN = [op for name, op in registry.all_ops.items() if name.startswith("boostr.ops.")]


@pytest.fixture(autouse=True)
def _own_ops_and_graphs(monkeypatch):
    monkeypatch.setattr(registry, "all_ops", dict(registry.all_ops))
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, **{"backend": "aot_eager", "fullgraph": True} | options)


def with_kernel(reference, kernel=None, **options):
    defined = ops.op(reference)
    defined.kernel("mine", **options)(kernel or reference)
    return defined


def calls_of(function, *args):
    with ops.trace() as calls:
        result = function(*args)
    return result, dict(calls)


def assert_library_op_is_right(op, sample, trains, tests=("test_schema", "test_faketensor")):
    """Return whether the sample has a library op, which must then act as the op does."""
    args, kwargs = checking.moved(sample)
    for tensor in tensors_in((args, kwargs)):
        tensor.requires_grad_(trains and tensor.dtype == torch.float32)
    call, operands = probing.Call.of(op, args, kwargs)
    if not op.choose(args, kwargs, call.state[0], call.trains) or call.trains != trains:
        return False
    assert probing.has_kernel(call)
    if probing.effects_of(call) is None:
        assert op is ops.fused_grad_unscale_clip  # which returns numbers
        return False
    if not any(t.is_floating_point() and t.itemsize == 1 for t in operands):  # opcheck cannot
        torch.library.opcheck(library.defined(call).forward, operands, test_utils=tests)
    want = checking._observe(lambda a, k: op(*a, **k), sample, trains)
    got = checking._observe(lambda a, k: library.call(op, a, k), sample, trains)
    torch.testing.assert_close(got, want, atol=0, rtol=0, equal_nan=True)
    return True


@pytest.mark.parametrize("op", BUILT_IN, ids=lambda op: op.name)
def test_library_ops_keep_their_schemas_and_give_the_kernels_results(op):
    registry.load("cpu")
    samples = list(checking.sample_calls(op, torch.float32))
    for trains in False, True:
        any(assert_library_op_is_right(op, sample, trains) for sample in reversed(samples))


def test_a_kernel_that_the_compiler_cannot_trace_runs_for_every_size():
    def in_numpy(x, rows, factor):
        return None, [torch.from_numpy(np.asfortranarray(x.numpy()[:rows] * factor))]

    scaled = with_kernel(lambda x, rows, factor: (None, [x[:rows] * factor]), in_numpy)
    run = compiled(lambda x, factor: scaled(x, len(x) - 1, factor)[1][0].view(-1), dynamic=True)
    for rows in 4, 6, 9:
        with torch.compiler.set_stance("default" if rows == 4 else "fail_on_recompile"):
            got, calls = calls_of(run, x := torch.randn(rows, 3), 2.5)
        assert torch.equal(got, x[:-1].flatten() * 2.5) and calls == {("<lambda>", "mine"): 1}
    assert torch.equal(run(x, 0.5), x[:-1].flatten() * 0.5)


def test_calls_without_a_kernel_are_traced_and_settings_are_followed():
    def double(x):
        return x * 2

    double = with_kernel(double, when=lambda x: x.dim() == 1)
    run, x = compiled(lambda x: double(x)), torch.ones(3)
    assert calls_of(run, x)[1] == {("double", "mine"): 1}
    assert calls_of(run, x[None])[1] == {}
    with ops.use_backend("reference"):
        assert calls_of(run, x)[1] == {}
    double.kernel("other")(lambda x: x + x)
    assert calls_of(run, x[None])[1] == {("double", "other"): 1}


def test_references_and_predicates_may_read_values():
    def by_largest(x):
        return x / x.max().item()

    op = with_kernel(by_largest, when=lambda x: bool(x.min() > 0))
    run, x = compiled(lambda x: op(x), dynamic=True), torch.tensor([1.0, 4.0])
    got, calls = calls_of(run, x)
    assert torch.equal(got, x / 4) and calls == {("by_largest", "mine"): 1}
    assert calls_of(run, -x)[1] == {("by_largest", "reference"): 1}


@dataclasses.dataclass
class Options:
    factor: int = 2


@pytest.mark.parametrize(
    "reference",
    [
        lambda x, _: x[x > 0],
        lambda x, _: x + 1 if x.sum() > 0 else x - 1,
        lambda x, _: x[1:],
        lambda x, _: x + torch.rand(3).floor(),
        lambda x, options: x * options.factor,
    ],
    ids=["shape", "branch", "view", "random", "object"],
)
def test_a_call_that_no_library_op_can_stand_for_runs_between_graphs(reference):
    op, x = with_kernel(reference), torch.tensor([1.0, -2.0, 3.0])
    other = Options() if "options" in reference.__code__.co_varnames else None
    got, calls = calls_of(compiled(lambda x: op(x * 2, other) + 1, fullgraph=False), x)
    assert torch.equal(got, reference(x * 2, other) + 1) and calls == {("<lambda>", "mine"): 1}


def test_a_kernels_own_backward_pass_survives_the_reuse_of_its_operands_memory():
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, y):
            ctx.y = y
            ctx.save_for_backward(x.t(), out := (x * y).exp())
            return out

        @staticmethod
        def backward(ctx, grad):
            x, out = ctx.saved_tensors
            return grad * out * ctx.y, grad * out * x.t()

    op = with_kernel(lambda x, y: (x * y).exp(), lambda x, y: Exp.apply(x, y), differentiable=True)
    inputs = [torch.randn(2, 3, requires_grad=True) for _ in range(2)]
    want = torch.autograd.grad(op.reference(*inputs).sum(), inputs)
    library_op = library.defined(probing.Call.of(op, inputs, {})[0])
    with torch.no_grad():
        out, ticket = library_op.forward(*(copies := [t.clone() for t in inputs]))
        for tensor in out, *copies:
            tensor.fill_(torch.nan)
        got, calls = calls_of(library_op.backward, ticket, torch.ones(2, 3), *inputs)
    torch.testing.assert_close(got, want)
    assert not calls  # the forward pass did not run again


@pytest.mark.parametrize("copies", [False, True])
def test_tapes_last_as_long_as_the_graph_and_are_replaced_if_lost(copies):
    x, weight = torch.randn(3, 8, requires_grad=True), torch.randn(8, requires_grad=True)
    want = torch.autograd.grad(ops.rms_norm(x, weight, 1e-5).sum(), (x, weight))
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t)
    before = len(backward._tapes)
    with hooks if copies else contextlib.nullcontext():
        loss = compiled(lambda x: ops.rms_norm(x, weight, 1e-5).sum())(x)
    for retained in True, False:
        got = torch.autograd.grad(loss, (x, weight), retain_graph=retained)
        torch.testing.assert_close(got, want)
    assert len(backward._tapes) <= before


def test_bad_values_and_a_wrong_kernel_are_named():
    cache, new = torch.zeros(1, 1, 4, 8), torch.ones(1, 1, 1, 8)
    with pytest.raises(ops.InvalidArgument, match="slots"):
        compiled(lambda slots: ops.write_cache(cache, new, slots))(torch.tensor([[4]]))
    op = with_kernel(lambda x: x + 1, lambda x: x.double() + 1)
    with pytest.raises(RuntimeError, match=r"returned torch\.float64"):
        compiled(lambda x: op(x))(new)


def test_an_exported_program_holds_the_references():
    class Norm(torch.nn.Module):
        def forward(self, x):
            return ops.rms_norm(x, torch.ones(8), 1e-5)

    program = torch.export.export(Norm(), (torch.ones(2, 8),), strict=True)
    assert not any("boostr" in str(node.target) for node in program.graph.nodes)
