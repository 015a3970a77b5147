"""Recognises what a row of training or calibration data holds. A bad row raises ValueError."""

import itertools
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

from boostr.files.fields import (
    BESIDE_PROMPT,
    Chat,
    after_history,
    by_plain_name,
    conversation,
    decoded,
    joined,
    plain,
    refuse_whole_column,
    text_of,
)
from boostr.files.records import PlainText, read_records
from boostr.files.tables import Cells
from boostr.labels import IGNORED_LABEL

# The columns that make each kind of row. The first that a row has decides.
_FORMS = (
    ("ids", ("input_ids",)),
    ("chat", ("messages",)),
    ("chat", ("conversations",)),
    ("pair", ("prompt", "completion")),
    ("pair", ("question", "answer")),
    ("pair", ("instruction", "output")),
    ("pair", ("instruction", "response")),
    ("pair", ("prompt", "response")),
    ("text", ("text",)),
)
_BESIDE_IDS = ("labels", "attention_mask", "completion_mask", "assistant_masks")


@dataclass(frozen=True)
class Ids:
    ids: list[int]
    labels: list[int]


@dataclass(frozen=True)
class Pair:
    prompt: str
    answer: str
    system: str

    @property
    def opening(self) -> str:
        """What comes before the answer, as raw text."""
        return f"{self.system}\n\n{self.prompt}" if self.system else self.prompt

    def as_chat(self) -> Chat:
        turns = ("system", self.system), ("user", self.prompt), ("assistant", self.answer)
        return Chat([{"role": role, "content": text} for role, text in turns if text])


Row = Ids | Pair | Chat | str | PlainText


@dataclass(frozen=True)
class Columns:
    """The caller's names for them, where they are not the usual ones."""

    prompt: str | None = None
    completion: str | None = None
    messages: str | None = None
    text: str | None = None

    def __post_init__(self) -> None:
        if sum(map(bool, (self.prompt or self.completion, self.messages, self.text))) > 1:
            raise ValueError("name the columns of one kind only: a pair, messages, or text")

    def form_of(self, names: Collection[str]) -> tuple[str, tuple[str, ...]] | None:
        return next(iter(self._fitting(names)), None)

    def read(self, row: Any) -> Row:
        row = row.tolist() if hasattr(row, "tolist") else row
        if isinstance(row, PlainText) and self != Columns():
            raise ValueError("columns were named, but the file has no header that holds them")
        if isinstance(row, str | PlainText):
            return row
        if isinstance(row, list | tuple) and row:
            return _chat(row, {}) if isinstance(row[0], Mapping) else _ids(row, {})
        if not isinstance(row, Mapping):
            raise ValueError(f"a row must be an object with named columns, not {row!r:.80}")
        values = by_plain_name(row)
        # A table of mixed rows has every column in each, and nulls in those of the other forms.
        filled = (form for form in self._fitting(row) if values.keys() & form[1])
        if (form := next(filled, None) or self.form_of(row)) is None:
            known = "; ".join(" and ".join(names) for _, names in self._forms())
            raise ValueError(
                f"the row has the columns {list(row)!r:.200}, and needs one of: {known}. Or name "
                "the prompt and completion, messages or text columns to use"
            )
        kind, names = form
        if missing := [name for name in names if name not in values]:
            raise ValueError(f"the row's {missing[0]} is null")
        refuse_whole_column(values, names[0])
        if isinstance(row, Cells):
            lists = {"ids": (*names, *_BESIDE_IDS), "chat": names, "pair": ("history",)}
            values |= decoded(values, lists.get(kind, ()))
        if kind == "pair":
            return _pair(values, names[0], names[-1])
        if kind == "text":
            return text_of(values, names[0])
        return (_ids if kind == "ids" else _chat)(values[names[0]], values)

    def _fitting(self, names: Collection[str]) -> list[tuple[str, tuple[str, ...]]]:
        present = set(map(plain, names))
        return [form for form in self._forms() if present.issuperset(form[1])]

    def _forms(self) -> Sequence[tuple[str, tuple[str, ...]]]:
        if self.messages or self.text:
            return [("chat" if self.messages else "text", (plain(self.messages or self.text),))]
        if not (self.prompt or self.completion):
            return _FORMS
        pairs = (names for kind, names in _FORMS if kind == "pair")
        named = ((plain(self.prompt or p[0]), plain(self.completion or p[-1])) for p in pairs)
        return [("pair", names) for names in dict.fromkeys(named)]


def placed_rows(data: Any, columns: Columns) -> Iterator[tuple[str, Any]]:
    """The rows of a file or an iterable, unread, each after words that say where it stands."""
    if not isinstance(data, str | os.PathLike):
        yield from ((f"row {number}", row) for number, row in enumerate(data, 1))
        return
    path = Path(os.path.expanduser(data))
    for line, row in read_records(path, lambda names: bool(columns.form_of(names))):
        yield f"line {line}", row


def _pair(values: Mapping[str, Any], asked: str, answered: str) -> Pair | Chat:
    if isinstance(values[asked], list) and isinstance(values[answered], list):
        return _chat(values[asked] + values[answered], values, len(values[asked]))
    prompt = joined(values, [name for name in (asked, *BESIDE_PROMPT) if name != answered])
    pair = Pair(prompt, text_of(values, answered), text_of(values, "system"))
    if not pair.prompt or not pair.answer.strip():
        raise ValueError(f"the row's {answered if pair.prompt else asked} is empty")
    if not values.get("history"):
        return pair
    return _chat(after_history(values, pair.prompt, pair.answer), values)


def _ids(ids: Any, values: Mapping[str, Any]) -> Ids:
    given = {"input_ids": ids} | {name: values[name] for name in _BESIDE_IDS if values.get(name)}
    for name, numbers in given.items():
        if not isinstance(numbers, list | tuple) or not all(
            isinstance(n, Integral) for n in numbers
        ):
            raise ValueError(f"the row's {name} must be a list of integers, not {numbers!r:.80}")
        if len(numbers) != len(ids):
            raise ValueError(f"the row has {len(ids)} input_ids, but {len(numbers)} in {name}")
    labels, real = given.get("labels", ids), given.get("attention_mask", [1] * len(ids))
    for name in given.keys() & {"completion_mask", "assistant_masks"}:  # as TRL writes them
        labels = [n if on else IGNORED_LABEL for n, on in zip(labels, given[name], strict=True)]
    return Ids(list(itertools.compress(ids, real)), list(itertools.compress(labels, real)))


def _chat(turns: Any, values: Mapping[str, Any], context: int = 0) -> Chat:
    chat = conversation(turns, values, context)
    opening = len(chat.messages) - len(turns) + max(context, 1)
    if not any(message["role"] == "assistant" for message in chat.messages[opening:]):
        raise ValueError("the conversation has no answer from the assistant to learn")
    return chat
