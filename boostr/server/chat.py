"""OpenAI's `/v1/chat/completions`."""

from collections.abc import Iterator

from boostr.generation import Completion, Delta
from boostr.generation.results import ToolCall
from boostr.keywords import Count, Flag
from boostr.server import limits, options
from boostr.server.choices import Choices, Scored, token_name
from boostr.server.fields import Fields
from boostr.server.translation import as_delta
from boostr.server.wire import Json, arguments_text, new_call_id


class Chat(Choices):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def read(self, fields: Fields) -> None:
        super().read(fields)
        self._started: set[int] = set()  # the choices that have had a chunk
        self.prompts = [options.conversation(fields.require("messages", options.Objects))]
        fields.ignore("prediction")  # a guess at the answer, which only makes it faster
        fields.allow_only({"modalities": ["text"], "verbosity": "medium"})
        self.options |= options.reasoning(fields, fields.take("reasoning_effort", options.Effort))
        for name in "continue_final_message", "add_generation_prompt":
            if (value := fields.take(name, Flag)) is not None:
                self.options["template_args"][name] = value
        budget = fields.take("max_tokens", Count, limits.DEFAULT_ANSWER_TOKENS)
        self.options |= options.openai_tools(fields, fields.take("tools", options.Objects, []))
        self.options |= {
            "max_new_tokens": fields.take("max_completion_tokens", Count, budget),
            "logprobs": fields.take("logprobs", Flag),
            "top_logprobs": fields.take("top_logprobs", options.TopLogprobs),
        }

    def choice(self, done: Completion, index: int) -> Json:
        delta = as_delta(done, index)
        content = None if delta.tool_calls and not delta.content else delta.content
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if delta.reasoning_content:
            message["reasoning_content"] = delta.reasoning_content
        if delta.tool_calls:
            message["tool_calls"] = [_call(call) for call in delta.tool_calls]
        return self._choice(delta, done.finish_reason, message=message)

    def chunk_choices(self, delta: Delta) -> Iterator[Json]:
        calls = [{"index": call.index} | _call(call) for call in delta.tool_calls]
        parts = {"content": delta.content, "reasoning_content": delta.reasoning_content}
        news = {name: part for name, part in (parts | {"tool_calls": calls}).items() if part}
        if delta.index not in self._started:
            self._started.add(delta.index)
            opening = {"role": "assistant", "content": ""}
            yield self._choice(Delta(index=delta.index), None, delta=opening)
        if news or delta.logprobs:
            yield self._choice(delta, None, delta=news)
        if delta.finish_reason is not None:
            yield self._choice(Delta(index=delta.index), delta.finish_reason, delta={})

    def _choice(self, part: Delta, finish_reason: str | None, **body: Json) -> Json:
        logprobs = None
        if part.logprobs is not None:
            scored = self.scored(part.tokens, part.logprobs, part.top_logprobs)
            content = [_token(own) | {"top_logprobs": [*map(_token, top)]} for own, top in scored]
            logprobs = {"content": content, "refusal": None}
        return {"index": part.index, **body, "logprobs": logprobs, "finish_reason": finish_reason}


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": arguments_text(call.arguments)}
    return {"id": new_call_id(), "type": "function", "function": function}


def _token(scored: Scored) -> Json:
    spelling, logprob = scored
    return {"token": token_name(spelling), "logprob": logprob, "bytes": [*spelling]}
