"""Argument checks that run before any backend is chosen, so that all backends refuse alike."""

from collections.abc import Collection, Iterable
from numbers import Real
from typing import Any

import torch
from torch import Tensor

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_SCALARS = frozenset({type(None), bool, int, float, str})


class InvalidArgument(ValueError):
    """An argument has the wrong shape, dtype or value. `arg` is its name."""

    def __init__(self, arg: str, expected: str, got: object) -> None:
        super().__init__(arg, expected, str(got))
        self.arg = arg

    def __str__(self) -> str:
        return "invalid argument '{}': expected {}, got {}".format(*self.args)


class Dims(dict[str, int]):
    """Sizes by letter. The first tensor to use a letter sets it, and later ones must agree."""

    device: torch.device | None = None

    def floats(self, arg: str, tensor: Tensor | None, letters: str) -> None:
        """Require a floating-point tensor. A leading `*` stands for any number of dimensions."""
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

    def ids(self, arg: str, tensor: Tensor, rows: int) -> None:
        """Require indices into a table of this many rows, in any shape."""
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
        if len(shape) != len(named):
            raise self._mismatch(arg, tensor, letters)
        if shape != tuple(map(self.setdefault, named, shape)):
            raise self._mismatch(arg, tensor, letters)
        if self.device is None:
            self.device = tensor.device
        elif tensor.device != self.device:
            raise InvalidArgument(arg, f"a tensor on {self.device}", f"one on {tensor.device}")

    def _mismatch(self, arg: str, tensor: Tensor, letters: str) -> InvalidArgument:
        names = [f"{c}={self[c]}" if c in self else c.replace("*", "...") for c in letters]
        return InvalidArgument(arg, f"shape [{', '.join(names)}]", list(tensor.shape))


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if type(value) in _SCALARS:  # most arguments; this is faster than finding it no tensor
            continue
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
        elif isinstance(value, dict):
            found += tensors_in(value.values())
    return found


def has_values(tensor: Tensor) -> bool:
    """False for meta and fake tensors, and while a graph is being compiled."""
    return not (torch.compiler.is_compiling() or tensor.is_meta or type(tensor) is not Tensor)


def capturing(tensor: Tensor) -> bool:
    """Whether work on it is going into a CUDA graph, so that nothing may wait for its values."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def writable(*tensors: Tensor | None) -> bool:
    """False for an expanded tensor, which torch also refuses to write to."""
    return all(t is None or not t.numel() or 0 not in t.stride() for t in tensors)


def check_range(
    arg: str, indices: Tensor | None, low: int, high: int, *, wait: bool = False
) -> None:
    """Require low <= index <= high. On a GPU the look stalls it, so there only with `wait`."""
    if indices is None or not has_values(indices) or not indices.numel():
        return
    if not indices.is_cpu and (not wait or capturing(indices)):
        return
    least, most = (int(bound) for bound in indices.aminmax())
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
    """The dtype that sums are kept in: fp32, or fp64 if any input is."""
    return torch.float64 if any(t.dtype == torch.float64 for t in tensors) else torch.float32
