"""The Python side of routing. `ops/routing.py` has the shapes."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from boostr.ops import routing
from boostr.ops.autograd import NamedGradients
from boostr.ops.cpu.attaching import attach_op, attach_pair
from boostr.ops.cpu.launch import empty, launch


def attach() -> None:
    attach_op(routing.route, route, trained_route)
    attach_pair(routing.combine_experts, combine, combine_backward)


def route(logits: Tensor, top_k: int, **options: Any) -> tuple[Tensor, Tensor]:
    weights, experts = (empty((len(logits), top_k), t) for t in (torch.float32, torch.int64))
    scalars = options["scoring"] == "sigmoid", bool(options["normalize"]), options["scale"]
    others = tuple(options[name] for name in ("groups", "top_groups", "eps", "rated_by"))
    launch("route", (weights, experts, logits, options["bias"]), scalars + others)
    return weights, experts


def combine(outputs: Tensor, weights: Tensor) -> Tensor:
    out = empty((len(outputs), outputs.shape[2]), outputs.dtype)
    launch("combine_experts", (out, outputs, weights))
    return out


def combine_backward(
    grad: Tensor, needs: Collection[str], outputs: Tensor, weights: Tensor
) -> NamedGradients:
    d_outputs, d_weights = empty(outputs.shape, outputs.dtype), empty(weights.shape, torch.float32)
    launch("combine_experts_backward", (d_outputs, d_weights, grad, outputs, weights))
    return {"outputs": d_outputs, "weights": d_weights}


def trained_route(logits: Tensor, top_k: int, **options: Any) -> tuple[Tensor, Tensor]:
    experts = route(logits, top_k, **options)[1]
    return routing.weights_of(logits, experts, **options), experts
