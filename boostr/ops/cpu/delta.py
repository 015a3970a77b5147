"""The Python side of the gated delta rule. `ops/delta.py` has the shapes."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from boostr.ops.autograd import NamedGradients, modified
from boostr.ops.cpu.attaching import attach_op, attach_pair, state_fits
from boostr.ops.cpu.launch import empty, launch
from boostr.ops.delta import gated_delta_rule, gated_delta_step


def attach() -> None:
    attach_pair(gated_delta_rule, scan, backward, copied=["initial_state"], materialize_grads=False)
    attach_op(gated_delta_step, step, also=state_fits)


def scan(*args: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    _, k, v = args[:3]
    batch, _, heads, width = v.shape
    y, final = empty(v.shape, v.dtype), empty((batch, heads, k.shape[3], width), torch.float32)
    launch("gated_delta_rule", (y, *args, *_optional(options), final), (options["beta_scale"],))
    return y, final


def step(*args: Tensor, beta_scale: float, mask: Tensor | None) -> Tensor:
    *inputs, state = args
    y = empty(inputs[2].shape, inputs[2].dtype)
    launch("gated_delta_step", (y, *inputs, mask, modified(state)), (beta_scale,))
    return y


def backward(
    d_y: Tensor | None,
    d_final: Tensor | None,
    needs: Collection[str],
    *args: Tensor,
    **options: Any,
) -> NamedGradients:
    (q, k, v, a, b), initial = args[:5], options["initial_state"]
    batch, length, heads, _ = v.shape
    groups, width = k.shape[2:]
    shared = heads > groups  # then the value heads' parts are summed, in fp32
    d_q, d_k = (
        empty((batch, length, heads, width), torch.float32 if shared else t.dtype) for t in (q, k)
    )
    d_v, d_a, d_b = (empty(t.shape, t.dtype) for t in (v, a, b))
    by_head = empty((batch, heads, 2), torch.float32)
    d_initial = empty(initial.shape, initial.dtype) if "initial_state" in needs else None
    given = torch.zeros_like(v) if d_y is None else d_y, *args, *_optional(options), d_final
    results = d_q, d_k, d_v, d_a, d_b, by_head, d_initial
    launch("gated_delta_rule_backward", (*given, *results), (options["beta_scale"],))
    if shared:
        d_q, d_k = (d.view(batch, length, groups, -1, width).sum(3) for d in (d_q, d_k))
    d_a_log, d_dt_bias = by_head.sum(0).unbind(1)
    found = {"q": d_q, "k": d_k, "v": d_v, "a": d_a, "b": d_b}
    return found | {"a_log": d_a_log, "dt_bias": d_dt_bias, "initial_state": d_initial}


def _optional(options: dict[str, Any]) -> tuple[Tensor | None, ...]:
    return options["mask"], options["initial_state"], options["seq_idx"]
