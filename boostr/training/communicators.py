"""Sums tensors over the ranks of a run."""

import atexit
import functools
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.rendezvous import rendezvous

Wait = Callable[[], object]

_group_numbers = itertools.count()


class Communicator(Protocol):
    rank: int
    world_size: int
    device: torch.device  # where to create a tensor that is to be summed

    def all_reduce(self, tensor: Tensor) -> Wait:
        """Start summing a tensor over the ranks, in place. Returns a function that waits for it."""


class NoOpCommunicator:
    """The communicator of a single process, for which a sum over the ranks changes nothing."""

    rank, world_size, device = 0, 1, torch.device("cpu")

    def all_reduce(self, tensor: Tensor) -> Wait:
        return lambda: None


class ProcessGroupCommunicator:
    """Communicates within a `torch.distributed` process `group`, by default that of all ranks.

    Raises RuntimeError if `init_process_group` has not been called.
    """

    def __init__(self, group: Any = None) -> None:
        if not _is_initialized():
            raise RuntimeError("there is no process group; call init_process_group first")
        self.group = group
        self.rank, self.world_size = dist.get_rank(group), dist.get_world_size(group)
        on_gpu = "nccl" in dist.get_backend(group) and torch.cuda.is_available()
        self.device = torch.device(f"cuda:{torch.cuda.current_device()}" if on_gpu else "cpu")
        _pause_at_exit()

    def all_reduce(self, tensor: Tensor) -> Wait:
        work: Any = dist.all_reduce(tensor, group=self.group, async_op=True)
        return lambda: work.wait()


@contextmanager
def joined(device: torch.device) -> Iterator[Communicator]:
    """Use the default process group. Under torchrun, make a temporary one if there is none."""
    with ExitStack() as undo:
        if not _is_initialized() and "WORLD_SIZE" in os.environ and "MASTER_ADDR" in os.environ:
            if device.type == "cuda":
                undo.enter_context(torch.cuda.device(int(os.environ.get("LOCAL_RANK", 0))))
            undo.callback(setattr, sys, "excepthook", sys.excepthook)  # torch replaces it
            store, rank, size = _rendezvous()
            # The store outlives a group, so a prefix hides its addresses from the next group.
            prefix = f"boostr/{os.getenv('TORCHELASTIC_RESTART_COUNT')}/{next(_group_numbers)}"
            own = dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]
            backend = "nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, store=own, rank=rank, world_size=size)
            undo.callback(dist.destroy_process_group)
        yield ProcessGroupCommunicator() if _is_initialized() else NoOpCommunicator()


@functools.cache
def _rendezvous() -> tuple[Any, int, int]:
    """Return the launcher's store, this process's rank and the world size."""
    return next(rendezvous("env://"))  # type: ignore[no-any-return]


def all_sum(comm: Communicator, *numbers: float) -> list[float]:
    """Sum each number over all ranks. This also serves as a barrier."""
    tensor = torch.tensor(numbers, dtype=torch.float64, device=comm.device)
    comm.all_reduce(tensor)()
    return tensor.tolist()


@functools.cache
def _pause_at_exit() -> None:
    """Give gloo's threads time to free their last tensors, which aborts once Python is exiting.

    torch cannot join those threads while a device mesh holds the group. Under load, a few exits in
    a hundred abort, and neither a final barrier nor keeping the work handles alive prevents that.
    """
    atexit.register(time.sleep, 0.25)


def _is_initialized() -> bool:
    return dist.is_available() and dist.is_initialized()
