"""Finds the prompt and the two answers in a row of preferences. A bad row raises ValueError."""

import re
from collections.abc import Mapping
from typing import Any

from boostr.data.encoding import shared_length
from boostr.data.fields import as_number, json_column
from boostr.data.messages import Message, is_message, is_messages_as_text, normalized_messages

CONVERSATIONS = "messages", "conversations", "conversation"
# The prompt is in the first of these columns that the row fills.
_PROMPTS = *CONVERSATIONS, "prompt", "question", "instruction", "query", "input", "context"
_WORD = re.compile(r"\w\W|[^\0-\x7f]")  # some scripts have no spaces
_METADATA = re.compile(r"(^|_)(id|source|model|date|split|subset|score|rating)s?(_|$)")
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant):")


def unpacked(values: Mapping[str, Any], names: tuple[str, ...], in_table: bool) -> dict[str, Any]:
    """Return the row with its JSON text parsed, and with OpenAI's `input` object spread out."""
    row = dict(values)
    as_json = [name for name in (*names, *_PROMPTS) if _holds_messages(row.get(name))]
    if in_table or set(names) <= set(as_json):  # elsewhere, it may be meant as literal text
        row |= {name: json_column(row, name) for name in as_json}
    if isinstance(request := row.get("input"), Mapping) and "messages" in request:
        del row["input"]
        row |= {key: value for key, value in request.items() if value is not None}
    return row


def prompt_column(values: Mapping[str, Any], names: tuple[str, ...], named: str) -> str | None:
    """Return the prompt's column, or None if each answer's column holds the prompt as well."""
    if all(_opens_conversation(values[name]) for name in names):
        return None
    if named and named not in values:
        raise ValueError(f"the row has no {named}")
    return named or next(
        (name for name in _PROMPTS if values.get(name) not in (None, "", [])), None
    )


def shared_messages(chosen: list[Message], rejected: list[Message]) -> int:
    """Count the messages that two conversations share. Both must go on with an answer."""
    if chosen == rejected:
        return len(chosen) - 1
    count = shared_length(chosen, rejected)
    roles = [message["role"] for side in (chosen, rejected) for message in side[count : count + 1]]
    if not count or roles != ["assistant", "assistant"]:
        raise ValueError(
            "chosen and rejected must be the same up to an answer of the assistant, but they "
            f"part at message {count + 1}"
        )
    return count


def require_shared_text(chosen: str, rejected: str, others: Mapping[str, Any]) -> None:
    """Raise unless two texts start with their prompt, and none of the `others` may be it."""
    common = chosen[: shared_length(chosen, rejected)]
    if chosen != rejected and not _WORD.search(common):
        raise ValueError(
            "the row has no prompt, and chosen and rejected do not start with one. Name its "
            "column with prompt_column (--prompt-column)"
        )
    for name, value in () if transcript(chosen) else others.items():
        is_text = isinstance(value, str) and as_number(value) is None
        is_left_out = value.strip() not in common if is_text else _opens_conversation(value)
        if is_left_out and name and not _METADATA.search(name):
            raise ValueError(
                f"the row has no prompt, unless that is its {name} ({value!r:.40}). If so, name "
                f"prompt_column={name!r} (--prompt-column {name}). If chosen and rejected start "
                f"with the prompt, pass ignore_columns=[{name!r}] (--ignore-columns {name})"
            )


def transcript(text: str) -> list[Message] | None:
    """Parse a dialogue of "Human:" and "Assistant:" paragraphs, as HH-RLHF has. Else None."""
    before, *parts = _SPEAKER.split(text)
    if before or parts[:1] != ["Human"] or parts[-2] != "Assistant":
        return None
    messages: list[Message] = []
    for speaker, said in zip(parts[::2], parts[1::2], strict=True):
        role = "user" if speaker == "Human" else "assistant"
        if messages and messages[-1]["role"] == role:  # the speaker wrote the label itself
            messages[-1]["content"] += f"\n\n{speaker}:{said.rstrip()}"
        else:
            messages.append({"role": role, "content": said.strip()})
    return messages


def _holds_messages(value: Any) -> bool:
    """Return whether this is JSON text for a list of messages, or for one."""
    return isinstance(value, str) and (
        is_messages_as_text(value) or is_messages_as_text(f"[{value}")
    )


def _opens_conversation(value: Any) -> bool:
    if not (isinstance(value, list | tuple) and value and is_message(value[0])):
        return False
    return normalized_messages(value[:1])[0]["role"] in ("system", "developer", "user")
