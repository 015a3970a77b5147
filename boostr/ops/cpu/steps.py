"""The Python side of the recurrences for a few tokens. It follows the rule in `forward.py`."""

from typing import Any

from torch import Tensor

from boostr.ops import steps
from boostr.ops.autograd import modified
from boostr.ops.cpu.attaching import attach_op, state_fits
from boostr.ops.cpu.forward import ssd_inputs
from boostr.ops.cpu.launch import empty, launch


def attach() -> None:
    attach_op(steps.ssd_steps, _ssd_steps, also=_states_fit)
    attach_op(steps.gated_delta_steps, _delta_steps, also=_states_fit)


def _ssd_steps(*args: Tensor, **options: Any) -> Tensor:
    y, (inputs, scalars) = empty(args[0].shape, args[0].dtype), ssd_inputs(args, options)
    launch("ssd_steps", (y, *inputs, *_states(args[-1], **options)), scalars)
    return y


def _delta_steps(*args: Tensor, **options: Any) -> Tensor:
    y = empty(args[2].shape, args[2].dtype)
    tensors = y, *args[:-1], options["mask"], *_states(args[-1], **options)
    launch("gated_delta_steps", tensors, (options["beta_scale"],))
    return y


def _states(state: Tensor, **options: Any) -> tuple[Tensor | None, ...]:
    old = options["old_state"]
    return modified(state), options["initial_state"], None if old is None else modified(old)


def _states_fit(*args: Tensor, **options: Any) -> bool:
    states = args[-1], options["initial_state"], options["old_state"]
    return all(state is None or state_fits(state) for state in states)
