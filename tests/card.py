"""What the CUDA tests share. Without a GPU, DEVICE is the CPU, and the kernels are interpreted."""

import copy

import pytest
import torch

from boostr import ops
from boostr.ops import checking, registry

pytest.importorskip("triton")
registry.load("cuda")

PRESENT = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if PRESENT else "cpu")
DTYPES = checking.DTYPES if PRESENT else (torch.float32, torch.float16)
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def assert_like_reference(op, *args, trains=False, **kwargs):
    """Outputs, inputs afterwards and, if it `trains`, gradients."""

    def run(args, kwargs):
        with ops.trace() as calls:
            result = op(*args, **kwargs)
        assert calls[op.name, "cuda"] == 1
        return result

    checking.compare(op, run, op.bind(args, kwargs), DEVICE, trains, op.name)


def copy_of(model):
    return copy.deepcopy(model).to(DEVICE)


def on_card(values):
    return checking.moved(values, DEVICE)


def relative_error(got, want):
    got, want = got.detach().double().cpu(), want.detach().double().cpu()
    return float((got - want).norm() / want.norm())
