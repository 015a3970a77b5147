"""The Python side of the kernels that add LoRA updates."""

import torch
from torch import Tensor

from boostr.ops.cpu import forward
from boostr.ops.cpu.attaching import attach_op, is_dense
from boostr.ops.cpu.launch import empty, launch
from boostr.ops.low_rank import add_low_rank


def attach() -> None:
    attach_op(add_low_rank, add, also=_factors_fit)


def _factors_fit(out: Tensor, x: Tensor, down: Tensor, up: Tensor, *_: object) -> bool:
    x_fits = down.dtype != torch.float16 or x.dtype == down.dtype  # rounding x could overflow
    return x_fits and is_dense(down) and (is_dense(up) or is_dense(up.t()))


def add(
    out: Tensor,
    x: Tensor,
    down: Tensor,
    up: Tensor,
    scale: float = 1.0,
    choices: Tensor | None = None,
    spans: Tensor | None = None,
) -> Tensor:
    if not forward.has_few_rows(x) and not is_dense(up.t()):  # many tokens repay a transposition
        launch("cast", (by_rank := empty(up.shape[::-1], up.dtype), up.t(), None))
        up = by_rank.t()
    narrow, total = empty((*x.shape[:-1], len(down)), torch.float32), empty(out.shape, out.dtype)
    launch("low_rank_down", (narrow, up, choices, spans, x, down))
    launch("low_rank_up", (narrow, up, choices, spans, total, out), (scale,))
    return total


def lora_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
) -> Tensor:
    if not forward.has_few_rows(x) and not forward.torch_is_faster(x.dtype):
        return forward.lora_product(x, weight, bias, down, up, scale)[0]
    return add(forward.linear(x, weight, bias), x, down, up, scale)
