"""Samples for transformers' `generate` on boostr's engine, where that is sure to do the same.

B rows, S columns of the prompts, which are padded on the left.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from boostr.generation.options import Options
from boostr.generation.reply_format import ReplyFormat
from boostr.generation.rollouts import rollouts
from boostr.generation.stopping import EndTokens
from boostr.models import Decoder
from boostr.models.layers import Linear

# The logits processors that the engine has, in the order in which it applies them.
_PROCESSORS = (
    transformers.RepetitionPenaltyLogitsProcessor,
    transformers.SuppressTokensLogitsProcessor,
    transformers.TemperatureLogitsWarper,
    transformers.TopKLogitsWarper,
    transformers.TopPLogitsWarper,
    transformers.MinPLogitsWarper,
)
_ARGUMENTS = {"attention_mask", "position_ids", "logits_to_keep", "use_cache", "cache"}


def sampled(
    decoder: Decoder,
    input_ids: Tensor,
    processors: Sequence[Any],
    criteria: Sequence[Any],
    pad: Tensor | None,
    arguments: Mapping[str, Any],
) -> Tensor | None:
    """Return the prompts and their answers [B, S + the longest], or None if the engine cannot.

    `arguments` are those for the forward pass. Answers that end early are filled up with `pad`.
    """
    if (pads := _left_pads(input_ids, arguments)) is None or _needs_autocast(decoder):
        return None
    distribution = _distribution(processors, pads, decoder.num_embeddings)
    limits = _limits(criteria, input_ids.shape[1], decoder.config.context_length)
    if distribution is None or limits is None:
        return None
    if not 0 <= input_ids.min() <= input_ids.max() < decoder.num_embeddings:
        return None  # the forward pass names the id that is wrong
    no_text = ReplyFormat(lambda: decoder.tokenizer, {}, raw=True)
    options = Options(**distribution, **limits, speculate=False, reply_format=no_text)
    prompts = [row[count:] for row, count in zip(input_ids.tolist(), pads, strict=True)]
    # Under autocast, no step could be replayed, and each would convert all the weights.
    with torch.autocast(decoder.device.type, enabled=False):
        answers = rollouts(decoder, prompts, options)
    width, filler = max(map(len, answers)), 0 if pad is None else int(pad)
    rows = [answer + [filler] * (width - len(answer)) for answer in answers]
    return torch.cat([input_ids, torch.tensor(rows, device=input_ids.device)], 1)


def _needs_autocast(decoder: Decoder) -> bool:
    layers = (layer for layer in decoder.modules() if isinstance(layer, Linear))
    return bool({layer.weight.dtype for layer in layers} - {decoder.dtype})


def _left_pads(input_ids: Tensor, arguments: Mapping[str, Any]) -> list[int] | None:
    """Return how many pads each row starts with, or None if the arguments say more than that."""
    given = {name: value for name, value in arguments.items() if value is not None}
    mask = given.get("attention_mask", torch.ones_like(input_ids))
    if given.keys() - _ARGUMENTS or mask.shape != input_ids.shape or not input_ids.numel():
        return None
    pads = (mask == 0).sum(1)
    positions = torch.arange(mask.shape[1], device=mask.device) - pads[:, None]
    real = positions >= 0
    stated = given.get("position_ids", positions).to(mask.device)
    if stated.shape not in (mask.shape, mask[:1].shape):
        return None
    is_plain = (mask == real).all() & real[:, -1].all() & (stated == positions)[real].all()
    return pads.tolist() if is_plain else None


def _distribution(processors: Sequence[Any], pads: list[int], size: int) -> dict[str, Any] | None:
    """Return the options that do what the processors do, for a vocabulary of `size` tokens."""
    kinds = [type(processor) for processor in processors]
    if kinds != [kind for kind in _PROCESSORS if kind in kinds]:
        return None
    options: dict[str, Any] = {}
    for processor in processors:
        own = vars(processor)
        if own.get("filter_value", -math.inf) != -math.inf or own.get("min_tokens_to_keep", 1) != 1:
            return None
        if "penalty" in own:
            skipped = own["prompt_ignore_length"]
            if (
                skipped.tolist() if torch.is_tensor(skipped) else [skipped or 0] * len(pads)
            ) != pads:
                return None
            options["repetition_penalty"] = own["penalty"]
        elif "suppress_tokens" in own:
            options["suppressed"] = tuple(
                t for t in own["suppress_tokens"].tolist() if 0 <= t < size
            )
        elif "top_k" in own:  # it keeps every token that ties with the k-th, unlike the engine's
            options["logits_processor"] = (processor,)
        else:
            options |= {name: own[name] for name in own.keys() & {"temperature", "top_p", "min_p"}}
    return options


def _limits(criteria: Sequence[Any], columns: int, context: int | None) -> dict[str, Any] | None:
    """Return the options that stop where the criteria do."""
    lengths, ends = [], []
    for criterion in criteria:
        if type(criterion) is transformers.MaxLengthCriteria:
            lengths.append(criterion.max_length)
        elif type(criterion) is transformers.EosTokenCriteria:
            ends += criterion.eos_token_id.flatten().tolist()
        else:
            return None
    # The engine stops at the end of the model's context, where transformers only warns.
    if not lengths or not columns < min(lengths) <= (context or math.inf):
        return None
    return {"max_new_tokens": min(lengths) - columns, "end_tokens": EndTokens(ends)}
