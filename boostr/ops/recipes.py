"""Lets a projection keep the way to make its input, instead of the input.

A norm or a gated activation keeps its own inputs for its gradient anyway, and running it again
costs a few thousandths of a step. That spares a third of a Llama block's memory.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary


class Recipe(NamedTuple):
    make: Callable[..., Tensor]
    inputs: tuple[Tensor, ...]


_recipes = WeakTensorKeyDictionary()


def with_recipe(out: Tensor, make: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Note that `out` is `make(*inputs)`, for as long as it lives."""
    _recipes[out] = Recipe(make, inputs), _versions(out, *inputs)
    return out


def recipe_of(x: Tensor) -> Recipe:
    """At worst, x is its own."""
    if noted := _recipes.get(x):
        recipe: Recipe = noted[0]
        if noted[1] == _versions(x, *recipe.inputs):
            return recipe
    return Recipe(_same, (x,))


def _versions(*tensors: Tensor) -> list[int]:
    return [tensor._version for tensor in tensors]


def _same(x: Tensor) -> Tensor:
    return x
