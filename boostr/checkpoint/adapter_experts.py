"""Adapters on experts and routers, as peft holds them under `target_parameters`.

E experts, R rank, K input width, N output width. peft adapts each of transformers' two stacks as a
whole, with A [E * R, K] and B [N, R * E]. The first stack holds the gate and the up projection.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from boostr.lora.layers import Adapted
from boostr.models import Decoder
from boostr.models.layers import FusedGatedMLP, GatedMLP, MixtureOfExperts
from boostr.models.registry import Family
from boostr.quant.layers import STACKS


@dataclass(frozen=True)
class Stack:
    """One of transformers' parameters, and the layers that it is made of here."""

    module: str  # transformers' path of the experts
    leaf: str
    layers: dict[str, Any]  # by their paths, in the order of their rows

    @property
    def path(self) -> str:
        return f"{self.module}.{self.leaf}"

    @property
    def shape(self) -> tuple[int, int, int]:
        """E, N and K."""
        count, _, inputs = next(iter(self.layers.values())).weight.shape
        return count, sum(layer.weight.shape[1] for layer in self.layers.values()), inputs


def mixtures(model: Decoder, family: Family) -> Iterator[tuple[str, str, list[Stack]]]:
    """For each mixture of experts: its router's path here and in transformers, and its stacks."""
    for path, mixture in model.named_modules():
        if not isinstance(mixture, MixtureOfExperts):
            continue
        weight = family.adapter_name(family.checkpoint_name(f"{path}.gate.weight"))
        router = weight.removesuffix(".weight")
        module = f"{router.rpartition('.')[0]}.experts"
        children = mixture.experts.named_children()
        layers = [(f"{path}.experts.{name}", layer) for name, layer in children if _is_stack(layer)]
        is_gated = isinstance(mixture.experts, GatedMLP | FusedGatedMLP)
        up = Stack(module, "gate_up_proj" if is_gated else "up_proj", dict(layers[:-1]))
        down = Stack(module, "down_proj", dict(layers[-1:]))
        yield f"{path}.gate", router, [stack for stack in (up, down) if stack.layers]


def wrapped(stacks: list[Stack]) -> Iterator[tuple[str, Stack]]:
    """A mixture's adapted stacks, each after the path under which peft stores its factors.

    peft wraps the experts once for each stack, and the first lies innermost.
    """
    for depth, stack in enumerate(reversed(stacks)):
        yield stack.module + ".base_layer" * depth, stack


def _is_stack(layer: nn.Module) -> bool:
    return isinstance(getattr(layer, "base_layer", layer), STACKS)


def joined(stack: Stack) -> tuple[Tensor, Tensor, int, float]:
    """peft's A, B, rank and scale. Each layer has a share of the rank, so B is block diagonal."""
    adapted = [layer for layer in stack.layers.values() if isinstance(layer, Adapted)]
    count, outputs, inputs = stack.shape
    rank, scale = max(layer.rank for layer in adapted), adapted[0].scale or 1.0
    whole, first = rank * len(stack.layers), 0
    down, up = (
        adapted[0].lora_A.new_zeros(count, *shape) for shape in ((whole, inputs), (outputs, whole))
    )
    for number, layer in enumerate(stack.layers.values()):
        rows = slice(first, first := first + layer.weight.shape[1])
        if isinstance(layer, Adapted):
            ranks = slice(number * rank, number * rank + layer.rank)
            down[:, ranks] = layer.lora_A.detach()
            up[:, rows, ranks] = layer.lora_B.detach() * (layer.scale / scale)
    return down.flatten(0, 1), up.permute(1, 2, 0).flatten(1), whole, scale


def parted(
    stack: Stack, down: Tensor, up: Tensor, *, is_ours: bool
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each layer's path, A [E, R, K] and B [E, N, R]. `is_ours` says that `joined` made them."""
    count = stack.shape[0]
    down, up = down.unflatten(0, (count, -1)), up.unflatten(1, (-1, count)).permute(2, 0, 1)
    sizes = [layer.weight.shape[1] for layer in stack.layers.values()]
    for number, (path, rows) in enumerate(zip(stack.layers, up.split(sizes, 1), strict=True)):
        share = down.shape[1] // len(sizes)
        ranks = slice(number * share, (number + 1) * share) if is_ours else slice(None)
        if not is_ours or torch.any(down[:, ranks]):
            yield path, down[:, ranks], rows[..., ranks]
