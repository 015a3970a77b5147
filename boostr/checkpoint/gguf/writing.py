"""Writes a model as one GGUF file, a band of rows at a time."""

import math
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType
from torch import Tensor

from boostr.checkpoint.atomic import replacing_file, write_steadily
from boostr.checkpoint.gguf import layout
from boostr.checkpoint.gguf.config import config_metadata, sampling_metadata
from boostr.checkpoint.gguf.header import Metadata, size_of
from boostr.checkpoint.gguf.layout import BLOCK, BY_BITS, FLOATS
from boostr.checkpoint.gguf.tokenizer_reading import PREFIX
from boostr.checkpoint.gguf.tokenizer_writing import end_token_metadata, tokenizer_metadata
from boostr.checkpoint.matching import HEAD
from boostr.errors import CheckpointError
from boostr.lora.layers import Adapted
from boostr.lora.surgery import adapted_layers, is_tied, plain_state
from boostr.models import Decoder
from boostr.models.config import Config
from boostr.models.families.mamba2 import Mamba2Config
from boostr.ops import integer
from boostr.quant.blocks import SCHEMES, read_blocks
from boostr.quant.schemes import Scheme, inverse_of
from boostr.quant.weights import IntWeight, QuantizedWeight

_BAND = 1 << 19  # values that are converted and written at a time
_INT8 = Scheme("int8", (1, BLOCK))
_FLOAT_TYPES = {dtype: kind for kind, dtype in FLOATS.items()}
_TYPES = {scheme: Type[name] for name, scheme in SCHEMES.items()}

Weight = Tensor | QuantizedWeight | Adapted  # an adapted layer is merged only as it is written


@dataclass(frozen=True)
class _GgufTensor:
    """A tensor of the model, and the form in which it will be written."""

    name: str
    weight: Weight
    shape: tuple[int, ...]
    type: Type
    head: int | None  # the head size, if its rows are to be interleaved
    change: str | None = None  # for a warning, if its values will differ from the model's


def write_gguf(model: Decoder, path: Path) -> None:
    metadata, divisors, notes = model_metadata(model, path)
    tensors = [
        _as_gguf(name, held, model.config) for name, held in _weights(model, divisors).items()
    ]
    with replacing_file(path) as staging, closing(_writer(staging, metadata, tensors)) as writer:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        file = writer.fout[0]  # type: ignore[index]
        writer.write_padding(file, file.tell())
        for tensor in tensors:  # `write_tensor_data` would need each tensor whole in host memory
            for band in _bands(tensor):
                write_steadily(file, band.cpu().reshape(-1).view(torch.uint8).numpy().data)
            writer.write_padding(file, file.tell())
    changes = Counter(tensor.change for tensor in tensors if tensor.change)
    for note in *notes, *(f"{count} tensors {change}" for change, count in changes.items()):
        warnings.warn(f"{path}: {note}", stacklevel=3)


def model_metadata(model: Decoder, path: Path) -> tuple[Metadata, Tensor | None, list[str]]:
    """Return the metadata, RoPE's divisors and any warnings. Refuses an unsupported model."""
    notes: list[str] = []
    try:
        if model.device.type == "meta":
            raise CheckpointError("on the meta device it has no values")
        metadata, divisors = config_metadata(model.config)
        if model.metadata.load_tokenizer is None:
            text: Metadata = {f"{PREFIX}model": "none"}
            notes.append("the model has no tokenizer, so llama.cpp cannot give it text")
        else:
            text = tokenizer_metadata(model.tokenizer, model.config.vocab_size, notes)
        text |= end_token_metadata(model.generation_config, text)
    except CheckpointError as error:
        raise CheckpointError(f"cannot write this model to {path}: {error}") from None
    return metadata | text | sampling_metadata(model.generation_config), divisors, notes


def _weights(model: Decoder, divisors: Tensor | None) -> dict[str, Weight]:
    """Return the tensors to write, by their GGUF names."""
    config, adapted = model.config, adapted_layers(model)
    held: dict[str, Weight] = dict(plain_state(model, merged=False))
    held |= {f"{path}.weight": layer for path, layer in adapted.items()}
    if is_tied(model) and not {"embed_tokens", "lm_head"} & adapted.keys():
        del held[HEAD]
    if isinstance(config, Mamba2Config) and not config.use_conv_bias:  # llama.cpp needs one
        for name, weight in model.named_parameters():
            if name.endswith(".conv1d.weight"):
                held[name.removesuffix("weight") + "bias"] = weight.new_zeros(len(weight))
    on_disk = layout.family_of(config).checkpoint_name
    extra: dict[str, Weight] = {} if divisors is None else {layout.ROPE_DIVISORS: divisors}
    return extra | {on_disk(name): value for name, value in held.items()}


def _as_gguf(name: str, held: Weight, config: Config) -> _GgufTensor:
    weight = held.base_layer.weight if isinstance(held, Adapted) else held
    shape, head = tuple(weight.shape), layout.interleaved_head(name, config)
    if (shapes := layout.reshaped(name, config)) or len(shape) == 1:
        return _GgufTensor(name, held, shapes[1] if shapes else shape, Type.F32, head)
    kind, change = _FLOAT_TYPES.get(weight.dtype, Type.F32), None
    if isinstance(held, QuantizedWeight):
        kind, change = _type_for(held, kind)
    elif weight.dtype not in _FLOAT_TYPES:
        change = f"in {weight.dtype} were rounded to F32"
    return _GgufTensor(name, held, shape, kind, head, change)


def _type_for(weight: QuantizedWeight, floats: Type) -> tuple[Type, str | None]:
    """Choose a quantised weight's GGUF type, and say how that changes its values, if at all."""
    scheme = weight.scheme
    if weight.shape[1] % BLOCK:
        why = f"since a block is {BLOCK} values of a row"
        return floats, f"in {scheme.format} were written as {floats.name}, {why}"
    if scheme in _TYPES and weight.scales.dtype == scheme.scale_dtype:
        return _TYPES[scheme], None
    if not _fits_blocks(weight):
        size = "" if scheme.format == "fp8" else f" groups of {scheme.block(weight.shape)[1]}"
        return Type.Q8_0, f"in {scheme.format}{size}, which GGUF lacks, were rounded to Q8_0"
    exact = torch.equal(weight.scales.half().to(weight.scales.dtype), weight.scales)
    return BY_BITS[scheme.bits], None if exact else "had their scales rounded to fp16"


def _fits_blocks(weight: QuantizedWeight) -> bool:
    size = min(weight.scheme.block(weight.shape)[1], weight.shape[1])
    return weight.scheme.format in ("int4", "int8") and size % BLOCK == 0


def _writer(path: Path, metadata: Metadata, tensors: list[_GgufTensor]) -> gguf.GGUFWriter:
    sizes: Counter[Type] = Counter()
    for tensor in tensors:  # a file is named for its blocks' type, however large its embedding is
        if tensor.name not in (layout.EMBEDDING, layout.HEAD):
            sizes[tensor.type] += math.prod(tensor.shape)
    usual = sizes.most_common(1)[0][0].name
    writer = gguf.GGUFWriter(path, metadata["general.architecture"])
    writer.add_type("model")
    writer.add_file_type(
        next(
            t
            for t in reversed(gguf.LlamaFileType)
            if f"_{usual}" in t.name
            and t.name.split("_", 1)[1] in (usual, f"{usual}_M", f"{usual}_MOE")
        )
    )
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in metadata.items():
        if key == gguf.Keys.General.SAMPLING_TOP_K:
            writer.add_sampling_top_k(value)
        elif key != "general.architecture":
            kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
            inner = GGUFValueType.get_type(value[0]) if isinstance(value, list) else None
            writer.add_key_value(key, value, kind, inner)
    for tensor in tensors:
        size = size_of(tensor.shape, tensor.type)
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), size, tensor.type)
    return writer


def _bands(tensor: _GgufTensor) -> Iterator[Tensor]:
    """Yield a tensor in bands of whole heads, as floats or as rows of quantised bytes."""
    held = tensor.weight.merged_weight() if isinstance(tensor.weight, Adapted) else tensor.weight
    shape = held.shape[0], math.prod(held.shape[1:])
    for rows in integer.bands(shape, _BAND, math.lcm(integer.TILE, tensor.head or 1)):
        if isinstance(held, Tensor):
            band = held[rows]
            band = -band.cpu().double().exp() if tensor.name.endswith(layout.DECAY) else band
            band = band.to(FLOATS[tensor.type])
        else:
            band = _quantized_band(held, rows, tensor)
        yield layout.interleaved(band, tensor.head) if tensor.head else band.contiguous()


def _quantized_band(weight: QuantizedWeight, rows: slice, tensor: _GgufTensor) -> Tensor:
    if (
        _TYPES.get(weight.scheme) == tensor.type
        and weight.scales.dtype == weight.scheme.scale_dtype
    ):
        return read_blocks(weight, rows)
    if isinstance(weight, IntWeight) and tensor.type not in FLOATS and _fits_blocks(weight):
        (words, scales), bits = weight.stored(rows), weight.scheme.bits
        starts = torch.arange(0, weight.shape[1], BLOCK, device=weight.device)
        scales = scales[:, starts // weight.scheme.block(weight.shape)[1]]
    else:
        ids = torch.arange(rows.start, rows.stop, device=weight.device)
        if tensor.type in FLOATS:
            return weight.look_up(ids, FLOATS[tensor.type])
        groups = _INT8.grouped(weight.look_up(ids, torch.float32))
        scales, bits = _INT8.scales_for(groups), 8
        words = integer.packed(_INT8.nearest_(groups * inverse_of(scales)).flatten(1), bits)
    if not (scales := scales.flatten(1).half()).isfinite().all():
        raise CheckpointError(f"cannot write {tensor.name}: its scales are too large for fp16")
    return layout.to_blocks(words, scales, bits)
