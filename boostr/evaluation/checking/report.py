"""Tests every property, and reports the first layer that lacks one."""

import itertools
import traceback
from typing import NamedTuple

import torch
from torch import nn

from boostr.evaluation.checking.properties import PROPERTIES, RUNS, Property
from boostr.evaluation.checking.stand_ins import skip, standing_in
from boostr.evaluation.checking.trial import Trial
from boostr.models import Decoder, State
from boostr.models.decoder import unwrapped
from boostr.models.overrides import users_code
from boostr.models.parallel.passes import Diverged
from boostr.models.wrappers import is_builtin


class _Failure(NamedTuple):
    path: str  # of the layer
    property: Property
    fault: str
    error: Exception | None = None


def check(model: Decoder) -> None:
    """Test that the model's layers and hooks compute the same however their tokens are given.

    That is: whole or through a cache, alone or in a batch, packed or padded, replayed or not, and
    after the cache was copied, restored, trimmed or reset. The test runs the layers' code in fp32
    with random weights, and then puts the model back as it was. No other thread may use the model
    meanwhile.

    Raises:
        AssertionError: A layer fails. The message names the first, its faults and how to fix them.
        TypeError: `model` is not a boostr model.
        ValueError: The model is on the meta device, or is split and its ranks compute differently.
    """
    if (model := unwrapped(model)).device.type == "meta":
        raise ValueError("a model on the meta device cannot run, so it cannot be checked")
    # Rounding can tip a close choice, such as a router's, but not again with other weights.
    if failures := _failures(model, seed=0):
        again = {(failure.path, failure.property.name) for failure in _failures(model, seed=1)}
        failures = [f for f in failures if (f.path, f.property.name) in again]
    if not failures:
        return
    paths = [path for path, _ in model.named_modules()]
    path = min((failure.path for failure in failures), key=lambda p: (not p, paths.index(p)))
    own = {failure.property.name: failure for failure in failures if failure.path == path}
    causes = [f for f in own.values() if not any(other.name in own for other in f.property.needs)]
    lines = [f"- {f.property.name}: {f.fault}. {f.property.advice}" for f in causes]
    error = next((failure.error for failure in causes if failure.error), None)
    raise AssertionError("\n".join([f"{_described(model, path)} breaks:", *lines])) from error


def _failures(model: Decoder, seed: int) -> list[_Failure]:
    # A layer may hold tensors that cannot be cast, or need its parameters within some range.
    dtypes, failures = dict.fromkeys([torch.float32, model.dtype]), []
    for dtype, keeps_small in itertools.product(dtypes, (False, True)):
        generator = torch.Generator().manual_seed(seed)
        with standing_in(model, dtype, generator, keeps_small=keeps_small):
            _skip_repeats(model)
            trial = Trial(model, generator)
            if not (failures := _test(RUNS, trial)):
                return [failure for each in PROPERTIES for failure in _test(each, trial)]
    return failures


def _skip_repeats(model: Decoder) -> None:
    """Of the blocks with only boostr's code, keep one of each kind, and those that lend keys."""
    kinds, users = set(), {*map(model.get_submodule, users_code(model))}
    for block in model.layers.children():
        layers = [*block.modules()]
        if not any(layer in users or getattr(layer, "lends", None) for layer in layers):
            kind = repr(block), *(getattr(layer, "window", None) for layer in layers)
            if kind in kinds:
                skip(block)
            kinds.add(kind)


def _test(tested: Property, trial: Trial) -> list[_Failure]:
    model, failures = trial.model, []
    trial.faults.clear()
    try:
        tested.test(trial)
    except (MemoryError, Diverged):  # neither is the fault of the layer that raises it
        raise
    except Exception as error:
        fault = f"{type(error).__name__} was raised ({error})"
        failures.append(_Failure(_blamed(model, _raiser(model, error)), tested, fault, error))
    wrong = [_Failure(_blamed(model, layer), tested, f) for layer, f in trial.faults.items()]
    return [*reversed(wrong), *failures]  # for a layer, the last in this list is reported


def _raiser(model: Decoder, error: Exception) -> nn.Module:
    """Return the innermost layer that was running, or whose state was, when `error` was raised."""
    layers = [*model.modules()][1:]
    for frame, _ in reversed([*traceback.walk_tb(error.__traceback__)]):
        owner = frame.f_locals.get("self", frame.f_locals.get("layer"))
        if isinstance(owner, nn.Module) and owner in layers:
            return owner
        if isinstance(owner, State):
            for layer in filter(lambda layer: hasattr(type(layer), "new_state"), layers):
                with torch.device("meta"):
                    state = layer.new_state(1, 1, model.dtype)  # type: ignore[operator]
                if type(state) is type(owner) and not is_builtin(layer):
                    return layer
    return model


def _blamed(model: Decoder, layer: nn.Module) -> str:
    """Return the path of the user's code in a layer that failed, or else of that around it."""
    path = next((path for path, module in model.named_modules() if module is layer), "")
    users = users_code(model)
    if inside := [inner for inner in users if not path or f"{inner}.".startswith(f"{path}.")]:
        return inside[0] if len(inside) == 1 else path
    around = [outer for outer in users if not outer or path.startswith(f"{outer}.")]
    return around[-1] if around else path


def _described(model: Decoder, path: str) -> str:
    kind = users_code(model).get(path, type(model.get_submodule(path)).__name__)
    return f"{path or 'the model'} ({kind})"
