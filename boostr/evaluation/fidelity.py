"""Perplexity, and the KL divergence of a model from a reference model."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from boostr.data.encoding import encode_pieces
from boostr.generation.lockstep import checksum, in_step, preparing
from boostr.keywords import Size, validated
from boostr.labels import IGNORED_LABEL
from boostr.models import Decoder
from boostr.models.decoder import unwrapped
from boostr.models.modes import evaluating

Window = tuple[Sequence[int], Sequence[int]]  # ids, and labels that are not yet shifted
_WindowSize = Annotated[Size, Field(ge=2)]


@dataclass(frozen=True)
class Comparison:
    """Means over the labelled tokens, in nats."""

    loss: float
    reference_loss: float
    kl_divergence: float  # of the model from the reference
    top_token_agreement: float


def perplexity(model: Decoder, text: str | Sequence[int], *, window: int = 512) -> float:
    """Return the model's perplexity on a text, which is exp of the mean cross-entropy.

    Args:
        model: The model to evaluate.
        text: A string, or token ids.
        window: The text is cut into windows of this many tokens, which do not overlap. Every token
            but the first of each window is scored.

    Raises:
        TypeError: `text` is neither a string nor token ids.
        ValueError: There are fewer than two tokens, or a window is longer than the context.
    """
    with preparing(model):  # which refuses any other kind of model
        window = validated("window", window, _WindowSize)
        ids = _token_ids(model, text)
        part = list(itertools.islice(ids, window))
        if len(part) < 2:
            raise ValueError(f"perplexity needs at least 2 tokens, and the text has {len(part)}")
        if len(part) > (limit := model.config.context_length or len(part)):
            raise ValueError(f"window={window} is past the model's context of {limit} tokens")
    total, count = 0.0, 0

    def given() -> dict[str, object]:
        whole = text if isinstance(text, str) else [*_token_ids(model, text)]
        return {"the text's checksum": checksum(whole), "window": window}

    with evaluating(model), in_step(model, given):
        while len(part) > 1:
            for predicted, targets in _predictions(model, part, part):
                total, count = total + _loss(predicted, targets), count + len(targets)
            part = list(itertools.islice(ids, window))
    return perplexity_of(total / count)


def perplexity_of(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)


def compare(model: Decoder, reference: Decoder, windows: Iterable[Window]) -> Comparison:
    """Compare two models' predictions. Raises ValueError if their vocabularies differ in size."""
    sums, count = [0.0] * 4, 0
    if (ours := model.config.vocab_size) != (theirs := reference.config.vocab_size):
        raise ValueError(
            f"the model has {ours} tokens in its vocabulary, and the reference {theirs}"
        )
    with evaluating(model), evaluating(reference):
        for window in windows:
            pairs = zip(_predictions(model, *window), _predictions(reference, *window), strict=True)
            for (got, targets), (want, _) in pairs:
                terms = (
                    _loss(got, targets),
                    _loss(want, targets),
                    float((want.exp() * (want - got)).sum(1).sum(dtype=torch.float64)),
                    float((got.argmax(1) == want.argmax(1)).sum()),
                )
                sums, count = list(map(sum, zip(sums, terms, strict=True))), count + len(targets)
    return Comparison(*(total / count for total in sums))


def _predictions(
    model: Decoder, ids: Sequence[int], labels: Sequence[int]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield log-probabilities [rows, V] and labels [rows], a chunk of labelled tokens at a time."""
    tokens, targets = (torch.tensor(row, device=model.device).long() for row in (ids, labels[1:]))
    decoder = unwrapped(model)
    cache = decoder.new_cache(1, len(ids)) if decoder.kv_dtype else None  # so its rounding counts
    hidden = model(tokens[None], cache=cache, logits_to_keep=1).last_hidden_state[0, :-1]
    scored, size = targets != IGNORED_LABEL, model.head_chunk_size
    for rows, wanted in zip(hidden[scored].split(size), targets[scored].split(size), strict=True):
        yield model.compute_logits(rows).float().log_softmax(1), wanted


def _loss(predicted: Tensor, targets: Tensor) -> float:
    return -float(predicted.gather(1, targets[:, None]).sum(dtype=torch.float64))


def _token_ids(model: Decoder, text: object) -> Iterator[int]:
    if isinstance(text, str):
        return itertools.chain.from_iterable(encode_pieces(model.tokenizer, [text], start=True))
    ids = text.tolist() if hasattr(text, "tolist") else text
    if not isinstance(ids, list | tuple) or not all(isinstance(token, Integral) for token in ids):
        raise TypeError(f"text must be a string or a list of token ids, not {text!r:.80}")
    return iter(ids)
