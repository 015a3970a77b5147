"""Shows the decoder's children under the paths that they have in transformers' model.

peft names an adapter's tensors by those paths, and Trainer uses them to choose what to decay.
"""

from collections import UserDict
from typing import Any, Self

from torch import nn

from boostr.models import Decoder
from boostr.models.registry import find_family
from boostr.runtime.memory import end_training


def stated_type(decoder: Decoder) -> str:
    """Return the checkpoint's `model_type`, which may be that of a multimodal model."""
    origin = decoder.metadata.origin
    return (origin and origin.model_type) or decoder.config.model_type


def transformers_path(decoder: Decoder, path: str) -> str:
    """Convert the path of one of the decoder's modules to its path in transformers' model."""
    family = find_family(decoder.config.model_type)
    stored = family.checkpoint_name(f"{path}.weight")
    return family.inside(stated_type(decoder)).adapter_name(stored).removesuffix(".weight")


class SharedModules(UserDict[str, Any]):
    """A module's `_modules` that shares entries with the decoder's, so a swap reaches both.

    `data` maps each name to the dict that holds the child, and to the child's key in that dict.
    """

    def __getitem__(self, name: str) -> Any:
        holder, key = self.data[name]
        return holder[key]

    def __setitem__(self, name: str, module: Any) -> None:
        holder, key = self.data.setdefault(name, ({}, name))
        holder[key] = module


class View(nn.Module):
    """A module that shares some of a decoder's children, without the decoder being its child."""

    _decoder: Decoder

    def _view(self, decoder: Decoder) -> None:
        vars(self).update(_decoder=decoder, _modules=SharedModules())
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
    """Put the decoder's children under `root`, with a `kind` per level, and return their paths."""
    decoder = root._decoder
    paths = {child: transformers_path(decoder, child) for child in decoder._modules}
    for child, path in paths.items():
        *levels, name = path.split(".")
        parent: Any = root
        for level in levels:
            if level not in parent._modules:
                parent._modules[level] = kind(decoder)
            parent = parent._modules[level]
        parent._modules.data[name] = decoder._modules, child
    vars(root).update(_parameters=decoder._parameters, _buffers=decoder._buffers)
    vars(root).update(_non_persistent_buffers_set=decoder._non_persistent_buffers_set)
    return paths
