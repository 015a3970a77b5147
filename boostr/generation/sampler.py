"""From logits to the next token of each answer."""

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from boostr import ops
from boostr.generation.completion import Draft
from boostr.generation.options import Options
from boostr.ops.sampling import apply_repetition_penalty

_NO_TOKEN = (
    "no token can be chosen: the logits are NaN, or all -inf. Check the weights and any "
    "logits_processor; float16 can overflow where bfloat16 does not"
)


def extend(drafts: Sequence[Draft], logits: Tensor, options: Options) -> None:
    """Add a token to each draft, from its row of logits [B, V]."""
    Choice(drafts, logits, options).add()


class Choice:
    """The next token of each draft. A GPU may be given more work before they are read."""

    def __init__(self, drafts: Sequence[Draft], logits: Tensor, options: Options) -> None:
        self._drafts = drafts
        self._chosen = _chosen(drafts, logits, options)
        logprobs = None
        if options.logprobs:
            logprobs = logits.float().log_softmax(-1).gather(1, self.ids[:, None])[:, 0]
        self._tokens, self._logprobs = (
            t if t is None else t.to("cpu", non_blocking=t.is_cuda)
            for t in (self._chosen, logprobs)
        )
        self._arrival = None
        if logits.is_cuda:
            self._arrival = torch.cuda.current_stream(logits.device).record_event()

    @property
    def ids(self) -> Tensor:
        """[B], on the device. They are valid ids even where `add` will fail a draft."""
        return self._chosen.clamp(min=0)

    def add(self) -> None:
        if self._arrival is not None:
            self._arrival.synchronize()
        assert self._tokens is not None
        tokens = self._tokens.tolist()
        logprobs = [0.0] * len(tokens) if self._logprobs is None else self._logprobs.tolist()
        for draft, token, logprob in zip(self._drafts, tokens, logprobs, strict=True):
            if token >= 0:
                draft.add(token, logprob)
            else:
                draft.fail((draft.guide and draft.guide.error) or FloatingPointError(_NO_TOKEN))


def _chosen(drafts: Sequence[Draft], logits: Tensor, options: Options) -> Tensor:
    guides = [draft.guide.token_mask() for draft in drafts if draft.guide]
    barred = torch.from_numpy(np.stack(guides)).to(logits.device) if guides else None
    scores = _without(logits, barred)
    settings: dict[str, Any] = {}
    if options.logits_processor:  # they come after the penalty, as in transformers
        rows = [_processed(*pair, options) for pair in zip(scores, drafts, strict=True)]
        scores = _without(torch.cat(rows), barred)  # again, since they may set any score
    elif options.repetition_penalty != 1:
        settings.update(
            seen=_seen(drafts, logits.device), repetition_penalty=options.repetition_penalty
        )
    uniform = None
    if options.temperature:
        uniform = _tensor(array("f", [draft.random.random() for draft in drafts]), logits.device)
        settings.update(temperature=options.temperature, top_p=options.top_p, min_p=options.min_p)
        settings.update(top_k=min(options.top_k, logits.shape[1]))
    return ops.sample_token(scores, uniform, **settings)


def _without(scores: Tensor, barred: Tensor | None) -> Tensor:
    return scores if barred is None else scores.masked_fill(barred, -torch.inf)


def _seen(drafts: Sequence[Draft], device: torch.device) -> Tensor:
    """[B, L]: each draft's distinct ids. Shorter rows repeat their first."""
    longest, rows = max(len(draft.seen) for draft in drafts), array("q")
    for draft in drafts:
        rows += draft.seen + draft.seen[:1] * (longest - len(draft.seen))
    return _tensor(rows, device).view(-1, longest)


def _tensor(values: "array[Any]", device: torch.device) -> Tensor:
    """Takes the array's memory, where `torch.tensor` would convert each item."""
    dtype = torch.int64 if values.typecode == "q" else torch.float32
    return torch.frombuffer(values, dtype=dtype).to(device, non_blocking=device.type == "cuda")


def _processed(logits: Tensor, draft: Draft, options: Options) -> Tensor:
    """Scores [1, V] from one row of logits [V]."""
    ids = torch.tensor([draft.prompt + draft.tokens], device=logits.device)
    scores = apply_repetition_penalty(logits[None], ids, options.repetition_penalty)
    for processor in options.logits_processor:
        scores = processor(ids, scores)
        if not isinstance(scores, Tensor) or scores.shape != (1, len(logits)):
            got = list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
            raise ValueError(f"a logits_processor must return scores [1, {len(logits)}], not {got}")
    return scores
