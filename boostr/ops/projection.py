"""The backward passes of projections, written once over each backend's matrix product.

M rows, K input width, N output width, R rank.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from boostr.ops.arguments import as_rows
from boostr.ops.autograd import Gradients, first_order, recomputation_of

# A slice of the outputs, and those rows of a quantised weight as floats.
Bands = Iterator[tuple[slice, Tensor]]


@dataclass(eq=False)
class Frozen:
    """A quantised weight [N, K], which gets no gradient, as its two products.

    Both take an adapter's `down`, `up` and `scale` last, and return as `Projections.project` does.
    """

    shape: tuple[int, int]
    project: Callable[..., tuple[Tensor, Tensor | None]]  # of x [..., K] and a bias, into any `out`
    transposed: Callable[..., tuple[Tensor, Tensor | None]]  # of a gradient [..., N]


@dataclass(eq=False)
class Projections:
    """A backend's differentiable kernels for `linear`, `lora_linear` and quantised weights."""

    # Takes the arguments of `lora_linear`, where the matrices may be transposed views and the
    # factors may be None. Returns the output, and scale * x @ down.T if there is an adapter.
    project: Callable[..., tuple[Tensor, Tensor | None]]
    product: Callable[..., Tensor]  # (out, a, b, bias=, adds=): out = a @ b + bias, or out += that
    empty: Callable[..., Tensor] = torch.empty

    def linear(self, x: Tensor, weight: Tensor | Frozen, bias: Tensor | None) -> Any:
        return self.lora_linear(x, weight, bias, None, None, 0.0)

    def lora_linear(self, *args: Any) -> Any:
        """The weight may also be `Frozen`."""
        return _Projection.apply(self, *args)  # type: ignore[no-untyped-call]

    def quantized(
        self,
        x: Tensor,
        bias: Tensor | None,
        shape: Any,
        run: Callable[[], Tensor],
        bands: Callable[..., Bands],
    ) -> Tensor:
        """Return `run()`, a product with the frozen weight that `bands(dtype)` dequantises."""
        held = [run]  # it refers to x, which the backward pass does not need
        weight = Frozen(shape, lambda *_: (held.pop()(), None), partial(self.by_bands, bands))
        return cast(Tensor, self.linear(x, weight, bias))

    def by_bands(
        self, bands: Callable[..., Bands], grad: Tensor, down: Any, up: Any, scale: float
    ) -> tuple[Tensor, Tensor | None]:
        """Compute `Frozen.transposed` in floats, one band of the weight at a time."""
        d_out = as_rows(grad)
        for outputs, weight in bands(grad.dtype):
            if outputs.start == 0:  # several products add up in fp32
                dtype = grad.dtype if len(weight) == grad.shape[-1] else torch.float32
                shape = *grad.shape[:-1], weight.shape[1]
                d_x = self.empty(shape, dtype=dtype, device=grad.device)
            self.product(as_rows(d_x), d_out[:, outputs], weight, adds=outputs.start > 0)
        return d_x, self.add_adapter(d_x, grad, down, up, scale)

    def add_adapter(
        self, out: Tensor, x: Tensor, down: Any, up: Any, scale: float
    ) -> Tensor | None:
        """Add any adapter's update to out, and return scale * x @ down.T."""
        if down is None:
            return None
        narrow = x.new_empty(len(rows := as_rows(x)), len(down))
        self.product(narrow, rows, down.to(x.dtype).t()).mul_(scale)
        self.product(as_rows(out), narrow, up.to(x.dtype).t(), adds=True)
        return narrow


class _Projection(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Projections, *args: Any) -> Tensor:
        x, weight, _, down, up, ctx.scale = args
        ctx.frozen = weight if isinstance(weight, Frozen) else None
        out, narrow = weight.project(x, *args[2:]) if ctx.frozen else kernels.project(*args)
        ctx.kernels, ctx.needs = kernels, ctx.needs_input_grad[1:]
        ctx.make_x, inputs = recomputation_of(x) if ctx.needs[1] or ctx.needs[3] else (None, ())
        ctx.save_for_backward(None if ctx.frozen else weight, down, up, narrow, *inputs)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        def empty(*shape: int, dtype: torch.dtype = grad.dtype) -> Any:
            return ctx.kernels.empty(shape, dtype=dtype, device=grad.device)

        weight, down, up, narrow, *inputs = ctx.saved_tensors
        needs, d_out, product = ctx.needs, as_rows(grad), ctx.kernels.product
        d_x = d_weight = d_bias = d_down = d_up = None
        # The input's gradient has the same form as the forward pass, with each matrix transposed.
        adapter = (None, None, 0.0) if down is None else (up.t(), down.t(), ctx.scale)
        if needs[0] and ctx.frozen:
            d_x, d_narrow = ctx.frozen.transposed(grad, *adapter)
        elif needs[0] and down is not None:
            d_x, d_narrow = ctx.kernels.project(grad, weight.t(), None, *adapter)
        elif needs[0]:
            product(as_rows(d_x := empty(*grad.shape[:-1], weight.shape[1])), d_out, weight)
        elif needs[3]:
            d_narrow = product(empty(len(d_out), len(down)), d_out, up.to(grad.dtype)) * ctx.scale
        if inputs:
            x = as_rows(ctx.make_x(*inputs))
        if needs[1]:
            d_weight = product(empty(*weight.shape), d_out.t(), x)
        if needs[2]:
            d_bias = d_out.sum(0, dtype=torch.float32)
        if needs[3]:
            d_down = product(empty(*down.shape, dtype=torch.float32), as_rows(d_narrow).t(), x)
        if needs[4]:
            d_up = empty(*up.shape, dtype=torch.float32)
            product(d_up.t(), as_rows(narrow).t(), d_out)
        return None, d_x, d_weight, d_bias, d_down, d_up, None
