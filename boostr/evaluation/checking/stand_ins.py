"""Gives a model random weights for the length of a check, and then puts everything back.

What `check` tests is a layer's code, and real weights can hide a fault in it: a gate may start at
zero, and bf16 or quantisation adds rounding errors as large as a small leak. The stand-ins share
one block of memory, which is as large as the largest matrix in the blocks.
"""

import copy
import math
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from boostr import ops
from boostr.interrupts import interrupt_deferred
from boostr.models import Decoder, JointState
from boostr.models.cache_pool import CachePool
from boostr.models.layers.embedding import Embedding
from boostr.models.layers.linear import Head, StackedLinear
from boostr.ops.heads import head_linear
from boostr.quant.layers import QuantizedEmbedding, QuantizedHead, QuantizedLayer, QuantizedStack

# The largest weights are these layers'. Their rows, or their experts, overlap in memory.
_OVERLAPPING = Embedding, Head, StackedLinear, QuantizedEmbedding, QuantizedHead, QuantizedStack
_PERIOD = 100_003  # of the shared values; a prime, so that a matrix's rows differ
_NARROW = 64  # a weight with fewer inputs has values of its own, in scale with their number
_STEP = 16  # elements from one overlapping row or expert to the next


@contextmanager
def restoring(model: Decoder) -> Iterator[None]:
    """Afterwards, put back the modules' attributes, hooks and weights, and torch's generator."""
    kinds = dict, list, set, deque
    owners = [vars(module) for module in model.modules()]
    held: list[Any] = [v for own in owners for v in (own, *own.values()) if isinstance(v, kinds)]
    copies = [*map(copy.copy, held)]
    weights = [(parameter, parameter.data) for parameter in model.parameters()]
    devices = [model.device] if model.device.type == "cuda" else []
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        with interrupt_deferred():
            for parameter, values in weights:
                parameter.data = values
            for container, items in zip(held, copies, strict=True):
                _refill(container, items)


@contextmanager
def standing_in(
    model: Decoder, dtype: torch.dtype, generator: torch.Generator, *, keeps_small: bool
) -> Iterator[None]:
    """Run the model in eval mode and in `dtype`, with random weights and a float cache.

    With `keeps_small`, the parameters that are not large matrices keep their values.
    """
    with restoring(model), torch.no_grad(), ExitStack() as stack:
        stack.enter_context(torch.autocast(model.device.type, enabled=False))
        if model.device.type == "cuda":
            stack.enter_context(_without_tf32())
        draw, drawn = _Values(model, dtype, generator), set()
        model.cache_pool = CachePool()
        model.kv_dtype = None
        for layer in [layer for layer in model.modules() if isinstance(layer, QuantizedLayer)]:
            layer._modules["weight"] = _FloatWeight(draw(layer, layer.weight.shape))
        for module in model.modules():
            module.training = False
            if isinstance(module, _FloatWeight):
                continue
            for own in module.parameters(recurse=False):
                if own.is_floating_point() and own not in drawn:
                    is_kept = keeps_small and own.numel() < _PERIOD
                    own.data = own.to(dtype, copy=True) if is_kept else draw(module, own.shape)
                    drawn.add(own)
            for holder in module._buffers, vars(module):
                holder.update(
                    {k: _copied(v, dtype) for k, v in holder.items() if torch.is_tensor(v)}
                )
        yield


def skip(block: nn.Module) -> None:
    """Make a block return its input and keep no state. Use it inside `restoring`."""
    vars(block).update(forward=lambda x, *_: x, new_state=lambda *_: JointState(()))


class _Values:
    """Draws stand-ins for weights."""

    def __init__(self, model: Decoder, dtype: torch.dtype, generator: torch.Generator) -> None:
        self._device, self._dtype, self._generator = model.device, dtype, generator
        sizes = [0]
        for module in model.modules():
            shapes = [own.shape for own in module.parameters(recurse=False)]
            shapes += [module.weight.shape] if isinstance(module, QuantizedLayer) else []
            sizes += [_extent(module, shape) for shape in shapes]
        period = self._normal(_PERIOD) / math.sqrt(model.config.hidden_size)
        self._shared = period.repeat(max(sizes) // _PERIOD + 2)

    def __call__(self, module: nn.Module, shape: torch.Size) -> Tensor:
        if len(shape) < 2:  # these suit a gain, a decay, a logit and a logarithm alike
            values = torch.rand(shape, generator=self._generator, device="cpu") / 2 + 0.25
            return values.to(self._device, self._dtype)
        if shape[-1] < _NARROW:
            return self._normal(*shape) / math.sqrt(max(shape[-1], 1))
        start = int(torch.randint(_PERIOD // 64, (), generator=self._generator, device="cpu")) * 64
        if type(module) in _OVERLAPPING:
            return self._shared.as_strided(shape, (_STEP, *shape[2:], 1), start)
        return self._shared[start : start + shape.numel()].view(shape)

    def _normal(self, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=self._generator, device="cpu")
        return values.to(self._device, self._dtype)


class _FloatWeight(nn.Module):
    """Takes the place of a `QuantizedWeight`, whose products also round their inputs."""

    def __init__(self, values: Tensor) -> None:
        super().__init__()
        self.values, self.shape = values, values.shape
        self.dtype, self.device = values.dtype, values.device

    def project(self, x: Tensor, bias: Tensor | None, **_: object) -> Tensor:
        return ops.linear(x, self.values, bias)

    def project_chosen(self, x: Tensor, experts: Tensor, bias: Tensor | None, **_: bool) -> Tensor:
        return ops.expert_linear(x, experts, self.values, bias=bias)

    def project_heads(self, x: Tensor, **options: Any) -> Tensor:
        return head_linear(x, self.values, **options)

    def look_up(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        return nn.functional.embedding(ids, self.values).to(dtype)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        return self.values.to(dtype or self.dtype)


def _refill(container: Any, items: Any) -> None:
    if isinstance(container, dict):  # never emptied, since it may be a module's own attributes
        container.update(items)
        for key in container.keys() - items.keys():
            del container[key]
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)


def _extent(module: nn.Module, shape: torch.Size) -> int:
    """Return how many of the shared values a stand-in spans."""
    if type(module) in _OVERLAPPING and len(shape) > 1:
        return shape[0] * _STEP + math.prod(shape[1:])
    return shape.numel()


def _copied(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    widens = dtype == torch.float32 and tensor.dtype in (torch.bfloat16, torch.float16)
    return tensor.detach().to(dtype if widens else tensor.dtype, copy=True)


@contextmanager
def _without_tf32() -> Iterator[None]:
    """TF32 keeps only 10 bits of each factor in a matmul or a convolution."""
    backends: Any = torch.backends
    settings = [backends.cuda.matmul, backends.cudnn.conv]
    before = [setting.fp32_precision for setting in settings]
    try:
        for setting in settings:
            setting.fp32_precision = "ieee"
        yield
    finally:
        for setting, precision in zip(settings, before, strict=True):
            setting.fp32_precision = precision
