"""Reads training examples from a file or an iterable, and orders them into batches."""

import copy
import hashlib
import itertools
import math
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Any

import numpy as np

from boostr.data.labels import LabelSet
from boostr.data.records import PlainText
from boostr.data.rows import Chat, Labelled, Pair, Preference, Row
from boostr.data.sources import Data, check_data, may_be_endless, placed_rows
from boostr.errors import DataError
from boostr.models import Decoder
from boostr.models.generation_config import LABELS
from boostr.training.examples import Encoder, Example
from boostr.training.options import Options

PREVIEWS = 32  # the number of rows that are kept to be shown
_MAX_EMPTY_ROWS = 10_000  # a stream is abandoned after this many consecutive rows give no example
_TIED = "chosen and rejected are the same, or one is empty"


class Examples:
    """Reads and encodes `data` as it is iterated. A bad row raises DataError.

    With `preferences`, the rows may be preference pairs, if all of them are.
    """

    def __init__(
        self,
        model: Decoder,
        data: Data,
        options: Options,
        name: str = "the data",
        when: datetime | None = None,
        preferences: bool = False,
    ) -> None:
        check_data(data, name)
        self.encoder = Encoder(model, options, when or datetime.now())
        self.name = str(data) if isinstance(data, str | os.PathLike) else name
        self.may_be_endless = may_be_endless(data)
        self.previews: list[tuple[Row, Example]] = []  # the first rows, with their first examples
        self.labels = LabelSet(model.generation_config.get(LABELS) or ())
        self._is_classifier = bool(self.labels.spellings())
        self._is_streamed = self.may_be_endless and options.steps is not None
        self._doubted = False  # whether a warning has said that a column may be a label
        self._data: Any = data
        self._columns = options.columns
        self._takes_pairs = preferences
        self._are_pairs: bool | None = None  # the first row decides
        self._rows = self._cut = self._dropped = self._tied = 0

    def __iter__(self) -> Iterator[Example]:
        return (example for _, _, examples in self.rows() for example in examples)

    def rows(self, whole_texts: bool = False) -> Iterator[tuple[Any, Row, list[Example]]]:
        """Yield each row that gives examples: as it came, as it was understood, and encoded.

        A plain text file is consumed as it is encoded, unless `whole_texts` makes it a string.
        """
        empty_rows = 0
        for place, row in self._placed_rows():
            try:
                example = self._respelled(self._columns.read(row))
                if isinstance(example, str):
                    self._check_unlabelled(row)
                if whole_texts and isinstance(example, PlainText):
                    row = example = "".join(example.pieces)
                self._check_kind(example)
                examples, cut = ([], False) if example is None else self.encoder.encode(example)
            except ValueError as error:
                raise DataError(f"{place}: {error}") from None
            self._rows += 1
            self._cut += cut and bool(examples)
            self._dropped += cut and not examples
            self._tied += isinstance(example, Preference) and not cut and not examples
            empty_rows = 0 if examples else empty_rows + 1
            if self.may_be_endless and empty_rows == _MAX_EMPTY_ROWS:
                raise self.nothing_to_learn()
            if example is not None and examples:
                if len(self.previews) < PREVIEWS:
                    self.previews.append((example, examples[0]))
                yield row, example, examples

    def _placed_rows(self) -> Iterator[tuple[str, Any]]:
        """A classifier's rows are read ahead, to find the commonest spelling of each label."""
        placed = placed_rows(self._data, self._columns, self.name)
        first = [(place, copy.copy(row)) for place, row in itertools.islice(placed, 1)]
        if first and not self._is_streamed and self._label_of(first[0][1]):
            first += ((place, copy.copy(row)) for place, row in placed)  # a row may be reused
            self.labels.choose_spellings(filter(None, (self._label_of(row) for _, row in first)))
        return itertools.chain(first, placed)

    def _label_of(self, row: Any) -> str | None:
        with suppress(ValueError):  # `rows` reports it
            if isinstance(example := self._columns.read(row), Labelled):
                return example.answer
        return None

    def _check_unlabelled(self, row: Any) -> None:
        if not (found := self._columns.possible_label(row, self._is_classifier)):
            return
        name, is_likely = found
        advice = (
            f"If it is a class to learn, name label_column={name!r} (--label-column {name}). To "
            "use the texts alone, name text_column='text' (--text-column text)"
        )
        if is_likely:
            raise ValueError(f"the row's {name} may be its label. {advice}")
        if not self._doubted:
            warnings.warn(f"{self.name}: the column {name} is ignored. {advice}", stacklevel=2)
            self._doubted = True

    def _respelled(self, row: Row | None) -> Row | None:
        if isinstance(row, Labelled):
            return replace(row, answer=self.labels.add(row.answer))
        if row is not None:
            self.labels.add_other(_answers(row), is_text=isinstance(row, str))
        return row

    def _check_kind(self, row: Row | None) -> None:
        if row is None:
            return
        is_pair = isinstance(row, Preference) and not row.only_chosen
        if is_pair and not self._takes_pairs:
            raise ValueError(
                "the row is a preference pair, which only finetune takes. To use the better "
                "answers, name completion_column='chosen' (--completion-column chosen)"
            )
        if self._are_pairs not in (None, is_pair):
            this, earlier = ("has", "have not") if is_pair else ("lacks", "have them")
            raise ValueError(
                f"the row {this} chosen and rejected, but the earlier rows {earlier}. A run learns "
                "either from examples or from preferences, so train on one kind after the other"
            )
        self._are_pairs = is_pair

    def all(self) -> list[Example]:
        if not (examples := list(self)):
            raise self.nothing_to_learn()
        self.report_cuts()
        return examples

    def report_cuts(self) -> None:
        """Warn about the rows that were truncated or dropped since the last call."""
        counts = (self._cut, "cut short"), (self._dropped, f"dropped, with no {self._needed} left")
        if found := [f"{count} of {self._rows} rows {fate}" for count, fate in counts if count]:
            limit = f"max_length={self.encoder.max_length}"
            warnings.warn(f"{self.name}: at {limit}, {' and '.join(found)}", stacklevel=2)
        if self._tied:
            count = f"{self._tied} of {self._rows} rows dropped"
            warnings.warn(f"{self.name}: {count}, as {_TIED}", stacklevel=2)
        if respelled := self.labels.respelled:
            shown = ", ".join(f"{a!r:.40} as {b!r:.40}" for a, b in [*respelled.items()][:5])
            warnings.warn(
                f"{self.name}: one label has several spellings, so it reads {shown}. To keep them "
                "apart, name the column as completion_column (--completion-column)",
                stacklevel=2,
            )
            respelled.clear()
        self._rows = self._cut = self._dropped = self._tied = 0

    @property
    def _needed(self) -> str:
        return "difference between the answers" if self._are_pairs else "answer token"

    def nothing_to_learn(self) -> DataError:
        if self._tied and not self._dropped:
            return DataError(f"{self.name}: in every row, {_TIED}")
        if not self._dropped:
            return DataError(f"{self.name} holds no examples")
        return DataError(
            f"{self.name}: max_length={self.encoder.max_length} leaves no {self._needed} in any "
            "row, so there is nothing to learn; raise it"
        )


def _answers(row: Row) -> list[str]:
    """Return the answers that a row teaches. Text and token ids have none."""
    row = row.chosen if isinstance(row, Preference) else row
    if isinstance(row, Chat):
        return [row.messages[at]["content"] for at in row.learnt_turns()]
    return [row.answer] if isinstance(row, Pair) else []


def fingerprint(examples: Iterable[Example]) -> str:
    digest = hashlib.sha256()
    for example in examples:
        digest.update(b"".join((example.ids.tobytes(), example.labels.tobytes(), b"end")))
    return digest.hexdigest()[:16]


class Batches:
    """The examples of each optimiser step, over all ranks. They depend only on the step."""

    def __init__(
        self, examples: Examples, options: Options, ranks: int, only: list[Example] | None = None
    ) -> None:
        """`only` is the part of the examples to train on, if they have been read and split."""
        self._examples, self._options = examples, options
        self.size = options.batch_size * options.grad_accum * ranks
        streamed = examples.may_be_endless and options.steps is not None
        self._all = None if streamed else only or examples.all()
        self.per_epoch = math.ceil(len(self._all or ()) / self.size)
        epochs = (options.epochs or 1) * (1 - 1e-12)  # or 1.1 epochs of 50 steps would be 56
        self.steps = options.steps or math.ceil(epochs * self.per_epoch)
        self._stream = iter(self._all or examples)
        if (first := next(self._stream, None)) is None:
            raise examples.nothing_to_learn()
        self.first = first  # it shows what kind of examples these are
        self._stream = itertools.chain([first], self._stream)
        self._unread = self._streamed()

    @cached_property
    def fingerprint(self) -> str | None:
        return None if self._all is None else fingerprint(self._all)

    def after(self, done: int) -> Iterator[list[Example]]:
        if self._all is None:
            return itertools.islice(self._unread, done, self.steps)
        return itertools.islice(self._epochs(self._all, done), self.steps - done)

    def ahead(self, done: int) -> Iterator[list[Example]]:
        """Yield what `after` will. What this reads of a stream is held in memory until then."""
        if self._all is None:
            self._unread, preview = itertools.tee(self._unread)
            yield from itertools.islice(preview, done, self.steps)
        else:
            yield from self.after(done)

    def _epochs(self, examples: list[Example], done: int) -> Iterator[list[Example]]:
        first_epoch, skipped = divmod(done, self.per_epoch)
        for epoch in itertools.count(first_epoch):
            order = np.arange(len(examples))
            if self._options.shuffle:  # numpy promises that RandomState's output never changes
                np.random.RandomState([*divmod(self._options.seed, 2**32), epoch]).shuffle(order)
            for start in range(skipped * self.size, len(order), self.size):
                yield [examples[i] for i in order[start : start + self.size]]
            skipped = 0

    def _streamed(self) -> Iterator[list[Example]]:
        """Yield batches in the given order, and start over if the iterable can be restarted."""
        made, stream = 0, self._stream
        while True:
            before = made
            while batch := list(itertools.islice(stream, self.size)):
                made += 1
                yield batch
            if made == before:
                warnings.warn(f"the data ran out after {made} of {self.steps} steps", stacklevel=2)
                return
            stream = iter(self._examples)
