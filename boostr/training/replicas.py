"""How a run's ranks are arranged: in replicas of the model, which each read their own rows."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from boostr.models import Decoder
from boostr.models.parallel import group_of
from boostr.runtime import ranks
from boostr.runtime.team import Team
from boostr.training.communicators import (
    Communicator,
    NoOpCommunicator,
    ProcessGroupCommunicator,
    Wait,
)


class Replicas:
    """A replica is one process, or the group of ranks that a tensor-parallel model is split over.

    As a `Communicator`, it takes each replica for one rank. Every process gets the same bits from
    a sum, so all of them make the same decisions. The ranks must have joined.

    Attributes:
        everyone: All the processes.
        group: The processes of this replica.
        peers: The processes that hold the same share of the model, one in each replica.
    """

    def __init__(self, model: Decoder, everyone: Team) -> None:
        self.everyone, self.group = everyone, ranks.ALONE
        self._world = ProcessGroupCommunicator() if ranks.is_launched() else NoOpCommunicator()
        self.peers: Communicator = self._world
        if split := group_of(model):
            mesh, self.group, self.peers = split.mesh, ranks.team(split.mesh), NoOpCommunicator()
            others = [name for name in mesh.mesh_dim_names or () if name != "tp"]
            if mesh.ndim > 2 or mesh.size() != everyone.size:
                raise ValueError(
                    f"finetune needs a mesh of all {everyone.size} ranks, with at most one "
                    f'dimension beside "tp", and this model is split over {mesh}'
                )
            if split.size < everyone.size:
                self.peers = ProcessGroupCommunicator(mesh.get_group(others[0]))
        self.rank, self.world_size = self.peers.rank, self.peers.world_size
        self.device: torch.device = self._world.device

    @property
    def is_split(self) -> bool:
        return self.group.size > 1

    @property
    def peer_group(self) -> Any:
        """The process group of `peers`."""
        assert isinstance(self.peers, ProcessGroupCommunicator)
        return self.peers.group or dist.group.WORLD

    def all_reduce(self, tensor: Tensor) -> Wait:
        """Start summing a tensor over the replicas. Each one's first rank gives its value."""
        return self._world.all_reduce(tensor.zero_() if self.group.rank else tensor)

    def copy_from_first(self, tensor: Tensor) -> None:
        """Overwrite a share with the first replica's."""
        if self.world_size > 1:
            dist.broadcast(tensor, dist.get_global_rank(self.peer_group, 0), self.peer_group)
