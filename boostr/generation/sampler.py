"""From logits to the next token of each answer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from boostr import ops
from boostr.generation.completion import Draft
from boostr.generation.options import Options


def extend(drafts: Sequence[Draft], logits: Tensor, options: Options) -> None:
    """Add a token to each draft, from its row of logits [B, V]."""
    scores = logits
    if options.repetition_penalty != 1 or options.logits_processor:
        scores = logits.to(torch.float32, copy=True)
        for row, draft in enumerate(drafts):
            _process(scores[row], draft, options)
    if options.temperature == 0:
        chosen = ops.sample_token(scores)
    else:
        draws = [draft.random.random() for draft in drafts]
        chosen = ops.sample_token(
            scores,
            torch.tensor(draws, dtype=torch.float32, device=scores.device),
            temperature=options.temperature,
            top_k=min(options.top_k, scores.shape[1]),
            top_p=options.top_p,
            min_p=options.min_p,
        )
    tokens = chosen.tolist()
    if -1 in tokens:
        raise FloatingPointError(
            "no token can be chosen: the logits are NaN, or all -inf. Check the weights and any "
            "logits_processor; float16 can overflow where bfloat16 does not"
        )
    logprobs = [0.0] * len(drafts)
    if options.logprobs:
        logprobs = logits.float().log_softmax(-1).gather(1, chosen[:, None])[:, 0].tolist()
    for draft, token, logprob in zip(drafts, tokens, logprobs, strict=True):
        draft.add(token, logprob)


def _process(scores: Tensor, draft: Draft, options: Options) -> None:
    """Apply the penalty and then the processors to one row [V], in place."""
    ids = draft.ids(scores.device)
    if (penalty := options.repetition_penalty) != 1:
        repeated = scores.index_select(0, ids)
        scores.index_copy_(
            0, ids, torch.where(repeated < 0, repeated * penalty, repeated / penalty)
        )
    for processor in options.logits_processor:
        result = processor(ids[None].clone(), scores[None])
        if not isinstance(result, Tensor) or result.shape != (1, len(scores)):
            got = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise ValueError(f"a logits_processor must return scores [1, {len(scores)}], not {got}")
        scores.copy_(result[0])
