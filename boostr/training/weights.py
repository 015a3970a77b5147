"""A model while it trains: computed in one dtype, and updated in fp32."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from boostr import ops
from boostr.models import Decoder
from boostr.ops.arguments import wide_dtype
from boostr.quant.surgery import quantized_weights
from boostr.training.buckets import GradientBucketManager
from boostr.training.communicators import Communicator

_BUCKET_BYTES = 25 << 20


class Weights(Protocol):
    model: nn.Module  # the one to call
    device: torch.device
    masters: dict[str, Tensor]  # this rank's part of each trained parameter, by name
    is_whole: bool  # whether a rank can save without the others

    def backward(self, loss: Tensor, *, last: bool) -> None:
        """Add to the step's gradients."""

    def gradients(self, max_norm: float, loss_scale: float) -> tuple[list[Tensor], float, bool]:
        """Take them, averaged over the ranks, as `fused_grad_unscale_clip` leaves them."""

    def refresh(self) -> None:
        """Have the model compute with the masters' present values."""

    def gathered(self, name: str, part: Tensor) -> Tensor:
        """From every rank's part of a tensor that is laid out as that parameter."""

    def own_part(self, name: str, whole: Tensor) -> Tensor: ...

    def published(self) -> AbstractContextManager[None]:
        """A block in which the caller's model has its own dtypes, and the trained values."""

    def close(self) -> None:
        """Leave the caller's model so for good."""


class Replicated:
    """Every rank holds all the weights. The caller's own model runs, with other data swapped in."""

    is_whole = True

    def __init__(self, model: Decoder, dtype: torch.dtype, comm: Communicator) -> None:
        self.model: nn.Module = model
        self.device = model.device
        self._trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        floats = [*model.parameters(), *(weight.like for weight in quantized_weights(model))]
        self._originals = {tensor: tensor.data for tensor in floats}
        # Each of these is the original itself wherever that has the right dtype.
        self.masters = {name: p.data.to(wide_dtype(p)) for name, p in self._trained.items()}
        self._computed = {tensor: tensor.data.to(dtype) for tensor in floats}
        for name, parameter in self._trained.items():
            if self.masters[name].dtype == dtype:
                self._computed[parameter] = self.masters[name]
        self._sums: dict[str, Tensor] = {}
        self._last = False
        self._buckets = None
        if comm.world_size > 1:
            for master in self.masters.values():  # an adapter's start is random
                dist.broadcast(master, 0)
            sizes = [(name, t.numel(), t.dtype) for name, t in reversed(self.masters.items())]
            self._buckets = GradientBucketManager(sizes, comm, _BUCKET_BYTES)
        self._hooks = ExitStack()
        for name, parameter in self._trained.items():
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
            for name, early in sums.items():  # which the last backward pass did not reach
                self._buckets.mark_grad_ready(name, early)
            sums = {str(name): mean for name, mean in self._buckets.wait_and_unflatten().items()}
            self._buckets.reset()
        grads = [
            sums[name].view_as(master) if name in sums else torch.zeros_like(master)
            for name, master in self.masters.items()
        ]
        return ops.fused_grad_unscale_clip(grads, max_norm, loss_scale, inplace=True)

    def refresh(self) -> None:
        self._copy_masters(self._computed)

    def gathered(self, name: str, part: Tensor) -> Tensor:
        return part

    def own_part(self, name: str, whole: Tensor) -> Tensor:
        return whole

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
        for name, parameter in self._trained.items():
            parameter.grad = None
            if targets[parameter].data_ptr() != self.masters[name].data_ptr():
                targets[parameter].copy_(self.masters[name])

    def _collect(self, name: str, parameter: Tensor) -> None:
        """Micro-steps add up in fp32."""
        grad, parameter.grad = parameter.grad, None
        assert grad is not None
        if name in self._sums:
            self._sums[name] += grad
        else:
            self._sums[name] = grad.to(self.masters[name].dtype)
        if self._last and self._buckets is not None:
            self._buckets.mark_grad_ready(name, self._sums.pop(name))


def _swap_in(tensors: dict[Tensor, Tensor]) -> None:
    for parameter, tensor in tensors.items():
        parameter.data = tensor
