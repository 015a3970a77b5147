"""The fields of a row of users' data: names, text and conversations. A fault raises ValueError."""

import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from boostr.files.encoding import Message
from boostr.files.json_faults import json_fault

BESIDE_PROMPT = ("input", "context")
_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}  # ShareGPT's names
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    context: int = 0  # leading messages that are not trained on, whoever wrote them
    template_args: Mapping[str, Any] = field(default_factory=dict)


def plain(name: object) -> str:
    return str(name).strip().lower()


def by_plain_name(row: Mapping[Any, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in row.items():
        if plain(name) in values and plain(name):
            raise ValueError(f"two columns are named {plain(name)!r}, letter case aside")
        if value is not None:
            values[plain(name)] = value.tolist() if hasattr(value, "tolist") else value
    return values


def decoded(cells: Mapping[str, str], names: Sequence[str]) -> dict[str, Any]:
    try:
        return {name: json.loads(cells[name] or "null") for name in names if name in cells}
    except (ValueError, RecursionError) as error:
        raise ValueError(f"a cell that holds a list must be JSON ({json_fault(error)})") from None


def refuse_whole_column(values: Mapping[str, Any], name: str) -> None:
    """As in a dict of lists, and in what pandas writes as JSON by default."""
    value = values[name]
    texts = isinstance(value, list) and value and isinstance(value[0], str)
    if texts or (isinstance(value, dict) and value and all(str(key).isdigit() for key in value)):
        raise ValueError(
            f"the row's {name} holds a whole column, {value!r:.80}. Give each row an object of "
            'its own, as pandas does with orient="records"'
        )


def text_of(values: Mapping[str, Any], name: str) -> str:
    value = values.get(name, "")
    if isinstance(value, int | float) and value == value:  # a table library's NaN is no number
        return json.dumps(value)
    if not isinstance(value, str):
        raise ValueError(f"the row's {name} must be text, not {value!r:.80}")
    return value


def joined(values: Mapping[str, Any], names: Sequence[str]) -> str:
    texts = (text_of(values, name) for name in dict.fromkeys(names))
    return "\n\n".join(text for text in texts if text.strip())


def after_history(values: Mapping[str, Any], *texts: str) -> list[Message]:
    history = values.get("history") or []
    if not isinstance(history, list) or any(type(t) is not list or len(t) != 2 for t in history):
        raise ValueError(f"the row's history must be [prompt, answer] lists, not {history!r:.80}")
    turns = zip(itertools.cycle(("user", "assistant")), itertools.chain(*history, texts))
    return [{"role": role, "content": text} for role, text in turns]


def conversation(turns: Any, values: Mapping[str, Any], context: int = 0) -> Chat:
    if not isinstance(turns, list | tuple) or not all(isinstance(t, Mapping) for t in turns):
        raise ValueError(f"a conversation must be a list of messages, not {turns!r:.80}")
    messages = [_message(turn) for turn in turns]
    if (system := text_of(values, "system")) and messages and messages[0]["role"] != "system":
        messages, context = [{"role": "system", "content": system}, *messages], context + 1
    tools = values.get("tools")
    tools = decoded(values, ["tools"])["tools"] if isinstance(tools, str) else tools
    return Chat(messages, context, {"tools": tools} if tools else {})


def _message(turn: Mapping[str, Any]) -> Message:
    message = by_plain_name(turn)
    role = plain(message.pop("from", None) or message.get("role"))
    if (role := _ROLES.get(role, role)) not in _KNOWN_ROLES:
        raise ValueError(f"a message needs the role user, assistant, system or tool: {turn!r:.80}")
    content = message.pop("value", message.get("content", "" if "tool_calls" in message else None))
    if isinstance(content, list) and all(isinstance(p, Mapping) and "text" in p for p in content):
        content = "".join(text_of(part, "text") for part in content)
    return {**message, "role": role, "content": text_of({"content": content}, "content")}
