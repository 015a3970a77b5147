"""Gives a new model its random weights."""

import copy
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from boostr.checkpoint.building import allocate_floats, build_on_meta
from boostr.models import Decoder
from boostr.models.parallel import group_of, shares
from boostr.models.registry import find_family
from boostr.models.wrappers import is_builtin
from boostr.runtime.team import Team


@torch.no_grad()
def initialize_weights(
    model: Decoder, dtype: torch.dtype, device: torch.device, team: Team
) -> None:
    """Allocate the weights of a model on the meta device, and give them random values.

    The ranks of `team` all draw from the first one's generator.
    """
    allocate_floats(model, dtype, device, team)
    if device.type == "meta":
        return
    generators = [torch.default_generator]
    generators += [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    for generator in generators if team.size > 1 else ():
        state = team.broadcast(generator.get_state().numpy(), "from_config")
        generator.set_state(torch.from_numpy(state))
    with team.all_or_none("from_config"):
        # `initialize` covers only boostr's layers. A user's starts from its constructor's values.
        starts = {}
        if users := [path for path, module, _ in _tensors(model, "") if not is_builtin(module)]:
            with torch.device("cpu"):
                built = find_family(model.config.model_type).build(model.config)
            starts = {path: _tensor(built, path) for path in users}
        if group_of(model) is not None:
            return _draw_shares(model, starts)
        for path, start in starts.items():
            _tensor(model, path).copy_(start)
        model.initialize()


def _draw_shares(model: Decoder, starts: dict[str, Tensor]) -> None:
    """Draw one whole block or table at a time, in the order of `initialize`, and keep a share."""
    whole, cuts = build_on_meta(model.config), shares(model)
    paths = []
    for name, child in whole.named_children():
        paths += [f"{name}.{i}" for i in range(len(child))] if child is whole.layers else [name]
    has_own = hasattr(whole, "initialize_weights") or whole._parameters or whole._buffers
    for path in (
        [""] if has_own or type(whole).initialize is not Decoder.initialize else paths[::-1]
    ):
        part = copy.deepcopy(whole.get_submodule(path))
        for name, module, leaf in _tensors(part, path):
            old, own = getattr(module, leaf), _tensor(model, name)
            new = own.new_zeros(old.shape)
            if name in starts or not old.is_meta:
                new.copy_(starts.get(name, old))
            setattr(module, leaf, nn.Parameter(new) if isinstance(old, nn.Parameter) else new)
        if isinstance(part, Decoder):
            part.initialize()
        for module in [*part.modules()][::-1] if path else ():
            if draw := getattr(module, "initialize_weights", None):
                draw(model.config.initializer_range)
        for name, module, leaf in [*_tensors(part, path)][::-1]:  # a tied table is the embedding's
            new = getattr(module, leaf)
            _tensor(model, name).copy_(cuts[name].take(new) if name in cuts else new)


def _tensors(part: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module, str]]:
    """Yield the path of each parameter and buffer, its module, and its name in that."""
    for path, module in part.named_modules(prefix=prefix):
        for name, _ in (
            *module.named_parameters(recurse=False),
            *module.named_buffers(recurse=False),
        ):
            yield f"{path}.{name}".lstrip("."), module, name


def _tensor(model: nn.Module, path: str) -> Tensor:
    owner, _, name = path.rpartition(".")
    tensor: Tensor = getattr(model.get_submodule(owner), name)
    return tensor
