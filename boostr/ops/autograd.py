"""Connects the kernels of every backend to autograd.

A norm or a gated activation saves its inputs anyway, and running it again costs a few thousandths
of a step. So the projection after it recomputes that output instead of saving it, which spares a
third of a Llama block's memory.
"""

import functools
import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from boostr.ops import context
from boostr.ops.arguments import Args, Kwargs, tensors_in
from boostr.ops.registry import Op
from boostr.ops.torch_internals import version_of

Gradients = tuple[Tensor | None, ...]
NamedGradients = dict[str, Tensor | None]

_recomputable = WeakTensorKeyDictionary()  # output -> (function, inputs, versions of them all)


@dataclass(eq=False)
class Differentiable:
    """Joins a forward and a backward kernel into a function that saves only its inputs.

    `forward` takes the op's arguments. `backward` takes the outputs' gradients, the names of the
    arguments that need a gradient, and the op's arguments. It returns gradients by name.
    """

    op: Op[..., Any]
    forward: Callable[..., Any]
    backward: Callable[..., NamedGradients]
    recomputable: bool = False  # whether a later projection may recompute the output
    copied: Collection[str] = ()  # keywords that the caller may overwrite before the backward pass
    # If set, the first argument is saved only for these gradients, and is otherwise a meta tensor.
    first_needed_for: Collection[str] | None = None
    materialize_grads: bool = True  # whether an unused output's gradient is zeros, rather than None

    def __post_init__(self) -> None:
        self._parameters = tuple(inspect.signature(self.op.reference).parameters)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        kwargs |= {name: kwargs[name].clone() for name in self.copied if kwargs[name] is not None}
        names = *self._parameters[: len(args)], *kwargs
        out = _SavesInputs.apply(self, names, len(args), *args, *kwargs.values())  # type: ignore[no-untyped-call]
        if self.recomputable:
            inputs = tensors_in(args)  # such ops take their tensors first
            others = dict(zip(names[len(inputs) :], args[len(inputs) :], strict=False)) | kwargs
            recompute = functools.partial(self.forward, **others)
            _recomputable[out] = recompute, inputs, list(map(version_of, (out, *inputs)))
        return out


def recomputation_of(x: Tensor) -> tuple[Callable[..., Tensor], list[Tensor]]:
    """Return a function and inputs that give `x`. If none is known, that is the identity and x."""
    base = x._base if x._base is not None and x not in _recomputable else x  # x may merge heads
    function, inputs, versions = _recomputable.get(base) or (None, [], None)
    if function is None or versions != list(map(version_of, (x, *inputs))):
        return _identity, [x]
    if base is x:
        return function, inputs
    layout = x.shape, x.stride(), x.storage_offset() - base.storage_offset()

    def view(*inputs: Tensor) -> Tensor:
        whole: Tensor = function(*inputs)
        return whole.as_strided(*layout[:2], whole.storage_offset() + layout[2])

    return view, inputs


def first_order(backward: Callable[..., Gradients]) -> Callable[..., Gradients]:
    """Refuse to be differentiated. `once_differentiable` silently drops most second-order terms."""

    @functools.wraps(backward)
    def checked(*args: Any) -> Gradients:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "the kernels' gradients cannot be differentiated again; for create_graph=True, "
                'run the forward pass under boostr.ops.use_backend("reference")'
            )
        return backward(*args)

    return checked


def modified(tensor: Tensor) -> Tensor:
    """Tell autograd and any recording that a kernel writes `tensor` in place, and return it."""
    torch.autograd.graph.increment_version(tensor)
    if (tape := context.recording.get()) is not None:
        tape.add_write(tensor)
    return tensor


class _SavesInputs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernel: Differentiable, names: tuple[str, ...], positional: int, *values: Any
    ) -> Any:
        ctx.kernel, ctx.names, ctx.positional = kernel, names, positional
        ctx.needs = [n for n, needed in zip(names, ctx.needs_input_grad[3:], strict=True) if needed]
        ctx.constants = [None if isinstance(value, Tensor) else value for value in values[1:]]
        if kernel.first_needed_for is None:
            ctx.make_first, inputs = _identity, [values[0]]
        elif any(name in ctx.needs for name in kernel.first_needed_for):
            ctx.make_first, inputs = recomputation_of(values[0])
        else:
            ctx.make_first = functools.partial(torch.empty, values[0].shape, device="meta")
            inputs = []
        ctx.save_for_backward(*(v if isinstance(v, Tensor) else None for v in values[1:]), *inputs)
        ctx.set_materialize_grads(kernel.materialize_grads)
        args, kwargs = _split(ctx, values)
        return kernel.forward(*args, **kwargs)

    @staticmethod
    @first_order
    def backward(ctx: Any, *grads: Tensor) -> Gradients:
        saved, constants = ctx.saved_tensors, ctx.constants
        others = (c if t is None else t for t, c in zip(saved, constants, strict=False))
        args, kwargs = _split(ctx, (ctx.make_first(*saved[len(constants) :]), *others))
        found = ctx.kernel.backward(*grads, ctx.needs, *args, **kwargs)
        return None, None, None, *(found.get(n) if n in ctx.needs else None for n in ctx.names)


def _identity(x: Tensor) -> Tensor:
    return x


def _split(ctx: Any, values: Args) -> tuple[Args, Kwargs]:
    count = ctx.positional
    return values[:count], dict(zip(ctx.names[count:], values[count:], strict=True))
