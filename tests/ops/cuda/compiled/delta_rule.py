"""Calls of the gated delta rule."""

import torch
from compiled.tensors import floats, integers, wide

from boostr.ops.cuda import delta


def calls_of_the_rule():
    marks = {"mask": torch.empty(2, 256, dtype=torch.bool), "seq_idx": integers(2, 256)}
    q, v, a = floats(2, 256, 16, 128), floats(2, 256, 32, 128), floats(2, 256, 32)
    inputs, rates, state = (q, q, v, a, a), (wide(32), wide(32)), wide(2, 32, 128, 128)
    delta.rule(*inputs, *rates, beta_scale=1.0, initial_state=state, **marks)
    delta.step(*(t[:, 0] for t in inputs), *rates, state, beta_scale=1.0, mask=None)
