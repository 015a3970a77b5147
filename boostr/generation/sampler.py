"""Samples the next token of each request from its logits."""

import itertools
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from boostr import ops
from boostr.generation.request import Request
from boostr.generation.results import TopLogprobs
from boostr.ops.sampling import apply_repetition_penalty

# A token, or -1. With logprobs, its own follows, and then the largest ones and their ids.
Choice = tuple[Any, ...]

_NO_TOKEN = (
    "no token can be chosen: the logits are NaN, or all -inf. Check the weights and any "
    "logits_processor; float16 can overflow where bfloat16 does not"
)


class Sample:
    """The next token of each request, from its row of logits [B, V].

    On a GPU nothing waits for the device until `commit`, so more work can be queued before that.
    """

    def __init__(self, requests: Sequence[Request], logits: Tensor) -> None:
        self._requests = requests
        runs = [[*run] for _, run in itertools.groupby(requests, sampling_key)]
        if len(runs) == 1:
            self._chosen = _chosen(requests, logits)
        else:
            self._chosen = torch.cat([*map(_chosen, runs, logits.split([*map(len, runs)]))])
        for row, request in enumerate(requests):
            if (token := request.forced_token) is not None:
                self._chosen[row] = token
        wanted = [self._chosen]
        if any(run[0].options.logprobs for run in runs):
            logprobs = logits.float().log_softmax(-1)
            most = min(max(run[0].options.top_logprobs for run in runs), logits.shape[1])
            wanted += logprobs.gather(1, self.ids[:, None])[:, 0], *logprobs.topk(most)
        self._fetched = [t.to("cpu", non_blocking=t.is_cuda) for t in wanted]
        self._arrival = None
        if logits.is_cuda:
            self._arrival = torch.cuda.current_stream(logits.device).record_event()

    @property
    def ids(self) -> Tensor:
        """[B], on the device. They are valid ids even where `commit` will fail a request."""
        return self._chosen.clamp(min=0)

    def commit(self) -> None:
        """Add the tokens to the requests, and fail those for which none could be chosen."""
        for request, choice in self.choices():
            add_choice(request, choice)

    def choices(self) -> Iterator[tuple[Request, Choice]]:
        """Wait for the device, and return each request with its choice."""
        if self._arrival is not None:
            self._arrival.synchronize()
        columns = [t.tolist() for t in self._fetched]
        return zip(self._requests, zip(*columns, strict=True), strict=True)


def sampling_key(request: Request) -> object:
    """Return a value that is equal for requests whose tokens one call can choose."""
    own = request.options
    if request.guide or request.bias or own.logits_processor or own.logprobs:
        return id(own)
    return own.temperature, own.top_k, own.top_p, own.min_p, own.repetition_penalty, own.suppressed


def add_choice(request: Request, choice: Choice) -> None:
    token, *scores = choice
    if token >= 0 and scores:
        logprob, values, ids = scores
        request.add(token, logprob, likeliest(ids, values, request.options.top_logprobs))
    elif token >= 0:
        request.add(token, 0.0)
    else:
        schema_error = request.guide and request.guide.error
        request.fail(schema_error or FloatingPointError(_NO_TOKEN))


def likeliest(ids: Sequence[int], logprobs: Sequence[float], count: int) -> TopLogprobs:
    """Return the first `count` of a row of `topk`, without any that the model rules out."""
    pairs = zip(ids[:count], logprobs, strict=False)
    return {token: logprob for token, logprob in pairs if logprob > -torch.inf}


def _chosen(requests: Sequence[Request], logits: Tensor) -> Tensor:
    """Return ids [B] for requests that have one `sampling_key`, with -1 where there is none."""
    options = requests[0].options
    guides = [request.guide.token_mask() for request in requests if request.guide]
    token_mask = torch.from_numpy(np.stack(guides)).to(logits.device) if guides else None
    if options.suppressed:
        suppressed = _tensor(array("q", options.suppressed), logits.device)
        logits = logits.index_fill(1, suppressed, -torch.inf)
    scores = _masked(logits if requests[0].bias is None else _biased(logits, requests), token_mask)
    settings: dict[str, Any] = {}
    if options.logits_processor:  # they come after the penalty, as in transformers
        rows = [_processed(*pair) for pair in zip(scores, requests, strict=True)]
        scores = _masked(torch.cat(rows), token_mask)  # again, since they may set any score
    elif options.repetition_penalty != 1:
        settings.update(
            seen=_seen(requests, logits.device), repetition_penalty=options.repetition_penalty
        )
    uniform = None
    if options.temperature:
        draws = array("f", [request.random.random() for request in requests])
        uniform = _tensor(draws, logits.device)
        settings.update(temperature=options.temperature, top_p=options.top_p, min_p=options.min_p)
        settings.update(top_k=min(options.top_k, logits.shape[1]))
    return ops.sample_token(scores, uniform, **settings)


def _masked(scores: Tensor, token_mask: Tensor | None) -> Tensor:
    return scores if token_mask is None else scores.masked_fill(token_mask, -torch.inf)


def _biased(logits: Tensor, requests: Sequence[Request]) -> Tensor:
    """Return logits [B, V] in fp32, with each request's bias added to its row."""
    scores = logits.to(torch.float32, copy=True)
    for row, request in zip(scores, requests, strict=True):
        if (bias := request.bias) is not None and bias.ids:
            # The arrays are copied, since they may grow while a tensor still points into them.
            ids, values = (_tensor(part[:], logits.device) for part in (bias.ids, bias.values))
            row.index_add_(0, ids, values)
    return scores


def _seen(requests: Sequence[Request], device: torch.device) -> Tensor:
    """Return [B, L]: each request's distinct ids. Shorter rows repeat their first."""
    longest, rows = max(len(request.seen) for request in requests), array("q")
    for request in requests:
        rows += request.seen + request.seen[:1] * (longest - len(request.seen))
    return _tensor(rows, device).view(-1, longest)


def _tensor(values: "array[Any]", device: torch.device) -> Tensor:
    """Wrap the array's memory, which is faster than `torch.tensor` converting each item."""
    dtype = torch.int64 if values.typecode == "q" else torch.float32
    return torch.frombuffer(values, dtype=dtype).to(device, non_blocking=device.type == "cuda")


def _processed(logits: Tensor, request: Request) -> Tensor:
    """Return scores [1, V]: one row of logits [V] after the penalty and the processors."""
    options = request.options
    ids = torch.tensor([request.prompt + request.tokens], device=logits.device)
    scores = apply_repetition_penalty(logits[None], ids, options.repetition_penalty)
    for processor in options.logits_processor:
        scores = processor(ids, scores)
        if not isinstance(scores, Tensor) or scores.shape != (1, len(logits)):
            got = list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
            raise ValueError(f"a logits_processor must return scores [1, {len(logits)}], not {got}")
    return scores
