"""The kinds of training row, and how each is read from its values. A bad one raises ValueError."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

from boostr.data import extras, fields, preferences
from boostr.data.fields import as_number, json_column, text_of
from boostr.data.messages import (
    ROLES,
    Message,
    is_message,
    normalized_messages,
)
from boostr.data.records import PlainText
from boostr.labels import IGNORED_LABEL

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
        return [at for at, m in unmasked if is_learnt(m, "train", "training")]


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
        return read_two_chats(dialogues, {"system": system}) if all(dialogues) else self


Row = Ids | Pair | Chat | Preference | str | PlainText


def is_learnt(values: Mapping[str, Any], *switches: str) -> bool:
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


def is_conversation(value: Any) -> bool:
    return isinstance(value, list | tuple) or is_message(value)


def _as_turns(values: Mapping[str, Any], name: str, text: str | None, role: str) -> list[Message]:
    if text is not None:
        return [{"role": role, "content": text}]
    turns = [values[name]] if is_message(values[name]) else values[name]
    try:
        return normalized_messages(turns)
    except ValueError as error:
        raise ValueError(f"the row's {name} must be text or messages: {error}") from None


def read_pair(values: Mapping[str, Any], asked: str, answered: str) -> Pair | Chat:
    """Read a prompt column and an answer column, each of which may hold text or messages."""
    parts = [name for name in (asked, *extras.CONTEXT) if name != answered]
    prompt = None if is_conversation(values[asked]) else fields.joined_text(values, parts)
    answer = None if is_conversation(values[answered]) else text_of(values, answered)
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
    return read_chat(question + reply, values, question if prompt is None else ())


def read_labelled(values: Mapping[str, Any], asked: str, answered: str) -> Pair | Chat:
    turns = _as_turns(values, asked, None, "user") if is_conversation(values[asked]) else []
    if turns and turns[-1]["role"] == "assistant":
        raise ValueError(
            f"the row's {asked} ends with an answer, so its {answered} is ambiguous. If it rates "
            "that answer, move the answer to a column named completion. If it is a class to "
            "learn, write the conversation as text, or end it with a user's message"
        )
    row = read_pair(values, asked, answered)
    if isinstance(row, Pair):
        return Labelled(row.prompt, row.answer, row.system)
    return replace(row, context=len(row.messages) - 1)


def read_two_answers(values: Mapping[str, Any], asked: str, names: tuple[str, ...]) -> Preference:
    """Read a prompt column and two answer columns. An answer may be empty."""
    is_text = not is_conversation(values[asked])
    prompt = fields.joined_text(values, [asked, *extras.CONTEXT]) if is_text else None
    if is_text and not prompt:
        raise ValueError(f"the row's {asked} is empty; fill it, or remove the row")
    answers = [None if is_conversation(values[n]) else text_of(values, n) for n in names]
    history = extras.history_of(values)
    if prompt and None not in answers and not history and not extras.template_args_of(values):
        return Preference(*(Pair(prompt, a or "", extras.system_of(values)) for a in answers))
    question = history + _as_turns(values, asked, prompt, "user")
    replies = [_as_turns(values, n, a, "assistant") for n, a in zip(names, answers, strict=True)]
    if question[-len(replies[0]) :] == replies[0]:  # the conversation includes the chosen answer
        question = question[: -len(replies[0])]
    return read_two_chats([question + reply for reply in replies], values)


def read_two_chats(conversations: Sequence[Any], values: Mapping[str, Any]) -> Preference:
    """Read two whole conversations. Their prompt is the messages that they start with."""
    chats = [read_chat(turns, values) for turns in conversations]
    context = preferences.shared_messages(*(chat.messages for chat in chats))
    return Preference(*(require_answer(replace(chat, context=context)) for chat in chats))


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


def read_ids(ids: Any, values: Mapping[str, Any]) -> Ids:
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


def read_chat(turns: Any, values: Mapping[str, Any], unlearnt: Sequence[Any] = ()) -> Chat:
    """Build a conversation. `unlearnt` is the prefix of `turns` that is not trained on."""
    messages = extras.with_system(turns, values)
    if unknown := [message["role"] for message in messages if message["role"] not in ROLES]:
        raise ValueError(
            f"a message needs the role user, assistant, system or tool, not {unknown[0]!r:.80}"
        )
    opening = len(extras.with_system(unlearnt, values))
    return Chat(messages, opening, extras.template_args_of(values, messages))


def require_answer(chat: Chat) -> Chat:
    if not chat.learnt_turns():
        raise ValueError("the conversation has no answer from the assistant to learn")
    return chat
