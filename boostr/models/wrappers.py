"""Names a model's layers as if a user's wrappers were not around them."""

from torch import nn


def is_builtin(module: nn.Module) -> bool:
    return type(module).__module__.startswith("boostr.")


def plain_path(model: nn.Module, path: str) -> str:
    """Return a module's path without the steps from each wrapper to the layer inside it.

    A wrapper is a module that is not boostr's, and holds exactly one of boostr's layers.
    """
    kept: list[str] = []
    module, wrapped = model, None
    for name in path.split("."):
        if wrapped is None and not is_builtin(module) and not isinstance(module, nn.ModuleList):
            inner = _builtin_layers(module)
            wrapped = inner[0] if len(inner) == 1 else None
        module = module.get_submodule(name)
        if wrapped is None or wrapped not in module.modules():
            kept.append(name)
        wrapped = None if module is wrapped else wrapped
    return ".".join(kept)


def _builtin_layers(module: nn.Module) -> list[nn.Module]:
    found = (
        [inner] if is_builtin(inner) else _builtin_layers(inner) for inner in module.children()
    )
    return [layer for layers in found for layer in layers]
