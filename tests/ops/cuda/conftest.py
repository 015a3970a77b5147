"""On a GPU these tests use it. Elsewhere the kernels run on CPU tensors, in the interpreter."""

import dataclasses
import sys

import numpy as np
import pytest
import torch

from boostr import ops

# These compare more strictly than the kernels' self-tests do.
STRICT = "test_delta_rule", "test_formats", "test_kernels", "test_models"


@pytest.fixture(autouse=True)
def _cuda_backend(monkeypatch, request):
    if not torch.cuda.is_available():
        speed_up_the_interpreter(monkeypatch)
        if request.path.stem in STRICT:
            monkeypatch.setattr("boostr.ops.cuda.guard.Guarded._self_test", lambda *test: None)
    with ops.use_backend("cuda"), np.errstate(all="ignore"):
        yield


@pytest.fixture
def small_card(monkeypatch):
    """Makes the kernels choose the tiles of a T4, whatever runs them."""
    for name, module in [*sys.modules.items()]:
        for fact, value in ("capability", 75), ("shared_bytes", 64 << 10):
            if name.startswith("boostr.ops.cuda.") and hasattr(module, fact):
                monkeypatch.setattr(module, fact, lambda device, value=value: value)


def speed_up_the_interpreter(monkeypatch):
    """It rebuilds a table and patches the language on every call, and makes unread checks."""
    from triton.runtime import interpreter
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    look_up, known = interpreter._get_np_dtype, {}

    def numpy_dtype(dtype):
        if (name := str(dtype.scalar)) not in known:
            known[name] = look_up(dtype)
        return known[name]

    monkeypatch.setattr(interpreter, "_get_np_dtype", numpy_dtype)

    options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)
    monkeypatch.setattr(interpreter_builder, "options", options)

    run, call, patched = InterpretedFunction.run, InterpretedFunction.__call__, set()

    def launch(kernel, *args, **kwargs):
        patched.clear()
        return run(kernel, *args, **kwargs)

    def helper(function, *args, **kwargs):
        if function.fn.__module__ in patched:
            return function.rewrite()(*args, **kwargs)
        patched.add(function.fn.__module__)
        return call(function, *args, **kwargs)

    monkeypatch.setattr(InterpretedFunction, "run", launch)
    monkeypatch.setattr(InterpretedFunction, "__call__", helper)
