"""New tokens in peft's format: their rows, which it calls deltas but stores whole, and their ids.

Beside LoRA they are `trainable_token_indices`. Alone, they are an adapter of another `peft_type`.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from boostr.checkpoint.adapter_config import AdapterConfig
from boostr.checkpoint.teamwork import unanimous
from boostr.checkpoint.tensors import FLOATS, StoredTensor, Tensors
from boostr.lora import surgery
from boostr.lora.layers import Adapted, outer_shape, table_share
from boostr.lora.token_rows import TokenRows
from boostr.lora.tokens import Rows
from boostr.models import Decoder
from boostr.models.parallel import Share
from boostr.models.parallel.resizing import with_rows
from boostr.models.registry import Family
from boostr.quant.resizing import resized
from boostr.quant.weights import QuantizedWeight

ROWS = ".trainable_tokens_delta"
_WRAPPED = ".token_adapter"  # beside LoRA, peft puts one more module around a table


def add_to_adapter(
    model: Decoder, family: Family, tensors: dict[str, Tensor], values: dict[str, Any]
) -> None:
    """Add the tokens to an adapter's `tensors`, by their checkpoint names, and to its config."""
    layers, has_lora = surgery.token_layers(model), values["peft_type"] == "LORA"
    config = model.config
    peft_ties = surgery.is_tied(model) and config.tie_word_embeddings and config.transformers_ties
    ids: dict[str, list[int]] = {}
    for path, layer in layers.items():
        theirs = family.checkpoint_name(path)
        inner = theirs + _WRAPPED * has_lora
        if (table := tensors.pop(f"{theirs}.base_layer.weight", None)) is not None:
            tensors[f"{inner}.base_layer.weight"] = table
        if not (has_lora and peft_ties and path == "lm_head"):
            tensors[inner + ROWS] = layer.lora_rows
            ids[family.adapter_name(f"{theirs}.").removesuffix(".")] = layer.ids.tolist()
    if not has_lora:
        values |= {"target_modules": [*ids], "token_indices": next(iter(ids.values()))}
    elif ids:
        values["trainable_token_indices"] = ids


def without_new_rows(layer: TokenRows, weight: Any, rows: int) -> tuple[Any, Share | None]:
    """Cut a weight and its share back to a base's number of rows, if the others are new tokens'."""
    share = table_share(layer.base_layer)
    if not 0 < (share or weight).shape[0] - rows == (layer.ids >= rows).sum():
        return weight, share
    if share is not None:
        rows = (share := with_rows(share, rows)).local_shape[0]
    return resized(weight, rows) if isinstance(weight, QuantizedWeight) else weight[:rows], share


def take_rows(
    model: Decoder,
    family: Family,
    left: Tensors,
    config: AdapterConfig,
    misfit: Callable[[StoredTensor, str], Exception],
) -> dict[str, Rows]:
    """Remove the tokens' rows from `left`, and return them by their table's path.

    peft stores a resized table too. That is dropped if the base and the rows make up all of it.
    """
    found: dict[str, Rows] = {}
    for path, layer in surgery.tables(model).items():
        theirs, weight = family.checkpoint_name(path), layer.weight
        stored = left.pop(theirs + _WRAPPED + ROWS, None) or left.pop(theirs + ROWS, None)
        # The config names the table as the file spells it.
        spelled = stored.name.removesuffix(ROWS).removesuffix(_WRAPPED) if stored else ""
        ids = config.trained_tokens(spelled)
        if path == "lm_head" and surgery.is_tied(model) and "embed_tokens" in found:
            if stored and ids and {*ids} != found["embed_tokens"].keys():
                raise misfit(stored, "boostr needs a tied head to have the embedding's tokens")
            found[path] = found["embed_tokens"]
        elif stored is not None:
            shape = len(set(ids)), weight.shape[1]  # type: ignore[index]
            if stored.shape != shape or stored.dtype not in FLOATS or len(ids) != shape[0]:
                raise misfit(stored, f"trainable_token_indices needs floats of shape {[*shape]}")
            found[path] = dict(zip(ids, stored.read(), strict=True))
        if path in found:
            if table := left.pop(f"{theirs}.base_layer.weight", None):
                left[f"{theirs}.weight"] = table
            table = left.get(f"{theirs}.weight")
            if table and unanimous(model, _is_implied(table, layer, found[path])):
                del left[f"{theirs}.weight"]
    return found


def refusal(model: Decoder, rows: dict[str, Rows]) -> str | None:
    """Return why the model, with the rest of the adapter applied, cannot take these rows."""
    for path, own in rows.items():
        layer: Any = model.get_submodule(path)
        if path == "lm_head" and surgery.is_tied(model) and "embed_tokens" not in rows:
            return "it has trainable_token_indices on a tied head, but not on the embedding"
        if isinstance(layer, Adapted):
            return f"it has both LoRA and trainable_token_indices on {path}"
        if max(own, default=0) >= outer_shape(layer)[0]:
            return "its trainable_token_indices has ids outside the vocabulary"
    return None


def _is_implied(stored: StoredTensor, layer: Any, rows: Rows) -> bool:
    if not isinstance(weight := layer.weight, Tensor) or stored.dtype not in FLOATS:
        return False
    size, share = outer_shape(layer)[0], table_share(layer)
    if stored.shape != (size + sum(token >= size for token in rows), weight.shape[1]):
        return False
    first = share.ranges[0].start if share else 0
    differs = (stored.read(slice(first, first + len(weight))).to(weight) != weight).any(1)
    return rows.keys() >= {*(first + differs.nonzero()[:, 0]).tolist()}
