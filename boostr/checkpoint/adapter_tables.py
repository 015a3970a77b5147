"""The embedding and the head in an adapter of peft's, which may have added or trained tokens."""

import dataclasses
import re

import torch
from torch import nn

from boostr.checkpoint.adapter_config import AdapterConfig
from boostr.checkpoint.matching import EMBEDDING, FLOATS, HEAD
from boostr.checkpoint.stored import Stored
from boostr.errors import CheckpointError
from boostr.lora.surgery import is_tied
from boostr.models import Decoder
from boostr.models.registry import find_family
from boostr.ops.memory import require_room
from boostr.quant.layers import QuantizedLayer
from boostr.quant.surgery import dequantize

_TABLES = "embed_tokens", "lm_head"
_ROWS = "token_adapter.trainable_tokens_delta"  # despite its name, it replaces those rows


def without_copies(tensors: dict[str, Stored]) -> dict[str, Stored]:
    """Beside a table of `modules_to_save`, peft may store the original and the same table again."""
    kept = {name: stored for name, stored in tensors.items() if ".original_module." not in name}
    for name in [*kept]:
        if (plain := re.sub(r"\.(modules_to_save|token_adapter\.base_layer)\.", ".", name)) != name:
            kept.setdefault(plain, kept.pop(name))
    return kept


def resize(model: Decoder, tensors: dict[str, Stored], where: str) -> None:
    """To the vocabulary of the adapter's tables, whose values are read later."""
    on_disk, width = find_family(model.config.model_type).checkpoint_name, model.config.hidden_size
    stored = [
        tensors.get(on_disk(f"{t}.weight"), tensors.get(on_disk(f"{t}.base_layer.weight")))
        for t in _TABLES
    ]
    sizes = {table.shape for table in stored if table is not None}
    if (
        len(sizes) != 1
        or (shape := sizes.pop())[1:] != (width,)
        or shape[0] in (0, model._vocabulary)
    ):
        return
    tied = is_tied(model)
    if stored[0] is None or (stored[1] is None and not tied):
        raise CheckpointError(
            f"{where} has a vocabulary of {shape[0]} and its base one of {model._vocabulary}, but "
            "it stores only one of the embedding and the head; save it with "
            "save_embedding_layers=True"
        )
    require_room(
        "the adapter's tables",
        2 * shape[0] * width * model.dtype.itemsize,
        model.device,
        lambda _: "free some",
    )
    weight = None
    for path, name in zip(_TABLES, (EMBEDDING, HEAD), strict=True):
        layer = model.get_submodule(path)
        if weight is None or not tied:
            weight = nn.Parameter(torch.zeros(shape, dtype=model.dtype, device=model.device), False)
        layer = layer.as_float(weight) if isinstance(layer, QuantizedLayer) else layer
        layer.weight = weight
        setattr(layer, "num_embeddings" if name == EMBEDDING else "out_features", shape[0])
        model.set_submodule(path, layer)
    model.config = dataclasses.replace(model.config, vocab_size=shape[0])


def replace_rows(model: Decoder, tensors: dict[str, Stored], config: AdapterConfig) -> None:
    """Those of `trainable_token_indices`. A tied head follows the embedding."""
    on_disk, tied = find_family(model.config.model_type).checkpoint_name, is_tied(model)
    for path in _TABLES:
        if (stored := tensors.pop(f"{on_disk(path)}.{_ROWS}", None)) is None or (
            tied and path == "lm_head"
        ):
            continue
        ids, layer = config.trained_tokens(on_disk(path)), model.get_submodule(path)
        fits = stored.shape == (len(ids), model.config.hidden_size) and stored.dtype in FLOATS
        if not fits or max(ids, default=0) >= model._vocabulary:
            raise CheckpointError(
                f"{stored.path}: {stored.name} does not fit trainable_token_indices and the base"
            )
        if isinstance(layer, QuantizedLayer):
            dequantize(model, layer.weight)
        table = model.get_parameter(name := f"{path}.weight")
        table[list(ids)] = stored.read().to(table)
        model._adapter_extras.add(name)
