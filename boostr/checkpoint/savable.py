"""Refuse to save a model that would not load back the same."""

import dataclasses
import warnings
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from boostr.checkpoint.gathering import plain_shares
from boostr.checkpoint.reshaped import reshaped
from boostr.checkpoint.teamwork import collective, team_of
from boostr.errors import CheckpointError
from boostr.lora.layers import Adapted
from boostr.lora.surgery import State, plain_state
from boostr.lora.token_rows import TokenRows
from boostr.models import Decoder
from boostr.models.layers import Linear
from boostr.models.layers.embedding import Embedding
from boostr.models.layers.linear import StackedLinear
from boostr.models.overrides import forward_of
from boostr.models.wrappers import is_builtin
from boostr.quant.layers import QuantizedLayer
from boostr.runtime.foreign import is_foreign

_WEIGHTED = Linear, StackedLinear, Embedding
# Attributes that affect only training or speed, or that are saved in another way.
_IGNORED = {"recompute", "replayable", "packable", "dropout", "jitter", "padding_idx", "config"}
_IGNORED |= {*vars(nn.Module()), "metadata", "cache_pool", "_split", "_group"}
_SCALARS = bool, int, float, str


@collective
def savable(model: Decoder, *, as_adapter: bool) -> Decoder:
    """Return the model as its files will hold it, or raise CheckpointError."""
    with team_of(model).all_or_none("save"):
        model, wrappers = fitted_to_config(model, as_adapter=as_adapter)
        if name := model.metadata.unapplied:
            raise CheckpointError(
                f"cannot save this model: its adapter also changes a part that boostr does not run "
                f"({name}), and that change would be lost. Merge the adapter with peft first"
            )
        if name := non_finite_parameter(model):
            raise CheckpointError(f"cannot save a model whose {name} holds NaN or an infinity")
    if wrappers:
        warnings.warn(
            f"the adapter is saved without the modules that wrap {', '.join(wrappers)}; wrap those "
            "again after loading it",
            stacklevel=4,
        )
    return model


def fitted_to_config(model: Decoder, *, as_adapter: bool) -> tuple[Decoder, list[str]]:
    """Return a view of the model that its config rebuilds, and the paths of the wrappers left out.

    A checkpoint is only tensors and a config, so any other change raises CheckpointError. An
    adapter is only a part of a model, so it can do without wrappers that do not train.
    """
    model, built, wrappers = reshaped(model, unwrap=as_adapter)
    kept = set(model.parameters())
    for path, wrapper in wrappers.items():
        for name, parameter in wrapper.named_parameters():
            if parameter.requires_grad and parameter not in kept:
                raise CheckpointError(
                    f"cannot save this adapter: it has no place for {name} of the wrapper at "
                    f"{path}. Freeze that parameter, or save the model's state_dict()"
                )
    ours, expected = (
        _shapes(model, plain_state(model, merged=False)),
        _shapes(built, built.state_dict()),
    )
    resized = (f"{name} was added, removed or resized" for name, _ in sorted(ours ^ expected))
    if change := next(chain(_changes("model", model, built), resized), None):
        raise CheckpointError(
            f"cannot save a model that no longer fits its config: {change}. Make the change in "
            "the config or in a family of your own, or save the model's state_dict()"
        )
    return model, [*wrappers]


def _shapes(model: Decoder, state: State) -> set[tuple[str, tuple[int, ...]]]:
    """Return the names and whole shapes. A share that was resized keeps its own shape."""
    cuts = plain_shares(model)
    return {
        (
            name,
            cuts[name].shape if name in cuts and cuts[name].local_shape == t.shape else (*t.shape,),
        )
        for name, t in state.items()
    }


def non_finite_parameter(model: nn.Module) -> str | None:
    """Return the name of the first parameter that holds NaN or an infinity."""
    for name, tensor in model.named_parameters():
        has_floats = tensor.is_floating_point() and tensor.numel() and not tensor.is_meta
        if has_floats and not torch.stack(tensor.detach().aminmax()).isfinite().all():
            return name
    return None


def _changes(path: str, module: Any, built: nn.Module) -> Iterator[str]:
    """Describe each way in which a module differs from a freshly built one."""
    is_patched = is_builtin(module) and is_foreign(module.forward)
    if is_patched or forward_of(module) is not type(module).forward:
        yield f"{path}.forward was replaced"
    if isinstance(module, Adapted | TokenRows):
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
    if type(module) in (nn.Linear, nn.Embedding):
        return getattr(module, "max_norm", None) is None
    return isinstance(module, (*_WEIGHTED, QuantizedLayer)) and not is_foreign(module.forward)


def _is_same_class(kind: type, built: type) -> bool:
    """Compare by name, since a notebook may redefine a class. FSDP2 subclasses every module."""
    is_fsdp = issubclass(kind, built) and kind.__module__.startswith("torch.distributed")
    return is_fsdp or (kind.__module__, kind.__qualname__) == (built.__module__, built.__qualname__)


def _changed_attributes(module: nn.Module, built: nn.Module) -> Iterator[str]:
    unsaved = {name: built._buffers[name] for name in built._non_persistent_buffers_set}
    for name, fresh in (vars(built) | unsaved).items():
        # In a user's layer, any other attribute may be a counter or a cache that `forward` updates.
        is_setting = isinstance(fresh, _SCALARS) and name[0] != "_" and repr(fresh) != "0"
        compared = is_setting or name in unsaved or is_builtin(built)
        ignored = name in _IGNORED and (name != "config" or isinstance(built, Decoder))
        if compared and not ignored and not _equal(getattr(module, name, None), fresh):
            yield name


def _equal(own: Any, fresh: Any) -> bool:
    if isinstance(fresh, Tensor):
        if not isinstance(own, Tensor) or own.shape != fresh.shape:
            return False
        return fresh.is_meta or own.is_meta or torch.equal(own.cpu(), fresh.to(own.dtype))
    if hasattr(fresh, "__code__"):  # a function, which each build may define again
        return bool(getattr(own, "__code__", None) == fresh.__code__)
    if dataclasses.is_dataclass(fresh) or isinstance(fresh, (*_SCALARS, tuple, list, dict, set)):
        return bool(own == fresh)
    return own is fresh or (type(own) is type(fresh) and not callable(fresh))
