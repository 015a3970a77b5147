"""Refuses to save a model that would not load again as it is."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from boostr.checkpoint.placing import skeleton
from boostr.errors import CheckpointError
from boostr.lora.layers import Adapted
from boostr.lora.surgery import plain_state
from boostr.models import Decoder
from boostr.models.layers import Linear
from boostr.models.layers.embedding import Embedding
from boostr.models.layers.linear import StackedLinear
from boostr.models.overrides import forward_of
from boostr.quant.layers import QuantizedLayer
from boostr.runtime.foreign import is_foreign

_WEIGHTED = Linear, StackedLinear, Embedding
# These say how a model trains or runs, or are saved by other means.
_NOT_COMPUTED = {
    "recompute",
    "replayable",
    "packable",
    "dropout",
    "jitter",
    "padding_idx",
    "config",
}
_NOT_COMPUTED |= {*vars(nn.Module()), *Decoder._unwatched}
_PLAIN = bool, int, float, str


def check_fit(model: Decoder) -> None:
    """A checkpoint is tensors and a config, so the config must build these very modules."""
    built = skeleton(model.config)
    held, expected = plain_state(model, merged=False), built.state_dict()
    for name in sorted(held.keys() | expected.keys()):
        if name not in held or name not in expected or held[name].shape != expected[name].shape:
            raise _misfit(f"{name} was added, removed or resized")
    if change := next(_changes("model", model, built), None):
        raise _misfit(change)


def non_finite_parameter(model: nn.Module) -> str | None:
    """The name of the first that holds NaN or an infinity."""
    for name, tensor in model.named_parameters():
        has_floats = tensor.is_floating_point() and tensor.numel() and not tensor.is_meta
        if has_floats and not torch.stack(tensor.detach().aminmax()).isfinite().all():
            return name
    return None


def check_finite(model: nn.Module) -> None:
    if name := non_finite_parameter(model):
        raise CheckpointError(f"cannot save a model whose {name} holds NaN or an infinity")


def _misfit(change: str) -> CheckpointError:
    return CheckpointError(
        f"cannot save a model that no longer fits its config, since it would not load as it is: "
        f"{change}. Make the change in the config or in a family of your own, or save its "
        "state_dict()"
    )


def _changes(path: str, module: Any, built: nn.Module) -> Iterator[str]:
    is_ours = type(module).__module__.startswith("boostr.")
    if forward_of(module) is not type(module).forward or (is_ours and is_foreign(module.forward)):
        yield f"{path}.forward was replaced"
    if isinstance(module, Adapted):
        yield from _changes(path, module.base_layer, built)
    elif isinstance(built, (*_WEIGHTED, nn.Linear)) and _only_applies_its_weight(module):
        if getattr(module, "gain", 1.0) != getattr(built, "gain", 1.0):
            yield f"{path}.gain was changed"
    elif not _is_same_class(type(module), type(built)):
        yield f"{path} is a {type(module).__name__}, and not a {type(built).__name__}"
    else:
        yield from (f"{path}.{name} was changed" for name in _changed_attributes(module, built))
        for name in module._modules.keys() | built._modules.keys():
            own, fresh = module._modules.get(name), built._modules.get(name)
            if own is not None and fresh is not None:
                yield from _changes(f"{path}.{name}", own, fresh)
            elif own is not fresh:
                yield f"{path}.{name} was added or removed"


def _only_applies_its_weight(module: nn.Module) -> bool:
    kinds = nn.Linear, nn.Embedding
    is_torchs = type(module) in kinds and getattr(module, "max_norm", None) is None
    return is_torchs or (
        isinstance(module, (*_WEIGHTED, QuantizedLayer)) and not is_foreign(module.forward)
    )


def _is_same_class(kind: type, built: type) -> bool:
    """FSDP2 derives a class from each module's, and a notebook may define a class again."""
    is_derived = issubclass(kind, built) and kind.__module__.startswith("torch.distributed")
    return is_derived or (kind.__module__, kind.__qualname__) == (
        built.__module__,
        built.__qualname__,
    )


def _changed_attributes(module: nn.Module, built: nn.Module) -> Iterator[str]:
    unsaved = {name: built._buffers[name] for name in built._non_persistent_buffers_set}
    for name, fresh in (vars(built) | unsaved).items():
        # In a user's layer, anything else may be a count or a note that a forward pass keeps.
        is_setting = isinstance(fresh, _PLAIN) and name[0] != "_" and repr(fresh) != "0"
        compared = is_setting or name in unsaved or type(built).__module__.startswith("boostr.")
        ignored = name in _NOT_COMPUTED and (name != "config" or isinstance(built, Decoder))
        if compared and not ignored and not _equal(getattr(module, name, None), fresh):
            yield name


def _equal(own: Any, fresh: Any) -> bool:
    if isinstance(fresh, Tensor):
        if not isinstance(own, Tensor) or own.shape != fresh.shape:
            return False
        return fresh.is_meta or own.is_meta or torch.equal(own.cpu(), fresh.to(own.dtype))
    if hasattr(fresh, "__code__"):  # a function, which each build may define anew
        return bool(getattr(own, "__code__", None) == fresh.__code__)
    is_comparable = dataclasses.is_dataclass(fresh) or isinstance(
        fresh, (*_PLAIN, tuple, list, dict, set)
    )
    return (
        bool(own == fresh)
        if is_comparable
        else own is fresh or (type(own) is type(fresh) and not callable(fresh))
    )
