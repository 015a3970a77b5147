"""Calls of the convolution and of Mamba2's scan."""

import math

import torch
from compiled.tensors import floats, integers, wide

from boostr.ops.cuda import conv, ssd, ssd_gradients, ssd_step


def calls_of_mamba2():
    x, taps, bias = floats(2, 256, 5376), floats(5376, 4), floats(5376)
    marks = {"mask": torch.empty(2, 256, dtype=torch.bool), "seq_idx": integers(2, 256)}
    state = floats(2, 3, 5376)
    conv.forward(x[:, :1], taps, bias, activation="silu", state=state, mask=None, seq_idx=None)
    conv.forward(x, taps, bias, activation="silu", state=state, **marks)
    conv.backward(x, ["weight"], x, taps, bias, activation="silu", state=None, **marks)
    x, dt, a, b = floats(2, 256, 80, 64), floats(2, 256, 80), wide(80), floats(2, 256, 1, 128)
    state = wide(2, 80, 64, 128)
    options = dict(d=floats(80), dt_bias=floats(80), dt_softplus=True, dt_limit=(0, math.inf))
    scan = options | marks | {"chunk_size": 256, "initial_state": state}
    ssd.scan(x, dt, a, b, b, **scan)
    ssd_gradients.backward(x, state, [], x, dt, a, b, b, **scan)
    for depth in 128, 256:
        b, state = floats(2, 1, depth), wide(2, 80, 64, depth)
        ssd_step.step(x[:, 0], dt[:, 0], a, b, b, state, **options, mask=None, logarithm=True)


def calls_of_short_convolutions():
    """LFM2's has three taps and no activation. Neither it nor Qwen3.5's has a bias."""
    for count, activation in (3, None), (4, "silu"):
        x, taps, state = floats(2, 256, 2048), floats(2048, count), floats(2, count - 1, 2048)
        options = {"activation": activation, "mask": None, "seq_idx": None}
        conv.forward(x[:, :1], taps, None, state=state, **options)
        conv.forward(x, taps, None, state=None, **options)
        conv.backward(x, ["weight"], x, taps, None, state=None, **options)
