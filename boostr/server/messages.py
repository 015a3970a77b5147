"""Anthropic's `/v1/messages`."""

from collections.abc import Iterator
from typing import Any, Literal

from boostr.data.messages import text_content
from boostr.generation import Completion, Delta
from boostr.generation.results import ToolCall
from boostr.keywords import Count, Flag
from boostr.server import limits, options
from boostr.server.errors import ApiError
from boostr.server.fields import Fields
from boostr.server.translation import Translation, as_delta
from boostr.server.wire import Json, arguments_text, named_event, new_call_id, new_id

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_CHOICES = {"auto": "auto", "none": "none", "any": "required"}
_UNSEEN_TOOL_KEYS = "type", "cache_control", "eager_input_streaming"
# Claude Code opens the system prompt with this line for Anthropic's accounts. It changes with each
# request, so with it no prefix could be reused.
_BILLING_LINE = "x-anthropic-billing-header:"


class Messages(Translation):
    def read(self, fields: Fields) -> None:
        self._id, self._has_started = new_id("msg_"), False
        self._open: str | None = None  # the type of the block that a stream is in
        self._index = -1
        turns = [*_system(fields), *map(_with_errors, fields.require("messages", options.Objects))]
        self.prompts = [messages := options.conversation(turns)]
        fields.ignore("inference_geo", "speed", "diagnostics", "user_profile_id", "workspace_id")
        for edit in fields.part("context_management").take("edits", options.Objects, []):
            if edit.get("keep") != "all":
                raise fields.error("context_management", "is supported only where it keeps all")
        output, thinking = fields.part("output_config"), fields.part("thinking")
        effort = output.take("effort", options.Effort)
        mode = thinking.take("type", Literal["enabled", "adaptive", "disabled"])
        thinking.ignore("display")  # the reasoning itself is returned
        budget = thinking.take("budget_tokens", Count)
        self.options |= options.reasoning(fields, "none" if mode == "disabled" else effort, budget)
        variables = self.options["template_args"]
        if mode is not None:
            variables.setdefault("enable_thinking", mode != "disabled")
        if messages[-1]["role"] == "assistant":  # the start of the answer, to be continued
            variables["continue_final_message"] = True
        schema = options.answer_format(output.part("format"))
        self.options |= _tool_options(fields) | {
            "max_new_tokens": fields.take("max_tokens", Count, limits.DEFAULT_ANSWER_TOKENS),
            "stop": options.stop_strings(fields, "stop_sequences"),
            "json_schema": options.answer_format(fields.part("output_format")) or schema,
        }

    def whole(self, answers: list[Completion]) -> Json:
        delta = as_delta(done := answers[0])
        content = [_block(kind, text) for kind, text in _texts(delta)]
        content += [_tool_use(call, call.arguments) for call in delta.tool_calls]
        return self._message(content, len(done.tokens)) | _ending(done)

    def events(self, delta: Delta) -> Iterator[str]:
        if not self._has_started:  # only now is it known how much of the prompt was cached
            self._has_started = True
            yield named_event("message_start", message=self._message([], 0))
        for kind, text in _texts(delta):
            if self._open != kind:
                yield from self._start_block(_block(kind, ""))
            yield self._add({"type": f"{kind}_delta", kind: text})
        for call in delta.tool_calls:
            yield from self._start_block(_tool_use(call, {}))
            text = arguments_text(call.arguments)
            yield self._add({"type": "input_json_delta", "partial_json": text})

    def last_events(self, answers: list[Completion]) -> Iterator[str]:
        yield from self._stop_block()
        usage = self._usage(len(answers[0].tokens))
        yield named_event("message_delta", delta=_ending(answers[0]), usage=usage)
        yield named_event("message_stop")

    def error_event(self, error: ApiError) -> str:
        return named_event("error", error=error.for_anthropic()["error"])

    def _start_block(self, block: Json) -> Iterator[str]:
        yield from self._stop_block()
        self._open, self._index = block["type"], self._index + 1
        yield named_event("content_block_start", index=self._index, content_block=block)

    def _add(self, delta: Json) -> str:
        return named_event("content_block_delta", index=self._index, delta=delta)

    def _stop_block(self) -> Iterator[str]:
        if self._open is not None:
            yield named_event("content_block_stop", index=self._index)

    def _message(self, content: list[Json], written: int) -> Json:
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self.name}
        ending = {"stop_reason": None, "stop_sequence": None, "usage": self._usage(written)}
        return {**head, "content": content, **ending}

    def _usage(self, written: int) -> Json:
        """Unlike OpenAI's count of input tokens, this one leaves out those that were cached."""
        [handle] = self.handles
        return {
            "input_tokens": len(handle.prompt_tokens) - handle.cached_tokens,
            "cache_read_input_tokens": handle.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": written,
        }


def _system(fields: Fields) -> list[Json]:
    given = fields.take("system", str | options.Objects, "")
    texts = [given] if isinstance(given, str) else [text_content(block) for block in given]
    kept = (text.partition("\n")[2] if text.startswith(_BILLING_LINE) else text for text in texts)
    return [{"role": "system", "content": text}] if (text := "".join(kept)) else []


def _with_errors(turn: Json) -> Json:
    """Write a result's `is_error` into its text, since chat templates have no place for it."""

    def marked(block: Any) -> Any:
        if isinstance(block, dict) and block.get("type") == "tool_result" and block.get("is_error"):
            return block | {"content": "Error: " + text_content(block.get("content") or "")}
        return block

    content = turn.get("content")
    return turn | {"content": [*map(marked, content)]} if isinstance(content, list) else turn


def _tool_options(fields: Fields) -> Json:
    tools = [
        {key: value for key, value in tool.items() if key not in _UNSEEN_TOOL_KEYS}
        if tool.get("type") in (None, "custom")
        else tool
        for tool in fields.take("tools", options.Objects, [])
    ]
    given = fields.part("tool_choice")
    kind = given.take("type", Literal["auto", "none", "any", "tool"], "auto")
    choice = _CHOICES.get(kind) or {"type": "tool", "name": given.require("name", str)}
    is_serial = given.take("disable_parallel_tool_use", Flag, False)
    return options.tool_options(tools, choice, not is_serial)


def _texts(delta: Delta) -> list[tuple[str, str]]:
    parts = ("thinking", delta.reasoning_content), ("text", delta.content)
    return [(kind, text) for kind, text in parts if text]


def _block(kind: str, text: str) -> Json:
    return {"type": kind, kind: text} | ({"signature": ""} if kind == "thinking" else {})


def _tool_use(call: ToolCall, arguments: Json) -> Json:
    return {"type": "tool_use", "id": new_call_id(), "name": call.name, "input": arguments}


def _ending(done: Completion) -> Json:
    is_stopped = done.stop_string is not None and done.finish_reason == "stop"
    reason = "stop_sequence" if is_stopped else _STOP_REASONS[done.finish_reason]
    return {"stop_reason": reason, "stop_sequence": done.stop_string if is_stopped else None}
