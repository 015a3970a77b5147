"""Shards weights, gradients and optimiser state over the ranks with FSDP2."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from boostr import ops
from boostr.models import Decoder
from boostr.quant.surgery import quantized_weights
from boostr.training.communicators import Communicator, all_sum
from boostr.training.weights import Weights


class Sharded(Weights):
    """Trains a sharded copy. The caller's model, which may stay on the host, gets the results."""

    def __init__(self, model: Decoder, dtype: torch.dtype, comm: Communicator) -> None:
        self._target, self._comm, self.device = model, comm, comm.device
        shared: dict[int, Any] = {id(model.metadata.load_tokenizer): None}
        shared |= {id(p): nn.Parameter(p.data, p.requires_grad) for p in model.parameters()}
        for weight in quantized_weights(model):  # these are not sharded
            shared |= {id(buffer): buffer.data for buffer in weight.buffers()}
            shared[id(weight.like)] = weight.like.to(dtype, copy=True)
        twin = copy.deepcopy(model, shared)
        mesh = init_device_mesh(self.device.type, (comm.world_size,))
        policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        for unit in *twin.layers.children(), twin:  # in turn, so only one is ever whole in fp32
            for parameter in unit.parameters():
                if not isinstance(parameter, DTensor):
                    held = torch.float32 if parameter.requires_grad else dtype
                    parameter.data = parameter.data.to(self.device, held, copy=True)
                    if parameter.requires_grad:  # each rank initialised its adapter differently
                        torch.distributed.broadcast(parameter.data, 0)
            fully_shard(unit, mesh=mesh, mp_policy=policy)
        self.model: nn.Module = twin
        self.trained = {name: p for name, p in twin.named_parameters() if p.requires_grad}
        self.masters = {name: p.detach().to_local() for name, p in self.trained.items()}

    def backward(self, loss: Tensor, *, last: bool) -> None:
        loss.backward()

    def gradients(self, max_norm: float, loss_scale: float) -> tuple[list[Tensor], float, bool]:
        grads = []
        for name, parameter in self.trained.items():
            grad, parameter.grad = parameter.grad, None
            grads.append(torch.zeros_like(self.masters[name]) if grad is None else grad.to_local())
        _, own_norm, own_inf = ops.fused_grad_unscale_clip(grads, 0.0, loss_scale, inplace=True)
        squared_norm, overflows = all_sum(self._comm, own_norm**2, own_inf)
        norm = 0.0 if overflows else math.sqrt(squared_norm)
        if 0 < max_norm < norm:
            for grad in grads:
                grad.mul_(max_norm / (norm + 1e-6))
        return grads, norm, bool(overflows)

    def refresh(self) -> None:
        self.model.reshard()  # type: ignore[operator]  # the root stays gathered after an evaluation

    def gather(self, name: str, shard: Tensor) -> Tensor:
        like = self.trained[name]
        spread = DTensor.from_local(
            shard, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
        )
        return spread.full_tensor().cpu()

    def own_shard(self, name: str, whole: Tensor) -> Tensor:
        rows = math.ceil(len(whole) / self._comm.world_size)
        return whole[rows * self._comm.rank :][:rows]

    @contextmanager
    def published(self) -> Iterator[None]:
        for name, master in self.masters.items():
            self._target.get_parameter(name).data.copy_(self.gather(name, master))
        yield

    def close(self) -> None:
        """Do nothing: gathering the weights here could wait for a rank that has failed."""
