"""Calls of the kernels that work row by row."""

import torch
from compiled.tensors import floats, integers, wide

from boostr.ops.cuda import activation, clipping, fp8, launch, loss, norm, rope, sampling


def calls_by_row():
    for width in 1024, 4096:
        x, weight = floats(64, width), floats(width)
        gate = x if width == 1024 else None
        norm.gated_forward(x, gate, weight, 1e-5, groups=1)
        norm.gated_backward(x, ["weight"], x, gate, weight, 1e-5, groups=1)
    head = floats(64, 128)
    norm.post_gated_forward(head, head, head[0], 1e-5)
    norm.post_gated_backward(head, ["weight"], head, head, head[0], 1e-5)
    norm.layer_forward(x, weight, weight, 1e-5)
    norm.layer_backward(x, ["weight"], x, weight, weight, 1e-5)
    activation.clamped(x, alpha=1.7, limit=7.0)
    activation.clamped_backward(floats(64, 2048), [], x, alpha=1.7, limit=7.0)
    for gelu in False, True:
        activation.forward(x, x, gelu=gelu)
        activation.backward(x, [], x, x, gelu=gelu)
    heads, table = floats(2, 32, 64, 128), wide(128, 64)
    rope.forward(heads, table, table, positions=integers(2, 64))
    rope.forward(heads, table, table, positions=None, interleaved=True)
    sampling.greedy(x)
    loss.row_losses(x, integers(64), True)
    for kernel, last in (clipping._measure, 2), (clipping._rescale, 1):
        extra = torch.empty(last, dtype=torch.float64)
        launch.launch(kernel, (1,), x, integers(3), extra, **clipping.TILING)
    fp8.quantize(x, format="e4m3", granularity="tensor", scale=None)
    fp8.quantize(x, format="e5m2", granularity=(32, 128), scale=None)
