"""Quantises a model that is already in memory."""

import dataclasses

from torch import Tensor

from boostr.models import Decoder
from boostr.models.decoder import unwrapped
from boostr.models.modes import evaluating
from boostr.quant import surgery
from boostr.quant.calibration import Calibration, calibrate, documents_of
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
    """Quantise the model's weights in place, and return it. On any error it is left unchanged.

    Args:
        model: A float model.
        quant: "fp8", "int8" or "int4".
        calibration: Texts or a file to run GPTQ on, or True to have the model write its own text.
            Without it, each weight is rounded to the nearest value.
        group_size: The number of weights in a row that share a scale, for int8 and int4.
        embeddings: Whether to quantise the embedding and the head too, to 8 bits.
        progress: Whether to show the progress of calibration; by default only on a terminal.

    Raises:
        ValueError: An argument is invalid, a weight is not finite, or the model is quantised.
        DataError: The calibration data cannot be read.
        MemoryError: The quantised weights do not fit beside the float ones.
    """
    recipe = Recipe(quant, group_size, embeddings)
    model = unwrapped(model)
    surgery.refuse_quantized(model)
    weights = surgery.planned(model, recipe)
    size = sum(weight.nbytes for weight in weights.values())
    hint = f"load(..., quant={quant!r}) does not hold the floats as well"
    require_memory(f"the model in {quant}", size, model.device, lambda free: hint)
    give_memory(weights.values(), model.dtype, model.device)
    originals, documents = surgery.float_layers(model), None
    with evaluating(model):
        try:
            if model.device.type != "meta":
                for name, tensor in model.named_parameters():
                    if tensor in weights:  # also before calibration, to find bad values early
                        _round_to_nearest(weights[tensor], tensor, name)
                if documents := documents_of(model, calibration, progress):
                    calibrate(model, weights, documents, progress)
            surgery.swap_in(model, weights)
        except BaseException:
            for path, layer in originals.items():
                model.set_submodule(path, layer)
            raise
    model.cache_pool.clear()
    # An adapter can refer to its base checkpoint only if `load(quant=)` reproduces these weights.
    origin, model.metadata.origin = model.metadata.origin, None
    if origin and not origin.quant and not documents and recipe == Recipe(quant):
        model.metadata.origin = dataclasses.replace(origin, quant=quant)
    return model


def _round_to_nearest(weight: QuantizedWeight, floats: Tensor, name: str) -> None:
    try:
        for part, values in zip(weight.matrices(), matrices(floats), strict=True):
            for rows in part.bands():
                part.round_rows(rows, values[rows])
    except ValueError as error:
        raise ValueError(f"cannot quantise {name}: {error}") from None
