"""On a GPU these tests use it. Elsewhere the kernels run on CPU tensors, in the interpreter."""

import dataclasses
import sys

import numpy as np
import pytest
import torch

import ptx
from boostr import ops
from boostr.ops.formats import FORMATS

# These compare more strictly than the kernels' self-tests do.
STRICT = "test_delta_rule", "test_formats", "test_kernels", "test_models"


@pytest.fixture(autouse=True)
def _cuda_backend(monkeypatch, request):
    if not torch.cuda.is_available():
        speed_up_the_interpreter(monkeypatch)
        remember_tile_types(monkeypatch)
        interpret_ptx(monkeypatch)
        if request.path.stem in STRICT:
            monkeypatch.setattr("boostr.ops.cuda.guard.Guarded._self_test", lambda *test: None)
    with ops.use_backend("cuda"), np.errstate(all="ignore"):
        yield


@pytest.fixture(autouse=True)
def _no_lasting_fallback(monkeypatch):
    """A kernel that has failed once would leave its op to the reference in every later test."""
    from boostr.ops.cuda.guard import Guarded

    fallen, fall_back = set(), Guarded.fall_back
    monkeypatch.setattr(Guarded, "fall_back", lambda g, *why: fallen.add(g) or fall_back(g, *why))
    yield
    for guard in fallen:
        guard.failed.clear()
        guard.tested.clear()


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


def interpret_ptx(monkeypatch):
    """Make the integer kernels use the instructions that they use on a card."""
    from triton.runtime.interpreter import interpreter_builder

    from boostr.ops.cuda import weights

    monkeypatch.setattr(interpreter_builder, "create_inline_asm", ptx.run)
    monkeypatch.setattr(weights, "_NATIVE", weights._NATIVE | dict.fromkeys(FORMATS, 0))


_tile_types, _tile_fields = {}, {}


def remember_tile_types(monkeypatch):
    """The interpreter builds and checks the same few types and shapes again for each operation."""
    from triton.language import block_type, tensor

    make_type, make_tensor = block_type.__init__, tensor.__init__

    def known_type(self, element_ty, shape):
        if (fields := _tile_types.get(key := (element_ty.name, *shape))) is None:
            make_type(self, element_ty, shape)
            fields = _tile_types[key] = dict(vars(self))
        self.__dict__ = fields

    def known_tensor(self, handle, type):
        if (fields := _tile_fields.get(type.name)) is None:
            make_tensor(self, None, type)
            fields = _tile_fields[type.name] = dict(vars(self))
        self.__dict__ = {**fields, "handle": handle}

    monkeypatch.setattr(block_type, "__init__", known_type)
    monkeypatch.setattr(tensor, "__init__", known_tensor)
