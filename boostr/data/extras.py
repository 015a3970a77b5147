"""The columns that stand beside a row's main ones.

One that plainly belongs to the example either counts or is refused. Any other, such as an id, a
source or a date, is bookkeeping and is ignored.
"""

import itertools
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from boostr.data.fields import structured
from boostr.data.messages import Message, normalized_messages, text_content

BESIDE_PROMPT = "input", "context", "passage"  # which follow it, each after a blank line
SYSTEM = "system", "system_prompt", "systemprompt", "system_message", "system_instruction"
_TOOLS, _SWITCHES = ("tools", "functions"), "chat_template_kwargs"
OF_CONVERSATIONS = (*SYSTEM, *_TOOLS, _SWITCHES)

# The usual names of the two sides. Naming a column for a side sets the others aside.
PROMPTS = "prompt", "question", "instruction", "query"
ANSWERS = "completion", "answer", "response", "output", "target", "summary", "chosen", "rejected"
# What the model would have to read, to give the answer.
QUESTION_PARTS = (
    *(*PROMPTS, "history", *BESIDE_PROMPT, *OF_CONVERSATIONS),
    *("contexts", "passages", "paragraph", "document", "documents", "article", "enable_thinking"),
    *("choices", "options", "endings", "image", "images", "audio", "video", "videos"),
    *(kind + gap + mark for kind in ("option", "choice") for gap in ("", "_") for mark in "a1"),
)
# What it would have to write, or what says whether it should.
ANSWER_PARTS = (
    *(*ANSWERS, "label", "labels", "tool_calls", "function_call"),
    *("reasoning", "reasoning_content", "thinking", "rationale", "explanation", "solution"),
)


def system_of(values: Mapping[str, Any]) -> str:
    texts = {text_content(values[name]) for name in SYSTEM if name in values} - {""}
    if len(texts) > 1:
        names = " and ".join(name for name in SYSTEM if name in values)
        raise ValueError(f"the row has different system messages, in {names}; keep one")
    return texts.pop() if texts else ""


def template_args_of(values: Mapping[str, Any]) -> dict[str, Any]:
    switches = structured(values, _SWITCHES) or {}
    if not isinstance(switches, Mapping):
        raise ValueError(f"the row's {_SWITCHES} must be an object, not {switches!r:.80}")
    arguments = {name: value for name, value in switches.items() if value is not None}
    if "chat_template" in arguments:  # a template is a program, and data must not bring one
        raise ValueError(f"the row's {_SWITCHES} has a chat_template; give that in template_args")
    tools = next(filter(None, (structured(values, name) for name in _TOOLS)), None)
    return arguments | ({"tools": tools} if tools else {})


def history_of(values: Mapping[str, Any]) -> list[Any]:
    """The earlier turns, from [prompt, answer] lists or from messages."""
    history = structured(values, "history") or []
    if isinstance(history, list) and all(isinstance(turn, Mapping) for turn in history):
        return history
    if not isinstance(history, list) or any(
        not isinstance(pair, list | tuple) or len(pair) != 2 for pair in history
    ):
        raise ValueError(f"the row's history must be [prompt, answer] lists, not {history!r:.80}")
    turns = zip(itertools.cycle(("user", "assistant")), itertools.chain(*history))
    return [{"role": role, "content": text} for role, text in turns]


def with_system(turns: Any, values: Mapping[str, Any]) -> list[Message]:
    """The normalised conversation, after the row's system message if it has one."""
    messages, system = normalized_messages(turns), system_of(values)
    if not system or not messages:
        return messages
    if messages[0]["role"] not in ("system", "developer"):
        return [{"role": "system", "content": system}, *messages]
    if system.strip() not in messages[0]["content"]:
        raise ValueError(
            "the row has one system message in its conversation, and another in a column; keep "
            "one, or drop the column with ignore_columns (--ignore-columns)"
        )
    return messages


def refuse_unused(
    values: Mapping[str, Any], names: Iterable[str], used: Collection[str], texts: Iterable[Any]
) -> None:
    """Refuses a value in one of the columns `names`, unless it is `used` or repeats the `texts`."""
    texts = [text for text in texts if isinstance(text, str)]
    for name in names:
        value = values.get(name)
        if name in used or value is None or (isinstance(value, Collection) and not len(value)):
            continue
        is_repeated = isinstance(value, str) and any(value.strip() in text for text in texts)
        if name in ("label", "labels") or not is_repeated:
            raise ValueError(
                f"the row's {name} ({value!r:.40}) would be left out of the example. "
                f"{_cure(name, used)}, or drop it with ignore_columns=[{name!r}] (--ignore-columns "
                f"{name})"
            )


def _cure(name: str, used: Collection[str]) -> str:
    if name in ("chosen", "rejected"):
        return "To learn the better answers, name completion_column='chosen'"
    is_text = tuple(used) == ("text",)
    if is_text and name in ANSWER_PARTS:
        return (
            f"To learn it as the answer, name prompt_column='text' and completion_column={name!r}"
        )
    if is_text:
        return f"To ask it, name prompt_column={name!r} and completion_column='text'"
    if name in ("label", "labels"):
        return f"Keep only the rows whose answers are good, name completion_column={name!r}"
    return f"Write it into the {'answer' if name in ANSWER_PARTS else 'prompt'}"
