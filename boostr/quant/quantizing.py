"""Quantises a model that is already in memory."""

import dataclasses
from collections.abc import Mapping

from torch import Tensor

from boostr.keywords import Size, validated
from boostr.models import Decoder
from boostr.models.decoder import unwrapped
from boostr.models.modes import evaluating
from boostr.models.parallel import group_of
from boostr.quant import parts, surgery
from boostr.quant.calibration import (
    Calibration,
    calibrate,
    documents_of,
    naming,
    round_to_nearest,
    working_memory,
)
from boostr.quant.schemes import GROUP_SIZE, Recipe
from boostr.quant.weights import QuantizedWeight, give_memory, matrices, new_weight
from boostr.runtime import ranks
from boostr.runtime.memory import require_memory
from boostr.runtime.team import Team


def quantize(
    model: Decoder,
    quant: str,
    *,
    calibration: Calibration | None = None,
    calibration_tokens: int | None = None,
    group_size: int = GROUP_SIZE,
    embeddings: bool = True,
    progress: bool | None = None,
) -> Decoder:
    """Quantise the model's weights in place, and return it. On any error it is left unchanged.

    Args:
        model: A float model. If it is split, every rank must call this, without calibration.
        quant: "fp8", "int8", "int4", or one of llama.cpp's mixes of types, such as "Q4_K_M".
        calibration: Texts or a file to run GPTQ on, or True to have the model write its own text.
            Without it, each weight is rounded to the nearest value.
        calibration_tokens: How much text to calibrate on. By default, 8,192 to 32,768 tokens.
        group_size: The number of weights in a row that share a scale, for int8 and int4.
        embeddings: Whether to quantise the embedding and the head too.
        progress: Whether to show the progress of calibration; by default only on a terminal.

    Raises:
        ValueError: An argument is invalid, a weight is not finite, or the model is quantised.
        DataError: The calibration data cannot be read.
        MemoryError: The quantised weights, and any calibration, do not fit beside the floats.
    """
    recipe = Recipe(quant, group_size, embeddings)
    calibrates = calibration is not None and calibration is not False
    if calibration_tokens is not None:
        calibration_tokens = validated("calibration_tokens", calibration_tokens, Size)
        if not calibrates:
            raise ValueError("calibration_tokens needs calibration")
    model = unwrapped(model)
    surgery.refuse_quantized(model)
    team = ranks.team(group.mesh if (group := group_of(model)) else None)
    if group and calibrates:
        raise ValueError(
            "cannot calibrate a model that is split over ranks, since GPTQ needs whole rows. "
            "Calibrate and save it in one process, and load that with tensor_parallel"
        )
    team.same(recipe, "the arguments of quantize")
    with team.all_or_none("quantize"):
        weights = surgery.planned(model, recipe)
        size = sum(weight.nbytes for weight in weights.values())
        size += working_memory(model, calibration_tokens) if calibrates else 0
        hint = f"load(..., quant={quant!r}) does not calibrate, or hold the floats as well"
        require_memory(f"the model in {quant}", size, model.device, lambda free: hint)
        give_memory(weights.values(), model.dtype, model.device)
    originals, documents = surgery.float_layers(model), None
    with evaluating(model):
        try:
            if model.device.type != "meta" and group:
                _round_shares(model, weights, team)
            elif model.device.type != "meta":
                _check_values(model, weights)
                if documents := documents_of(model, calibration, progress, calibration_tokens):
                    calibrate(model, weights, documents, progress)
                else:
                    round_to_nearest(model, dict(weights))
            surgery.swap_in(model, weights)
        except BaseException:
            for path, layer in originals.items():
                model.set_submodule(path, layer)
            raise
    model.cache_pool.clear()
    # An adapter can refer to its base checkpoint only if `load(quant=)` reproduces these weights.
    origin, model.metadata.origin = model.metadata.origin, None
    if origin and not origin.quant and not documents and recipe == Recipe(quant):
        model.metadata.origin = dataclasses.replace(origin, quant=recipe.format)
    return model


def _round_shares(model: Decoder, weights: Mapping[Tensor, QuantizedWeight], team: Team) -> None:
    """Round as a whole model does. Where a scale spans several ranks, they exchange the floats."""
    cuts = surgery.shares_by_tensor(model)
    for name, floats in model.named_parameters():
        if (weight := weights.get(floats)) is None:
            continue
        cut, values = weight.cut, floats.detach()
        if cut and cut.dim:
            group = cut.whole.scheme.block(shape := cut.whole.shape[-2:])[1]
            unit = cut.whole.scheme.unit(shape, 1) if group < shape[1] else group
            if any(own.start % unit for [own] in cuts[floats].all_ranges):
                with team.together():
                    values = cuts[floats].gather(values)
        with team.all_or_none("quantize"), naming(name):
            for matrix, own in zip(weight.matrices(), matrices(values), strict=True):
                if cut is None or own.shape == matrix.shape:
                    _round(matrix, own)
                    continue
                give_memory(
                    [whole := new_weight(own.shape, cut.whole.scheme)], own.dtype, own.device
                )
                _round(whole, own)
                held = cut.held()[0]
                parts.copy_columns(matrix, parts.index_of([range(len(held))]), whole, held)


def _round(matrix: QuantizedWeight, values: Tensor) -> None:
    for rows in matrix.bands():
        matrix.round_rows(rows, values[rows])


def _check_values(model: Decoder, weights: Mapping[Tensor, QuantizedWeight]) -> None:
    """Round each weight's largest row, to find bad values before the long work starts."""
    for name, floats in model.named_parameters():
        if floats in weights:
            rows = floats.flatten(0, -2)
            largest = rows.amax(1).maximum(-rows.amin(1)).argmax(0, keepdim=True)
            with naming(name):
                weights[floats].matrices()[0].round_rows(slice(0, 1), rows[largest])
