"""Normalises conversations, as API clients and data sets write them, to one form.

The formats read are those of OpenAI's Chat Completions and Responses, Anthropic's Messages,
ShareGPT and TRL.

A normalised message has a `role`, and text as its `content`. An assistant's may also have
`reasoning_content` and `tool_calls`, whose arguments are a dict. A tool's result has the role
"tool", and its content may be a dict or a list. A malformed message raises ValueError.
"""

import itertools
import json
import re
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import asdict, is_dataclass
from typing import Any

from boostr.data import media
from boostr.data.fields import normal_name, parse_json, text_of

Message = dict[str, Any]

ROLES = "system", "developer", "user", "assistant", "tool"
_ROLE_ALIASES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("observation", "function", "ipython"), "tool"),
    **dict.fromkeys(("function_response", "tool_response"), "tool"),
}
_CALLING_ROLES = "function_call", "tool_call"  # in ShareGPT files
_TEXT_PARTS = "text", "input_text", "output_text", "summary_text", "reasoning_text"
_REASONING_KEYS = "reasoning_content", "reasoning", "thinking"
_KEYS = (
    *("role", "from", "content", "value", "parts", "refusal", "name", "weight", "type"),
    *("tool_calls", "function_call", "tool_call_id", "reasoning_details"),
    *_REASONING_KEYS,
)
_KEY_ALIASES = {spelling: key for key in _KEYS for spelling in (key, key.replace("_", ""))}
_LIST_AS_TEXT = re.compile(r"""\s*\[\s*\{(?=.*?["'](role|from)["']\s*:\s*["'])""", re.DOTALL)


def is_messages_as_text(value: object) -> bool:
    """Return whether this is a string that holds a list of messages, as JSON or a Python repr."""
    return isinstance(value, str) and bool(_LIST_AS_TEXT.match(value))


def is_message(value: object) -> bool:
    """Return whether this is a dict, or a pydantic model or dataclass as API clients return."""
    return isinstance(value, Mapping) or hasattr(value, "model_dump") or is_dataclass(value)


def looks_like_message(value: object) -> bool:
    """Return whether this was meant as a message or a part of one, even a malformed one."""
    if isinstance(value, str):
        return is_messages_as_text(f"[{value}")
    if not is_message(value) or isinstance(value, type):
        return False
    given = value if isinstance(value, Mapping) else fields_of(value)
    keys = {_KEY_ALIASES.get(normal_name(k), k): v for k, v in given.items() if v is not None}
    if (named := keys.get("role", keys.get("from"))) is None:
        is_part = keys.get("type") in _TEXT_PARTS and keys.keys() == {"type", "text"}
        return is_part or keys.get("type") in ("function_call", "function_call_output", "reasoning")
    role = _ROLE_ALIASES.get(normal_name(named), normal_name(named))
    has_content = not keys.keys().isdisjoint(("content", "value", "parts"))
    is_misspelt = keys.keys() <= set(_KEYS) and not isinstance(keys.get("value"), int | float)
    is_known = role in (*ROLES, *_CALLING_ROLES) or is_misspelt
    return role == "assistant" or (has_content and is_known)


def fields_of(value: Any) -> dict[str, Any]:
    """Convert a pydantic model or a dataclass to a dict."""
    return dict(value.model_dump() if hasattr(value, "model_dump") else asdict(value))


def normalized_messages(turns: Any) -> list[Message]:
    if not isinstance(turns, list | tuple):
        raise ValueError(f"a conversation must be a list of messages, not {turns!r:.80}")
    messages: list[Message] = []
    previous_kind = None
    for turn in turns:
        for message, kind in _read_turn(_as_dict(turn, "a message")):
            # Some formats split one answer into separate items for its reasoning, text and calls.
            last = messages[-1] if messages else {}
            is_more = last.get("role") == message["role"] == "assistant"
            if is_more and kind == "calls":
                calls = [*last.get("tool_calls", ()), *message["tool_calls"]]
                last |= message | {"content": last["content"], "tool_calls": calls}
            elif is_more and previous_kind == "reasoning":
                last |= message
            else:
                messages.append(message)
            previous_kind = kind
    _link_results(messages)
    return _in_order_of_calls(messages)


def normalized_tools(tools: Any) -> list[dict[str, Any]]:
    """Return tools in OpenAI's form: {"type": "function", "function": {"name": ..., ...}}."""
    return [_tool(tool) for tool in _as_list(tools, "tools")]


def text_content(content: Any) -> str:
    """Return the text of a string, a number or a list of text parts."""
    if not isinstance(content, list | tuple) and not is_message(content):
        media.refuse_part(content)
        return text_of({"content": content}, "content")
    texts = []
    for part in _parts(content):
        if (kind := part.get("type", "text")) not in (*_TEXT_PARTS, "refusal"):
            raise ValueError(
                f"a message has a part of type {kind!r:.40}, and boostr reads only text, "
                "reasoning, tool calls and their results"
            )
        if not isinstance(text := part.get("refusal" if kind == "refusal" else "text"), str):
            raise ValueError(f"a part of a message has no text: {part!r:.80}")
        texts.append(text)
    return "".join(texts)


def _read_turn(turn: dict[str, Any]) -> Iterator[tuple[Message, str]]:
    """Yield a turn's messages, each with its kind: "calls" or "reasoning" alone, or "whole"."""
    keys = {_KEY_ALIASES.get(normal_name(key), key): value for key, value in turn.items()}
    media.refuse_part(keys)
    media.refuse_fields(keys, "a message's field")
    kind, named = keys.pop("type", None), keys.pop("from", None) or keys.pop("role", None)
    contents = [keys.pop(key) for key in ("value", "content", "parts", "refusal") if key in keys]
    content = contents[0] if contents else None
    role = _ROLE_ALIASES.get(normal_name(named), normal_name(named))
    if named is None and kind == "function_call":
        yield _answer(tool_calls=[_call(keys)]), "calls"
    elif named is None and kind == "function_call_output":
        yield _result(keys.get("output"), keys.get("call_id")), "whole"
    elif named is None and kind == "reasoning":
        thought = text_content(content or keys.get("summary") or "")
        yield _answer(reasoning_content=thought), "reasoning"
    elif role in _CALLING_ROLES:
        yield keys | _answer(tool_calls=[*map(_call, _as_list(content, f"a {role} turn"))]), "calls"
    elif role == "assistant":
        yield _assistant(keys, content, turn), "whole"
    elif named is None or content is None:
        raise ValueError(f"a message needs a 'role' and 'content', but one is {turn!r:.80}")
    elif role == "tool":
        yield keys | _result(content, keys.get("tool_call_id")), "whole"
    else:
        yield from ((m, "whole") for m in _with_results(keys | {"role": role}, content))


def _answer(**fields: Any) -> Message:
    return {"role": "assistant", "content": ""} | {k: v for k, v in fields.items() if v}


def _assistant(keys: dict[str, Any], content: Any, turn: dict[str, Any]) -> Message:
    thoughts = [text_content(keys.pop(key)) for key in _REASONING_KEYS if key in keys]
    thoughts = [*filter(None, thoughts)][:1]  # servers send the same text under two names
    details = _parts(keys.pop("reasoning_details", None))  # OpenRouter's, some of them encrypted
    thoughts = thoughts or [*filter(None, (p.get("text") or p.get("summary") for p in details))]
    given = (keys.pop(key, None) for key in ("tool_calls", "function_call"))
    calls = [_call(call) for call in _as_list(next(filter(None, given), []), "tool_calls")]
    texts = []
    for part in _parts(content):
        match part.get("type"):
            case "tool_use" | "tool_call":
                calls.append(_call(part))
            case "thinking" | "reasoning" as kind:
                thoughts.append(text_content(part.get(kind, part.get("text", ""))))
            case "redacted_thinking":  # encrypted, for its provider alone
                pass
            case _:
                texts.append(part)
    if content is None and not calls and not thoughts:
        raise ValueError(f"a message needs a 'role' and 'content', but one is {turn!r:.80}")
    fields = {"content": text_content(texts), "reasoning_content": "\n\n".join(thoughts)}
    return keys | _answer(**fields, tool_calls=calls)


def _with_results(message: Message, content: Any) -> Iterator[Message]:
    """Split off the tool results that Anthropic puts at the start of a user's message."""
    parts = _parts(content)
    texts = [part for part in parts if part.get("type") != "tool_result"]
    for part in parts:
        if part.get("type") == "tool_result":
            yield _result(part.get("content", ""), part.get("tool_use_id"))
    if texts or not parts:
        yield message | {"content": text_content(texts)}


def _result(content: Any, call_id: Any) -> Message:
    def is_part(item: Any) -> bool:
        kinds = (*_TEXT_PARTS, "document")
        return is_message(item) and _as_dict(item, "a part").get("type") in kinds

    for item in content if isinstance(content, list | tuple) else [content]:
        media.refuse_result(_as_dict(item, "a part") if is_message(item) else item)
    if isinstance(content, list | tuple) and not (content and all(map(is_part, content))):
        content = list(content)
    elif not isinstance(content, dict):
        content = text_content(content)
    return {"role": "tool", "content": content} | ({"tool_call_id": call_id} if call_id else {})


def _call(given: Any) -> dict[str, Any]:
    call = _as_dict(given, "a tool call")
    function = _as_dict(call.get("function", call), "a tool call")
    if not isinstance(name := function.get("name"), str) or not name:
        raise ValueError(f"a tool call needs the name of its function: {given!r:.80}")
    spellings = (function.get(key) for key in ("arguments", "input", "parameters", "args"))
    arguments: Any = next(filter(None, spellings), {})
    while isinstance(arguments, str):  # some exports encode it twice
        arguments = parse_json(arguments, f"the arguments of the call to {name:.80}") or {}
    if not isinstance(arguments, Mapping):
        raise ValueError(f"the arguments of {name:.80} must be an object, not {arguments!r:.80}")
    call_id = call.get("call_id") or call.get("id")
    function = {"name": name, "arguments": dict(arguments)}
    return ({"id": call_id} if call_id else {}) | {"type": "function", "function": function}


def _link_results(messages: list[Message]) -> None:
    """Give each tool result the name and the id of its call."""
    waiting: deque[dict[str, Any]] = deque()
    for message in messages:
        if message["role"] == "assistant":
            waiting = deque(message.get("tool_calls", ()))
        elif message["role"] == "tool" and (call := _matching_call(message, waiting)):
            waiting.remove(call)
            message.setdefault("name", call["function"]["name"])
            if "id" in call:
                message["tool_call_id"] = call["id"]


def _in_order_of_calls(messages: list[Message]) -> list[Message]:
    """Sort tool results like their calls, since most templates pair them by position, not id."""
    ordered: list[Message] = []
    for are_results, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        calls = ordered[-1].get("tool_calls", ()) if are_results and ordered else ()
        places = {str(call["id"]): at for at, call in enumerate(calls) if "id" in call}
        ordered += sorted(run, key=lambda m: places.get(str(m.get("tool_call_id")), len(calls)))
    return ordered


def _matching_call(result: Message, calls: deque[dict[str, Any]]) -> dict[str, Any] | None:
    """Find a result's call by its id, or else by its name, or else take the first call."""
    if call_id := result.get("tool_call_id"):
        return next((call for call in calls if call.get("id", call_id) == call_id), None)
    named = (call for call in calls if call["function"]["name"] == result.get("name"))
    return next(named, calls[0] if calls else None)


def _tool(given: Any) -> dict[str, Any]:
    if callable(given) and not is_message(given):
        from transformers.utils.chat_template_utils import get_json_schema

        try:
            return dict(get_json_schema(given))
        except Exception as error:  # transformers has its own classes for a bad docstring or hint
            raise ValueError(f"cannot describe the tool {given!r:.80}: {error}") from error
    tool: dict[str, Any] = _without_nulls(_as_dict(given, "a tool"))
    if "function" in tool or "name" not in tool or "parameter_definitions" in tool:
        return tool  # it is normalised already, or in a form that only its own template reads
    schemas = dict.fromkeys(("input_schema", "inputSchema"), "parameters")
    dropped = "type", "cache_control"
    function = {schemas.get(key, key): value for key, value in tool.items() if key not in dropped}
    return {"type": "function", "function": function}


def _without_nulls(schema: Any) -> Any:
    """Remove the null properties with which Arrow pads each tool to match the others."""
    if isinstance(schema, list):
        return [_without_nulls(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    literal = "default", "const"
    return {
        key: value if key in literal else _without_nulls(value)
        for key, value in schema.items()
        if value is not None or key in literal
    }


def _parts(content: Any) -> list[dict[str, Any]]:
    if content is None:
        return []
    if not isinstance(content, list | tuple):
        content = [content if is_message(content) else text_content(content)]
    return [{"text": part} if isinstance(part, str) else _part(part) for part in content]


def _part(given: Any) -> dict[str, Any]:
    media.refuse_part(part := _as_dict(given, "a part") if is_message(given) else given)
    media.refuse_fields(part := _as_dict(part, "a part"), "a message's field")
    return part


def _as_list(value: Any, what: str) -> list[Any]:
    """Return a list, given a list, a single item, or JSON text for either."""
    value = parse_json(value, what) if isinstance(value, str) else value
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _as_dict(value: Any, what: str) -> dict[str, Any]:
    """Convert to a dict and drop null fields, which clients and tables write for absent ones."""
    if is_message(value) and not isinstance(value, Mapping | type):
        value = fields_of(value)
    elif isinstance(value, str) and value.lstrip().startswith("{"):
        value = parse_json(value, what)
    if not isinstance(value, Mapping):
        raise ValueError(f"{what} must be an object, not {value!r:.80}")
    return {key: item for key, item in value.items() if item is not None}


def as_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError as error:
        raise ValueError(f"a tool's arguments or result must be JSON values: {error}") from None
