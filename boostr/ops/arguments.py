"""Argument checks, which run before a backend is chosen, and small helpers for arguments."""

from collections.abc import Callable, Collection, Iterable
from contextvars import ContextVar
from numbers import Real
from typing import Any

import torch
from torch import Tensor

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_SCALARS = frozenset({type(None), bool, int, float, str})

# Set while an op's reference is tried for a CUDA graph, so that it takes the path of the capture.
for_graph: ContextVar[bool] = ContextVar("boostr.for_graph", default=False)


class InvalidArgument(ValueError):
    """An op's argument has the wrong shape, dtype, device or value. `arg` is its name."""

    def __init__(self, arg: str, expected: str, got: object) -> None:
        super().__init__(arg, expected, str(got))
        self.arg = arg

    def __str__(self) -> str:
        return "invalid argument '{}': expected {}, got {}".format(*self.args)


class Dims(dict[str, int]):
    """Checks tensors against shapes written as letters, such as "BSD", and holds their sizes.

    The first tensor to use a letter sets its size. Later ones must agree, and be on the same
    device. A leading `*` stands for any number of dimensions.
    """

    device: torch.device | None = None

    def floats(self, arg: str, tensor: Tensor | None, letters: str) -> None:
        self._shape(arg, tensor, letters)
        assert tensor is not None
        if not tensor.is_floating_point():
            raise InvalidArgument(arg, "a floating-point tensor", tensor.dtype)

    def optional_floats(self, arg: str, tensor: Tensor | None, letters: str) -> None:
        if tensor is not None:
            self.floats(arg, tensor, letters)

    def integers(self, arg: str, tensor: Tensor | None, letters: str) -> None:
        self._shape(arg, tensor, letters)
        assert tensor is not None
        if tensor.dtype not in (torch.int64, torch.int32):
            raise InvalidArgument(arg, "an int64 or int32 tensor", tensor.dtype)

    def of_dtype(self, arg: str, tensor: Tensor, letters: str, dtype: torch.dtype) -> None:
        self._shape(arg, tensor, letters)
        check_dtype(arg, tensor, dtype)

    def ids(self, arg: str, tensor: Tensor, rows: int) -> None:
        """Require indices of any shape into a table that has `rows` rows."""
        self.integers(arg, tensor.flatten() if isinstance(tensor, Tensor) else tensor, "I")
        check_range(arg, tensor, 0, rows - 1)

    def optional_integers(self, arg: str, tensor: Tensor | None, letters: str) -> None:
        if tensor is not None:
            self.integers(arg, tensor, letters)

    def optional_mask(self, arg: str, tensor: Tensor | None, letters: str) -> None:
        if tensor is not None:
            self._shape(arg, tensor, letters)
            if tensor.dtype != torch.bool:
                raise InvalidArgument(arg, "a bool tensor", tensor.dtype)

    def _shape(self, arg: str, tensor: Tensor | None, letters: str) -> None:
        if not isinstance(tensor, Tensor):
            raise InvalidArgument(arg, "a tensor", type(tensor).__name__)
        shape, named = tuple(tensor.shape), letters
        if letters[0] == "*":
            named = letters[1:]
            shape = shape[-len(named) :]
        if len(shape) != len(named) or shape != tuple(map(self.setdefault, named, shape)):
            sizes = [f"{c}={self[c]}" if c in self else c.replace("*", "...") for c in letters]
            raise InvalidArgument(arg, f"shape [{', '.join(sizes)}]", list(tensor.shape))
        if self.device is None:
            self.device = tensor.device
        elif tensor.device != self.device:
            raise InvalidArgument(arg, f"a tensor on {self.device}", f"one on {tensor.device}")


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """Return the tensors among `values`, including those inside lists, tuples and dicts."""
    found = []
    for value in values:
        if type(value) in _SCALARS:  # the common case, and faster than isinstance(value, Tensor)
            continue
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
        elif isinstance(value, dict):
            found += tensors_in(value.values())
    return found


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """Return `value` with `change` applied to all that its lists, tuples and dicts hold."""
    if isinstance(value, dict):
        return {name: map_leaves(change, item) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        items = [map_leaves(change, item) for item in value]
        return getattr(value, "_make", type(value))(items)  # `_make` builds a named tuple
    return change(value)


def map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """As `map_leaves`, but only the tensors are changed."""
    return map_leaves(lambda leaf: change(leaf) if isinstance(leaf, Tensor) else leaf, value)


def as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def has_values(tensor: Tensor) -> bool:
    """Return whether values can be read: not from meta or fake tensors, nor while compiling."""
    if torch.compiler.is_compiling() or tensor.is_meta or type(tensor) is not Tensor:
        return False
    return not (for_graph.get() and tensor.is_cpu)  # in Triton's interpreter, it stands for a GPU's


def capturing(tensor: Tensor) -> bool:
    """Return whether a CUDA graph is being captured, so that nothing may wait for `tensor`."""
    return tensor.is_cuda and (torch.cuda.is_current_stream_capturing() or for_graph.get())


def writable(*tensors: Tensor | None) -> bool:
    """Return whether all can be written in place, which an expanded tensor cannot."""
    return all(t is None or not t.numel() or 0 not in t.stride() for t in tensors)


def check_range(
    arg: str, indices: Tensor | None, low: int, high: int, *, wait: bool = False
) -> None:
    """Require low <= index <= high. That synchronises a GPU, so there it needs `wait=True`."""
    if indices is None or not has_values(indices) or not indices.numel():
        return
    if not indices.is_cpu and (not wait or capturing(indices)):
        return
    least, most = torch.stack(indices.aminmax()).tolist()
    if least < low or most > high:
        raise InvalidArgument(arg, f"values from {low} to {high}", least if least < low else most)


def check_dtype(arg: str, tensor: Tensor | None, dtype: torch.dtype) -> None:
    if tensor is not None and tensor.dtype != dtype:
        raise InvalidArgument(arg, f"dtype {dtype}", tensor.dtype)


def check_number(arg: str, value: object) -> None:
    if type(value) is not float and not isinstance(value, Real):
        raise InvalidArgument(arg, "a number", repr(value))


def check_count(arg: str, value: object) -> None:
    if not isinstance(value, int) or value < 1:
        raise InvalidArgument(arg, "a positive integer", repr(value))


def check_choice(arg: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise InvalidArgument(arg, f"one of {', '.join(map(repr, choices))}", repr(value))


def wide_dtype(*tensors: Tensor) -> torch.dtype:
    """Return the dtype to accumulate in: fp32, or fp64 if any of the tensors is fp64."""
    return torch.float64 if any(t.dtype == torch.float64 for t in tensors) else torch.float32
