"""Keeps a kernel's own backward pass between the compiled forward and backward graphs.

The forward op runs the kernel under autograd, as an eager call does, and keeps that small graph
here as a tape. Only tensors can pass between the compiled graphs, so it returns a ticket for it.

The compiler owns the op's operands and outputs. It reuses their memory, and may recompute them in
the backward graph. So a tape holds neither: the backward op receives the operands again.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks

from boostr.ops.compiling.internals import autograd_restored

_tapes: dict[int, "Tape"] = {}
_numbers = itertools.count()


@dataclass(eq=False)
class Tape:
    leaves: dict[int, Tensor]  # what the kernel got for each tensor operand, now emptied
    strides: list[list[int]]  # of the operands, which saved views of them rely on
    wanted: Sequence[int]
    roots: list[GradientEdge | None]  # one for each output

    def gradients(self, grads: Sequence[Tensor | None], operands: Sequence[Any]) -> list[Tensor]:
        pairs = [
            (root, grad)
            for root, grad in zip(self.roots, grads, strict=True)
            if root is not None and grad is not None
        ]
        found: Sequence[Tensor | None] = [None] * len(self.wanted)
        if pairs:
            with autograd_restored():
                for index, leaf in self.leaves.items():
                    leaf.data = operands[index]
                roots, seeds = zip(*pairs, strict=True)
                inputs = [self.leaves[index] for index in self.wanted]
                # The ticket decides how long the graph lives.
                found = torch.autograd.grad(
                    roots, inputs, seeds, retain_graph=True, allow_unused=True
                )
                self.release()
        return [
            torch.zeros_like(operands[index]) if gradient is None else gradient
            for index, gradient in zip(self.wanted, found, strict=True)
        ]

    def release(self) -> None:
        for leaf in self.leaves.values():
            leaf.data = leaf.new_empty(0)


class _Saved:
    """A tensor that the kernel saved. For an operand or a view of one, only its place is kept."""

    def __init__(self, tensor: Tensor, leaves: dict[int, Tensor]) -> None:
        base = tensor if tensor._base is None else tensor._base
        self.is_operand = tensor.dtype == base.dtype and any(base is t for t in leaves.values())
        self.tensor = base if self.is_operand else tensor.detach()
        offset = tensor.storage_offset() - base.storage_offset()
        self._place = tensor.shape, tensor.stride(), offset

    def unpack(self) -> Tensor:
        if not self.is_operand:
            return self.tensor
        shape, strides, offset = self._place
        return self.tensor.detach().as_strided(
            shape, strides, self.tensor.storage_offset() + offset
        )


def record(
    run: Callable[[Sequence[Any]], list[Tensor]], operands: Sequence[Any], wanted: Sequence[int]
) -> tuple[list[Tensor], Tape]:
    """Return `run(operands)`, and a tape that gives the gradients of the operands `wanted`."""
    saved: list[_Saved] = []

    def pack(tensor: Tensor) -> _Saved:
        saved.append(_Saved(tensor, leaves))
        return saved[-1]

    with autograd_restored():
        # `data` has its own version counter, which the compiler's reuse of memory leaves alone.
        leaves = {i: t.data for i, t in enumerate(operands) if isinstance(t, Tensor)}
        for index in wanted:
            leaves[index].requires_grad_()
        with torch.enable_grad(), saved_tensors_hooks(pack, _Saved.unpack):
            outputs = run([leaves.get(i, operand) for i, operand in enumerate(operands)])
            roots = [get_gradient_edge(out) if out.requires_grad else None for out in outputs]
        outputs = [output.detach() for output in outputs]
    borrowed = {t.untyped_storage().data_ptr() for t in (*leaves.values(), *outputs)}
    for item in saved:
        if not item.is_operand and item.tensor.untyped_storage().data_ptr() in borrowed:
            item.tensor = item.tensor.clone()
    tape = Tape(leaves, _strides(operands), wanted, roots)
    tape.release()
    return outputs, tape


def blank_ticket() -> Tensor:
    return torch.empty((), dtype=torch.int64, device="cpu")


def ticket_for(tape: Tape) -> Tensor:
    """Return a tensor that holds the tape's number. The tape is dropped when that is freed."""
    number = next(_numbers)
    _tapes[number] = tape
    ticket = blank_ticket().fill_(number)
    weakref.finalize(ticket.untyped_storage(), _tapes.pop, number).atexit = False
    return ticket


def tape_for(ticket: Tensor, operands: Sequence[Any]) -> Tape | None:
    """Return the ticket's tape, or None if the forward pass has to run again.

    That happens when saved tensors were replaced by copies, as `save_on_cpu` does.
    """
    tape = _tapes.get(int(ticket))
    return tape if tape is not None and tape.strides == _strides(operands) else None


def _strides(operands: Sequence[Any]) -> list[list[int]]:
    return [
        [stride for size, stride in zip(t.shape, t.stride(), strict=True) if size > 1]
        for t in operands
        if isinstance(t, Tensor)
    ]
