"""Recognises the kind of a training or calibration row by its columns, or raises ValueError."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from boostr.data import extras, fields, media, preferences
from boostr.data.fields import json_column, normal_name, text_of
from boostr.data.json_answers import hinting_at_json, is_json_answer, json_text
from boostr.data.labels import label_text
from boostr.data.messages import (
    is_message,
    is_messages_as_text,
)
from boostr.data.records import PlainText
from boostr.data.rows import (
    Chat,
    Pair,
    Preference,
    Row,
    is_conversation,
    is_learnt,
    read_chat,
    read_ids,
    read_labelled,
    read_pair,
    read_two_answers,
    read_two_chats,
    require_answer,
)
from boostr.data.tables import Cells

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
                return require_answer(read_chat(row, {}))
            if not isinstance(row[0], str):
                return read_ids(row, {})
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
        if kind in ("pair", "label"):
            # Outside CSV, JSON on one side only may be meant as literal text.
            as_json = [name for name in names if is_messages_as_text(values[name])]
            if isinstance(row, Cells) or len(as_json) == len(names):
                values |= {name: json_column(values, name) for name in as_json}
        if kind in ("pair", "preference"):
            values |= _json_answers(values, names, kind)
        fields.refuse_whole_column(values, names[0])
        if self.strict and not is_learnt({k: v for k, v in values.items() if k not in names}):
            return None
        is_mark = kind not in ("text", "label") and "label" not in names
        if is_mark and normal_name(values.get("label")) == "true":
            del values["label"]  # in TRL's unpaired preferences, it marks an answer to learn
        return self._example(kind, names, values)

    def _example(self, kind: str, names: tuple[str, ...], values: Mapping[str, Any]) -> Row:
        parts = (*extras.QUESTION_PARTS, *extras.ANSWER_PARTS) * self.strict
        if kind == "ids":  # any text columns are taken to be the source of the ids
            extras.refuse_unused(values, ["label"] * self.strict, names)
            return read_ids(json_column(values, names[0]), values)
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
            example = read_chat(json_column(values, names[0]), values)
        else:
            read = read_labelled if kind == "label" else read_pair
            with hinting_at_json(values[names[-1]]):
                example = read(values, names[0], names[-1])
            used += extras.HISTORY + extras.CONTEXT * (not is_conversation(values[names[0]]))
        messages = (example.as_chat() if isinstance(example, Pair) else example).messages
        extras.refuse_unused(values, parts, used, messages)
        return example if isinstance(example, Pair) else require_answer(example)

    def _preference(self, names: tuple[str, ...], values: Mapping[str, Any]) -> Preference:
        asked = preferences.prompt_column(values, names, normal_name(self.prompt or ""))
        used = [asked or names[0], *names, *extras.PROMPTS * bool(self.prompt)]
        if asked:
            row = read_two_answers(values, asked, names)
            used += extras.HISTORY + extras.CONTEXT * (not is_conversation(values[asked]))
        elif any(is_conversation(values[name]) for name in names):
            row = read_two_chats([values[name] for name in names], values)
            # A prompt column usually repeats their first messages.
            used += [name for name in extras.PROMPTS if is_conversation(values.get(name))]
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


def _json_answers(values: Mapping[str, Any], names: tuple[str, ...], kind: str) -> dict[str, str]:
    """Return the text of each answer that is a JSON object or array."""
    found = [name for name in names[kind == "pair" :] if is_json_answer(values[name])]
    is_plain_pair = kind == "pair" and not is_conversation(values[names[0]])
    if not (is_plain_pair or any(values[name] not in ([], ()) for name in found)):
        return {}  # here, an empty list is more likely to be messages that are missing
    return {name: json_text(values[name], name) for name in found}
