"""Makes a forward pass from transformers' arguments. B batch, S tokens."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from boostr.interop.wrapper.caches import GrowingCache, checked_cache
from boostr.models import Decoder, Output, inputs
from boostr.ops import InvalidArgument
from boostr.ops.arguments import has_values

# What transformers' causal models take and make no use of, or can tell from other arguments.
_REDUNDANT = "token_type_ids", "cache_position", "max_length_q", "max_length_k", "cu_seq_lens_k"
_REFUSED = {
    "shift_labels": "labels are shifted inside, and a sequence cannot be split among devices",
}


def run(
    decoder: Decoder,
    input_ids: Tensor | None,
    attention_mask: Tensor | None,
    position_ids: Tensor | None,
    inputs_embeds: Tensor | None,
    cache: Any,
    use_cache: bool | None,
    others: dict[str, Any],
    *,
    caches_by_default: bool,
    frozen_row: int | None,
    **options: Any,
) -> tuple[Output, GrowingCache | None]:
    """Run the decoder. `others` are the wrapper's extra keywords; `options` go to the decoder.

    Look-ups of the embedding's `frozen_row` give it no gradient.
    """
    vocabulary = decoder.num_embeddings
    if input_ids is None or inputs_embeds is not None or getattr(input_ids, "ndim", 0) != 2:
        inputs.checked_tokens(input_ids, inputs_embeds, vocabulary, decoder.config.hidden_size)
    tokens = inputs_embeds if input_ids is None else input_ids
    assert tokens is not None
    others = {name: value for name, value in others.items() if value is not None}
    older = others.pop("past_key_values", others.pop("cache_params", None))  # deprecated names
    cache = checked_cache(older if cache is None else cache)
    starts = _starts(tokens, others.pop("seq_idx", None), others.pop("cu_seq_lens_q", None))
    _check_unused(others)
    if starts is not None:
        position_ids = _packed_positions(starts, inputs.checked_positions(position_ids, tokens))

    if cache is not None or use_cache or (use_cache is None and caches_by_default):
        if not _is_packed(position_ids, attention_mask):
            cache = GrowingCache() if cache is None else cache
        elif cache is not None or use_cache:
            raise InvalidArgument("position_ids", "one document a row, with a cache", "several")
    with ExitStack() as stack:
        if frozen_row is not None and input_ids is not None and _trains(decoder.embed_tokens):
            table, freeze = decoder.embed_tokens, partial(_frozen, frozen_row % vocabulary)
            if options.get("share_prefixes"):  # the decoder has to see the ids
                stack.enter_context(table.register_forward_hook(freeze))
            else:
                inputs.checked_tokens(input_ids, None, vocabulary, decoder.config.hidden_size)
                inputs_embeds, input_ids = freeze(table, (input_ids,), table(input_ids)), None
        own = None if cache is None else cache._with_room_for(decoder, *tokens.shape[:2])
        options.update(position_ids=position_ids, inputs_embeds=inputs_embeds, cache=own)
        out = decoder(input_ids, attention_mask, **options)
    if cache is not None:
        cache._columns += tokens.shape[1]
    return out, cache


def _frozen(token: int, table: torch.nn.Module, ids: tuple[Tensor, ...], rows: Tensor) -> Tensor:
    """Detach the rows that are this token's. It has the signature of a forward hook."""
    return torch.where((ids[0] == token)[..., None], rows.detach(), rows)


def _trains(module: torch.nn.Module) -> bool:
    return torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters())


def _check_unused(others: dict[str, Any]) -> None:
    for name, value in others.items():
        if name in _REDUNDANT or (name == "is_causal" and value is True):
            continue
        if name not in _REFUSED:
            raise TypeError(f"a boostr model does not take {name}={value!r:.40}")
        if value is not False:
            raise ValueError(f"a boostr model does not take {name}: {_REFUSED[name]}")


def _starts(tokens: Tensor, seq_idx: Tensor | None, bounds: Tensor | None) -> Tensor | None:
    """Return [B, S]: true where a packed document starts, past the first column."""
    batch, length = tokens.shape[:2]
    if seq_idx is not None:
        return (seq_idx.diff(dim=1, prepend=seq_idx[:, :1]) != 0).to(tokens.device)
    if bounds is None:
        return None
    flat = torch.zeros(batch * length + 1, dtype=torch.bool, device=tokens.device)
    starts = flat.index_fill(0, bounds.to(flat.device, torch.int64), True)[:-1].view(batch, length)
    return starts & (torch.arange(length, device=flat.device) > 0)


def _packed_positions(starts: Tensor, given: Tensor | None) -> Tensor:
    """Return positions that restart at each document, which is how the decoder finds them."""
    if given is None:
        columns = torch.arange(starts.shape[1], device=starts.device)
        return columns - torch.where(starts, columns, 0).cummax(1).values
    if has_values(given) and (starts & (given != 0)).any():
        raise InvalidArgument("position_ids", "0 where each packed document starts", "other values")
    return given


def _is_packed(positions: Tensor | None, mask: Tensor | None) -> bool:
    """As in transformers, a row with a mask is one document."""
    if mask is not None or positions is None or positions.shape[-1] == 1:
        return False
    return bool((positions[..., 1:] == 0).any())
