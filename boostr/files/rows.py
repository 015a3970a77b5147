"""Recognises what a row of training or calibration data holds. A bad row raises ValueError."""

import itertools
import json
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Any

from boostr.files.encoding import Message
from boostr.files.records import Cells, PlainText, read_records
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
_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}  # ShareGPT's names
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")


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

    def as_chat(self) -> "Chat":
        turns = ("system", self.system), ("user", self.prompt), ("assistant", self.answer)
        return Chat([{"role": role, "content": text} for role, text in turns if text])


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    context: int = 0  # leading messages that are not trained on, whoever wrote them
    template_args: Mapping[str, Any] = field(default_factory=dict)


Row = Ids | Pair | Chat | str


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
        if isinstance(row, str):
            return row
        if isinstance(row, list | tuple) and row:
            return _chat(row, {}) if isinstance(row[0], Mapping) else _ids(row, {})
        if not isinstance(row, Mapping):
            raise ValueError(f"a row must be an object with named columns, not {row!r:.80}")
        values = _by_plain_name(row)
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
        if isinstance(row, Cells):
            lists = {"ids": (*names, *_BESIDE_IDS), "chat": names, "pair": ("history",)}
            values |= _decoded(values, lists.get(kind, ()))
        if kind == "pair":
            return _pair(values, names[0], names[-1])
        if kind == "text":
            return _text(values, names[0])
        return (_ids if kind == "ids" else _chat)(values[names[0]], values)

    def _fitting(self, names: Collection[str]) -> list[tuple[str, tuple[str, ...]]]:
        present = set(map(_plain, names))
        return [form for form in self._forms() if present.issuperset(form[1])]

    def _forms(self) -> Sequence[tuple[str, tuple[str, ...]]]:
        if self.messages or self.text:
            return [("chat" if self.messages else "text", (_plain(self.messages or self.text),))]
        if not (self.prompt or self.completion):
            return _FORMS
        pairs = (names for kind, names in _FORMS if kind == "pair")
        named = ((_plain(self.prompt or p[0]), _plain(self.completion or p[-1])) for p in pairs)
        return [("pair", names) for names in dict.fromkeys(named)]


def placed_rows(data: Any, columns: Columns) -> Iterator[tuple[str, Any]]:
    """The rows of a file or an iterable, unread, each after words that say where it stands."""
    if not isinstance(data, str | os.PathLike):
        yield from ((f"row {number}", row) for number, row in enumerate(data, 1))
        return
    path = Path(os.path.expanduser(data))
    for line, row in read_records(path, lambda names: bool(columns.form_of(names))):
        if (inner := _wrapped_rows(row, columns)) is None:
            yield f"line {line}", row
        else:
            yield from placed_rows(inner, columns)


def _wrapped_rows(row: Any, columns: Columns) -> list[Any] | None:
    """Those of a JSON object such as {"data": [...]}."""
    if not isinstance(row, dict) or columns.form_of(row):
        return None
    lists = [value for value in row.values() if isinstance(value, list) and value]
    fits = len(lists) == 1 and isinstance(lists[0][0], dict)
    return lists[0] if fits and columns.form_of(lists[0][0]) else None


def _plain(name: object) -> str:
    return str(name).strip().lower()


def _by_plain_name(row: Mapping[Any, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in row.items():
        if _plain(name) in values and _plain(name):
            raise ValueError(f"two columns are named {_plain(name)!r}, letter case aside")
        if value is not None:
            values[_plain(name)] = value.tolist() if hasattr(value, "tolist") else value
    return values


def _decoded(cells: Mapping[str, str], names: Sequence[str]) -> dict[str, Any]:
    try:
        return {name: json.loads(cells[name] or "null") for name in names if name in cells}
    except (ValueError, RecursionError) as error:
        raise ValueError(f"a cell that holds a list must be JSON ({error})") from None


def _text(values: Mapping[str, Any], name: str) -> str:
    value = values.get(name, "")
    if isinstance(value, int | float) and value == value:  # a table library's NaN is no number
        return json.dumps(value)
    if not isinstance(value, str):
        raise ValueError(f"the row's {name} must be text, not {value!r:.80}")
    return value


def _pair(values: Mapping[str, Any], asked: str, answered: str) -> Pair | Chat:
    if isinstance(values[asked], list) and isinstance(values[answered], list):
        return _chat(values[asked] + values[answered], values, len(values[asked]))
    parts = [name for name in dict.fromkeys((asked, "input", "context")) if name != answered]
    prompt = "\n\n".join(text for name in parts if (text := _text(values, name)).strip())
    pair = Pair(prompt, _text(values, answered), _text(values, "system"))
    if not pair.prompt or not pair.answer.strip():
        raise ValueError(f"the row's {answered if pair.prompt else asked} is empty")
    if not (history := values.get("history")):
        return pair
    if not isinstance(history, list) or any(type(t) is not list or len(t) != 2 for t in history):
        raise ValueError(f"the row's history must be [prompt, answer] lists, not {history!r:.80}")
    texts = itertools.chain(*history, (pair.prompt, pair.answer))
    turns = zip(itertools.cycle(("user", "assistant")), texts)
    return _chat([{"role": role, "content": text} for role, text in turns], values)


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
    if not isinstance(turns, list | tuple) or not all(isinstance(t, Mapping) for t in turns):
        raise ValueError(f"a conversation must be a list of messages, not {turns!r:.80}")
    messages = [_message(turn) for turn in turns]
    if not any(message["role"] == "assistant" for message in messages[max(context, 1) :]):
        raise ValueError("the conversation has no answer from the assistant to learn")
    if (system := _text(values, "system")) and messages[0]["role"] != "system":
        messages, context = [{"role": "system", "content": system}, *messages], context + 1
    tools = values.get("tools")
    tools = _decoded(values, ["tools"])["tools"] if isinstance(tools, str) else tools
    return Chat(messages, context, {"tools": tools} if tools else {})


def _message(turn: Mapping[str, Any]) -> Message:
    message = _by_plain_name(turn)
    role = _plain(message.pop("from", None) or message.get("role"))
    if (role := _ROLES.get(role, role)) not in _KNOWN_ROLES:
        raise ValueError(f"a message needs the role user, assistant, system or tool: {turn!r:.80}")
    content = message.pop("value", message.get("content", "" if "tool_calls" in message else None))
    if isinstance(content, list) and all(isinstance(p, Mapping) and "text" in p for p in content):
        content = "".join(_text(part, "text") for part in content)
    return {**message, "role": role, "content": _text({"content": content}, "content")}
