"""How well a model predicts text, and how far its predictions lie from another model's."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral

import torch
from torch import Tensor

from boostr.data.encoding import encode_pieces
from boostr.labels import IGNORED_LABEL
from boostr.models import Decoder
from boostr.models.decoder import unwrapped
from boostr.models.modes import evaluating

Window = tuple[Sequence[int], Sequence[int]]  # ids, and labels that are not yet shifted


@dataclass(frozen=True)
class Comparison:
    """Means over the labelled tokens, in nats."""

    loss: float
    reference_loss: float
    kl_divergence: float  # of the model from the reference
    top_token_agreement: float


def perplexity(model: Decoder, text: str | Sequence[int], *, window: int = 512) -> float:
    """e to the mean loss on a text, or on token ids.

    It is cut into windows that do not overlap, and all but the first token of each is scored.
    """
    unwrapped(model)  # refuses any other kind of model
    if not isinstance(window, Integral) or window < 2:
        raise ValueError(f"window must be an integer, 2 or more, not {window!r}")
    ids = itertools.chain.from_iterable(
        encode_pieces(model.tokenizer, [text], start=True)
        if isinstance(text, str)
        else [_ids(text)]
    )
    part = list(itertools.islice(ids, window))
    if len(part) < 2:
        raise ValueError(f"perplexity needs at least 2 tokens, and the text has {len(part)}")
    if len(part) > (limit := model.config.context_length or len(part)):
        raise ValueError(f"window={window} is past the model's context of {limit} tokens")
    total, count = 0.0, 0
    with evaluating(model):
        while len(part) > 1:
            for predicted, targets in _predictions(model, part, part):
                total, count = total + _loss(predicted, targets), count + len(targets)
            part = list(itertools.islice(ids, window))
    return perplexity_of(total / count)


def perplexity_of(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)


def compare(model: Decoder, reference: Decoder, windows: Iterable[Window]) -> Comparison:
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
    """Log-probabilities [rows, V] and labels [rows], for some labelled tokens at a time."""
    tokens, targets = (torch.tensor(row, device=model.device).long() for row in (ids, labels[1:]))
    hidden = model(tokens[None], logits_to_keep=1).last_hidden_state[0, :-1]
    scored, size = targets != IGNORED_LABEL, model.head_chunk_size
    for rows, wanted in zip(hidden[scored].split(size), targets[scored].split(size), strict=True):
        yield model.compute_logits(rows).float().log_softmax(1), wanted


def _loss(predicted: Tensor, targets: Tensor) -> float:
    return -float(predicted.gather(1, targets[:, None]).sum(dtype=torch.float64))


def _ids(text: object) -> list[int]:
    ids = text.tolist() if hasattr(text, "tolist") else text
    if not isinstance(ids, list | tuple) or not all(isinstance(token, Integral) for token in ids):
        raise TypeError(f"text must be a string or a list of token ids, not {text!r:.80}")
    return list(ids)
