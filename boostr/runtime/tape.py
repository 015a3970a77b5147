"""What a backend does for a recording: it turns a run of ops into one native segment."""

import importlib.util
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from boostr.ops.arguments import Args, Kwargs, tensors_in
from boostr.ops.registry import Op


class Unrecordable(Exception):
    """The step cannot be replayed. The message is the reason."""


class Segment(Protocol):
    """Repeats some ops on the very tensors that they were recorded with."""

    def __call__(self) -> None: ...

    def moved(self) -> bool:
        """Return whether a tensor that it points at has moved to other memory."""


class Tape:
    """Collects the ops of one segment, each after it has run."""

    asynchronous = False  # whether its segment returns while a device still works
    holds_references = False  # whether it has `add_reference`

    def add_op(
        self, op: Op[..., Any], args: Args, kwargs: Kwargs, result: Any, writes: set[int]
    ) -> None:
        """Take a call of a built-in kernel. `writes` are the storages that it changed in place."""

    def add_reference(
        self, op: Callable[..., Any], args: Args, kwargs: Kwargs, result: Any, writes: set[int]
    ) -> None:
        """Take a call of an op's reference, which did not need the host."""
        raise NotImplementedError

    def add_torch_op(
        self, func: Any, args: Args, kwargs: Kwargs, result: Any, writes: set[int]
    ) -> bool:
        """Take a torch op, or return False to leave it to torch. It may raise Unrecordable."""
        raise NotImplementedError

    def add_call(self, call: bytes, tensors: Sequence[Tensor | None]) -> None:
        """As in `Listener`, while an op runs."""

    def add_temporary(self, tensor: Tensor) -> None:
        """As in `Listener`, while an op runs."""

    def finish(self, needed: Collection[Tensor]) -> Segment | None:
        """Return a segment that writes the `needed` results in place, or None if there is no work.

        Its other results may lie anywhere. It may raise Unrecordable.
        """
        raise NotImplementedError


def tapes_for(backend: str, device: torch.device) -> Callable[[], Tape]:
    """Return what makes the backend's tapes, or raise Unrecordable."""
    backend = device.type if device.type == "meta" else backend
    if backend == "cpu":
        from boostr.runtime.cpu.recorder import tapes

        return tapes()
    if backend == "cuda" and importlib.util.find_spec("triton"):
        from boostr.runtime.cuda.recorder import GraphTape

        return lambda: GraphTape(device)
    raise Unrecordable(f"no backend replays steps on {backend}")


def storage_id(tensor: Tensor) -> int:
    """Return a number that is the same for all views of a tensor."""
    return id(tensor.untyped_storage())  # torch keeps that object for as long as the storage lives


def new_results(result: object, inputs: list[Tensor]) -> list[Tensor]:
    """Return the tensors in an op's result, without the arguments that it changed in place."""
    given = set(map(storage_id, inputs))
    return [tensor for tensor in tensors_in([result]) if storage_id(tensor) not in given]
