"""Exact-match accuracy: how often a model's greedy answer is the one in the data."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from boostr.data.labels import are_labels, label_key
from boostr.evaluation import matching
from boostr.generation import options as generation
from boostr.generation.labels import trie_of
from boostr.generation.reply import read
from boostr.generation.request import Request
from boostr.generation.results import TopLogprobs
from boostr.generation.runner import Runner
from boostr.generation.scheduler import Scheduler
from boostr.labels import IGNORED_LABEL
from boostr.models import Decoder
from boostr.models.generation_config import LABELS
from boostr.training.examples import Example
from boostr.training.options import Options

_SPARE = 16  # tokens that an answer may take beyond twice its reference's
_BATCHES = 32  # that are queued at a time


class Confusion(NamedTuple):
    label: str
    answer: str  # another label, or the start of whatever else the model wrote
    times: int


@dataclass(frozen=True)
class Accuracy:
    answers: int = 0  # that were compared
    correct: int = 0
    skipped: int = 0  # references that were cut short, or that have no text or no end token
    unfinished: int = 0  # wrong answers that were still reasoning when their tokens ran out
    # The rest are empty unless the references are a few labels.
    labels: dict[str, int] = field(default_factory=dict)  # how often each is the reference
    confusions: list[Confusion] = field(default_factory=list)  # the commonest first
    outside_labels: int = 0  # answers that are none of the labels


class _Question(NamedTuple):
    example: Example
    start: int  # of the reference, in the example's ids
    length: int
    reference: str  # without any reasoning


class _Attempt(Request):
    """After `expect`, it ends as soon as its text cannot become the reference."""

    reference: str | None = None
    is_json = False

    def expect(self, reference: str, most_tokens: int) -> None:
        self.reference, self.is_json = reference, matching.as_json(reference) is not None
        self.budget = self._most = min(self.budget, most_tokens)

    def add(self, token: int, logprob: float, top: TopLogprobs | None = None) -> None:
        super().add(token, logprob, top)
        if self.finish_reason is None and self.reference is not None:
            assert self.reply is not None
            if not matching.may_match(self.reply.text, self.reference, self.is_json):
                self.finish_reason = "length"


def accuracy_of(
    model: Decoder,
    examples: Sequence[Example],
    options: Options,
    *,
    hold_labels: bool | None = None,
    max_new_tokens: int | None = None,
) -> Accuracy:
    """Generate each answer of the examples, after the very tokens that precede it there.

    Plain text has no answers. `evaluate` explains the keywords.
    """
    spans = [(example, *span) for example in examples for span in _answer_spans(example)]
    if not spans or model.metadata.load_tokenizer is None:
        return Accuracy()
    given = dict(chat=options.chat, template_args=options.template_args, hold_labels=hold_labels)
    # Stop strings are cleared, since they would cut an answer that matches a reference with one.
    settings = generation.resolve(model, given | dict(temperature=0, max_new_tokens=1, stop=()))
    _keep_special_tokens(settings)
    questions = [question for span in spans if (question := _question(model, *span, settings))]
    spelled = {label_key(q.reference): q.reference for q in reversed(questions)}
    is_json = any(matching.as_json(text) is not None for text in spelled.values())
    has_labels = not is_json and (
        bool(settings.label_trie or hold_labels) or are_labels(spelled.values(), len(questions))
    )
    if hold_labels and not settings.label_trie and questions:
        trie = trie_of(model, sorted(spelled.values()), options.chat, options.template_args)
        settings = replace(settings, label_trie=trie)
    longest = max((question.length for question in questions), default=0)
    if settings.label_trie:
        longest = max(longest, *map(len, settings.label_trie))
    settings = replace(settings, max_new_tokens=max_new_tokens or 2 * longest + _SPARE)

    def attempt(question: _Question) -> _Attempt:
        prompt = question.example.ids[: question.start].tolist()
        made = _Attempt(model, prompt, settings, streams=True)
        if not has_labels:  # a wrong label is read to its end, to say what it was
            made.expect(question.reference, max_new_tokens or 2 * question.length + _SPARE)
        return made

    correct = unfinished = 0
    wrong, size = Counter[tuple[str, str]](), options.batch_size * _BATCHES
    for first in range(0, len(questions), size):
        attempts = {attempt(question): question for question in questions[first : first + size]}
        for done in Scheduler(Runner(model, options.batch_size)).run(attempts):
            if done.error is not None:
                raise done.error
        for made, question in attempts.items():
            assert made.reply is not None
            text, wanted = made.reply.text, question.reference
            same = label_key(text) == label_key(wanted) if has_labels else None
            if made.finish_reason == "stop" and (same or matching.matches(text, wanted)):
                correct += 1
                continue
            only_reasoned = made.reply.reasoning is not None and not text.strip()
            unfinished += only_reasoned and made.finish_reason == "length"
            if has_labels:
                said = text.strip() + "..." * (made.finish_reason != "stop")
                wrong[spelled[label_key(wanted)], spelled.get(label_key(said), said)] += 1
    found = Accuracy(len(questions), correct, len(spans) - len(questions), unfinished)
    if not has_labels:
        return found
    labels = Counter(spelled[label_key(question.reference)] for question in questions)
    known = labels.keys() | set(model.generation_config.get(LABELS) or ())
    return replace(
        found,
        labels=dict(labels.most_common()),
        confusions=[Confusion(*pair, times) for pair, times in wrong.most_common()],
        outside_labels=sum(times for (_, said), times in wrong.items() if said not in known),
    )


def _keep_special_tokens(settings: generation.Options) -> None:
    """Make replies spell out special tokens, except those that the chat template writes."""
    form = settings.reply_format
    assert form is not None
    source = form.template.source if form.template else ""
    form.call_tokens = form.call_tokens | {
        token: text
        for token, text in form.specials.items()
        if text not in source and token not in settings.end_tokens
    }


def _answer_spans(example: Example) -> Iterator[tuple[int, int]]:
    """Yield the start and length of each run of labelled tokens that follows a prompt."""
    start = 0
    for is_learnt, run in itertools.groupby(np.not_equal(example.labels, IGNORED_LABEL).tolist()):
        length = len(list(run))
        if is_learnt and start:
            yield start, length
        start += length


def _question(
    model: Decoder, example: Example, start: int, length: int, settings: generation.Options
) -> _Question | None:
    """Return None if the reference is not whole, has no text, or does not fit the context."""
    *tokens, last = example.labels[start : start + length].tolist()
    context = model.config.context_length
    if last not in settings.end_tokens or (context and start + length > context):
        return None
    assert settings.reply_format is not None
    reply = read(settings.reply_format, example.ids[:start].tolist(), tokens)
    # The template's tokens give no text, so any answer made of them would match any other.
    return _Question(example, start, length, text) if (text := reply.text.strip()) else None
