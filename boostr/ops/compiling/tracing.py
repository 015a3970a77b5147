"""What Dynamo traces in place of an op, and the choice of how each call enters the graph."""

from typing import Any

import torch
from torch import Tensor, nn

from boostr.ops import context, registry
from boostr.ops.arguments import Args, Kwargs, tensors_in
from boostr.ops.compiling import internals, library, ops_by_key, probing
from boostr.ops.registry import Op

# A call is traced through its reference, becomes a library op, or runs between two graphs.
_REFERENCE, _LIBRARY_OP, _GRAPH_BREAK = range(3)
_CONSTANTS = bool, int, float, str, torch.dtype, torch.device, torch.SymInt, torch.SymFloat


def call(op: Op[..., Any], args: Args, kwargs: Kwargs) -> Any:
    values = [*args, *kwargs.values()]
    tensors = tensors_in(values)
    if any(type(tensor) is not Tensor and type(tensor) is not nn.Parameter for tensor in tensors):
        return op.reference(*args, **kwargs)
    if _fits_in_graph(values):
        way = _way_for(op.graph_key, tensors, args, kwargs).shape[0]
    else:
        way = _way_for(op.graph_key, tensors, None, None).shape[0]
    if way == _LIBRARY_OP:
        return _library_call(op.graph_key, args, kwargs)
    if way == _GRAPH_BREAK:
        return _between_graphs(op, args, kwargs)
    return op.reference(*args, **kwargs)


def dispatch_state() -> tuple[str | None, int]:
    """Return what the choice of a kernel depends on, other than the call's arguments."""
    return context.requested_backend(), registry.revision


def _fits_in_graph(value: Any) -> bool:
    if type(value) is dict:
        return _fits_in_graph([*value, *value.values()])
    if type(value) in (list, tuple, torch.Size):
        return all(_fits_in_graph(item) for item in value)
    return value is None or isinstance(value, Tensor) or type(value) in _CONSTANTS


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _way_for(key: str, tensors: list[Tensor], args: Args | None, kwargs: Kwargs | None) -> Tensor:
    """Choose how a call enters the graph. `args` is None if a graph cannot hold them.

    Dynamo runs this as plain Python on fake tensors, and accepts only a tensor as the result. So
    the answer is the length of an unused tensor, which the compiler then removes.
    """
    way = _choose(ops_by_key[key], tensors, args, kwargs) if internals.is_tracing() else 0
    return torch.empty(way, device="cpu")


def _choose(
    op: Op[..., Any], tensors: list[Tensor], args: Args | None, kwargs: Kwargs | None
) -> int:
    requested = context.requested_backend()
    registry.load(requested or ("cuda" if tensors and tensors[0].is_cuda else "cpu"))
    internals.guard_on(dispatch_state)
    if not any(requested in (None, kernel.backend) for kernel in op.kernels):
        return _REFERENCE
    if internals.is_transformed():
        return _REFERENCE
    if args is not None and kwargs is not None:
        call = probing.Call.of(op, args, kwargs)[0]
        if not probing.has_kernel(call):
            return _REFERENCE
        if probing.effects_of(call) is not None:
            return _LIBRARY_OP
    return _GRAPH_BREAK if internals.allows_graph_breaks() else _REFERENCE


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _library_call(key: str, args: Args, kwargs: Kwargs) -> Any:
    op = ops_by_key[key]
    if not internals.is_tracing():  # backend="eager" runs Dynamo's graph as it is
        return op(*args, **kwargs)
    return library.call(op, args, kwargs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _between_graphs(op: Op[..., Any], args: Args, kwargs: Kwargs) -> Any:
    return op(*args, **kwargs)
