"""Products with float weights. M rows, K input width, N output width, R rank.

A single row uses boostr's own kernel. For more rows, cuBLAS is faster.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from boostr.ops.arguments import as_rows, tensors_in
from boostr.ops.autograd import Gradients, first_order, recomputation_of
from boostr.ops.cuda import one_row
from boostr.ops.cuda.weights import of_floats


def is_one_row(x: Tensor, *others: object) -> bool:
    return x.numel() == x.shape[-1] and all(t.is_contiguous() for t in tensors_in(others))


def linear_of_row(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return one_row.project(x, [of_floats(weight, bias)], dtype=x.dtype)[0]


def lora_linear_of_row(
    x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
) -> Tensor:
    [narrow] = one_row.project(x, [of_floats(down)], dtype=down.dtype)
    [update] = one_row.project(narrow.mul_(scale), [of_floats(up)], dtype=x.dtype)
    return one_row.project(x, [of_floats(weight, bias)], dtype=x.dtype, residual=update)[0]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not (weight.requires_grad and torch.is_grad_enabled()):
        return F.linear(x, weight, bias)
    return _Linear.apply(x, weight, bias, None, None, 0.0)  # type: ignore[no-untyped-call,no-any-return]


def lora_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
) -> Tensor:
    return _Linear.apply(x, weight, bias, down, up, scale)  # type: ignore[no-untyped-call,no-any-return]


def product(
    out: Tensor, a: Tensor, b: Tensor, *, bias: Tensor | None = None, adds: bool = False
) -> Tensor:
    """Set out = a @ b + bias, or add a @ b to out if `adds`. out may be fp32 when a is not."""
    options: dict[str, Any] = {"out": out}
    if out.dtype != a.dtype and out.is_cuda:
        options["out_dtype"] = out.dtype
    elif out.dtype != a.dtype:  # in the interpreter
        a, b = a.float(), b.float()
    term = out if adds else bias
    return torch.mm(a, b, **options) if term is None else torch.addmm(term, a, b, **options)


class _Linear(torch.autograd.Function):
    """`lora_linear`, or `linear` if `down` and `up` are None. Recomputes x where it can.

    The adapter's update is written first, so that the large matmul adds to it for free.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        down: Tensor | None,
        up: Tensor | None,
        scale: float,
    ) -> Tensor:
        out, rows, narrow = x.new_empty(*x.shape[:-1], len(weight)), as_rows(x), None
        if down is not None and up is not None:
            narrow = F.linear(rows, down.to(x.dtype)).mul_(scale)
            product(as_rows(out), narrow, up.to(x.dtype).t(), bias=bias)
        product(as_rows(out), rows, weight.t(), bias=bias, adds=narrow is not None)
        needs = ctx.needs_input_grad
        ctx.make_x, inputs = recomputation_of(x) if needs[1] or needs[3] else (None, ())
        ctx.scale = scale
        ctx.save_for_backward(weight, down, up, narrow, *inputs)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        weight, down, up, narrow, *inputs = ctx.saved_tensors
        needs, d_out = ctx.needs_input_grad, as_rows(grad).contiguous()
        d_x = d_weight = d_bias = d_down = d_up = None
        if down is not None:
            d_narrow = torch.mm(d_out, up.to(grad.dtype)).mul_(ctx.scale)
        if needs[0]:
            d_x = grad.new_empty(*grad.shape[:-1], weight.shape[1])
            if down is not None:
                product(as_rows(d_x), d_narrow, down.to(grad.dtype))
            product(as_rows(d_x), d_out, weight, adds=down is not None)
        if inputs:
            x = as_rows(ctx.make_x(*inputs))
        if needs[1]:
            d_weight = d_out.t() @ x
        if needs[2]:
            d_bias = d_out.sum(0, dtype=torch.float32)
        if needs[3]:
            d_down = product(x.new_empty(down.shape, dtype=torch.float32), d_narrow.t(), x)
        if needs[4]:
            d_up = product(grad.new_empty(up.shape, dtype=torch.float32), d_out.t(), narrow)
        return d_x, d_weight, d_bias, d_down, d_up, None
