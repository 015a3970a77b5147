"""Products with float weights. M rows, K input width, N output width, R rank.

A single row uses boostr's own kernel. For more rows, cuBLAS is faster.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from boostr.ops.arguments import as_rows, tensors_in
from boostr.ops.cuda import one_row
from boostr.ops.cuda.launch import lacks_tensor_cores
from boostr.ops.cuda.weights import of_floats
from boostr.ops.projection import Projections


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


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    trains = weight.requires_grad and torch.is_grad_enabled()
    return (trained.linear if trains else F.linear)(x, weight, bias)


def product(
    out: Tensor, a: Tensor, b: Tensor, *, bias: Tensor | None = None, adds: bool = False
) -> Tensor:
    """Set out = a @ b + bias, or add a @ b to out if `adds`. out may be fp32 when a is not."""
    if out.dtype != a.dtype == torch.bfloat16 and lacks_tensor_cores(a.device):
        # Before Ampere, torch refuses to give an fp32 result for bf16 factors.
        rounded = product(a.new_empty(out.shape), a, b, bias=bias)
        return out.add_(rounded) if adds else out.copy_(rounded)
    options: dict[str, Any] = {"out": out}
    if out.dtype != a.dtype and out.is_cuda:
        options["out_dtype"] = out.dtype
    elif out.dtype != a.dtype:  # in the interpreter
        a, b = a.float(), b.float()
    term = out if adds else bias
    return torch.mm(a, b, **options) if term is None else torch.addmm(term, a, b, **options)


def _project(
    x: Tensor, weight: Tensor, bias: Tensor | None, down: Any, up: Any, scale: float
) -> tuple[Tensor, Tensor | None]:
    """Write the adapter's update first, so that the large matmul adds to it for free."""
    out, rows, narrow = x.new_empty(*x.shape[:-1], len(weight)), as_rows(x), None
    if down is not None:
        narrow = F.linear(rows, down.to(x.dtype)).mul_(scale)
        product(as_rows(out), narrow, up.to(x.dtype).t(), bias=bias)
    product(as_rows(out), rows, weight.t(), bias=bias, adds=narrow is not None)
    return out, narrow


trained = Projections(_project, product)
