"""Finds out, on fake tensors, whether a kernel takes a call and what the call does.

The reference is the op's specification, so nothing has to be declared for the compiler.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from boostr.ops import context, registry
from boostr.ops.arguments import Args, Kwargs
from boostr.ops.compiling import internals
from boostr.ops.registry import Op
from boostr.ops.torch_internals import version_of

_UNKNOWN_SIZE = 64  # stands for a size that depends on a tensor's values


class Layout(NamedTuple):
    """A tensor without its values. Dynamic sizes are those of the call that was traced."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        shape, strides = (tuple(map(_example, sizes)) for sizes in (tensor.shape, tensor.stride()))
        needs_grad = tensor.requires_grad and torch.is_grad_enabled()
        return cls(shape, strides, tensor.dtype, tensor.device, needs_grad)

    @property
    def order(self) -> list[int]:
        """The dimensions from the outermost in memory to the innermost."""
        moved = [dim for dim, size in enumerate(self.shape) if size > 1 and self.strides[dim]]
        ranked = iter(sorted(moved, key=lambda dim: -self.strides[dim]))
        return [next(ranked) if dim in moved else dim for dim in range(len(self.shape))]

    def empty(self, shape: Sequence[int]) -> Tensor:
        """Return a dense tensor of `shape` that is otherwise laid out like this one."""
        return torch.empty_permuted(shape, self.order, dtype=self.dtype, device=self.device)


class Size(NamedTuple):
    """An integer argument that may change from call to call."""

    example: int


class Constant(NamedTuple):
    value: Any
    kind: type  # since 1, 1.0 and True are equal


@dataclass(frozen=True)
class Call:
    """A call to an op, without its operands: the tensors and the dynamic integers."""

    op: Op[..., Any]
    structure: TreeSpec
    leaves: tuple[Layout | Size | Constant, ...]
    state: tuple[str | None, int]  # the requested backend, and the registry's revision

    @classmethod
    def of(cls, op: Op[..., Any], args: Args, kwargs: Kwargs) -> tuple["Call", list[Any]]:
        """Split a traced call into a `Call` and its operands."""
        values, structure = tree_flatten(_plain(op.bind(tuple(args), dict(kwargs))))
        state = context.requested_backend(), registry.revision
        operands = [value for value in values if isinstance(value, Tensor | torch.SymInt)]
        return cls(op, structure, tuple(map(_leaf, values)), state), operands

    @functools.cached_property
    def operands(self) -> list[Layout | Size]:
        return [leaf for leaf in self.leaves if not isinstance(leaf, Constant)]

    @functools.cached_property
    def trains(self) -> bool:
        return any(isinstance(leaf, Layout) and leaf.requires_grad for leaf in self.leaves)

    def arguments(self, operands: Sequence[Any]) -> tuple[Args, Kwargs]:
        given = iter(operands)
        values = [leaf.value if type(leaf) is Constant else next(given) for leaf in self.leaves]
        return tree_unflatten(values, self.structure)  # type: ignore[no-any-return]

    def results(self, function: Callable[..., Any], operands: Sequence[Any]) -> list[Any]:
        """Call the op or its reference, and return the leaves of the result."""
        args, kwargs = self.arguments(operands)
        return tree_flatten(function(*args, **kwargs))[0]


@dataclass(frozen=True)
class Effects:
    """What a call does. Integers are indices of its operands."""

    structure: TreeSpec  # of the result
    results: tuple[Layout | int | None, ...]  # a new tensor, an operand that is returned, or None
    written: frozenset[int]
    differentiated: tuple[int, ...]

    @functools.cached_property
    def outputs(self) -> list[Layout]:
        return [result for result in self.results if isinstance(result, Layout)]

    def outputs_in(self, results: Sequence[Any]) -> list[Any]:
        pairs = zip(results, self.results, strict=True)
        return [result for result, expected in pairs if isinstance(expected, Layout)]


@functools.cache
def has_kernel(call: Call) -> bool:
    """Return whether a kernel may take the call. The op chooses again when the graph runs."""
    with internals.aside_from_the_trace() as mode:
        with mode:
            args, kwargs = call.arguments(_stand_ins(call))
        try:
            with _Aligned(), torch.set_grad_enabled(call.trains):
                return call.op.choose(args, kwargs, call.state[0], call.trains) is not None
        except Exception:  # a predicate reads values, or the arguments are invalid
            return True


@functools.cache
def effects_of(call: Call) -> Effects | None:
    """Return what the call does, or None if no library op can stand for it."""
    with internals.aside_from_the_trace() as mode, mode, torch.set_grad_enabled(call.trains):
        operands = _stand_ins(call)
        tensors = {i: t for i, t in enumerate(operands) if isinstance(t, Tensor)}
        versions = {i: version_of(t) for i, t in tensors.items()}
        args, kwargs = call.arguments(operands)
        try:
            with _NoRandomness():  # type: ignore[no-untyped-call]
                result = call.op.reference(*args, **kwargs)
        except Exception:  # the reference branches on values, or the arguments are invalid
            return None
        # Dynamo takes no other containers from a graph.
        values, structure = tree_flatten(result, lambda value: type(value) not in (list, tuple))
        written = frozenset(i for i, t in tensors.items() if version_of(t) != versions[i])
        indices = {id(t): i for i, t in tensors.items()}
        outputs = [value for value in values if value is not None and id(value) not in indices]
        if not (tensors and all(map(_has_known_shape, outputs))) or (written and call.trains):
            return None
        storages = {id(t.untyped_storage()) for t in tensors.values()}
        if any(id(output.untyped_storage()) in storages for output in outputs):  # a view
            return None
        results = (
            None if v is None else indices[id(v)] if id(v) in indices else Layout.of(v)
            for v in values
        )
        differentiated = sorted(indices[leaf] for leaf in _leaves_of(outputs) if leaf in indices)
        if len(differentiated) < len(_leaves_of(outputs)):  # it trains a tensor of its own
            return None
        return Effects(structure, tuple(results), written, tuple(differentiated))


def _example(size: Any) -> int:
    return _UNKNOWN_SIZE if (example := internals.example_of(size)) is None else example


def _plain(value: Any) -> Any:
    """Replace a graph's immutable lists and dicts, and `torch.Size`, with Python's containers."""
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    return value


def _leaf(value: Any) -> Layout | Size | Constant:
    if isinstance(value, Tensor):
        return Layout.of(value)
    if isinstance(value, torch.SymInt):
        return Size(_example(value))
    value = float(value) if isinstance(value, torch.SymFloat) else value  # the graph guards on it
    return Constant(value, type(value))


def _stand_ins(call: Call) -> list[Any]:
    def stand_in(layout: Layout) -> Tensor:
        shape, strides, dtype, device, requires_grad = layout
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        return tensor.requires_grad_(requires_grad)

    return [leaf.example if isinstance(leaf, Size) else stand_in(leaf) for leaf in call.operands]


def _has_known_shape(value: object) -> bool:
    is_dense = isinstance(value, Tensor) and value.layout is torch.strided
    return is_dense and all(type(size) is int for size in value.shape)  # type: ignore[attr-defined]


def _leaves_of(outputs: list[Tensor]) -> set[int]:
    """Return the ids of the tensors that get a gradient from `outputs`."""
    nodes, seen = [output.grad_fn for output in outputs], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += (earlier for earlier, _ in node.next_functions)
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


class _Aligned(TorchFunctionMode):
    """Gives fake tensors an aligned address, since predicates ask for one."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.data_ptr and internals.is_fake(args[0]):  # a self-test has real ones
            return 4096
        return func(*args, **(kwargs or {}))


class _NoRandomness(internals.TorchDispatchMode):
    """Refuses random draws, since the compiler merges or repeats calls with the same operands."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            names = (argument.name for argument in func._schema.arguments)
            given = dict(zip(names, args, strict=False)) | (kwargs or {})
            # Attention has this tag even without dropout.
            if "attention" not in func.__name__ or given.get("dropout_p"):
                raise RuntimeError("the reference draws random numbers")
        return func(*args, **(kwargs or {}))
