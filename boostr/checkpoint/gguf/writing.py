"""Writes a model as a GGUF file, or as several parts, a band of rows at a time."""

import math
import re
import warnings
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Annotated

import gguf
import numpy as np
import torch
from gguf import GGUFValueType
from pydantic import ByteSize, Field
from torch import Tensor

from boostr.checkpoint.atomic import replacing, replacing_file, write_steadily
from boostr.checkpoint.gguf import encoding, layout
from boostr.checkpoint.gguf.config import config_metadata, sampling_metadata
from boostr.checkpoint.gguf.encoding import GgufTensor
from boostr.checkpoint.gguf.header import Metadata, size_of
from boostr.checkpoint.gguf.tokenizer_reading import PREFIX
from boostr.checkpoint.gguf.tokenizer_writing import end_token_metadata, tokenizer_metadata
from boostr.errors import CheckpointError
from boostr.keywords import validated
from boostr.models import Decoder
from boostr.quant.mixes import mix_of
from boostr.quant.surgery import quantized_layers

# Every other integer is written as a uint32.
_KINDS = {
    **dict.fromkeys(("split.no", "split.count"), GGUFValueType.UINT16),
    **dict.fromkeys(("split.tensors.count", "general.sampling.top_k"), GGUFValueType.INT32),
}


def write_gguf(model: Decoder, path: Path, max_shard_size: int | str | None = None) -> None:
    most = None if max_shard_size is None else shard_size(max_shard_size)
    metadata, tensors, notes = model_metadata(model, path)
    metadata = {
        "general.type": "model",
        "general.file_type": _file_type(model, tensors),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        **metadata,
    }
    if most is None:
        with replacing_file(path) as staging:
            _write(staging, metadata, tensors)
    else:
        _write_parts(path, metadata, _shards(tensors, most))
    changes = Counter(tensor.note for tensor in tensors if tensor.note)
    for note in *notes, *(f"{count} tensors {change}" for change, count in changes.items()):
        warnings.warn(f"{path}: {note}", stacklevel=3)


def shard_size(given: int | str) -> int:
    """Return a size in bytes, which may be given as "5GB". Raises ValueError if it is invalid."""
    return int(validated("max_shard_size", given, Annotated[ByteSize, Field(gt=0)]))


def files_of(path: Path) -> list[Path]:
    """Return the files that a save to this path has left: the file itself, or its parts."""
    part = re.compile(rf"{re.escape(path.stem)}-\d{{5}}-of-\d{{5}}\.gguf")
    parts = sorted(file for file in path.parent.glob("*.gguf") if part.fullmatch(file.name))
    return [path] * path.exists() + parts


def model_metadata(model: Decoder, path: Path) -> tuple[Metadata, list[GgufTensor], list[str]]:
    """Return the metadata, the tensors to write and any warnings. Refuses an unsupported model."""
    notes: list[str] = []
    try:
        if model.device.type == "meta":
            raise CheckpointError("on the meta device it has no values")
        metadata = config_metadata(model.config)
        in_tensors = [key for key, value in metadata.items() if isinstance(value, Tensor)]
        tensors = [encoding.of_setting(name, metadata.pop(name)) for name in in_tensors]
        tensors += encoding.of_model(model)
        if model.metadata.load_tokenizer is None:
            text: Metadata = {f"{PREFIX}model": "none"}
            notes.append("the model has no tokenizer, so llama.cpp cannot give it text")
        else:
            size, family = model.config.vocab_size, model.config.model_type
            text = tokenizer_metadata(model.tokenizer, size, notes, family)
        text |= end_token_metadata(model.generation_config, text)
    except CheckpointError as error:
        raise CheckpointError(f"cannot write this model to {path}: {error}") from None
    return metadata | text | sampling_metadata(model.generation_config), tensors, notes


def _file_type(model: Decoder, tensors: list[GgufTensor]) -> int:
    """A file is named for its mix, or else for the usual type in its blocks."""
    sizes: Counter[str] = Counter()
    for tensor in tensors:
        if tensor.part.name not in (layout.EMBEDDING, layout.HEAD):
            sizes[tensor.type.name] += math.prod(tensor.part.shape)
    usual = sizes.most_common(1)[0][0]
    mix = mix_of(model, quantized_layers(model))
    names = *(f"MOSTLY_{name}" for name in (mix, usual, f"{usual}_M", f"{usual}_MOE")), "ALL_F32"
    return int(next(gguf.LlamaFileType[n] for n in names if n in gguf.LlamaFileType.__members__))


def _shards(tensors: list[GgufTensor], most: int) -> list[list[GgufTensor]]:
    """Group the tensors in order. One that is larger than `most` bytes gets a part to itself."""
    shards: list[list[GgufTensor]] = []
    filled = 0
    for tensor in tensors:
        size = size_of(tensor.part.shape, tensor.type)
        if not shards or filled + size > most:
            shards.append([])
            filled = 0
        shards[-1].append(tensor)
        filled += size
    return shards


def _write_parts(path: Path, metadata: Metadata, shards: list[list[GgufTensor]]) -> None:
    """Replace the file of this name and its parts. A single part is written as a plain file."""
    if path.is_dir():
        raise CheckpointError(f"cannot save to {path}: it is a folder")
    with replacing(path.parent, {old.name for old in files_of(path)}) as folder:
        if len(shards) == 1:
            return _write(folder / path.name, metadata, shards[0])
        counts = {"split.count": len(shards), "split.tensors.count": sum(map(len, shards))}
        for number, shard in enumerate(shards):
            own = {"general.architecture": metadata["general.architecture"]} if number else metadata
            name = f"{path.stem}-{number + 1:05}-of-{len(shards):05}.gguf"
            _write(folder / name, own | {"split.no": number} | counts, shard)


def _write(path: Path, metadata: Metadata, tensors: list[GgufTensor]) -> None:
    with closing(gguf.GGUFWriter(path, metadata["general.architecture"])) as writer:
        for key, value in metadata.items():
            kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
            inner = GGUFValueType.get_type(value[0]) if isinstance(value, list) else None
            if key != "general.architecture":
                writer.add_key_value(key, value, _KINDS.get(key, kind), inner)
        for tensor in tensors:
            name, shape, dtype = tensor.part.name, tensor.part.shape, np.dtype(np.float32)
            writer.add_tensor_info(name, shape, dtype, size_of(shape, tensor.type), tensor.type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        file = writer.fout[0]  # type: ignore[index]
        writer.write_padding(file, file.tell())
        for tensor in tensors:  # `write_tensor_data` would need each tensor whole in host memory
            for band in encoding.bands(tensor):
                write_steadily(file, band.contiguous().view(-1).view(torch.uint8).numpy().data)
            writer.write_padding(file, file.tell())
