"""OpenAI's `/v1/responses`. Nothing is stored, so each request carries its whole history."""

import itertools
from collections.abc import Iterator
from typing import Any

from boostr.data.encoding import encode_text
from boostr.data.messages import Message
from boostr.generation import Completion, Delta
from boostr.generation.results import ToolCall
from boostr.keywords import Count
from boostr.server import limits, options
from boostr.server.errors import ApiError
from boostr.server.fields import Fields
from boostr.server.translation import Translation, as_delta
from boostr.server.wire import Json, arguments_text, named_event, new_call_id, new_id

_NO_TEXT: Json = {"output_text": {"annotations": [], "logprobs": []}, "reasoning_text": {}}


class Responses(Translation):
    def read(self, fields: Fields) -> None:
        self._id, self._sequence = new_id("resp_"), itertools.count()
        self._output: list[Json] = []
        self._open: Json | None = None  # the part that text is being added to
        self._pieces: list[str] = []  # its text so far
        self._has_started = False
        self._namespaced: dict[str, Json] = {}  # by the name that the model sees
        for name in "previous_response_id", "conversation":
            if fields.take(name, Any):
                raise fields.error(name, "is not supported; send the whole history as input")
        instructions = fields.take("instructions", str)
        self.prompts = [_conversation(instructions, fields.require("input", str | options.Objects))]
        fields.ignore("stream_options", "max_tool_calls")  # the latter is for hosted tools
        fields.allow_only({"background": False, "truncation": "disabled", "top_logprobs": 0})
        if "message.output_text.logprobs" in fields.take("include", list[str], []):
            raise fields.error("include", "cannot ask for logprobs; use /v1/chat/completions")
        reasoning, text = fields.part("reasoning"), fields.part("text")
        reasoning.ignore("summary", "generate_summary")  # the reasoning itself is returned
        reasoning.allow_only({"context": "auto", "mode": "standard"})
        text.allow_only({"verbosity": "medium"})
        self.options |= options.reasoning(fields, reasoning.take("effort", options.Effort))
        tools, budget = fields.take("tools", options.Objects, []), "max_output_tokens"
        self._echoed = {"instructions": instructions, "tools": tools}
        self.options |= options.openai_tools(fields, [*self._flattened(tools)]) | {
            "max_new_tokens": fields.take(budget, Count, limits.DEFAULT_ANSWER_TOKENS),
            "json_schema": options.answer_format(text.part("format")),
        }

    def whole(self, answers: list[Completion]) -> Json:
        for _ in itertools.chain(self.events(as_delta(answers[0])), self._close(answers[0])):
            pass  # writing the events also builds the output
        return self._finished(answers[0])

    def events(self, delta: Delta) -> Iterator[str]:
        if not self._has_started:
            self._has_started = True
            for kind in "created", "in_progress":
                yield self._event(kind, response=self._response("in_progress"))
        if delta.reasoning_content:
            yield from self._add_text("reasoning_text", delta.reasoning_content)
        if delta.content:
            yield from self._add_text("output_text", delta.content)
        for call in delta.tool_calls:
            yield from self._add_call(call)

    def last_events(self, answers: list[Completion]) -> Iterator[str]:
        yield from self._close(answers[0])
        response = self._finished(answers[0])
        yield self._event(response["status"], response=response)

    def error_event(self, error: ApiError) -> str:
        cause = {"code": "server_error", "message": str(error)}
        return self._event("failed", response=self._response("failed") | {"error": cause})

    def _flattened(self, tools: list[Json]) -> Iterator[Json]:
        """Yield the tools, with those in a namespace under a name that includes it.

        Templates have no place for a namespace's description, so it opens its first tool's.
        """
        for tool in tools:
            if tool.get("type") != "namespace":
                yield tool
                continue
            group = Fields(tool, "tools.")
            namespace, about = group.require("name", str), group.take("description", str)
            for inner in group.require("tools", options.Objects):
                names = {"namespace": namespace, "name": inner.get("name")}
                self._namespaced[_full_name(names)] = names
                if about:
                    own = Fields(inner, "tools.").take("description", str, "")
                    inner, about = inner | {"description": f"{about}\n\n{own}".strip()}, None
                yield inner | {"name": _full_name(names)}

    def _add_text(self, kind: str, text: str) -> Iterator[str]:
        if self._open is None or self._open["type"] != kind:
            yield from self._close()
            if kind == "output_text":
                item = {"id": new_id("msg_"), "type": "message", "role": "assistant"}
                yield self._add_item(item | {"content": []})
            else:
                item = {"id": new_id("rs_"), "type": "reasoning"}
                yield self._add_item(item | {"summary": [], "content": []})
            self._open, self._pieces = {"type": kind, "text": "", **_NO_TEXT[kind]}, []
            self._output[-1]["content"].append(self._open)
            yield self._item_event("content_part.added", content_index=0, part=self._open)
        self._pieces.append(text)
        yield self._item_event(f"{kind}.delta", content_index=0, delta=text, logprobs=[])

    def _close(self, done: Completion | None = None) -> Iterator[str]:
        """End the open text, if any. `done` is given at the end of the answer."""
        if (part := self._open) is None:
            return
        self._open, part["text"] = None, "".join(self._pieces)
        kind = f"{part['type']}.done"
        yield self._item_event(kind, content_index=0, text=part["text"], logprobs=[])
        yield self._item_event("content_part.done", content_index=0, part=part)
        yield self._end_item("completed" if done is None else _status(done))

    def _add_call(self, call: ToolCall) -> Iterator[str]:
        yield from self._close()
        item = {"id": new_id("fc_"), "type": "function_call", "arguments": ""}
        item["call_id"] = new_call_id()
        yield self._add_item(item | self._namespaced.get(call.name, {"name": call.name}))
        self._output[-1]["arguments"] = text = arguments_text(call.arguments)
        yield self._item_event("function_call_arguments.delta", delta=text)
        name = self._output[-1]["name"]
        yield self._item_event("function_call_arguments.done", name=name, arguments=text)
        yield self._end_item("completed")

    def _add_item(self, item: Json) -> str:
        self._output.append(item := item | {"status": "in_progress"})
        return self._event("output_item.added", output_index=len(self._output) - 1, item=item)

    def _end_item(self, status: str) -> str:
        (item := self._output[-1])["status"] = status
        return self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _item_event(self, kind: str, **fields: Any) -> str:
        place = {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1}
        return self._event(kind, **place, **fields)

    def _event(self, kind: str, **fields: Any) -> str:
        return named_event(f"response.{kind}", sequence_number=next(self._sequence), **fields)

    def _response(self, status: str) -> Json:
        return {
            "id": self._id,
            "object": "response",
            "created_at": self.created,
            "model": self.name,
            "status": status,
            "output": self._output,
            "store": False,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"}
            if status == "incomplete"
            else None,
            "usage": None,
            "temperature": self.options["temperature"],
            "top_p": self.options["top_p"],
            "tool_choice": self.options.get("tool_choice") or "auto",
            "parallel_tool_calls": self.options.get("parallel_tool_calls") is not False,
            **self._echoed,
        }

    def _finished(self, done: Completion) -> Json:
        read, written = len(done.prompt_tokens), len(done.tokens)
        reasoned = len(encode_text(self.model.tokenizer, done.reasoning)) if done.reasoning else 0
        usage = {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": done.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": min(reasoned, written)},
            "total_tokens": read + written,
        }
        return self._response(_status(done)) | {"usage": usage}


def _status(done: Completion) -> str:
    return "incomplete" if done.finish_reason == "length" else "completed"


def _full_name(item: Json) -> str:
    return f"{item['namespace']}__{item.get('name')}"


def _conversation(instructions: str | None, given: str | list[Json]) -> list[Message]:
    """Return the messages, with the opening instructions as one, which most templates need."""
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    items = [i | {"name": _full_name(i)} if i.get("namespace") else i for i in items]
    messages = options.conversation(items)
    opening = [*itertools.takewhile(lambda m: m["role"] in ("system", "developer"), messages)]
    text = "\n\n".join(filter(None, [instructions, *(message["content"] for message in opening)]))
    return [{"role": "system", "content": text}] * bool(text) + messages[len(opening) :]
