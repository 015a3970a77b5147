"""Shards weights, gradients and optimiser state over the replicas with FSDP2."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from boostr.checkpoint.adapter_saving import users_buffers
from boostr.models import Decoder
from boostr.models.parallel import shares
from boostr.quant.surgery import quantized_weights
from boostr.training.communicators import ProcessGroupCommunicator
from boostr.training.copies import Copies
from boostr.training.replicas import Replicas
from boostr.training.weights import Weights, clipped_together


class Sharded(Weights):
    """Trains a sharded copy. The caller's model, which may stay on the host, gets the results."""

    def __init__(self, model: Decoder, dtype: torch.dtype, comm: Replicas) -> None:
        self._target, self._comm, self.device = model, comm, comm.device
        self.shares = shares(model)
        shared: dict[int, Any] = {id(model.metadata.load_tokenizer): None}
        shared |= {id(p): nn.Parameter(p.data, p.requires_grad) for p in model.parameters()}
        for weight in quantized_weights(model):  # these are not sharded
            shared |= {id(buffer): buffer.data for buffer in weight.buffers()}
            shared[id(weight.like)] = weight.like.to(dtype, copy=True)
        twin = copy.deepcopy(model, shared)
        mesh = DeviceMesh.from_group(comm.peer_group, self.device.type)
        policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        for unit in *twin.layers.children(), twin:  # in turn, so only one is ever whole in fp32
            for parameter in unit.parameters():
                if not isinstance(parameter, DTensor):
                    held = torch.float32 if parameter.requires_grad else dtype
                    parameter.data = parameter.data.to(self.device, held, copy=True)
                    if parameter.requires_grad:  # each rank initialised its adapter differently
                        comm.copy_from_first(parameter.data)
            fully_shard(unit, mesh=mesh, mp_policy=policy)
        self.model: nn.Module = twin
        self.trained = {name: p for name, p in twin.named_parameters() if p.requires_grad}
        self.masters = {name: p.detach().to_local() for name, p in self.trained.items()}
        shapes = {name: self.whole_shape(name, p) for name, p in self.trained.items()}
        firsts = {name: self._own_rows(name).start for name in self.trained}
        self.copies = Copies(shapes, self.shares, comm.group, ProcessGroupCommunicator(), firsts)
        self.copies.equalize(self.masters)

    def backward(self, loss: Tensor, *, last: bool) -> None:
        loss.backward()

    def gradients(self, max_norm: float, loss_scale: float) -> tuple[list[Tensor], float, bool]:
        grads = {}
        for name, parameter in self.trained.items():
            grad, parameter.grad = parameter.grad, None
            grads[name] = torch.zeros_like(self.masters[name]) if grad is None else grad.to_local()
        return clipped_together(grads, self.copies, self._comm.everyone, max_norm, loss_scale)

    def refresh(self) -> None:
        self.model.reshard()  # type: ignore[operator]  # the root stays gathered after an evaluation

    def buffers(self) -> dict[str, Tensor]:
        """FSDP2 gives each block a class of its own, which would be taken for a user's."""
        return {name: self.model.get_buffer(name) for name in users_buffers(self._target)}

    def gather(self, name: str, shard: Tensor) -> Tensor:
        return self.gather_share(name, self._unsharded(name, shard))

    def own_shard(self, name: str, whole: Tensor) -> Tensor:
        return self.own_share(name, whole)[self._own_rows(name)]

    @contextmanager
    def published(self) -> Iterator[None]:
        for name, master in self.masters.items():
            self._target.get_parameter(name).data.copy_(self._unsharded(name, master))
        yield

    def close(self) -> None:
        """Do nothing: gathering the weights here could wait for a rank that has failed."""

    def _own_rows(self, name: str) -> slice:
        rows = math.ceil(len(self.trained[name]) / self._comm.world_size)
        return slice(rows * self._comm.rank, rows * (self._comm.rank + 1))

    def _unsharded(self, name: str, shard: Tensor) -> Tensor:
        like = self.trained[name]
        spread = DTensor.from_local(
            shard, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
        )
        return spread.full_tensor()
