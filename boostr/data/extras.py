"""Handles a row's other columns, beyond its prompt and answer.

A column that clearly belongs to the example is either used or refused, never silently dropped.
Any other, such as an id, a source or a date, is ignored.
"""

import itertools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from boostr.data.fields import json_column, normal_name
from boostr.data.messages import Message, normalized_messages, normalized_tools, text_content

CONTEXT = "input", "context", "passage"  # appended to the prompt, each after a blank line
SYSTEM = "system", "system_prompt", "systemprompt", "system_message", "system_instruction"
_TOOLS, _KWARGS = ("tools", "functions"), "chat_template_kwargs"
TEMPLATE_INPUTS = (*SYSTEM, *_TOOLS, _KWARGS)

HISTORY = "history", "chat_history"

# The usual names of prompts and answers. If the caller names a column, the others are ignored.
PROMPTS = "prompt", "question", "instruction", "query", "text"
ANSWERS = (
    *("completion", "answer", "response", "output", "target", "summary", "ideal"),
    *("chosen", "rejected"),
)
# Columns that the model would need to see in order to answer.
QUESTION_PARTS = (
    *(*PROMPTS, *HISTORY, *CONTEXT, *TEMPLATE_INPUTS, "instructions", "enable_thinking"),
    *("contexts", "passages", "paragraph", "document", "documents", "article", "table"),
    *("schema", "sql_context"),
    *("choices", "options", "endings", "a", "opa", "ending0", "sol1"),
    *(kind + gap + mark for kind in ("option", "choice") for gap in ("", "_") for mark in "a1"),
)
# A classifier's label may be about two texts, as in entailment or paraphrase data.
PAIRED_TEXTS = (
    *("sentence", "text_pair", "premise", "hypothesis", "claim", "evidence"),
    *map("".join, itertools.product(("sentence", "text", "question"), ("", "_"), "12ab")),
)
# Columns that belong in the answer, or that say whether the answer is a good one.
ANSWER_PARTS = (
    *(*ANSWERS, "label", "labels", "tool_calls", "function_call"),
    *("reasoning", "reasoning_content", "thinking", "rationale", "explanation", "solution"),
    *("cot", "complex_cot", "chain_of_thought"),
)
_SHORT = 40  # characters; a longer text is not found inside another by chance


def system_of(values: Mapping[str, Any]) -> str:
    texts = {text_content(values[name]) for name in SYSTEM if name in values} - {""}
    if len(texts) > 1:
        names = " and ".join(name for name in SYSTEM if name in values)
        raise ValueError(f"the row has different system messages, in {names}; keep one")
    return texts.pop() if texts else ""


def template_args_of(values: Mapping[str, Any], messages: Sequence[Message] = ()) -> dict[str, Any]:
    kwargs = json_column(values, _KWARGS) or {}
    if not isinstance(kwargs, Mapping):
        raise ValueError(f"the row's {_KWARGS} must be an object, not {kwargs!r:.80}")
    arguments = {name: value for name, value in kwargs.items() if value is not None}
    if "chat_template" in arguments:  # a template is a program, and data must not bring one
        raise ValueError(f"the row's {_KWARGS} has a chat_template; give that in template_args")
    tools = next(filter(None, (json_column(values, name) for name in _TOOLS)), None)
    if tools and not _in_system_message(tools, messages):
        arguments["tools"] = tools
    return arguments


def _in_system_message(tools: Any, messages: Sequence[Message]) -> bool:
    """Return whether the system message already lists these tools, as in the Hermes data sets."""
    system = messages[0]["content"] if messages and messages[0]["role"] == "system" else ""
    listed = system.partition("<tools>")[2].rpartition("</tools>")[0]
    return bool(listed) and all(
        str(tool.get("function", tool).get("name")) in listed for tool in normalized_tools(tools)
    )


def history_of(values: Mapping[str, Any]) -> list[Any]:
    """Return the earlier turns, which the row holds as messages or as [prompt, answer] lists."""
    history: Any = next(filter(None, (json_column(values, name) for name in HISTORY)), [])
    if isinstance(history, list) and all(isinstance(turn, Mapping) for turn in history):
        return history
    if not isinstance(history, list) or any(
        not isinstance(pair, list | tuple) or len(pair) != 2 for pair in history
    ):
        raise ValueError(f"the row's history must be [prompt, answer] lists, not {history!r:.80}")
    turns = zip(itertools.cycle(("user", "assistant")), itertools.chain(*history))
    return [{"role": role, "content": text} for role, text in turns]


def with_system(turns: Any, values: Mapping[str, Any]) -> list[Message]:
    """Normalise a conversation, and put the row's system message before it."""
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
    values: Mapping[str, Any],
    names: Iterable[str],
    used: Sequence[str],
    messages: Sequence[Message] = (),
) -> None:
    """Raise if a column in `names` has a value that is neither `used` nor already in `messages`.

    The first name in `used` must be the column of the prompt, the conversation or the text.
    """
    for name in names:
        value = values.get(name)
        if name in used or value is None or (isinstance(value, Collection) and not len(value)):
            continue
        if name == "a":  # this is a multiple-choice option only if there is also a "b"
            is_redundant = "b" not in values
        elif name == "text" and _is_rendering(value, values, used, messages):
            is_redundant = True
        else:
            searched = _answer_of(messages) if name in ANSWER_PARTS else messages
            is_redundant = name not in ("label", "labels") and _appears_in(value, searched)
        if not is_redundant:
            raise ValueError(
                f"the row's {name} ({value!r:.40}) would be left out of the example. "
                f"{_hint(name, value, used)}, or drop it with ignore_columns=[{name!r}] "
                f"(--ignore-columns {name})"
            )


def _answer_of(messages: Sequence[Message]) -> list[Message]:
    return [message for message in messages[-1:] if message["role"] == "assistant"]


def _appears_in(value: Any, messages: Sequence[Message]) -> bool:
    """Return whether the messages contain `value` as whole words: "no" is not in "know"."""
    if not isinstance(value, str):
        return False
    value = value.strip()
    texts = (m.get(key) for m in messages for key in ("content", "reasoning_content"))
    searched = [text for text in texts if isinstance(text, str) and value in text]
    if not value or len(value) > _SHORT or value in searched:
        return not value or bool(searched)
    pattern = rf"(?<!\w){re.escape(value)}(?!\w)"
    return any(re.search(pattern, text, re.ASCII) for text in searched)


def _is_rendering(
    text: Any, values: Mapping[str, Any], used: Sequence[str], messages: Sequence[Message]
) -> bool:
    """Return whether `text` is the example itself in some template, as Alpaca's `text` is."""
    asked = [m["content"] for m in messages if m["role"] == "user"][:1]
    if values.get(used[0]) and isinstance(values[used[0]], str) and len(asked) == 1:
        asked.append(values[used[0]])  # the prompt without its context columns
    answers = [message["content"].strip() for message in _answer_of(messages)]
    has_prompt = isinstance(text, str) and any(prompt.strip() in text for prompt in asked)
    return has_prompt and all(answer in text for answer in answers)


def _hint(name: str, value: Any, used: Sequence[str]) -> str:
    if name in ("chosen", "rejected"):
        return "To learn from preferences, fill both chosen and rejected, and name no completion"
    if name == "enable_thinking":
        return f"Move it into a column {_KWARGS}"
    if name == "text":
        return "Rename it to input, so that it follows the prompt"
    is_text = tuple(used) == ("text",)
    if name in ("label", "labels") and normal_name(value) == "false" and not is_text:
        return "Keep only the rows whose answers are good"
    if name in ("label", "labels") and len(used) > 1 and used[1] in ANSWERS:
        return (
            f"Beside a {used[1]}, it can only be true, to mark a good answer. If it is a class to "
            f"learn, name label_column={name!r} (--label-column {name})"
        )
    if name in ("labels", "target") and is_text and not isinstance(value, list):
        return (
            f"To learn it as a class, name label_column={name!r} (--label-column {name}). To learn "
            f"it as the answer, name prompt_column='text' and completion_column={name!r}"
        )
    if name in (*ANSWERS, "label", "labels") or (is_text and name in ANSWER_PARTS):
        return (
            f"To learn it as the answer, name prompt_column={used[0]!r} and "
            f"completion_column={name!r}"
        )
    if is_text:
        return f"To ask it, name prompt_column={name!r} and completion_column='text'"
    return f"Write it into the {'answer' if name in ANSWER_PARTS else 'prompt'}"
