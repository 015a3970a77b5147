"""`quantize`."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from boostr.models import Decoder
from boostr.models.decoder import unwrapped
from boostr.models.modes import evaluating
from boostr.quant import surgery
from boostr.quant.calibration import calibrate
from boostr.quant.calibration_text import Calibration, documents_of
from boostr.quant.schemes import GROUP_SIZE, Recipe
from boostr.quant.weights import QuantizedWeight, give_memory, matrices
from boostr.runtime.memory import require_memory


def quantize(
    model: Decoder,
    quant: str,
    *,
    calibration: Calibration | None = None,
    group_size: int = GROUP_SIZE,
    embeddings: bool = True,
    progress: bool | None = None,
) -> Decoder:
    """Hold the projections as "fp8", "int8" or "int4", in place.

    Weights round to nearest, unless `calibration` gives texts, a file, or True for the model to
    write its own; then each one's error is offset in the others. The embedding and head are fp8 or
    int8, or stay in float without `embeddings`. On any error the model stays as it was.
    """
    recipe = Recipe(quant, group_size, embeddings)
    model = unwrapped(model)
    surgery.refuse_quantized(model)
    weights = surgery.planned(model, recipe)
    names: dict[Tensor, str] = {
        tensor: name for name, tensor in model.named_parameters() if tensor in weights
    }
    size = sum(weight.nbytes for weight in weights.values())
    cure = f"load(..., quant={quant!r}) does not hold the floats as well"
    require_memory(f"the model in {quant}", size, model.device, lambda free: cure)
    give_memory(weights.values(), model.dtype, model.device)
    with evaluating(model), _undone_on_error(model):
        for tensor, weight in weights.items():  # first, to find bad values before the long work
            try:
                _round(weight, tensor)
            except ValueError as error:
                raise ValueError(f"cannot quantise {names[tensor]}: {error}") from None
        is_real = model.device.type != "meta"
        if documents := documents_of(model, calibration, progress) if is_real else None:
            calibrate(model, weights, documents, progress)
        surgery.swap_in(model, weights)
    model.cache_pool.clear()
    # An adapter can name its base only if `load(quant=)` makes the same one again.
    origin, model.metadata.origin = model.metadata.origin, None
    if origin and not origin.quant and not documents and recipe == Recipe(quant):
        model.metadata.origin = dataclasses.replace(origin, quant=quant)
    return model


def _round(weight: QuantizedWeight, floats: Tensor) -> None:
    for part, values in (
        () if floats.is_meta else zip(weight.matrices(), matrices(floats), strict=True)
    ):
        for rows in part.bands():
            part.round_rows(rows, values[rows])


@contextmanager
def _undone_on_error(model: Decoder) -> Iterator[None]:
    layers = surgery.float_layers(model)
    try:
        yield
    except BaseException:
        for path, layer in layers.items():
            model.set_submodule(path, layer)
        raise
