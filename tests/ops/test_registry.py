import copy
import threading

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from boostr import ops
from boostr.ops import context, registry


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(context, "known_backends", set(context.known_backends))
    monkeypatch.setattr(ops.rms_norm, "kernels", list(ops.rms_norm.kernels))
    before = dict(registry.all_ops)
    yield
    registry.all_ops.clear()
    registry.all_ops.update(before)


@pytest.fixture
def double():
    @ops.op(samples=lambda: [(torch.randn(3, 5),), ops.Sample(torch.randn(2), offset=1.0)])
    def double(x, *, offset=0.0):
        return x * 2 + offset

    return double


def backend_of(call):
    with ops.trace() as calls:
        call()
    [(_, backend)] = calls
    return backend


def norm(x=None, weight=None):
    return ops.rms_norm(
        torch.ones(2, 4) if x is None else x, torch.ones(4) if weight is None else weight, 1e-6
    )


def test_the_latest_kernel_that_applies_wins(double):
    double.kernel("first")(lambda x: x + x)
    double.kernel("second", when=lambda x, *_: x.dim() == 2)(lambda x: x + x)
    assert backend_of(lambda: double(torch.ones(2, 2))) == "second"
    assert backend_of(lambda: double(x=torch.ones(2))) == "first"


def test_a_kernel_is_skipped_for_a_keyword_that_it_does_not_take(double):
    double.kernel("mine")(lambda x: x + x)
    assert backend_of(lambda: double(torch.ones(2), offset=0.0)) == "mine"
    assert double(torch.ones(1), offset=3.0).item() == 5


def test_a_kernel_that_cannot_take_the_arguments_is_refused(double):
    with pytest.raises(TypeError, match="double"):
        double.kernel("mine")(lambda x, y: x)


def test_use_backend_nests_and_falls_back_to_the_reference(double):
    double.kernel("mine")(lambda x: x + x)
    assert backend_of(norm) == "cpu"
    with ops.use_backend("mine"):
        assert backend_of(norm) == "reference"
        with ops.use_backend("cpu"):
            assert backend_of(norm) == "cpu"
        assert backend_of(lambda: double(torch.ones(1))) == "mine"


def test_the_environment_sets_the_default_backend(monkeypatch):
    monkeypatch.setenv("BOOSTR_BACKEND", "reference")
    assert backend_of(norm) == "reference"
    with ops.use_backend("cpu"):
        assert backend_of(norm) == "cpu"
    monkeypatch.setenv("BOOSTR_BACKEND", "refrence")
    with pytest.raises(ValueError, match="BOOSTR_BACKEND 'refrence'"):
        norm()


def test_backends_and_traces_belong_to_their_thread():
    seen = []
    with ops.use_backend("reference"), ops.trace() as outer:
        thread = threading.Thread(target=lambda: seen.append(backend_of(norm)))
        thread.start()
        thread.join()
        seen.append(backend_of(norm))
    assert seen == ["cpu", "reference"]
    assert outer == {("rms_norm", "reference"): 1}


def test_a_kernel_without_a_backward_is_skipped_when_a_gradient_is_needed():
    weight = torch.ones(4, requires_grad=True)
    ops.rms_norm.kernel("mine")(ops.rms_norm.reference)
    assert backend_of(lambda: norm(weight=weight)) == "cpu"
    with ops.use_backend("mine"):
        assert backend_of(lambda: norm(weight=weight)) == "reference"
    with torch.no_grad():
        assert backend_of(lambda: norm(weight=weight)) == "mine"


def test_a_backward_pass_uses_the_backend_of_its_forward(double):
    class Doubling(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x + x)
        backward = staticmethod(lambda ctx, grad: double(grad))

    double.kernel("mine", differentiable=True)(lambda x: Doubling.apply(x).view_as(x))
    double.kernel("later")(lambda x: x + x)
    with ops.use_backend("mine"):
        y = double(torch.ones(3, requires_grad=True)).sum()
    with ops.use_backend("reference"):
        assert backend_of(y.backward) == "mine"


def test_autocast_is_applied_before_any_backend(backend):
    x, weight = torch.randn(3, 8), torch.randn(5, 8)
    with torch.autocast("cpu", torch.bfloat16):
        assert backend_of(lambda: ops.linear(x, weight)) == backend
        assert ops.linear(x, weight).dtype == torch.bfloat16
        assert norm().dtype == torch.float32


def test_whatever_intercepts_torch_gets_the_references():
    class Subclass(torch.Tensor):
        pass

    assert backend_of(lambda: norm(torch.ones(2, 4).as_subclass(Subclass))) == "reference"
    assert backend_of(lambda: torch.vmap(norm)(torch.ones(2, 4))) == "reference"
    with FlopCounterMode(display=False) as counter:
        ops.linear(torch.ones(3, 8), torch.ones(5, 8))
    assert counter.get_total_flops() == 2 * 3 * 8 * 5


def test_compiled_code_keeps_the_kernels():
    compiled = torch.compile(norm, backend="eager", fullgraph=True)
    assert backend_of(lambda: compiled(torch.ones(2, 4))) == backend_of(norm)


def test_a_copied_op_is_the_same_op():
    assert copy.deepcopy(ops.linear) is ops.linear


def test_check_passes_a_right_kernel_and_leaves_the_random_state():
    ops.rms_norm.kernel("mine", differentiable=True)(ops.rms_norm.reference)
    state = torch.get_rng_state()
    ops.check("mine")
    assert torch.equal(state, torch.get_rng_state())


def test_a_references_own_rounding_does_not_count_against_a_kernel():
    @ops.op(samples=lambda: [(torch.zeros(64),)])
    def same(x):
        return (x * 2**20 + x) - x * 2**20

    x = torch.zeros(64, requires_grad=True)
    seed = torch.randn(64).bfloat16().float()
    assert not torch.allclose(*torch.autograd.grad(same.reference(x), x, seed), seed, rtol=1e-4)
    same.kernel("mine", differentiable=True)(lambda x: x.clone())
    ops.check("mine")


def test_check_takes_a_reference_that_runs_only_in_fp32():
    @ops.op(samples=lambda: [(torch.randn(3, 3),)])
    def same(x):
        return x @ torch.eye(3)

    same.kernel("mine", differentiable=True)(lambda x: 2 * x.detach() - x)
    with pytest.raises(AssertionError, match="gradient of input 0"):
        ops.check("mine")


@pytest.mark.parametrize(
    ("kernel", "options", "fault"),
    [
        (lambda x: x * 2.01, {}, "output"),
        (lambda x: (x * 2).double(), {}, "dtype"),
        (lambda x: x.mul_(2), {}, "input 0 after the call"),
        (lambda x: x + x.detach(), {"differentiable": True}, "gradient of input 0"),
        (lambda x: x + x, {"when": lambda x: False}, "applies to no sample"),
    ],
)
def test_check_finds_a_wrong_kernel(double, kernel, options, fault):
    double.kernel("mine", **options)(kernel)
    with pytest.raises(AssertionError, match=fault):
        ops.check("mine")


def test_an_unknown_backend_is_an_error():
    with pytest.raises(ValueError, match="nobody"):
        ops.check("nobody")
    with pytest.raises(ValueError, match="nobody"), ops.use_backend("nobody"):
        pass


def test_tensors_in_dicts_and_open_keywords_are_seen():
    @ops.op(samples=[({"x": torch.ones(2)},)])
    def scaled(inputs, **options):
        return {"y": inputs["x"] * options.get("by", 2)}

    scaled.kernel("mine")(lambda inputs: {"y": inputs["x"].detach() * 3})
    with pytest.raises(AssertionError, match="'y'"):
        ops.check("mine")
    assert scaled({"x": torch.ones(1, requires_grad=True)})["y"].requires_grad
    assert scaled({"x": torch.ones(1)}, by=7)["y"].item() == 7


def test_a_builtin_can_be_a_kernel():
    relu = ops.op(lambda x: x.clamp(min=0))
    relu.kernel("mine")(torch.relu)
    assert backend_of(lambda: relu(torch.ones(1))) == "mine"
