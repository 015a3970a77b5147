"""Mixed precision: the model computes in one dtype, and fp32 master weights take the updates."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from boostr import ops
from boostr.checkpoint.adapter_saving import users_buffers
from boostr.models import Decoder
from boostr.models.parallel import Share, group_of, shares
from boostr.ops.arguments import wide_dtype
from boostr.quant.surgery import quantized_weights
from boostr.runtime.team import Team
from boostr.training.buckets import GradientBucketManager
from boostr.training.communicators import NoOpCommunicator, ProcessGroupCommunicator
from boostr.training.copies import Copies
from boostr.training.replicas import Replicas

_BUCKET_BYTES = 25 << 20


class Weights(Protocol):
    """How a run holds its weights: `Replicated` in every replica, or `Sharded` over them.

    If the model is split by tensor parallelism, it is this rank's shares that are held so.
    """

    model: nn.Module  # the model to call
    device: torch.device
    trained: dict[str, Any]  # the parameters that require gradients, by name
    masters: dict[str, Tensor]  # this rank's shard of each of those, in fp32
    shares: dict[str, Share]  # of the tensors that tensor parallelism splits
    copies: Copies  # among the master weights

    def backward(self, loss: Tensor, *, last: bool) -> None:
        """Accumulate the gradients of one micro-batch, which may be the step's `last`."""

    def gradients(self, max_norm: float, loss_scale: float) -> tuple[list[Tensor], float, bool]:
        """Return the averaged, unscaled, clipped gradients, their norm, and if any overflowed."""

    def refresh(self) -> None:
        """Make the model compute with the current values of the master weights."""

    def buffers(self) -> dict[str, Tensor]:
        """Return the buffers of the user's own layers, which training may change."""
        return users_buffers(self.model)

    def whole_shape(self, name: str, part: Tensor) -> tuple[int, ...]:
        """Return the shape in an unsplit model of a tensor of which this rank's share is `part`."""
        return self.shares[name].shape if name in self.shares else tuple(part.shape)

    def gather_share(self, name: str, part: Tensor) -> Tensor:
        """Assemble a tensor that is split like the named one, but not sharded."""
        return self.shares[name].gather(part.to(self.device)) if name in self.shares else part

    def own_share(self, name: str, whole: Tensor) -> Tensor:
        return self.shares[name].take(whole) if name in self.shares else whole

    def gather(self, name: str, shard: Tensor) -> Tensor:
        """Assemble a tensor that is held like the named master weight."""
        return self.gather_share(name, shard)

    def own_shard(self, name: str, whole: Tensor) -> Tensor:
        return self.own_share(name, whole)

    def published(self) -> AbstractContextManager[None]:
        """Within this context, the caller's model has the trained values in its own dtypes."""

    def close(self) -> None:
        """Hand the model back to the caller."""


class Replicated(Weights):
    """Every replica holds all the weights. The caller's model runs, with its `.data` swapped."""

    def __init__(self, model: Decoder, dtype: torch.dtype, comm: Replicas) -> None:
        self.model: nn.Module = model
        self.device, self.shares, self._group = model.device, shares(model), comm.group
        self.trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        floats = [*model.parameters(), *(weight.like for weight in quantized_weights(model))]
        self._originals = {tensor: tensor.data for tensor in floats}
        # `.to` makes no copy of a tensor that already has the dtype.
        self.masters = {name: p.data.to(wide_dtype(p)) for name, p in self.trained.items()}
        self._computed = {tensor: tensor.data.to(dtype) for tensor in floats}
        for name, parameter in self.trained.items():
            if self.masters[name].dtype == dtype:
                self._computed[parameter] = self.masters[name]
        self._sums: dict[str, Tensor] = {}
        self._last = False
        self._buckets = None
        if comm.world_size > 1:
            for master in self.masters.values():  # each rank initialised its adapter differently
                comm.copy_from_first(master)
            sizes = [(name, t.numel(), t.dtype) for name, t in reversed(self.masters.items())]
            self._buckets = GradientBucketManager(sizes, comm.peers, _BUCKET_BYTES)
        split = group_of(model)
        within = ProcessGroupCommunicator(split.process_group) if split else NoOpCommunicator()
        shapes = {name: self.whole_shape(name, p) for name, p in self.trained.items()}
        self.copies = Copies(shapes, self.shares, comm.group, within)
        self.copies.equalize(self.masters)
        self._hooks = ExitStack()
        for name, parameter in self.trained.items():
            parameter.grad = None
            hook = parameter.register_post_accumulate_grad_hook(partial(self._collect, name))
            self._hooks.callback(hook.remove)
        _swap_in(self._computed)
        self.refresh()

    def backward(self, loss: Tensor, *, last: bool) -> None:
        self._last = last
        if loss.requires_grad:
            loss.backward()

    def gradients(self, max_norm: float, loss_scale: float) -> tuple[list[Tensor], float, bool]:
        sums, self._sums = self._sums, {}
        if self._buckets is not None:
            for name, early in sums.items():  # gradients that the last backward pass missed
                self._buckets.mark_grad_ready(name, early)
            sums = {str(name): mean for name, mean in self._buckets.wait_and_unflatten().items()}
            self._buckets.reset()
        grads = {
            name: sums[name].view_as(master) if name in sums else torch.zeros_like(master)
            for name, master in self.masters.items()
        }
        if self._group.size > 1:
            return clipped_together(grads, self.copies, self._group, max_norm, loss_scale)
        return ops.fused_grad_unscale_clip([*grads.values()], max_norm, loss_scale, inplace=True)

    def refresh(self) -> None:
        self._copy_masters(self._computed)

    @contextmanager
    def published(self) -> Iterator[None]:
        self._publish()
        try:
            yield
        finally:
            _swap_in(self._computed)

    def close(self) -> None:
        self._hooks.close()
        self._publish()

    def _publish(self) -> None:
        self._copy_masters(self._originals)
        _swap_in(self._originals)

    def _copy_masters(self, targets: dict[Tensor, Tensor]) -> None:
        for name, parameter in self.trained.items():
            parameter.grad = None
            if targets[parameter].data_ptr() != self.masters[name].data_ptr():
                targets[parameter].copy_(self.masters[name])

    def _collect(self, name: str, parameter: Tensor) -> None:
        """Accumulate a gradient in fp32, and start averaging it after the last micro-batch."""
        grad, parameter.grad = parameter.grad, None
        assert grad is not None
        if name in self._sums:
            self._sums[name] += grad
        else:
            self._sums[name] = grad.to(self.masters[name].dtype)
        if self._last and self._buckets is not None:
            self._buckets.mark_grad_ready(name, self._sums.pop(name))


def clipped_together(
    grads: dict[str, Tensor], copies: Copies, team: Team, max_norm: float, loss_scale: float
) -> tuple[list[Tensor], float, bool]:
    """Do as `Weights.gradients`, in place, for gradients that are spread over a team."""
    copies.keep_owned(grads)
    listed = [*grads.values()]
    _, own_norm, own_inf = ops.fused_grad_unscale_clip(listed, 0.0, loss_scale, inplace=True)
    norms, overflows = zip(*team.gather((own_norm, own_inf), "the gradients' norm"), strict=True)
    if any(overflows):
        return listed, 0.0, True
    norm = math.hypot(*norms)
    if 0 < max_norm < norm:
        for grad in listed:
            grad.mul_(max_norm / (norm + 1e-6))
    return listed, norm, False


def _swap_in(tensors: dict[Tensor, Tensor]) -> None:
    for parameter, tensor in tensors.items():
        parameter.data = tensor
