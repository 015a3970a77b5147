"""Joins the processes that torchrun has started, and leaves them again.

A default process group that the program has made is used, and left as it was found. Once the ranks
have joined, one that dies ends the others: see `lifelines`.
"""

import atexit
import functools
import gc
import itertools
import multiprocessing
import multiprocessing.util
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import TracebackType
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from boostr.runtime import lifelines
from boostr.runtime.team import ALONE as ALONE
from boostr.runtime.team import Team, described

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def is_launched() -> bool:
    """Return whether there is a default group, or a launcher has said how to make one."""
    return _is_initialized() or ("WORLD_SIZE" in os.environ and "MASTER_ADDR" in os.environ)


def world_size() -> int:
    """Return how many ranks there are, whether or not they have joined."""
    if _is_initialized():
        return dist.get_world_size()
    return int(os.environ["WORLD_SIZE"]) if is_launched() else 1


def rank() -> int:
    """Return this process's rank, whether or not it has joined."""
    if _is_initialized():
        return dist.get_rank()
    return int(os.environ.get("RANK", 0)) if is_launched() else 0


def own_device(device: torch.device | str) -> torch.device:
    """Return this rank's card for "cuda" with no index, and any other device as it is.

    A launcher may show each rank a single card, which is then the one.
    """
    device = torch.device(device)
    if device.type != "cuda" or device.index is not None or not torch.cuda.is_available():
        return device
    if torch.cuda.is_initialized() and torch.cuda.current_device():  # the program has chosen
        return torch.device("cuda", torch.cuda.current_device())
    if "LOCAL_RANK" not in os.environ or not is_launched():
        return device
    local, cards = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
    if local >= cards > 1:
        raise ValueError(
            f"local rank {local} has no card of its own, since this machine has {cards}; "
            f"start at most that many ranks with --nproc-per-node"
        )
    return torch.device("cuda", local if cards > 1 else 0)


def join(device: torch.device | str) -> Team:
    """Return the team of all ranks, and stay joined until the process exits.

    Every rank must call it. This rank's card becomes the current one, for a CUDA `device`.
    """
    if not is_launched():
        return ALONE
    world = _joined_world(own_device(device))
    world.is_kept = True
    return world.everyone


@contextmanager
def joined(device: torch.device | str) -> Iterator[Team]:
    """As `join`, for a block that the ranks run `together`. What it sets up is undone after it."""
    if not is_launched():
        yield ALONE
        return
    before, device = _current_world(), own_device(device)
    with ExitStack() as undo:
        if device.type == "cuda":
            undo.enter_context(torch.cuda.device(device))
        world = _joined_world(device)
        undo.callback(lambda: None if world is before or world.is_kept else leave())
        with world.everyone.together():
            yield world.everyone


def mesh(tensor_parallel: bool | int, device: torch.device | str) -> "DeviceMesh | None":
    """Join, and return the mesh "dp" by "tp". Return None if a model is not to be split.

    `tensor_parallel` is how many neighbouring ranks share a model, or True for all of them.
    """
    if not isinstance(tensor_parallel, int) or (
        tensor_parallel < 1 and tensor_parallel is not False
    ):
        raise ValueError(
            f"tensor_parallel must be True, False or a number of ranks, not {tensor_parallel!r:.80}"
        )
    size = world_size() if tensor_parallel is True else int(tensor_parallel)
    if size <= 1:
        return None
    if world_size() % size:
        raise ValueError(
            f"a tensor-parallel size of {size} needs a multiple of {size} ranks, not "
            f"{world_size()}; start the program with torchrun --nproc-per-node {size}"
        )
    device = own_device(device)
    world = _joined_world(device)
    world.is_kept = True
    world.everyone.same((size, device.type), "tensor_parallel and the kind of device")
    if (size, device.type) not in world.meshes:
        from torch.distributed.device_mesh import init_device_mesh

        shape = world_size() // size, size
        made = init_device_mesh(device.type, shape, mesh_dim_names=("dp", "tp"))
        team(made)
        if device.type == "cuda":  # NCCL connects on first use, which a CUDA graph cannot capture
            dist.all_reduce(torch.zeros(1, device=device), group=made.get_group("tp"))
        world.meshes[size, device.type] = made
    return world.meshes[size, device.type]


def team(mesh: "DeviceMesh | None", dimension: str = "tp") -> Team:
    """Return the team of this rank and its neighbours along a dimension of a mesh.

    A mesh with one dimension needs no names. The first call for a team connects its members.
    """
    if mesh is None:
        return ALONE
    group = mesh.get_group(dimension if mesh.ndim > 1 else None)
    world = _current_world() or _joined_world(own_device(mesh.device_type))
    world.is_kept = True
    return world.team(dist.get_process_group_ranks(group))


def before_leaving(callback: Callable[[], object]) -> None:
    """Have `leave` call something that still needs the other ranks. The latest is called first."""
    if _world is not None:
        _world.undo.callback(callback)


def exit_deferred() -> AbstractContextManager[object]:
    """Return a block that may finish even if another rank dies. It must need no other rank."""
    return nullcontext() if _world is None or _world.lines is None else _world.lines.busy


def pause_at_exit() -> None:
    """Let gloo's threads finish when this process exits. Joining does so too."""
    _leave_at_exit(os.getpid())


def leave() -> None:
    """Stop watching the other ranks, and destroy the default group if `join` made it."""
    global _world
    if (world := _world) is not None:
        try:
            world.undo.close()
        finally:
            _world = None


class _World:
    """All that joining has set up."""

    def __init__(self, device: torch.device) -> None:
        self.is_kept = False  # whether it lasts until the process exits
        self.meshes: dict[tuple[int, str], DeviceMesh] = {}
        self.lines: lifelines.Lifelines | None = None
        self._teams: dict[tuple[int, ...], Team] = {}
        with ExitStack() as undo:
            undo.callback(setattr, sys, "excepthook", sys.excepthook)  # torch replaces it too
            if not _is_initialized():
                _make_default_group(device)
                undo.callback(self._destroy_group)
            self.group = dist.group.WORLD
            self.uses_nccl = "nccl" in dist.get_backend_config() and torch.cuda.is_available()
            store = dist.distributed_c10d._get_default_store()
            # Counted in the store, since the same group may be joined and left many times.
            number = store.add(f"boostr/joins/{rank()}", 1)
            prefix = f"boostr/{os.getenv('TORCHELASTIC_RESTART_COUNT')}/teams/{number}"
            self._store = dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]
            self.everyone = self.team(range(world_size()))
            if self.everyone.size > 1:
                self.lines = lifelines.connect(rank(), self.everyone.gather)
                self.everyone.watch(self.lines)
                undo.callback(self._close_teams)
                undo.callback(self.lines.close)
                sys.excepthook = functools.partial(_report, self.lines, sys.excepthook)
            self.undo = undo.pop_all()

    @property
    def has_failed(self) -> bool:
        return self.lines is not None and self.lines.failure is not None

    def team(self, members: Sequence[int]) -> Team:
        if (key := tuple(members)) not in self._teams:
            self._teams[key] = Team(key, key.index(rank()), self._store)
            if self.lines is not None:
                self._teams[key].watch(self.lines)
        return self._teams[key]

    def _close_teams(self) -> None:
        for team in self._teams.values():
            team.close("this rank has left the others")

    def _destroy_group(self) -> None:
        if dist.group.WORLD is not self.group or (self.uses_nccl and self.has_failed):
            return  # the program has destroyed it, or NCCL would wait for a dead rank
        if self.uses_nccl and self.meshes:
            _free_graphs()
        dist.destroy_process_group()


_world: _World | None = None
_group_numbers = itertools.count()


def _current_world() -> _World | None:
    if _world is not None and _world.group is not dist.group.WORLD:
        leave()  # the program has destroyed the group
    return _world


def _joined_world(device: torch.device) -> _World:
    global _world
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    if (world := _current_world()) is None:
        with lifelines.awaiting(rank(), "joining them"):
            world = _world = _World(device)
        pause_at_exit()
    return world


def _make_default_group(device: torch.device) -> None:
    store, rank, size = _rendezvous()
    # The store outlives a group, so a prefix hides its addresses from the next group.
    prefix = f"boostr/{os.getenv('TORCHELASTIC_RESTART_COUNT')}/{next(_group_numbers)}"
    own = dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=own, rank=rank, world_size=size)


@functools.cache
def _rendezvous() -> tuple[Any, int, int]:
    """Return the launcher's store, this process's rank and the world size."""
    from torch.distributed.rendezvous import rendezvous

    return next(rendezvous("env://"))  # type: ignore[no-any-return]


def _report(
    lines: lifelines.Lifelines,
    show: Callable[..., object],
    kind: type[BaseException],
    error: BaseException,
    traceback: TracebackType | None,
) -> None:
    """Show an uncaught exception, and give it to the other ranks as the reason to end."""
    show(kind, error, traceback)
    if not (sys.flags.inspect or hasattr(sys, "ps1")):  # a prompt outlives its errors
        lines.fail(f"rank {rank()} raised {described(error)}", quietly=True)


@functools.cache
def _leave_at_exit(process: int) -> None:
    atexit.register(_exit, process)
    if multiprocessing.parent_process() is not None:  # a forked one skips atexit
        multiprocessing.util.Finalize(None, _exit, (process,), exitpriority=0)


def _exit(process: int) -> None:
    if process != os.getpid():
        return
    if _world is not None and _world.uses_nccl and _world.has_failed:  # NCCL's teardown would hang
        sys.stdout.flush()
        lifelines.exit_now()
    leave()
    # gloo's threads abort if they free their last tensors once Python is exiting, and torch cannot
    # join them while a device mesh holds the group. Neither does a final barrier prevent that.
    time.sleep(0.25)


def _free_graphs() -> None:
    """NCCL does not close a communicator while a CUDA graph with one of its collectives exists."""
    for thing in gc.get_objects():
        if issubclass(type(thing), torch.cuda.CUDAGraph):
            thing.reset()


def _forget_in_child() -> None:
    global _world
    if _world is not None and _world.lines is not None:
        _world.lines.forget()
        _inherited.append(_world)
    _world = None


_inherited: list[_World] = []  # a group's destructor would wait for threads that a fork lacks
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)


def _is_initialized() -> bool:
    return dist.is_available() and dist.is_initialized()
