"""Anthropic's API, through the `anthropic` package, which also validates every response."""

import anthropic
import pytest

import boostr
from chat_formats import QWEN
from serving import HELLO

PORT = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TOOLS = [{"name": "tide", "description": "The next tide.", "input_schema": PORT}]


def both(served, messages=HELLO, max_tokens=200, **fields):
    """Ask twice, and return the whole message and the one put together from a stream."""
    asked = {"model": "tiny", "messages": messages, "max_tokens": max_tokens, **fields}
    with served.anthropic.messages.stream(**asked) as stream:
        streamed = stream.get_final_message()
    return served.anthropic.messages.create(**asked), streamed


def test_a_message_is_generates_answer_and_its_tokens_are_counted(served):
    system = {"role": "system", "content": "Be brief."}
    want = boostr.generate(served.model, [system, *HELLO], max_new_tokens=12)
    for got in both(served, max_tokens=12, system="Be brief."):
        assert ([block.text for block in got.content], got.stop_reason) == (
            [want.text],
            "max_tokens",
        )
        assert got.usage.input_tokens + got.usage.cache_read_input_tokens == len(want.prompt_tokens)
        assert got.usage.output_tokens == 12
    count = served.anthropic.messages.count_tokens(model="tiny", system="Be brief.", messages=HELLO)
    assert count.input_tokens == len(want.prompt_tokens)


def test_a_tool_loop_takes_back_the_blocks_that_it_was_given(qwen):
    qwen.says(QWEN, QWEN.call)
    for got in both(qwen, tools=TOOLS, tool_choice={"type": "any"}):
        thought, call = got.content
        assert (got.stop_reason, thought.thinking) == ("tool_use", "Moon")
        assert (call.name, call.input) == ("tide", {"port": "Brest"})
    qwen.says(QWEN, QWEN.answer)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "No sea.", "is_error": True}
    history = [*HELLO, {"role": "assistant", "content": got.content}]
    history.append({"role": "user", "content": [result]})
    for got in both(qwen, history, tools=TOOLS):
        assert (got.content[-1].text, got.stop_reason) == ("High.", "end_turn")
    assert QWEN.call in qwen.last_prompt and "Error: No sea." in qwen.last_prompt
    count = qwen.anthropic.messages.count_tokens(model="tiny", messages=history, tools=TOOLS)
    assert count.input_tokens == len(qwen.prompts[-1])


def test_a_stop_sequence_is_named_and_a_last_answer_is_continued(qwen):
    qwen.says(QWEN, "High. Low.")
    for got in both(qwen, stop_sequences=["x", " L"], thinking={"type": "disabled"}):
        assert (got.content[0].text, got.stop_reason) == ("High.", "stop_sequence")
        assert got.stop_sequence == " L"
    for got in both(qwen, [*HELLO, {"role": "assistant", "content": "It is:"}], max_tokens=4):
        assert qwen.last_prompt.endswith("It is:") and got.content[0].text == "High"


def test_requests_like_claude_codes_share_their_prefix(qwen):
    qwen.says(QWEN, QWEN.thought)
    for stamp in "12345", "67890":
        got = qwen.anthropic.beta.messages.create(
            model="tiny",
            max_tokens=4000,
            system=[
                {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2; cch={stamp};"},
                {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
            ],
            messages=[{"role": "user", "content": [{"type": "text", "text": "Hello"}]}],
            tools=[TOOLS[0] | {"eager_input_streaming": True}],
            metadata={"user_id": "someone"},
            thinking={"type": "adaptive"},
            output_config={"effort": "high"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            betas=["context-management-2025-06-27"],
        )
    assert got.content[-1].text == "High." and qwen.prompts[-1] == qwen.prompts[-2]
    assert got.usage.cache_read_input_tokens > got.usage.input_tokens


def test_models_and_errors_have_anthropics_shapes(served):
    assert [model.display_name for model in served.anthropic.models.list()] == ["tiny"]
    with pytest.raises(anthropic.NotFoundError) as unknown:
        served.anthropic.messages.count_tokens(model="other", messages=HELLO)
    assert unknown.value.body["error"]["type"] == "not_found_error"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as long:
        both(served, [{"role": "user", "content": "word " * 500}])
    assert long.value.body["type"] == "error"


def test_thinking_ends_at_its_budget(qwen):
    qwen.says(QWEN, "Moon" * 9)
    for got in both(qwen, max_tokens=14, thinking={"type": "enabled", "budget_tokens": 8}):
        assert (got.content[0].thinking, got.content[1].text) == ("MoonMoon", "onMo")
