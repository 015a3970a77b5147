"""The embedding and the head in an adapter of peft's, which may have added or trained tokens."""

import dataclasses
import re
from typing import Any

import torch
from torch import nn

from boostr.checkpoint.adapter_config import AdapterConfig
from boostr.checkpoint.matching import FLOATS
from boostr.checkpoint.stored import Stored
from boostr.errors import CheckpointError
from boostr.lora.surgery import is_tied
from boostr.models import Decoder
from boostr.models.registry import find_family
from boostr.quant.layers import QuantizedLayer
from boostr.quant.surgery import dequantize
from boostr.runtime.memory import require_memory

_TABLES = "embed_tokens", "lm_head"
_ROWS = "token_adapter.trainable_tokens_delta"  # despite its name, it replaces those rows


def without_copies(tensors: dict[str, Stored]) -> dict[str, Stored]:
    """Beside a table of `modules_to_save`, peft may store the original and the same table again."""
    kept = {name: stored for name, stored in tensors.items() if ".original_module." not in name}
    for name in [*kept]:
        if (plain := re.sub(r"\.(modules_to_save|token_adapter\.base_layer)\.", ".", name)) != name:
            kept.setdefault(plain, kept.pop(name))
    return kept


def resize(model: Decoder, tensors: dict[str, Stored], adapter: AdapterConfig, where: str) -> None:
    """To the vocabulary of the adapter's tables, or of the tokens that it adds to a tied one."""
    on_disk, old = find_family(model.config.model_type).checkpoint_name, model.num_embeddings
    embedding, head = (
        tensors.get(on_disk(f"{path}.weight"), tensors.get(on_disk(f"{path}.base_layer.weight")))
        for path in _TABLES
    )
    added = {token for token in adapter.trained_tokens(on_disk("embed_tokens")) if token >= old}
    size, tied = old + len(added), is_tied(model)
    if (table := embedding or head) and table.shape[1:] == (model.config.hidden_size,):
        size = table.shape[0] or old
    if size == old:
        return
    if not (embedding and head) and not (tied and (embedding or added)):
        raise CheckpointError(
            f"{where} has a vocabulary of {size} and its base one of {old}, but it does not store "
            "both the embedding and the head; save it with save_embedding_layers=True"
        )
    shape, weight = (size, model.config.hidden_size), None
    needed = 2 * size * shape[1] * model.dtype.itemsize
    require_memory("the adapter's tables", needed, model.device, lambda _: "free some memory")
    for path, width in zip(_TABLES, ("num_embeddings", "out_features"), strict=True):
        layer: Any = model.get_submodule(path)
        if weight is None or not tied:
            weight = nn.Parameter(torch.zeros(shape, dtype=model.dtype, device=model.device), False)
            rows = layer.weight.dequantize() if isinstance(layer, QuantizedLayer) else layer.weight
            weight[: min(size, old)] = rows[:size]
            # A head that is not stored takes its new rows from the embedding.
            if embedding and size > old and embedding.dtype in FLOATS:
                weight[old:] = embedding.read(slice(old, size))
        layer = layer.as_float(weight) if isinstance(layer, QuantizedLayer) else layer
        layer.weight = weight
        setattr(layer, width, size)
        model.set_submodule(path, layer)
        model.metadata.adapter_extras.update((f"{path}.weight", f"{path}.base_layer.weight"))
    model.config = dataclasses.replace(model.config, vocab_size=size)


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
        if not fits or max(ids, default=0) >= model.num_embeddings:
            raise CheckpointError(
                f"{stored.path}: {stored.name} does not fit trainable_token_indices and the base"
            )
        if isinstance(layer, QuantizedLayer):
            dequantize(model, layer.weight)
        table = model.get_parameter(name := f"{path}.weight")
        table[list(ids)] = stored.read().to(table)
        model.metadata.adapter_extras.add(name)
