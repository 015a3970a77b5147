"""Builds a model without memory, and then gives it some, if there is enough."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from boostr.errors import CheckpointError
from boostr.models import Decoder
from boostr.models.config import Config
from boostr.models.registry import find_family
from boostr.quant import surgery
from boostr.quant.schemes import Recipe
from boostr.quant.weights import QuantizedWeight, give_memory
from boostr.runtime.memory import allocate, format_size, require_memory

Weights = Mapping[Tensor, QuantizedWeight]  # by the parameter that each stands for


def skeleton(config: Config) -> Decoder:
    """The model on the meta device, where its weights take no memory."""
    try:
        with torch.device("meta"):
            return find_family(config.model_type).build(config)
    except (RuntimeError, OverflowError, TypeError) as error:
        if isinstance(error, TypeError) and "overflow" not in str(error).lower():
            raise  # a fault in the family's code
        cause = str(error).partition("\n")[0]  # torch's own stack may follow
        raise CheckpointError(f"the config's sizes cannot make a model: {cause}") from error


def materialise(
    model: Decoder, weights: Weights, dtype: torch.dtype, device: torch.device, *, may_round: bool
) -> dict[Tensor, Tensor]:
    """Swap in the quantised `weights`, and replace each other tensor by one that has memory.

    Gives those, by the ones that they replace. Tied ones stay tied.
    """
    _require_memory(model, weights, dtype, device, may_round)
    places = [place for place in _places(model) if place[2] not in weights]
    dtypes = {shell: _dtype_of(module, shell, dtype) for module, _, shell in places}
    tensors = allocate([(shell.shape, own) for shell, own in dtypes.items()], device)
    real = {
        shell: nn.Parameter(tensor, shell.requires_grad)
        if isinstance(shell, nn.Parameter)
        else tensor
        for shell, tensor in zip(dtypes, tensors, strict=True)
    }
    for module, name, shell in places:
        setattr(module, name, real[shell])
        if not shell.is_meta:
            real[shell].detach().copy_(shell)
    surgery.swap_in(model, weights)
    give_memory(weights.values(), dtype, device)
    return real


def require_values(model: Decoder) -> None:
    """Refuses a skeleton with a buffer that neither it nor a checkpoint has values for."""
    for module, name, shell in _places(model):
        if shell.is_meta and name in module._non_persistent_buffers_set:
            raise CheckpointError(
                f"the buffer {name} of {type(module).__name__} is in no checkpoint, and layers are "
                'built on the meta device; make it with device="cpu"'
            )


@torch.no_grad()
def initialise(model: Decoder) -> None:
    """Someone else's layer starts from its constructor's values. Ours draw all theirs."""
    foreign = {
        path: layer
        for path, layer in model.named_modules()
        if _own_tensors(layer) and not type(layer).__module__.startswith("boostr.")
    }
    if foreign:
        with torch.device("cpu"):
            built = find_family(model.config.model_type).build(model.config)
        for path, layer in foreign.items():
            for name, tensor in _own_tensors(layer):
                tensor.copy_(getattr(built.get_submodule(path), name))
    model.initialize()


def _own_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]


def _places(model: Decoder) -> Iterator[tuple[nn.Module, str, Tensor]]:
    return ((module, *named) for module in model.modules() for named in _own_tensors(module))


def _dtype_of(module: nn.Module, shell: Tensor, dtype: torch.dtype) -> torch.dtype:
    if not isinstance(shell, nn.Parameter):
        return shell.dtype
    return torch.promote_types(dtype, torch.float32) if hasattr(module, "_keeps_fp32") else dtype


def _size(model: Decoder, weights: Weights, dtype: torch.dtype) -> int:
    sizes = {
        shell: shell.numel() * _dtype_of(module, shell, dtype).itemsize
        for module, _, shell in _places(model)
    }
    return sum(weights[shell].nbytes if shell in weights else size for shell, size in sizes.items())


def _require_memory(
    model: Decoder, weights: Weights, dtype: torch.dtype, device: torch.device, may_round: bool
) -> None:
    def cure(free: int) -> str:
        sizes = {'dtype="bfloat16" (--dtype bfloat16)': _size(model, weights, torch.bfloat16)}
        for quant in ("int8", "int4") if may_round else ():
            planned = surgery.planned(model, Recipe(quant))
            sizes[f'quant="{quant}" (--quant {quant})'] = _size(model, planned, dtype)
        for option, size in sizes.items():
            if size <= free:
                return f"with {option} it needs {format_size(size)}"
        option, size = min(sizes.items(), key=lambda item: item[1])
        even = f"even with {option} it needs {format_size(size)}, so " if size < needed else ""
        return f"{even}choose a smaller model, or another device"

    needed = _size(model, weights, dtype)
    require_memory("the model", needed, device, cure)
