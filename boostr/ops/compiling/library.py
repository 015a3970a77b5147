"""Defines a `torch.library` op for each kind of call that is traced, such as `boostr::linear_1f3c`.

Its arguments are the call's operands. Constants are part of its definition, and its schema says
which tensors it writes. So one mechanism serves every op, whatever its signature.
"""

import functools
import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_unflatten

from boostr.ops import context
from boostr.ops.arguments import Args, Kwargs
from boostr.ops.compiling import backward, internals
from boostr.ops.compiling.probing import Call, Effects, Layout, Size, effects_of
from boostr.ops.registry import Op
from boostr.ops.torch_internals import any_autocast_enabled

_library = torch.library.Library("boostr", "FRAGMENT")
_names: set[str] = set()
# A kernel may wait for the GPU or run on the host, which a CUDA graph cannot record.
_TAGS = torch.Tag.needs_exact_strides, torch.Tag.cudagraph_unsafe
_ALIGNMENT = 16  # bytes; Inductor requires it of an op's outputs


def call(op: Op[..., Any], args: Args, kwargs: Kwargs) -> Any:
    """Call `op` through its library op."""
    traced, operands = Call.of(op, args, kwargs)
    if (effects := effects_of(traced)) is None:
        return op.reference(*args, **kwargs)
    returned = defined(traced).forward(*operands)
    outputs = iter([returned] if isinstance(returned, Tensor) else returned or ())
    results = [
        next(outputs) if isinstance(r, Layout) else None if r is None else operands[r]
        for r in effects.results
    ]
    return tree_unflatten(results, effects.structure)


@functools.cache
def defined(call: Call) -> "LibraryOp":
    effects = effects_of(call)
    assert effects is not None
    return LibraryOp(call, effects)


class LibraryOp:
    """The forward op of one kind of call and, if a gradient is needed, its backward op.

    In training the forward op has one more output, the ticket for its backward pass.
    """

    def __init__(self, call: Call, effects: Effects) -> None:
        self._call, self._effects = call, effects
        self._trains = bool(effects.differentiated)
        name, count = _name_for(call, effects), len(effects.outputs)
        operands = [
            f"{_schema_type(operand, i, i in effects.written)} a{i}"
            for i, operand in enumerate(call.operands)
        ]
        run = self._train if self._trains else self._infer
        self.forward = _define(name, operands, count + self._trains, run, self._fake_outputs)
        if self._trains:
            given = ["Tensor ticket", *(f"Tensor? g{i}" for i in range(count)), *operands]
            wanted = len(effects.differentiated)
            self.backward = _define(
                f"{name}_backward", given, wanted, self._gradients, self._fake_gradients
            )
            torch.library.register_autograd(
                self.forward, self._differentiate, setup_context=self._save, lib=_library
            )

    def _run(self, operands: Sequence[Any]) -> list[Tensor]:
        with _as_traced(self._call.state[0]):
            results = self._call.results(self._call.op, operands)
        outputs = self._effects.outputs_in(results)
        for output, layout in zip(outputs, self._effects.outputs, strict=True):
            if output.dtype != layout.dtype or output.dim() != len(layout.shape):
                raise RuntimeError(
                    f"a kernel of {self._call.op.name} returned {output.dtype} "
                    f"{list(output.shape)} where its reference returns {layout.dtype} "
                    f"{list(layout.shape)}; boostr.ops.check compares the two"
                )
        return outputs

    def _infer(self, *operands: Any) -> list[Tensor]:
        with torch.no_grad():
            return _laid_out(self._run(operands), self._effects.outputs, operands)

    def _train(self, *operands: Any) -> list[Tensor]:
        outputs, tape = backward.record(self._run, operands, self._effects.differentiated)
        return [*_laid_out(outputs, self._effects.outputs, operands), backward.ticket_for(tape)]

    def _gradients(self, ticket: Tensor, *values: Any) -> list[Tensor]:
        count, wanted = len(self._effects.outputs), self._effects.differentiated
        grads, operands = values[:count], values[count:]
        tape = backward.tape_for(ticket, operands)
        tape = tape or backward.record(self._run, operands, wanted)[1]
        layouts: Any = [self._call.operands[i] for i in wanted]
        return _laid_out(tape.gradients(grads, operands), layouts, values)

    def _fake_outputs(self, *operands: Any) -> list[Tensor]:
        tensors = [operand for operand in operands if isinstance(operand, Tensor)]
        layouts = self._effects.outputs
        shapes: list[Any] = [layout.shape for layout in layouts]
        if not self._is_as_probed(operands):  # only the reference knows how its sizes are related
            with torch.no_grad(), internals.reading_values(tensors[0]):
                results = self._call.results(self._call.op.reference, operands)
            shapes = [output.shape for output in self._effects.outputs_in(results)]
        outputs = [layout.empty(shape) for layout, shape in zip(layouts, shapes, strict=True)]
        return [*outputs, backward.blank_ticket()] if self._trains else outputs

    def _is_as_probed(self, operands: Sequence[Any]) -> bool:
        return all(
            isinstance(probed, Layout)
            and all(type(size) is int for size in operand.shape)
            and operand.shape == probed.shape
            for operand, probed in zip(operands, self._call.operands, strict=True)
        )

    def _fake_gradients(self, ticket: Tensor, *values: Any) -> list[Tensor]:
        operands = values[len(self._effects.outputs) :]
        layouts: Any = self._call.operands
        return [layouts[i].empty(operands[i].shape) for i in self._effects.differentiated]

    def _save(self, ctx: Any, inputs: Args, output: Args) -> None:
        ctx.sizes = [None if isinstance(value, Tensor) else value for value in inputs]
        ctx.save_for_backward(output[-1], *(v if isinstance(v, Tensor) else None for v in inputs))
        pairs = zip(output, self._effects.outputs, strict=False)
        ctx.mark_non_differentiable(*(out for out, layout in pairs if not layout.requires_grad))
        ctx.set_materialize_grads(False)

    def _differentiate(self, ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        ticket, *saved = ctx.saved_tensors
        operands = [size if t is None else t for t, size in zip(saved, ctx.sizes, strict=True)]
        found = self.backward(ticket, *grads[:-1], *operands)
        found = [found] if isinstance(found, Tensor) else found
        by_index = dict(zip(self._effects.differentiated, found, strict=True))
        return tuple(by_index.get(i) for i in range(len(operands)))


def _define(
    name: str,
    parameters: list[str],
    outputs: int,
    run: Callable[..., list[Tensor]],
    fake: Callable[..., list[Tensor]],
) -> Any:
    def unlisted(function: Callable[..., list[Tensor]]) -> Callable[..., Any]:
        def returning(*args: Any) -> Any:
            results = function(*args)
            return results[0] if outputs == 1 else tuple(results) or None

        return returning

    schema = f"{name}({', '.join(parameters)}) -> ({', '.join(['Tensor'] * outputs)})"
    _library.define(schema, tags=_TAGS)
    _library.impl(name, unlisted(run), "CompositeExplicitAutograd")
    torch.library.register_fake(f"boostr::{name}", unlisted(fake), lib=_library)
    return getattr(torch.ops.boostr, name).default


def _name_for(call: Call, effects: Effects) -> str:
    """Return a name that is the same in every process, since Inductor's cache is keyed by it."""
    meaning = call.leaves, call.state[0], effects.results, effects.written, effects.differentiated
    digest = hashlib.sha256(repr(meaning).encode()).hexdigest()[:12]
    name = re.sub(r"[^A-Za-z0-9]+", "_", call.op.name).strip("_") or "op"
    name = f"{name}_{digest}"
    while name in _names:  # another op of that name, or the same one with a new kernel
        name += "x"
    _names.add(name)
    return name


def _schema_type(operand: Layout | Size, index: int, written: bool) -> str:
    return "SymInt" if isinstance(operand, Size) else f"Tensor(w{index}!)" if written else "Tensor"


@contextmanager
def _as_traced(backend: str | None) -> Iterator[None]:
    """Restore the settings of the trace, which a recomputation in the backward pass has left."""
    with ExitStack() as stack:
        if backend is not None:
            stack.enter_context(context.use_backend(backend))
        if any_autocast_enabled():  # the graph has already cast the operands
            for device in "cpu", "cuda":
                if torch.is_autocast_enabled(device):
                    stack.enter_context(torch.autocast(device, enabled=False))
        yield


def _laid_out(
    tensors: Sequence[Tensor], layouts: Sequence[Layout], operands: Sequence[Any]
) -> list[Tensor]:
    """Copy the tensors that break the op's promise to return new memory with these strides."""
    taken = {t.untyped_storage().data_ptr() for t in operands if isinstance(t, Tensor)}
    results = []
    for tensor, layout in zip(tensors, layouts, strict=True):
        address = tensor.untyped_storage().data_ptr()
        is_own = not (address in taken or tensor.storage_offset() or address % _ALIGNMENT)
        if not (is_own and tensor.permute(layout.order).is_contiguous()):
            tensor = layout.empty(tensor.shape).copy_(tensor)
        taken.add(address)
        results.append(tensor)
    return results
