"""The Python side of the products by head. `ops/heads.py` has the shapes."""

from typing import Any

import torch
from torch import Tensor

from boostr.ops.arguments import Args
from boostr.ops.cpu import quantized
from boostr.ops.cpu.attaching import attach_op, is_dense
from boostr.ops.cpu.launch import empty, launch
from boostr.ops.heads import Rows, fp8_head_linear, head_linear, int_head_linear


def attach() -> None:
    attach_op(head_linear, _linear, also=lambda x, weight, **_: is_dense(weight))
    attach_op(int_head_linear, _int_linear, also=quantized.tiles_fit, reads=quantized.reads_codes)
    attach_op(fp8_head_linear, _fp8_linear, also=_is_e4m3, reads=quantized.reads_fp8)


def _linear(x: Tensor, weight: Tensor, **part: Any) -> Tensor:
    return _project("head_linear", x, (weight,), tuple(weight.shape), (), **part)


def _int_linear(x: Tensor, codes: Tensor, scales: Tensor, **options: Any) -> Tensor:
    weight = codes, quantized.native_scales(scales)
    layout, part = quantized.native_layout(codes, scales, options), options["rows"]
    return _project(
        "int_head_linear", x, weight, options["shape"], layout, part, options["transposed"]
    )


def _fp8_linear(x: Tensor, q: Tensor, scale: Tensor, **options: Any) -> Tensor:
    scale, block = quantized.as_grid(q, scale, options.pop("granularity"))
    return _project("fp8_head_linear", x, (q, scale), tuple(q.shape), block, **options)


def _project(
    kernel: str, x: Tensor, weight: Args, shape: Args, layout: Args, rows: Rows, transposed: bool
) -> Tensor:
    out = empty((*x.shape[:2], shape[1] if transposed else rows[1] - rows[0]), x.dtype)
    launch(kernel, (out, x, *weight), (shape[0], rows[0], bool(transposed), *layout))
    return out


def _is_e4m3(x: Tensor, q: Tensor, *_: object, **__: object) -> bool:
    return q.dtype == torch.float8_e4m3fn
