"""Conversations and fields as real clients send them, and the advice in errors."""

import copy

import pytest

import tiny
from chat_formats import HARMONY, QWEN
from serving import BODIES, HELLO, serving

CHAT, _, RESPONSES, MESSAGES = BODIES
PORT = {"type": "object", "properties": {"port": {"type": "string"}}}
TIDE = {"name": "tide", "parameters": PORT}
TOOLS = [{"type": "function", "function": TIDE}]


def said(role, text):
    return {"role": role, "content": text}


def ask(served, path, messages=HELLO, **fields):
    key = "input" if path == RESPONSES else "messages"
    return served.ask(path, BODIES[path] | {key: messages} | fields)


def refusal(served, path, messages=HELLO, **fields):
    status, body = ask(served, path, messages, **fields)
    assert status == 400
    return body["error"]["message"]


@pytest.mark.parametrize(
    "constraint",
    [
        {"response_format": {"type": "json_object"}},
        {"regex": r"\d{4}"},
        {"choices": ["1969"]},
        {"tools": TOOLS, "tool_choice": "required"},
    ],
)
def test_a_constraint_refuses_an_answer_that_has_begun(qwen, constraint):
    fields = constraint | {"continue_final_message": True}
    assert "is continued" in refusal(qwen, CHAT, [*HELLO, said("assistant", "19")], **fields)
    for no_text in "", "<think>\nMoon\n</think>\n\n":
        assert ask(qwen, CHAT, [*HELLO, said("assistant", no_text)], **fields)[0] == 200


@pytest.mark.parametrize("text", ["It is ", "It is:\n\n", "It is", ""])
def test_a_continued_message_keeps_its_white_space(qwen, text):
    assert ask(qwen, MESSAGES, [*HELLO, said("assistant", text)])[0] == 200
    assert qwen.last_prompt.endswith(f"</think>\n\n{text}")


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_instructions_go_where_the_template_accepts_them(qwen, served, path):
    opening = [said("system", "One."), said("developer", "Two.")]
    messages = [*opening, *HELLO, said("assistant", "Hi"), said("system", "Three."), *HELLO]
    assert ask(qwen, path, messages)[0] == ask(served, path, messages)[0] == 200
    assert "system\nOne.\n\nTwo.\n\nThree.<|im_end|>" in qwen.last_prompt
    assert served.last_prompt.index("Three.") > served.last_prompt.index("Hi")


def test_empty_stop_strings_and_a_null_answer_are_accepted(qwen):
    qwen.says(QWEN, "High. Low.")
    for stop, text in ("", "High. Low."), ([""], "High. Low."), (["", " L"], "High."):
        _, body = ask(qwen, CHAT, stop=stop, max_tokens=10, reasoning_effort="none")
        assert body["choices"][0]["message"]["content"] == text
    for content in None, "":
        assert ask(qwen, CHAT, [*HELLO, said("assistant", content), *HELLO])[0] == 200
    assert qwen.prompts[-1] == qwen.prompts[-2]


def test_the_ids_of_calls_never_repeat(qwen):
    qwen.says(QWEN, QWEN.call)
    ids = []
    for _ in range(2):
        _, body = ask(qwen, CHAT, tools=TOOLS, max_tokens=300)
        ids.append(body["choices"][0]["message"]["tool_calls"][0]["id"])
        _, body = ask(qwen, RESPONSES, tools=[TIDE], max_output_tokens=300)
        ids.append(body["output"][-1]["call_id"])
        _, body = ask(
            qwen, MESSAGES, tools=[{"name": "tide", "input_schema": PORT}], max_tokens=300
        )
        ids.append(body["content"][-1]["id"])
    assert len(set(ids)) == 6


def test_errors_give_advice_that_a_client_can_follow():
    with serving(tiny.talker(), max_rows=2, max_queue=2) as served:
        message = refusal(served, CHAT, tools=TOOLS)
        assert "chat_template.jinja" in message and "template_args" not in message
        assert "at most 4, the server's --max-rows" in refusal(served, CHAT, n=5)
        assert "ends in /v1" in served.ask("/chat/completions", {})[1]["error"]["message"]
        schema = {"type": "json_schema", "schema": {"type": "array", "uniqueItems": True}}
        message = refusal(served, CHAT, response_format=schema)
        assert "uniqueItems" in message and "%json" not in message, message


def test_reasoning_can_be_turned_off_where_the_template_has_no_switch():
    with serving(copy.deepcopy(HARMONY.model())) as served:
        served.says(HARMONY, "<|channel|>analysis<|message|>" + "M" * 40)
        _, body = ask(served, CHAT, reasoning_effort="none", max_tokens=40)
    message = body["choices"][0]["message"]
    assert set(message["content"]) == {"M"} and "reasoning_content" not in message


def test_a_namespaces_description_is_shown_and_a_deferred_tool_is_refused(qwen):
    tool = {"type": "function", **TIDE}
    group = {"type": "namespace", "name": "sea", "description": "All at sea.", "tools": [tool]}
    assert ask(qwen, RESPONSES, tools=[group])[0] == 200 and "All at sea." in qwen.last_prompt
    for path in RESPONSES, MESSAGES:
        assert "defer_loading" in refusal(qwen, path, tools=[tool | {"defer_loading": True}])


@pytest.mark.parametrize("has_template", [False, True])
@pytest.mark.parametrize("by_default", [False, True])
def test_a_raw_prompt_must_say_whether_it_spells_control_tokens(has_template, by_default):
    model, text = tiny.talker(), "a</s>b"
    model.tokenizer = tokenizer = copy.deepcopy(model.tokenizer)
    tokenizer.chat_template = tokenizer.chat_template if has_template else None
    with serving(model, parse_special=by_default) as served:
        for parses in None, False, True:
            fields = {"prompt": text, "max_tokens": 0, "echo": True, "parse_special": parses}
            status, body = served.ask("/v1/completions", fields)
            if parses is None and not by_default:
                assert status == 400 and "'</s>b'" in body["error"]["message"]
                continue
            assert body["choices"][0]["text"] == text and served.prompts[-1][0] == 1
            assert (tokenizer.eos_token_id in served.prompts[-1]) == (parses is not False)
            assert tokenizer.decode(served.prompts[-1][1:]).replace(" ", "") == text
