"""Recognises what a row of training or calibration data holds. A bad row raises ValueError."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

from boostr.data import extras, fields, media, preferences
from boostr.data.fields import as_number, json_column, normal_name, text_of
from boostr.data.json_answers import hinting_at_json, is_json_answer, json_text
from boostr.data.labels import label_text
from boostr.data.messages import (
    ROLES,
    Message,
    is_message,
    is_messages_as_text,
    normalized_messages,
)
from boostr.data.records import PlainText
from boostr.data.tables import Cells
from boostr.labels import IGNORED_LABEL

_CLASSIFIED = "text", "prompt", "question", "sentence"
_LABELS = "label", "intent", "sentiment", "class"
_LABELS_OR_METADATA = "category", "topic", "type", "tag", "genre", "emotion"
# The columns that make each kind of row. The first form that a row fits decides.
_FORMS = (
    ("ids", ("input_ids",)),
    ("preference", ("chosen", "rejected")),
    ("chat", ("messages",)),
    ("chat", ("conversations",)),
    ("chat", ("conversation",)),
    ("pair", ("prompt", "completion")),
    ("pair", ("question", "answer")),
    ("pair", ("instruction", "output")),
    ("pair", ("instruction", "response")),
    ("pair", ("prompt", "response")),
    ("pair", ("question", "response")),
    *(("label", (name, label)) for label in _LABELS for name in _CLASSIFIED),
    ("text", ("text",)),
    ("preference", ("chosen_response", "rejected_response")),
    ("preference", ("preferred_output", "non_preferred_output")),
)
_MASKS = "completion_mask", "assistant_masks", "loss_mask"
_PER_TOKEN = ("labels", "attention_mask", *_MASKS)
_WEIGHTS = "weight", "sample_weight", "loss_weight"


@dataclass(frozen=True)
class Ids:
    ids: list[int]
    labels: list[int]


@dataclass(frozen=True)
class Chat:
    messages: list[Message]  # normalised
    context: int = 0  # the number of leading messages that are never trained on
    template_args: Mapping[str, Any] = field(default_factory=dict)

    def learnt_turns(self) -> list[int]:
        """Return the indices of the assistant's messages to train on."""
        turns = itertools.islice(enumerate(self.messages), max(self.context, 1), None)
        answers = ((at, m) for at, m in turns if m["role"] == "assistant")
        unmasked = ((at, m) for at, m in answers if not as_number(m.get("masked")))
        return [at for at, m in unmasked if _is_learnt(m, "train", "training")]


@dataclass(frozen=True)
class Pair:
    prompt: str
    answer: str
    system: str

    @property
    def opening(self) -> str:
        """The raw text before the answer, for use without a chat template."""
        return f"{self.system}\n\n{self.prompt}" if self.system else self.prompt

    def as_chat(self) -> Chat:
        turns = ("system", self.system), ("user", self.prompt), ("assistant", self.answer)
        return Chat([{"role": role, "content": text} for role, text in turns if text])


class Labelled(Pair):
    """A classifier's row, whose answer is a label."""


@dataclass(frozen=True)
class Preference:
    """A better and a worse answer, each with the same prompt before it."""

    chosen: Pair | Chat | str
    rejected: Pair | Chat | str
    # With this, the better answer is an ordinary example, and the other is unused.
    only_chosen: bool = field(default=False, kw_only=True)

    def as_chat(self) -> "Preference":
        """Return the row for a chat template. Whole texts stay, unless they are dialogues."""
        one, other = self.chosen, self.rejected
        if isinstance(one, Pair) and isinstance(other, Pair):
            asked = preferences.transcript(one.prompt)
            if asked and not asked[-1]["content"]:  # it ends in "Assistant:"
                texts, system = [one.prompt + one.answer, one.prompt + other.answer], one.system
            else:
                asked = replace(one, answer="").as_chat().messages
                answers = ({"role": "assistant", "content": side.answer} for side in (one, other))
                return Preference(*(Chat([*asked, answer], len(asked)) for answer in answers))
        elif isinstance(one, str) and isinstance(other, str):
            texts, system = [one, other], ""
        else:
            return self
        dialogues = [preferences.transcript(text) for text in texts]
        return _two_chats(dialogues, {"system": system}) if all(dialogues) else self


Row = Ids | Pair | Chat | Preference | str | PlainText
_Form = tuple[str, tuple[str, ...]]  # a kind of row, and its columns


@dataclass(frozen=True)
class Columns:
    """Which columns to read, if not the usual ones, and which to ignore."""

    prompt: str | None = None
    completion: str | None = None
    messages: str | None = None
    text: str | None = None
    ignored: Collection[str] = ()
    strict: bool = True  # False for calibration, where unused columns and weights do not matter
    label: str | None = None

    def __post_init__(self) -> None:
        if self.label and (self.completion or self.messages):
            raise ValueError("label_column goes with prompt_column or text_column, and no other")
        if sum(map(bool, (self.prompt or self.completion, self.messages, self.text))) > 1:
            raise ValueError("name the columns of one kind only: a pair, messages, or text")

    def matching_forms(self, names: Collection[str]) -> list[_Form]:
        present = set(map(normal_name, names)).difference(map(normal_name, self.ignored))
        return [form for form in self._forms() if present.issuperset(form[1])]

    def is_header(self, names: Collection[str]) -> bool:
        """A named label is enough, so that an error can then say which column is missing."""
        has_label = self.label and normal_name(self.label) in map(normal_name, names)
        return bool(has_label or self.matching_forms(names))

    def possible_label(self, row: Any, is_classifier: bool) -> tuple[str, bool] | None:
        """For a row read as text, return a column that may be its label, and if that is likely."""
        if self.text or not self.strict or not isinstance(row, Mapping):
            return None
        values = fields.normalized_row(row, self.ignored)
        others = [name for name in values if name not in ("text", "id", "")]
        found = [name for name in others if name in _LABELS_OR_METADATA] or others * is_classifier
        return (found[0], is_classifier or len(others) == 1) if found else None

    def read(self, row: Any) -> Row | None:
        """Return the example that a row holds, or None if its weight is 0."""
        row = row.tolist() if hasattr(row, "tolist") else row
        if isinstance(row, PlainText) and self._named():
            raise ValueError("columns were named, but the file has no header that holds them")
        if isinstance(row, str | PlainText):
            return row
        if isinstance(row, list | tuple) and row:
            if is_message(row[0]):
                return _require_answer(_chat(row, {}))
            if not isinstance(row[0], str):
                return _ids(row, {})
        if not isinstance(row, Mapping):
            raise ValueError(f"a row must be an object with named columns, not {row!r:.80}")
        values = fields.normalized_row(row, self.ignored)
        if self.strict:
            media.refuse_columns(values, self._named())
        if not (forms := self.matching_forms(row)):
            usual = (
                names for _, names in self._forms() if self.label or names[-1] not in _LABELS[1:]
            )
            known = "; ".join(map(" and ".join, usual))
            raise ValueError(
                f"the row has the columns {list(row)!r:.200}. Name those to use, with "
                "prompt_column and completion_column (--prompt-column, --completion-column), "
                f"messages_column, text_column or label_column. Otherwise it needs one of: {known}"
            )
        # A table may mix forms. Then a row has blanks in the columns of the other forms.
        filled = (form for form in forms if any(values.get(name, "") != "" for name in form[1]))
        kind, names = next(filled, forms[0])
        if kind == "label":
            values[names[1]] = label_text(values.get(names[1]), names[1])
        if missing := [name for name in names if name not in values]:
            raise ValueError(f"the row's {missing[0]} is null")
        if kind == "preference":
            values = preferences.unpacked(values, names, isinstance(row, Cells))
        if kind in (
            "pair",
            "label",
        ):  # outside CSV, JSON on one side only may be meant as literal text
            as_json = [name for name in names if is_messages_as_text(values[name])]
            if isinstance(row, Cells) or len(as_json) == len(names):
                values |= {name: json_column(values, name) for name in as_json}
        if kind in ("pair", "preference"):
            values |= _json_answers(values, names, kind)
        fields.refuse_whole_column(values, names[0])
        if self.strict and not _is_learnt({k: v for k, v in values.items() if k not in names}):
            return None
        is_mark = kind not in ("text", "label") and "label" not in names
        if is_mark and normal_name(values.get("label")) == "true":
            del values["label"]  # in TRL's unpaired preferences, it marks an answer to learn
        return self._example(kind, names, values)

    def _example(self, kind: str, names: tuple[str, ...], values: Mapping[str, Any]) -> Row:
        parts = (*extras.QUESTION_PARTS, *extras.ANSWER_PARTS) * self.strict
        if kind == "ids":  # any text columns are taken to be the source of the ids
            extras.refuse_unused(values, ["label"] * self.strict, names)
            return _ids(json_column(values, names[0]), values)
        if kind == "text":
            text = text_of(values, names[0])
            as_answer = {"role": "assistant", "content": text}
            extras.refuse_unused(values, () if self.text else parts, names, [as_answer])
            return text
        if kind == "preference":
            return replace(self._preference(names, values), only_chosen=bool(self.completion))
        used = [*names, *extras.TEMPLATE_INPUTS]
        used += extras.PROMPTS * bool(self.prompt or self.messages or self.text)
        used += extras.ANSWERS * bool(self.completion or self.messages or self.label)
        used += ["label"] * bool(self.label)
        parts += extras.PAIRED_TEXTS * (kind == "label")
        example: Pair | Chat
        if kind == "chat":
            example = _chat(json_column(values, names[0]), values)
        else:
            with hinting_at_json(values[names[-1]]):
                example = (_labelled if kind == "label" else _pair)(values, names[0], names[-1])
            used += extras.HISTORY + extras.CONTEXT * (not _is_conversation(values[names[0]]))
        messages = (example.as_chat() if isinstance(example, Pair) else example).messages
        extras.refuse_unused(values, parts, used, messages)
        return example if isinstance(example, Pair) else _require_answer(example)

    def _preference(self, names: tuple[str, ...], values: Mapping[str, Any]) -> Preference:
        asked = preferences.prompt_column(values, names, normal_name(self.prompt or ""))
        used = [asked or names[0], *names, *extras.PROMPTS * bool(self.prompt)]
        if asked:
            row = _two_answers(values, asked, names)
            used += extras.HISTORY + extras.CONTEXT * (not _is_conversation(values[asked]))
        elif any(_is_conversation(values[name]) for name in names):
            row = _two_chats([values[name] for name in names], values)
            # A prompt column usually repeats their first messages.
            used += [name for name in extras.PROMPTS if _is_conversation(values.get(name))]
        else:
            texts = [text_of(values, name) for name in names]
            others = {k: v for k, v in values.items() if k not in (*names, *extras.QUESTION_PARTS)}
            preferences.require_shared_text(texts[0], texts[1], others)
            row = Preference(*texts)
        side = row.chosen.as_chat() if isinstance(row.chosen, Pair) else row.chosen
        used += extras.TEMPLATE_INPUTS * isinstance(side, Chat)
        parts = (*extras.QUESTION_PARTS, *extras.ANSWERS, "label") * self.strict
        extras.refuse_unused(values, parts, used, side.messages if isinstance(side, Chat) else ())
        return row

    def _named(self) -> list[str]:
        names = self.prompt, self.completion, self.messages, self.text, self.label
        return [normal_name(name) for name in names if name]

    def _forms(self) -> Sequence[_Form]:
        if self.label:
            asked = [column] if (column := self.prompt or self.text) else _CLASSIFIED
            return [("label", (normal_name(name), normal_name(self.label))) for name in asked]
        if column := self.messages or self.text:
            return [("chat" if self.messages else "text", (normal_name(column),))]
        if not (self.prompt or self.completion):
            return _FORMS if self.strict else [form for form in _FORMS if form[0] != "label"]
        usual = (names for kind, names in _FORMS if kind == "pair")
        pairs = dict.fromkeys((self.prompt or p[0], self.completion or p[-1]) for p in usual)
        named = [("pair", tuple(map(normal_name, names))) for names in pairs]
        preferred = [form for form in _FORMS if form[0] == "preference"]
        if self.completion:  # if it names the better answers, the prompt may be inside them
            return [*named, *(f for f in preferred if f[1][0] == normal_name(self.completion))]
        labelled = [("label", (normal_name(self.prompt), label)) for label in _LABELS]
        return [preferred[0], *named, *labelled, *preferred[1:]]


def _is_learnt(values: Mapping[str, Any], *switches: str) -> bool:
    """Return whether a row or a message has the weight 1, and not 0. No weight means 1."""
    for name in (*_WEIGHTS, *switches):
        if values.get(name, "") != "" and (weight := as_number(values[name])) != 1:
            if weight != 0:
                raise ValueError(
                    f"a {name} is {values[name]!r:.40}, but it can only be 1 to learn or 0 to "
                    "skip. Repeat a row to give it more weight, or drop the column with "
                    f"ignore_columns=[{name!r}] (--ignore-columns {name})"
                )
            return False
    return True


def _json_answers(values: Mapping[str, Any], names: tuple[str, ...], kind: str) -> dict[str, str]:
    """Return the text of each answer that is a JSON object or array."""
    found = [name for name in names[kind == "pair" :] if is_json_answer(values[name])]
    is_plain_pair = kind == "pair" and not _is_conversation(values[names[0]])
    if not (is_plain_pair or any(values[name] not in ([], ()) for name in found)):
        return {}  # here, an empty list is more likely to be messages that are missing
    return {name: json_text(values[name], name) for name in found}


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list | tuple) or is_message(value)


def _as_turns(values: Mapping[str, Any], name: str, text: str | None, role: str) -> list[Message]:
    if text is not None:
        return [{"role": role, "content": text}]
    turns = [values[name]] if is_message(values[name]) else values[name]
    try:
        return normalized_messages(turns)
    except ValueError as error:
        raise ValueError(f"the row's {name} must be text or messages: {error}") from None


def _pair(values: Mapping[str, Any], asked: str, answered: str) -> Pair | Chat:
    """Read a prompt column and an answer column, each of which may hold text or messages."""
    parts = [name for name in (asked, *extras.CONTEXT) if name != answered]
    prompt = None if _is_conversation(values[asked]) else fields.joined_text(values, parts)
    answer = None if _is_conversation(values[answered]) else text_of(values, answered)
    if prompt == "" or (answer is not None and not answer.strip()):
        empty = asked if prompt == "" else answered
        raise ValueError(f"the row's {empty} is empty; fill it, or remove the row")
    history = extras.history_of(values)
    if prompt and answer and not history and not extras.template_args_of(values):
        return Pair(prompt, answer, extras.system_of(values))
    question = history + _as_turns(values, asked, prompt, "user")
    reply = _as_turns(values, answered, answer, "assistant")
    if length := _repeated_length(question, reply):
        question, reply = reply[:length], reply[length:]
    return _chat(question + reply, values, question if prompt is None else ())


def _labelled(values: Mapping[str, Any], asked: str, answered: str) -> Pair | Chat:
    turns = _as_turns(values, asked, None, "user") if _is_conversation(values[asked]) else []
    if turns and turns[-1]["role"] == "assistant":
        raise ValueError(
            f"the row's {asked} ends with an answer, so its {answered} is ambiguous. If it rates "
            "that answer, move the answer to a column named completion. If it is a class to "
            "learn, write the conversation as text, or end it with a user's message"
        )
    row = _pair(values, asked, answered)
    if isinstance(row, Pair):
        return Labelled(row.prompt, row.answer, row.system)
    return replace(row, context=len(row.messages) - 1)


def _two_answers(values: Mapping[str, Any], asked: str, names: tuple[str, ...]) -> Preference:
    """Read a prompt column and two answer columns. An answer may be empty."""
    is_text = not _is_conversation(values[asked])
    prompt = fields.joined_text(values, [asked, *extras.CONTEXT]) if is_text else None
    if is_text and not prompt:
        raise ValueError(f"the row's {asked} is empty; fill it, or remove the row")
    answers = [None if _is_conversation(values[n]) else text_of(values, n) for n in names]
    history = extras.history_of(values)
    if prompt and None not in answers and not history and not extras.template_args_of(values):
        return Preference(*(Pair(prompt, a or "", extras.system_of(values)) for a in answers))
    question = history + _as_turns(values, asked, prompt, "user")
    replies = [_as_turns(values, n, a, "assistant") for n, a in zip(names, answers, strict=True)]
    if question[-len(replies[0]) :] == replies[0]:  # the conversation includes the chosen answer
        question = question[: -len(replies[0])]
    return _two_chats([question + reply for reply in replies], values)


def _two_chats(conversations: Sequence[Any], values: Mapping[str, Any]) -> Preference:
    """Read two whole conversations. Their prompt is the messages that they start with."""
    chats = [_chat(turns, values) for turns in conversations]
    context = preferences.shared_messages(*(chat.messages for chat in chats))
    return Preference(*(_require_answer(replace(chat, context=context)) for chat in chats))


def _repeated_length(question: list[Message], reply: list[Message]) -> int:
    """Count the leading messages of `reply` that repeat the question, as UltraFeedback's do."""
    if not reply or reply[0]["role"] == "assistant":
        return 0
    rest, length = enumerate(reply, 1), 0
    for asked in normalized_messages(question):
        alike = (n for n, m in rest if all(m[key] == asked[key] for key in ("role", "content")))
        if not (length := next(alike, 0)):
            break
    return length


def _ids(ids: Any, values: Mapping[str, Any]) -> Ids:
    beside = {name: json_column(values, name) for name in (*_PER_TOKEN, "position_ids")}
    given = {"input_ids": ids} | {name: value for name, value in beside.items() if value}
    for name, numbers in given.items():
        is_list = isinstance(numbers, list | tuple)
        if not is_list or not all(isinstance(number, Integral) for number in numbers):
            raise ValueError(f"the row's {name} must be a list of integers, not {numbers!r:.80}")
        if len(numbers) != len(ids):
            raise ValueError(f"the row has {len(ids)} input_ids, but {len(numbers)} in {name}")
    labels, real = given.get("labels", ids), given.get("attention_mask", [1] * len(ids))
    starts = [*itertools.compress(given.get("position_ids", ()), real)].count(0)
    lengths = json_column(values, "seq_lengths")
    if starts > 1 or (isinstance(lengths, list) and len(lengths) > 1):
        raise ValueError(
            "the row packs several documents, which would see each other; give each a row of its "
            "own, and boostr packs them"
        )
    for name in given.keys() & _MASKS:
        labels = [n if on else IGNORED_LABEL for n, on in zip(labels, given[name], strict=True)]
    return Ids(list(itertools.compress(ids, real)), list(itertools.compress(labels, real)))


def _chat(turns: Any, values: Mapping[str, Any], unlearnt: Sequence[Any] = ()) -> Chat:
    """Build a conversation. `unlearnt` is the prefix of `turns` that is not trained on."""
    messages = extras.with_system(turns, values)
    if unknown := [message["role"] for message in messages if message["role"] not in ROLES]:
        raise ValueError(
            f"a message needs the role user, assistant, system or tool, not {unknown[0]!r:.80}"
        )
    opening = len(extras.with_system(unlearnt, values))
    return Chat(messages, opening, extras.template_args_of(values, messages))


def _require_answer(chat: Chat) -> Chat:
    if not chat.learnt_turns():
        raise ValueError("the conversation has no answer from the assistant to learn")
    return chat
