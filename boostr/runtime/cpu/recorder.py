"""Turns a decode step into a plan. Ops report their own native calls; torch ops are lowered."""

from typing import Any

import torch

from boostr.ops.cpu import isa
from boostr.runtime.cpu import lowering
from boostr.runtime.cpu.tape import NativeStep, Tape
from boostr.runtime.replay import StepFunction, Tensors


def record(step: StepFunction, inputs: Tensors) -> tuple[Tensors, NativeStep | str]:
    choice = isa.chosen()
    if choice.library is None:
        return step(*inputs), choice.reason
    inputs = tuple(tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs)
    tape = _LoweringTape(choice.library)
    outputs = tape.listen(step, inputs)
    if tape.obstacle:
        return outputs, tape.obstacle
    copies = tuple(output.clone() for output in outputs)  # replays overwrite the originals
    try:
        return copies, tape.finish(inputs, outputs)
    except ValueError as error:
        return copies, f"the native library refuses a call ({error})"


class _LoweringTape(Tape):
    def add_torch_op(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        try:
            lowering.lower(self, func, args, kwargs, result)
        except (lowering.Unsupported, ValueError):  # the library refuses a call with ValueError
            self.give_up(f"a layer uses {func} in a way that has no native form")
