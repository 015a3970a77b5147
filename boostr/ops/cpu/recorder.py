"""Watches one decode step run, and turns it into a plan.

Ops report their own native calls. The torch ops between them are seen by a dispatch mode, and
lowered. On meeting anything else the step simply finishes, and gets no plan.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from boostr.interrupts import interrupt_deferred
from boostr.ops import context
from boostr.ops.cpu import isa, lowering
from boostr.ops.cpu.tape import Plan, Tape
from boostr.ops.replay import StepFunction, Tensors

# These take a tensor's values into Python without passing the dispatcher.
_ESCAPES = frozenset(
    getattr(Tensor, name)
    for name in (
        *("tolist", "numpy", "data_ptr", "storage", "untyped_storage", "apply_", "map_"),
        *("__array__", "__dlpack__", "__repr__", "__format__", "__reduce_ex__"),
    )
)


def record(step: StepFunction, inputs: Tensors) -> tuple[Tensors, Plan | str]:
    choice = isa.chosen()
    if choice.library is None:
        return step(*inputs), choice.reason
    inputs = tuple(tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs)
    tape = Tape(choice.library)
    # Torch pushes and pops modes in Python, around every op. An exception between two of those
    # lines would leave the thread's stack of modes wrong for good.
    with interrupt_deferred(), _EscapeGuard(tape), _Lowering(tape):
        token = context.recording.set(tape)
        try:
            outputs = step(*inputs)
        finally:
            context.recording.reset(token)
    if tape.obstacle:
        return outputs, tape.obstacle
    copies = tuple(output.clone() for output in outputs)  # replays overwrite the originals
    try:
        return copies, tape.finish(inputs, outputs)
    except ValueError as error:
        return copies, f"the native library refuses a call ({error})"


class _EscapeGuard(TorchFunctionMode):
    def __init__(self, tape: Tape) -> None:
        self._tape = tape

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _ESCAPES:
            self._tape.give_up(f"a layer reads a tensor in Python, with {func.__name__}")
        return func(*args, **(kwargs or {}))


class _Lowering(TorchDispatchMode):
    def __init__(self, tape: Tape) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tape = tape

    # The base class also sets process-wide flags here, which concurrent recordings would garble.
    def __enter__(self) -> None:
        torch._C._push_on_torch_dispatch_stack(self)

    def __exit__(self, *error: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # else torch imports its compiler here, which takes over a second

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tape, kwargs = self._tape, kwargs or {}
        if tape.obstacle:
            return func(*args, **kwargs)
        if torch.is_inference_mode_enabled():  # which hands over reshape, to and linear whole
            with self:
                result = func.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        result = func(*args, **kwargs)
        if func is torch.ops.aten._local_scalar_dense.default:
            tape.give_up("a layer reads a tensor in Python, with item, bool, int or float")
        elif foreign := [kind for kind in types if kind not in (Tensor, nn.Parameter)]:
            tape.give_up(f"a layer uses the tensor subclass {foreign[0].__name__}")
        elif not lowering.is_view(func):
            try:
                with torch._C.DisableTorchFunction():
                    lowering.lower(tape, func, args, kwargs, result)
            except lowering.Unsupported:
                tape.give_up(f"a layer uses {func} in a way that has no native form")
        return result
