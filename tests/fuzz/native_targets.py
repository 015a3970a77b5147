"""Each sends the native library a call that is nearly right. It must refuse it, or stay in bounds.

Only a build with the sanitizers shows the latter: every tensor here ends where its memory does.
"""

import contextlib
import dataclasses
import functools
import math
import struct
from unittest import mock

import torch

from boostr import ops
from boostr.ops import checking, registry
from boostr.ops.cpu import isa
from boostr.ops.cpu.library import DTYPES, NativeCalls
from boostr.quant import blocks
from boostr.quant.weights import give_memory, new_weight
from fuzz.mutations import Choices

_SIZES = [1, 2, 3, 4, 7, 8, 15, 16, 17, 31, 32, 33, 47, 48, 49, 64, 65, 97, 128, 129, 257, 513]
_VAST = [2**11, 2**15, 2**21, 2**22, 2**31, 2**32 + 1, 2**40, 2**44]
_SCALARS = [0, 1, 2, -1, 0.5, 1.5, 3, 16, 32, 48, 2**31, 2**63, -1e300, 1e300, math.inf, math.nan]
_IDS = [0, 1, -1, 2, -100, 7, 64, 2**31 - 1, -(2**31), 2**32, 2**63 - 1, -(2**63)]
_FLOATS = [0, math.nan, math.inf, -math.inf, 1e38, -1e38, 1e-42, -1, 1, 2]
_MOST_ELEMENTS = 1 << 17


@dataclasses.dataclass(frozen=True)
class _Argument:
    values: torch.Tensor  # flat, and repeated to fill it
    shape: tuple
    layout: str = "dense"

    def made(self):
        strides, step = [], 2 if self.layout == "gaps" else 1
        for size in self.shape if self.layout == "transposed" else self.shape[::-1]:
            strides.append(step)
            step = step * size + (self.layout == "padded")
        strides = strides if self.layout == "transposed" else strides[::-1]
        if self.layout == "broadcast":
            strides[0] = 0
        extent = 1 + sum((size - 1) * step for size, step in zip(self.shape, strides, strict=True))
        memory = self.values.repeat(-(-extent // len(self.values)))[:extent].clone()
        return memory.as_strided(self.shape, strides)


def native_call(data):
    choices, library = Choices(data), isa.chosen().library
    kernel, arguments, scalars = _changed_call(choices, _SIZES)
    if all(math.prod(a.shape) <= _MOST_ELEMENTS for a in arguments if a):
        tensors = [argument and argument.made() for argument in arguments]
        with _refusable(), mock.patch("torch.get_num_threads", lambda: 1 + choices.below(3)):
            library.run(library.encode(kernel, tensors, scalars))


def native_plan(data):
    """Any words at all, since a plan that is not run follows no address."""
    choices, library, words = Choices(data), isa.chosen().library, []
    for _ in choices.few():
        kernel, arguments, scalars = _changed_call(choices, _VAST)
        words += library._numbers[kernel], len(arguments), len(scalars)
        for argument in arguments:
            words += _words(argument, 4096 * (1 + choices.below(16))) if argument else [0]
        words += struct.unpack(f"{len(scalars)}q", struct.pack(f"{len(scalars)}d", *scalars))
    for _ in range(choices.among([0, 0, 1, 2])):
        words[choices.below(len(words))] = choices.among([*_IDS, *_VAST, 2**63 - 8, -8])
    temporaries = [
        (4096 * n, 4096 * n + choices.among(_SIZES) * 8) for n in range(1, choices.below(6))
    ]
    with _refusable():
        plan = NativeCalls(library, struct.pack(f"{len(words)}q", *words), temporaries)
        assert plan.barriers < 5


TARGETS = [native_call, native_plan]


def _changed_call(choices, sizes):
    kernel = choices.among(calls := good_calls())
    arguments, scalars = map(list, choices.among(calls[kernel]))
    for _ in choices.few():
        own = arguments[at := choices.below(len(arguments))]
        way = choices.below(12)
        if way == 0 and scalars:
            scalars[choices.below(len(scalars))] = choices.among(_SCALARS)
        elif way == 1 or own is None:
            arguments[at] = choices.among([None, *arguments])
        elif way < 7:  # in every tensor, so that the shapes may still agree
            old, new = choices.among(own.shape), choices.among(sizes)
            arguments = [
                a and dataclasses.replace(a, shape=tuple(new if n == old else n for n in a.shape))
                for a in arguments
            ]
        else:
            arguments[at] = dataclasses.replace(own, **_change(choices, own, sizes))
    return kernel, arguments, scalars


def _change(choices, own, sizes):
    match choices.below(5):
        case 0:
            at, size = choices.below(len(own.shape)), choices.among(sizes)
            return {"shape": (*own.shape[:at], size, *own.shape[at + 1 :])}
        case 1:
            return {"values": own.values.to(choices.among(DTYPES))}
        case 2:
            return {"layout": choices.among(["gaps", "padded", "transposed", "broadcast"])}
    odd = _FLOATS if own.values.is_floating_point() else _IDS
    wide = torch.float64 if odd is _FLOATS else torch.int64
    values = torch.tensor([choices.among(odd) for _ in choices.few()], dtype=wide)
    return {"values": torch.cat([values.to(own.values.dtype), own.values[: choices.below(8)]])}


def _words(argument, address):
    shape = argument.shape
    strides = [min(math.prod(shape[d + 1 :]), 2**62) for d in range(len(shape))]
    return [len(shape), DTYPES[argument.values.dtype], address, *shape, *strides]


@functools.cache
def good_calls():
    """By kernel: those that the ops' own samples lead to, forward and backward."""
    library, calls = isa.chosen().library, {}
    encode = library.encode

    def record(kernel, tensors, scalars):
        arguments = [
            None if t is None else _Argument(t.detach().flatten()[:4096].clone(), tuple(t.shape))
            for t in tensors
        ]
        calls.setdefault(kernel, []).append((arguments, list(scalars)))
        return encode(kernel, tensors, scalars)

    with mock.patch.object(library, "encode", record), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        with ops.use_backend("cpu"):
            _run_samples()
        for scheme in blocks.SCHEMES.values():
            give_memory(
                [weight := new_weight((20, 512), scheme)], torch.float32, torch.device("cpu")
            )
            blocks.write_blocks(weight, slice(0, 20), blocks.read_blocks(weight, slice(0, 20)))
        record("read_streams", (torch.arange(2), torch.arange(240).view(2, 3, 40)), (8, True))
    row = _Argument(torch.linspace(-2, 2, 9), (3, 19))
    return {name: calls.get(name, [([row] * 3, [])]) for name in library._numbers}  # elementwise


def _run_samples():
    registry.load("cpu")
    for op in registry.all_ops.values():
        kernels = [kernel for kernel in op.kernels if kernel.backend == "cpu"]
        for call in checking.sample_calls(op, torch.float32) if kernels else ():
            for kernel in kernels:
                if kernel.applies(*call):
                    checking._observe(kernel.run, checking.moved(call), kernel.differentiable)


@contextlib.contextmanager
def _refusable():
    try:
        yield
    except ValueError as error:
        assert str(error).isascii() and str(error).isprintable()
