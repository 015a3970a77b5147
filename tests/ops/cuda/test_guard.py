"""A kernel that fails on a user's GPU falls back to its reference, with one warning."""

import os
import re
import subprocess
import sys
import warnings

import pytest
import torch

import card
import tiny
from boostr import ops
from boostr.ops.cuda import KernelWarning, launch, norm
from boostr.ops.cuda.guard import Guarded
from boostr.ops.registry import Op
from card import DEVICE


def broken(*args, **kwargs):
    launch.launch(norm._normalize, (1,), args[0], "not its arguments")


def wrong(*args, **kwargs):
    return norm.forward(*args, **kwargs) * 1.1


def wrong_backward(*args, **kwargs):
    return {name: -grad for name, grad in norm.backward(*args, **kwargs).items() if name != "gate"}


def only_at_this_size(function):
    return lambda *args, **kw: (broken if args[0].shape == (3, 50) else function)(*args, **kw)


@pytest.mark.parametrize(
    ("forward", "backward", "cause"),
    [
        (broken, norm.backward, "TypeError: .*missing"),
        (wrong, norm.backward, "a sample, output"),
        (norm.forward, broken, "TypeError: .*missing"),
        (norm.forward, wrong_backward, "a sample, gradient"),
        (only_at_this_size(norm.forward), norm.backward, "TypeError: .*missing"),
        (norm.forward, only_at_this_size(norm.backward), "TypeError: .*missing"),
    ],
)
def test_the_reference_takes_over(forward, backward, cause):
    op = Op(ops.rms_norm.reference, [(torch.randn(2, 9), torch.randn(9), 0.1)])
    Guarded(op, forward, backward)
    x, weight, seed = (torch.randn(shape).to(DEVICE) for shape in ((3, 50), (50,), (3, 50)))
    leaves = x.requires_grad_(), weight.requires_grad_()

    def results(function):
        out = function(x, weight, 1e-5)
        return out, *torch.autograd.grad(out, leaves, seed)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", KernelWarning)
        torch.testing.assert_close(results(op), results(op.reference))
        with ops.trace() as calls:
            torch.testing.assert_close(results(op), results(op.reference))
    assert len(caught) == 1
    assert re.search(f"rms_norm.*{cause}", str(caught[0].message))
    assert calls == {("rms_norm", "reference"): 1}


def test_a_self_test_leaves_the_random_state_and_traces_alone():
    op = Op(ops.rms_norm.reference, lambda: [(torch.randn(2, 9), torch.randn(9), 0.1)])
    kernel, x = Guarded(op, norm.forward, norm.backward), torch.ones(9, device=DEVICE)
    state = torch.get_rng_state()
    with ops.trace() as calls, torch.inference_mode():
        op(x, x, 0.1)
    assert kernel.tested and calls == {("rms_norm", "cuda"): 1}
    assert torch.equal(torch.get_rng_state(), state)


PROGRAM = """
import sys, torch
from boostr import ops
x = torch.ones(4)
ops.swiglu(x, x)
assert "triton" not in sys.modules
{}
with ops.use_backend("cuda"), ops.trace() as calls:
    ops.swiglu(x, x), ops.swiglu(x, x)
print(dict(calls))
"""


@pytest.mark.parametrize(
    ("line", "backend", "warned"),
    [
        ("sys.modules['triton'] = None", "reference", 1),
        ("ops.swiglu.kernel('cuda')(lambda a, b: print('mine'))", "cuda", 0),
    ],
)
def test_the_backend_loads_on_first_use(line, backend, warned):
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM.format(line)],
        cwd=tiny.ROOT,
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert done.stdout == "mine\n" * (2 - 2 * warned) + f"{{('swiglu', '{backend}'): 2}}\n"
    assert done.stderr.count("need the triton package") == warned


def test_the_interpreter_runs_only_when_it_is_asked_for():
    with ops.trace() as calls, ops.use_backend("cpu"):
        ops.swiglu(torch.ones(3), torch.ones(3))
    assert ("swiglu", "cuda") not in calls
    assert card.PRESENT or launch.INTERPRETED
