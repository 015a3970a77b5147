"""Checks on the arguments of a forward pass, made before it changes anything."""

from collections.abc import Sequence

import torch
from torch import Tensor

from boostr.labels import IGNORED_LABEL
from boostr.models.cache import Cache
from boostr.models.config import Config
from boostr.ops import InvalidArgument
from boostr.ops.arguments import Dims, has_values
from boostr.ops.compiling import checked_indices

_LIMIT = "_boostr_id_limit"  # an attribute of a tensor of ids


def vouched(ids: Tensor, limit: int) -> Tensor:
    """Promise that the ids are from 0 to `limit` - 1, so that no check need wait for a GPU.

    The promise is for this very tensor, and no user's code may get to change it.
    """
    setattr(ids, _LIMIT, limit)
    return ids


def id_column(tokens: Sequence[int], device: torch.device, *, is_private: bool) -> Tensor:
    """Return ids [B, 1] without waiting for the device. If `is_private`, they are `vouched` for."""
    ids = torch.tensor(tokens, device="cpu").to(device, non_blocking=True).view(-1, 1)
    return vouched(ids, max(tokens) + 1) if is_private and min(tokens) >= 0 else ids


def checked_ids(ids: Tensor, rows: int) -> Tensor:
    """Return ids for a table of so many rows. On a GPU, looking up any other ends the process."""
    if has_values(ids) and getattr(ids, _LIMIT, rows + 1) <= rows:
        return ids
    return checked_indices("input_ids", ids, 0, rows - 1)


def checked_tokens(
    input_ids: Tensor | None, inputs_embeds: Tensor | None, vocabulary: int, hidden: int
) -> Tensor:
    """Return whichever was given: ids [B, S] or embeddings [B, S, hidden]."""
    if input_ids is not None and inputs_embeds is None:
        arg, tokens = "input_ids", input_ids
        Dims().integers(arg, tokens, "BS")
        tokens = checked_ids(tokens, vocabulary)
    elif inputs_embeds is not None and input_ids is None:
        arg, tokens = "inputs_embeds", inputs_embeds
        Dims(D=hidden).floats(arg, tokens, "BSD")
    else:
        got = "neither" if input_ids is None else "both"
        raise InvalidArgument("input_ids", "either input_ids or inputs_embeds", got)
    if not tokens.numel():
        raise InvalidArgument(arg, "at least one token", f"shape {list(tokens.shape)}")
    return tokens


def checked_mask(mask: Tensor | None, tokens: Tensor, cache: Cache | None) -> Tensor | None:
    """Return the new tokens' mask [B, S] as bools, or None if it hides nothing."""
    if mask is None:
        return None
    batch, length = tokens.shape[:2]
    if not isinstance(mask, Tensor):
        raise InvalidArgument("attention_mask", "a tensor", type(mask).__name__)
    fits = mask.dim() == 2 and len(mask) == batch and mask.shape[1] >= length
    if not fits or (cache is None and mask.shape[1] != length):
        raise InvalidArgument("attention_mask", f"shape [{batch}, {length}]", list(mask.shape))
    real = mask.to(tokens.device) != 0
    if has_values(mask):
        if mask.dtype != torch.bool and ((mask != 0) & (mask != 1)).any():
            raise InvalidArgument("attention_mask", "1 for a token and 0 for a pad", "other values")
        if cache is not None and mask.shape[1] > length:
            earlier = real[:, :-length].sum(1).tolist()
            if earlier != cache._lengths:
                expected = f"a mask of the new tokens, or of those and the cached {cache._lengths}"
                raise InvalidArgument("attention_mask", expected, f"{earlier} earlier tokens")
        if real[:, -length:].all():
            return None
    return real[:, -length:]


def checked_positions(positions: Tensor | None, tokens: Tensor) -> Tensor | None:
    """Return the positions as int64 [B, S]. A single row is repeated over the batch."""
    if positions is None:
        return None
    batch, length = tokens.shape[:2]
    # torch.compile answers `in` wrongly for a shape whose length is symbolic.
    is_row = isinstance(positions, Tensor) and positions.shape[:-1] in ((), (1,))
    if is_row and positions.dim() and positions.shape[-1] == length:
        positions = positions.expand(batch, length)
    Dims(B=batch, S=length).integers("position_ids", positions, "BS")
    return positions.to(tokens.device, torch.int64)


def checked_labels(labels: Tensor | None, tokens: Tensor, vocabulary: int) -> Tensor | None:
    if labels is None:
        return None
    Dims(B=tokens.shape[0], S=tokens.shape[1]).integers("labels", labels, "BS")
    ignored = labels == IGNORED_LABEL
    counted = checked_indices("labels", labels.masked_fill(ignored, 0), 0, vocabulary - 1)
    return counted.long().masked_fill(ignored, IGNORED_LABEL).to(tokens.device)


def checked_kept(kept: int | Tensor, tokens: Tensor) -> slice | Tensor | None:
    """Return the positions whose logits are wanted, or None for all."""
    length = tokens.shape[1]
    if isinstance(kept, Tensor):
        Dims().integers("logits_to_keep", kept, "K")
        return checked_indices("logits_to_keep", kept, -length, length - 1)
    if not isinstance(kept, int) or kept < 0:
        raise InvalidArgument("logits_to_keep", "a count, or a tensor of positions", repr(kept))
    return slice(-kept, None) if 0 < kept < length else None


def check_cache(cache: Cache, tokens: Tensor, config: Config, layers: int) -> None:
    if not isinstance(cache, Cache):
        raise InvalidArgument("cache", "one from model.new_cache", type(cache).__name__)
    if cache._config is not config and cache._config != config:
        raise InvalidArgument("cache", "one made for this model", "one for another config")
    expected = (len(tokens), layers, tokens.device)
    got = (cache.batch_size, len(cache.layers), cache.device)
    if got != expected:
        form = "{} rows and {} layers on {}"
        raise InvalidArgument("cache", form.format(*expected), form.format(*got))
