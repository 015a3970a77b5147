"""The backward passes of projections, written once over each backend's matrix product.

M rows, K input width, N output width, R rank.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from boostr.ops.arguments import as_rows
from boostr.ops.autograd import Gradients, first_order, recomputation_of

# A slice of the outputs, and those rows of a quantised weight as floats.
Bands = Iterator[tuple[slice, Tensor]]


@dataclass(eq=False)
class Projections:
    """A backend's differentiable kernels for `linear`, `lora_linear` and quantised weights."""

    # Takes the arguments of `lora_linear`, where the matrices may be transposed views and the
    # factors may be None. Returns the output, and scale * x @ down.T if there is an adapter.
    project: Callable[..., tuple[Tensor, Tensor | None]]
    product: Callable[..., Tensor]  # (out, a, b, bias=, adds=): out = a @ b + bias, or out += that
    empty: Callable[..., Tensor] = torch.empty

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        return self.lora_linear(x, weight, bias, None, None, 0.0)

    def lora_linear(self, *args: Any) -> Any:
        return _Float.apply(self, *args)  # type: ignore[no-untyped-call]

    def quantized(
        self, x: Tensor, bias: Tensor | None, run: Callable[[], Tensor], bands: Callable[..., Bands]
    ) -> Tensor:
        """Return `run()`, a product with the frozen weight that `bands(dtype)` dequantises."""
        return _Quantized.apply(self, x, bias, run, bands)  # type: ignore[no-untyped-call,no-any-return]


class _Float(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Projections, *args: Any) -> Tensor:
        x, weight, _, down, up, ctx.scale = args
        out, narrow = kernels.project(*args)
        ctx.kernels, ctx.needs = kernels, ctx.needs_input_grad[1:]
        ctx.make_x, inputs = recomputation_of(x) if ctx.needs[1] or ctx.needs[3] else (None, ())
        ctx.save_for_backward(weight, down, up, narrow, *inputs)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        def empty(*shape: int, dtype: torch.dtype = grad.dtype) -> Any:
            return ctx.kernels.empty(shape, dtype=dtype, device=grad.device)

        weight, down, up, narrow, *inputs = ctx.saved_tensors
        needs, d_out, product = ctx.needs, as_rows(grad), ctx.kernels.product
        d_x = d_weight = d_bias = d_down = d_up = None
        if needs[0] and down is not None:  # the same form as the forward pass, transposed
            d_x, d_narrow = ctx.kernels.project(grad, weight.t(), None, up.t(), down.t(), ctx.scale)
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


class _Quantized(torch.autograd.Function):
    """The weight gets no gradient, so x need not be saved."""

    @staticmethod
    def forward(ctx: Any, kernels: Projections, x: Tensor, bias: Any, run: Any, bands: Any) -> Any:
        ctx.kernels, ctx.bands, ctx.shape = kernels, bands, x.shape
        return run()

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        d_out, d_x, d_bias = as_rows(grad), None, None
        for outputs, weight in ctx.bands(grad.dtype) if ctx.needs_input_grad[1] else ():
            if d_x is None:  # several bands add up in fp32
                dtype = grad.dtype if len(weight) == grad.shape[-1] else torch.float32
                d_x = ctx.kernels.empty(ctx.shape, dtype=dtype, device=grad.device)
            ctx.kernels.product(as_rows(d_x), d_out[:, outputs], weight, adds=outputs.start > 0)
        if ctx.needs_input_grad[2]:
            d_bias = d_out.sum(0, dtype=torch.float32)
        return None, d_x, d_bias, None, None
