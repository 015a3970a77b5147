"""Finds what can be saved of a model whose blocks were removed, repeated or wrapped."""

import copy
from contextlib import suppress
from typing import cast

from torch import nn

from boostr.checkpoint.building import build_on_meta
from boostr.errors import CheckpointError
from boostr.lora.layers import Adapted, outer_shape
from boostr.lora.token_rows import TokenRows
from boostr.models import Config, Decoder
from boostr.models.layers.linear import StackedLinear
from boostr.models.parallel import group_of, split
from boostr.models.wrappers import is_builtin
from boostr.quant.layers import QuantizedLayer

_WEIGHTED = nn.Linear, nn.Embedding, StackedLinear, QuantizedLayer, Adapted, TokenRows
_DEPTHS = "num_hidden_layers", "n_layer"


def reshaped(model: Decoder, *, unwrap: bool) -> tuple[Decoder, Decoder, dict[str, nn.Module]]:
    """Return a view of the model to save, what its config builds, and the wrappers left out.

    The view shares the model's tensors. Its config has the model's number of blocks where that is
    all that a config needs, and each use of a repeated layer is a module of its own.
    """
    built = build_on_meta(model.config)
    if len(model.layers) != len(built.layers) and (config := _with_depth(model)):
        model, built = copy.copy(model), build_on_meta(config)
        model.config = config
    if group := group_of(model):
        split(built, group.mesh)
    viewer = _Viewer(unwrap)
    return cast(Decoder, viewer.view("", model, built)), built, viewer.wrappers


class _Viewer:
    """A recursive closure would be a reference cycle, which would keep the model's weights."""

    def __init__(self, unwraps: bool) -> None:
        self.unwraps = unwraps
        self.wrappers: dict[str, nn.Module] = {}
        self.seen: set[nn.Module] = set()

    def view(self, path: str, module: nn.Module, fresh: nn.Module) -> nn.Module:
        if self.unwraps and not is_builtin(module) and len(inner := _alike(module, fresh)) == 1:
            self.wrappers.update({} if inner[0] is module else {path: module})
            module = inner[0]
        is_repeat = module in self.seen and fresh not in self.seen
        self.seen.update((module, fresh))
        children = dict(module._modules)
        for name, child in children.items():
            if child is not None and (own := fresh._modules.get(name)) is not None:
                children[name] = self.view(f"{path}.{name}".removeprefix("."), child, own)
        if is_repeat or children != module._modules:
            module = copy.copy(module)
            module._modules = children
        return module


def _alike(module: nn.Module, fresh: nn.Module) -> list[nn.Module]:
    """Return the outermost modules, from this one inwards, that could take the place of `fresh`."""
    if isinstance(module, _WEIGHTED) and isinstance(fresh, _WEIGHTED):
        return [module] if outer_shape(module) == outer_shape(fresh) else []
    if type(module).__qualname__ == type(fresh).__qualname__ or isinstance(module, type(fresh)):
        return [module]
    return [found for inner in module.children() for found in _alike(inner, fresh)]


def _with_depth(model: Decoder) -> Config | None:
    """Return the config for the model's number of blocks, unless it tells the blocks apart."""
    if model.metadata.unread:  # those tensors' names may count on from the last block
        return None
    values, depth = model.config.to_dict(), len(model.layers)
    for key, items in values.items():
        if "layer" in key and isinstance(items, list | tuple) and items:
            if len(items) != model.config.num_hidden_layers or any(i != items[0] for i in items):
                return None
            values[key] = [items[0]] * depth
    values |= {key: depth for key in _DEPTHS if key in values}
    with suppress(CheckpointError):
        return type(model.config).from_dict(values)
    return None
