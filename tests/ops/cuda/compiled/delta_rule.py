"""Calls of the gated delta rule."""

import torch
from compiled.tensors import floats, integers, wide

from boostr.ops.cuda import delta, delta_gradients


def every_kernel(depth, width, *, marked):
    q, v, a = floats(2, 256, 16, depth), floats(2, 256, 32, width), floats(2, 256, 32)
    inputs, rates, state = (q, q, v, a, a), (wide(32), wide(32)), wide(2, 32, depth, width)
    marks = {"mask": torch.empty(2, 256, dtype=torch.bool), "seq_idx": integers(2, 256)}
    options = marks | {"initial_state": state}
    options = {"beta_scale": 1.0} | (options if marked else dict.fromkeys(options))
    delta.rule(*inputs, *rates, **options)
    delta_gradients.backward(v, state, [], *inputs, *rates, **options)
    delta.rule(*(t[:, :8] for t in inputs), *rates, **options)
    delta.step(*(t[:, 0] for t in inputs), *rates, state, beta_scale=1.0, mask=None)


def calls_of_qwen():
    every_kernel(128, 128, marked=False)


def calls_of_the_widest_keys():
    every_kernel(delta.MAX_KEY_WIDTH, 128, marked=True)
