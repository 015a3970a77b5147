"""Turns rows into token ids, with labels on the tokens to learn. A bad row raises ValueError."""

import itertools
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boostr.data import encoding
from boostr.data.encoding import clipped, encode_sequel, encode_text
from boostr.data.end_tokens import all_ends
from boostr.data.records import PlainText
from boostr.data.rows import Chat, Ids, Labelled, Pair, Preference, Row
from boostr.data.template import ChatTemplate, refuse_unseen
from boostr.data.text import unless_blank
from boostr.data.turns import Turns
from boostr.labels import IGNORED_LABEL
from boostr.models import Decoder
from boostr.training.options import Options

_DEFAULT_LENGTH = 1024
_NOT_TEXT = {"reasoning_content", "tool_calls"}  # an answer may have only these


class Example:
    """Token ids and labels. To save memory, labels that equal the ids are stored as a bit mask."""

    __slots__ = ("_learnt", "ids")

    def __init__(self, ids: NDArray[np.int32], labels: NDArray[np.int32]) -> None:
        self.ids, learnt = ids, labels != IGNORED_LABEL
        own = np.array_equal(ids[learnt], labels[learnt])
        self._learnt = np.packbits(learnt).tobytes() if own else labels

    @property
    def labels(self) -> NDArray[np.int32]:
        """The labels are not shifted, so the first one is never trained on."""
        if not isinstance(self._learnt, bytes):
            return self._learnt
        learnt = np.unpackbits(np.frombuffer(self._learnt, np.uint8), count=len(self.ids))
        return np.where(learnt, self.ids, np.int32(IGNORED_LABEL))

    @property
    def trained(self) -> int:
        return int((self.labels[1:] != IGNORED_LABEL).sum())


class PreferencePair(Example):
    """The tokens that two sequences start with, then the rest of the chosen, then of the other."""

    __slots__ = ("middle", "shared")

    def __init__(self, chosen: Example, rejected: Example, shared: int) -> None:
        ids = np.concatenate([chosen.ids, rejected.ids[shared:]])
        super().__init__(ids, np.concatenate([chosen.labels, rejected.labels[shared:]]))
        self.shared, self.middle = shared, len(chosen.ids)

    def sides(self) -> tuple[Example, Example]:
        """Return the chosen sequence and the rejected one, each with its prompt."""
        chosen = np.arange(self.middle)
        rejected = np.r_[: self.shared, self.middle : len(self.ids)]
        ids, labels = self.ids, self.labels
        return Example(ids[chosen], labels[chosen]), Example(ids[rejected], labels[rejected])


class Encoder:
    """Tokenises rows. A prompt gets exactly the ids that it would get in generation."""

    def __init__(self, model: Decoder, options: Options, when: datetime) -> None:
        context = model.config.context_length
        self.max_length = options.max_length or min(_DEFAULT_LENGTH, context or _DEFAULT_LENGTH)
        if context and self.max_length > context:
            message = f"max_length={self.max_length} is past the model's context of {context}"
            warnings.warn(message, stacklevel=3)
        self.ends: set[int] = set()  # the end tokens that the examples have used so far
        self._checked_labels: set[str] = set()
        self._model, self._when = model, when
        self._chat, self._template_args = options.chat, options.template_args

    def encode(self, row: Row) -> tuple[list[Example], bool]:
        """Return the row's examples that have labels, and whether `max_length` truncated it."""
        if isinstance(row, Preference):
            sides = row.as_chat() if self._is_chat else row
            if not row.only_chosen:
                return self._preference(sides)
            return ([], False) if _is_silent(sides.chosen) else self.encode(sides.chosen)
        if isinstance(row, Labelled):
            self._check_label(row.answer)
        if isinstance(row, str | PlainText):
            refuse_unseen(self._template_args, "the row")
            return list(self._chunks([row] if isinstance(row, str) else row.pieces)), False
        wholes, limit = self._sequences(row), self.max_length
        if isinstance(row, Labelled) and len(wholes[0].ids) > limit:
            return [self._shortened(row, wholes[0])], True
        examples = [self._example(whole.ids[:limit], whole.labels[:limit]) for whole in wholes]
        cut = any(len(whole.ids) > limit for whole in wholes)
        if not cut and not any(example.trained for example in examples):
            raise ValueError("the row has no labelled token after its first, so nothing to learn")
        return [example for example in examples if example.trained], cut

    def _check_label(self, label: str) -> None:
        if label in self._checked_labels:
            return
        specials = encoding.special_tokens(self._tokenizer).values()
        if special := next((text for text in specials if text in label), None):
            raise ValueError(
                f"the label has the special token {special!r}, which is left out of generated "
                "text; add it as an ordinary token (--add-tokens), or rename the label"
            )
        self._checked_labels.add(label)

    def _shortened(self, row: Labelled, whole: Ids) -> Example:
        """Drop the end of the text, and keep the label and the template's tokens before it."""
        # The text's own tokens are those that change with it, whichever stand-in is used.
        others = [self._sequences(replace(row, prompt=text))[0].ids for text in "0x"]
        head = min(encoding.shared_length(whole.ids, ids) for ids in others)
        tail = min(encoding.shared_length(whole.ids[::-1], ids[::-1]) for ids in others)
        if (kept := self.max_length - tail) <= head:
            raise ValueError(
                f"max_length={self.max_length} leaves no room for the text, since the label and "
                f"the rest of the prompt take {head + tail} tokens; raise it"
            )
        return self._example(*(part[:kept] + part[-tail:] for part in (whole.ids, whole.labels)))

    def _sequences(self, row: Ids | Pair | Chat | str) -> list[Ids]:
        """Return a row's tokens. A sequence that is longer than `max_length` may be incomplete."""
        if isinstance(row, Pair) and self._is_chat:
            row = row.as_chat()
        if isinstance(row, Chat):
            return self._conversation(row)
        refuse_unseen(self._template_args, "the row")
        if isinstance(row, Ids):
            return [row]
        tokenizer, limit = self._tokenizer, self.max_length
        opening = row if isinstance(row, str) else row.opening
        ids = encode_text(tokenizer, clipped(tokenizer, opening, limit), start=True)
        if isinstance(row, str):
            return [Ids(ids := self._closed(ids), ids)]
        answer = self._closed(encode_sequel(tokenizer, clipped(tokenizer, row.answer, limit)))
        return [Ids(ids + answer, [IGNORED_LABEL] * len(ids) + answer)]

    def _preference(self, row: Preference) -> tuple[list[Example], bool]:
        """Return the pair, unless an answer is empty or they do not differ within `max_length`."""
        if row.chosen == row.rejected or _is_silent(row.chosen) or _is_silent(row.rejected):
            return [], False
        (chosen, *more), (rejected, *others) = map(self._sequences, (row.chosen, row.rejected))
        if more or others:
            raise ValueError(
                "an answer has several turns, and the chat template rewrites the earlier ones; "
                "end each answer after the first turn in which they differ"
            )
        limit = self.max_length
        shared = encoding.shared_length(chosen.ids[:limit], rejected.ids[:limit])
        sides = []
        for whole in chosen, rejected:
            labels = whole.labels[:limit]
            if isinstance(row.chosen, str):  # the prompt is whatever the two texts start with
                labels[: shared or 1] = [IGNORED_LABEL] * (shared or 1)
            sides.append(self._example(whole.ids[:limit], labels))
        differ = any((side.labels[shared:] != IGNORED_LABEL).any() for side in sides)
        pairs: list[Example] = [PreferencePair(sides[0], sides[1], shared)] if differ else []
        return pairs, max(len(chosen.ids), len(rejected.ids)) > limit

    @cached_property
    def _is_chat(self) -> bool:
        return encoding.is_chat(self._tokenizer, self._chat, self._template_args)

    @cached_property
    def _tokenizer(self) -> Any:
        return self._model.tokenizer

    @cached_property
    def _end_tokens(self) -> list[int]:
        configs = self._model.generation_config, self._model.config.source
        return all_ends(*configs, self._tokenizer, self._template_args)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._tokenizer, self._template_args, self._when)

    def _example(self, ids: list[int], labels: list[int]) -> Example:
        size = self._model.num_embeddings
        for tokens in ids, [label for label in labels if label != IGNORED_LABEL]:
            if tokens and not 0 <= min(tokens) <= max(tokens) < size:
                outside = min(tokens) if min(tokens) < 0 else max(tokens)
                raise ValueError(f"token id {outside} lies outside the vocabulary of {size}")
        return Example(np.array(ids, np.int32), np.array(labels, np.int32))

    def _closed(self, ids: list[int]) -> list[int]:
        """Append an end token, unless the ids already end with one or the model has none."""
        if self._end_tokens:
            ids = ids if ids[-1:] and ids[-1] in self._end_tokens else [*ids, self._end_tokens[0]]
            self.ends.add(ids[-1])
        return ids

    def _chunks(self, text: Iterable[str]) -> Iterator[Example]:
        """Split a text into examples that overlap by one token, so each token is trained once."""
        if (parts := unless_blank(text)) is None:
            return
        ids: list[int] = []
        pieces = encoding.encode_pieces(self._tokenizer, parts, start=True)
        for piece in itertools.chain(pieces, [None]):
            ids, first = self._closed(ids) if piece is None else ids + piece, 0
            while len(ids) - first >= (2 if piece is None else self.max_length):
                chunk = ids[first : first + self.max_length]
                yield self._example(chunk, chunk)
                first += len(chunk) - 1
            del ids[:first]

    def _conversation(self, row: Chat) -> list[Ids]:
        if self._chat is False:
            raise ValueError(
                "chat=False takes plain pairs, text or token ids, but the row has messages, a "
                "history or tools"
            )
        template = self._template.with_arguments(row.template_args)
        turns = Turns(template, row, self.max_length, self._end_tokens, self._closed)
        sequences = list(turns.sequences())
        self.ends |= turns.written_ends
        return sequences


def _is_silent(side: Pair | Chat | str) -> bool:
    """Return whether a side of a preference has an empty answer, as published sets have a few."""
    if not isinstance(side, Chat):
        return isinstance(side, Pair) and not side.answer.strip()
    answers = (side.messages[at] for at in side.learnt_turns())
    return any(not (m["content"].strip() or m.keys() & _NOT_TEXT) for m in answers)
