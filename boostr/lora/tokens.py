"""`add_tokens`, and the steps that loading an adapter with new tokens shares with it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from boostr.data.added_tokens import Extension, listed_tokens
from boostr.data.end_tokens import listed_ends
from boostr.keywords import Flag, validated
from boostr.lora import surgery
from boostr.lora.layers import Adapted, Base, outer_shape, table_share
from boostr.lora.token_rows import TokenRows, TokenRowsEmbedding, TokenRowsHead, table_rows
from boostr.models import Decoder
from boostr.models.decoder import unwrapped
from boostr.models.parallel import group_of
from boostr.models.parallel.resizing import set_table_rows
from boostr.ops import integer
from boostr.quant.layers import TABLES
from boostr.quant.resizing import has_separate_rows, resized
from boostr.quant.surgery import dequantize
from boostr.quant.weights import QuantizedWeight
from boostr.runtime import ranks
from boostr.runtime.memory import allocate, require_memory

Rows = Mapping[int, Tensor]  # a row [K] for each token's id
_RATE_PER_SIZE = 128  # at an lr of 2e-4, a step moves a row by up to 2.5% of a usual row's size
_BAND = 1 << 20  # values of a table that are converted to fp32 at a time


def add_tokens(
    model: Decoder,
    tokens: Iterable[str] | str = (),
    *,
    special: bool = False,
    end_token: str | None = None,
) -> Decoder:
    """Add tokens to the model and its tokenizer in place, and return the model.

    The tokens' rows in the embedding and the head become a part of the model's adapter, and train.
    A model with nothing frozen gets all else frozen, as by `add_lora`. To train every weight, call
    `model.requires_grad_()` afterwards. Every rank of a split model must call this.

    Args:
        tokens: One that the tokenizer has already keeps its id and its values, and trains too.
        special: Whether they are special tokens, which are left out of generated text.
        end_token: A special token to add as well, which from now on ends texts and answers.

    Raises:
        ValueError: A token is invalid, or the embedding or the head has a LoRA adapter.
        CheckpointError: The model has no tokenizer.
    """
    given, model = model, unwrapped(model)
    wanted = dict.fromkeys(listed_tokens(tokens), validated("special", special, Flag))
    if end_token is not None:
        wanted |= dict.fromkeys(listed_tokens([end_token]), True)
    if not wanted:
        raise ValueError("give at least one token to add")
    for path, layer in surgery.tables(model).items():
        if isinstance(layer, Adapted):
            raise ValueError(
                f"{path} has a LoRA adapter, which peft cannot combine with new tokens. Their rows "
                "train without it: leave it out of the targets, or call merge_lora first"
            )
        if not isinstance(layer, Base | TokenRows):
            raise ValueError(f"cannot add tokens to {path}, which is a {type(layer).__name__}")
    team = ranks.team(group.mesh if (group := group_of(model)) else None)
    team.same(wanted, "the tokens to add")
    extension, size = Extension(model.tokenizer, wanted), model.num_embeddings
    # A tokenizer may be ahead of the tables. Every row that they gain must get a sound value.
    ids = sorted({*extension.ids.values(), *range(size, max(extension.ids.values()) + 1)})
    rows = {path: _first_rows(model, path, ids, extension) for path in surgery.tables(model)}
    with team.together():
        grow(model, max(size, ids[-1] + 1))
    if not surgery.has_adapter(model) and all(p.requires_grad for p in model.parameters()):
        model.requires_grad_(False)
    train_rows(model, rows)
    extension.apply(end_token)
    if end_token is not None:
        others = listed_ends(model.generation_config) or model.metadata.config_eos_ids
        ends = dict.fromkeys([extension.ids[end_token], *others])
        model.generation_config["eos_token_id"] = [*ends]
    return given


@torch.no_grad()
def grow(model: Decoder, size: int) -> None:
    """Give the tables at least `size` rows. The new ones are placeholders for `train_rows`."""
    layers = {path: _base(layer) for path, layer in surgery.tables(model).items()}
    weights = [layer.weight for layer in layers.values() if outer_shape(layer)[0] < size]
    needed = sum(w.nbytes for w in dict.fromkeys(weights))
    require_memory("a larger vocabulary", needed, model.device, lambda _: "free some memory")
    model.cache_pool.clear()
    _separate_rows(model)
    grown: dict[Any, Any] = {}  # tied layers stay tied
    for layer in map(_base, surgery.tables(model).values()):
        if outer_shape(layer)[0] >= size:
            continue
        old, share, rows = layer.weight, table_share(layer), len(set_table_rows(layer, size))
        if old not in grown:
            grown[old] = _padded(old, rows) if isinstance(old, Tensor) else resized(old, rows)
        layer.weight = grown[old]
        if (bias := getattr(layer, "bias", None)) is not None:
            whole = share.along(share.shape[:1], 0).gather(bias) if share else bias
            layer.bias = _padded(bias, rows)
            layer.bias[len(bias) :] = whole.mean()
    model.set_vocab_size(model.num_embeddings)


@torch.no_grad()
def train_rows(model: Decoder, rows: Mapping[str, Rows]) -> None:
    """Make rows of the tables at these paths trainable, beside any that are already.

    A tied head takes the embedding's.
    """
    if any(rows.values()):
        _separate_rows(model)
    is_tied, parameters = surgery.is_tied(model), {}
    for path, layer in surgery.tables(model).items():
        source = "embed_tokens" if is_tied and path == "lm_head" else path
        if not (own := dict(rows.get(source, {}))):
            continue
        if isinstance(layer, TokenRows):
            own |= dict(zip(layer.ids.tolist(), layer.lora_rows, strict=True))
        base, ids = _base(layer), sorted(own)
        if source not in parameters:
            dtype = torch.promote_types(base.weight.dtype, torch.float32)
            values = [own[token].to(base.weight.device, dtype) for token in ids]
            parameters[source] = nn.Parameter(torch.stack(values))
        kind = TokenRowsEmbedding if isinstance(base, TABLES) else TokenRowsHead
        model.set_submodule(path, kind(base, ids, parameters[source]))
        if f"{path}.weight" in (extras := model.metadata.adapter_extras):
            extras.add(f"{path}.base_layer.weight")


@torch.no_grad()
def rate_factors(model: Decoder) -> dict[str, float]:
    """Return how many times the learning rate the tokens' rows should get, by parameter name.

    A new row has to move by about the size of the old rows, which takes a thousand steps at LoRA's
    rate. The factor is a power of two, so that small changes to a table leave it the same.
    """
    factors = {}
    for path, layer in surgery.token_layers(model).items():
        half = outer_shape(layer)[0] // 2 + 1  # the end of a table may be padding
        sample = torch.arange(0, half, half // 256 + 1, device=layer.ids.device)
        size = table_rows(layer, sample).square().mean().sqrt().nan_to_num(0, 0).item()
        factors[f"{path}.lora_rows"] = 2.0 ** round(math.log2(max(_RATE_PER_SIZE * size, 1)))
    return factors


@torch.no_grad()
def _first_rows(model: Decoder, path: str, ids: Sequence[int], extension: Extension) -> Rows:
    """Return the values that these tokens' rows start from.

    In a head, a new row is the mean of the old ones. Its logit is then the mean logit, which can
    take at most 1 / N of the probability. A table that is only looked up does better with the mean
    of the pieces that the token was split into, which keeps some of its meaning.
    """
    weight = (table := _base(model.get_submodule(path))).weight
    known = min(extension.first, outer_shape(table)[0])  # any rows after those are padding
    every = torch.arange(known, device=weight.device)
    bands = integer.bands((known, weight.shape[1]), _BAND)
    mean = torch.stack([table_rows(table, every[band]).sum(0) for band in bands]).sum(0) / known
    scores = path == "lm_head" or (path == "embed_tokens" and surgery.is_tied(model))
    pieces = {} if scores else {i: extension.pieces[token] for token, i in extension.ids.items()}
    rows = {}
    for token in ids:
        sources = [token] if token < known else [i for i in pieces.get(token, ()) if i < known]
        rows[token] = table_rows(table, every[sources]).mean(0) if sources else mean
    return rows


def _separate_rows(model: Decoder) -> None:
    """Dequantise any table whose rows share a scale, since no row of it can change alone."""
    for weight in [layer.weight for layer in surgery.tables(model).values()]:
        if isinstance(weight, QuantizedWeight) and not has_separate_rows(weight):
            dequantize(model, weight)


def _padded(tensor: Tensor, rows: int) -> nn.Parameter:
    [padded] = allocate([((rows, *tensor.shape[1:]), tensor.dtype)], tensor.device)
    padded[: len(tensor)] = tensor
    return nn.Parameter(padded, tensor.requires_grad)


def _base(layer: nn.Module) -> Any:
    return getattr(layer, "base_layer", layer)
