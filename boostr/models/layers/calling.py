"""Calls a layer with the arguments that it takes: `x`, then `step`, then `state`.

Nothing is remembered about a single layer, so any of them can be wrapped or replaced at any time.
"""

import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from boostr.models.state import JointState, State
from boostr.models.step import Step

WITH_STEP, WITH_STATE = 2, 3  # numbers of arguments


class _Signature(NamedTuple):
    arguments: int  # how many it names
    is_open: bool  # whether it has `*args` too


_class_signatures: dict[type, _Signature] = {}


def call(layer: Any, arguments: int, x: Tensor, step: Step, state: State | None) -> Any:
    """Call a layer with as many arguments as `argument_count` gave for it."""
    if arguments == WITH_STATE:
        return layer(x, step, state)
    return layer(x, step) if arguments == WITH_STEP else layer(x)


def checked_hidden(out: object, layer: nn.Module) -> Tensor:
    """Return a layer's output, or raise TypeError unless it can join the residual stream."""
    if isinstance(out, Tensor) and out.dim() == 3:
        return out
    got = f"shape {list(out.shape)}" if isinstance(out, Tensor) else f"a {type(out).__name__}"
    raise TypeError(
        f"a {type(layer).__name__} or its hook returned {got}, but it must return one tensor "
        "[batch, tokens, hidden]. boostr's layers return no tuple, so use `out` and not `out[0]`"
    )


def argument_count(layer: nn.Module) -> int:
    """Return how many of `x`, `step` and `state` a layer takes.

    A `forward` with `*args` is taken to pass them on, so it gets what the layers inside it take.
    """
    kind = type(layer)
    if kind.__module__ == "torch.nn.utils.parametrize":  # that class would keep the layer alive
        kind = kind.__bases__[0]
    if kind not in _class_signatures:
        _class_signatures[kind] = _class_signature(kind)
    count, is_open = _class_signatures[kind]
    if count == WITH_STATE:
        return count
    if (patch := vars(layer).get("forward")) is not None:
        patched = _signature(patch, 0)
        count, is_open = (count, is_open) if patched.is_open else patched
    if is_open:
        for inner in layer._modules.values():
            count = count if inner is None else max(count, argument_count(inner))
    return count


def new_state(layer: nn.Module, batch: int, max_length: int, dtype: torch.dtype) -> State:
    """Return a layer's own state, or else that of the mixer inside it, or else an empty one.

    Raises TypeError for a layer with several mixers and no `new_state`.
    """
    mixers = _mixers(layer, "") if argument_count(layer) == WITH_STATE else {}
    if len(mixers) > 1:
        raise TypeError(
            f"{type(layer).__name__} holds the mixers {', '.join(mixers)}, which cannot share one "
            "state. Give it a method new_state that returns a boostr.models.JointState of theirs, "
            "and pass each mixer its item of state.parts"
        )
    states = (mixer.new_state(batch, max_length, dtype) for mixer in mixers.values())
    return next(states, JointState(()))


def _mixers(layer: nn.Module, path: str) -> dict[str, Any]:
    """Return the outermost modules that have `new_state`, by their paths."""
    if hasattr(layer, "new_state"):
        return {path.removeprefix("."): layer}
    found = (_mixers(inner, f"{path}.{name}") for name, inner in layer.named_children())
    return {path: mixer for mixers in found for path, mixer in mixers.items()}


def _class_signature(kind: type[nn.Module]) -> _Signature:
    if hasattr(kind, "new_state"):
        return _Signature(WITH_STATE, False)
    return _signature(kind.forward, 1)


def _signature(forward: Callable[..., Any], skipped: int) -> _Signature:
    """Read the parameters of `forward` after the first `skipped`, which is `self` in a class."""
    try:
        parameters = list(inspect.signature(forward).parameters.values())
    except ValueError:  # a function written in C
        return _Signature(1, False)
    kinds = Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD
    positional = [parameter for parameter in parameters if parameter.kind in kinds][skipped:]
    names = [parameter.name for parameter in positional]
    required = sum(parameter.default is Parameter.empty for parameter in positional)
    named = 1 if "step" not in names else WITH_STATE if "state" in names else WITH_STEP
    is_open = any(parameter.kind is Parameter.VAR_POSITIONAL for parameter in parameters)
    return _Signature(min(max(required, named), WITH_STATE), is_open)
