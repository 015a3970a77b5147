"""The fields that several APIs share, as the engine's options."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field

from boostr.data.messages import ROLES, Message, normalized_messages
from boostr.keywords import Count, Flag, Integer
from boostr.server import limits
from boostr.server.errors import ApiError
from boostr.server.fields import Fields
from boostr.server.wire import Json

Objects = list[Json]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
TopLogprobs = Annotated[Count, Field(le=limits.TOP_LOGPROBS)]

# These concern billing, storage and a provider's caches, or label the request.
_BOOKKEEPING = (
    *("user", "metadata", "store", "service_tier", "safety_identifier", "cache_prompt"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control"),
    *("client_metadata", "chat_id", "session_id", "id", "keep_alive", "timings_per_token"),
)
_SAMPLING = (
    *("temperature", "top_p", "min_p", "seed", "ignore_eos", "regex", "choices"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias"),
)
# Samplers of llama.cpp and vLLM that boostr lacks. Some clients always send them, turned off.
_NEUTRAL = {
    **dict.fromkeys(("typical_p", "tfs_z", "length_penalty", "best_of"), 1),
    **dict.fromkeys(("mirostat", "top_a", "min_tokens", "dry_multiplier", "xtc_probability"), 0),
    "skip_special_tokens": True,
    "use_beam_search": False,
}
_NEUTRAL_IN_TOOLS = {"defer_loading": False, "allowed_callers": ["direct"]}
_WORD = re.compile(r"[A-Za-z0-9_-]{1,40}")
_RESERVED = re.compile(r"chat_template|messages|tools|documents|\w+_token")


def sampling(fields: Fields) -> Json:
    """Read the fields that every route takes."""
    fields.ignore(*_BOOKKEEPING)
    fields.allow_only(_NEUTRAL)
    options = {name: fields.option(name) for name in _SAMPLING}
    if (penalty := fields.option("repeat_penalty", "repetition_penalty")) is not None:
        options["repetition_penalty"] = penalty
    if (top_k := fields.take("top_k", Annotated[Integer, Field(ge=-1)])) is not None:
        options["top_k"] = max(top_k, 0)  # vLLM's -1 also keeps every token
    return options | {"stop_tokens": fields.option("stop_token_ids", "stop_tokens")}


def stop_strings(fields: Fields, name: str) -> tuple[str, ...] | None:
    given = fields.take(name, str | list[str], [])
    strings = tuple(filter(None, [given] if isinstance(given, str) else given))  # "" means none
    if len(strings) > limits.STOP_STRINGS:
        raise fields.error(name, f"may have at most {limits.STOP_STRINGS} strings")
    return strings or None


def conversation(turns: list[Json]) -> list[Message]:
    if len(turns) > limits.MESSAGES:
        raise ApiError(400, f"a conversation may have at most {limits.MESSAGES:,} messages")
    if not (messages := normalized_messages([*map(_with_content, turns)])):
        raise ApiError(400, "the conversation has no messages")
    for message in messages:
        if message["role"] not in ROLES:  # a template may write it between control tokens
            raise ApiError(400, f"a message has the unknown role {message['role']!r:.40}")
    return messages


def _with_content(turn: Json) -> Json:
    """Clients send an empty answer back with a null content."""
    has_text = any(turn.get(key) is not None for key in ("content", "refusal", "parts", "value"))
    return turn | {"content": ""} if turn.get("role") == "assistant" and not has_text else turn


def reasoning(fields: Fields, effort: str | None, budget: int | None = None) -> Json:
    """Return `template_args` and `reasoning_budget`, from an API's own fields for reasoning."""
    variables = _template_arguments(fields, effort)
    if effort == "none" and not variables["enable_thinking"]:  # some templates have no switch
        budget = 0
    budget = fields.take("reasoning_budget", Count, budget)
    return {"template_args": variables, "reasoning_budget": budget}


def _template_arguments(fields: Fields, effort: str | None) -> Json:
    """Return the chat template's variables. They are not escaped, so none may be free text."""
    given: Json = fields.take("chat_template_kwargs", Json, {})
    for name, value in given.items():
        is_plain = isinstance(value, int | float | None) or (
            isinstance(value, str) and _WORD.fullmatch(value)
        )
        if not is_plain or not _WORD.fullmatch(name) or _RESERVED.fullmatch(name):
            problem = f"cannot set {name!r:.40} so; it takes only switches, numbers and short words"
            raise fields.error("chat_template_kwargs", problem)
    if effort == "none":
        given = {"enable_thinking": False} | given
    elif effort is not None:
        given = {"enable_thinking": True, "reasoning_effort": effort} | given
    return given | {"literal_text": True}  # no role's text may become control tokens


def answer_format(fields: Fields) -> Json | None:
    """Return the schema of a `response_format`, or of the `format` that the other APIs have."""
    kind = fields.take("type", Literal["text", "json_object", "json_schema"], "text")
    wrapper = fields.take("json_schema", Json, {})
    schema = fields.take("schema", Json, wrapper.get("schema"))
    fields.ignore("name", "description", "strict")  # every schema is strict
    if kind == "json_schema" and not isinstance(schema, dict):
        raise fields.error("schema", "is required, as an object")
    if kind == "text" and schema is not None:
        raise fields.error("type", 'must be "json_schema" where there is a schema')
    return None if kind == "text" else {"type": "object"} if schema is None else schema


def tool_options(tools: Objects, choice: Any, parallel: bool | None) -> Json:
    for tool in tools:
        if (kind := tool.get("type", "function")) != "function":
            problem = f"a tool of type {kind!r:.40} is not supported, only functions; turn it off"
            raise ApiError(400, problem, param="tools")
        Fields(tool, "tools.").allow_only(_NEUTRAL_IN_TOOLS)
    tools = [{k: v for k, v in tool.items() if k not in _NEUTRAL_IN_TOOLS} for tool in tools]
    if not tools and choice in (None, "auto", "none"):
        return {}
    return {"tools": tools or None, "tool_choice": choice, "parallel_tool_calls": parallel}


def openai_tools(fields: Fields, tools: Objects) -> Json:
    choice = fields.take("tool_choice", str | Json)
    return tool_options(tools, choice, fields.take("parallel_tool_calls", Flag))
