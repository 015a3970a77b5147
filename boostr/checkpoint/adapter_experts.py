"""Convert LoRA factors on experts to and from peft's `target_parameters`.

E experts, R rank, K input width, N output width. transformers holds a layer's experts in two
parameters, the first of which joins the gate and up projections. peft adapts each parameter as a
whole, with A [E * R, K] and B [N, R * E].
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from boostr.lora.layers import Adapted
from boostr.lora.stacks import have_one_down_factor, stacks_of
from boostr.lora.surgery import plain_name
from boostr.models import Decoder
from boostr.models.layers import FusedGatedMLP, GatedMLP, MixtureOfExperts
from boostr.models.layers.mlp import ClampedGatedMLP
from boostr.models.parallel import shares
from boostr.models.registry import Family


@dataclass(frozen=True)
class Stack:
    """One of transformers' parameters, and the layers that make it up in boostr."""

    path: str  # in transformers
    layers: dict[str, Any]  # by their paths in boostr, in the order of their rows
    shapes: list[tuple[int, ...]]  # of their whole weights

    @property
    def is_adapted(self) -> bool:
        return any(isinstance(layer, Adapted) for layer in self.layers.values())

    @property
    def shape(self) -> tuple[int, int, int]:
        """E, N and K."""
        count, _, inputs = self.shapes[0]
        return count, sum(shape[1] for shape in self.shapes), inputs


def mixtures(model: Decoder, family: Family) -> Iterator[tuple[str, str, list[Stack]]]:
    """Yield each MoE layer's router path in boostr and in transformers, and its stacks."""
    cuts = {plain_name(name): share for name, share in shares(model).items()}

    def stack_of(path: str, layers: dict[str, Any]) -> Stack:
        wholes = (cuts.get(f"{own}.weight", layer.weight) for own, layer in layers.items())
        return Stack(path, layers, [tuple(weight.shape) for weight in wholes])

    for path, mixture in model.named_modules():
        if isinstance(mixture, MixtureOfExperts):
            weight = family.adapter_name(family.checkpoint_name(f"{path}.gate.weight"))
            router = weight.removesuffix(".weight")
            # The experts are beside the router, whose weight Gemma 4 keeps in a child, `proj`.
            module = f"{router.removesuffix('.proj').rpartition('.')[0]}.experts"
            layers = [(f"{path}.experts.{n}", layer) for n, layer in stacks_of(mixture).items()]
            is_gated = isinstance(mixture.experts, GatedMLP | FusedGatedMLP | ClampedGatedMLP)
            up = stack_of(
                f"{module}.{'gate_up_proj' if is_gated else 'up_proj'}", dict(layers[:-1])
            )
            down = stack_of(f"{module}.down_proj", dict(layers[-1:]))
            yield f"{path}.gate", router, [stack for stack in (up, down) if stack.layers]


def with_peft_paths(stacks: list[Stack]) -> Iterator[tuple[str, Stack]]:
    """Yield where peft stores each stack's factors. It wraps the module once for each stack."""
    for depth, stack in enumerate(reversed(stacks)):
        yield stack.path.rpartition(".")[0] + ".base_layer" * depth, stack


def needs_own_ranks(model: Decoder, family: Family) -> bool:
    """Whether a gate or up projection has an A to itself, for which peft's format has no place."""
    stacks = (stack for _, _, own in mixtures(model, family) for stack in own)
    return any(s.is_adapted and not have_one_down_factor(s.layers.values()) for s in stacks)


def join_factors(
    stack: Stack, own_ranks: bool = True, whole: Callable[[str], Tensor] | None = None
) -> tuple[Tensor, Tensor, int, float]:
    """Return peft's A, B, rank and scale. `whole` gathers a split model's factor, given its path.

    With `own_ranks`, each layer gets ranks of its own, so B is block diagonal. Without, the layers
    must share their A.
    """
    adapted = [layer for layer in stack.layers.values() if isinstance(layer, Adapted)]
    count, outputs, inputs = stack.shape
    rank, scale = max(layer.rank for layer in adapted), adapted[0].scale or 1.0
    total, first = rank * (len(stack.layers) if own_ranks else 1), 0
    a = adapted[0].lora_A.new_zeros(count, total, inputs)
    b = a.new_zeros(count, outputs, total)
    for number, (path, layer) in enumerate(stack.layers.items()):
        rows = slice(first, first := first + stack.shapes[number][1])
        if isinstance(layer, Adapted):
            ranks = slice(start := number * rank * own_ranks, start + layer.rank)
            names = "lora_A", "lora_B"
            down, up = (whole(f"{path}.{n}") if whole else getattr(layer, n) for n in names)
            a[:, ranks] = down.detach()
            b[:, rows, ranks] = up.detach() * (layer.scale / scale)
    return a.flatten(0, 1), b.permute(1, 2, 0).flatten(1), total, scale


def split_factors(
    stack: Stack, a: Tensor, b: Tensor, were_joined: bool
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yield each layer's path, A [E, R, K] and B [E, N, R]. `were_joined` undoes `own_ranks`."""
    count = stack.shape[0]
    a, b = a.unflatten(0, (count, -1)), b.unflatten(1, (-1, count)).permute(2, 0, 1)
    sizes = [shape[1] for shape in stack.shapes]
    share = a.shape[1] // len(sizes)
    for number, (path, rows) in enumerate(zip(stack.layers, b.split(sizes, 1), strict=True)):
        ranks = slice(number * share, (number + 1) * share) if were_joined else slice(None)
        if not were_joined or torch.any(a[:, ranks]):
            yield path, a[:, ranks], rows[..., ranks]
