"""How gradients travel between ranks."""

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

_groups = itertools.count()  # that this process has made


class Communicator(Protocol):
    rank: int
    world_size: int
    device: torch.device  # for a tensor that has no other reason to lie anywhere

    def all_reduce(self, tensor: Tensor) -> Wait:
        """Start to sum a tensor over the ranks, in place."""


class NoOpCommunicator:
    """A world of one rank."""

    rank, world_size, device = 0, 1, torch.device("cpu")

    def all_reduce(self, tensor: Tensor) -> Wait:
        return lambda: None


class ProcessGroupCommunicator:
    """The ranks of a torch.distributed group; by default, all."""

    def __init__(self, group: Any = None) -> None:
        if not _is_initialized():
            raise RuntimeError("there is no process group; call init_process_group first")
        self.group = group
        self.rank, self.world_size = dist.get_rank(group), dist.get_world_size(group)
        on_gpu = "nccl" in dist.get_backend(group) and torch.cuda.is_available()
        self.device = torch.device(f"cuda:{torch.cuda.current_device()}" if on_gpu else "cpu")
        _linger_at_exit()

    def all_reduce(self, tensor: Tensor) -> Wait:
        work: Any = dist.all_reduce(tensor, group=self.group, async_op=True)
        return lambda: work.wait()


@contextmanager
def joined(device: torch.device) -> Iterator[Communicator]:
    """The default process group. Under torchrun, one is made for the block if there is none."""
    with ExitStack() as undo:
        if not _is_initialized() and "WORLD_SIZE" in os.environ and "MASTER_ADDR" in os.environ:
            if device.type == "cuda":
                undo.enter_context(torch.cuda.device(int(os.environ.get("LOCAL_RANK", 0))))
            undo.callback(setattr, sys, "excepthook", sys.excepthook)  # which torch replaces
            store, rank, size = _rendezvous()
            # The launcher's store outlives a group, and the next must not read its addresses.
            own = dist.PrefixStore(  # type: ignore[attr-defined]
                f"boostr/{os.getenv('TORCHELASTIC_RESTART_COUNT')}/{next(_groups)}", store
            )
            dist.init_process_group(
                "nccl" if device.type == "cuda" else "gloo", store=own, rank=rank, world_size=size
            )
            undo.callback(dist.destroy_process_group)
        yield ProcessGroupCommunicator() if _is_initialized() else NoOpCommunicator()


@functools.cache
def _rendezvous() -> tuple[Any, int, int]:
    """The launcher's store, this process's rank, and how many there are."""
    store, rank, size = next(rendezvous("env://"))
    return store, rank, size


def all_sum(comm: Communicator, *numbers: float) -> list[float]:
    """Each over all ranks, which also makes them wait for each other."""
    tensor = torch.tensor(numbers, dtype=torch.float64, device=comm.device)
    comm.all_reduce(tensor)()
    return tensor.tolist()


@functools.cache
def _linger_at_exit() -> None:
    """A gloo thread frees its tensors after the wait for them has ended, and needs the GIL to.

    If Python is shutting down by then, the process aborts. Destroying the group does not join the
    threads while a device mesh still holds it, and torch has no other way to wait for them.
    """
    atexit.register(time.sleep, 0.25)


def _is_initialized() -> bool:
    return dist.is_available() and dist.is_initialized()
