"""Turns a model's tensors into those of a GGUF file: their types, and their bytes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from boostr.checkpoint.gathering import WholeState
from boostr.checkpoint.gguf import layout
from boostr.checkpoint.gguf.layout import FLOATS, Form, Part
from boostr.checkpoint.matching import HEAD
from boostr.errors import CheckpointError
from boostr.lora.layers import Adapted
from boostr.lora.surgery import adapted_layers, is_tied, merged_tables, plain_name
from boostr.models import Decoder
from boostr.models.config import Config
from boostr.models.gguf import Stored, holds
from boostr.models.gguf.tensors import Change
from boostr.models.parallel import group_of
from boostr.ops import integer
from boostr.ops.formats import FORMATS
from boostr.quant.blocks import SCHEMES, read_blocks
from boostr.quant.joined import JoinedWeight
from boostr.quant.layers import PROJECTIONS, STACKS, TABLES
from boostr.quant.weights import IntWeight, QuantizedWeight, give_memory, new_weight

_BAND = 1 << 19  # values that are converted and written at a time
_FLOAT_TYPES = {dtype: kind for kind, dtype in FLOATS.items()}
_BY_FORMAT = {scheme.format: Type[name] for name, scheme in SCHEMES.items()}
_UNSIGNED = dict.fromkeys(("uint2", "uint3", "uint4"), Type.Q4_1)  # a zero point becomes a minimum
_BY_FORMAT |= _UNSIGNED

Weight = Tensor | QuantizedWeight | Adapted  # an adapted layer is merged only as it is written


@dataclass(frozen=True)
class GgufTensor:
    """A tensor of the file, and how to make it from one of the model's."""

    part: Part
    weight: Weight | None  # None if it is gathered from ranks only as it is written
    type: Type = Type.F32
    is_stack: bool = False
    order: Tensor | None = None  # of the columns
    factors: Tensor | None = None  # for each row
    change: Change | None = None
    keeps_codes: bool = False
    note: str | None = None  # for a warning, if its values will differ from the model's
    gather: Callable[[], Tensor | QuantizedWeight] | None = None


def of_setting(name: str, values: Tensor) -> GgufTensor:
    return GgufTensor(Part(name, tuple(values.shape), None, False), values)


def of_model(model: Decoder) -> list[GgufTensor]:
    config, adapted = model.config, adapted_layers(model)
    architecture = layout.architecture_of(config)
    whole = WholeState(model, merged=group_of(model) is not None)
    held: dict[str, Weight] = dict(whole.shells)
    if not whole.is_split:
        held |= {f"{path}.weight": layer for path, layer in adapted.items()}
        held |= {f"{path}.weight": table for path, table in merged_tables(model).items()}
    is_shared = is_tied(model) and not {"embed_tokens", "lm_head"} & adapted.keys()
    if is_shared and holds(architecture.ties, config):
        del held[HEAD]
    modules = {plain_name(f"{path}."): m for path, m in model.named_modules(remove_duplicate=False)}
    tensors = []
    for key, weight in held.items():
        forms, path = layout.forms_of(architecture, key), key[: key.rindex(".") + 1]
        is_matrix = isinstance(modules[path], (*PROJECTIONS, *STACKS, *TABLES)) and key.endswith(
            "weight"
        )
        is_stack = isinstance(modules[path], STACKS)
        if whole.is_split and isinstance(weight, QuantizedWeight):
            weight = whole.get(key)  # its type in the file depends on its scales
        pieces = _in_pieces(weight, forms, config) if isinstance(weight, JoinedWeight) else []
        for at, tensor in enumerate(
            pieces or _planned(weight, forms[0], config, is_matrix, is_stack)
        ):
            gather = partial(_gathered, whole, key, at if pieces else None)
            tensors.append(
                replace(tensor, weight=None, gather=gather) if whole.is_split else tensor
            )
        if forms[0].rule.needs_bias and f"{path}bias" not in held and isinstance(weight, Tensor):
            [name] = layout.tensor_names(config, f"{path}bias")
            tensors.append(of_setting(name, weight.new_zeros(len(weight), device="cpu")))
    return tensors


def _gathered(whole: WholeState, key: str, piece: int | None) -> Tensor | QuantizedWeight:
    weight = whole.get(key)
    return weight if piece is None or isinstance(weight, Tensor) else weight.pieces()[piece]


def _in_pieces(weight: JoinedWeight, forms: list[Form], config: Config) -> list[GgufTensor]:
    """Return a tensor for each piece, if one of the forms cuts the weight into just those."""
    for form in forms:
        parts = form.parts(config, weight.shape, len(weight.shape) == 3)
        rows = layout.places(parts)
        is_alike = rows is not None and bool((rows == weight.rows.cpu()).all())
        if is_alike and layout.heads(parts) == weight.heads and not form.rule.factor:
            return [
                GgufTensor(
                    replace(part, rows=None),
                    piece,
                    _BY_FORMAT[piece.scheme.format],
                    keeps_codes=True,
                )
                for part, piece in zip(parts, weight.pieces(), strict=True)
            ]
    return []


def _planned(
    held: Weight, form: Form, config: Config, is_matrix: bool, is_stack: bool
) -> Iterator[GgufTensor]:
    weight = held.base_layer.weight if isinstance(held, Adapted) else held
    shape, rule = tuple(weight.shape), form.rule
    order = form.columns(config, shape[-1]) if is_matrix else None
    factors = _factors(rule, config, shape[is_stack])
    floats = _FLOAT_TYPES.get(weight.dtype, Type.F32) if is_matrix else Type.F32
    for part in form.parts(config, shape, is_stack):
        kind, keeps_codes, note = floats, False, None
        if isinstance(held, QuantizedWeight):
            kind, keeps_codes, note = _type_for(held, part, order, factors is not None, floats)
        elif is_matrix and weight.dtype not in _FLOAT_TYPES:
            note = f"in {weight.dtype} were rounded to F32"
        elif factors is not None and kind != Type.F32:
            note = f"were rounded to {kind.name} again, with their multipliers folded in"
        yield GgufTensor(part, held, kind, is_stack, order, factors, rule.change, keeps_codes, note)


def _factors(rule: Stored, config: Config, rows: int) -> Tensor | None:
    if rule.factor is None:
        return None
    factors = torch.as_tensor(rule.factor(config), device="cpu").float().expand(rows)
    return None if (factors == 1).all() else factors


def _type_for(
    weight: QuantizedWeight, part: Part, order: Tensor | None, is_scaled: bool, floats: Type
) -> tuple[Type, bool, str | None]:
    """Return a quantised weight's type, whether it keeps its codes, and how its values change."""
    name, width = weight.scheme.format, weight.shape[-1]
    if width % integer.CHUNK or part.transposed:
        why = "GGUF transposes them" if part.transposed else "a block is 32 values of a row"
        return floats, False, f"in {name} were written as {floats.name}, since {why}"
    group, kind = min(weight.scheme.block(weight.shape[-2:])[1], width), _BY_FORMAT.get(name)
    if kind is None or group % FORMATS[name].size or (is_scaled and kind == Type.MXFP4):
        size = f" groups of {group}" if kind else ""
        return Type.Q8_0, False, f"in {name}{size}, which GGUF lacks, were rounded to Q8_0"
    if not _has_order(weight, order) and _moved_bytes(weight, order, kind) is None:
        return (
            Type.Q8_0,
            False,
            f"in {name} were rounded to Q8_0, since GGUF orders columns differently",
        )
    if name in _UNSIGNED:
        return kind, True, f"in {name} were written as Q4_1, with their minimums rounded to fp16"
    scales, dtype = weight.scales, SCHEMES[kind.name].scale_dtype
    is_exact = scales.dtype == dtype or torch.equal(scales.to(dtype).to(scales.dtype), scales)
    return kind, True, None if is_exact and not is_scaled else "had their scales rounded to fp16"


def _has_order(weight: QuantizedWeight, order: Tensor | None) -> bool:
    if weight.order is None or order is None:
        return weight.order is None and order is None
    return bool((weight.order.cpu() == order).all())


def _moved_bytes(weight: QuantizedWeight, order: Tensor | None, kind: Type) -> Tensor | None:
    if weight.order is not None or order is None:
        return None
    return layout.byte_order(order, *GGML_QUANT_SIZES[kind])


def bands(tensor: GgufTensor) -> Iterator[Tensor]:
    """Yield a tensor in bands of rows, as floats or as quantised bytes."""
    given = tensor.gather() if tensor.gather else tensor.weight
    assert given is not None
    held = given.merged_weight() if isinstance(given, Adapted) else given
    whole = held.matrices() if isinstance(held, QuantizedWeight) else [held]
    for matrix in held.unbind() if isinstance(held, Tensor) and tensor.is_stack else whole:
        cuts = integer.bands((matrix.shape[0], math.prod(matrix.shape[1:])), _BAND)
        in_order = (_band(matrix, rows, tensor).cpu() for rows in cuts)
        if tensor.part.rows is None:
            yield from in_order
        else:
            chosen = torch.cat(list(in_order))[tensor.part.rows]
            yield chosen.mT if tensor.part.transposed else chosen


def _band(matrix: Tensor | QuantizedWeight, rows: slice, tensor: GgufTensor) -> Tensor:
    if tensor.keeps_codes:
        assert isinstance(matrix, IntWeight)
        raw, moved = _blocks(matrix, rows, tensor), _moved_bytes(matrix, tensor.order, tensor.type)
        return raw if moved is None else raw.cpu()[:, moved]
    values = matrix[rows] if isinstance(matrix, Tensor) else matrix.float_rows(rows, torch.float32)
    values = values.detach().cpu() if tensor.order is None else values.cpu()[:, tensor.order]
    if tensor.factors is not None:
        values = values.float() * tensor.factors[rows].view(-1, *[1] * (values.dim() - 1))
    values = tensor.change.to_file(values.double()) if tensor.change else values
    if tensor.type in FLOATS:
        return values.to(FLOATS[tensor.type])
    band, everything = _empty_band(tensor, *values.shape)
    try:
        band.round_rows(everything, values)
    except ValueError:
        raise _too_large(tensor) from None
    return read_blocks(band, everything)


def _blocks(matrix: IntWeight, rows: slice, tensor: GgufTensor) -> Tensor:
    """Return rows with their own codes, and with the scales as GGUF has them."""
    scheme, width = SCHEMES[tensor.type.name], matrix.shape[1]
    is_same = (matrix.scheme, matrix.scales.dtype) == (scheme, scheme.scale_dtype)
    if is_same and tensor.factors is None:
        return read_blocks(matrix, rows)
    words, scales = (t.cpu() for t in matrix.stored(rows))
    if (name := matrix.scheme.format) in _UNSIGNED:
        words = FORMATS["Q4_1"].pack(FORMATS[name].unpack(words))
        steps, zeros = scales.float()[:, ::2], scales.float()[:, 1::2]
        scales = torch.stack([steps, -steps * zeros], -1)
    if matrix.scheme != scheme:  # a group may be several blocks
        starts = torch.arange(0, width, integer.CHUNK, device="cpu")
        scales = scales[:, starts // matrix.scheme.block(matrix.shape)[1]].flatten(1)
    scales = scales if tensor.factors is None else scales.float() * tensor.factors[rows, None]
    if not scales.half().isfinite().all():
        raise _too_large(tensor)
    band, everything = _empty_band(tensor, len(words), width)
    band.write_codes(everything, words)
    band.write_scales(everything, scales)
    return read_blocks(band, everything)


def _empty_band(tensor: GgufTensor, *shape: int) -> tuple[QuantizedWeight, slice]:
    band = new_weight(shape, SCHEMES[tensor.type.name])
    give_memory([band], torch.float32, torch.device("cpu"))
    return band, slice(0, shape[0])


def _too_large(tensor: GgufTensor) -> CheckpointError:
    return CheckpointError(f"cannot write {tensor.part.name}: its scales are too large for fp16")
