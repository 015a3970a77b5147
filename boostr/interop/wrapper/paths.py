"""The decoder's children, seen under the paths that transformers gives them in memory.

peft names an adapter's tensors by those paths, and Trainer picks what to decay by them.
"""

from collections.abc import Iterator, MutableMapping
from typing import Any, Self

from torch import nn

from boostr.models import Decoder
from boostr.models.registry import find_family
from boostr.runtime.memory import end_training


def their_path(decoder: Decoder, path: str) -> str:
    """Of one of the decoder's modules."""
    kind, origin = decoder.config.model_type, decoder.metadata.origin
    stored = find_family(kind).checkpoint_name(f"{path}.weight")
    known = find_family((origin and origin.model_type) or kind).adapter_name(stored)
    return known.removesuffix(".weight")


class Children(MutableMapping[str, Any]):
    """Stands in for a module's `_modules`, so that one swapped on either side is so on both."""

    def __init__(self, decoder: Decoder) -> None:
        self._own: dict[str, Any] = {}
        self._shared = decoder._modules
        self._aliases: dict[str, str | None] = {}  # to the decoder's name; None for an own child

    def share(self, name: str, child: str) -> None:
        self._aliases[name] = child

    def __getitem__(self, name: str) -> Any:
        child = self._aliases[name]
        return self._own[name] if child is None else self._shared[child]

    def __setitem__(self, name: str, module: Any) -> None:
        if (child := self._aliases.setdefault(name, None)) is None:
            self._own[name] = module
        else:
            self._shared[child] = module

    def __delitem__(self, name: str) -> None:
        del self._aliases[name]
        self._own.pop(name, None)

    def __iter__(self) -> Iterator[str]:
        return iter(self._aliases)

    def __len__(self) -> int:
        return len(self._aliases)


class View(nn.Module):
    """A module that has some of a decoder's children. The decoder itself is no child of it."""

    _decoder: Decoder

    def _view(self, decoder: Decoder) -> None:
        vars(self).update(_decoder=decoder, _modules=Children(decoder))
        self.training = decoder.training

    def train(self, mode: bool = True) -> Self:
        self._decoder.training = mode
        if not mode:
            end_training()
        return super().train(mode)

    def _replicate_for_data_parallel(self) -> Self:
        raise RuntimeError(
            "nn.DataParallel cannot copy a boostr model. Start a process for each GPU with "
            "torchrun, or show this one a single GPU with CUDA_VISIBLE_DEVICES"
        )


def mount(root: View, kind: type[View]) -> dict[str, str]:
    """Hang the decoder's children below `root`, with a `kind` at each level between.

    Returns the path of each.
    """
    decoder = root._decoder
    paths = {child: their_path(decoder, child) for child in decoder._modules}
    for child, path in paths.items():
        *levels, name = path.split(".")
        parent: Any = root
        for level in levels:
            if level not in parent._modules:
                parent._modules[level] = kind(decoder)
            parent = parent._modules[level]
        parent._modules.share(name, child)
    vars(root).update(_parameters=decoder._parameters, _buffers=decoder._buffers)
    vars(root).update(_non_persistent_buffers_set=decoder._non_persistent_buffers_set)
    return paths
