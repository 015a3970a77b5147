"""Sums tensors over the ranks of a run."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from boostr.runtime import ranks

Wait = Callable[[], object]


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
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError("there is no process group; call init_process_group first")
        self.group = group
        self.rank, self.world_size = dist.get_rank(group), dist.get_world_size(group)
        on_gpu = "nccl" in dist.get_backend(group) and torch.cuda.is_available()
        self.device = torch.device(f"cuda:{torch.cuda.current_device()}" if on_gpu else "cpu")
        ranks.pause_at_exit()

    def all_reduce(self, tensor: Tensor) -> Wait:
        work: Any = dist.all_reduce(tensor, group=self.group, async_op=True)
        return lambda: work.wait()


def all_sum(comm: Communicator, *numbers: float) -> list[float]:
    """Sum each number over all ranks. This also serves as a barrier."""
    tensor = torch.tensor(numbers, dtype=torch.float64, device=comm.device)
    comm.all_reduce(tensor)()
    return tensor.tolist()
