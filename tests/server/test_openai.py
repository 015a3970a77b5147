"""OpenAI's APIs, through the `openai` package, which also validates every response."""

import json
import re

import openai
import pydantic
import pytest
import torch

import boostr
import tiny
from chat_formats import QWEN
from serving import HELLO, serving

PORT = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TIDE = {"name": "tide", "description": "The next tide.", "parameters": PORT}
TOOLS = [{"type": "function", "function": TIDE}]


class Verdict(pydantic.BaseModel):
    high: bool


def chat(served, messages=HELLO, **fields):
    return served.openai.chat.completions.create(model="tiny", messages=messages, **fields)


def complete(served, prompt, **fields):
    return served.openai.completions.create(model="tiny", prompt=prompt, **fields)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 1.5, "top_p": 0.9, "seed": 3},
        {"presence_penalty": 2, "frequency_penalty": 1, "logit_bias": {"70": 3}},
    ],
)
def test_a_chat_gets_generates_answer_whole_or_streamed(served, options):
    want = boostr.generate(served.model, HELLO, max_new_tokens=12, **options)
    got = chat(served, max_tokens=12, **options)
    assert got.choices[0].message.content == want.text
    assert got.choices[0].finish_reason == want.finish_reason
    assert got.usage.prompt_tokens == len(want.prompt_tokens)
    assert got.usage.completion_tokens == len(want.tokens)
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = chat(served, max_completion_tokens=12, **streaming, **options)
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == want.text
    assert chunks[-1].choices[0].finish_reason == want.finish_reason
    assert not last.choices and last.usage.total_tokens == got.usage.total_tokens


def test_several_answers_have_their_own_logprobs(served):
    options = {"n": 3, "temperature": 1, "seed": 1, "logprobs": True, "top_logprobs": 2}
    wanted = boostr.generate(served.model, HELLO, max_new_tokens=5, **options)
    streamed = [[], [], []]
    for chunk in chat(served, max_tokens=5, stream=True, **options):
        [choice] = chunk.choices
        streamed[choice.index] += choice.logprobs.content if choice.logprobs else []
    got = chat(served, max_tokens=5, **options)
    assert got.usage.prompt_tokens == len(wanted[0].prompt_tokens)
    for want, choice, entries in zip(wanted, got.choices, streamed, strict=True):
        assert choice.message.content == want.text
        for found in choice.logprobs.content, entries:
            assert [entry.logprob for entry in found] == pytest.approx(want.logprobs, abs=1e-4)
            assert [entry.bytes for entry in found] == [[token - 4] for token in want.tokens]
            best = [*want.top_logprobs[0].values()]
            assert [top.logprob for top in found[0].top_logprobs] == pytest.approx(best, abs=1e-4)


def test_usage_counts_the_history_that_was_not_read_again(served):
    history = [{"role": "user", "content": "A long story. " * 20}]
    first = chat(served, history, max_tokens=2)
    history += [{"role": "assistant", "content": "Yes."}, *HELLO]
    cached = chat(served, history, max_tokens=2).usage.prompt_tokens_details.cached_tokens
    assert cached >= first.usage.prompt_tokens - 1


def test_a_tool_loop_takes_back_the_message_that_it_was_given(qwen):
    qwen.says(QWEN, QWEN.call)
    [choice] = chat(qwen, tools=TOOLS).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert (call.function.name, json.loads(call.function.arguments)) == ("tide", {"port": "Brest"})
    with qwen.openai.chat.completions.stream(model="tiny", messages=HELLO, tools=TOOLS) as stream:
        streamed = stream.get_final_completion().choices[0].message
    assert streamed.tool_calls[0].function.arguments == call.function.arguments
    assert streamed.reasoning_content == choice.message.reasoning_content == "Moon"
    qwen.says(QWEN, QWEN.answer)
    result = {"role": "tool", "tool_call_id": call.id, "content": "At noon."}
    last = chat(qwen, [*HELLO, choice.message, result], tools=TOOLS)
    assert last.choices[0].message.content == "High."
    assert QWEN.call in qwen.last_prompt and "At noon." in qwen.last_prompt


def test_a_random_model_is_held_to_a_named_tool_and_to_a_schema(qwen):
    tool = {"name": "judge", "parameters": Verdict.model_json_schema()}
    tool["parameters"]["additionalProperties"] = False
    tools = [*TOOLS, {"type": "function", "function": tool}]
    named = {"type": "function", "function": {"name": "judge"}}
    quick = {"reasoning_effort": "none", "max_tokens": 150}
    got = chat(qwen, tools=tools, tool_choice=named, parallel_tool_calls=False, **quick)
    [call] = got.choices[0].message.tool_calls
    assert call.function.name == "judge" and Verdict.model_validate_json(call.function.arguments)
    parse = qwen.openai.chat.completions.parse
    got = parse(model="tiny", messages=HELLO, response_format=Verdict, **quick)
    assert isinstance(got.choices[0].message.parsed, Verdict)
    parse, effort = qwen.openai.responses.parse, {"effort": "none"}
    got = parse(model="tiny", input="Hello", text_format=Verdict, reasoning=effort)
    assert isinstance(got.output_parsed, Verdict)


@pytest.mark.filterwarnings("ignore:deprecated")
@pytest.mark.parametrize("prompts", [["One", "Two é"], [[1, 80, 90], [1, 70]]])
def test_completions_take_a_batch_of_texts_or_ids(served, prompts):
    options = {"n": 2, "seed": 5, "temperature": 1}
    want = [
        done.text
        for prompt in prompts
        for done in boostr.generate(served.model, prompt, chat=False, max_new_tokens=4, **options)
    ]
    assert [c.text for c in complete(served, prompts, max_tokens=4, **options).choices] == want
    body = {"prompt": prompts, "max_tokens": 4, "stream": True, **options}
    streamed = [""] * 4
    for line in served.ask("/v1/completions", body)[1].split("\n\n")[:-2]:
        [choice] = json.loads(line.removeprefix("data: "))["choices"]
        streamed[choice["index"]] += choice["text"]
    assert streamed == want


def test_echo_scores_the_prompt_without_generating(served):
    body = {"prompt": "a é b", "echo": True, "logprobs": 2, "max_tokens": 0}
    [choice] = served.ask("/v1/completions", body)[1]["choices"]
    ids, table = torch.tensor(served.prompts[-1]), choice["logprobs"]
    with torch.no_grad():
        want = served.model(ids[None]).logits[0, :-1].log_softmax(-1)
    assert choice["text"] == "a é b" and choice["finish_reason"] == "length"
    assert table["tokens"] == ["<s>", " ", "a", " ", "bytes:\\xc3", "bytes:\\xa9", " ", "b"]
    assert table["text_offset"] == [0, 0, 0, 1, 2, 3, 3, 4]
    assert table["token_logprobs"][0] is table["top_logprobs"][0] is None
    own = want.gather(1, ids[1:, None])[:, 0].tolist()
    assert table["token_logprobs"][1:] == pytest.approx(own, abs=1e-4)
    best = [max(top.values()) for top in table["top_logprobs"][1:]]
    assert best == pytest.approx(want.amax(1).tolist(), abs=1e-4)


def test_the_one_token_after_an_echo_is_listed_even_if_it_ends_the_text(served):
    body = {"prompt": "ab", "echo": True, "logprobs": 1, "max_tokens": 1, "logit_bias": {"2": 100}}
    [choice] = served.ask("/v1/completions", body)[1]["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("ab", "stop")
    assert choice["logprobs"]["tokens"][-2:] == ["b", "</s>"]


def test_a_response_is_the_same_whole_or_streamed(qwen):
    qwen.says(QWEN, QWEN.thought)
    asked = {"model": "tiny", "input": "Hello", "instructions": "Be brief."}
    whole = qwen.openai.responses.create(**asked)
    with qwen.openai.responses.stream(**asked) as stream:
        events = [*stream]
    assert [event.sequence_number for event in events] == [*range(len(events))]
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == "High."
    for response in whole, events[-1].response:
        assert (response.status, response.output_text) == ("completed", "High.")
        assert response.output[0].content[0].text == "Moon"
        assert response.usage.output_tokens_details.reasoning_tokens == 4
        assert response.usage.input_tokens == len(qwen.prompts[-1])
    cut = qwen.openai.responses.create(**asked, max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_a_request_like_codexs_calls_a_tool_in_a_namespace(qwen):
    tide = {"type": "function", "strict": False, **TIDE}
    asked = {
        "model": "tiny",
        "instructions": "Be brief.",
        "tools": [{"type": "namespace", "name": "sea", "description": "", "tools": [tide]}],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": {"effort": "medium", "summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "store": False,
        "prompt_cache_key": "abc",
        "extra_body": {"client_metadata": {"turn": "1"}},
    }
    history = [
        {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}
        for role, text in [("developer", "Ask first."), ("user", "Hello")]
    ]
    qwen.says(QWEN, reply := QWEN.call.replace("=tide", "=sea__tide"))
    events = qwen.openai.responses.create(input=history, stream=True, **asked)
    thought, call = (e.item for e in events if e.type == "response.output_item.done")
    assert (call.namespace, call.name, call.arguments) == ("sea", "tide", '{"port": "Brest"}')
    assert "Be brief.\n\nAsk first." in qwen.last_prompt
    qwen.says(QWEN, QWEN.answer)
    history += [thought, call, {"type": "function_call_output", "call_id": call.call_id}]
    history[-1]["output"] = "At noon."
    assert qwen.openai.responses.create(input=history, **asked).output_text == "High."
    assert reply in qwen.last_prompt and "At noon." in qwen.last_prompt


def test_errors_have_openais_classes_and_codes(served):
    with pytest.raises(openai.NotFoundError) as unknown:
        served.openai.chat.completions.create(model="weights/tiny-llama", messages=HELLO)
    assert unknown.value.code == "model_not_found"
    with pytest.raises(openai.BadRequestError, match="max_tokens must") as bad:
        chat(served, max_tokens=-1, stream=True)
    assert bad.value.param == "max_tokens"
    for words in 500, 500_000:
        with pytest.raises(openai.BadRequestError) as long:
            chat(served, [{"role": "user", "content": "word " * words}])
        assert long.value.code == "context_length_exceeded"


def test_the_model_field_chooses_an_adapter(tmp_path):
    want = {"tiny": boostr.generate(tiny.talker(), HELLO, max_new_tokens=8).text}
    for name in "ab":
        tuned = tiny.randomise_adapter(boostr.add_lora(tiny.talker(), rank=4))
        boostr.save_adapter(tuned, tmp_path / name)
        want[name] = boostr.generate(tuned, HELLO, max_new_tokens=8).text
    assert len({*want.values()}) == 3
    with serving(tiny.talker(), adapters={name: tmp_path / name for name in "ab"}) as served:
        assert [model.id for model in served.openai.models.list()] == ["tiny", "a", "b"]
        assert served.openai.models.retrieve("a").id == "a"
        for name, text in want.items():
            got = served.openai.chat.completions.create(model=name, messages=HELLO, max_tokens=8)
            assert (got.model, got.choices[0].message.content) == (name, text)
            assert got.usage.prompt_tokens_details.cached_tokens == 0


def test_the_manuals_examples_run(qwen, capsys):
    page = (tiny.ROOT / "docs/serving.md").read_text(encoding="utf-8")
    code = "".join(re.findall(r"```python\n(.*?)```", page, re.S))
    code = re.sub('"(tuned|agent)"', '"tiny"', code.replace("http://127.0.0.1:8000", qwen.url))
    replies = iter([QWEN.answer, QWEN.call, QWEN.thought])
    qwen.added_options = lambda: {
        "logits_processor": QWEN.saying(next(replies))["logits_processor"]
    }
    exec(code, {})
    assert capsys.readouterr().out == "High.\nHigh.\n" and "Brest is at noon" in qwen.last_prompt
