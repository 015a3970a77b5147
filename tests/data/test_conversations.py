"""Conversations as people hold them, through the real templates that TRL ships."""

import json
import re

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import boostr
import templates
import tiny
from boostr.data import template as template_module
from templates import R1_END, labels, learnt

USER = {"role": "user", "content": "Tide?"}
ANSWER = {"role": "assistant", "content": "High."}
SYSTEM = {"role": "system", "content": "Be brief."}
ARGUMENTS = {"port": "Brest"}
SCHEMA = {"type": "object", "properties": {"port": {"type": "string", "description": "A port"}}}
FUNCTION = {"name": "tide", "description": "Tides", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
RESULT = {"role": "tool", "content": "4 m", "tool_call_id": "call_1", "name": "tide"}


def calling(arguments=ARGUMENTS, content=None, count=1):
    function = {"name": "tide", "arguments": arguments}
    calls = [
        {"id": f"call_{n + 1}", "type": "function", "function": function} for n in range(count)
    ]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def prompt_of(model, messages, **template_args):
    done = boostr.generate(model, messages, max_new_tokens=0, template_args=template_args)
    return done.prompt_tokens


@pytest.mark.parametrize("name", templates.NAMES)
class TestEveryTemplate:
    def test_each_answer_follows_the_prompt_that_generation_gives_it(self, name):
        model = templates.model(name)
        chat = [m | {"content": f"{m['content']} {n}"} for n in range(7) for m in (USER, ANSWER)]
        answers = learnt(model, chat)
        assert len(answers) == 7
        for number, (prompt, text) in enumerate(answers):
            assert prompt == prompt_of(model, chat[: 2 * number + 1])
            assert text.count("High.") == 1 and f"High. {number}" in text
            whole = model.tokenizer.decode(prompt).rpartition("Tide?")[2] + text
            assert whole.rfind("<think>") < whole.rfind("</think>") or "<think>" not in whole

    def test_generation_stops_at_the_end_token_that_training_labels(self, name):
        model = templates.model(name)
        ids = templates.examples(model, [[USER, ANSWER]])[0].labels
        script = [*ids[ids >= 0].tolist(), 70]

        def follow(read, scores):
            return scores.index_fill(1, read.new_tensor(script.pop(0)), 1e4)

        done = boostr.generate(model, [USER], logits_processor=follow)
        assert (done.finish_reason, script) == ("stop", [70]) and "High." in done.text

    @pytest.mark.parametrize("inline", [False, True])
    def test_reasoning_is_learnt_or_refused(self, name, inline):
        thought = {"content": "<think>Moon</think>High."} if inline else {"reasoning": "Moon"}
        try:
            [text] = labels(templates.model(name), [USER, ANSWER | thought])
        except boostr.DataError as error:
            assert "reasoning" in str(error)
        else:
            assert re.findall("Moon|High", text) == ["Moon", "High"] and text.count("</think>") < 2

    def test_a_call_is_learnt_once_quoted_or_refused(self, name):
        model = templates.model(name)
        chat = [USER, calling(json.dumps(ARGUMENTS)), RESULT, ANSWER]
        try:
            (_, call), (prompt, answer) = learnt(model, {"messages": chat, "tools": TOOLS})
        except boostr.DataError as error:
            assert re.search("cannot show (a tool call|tools)", str(error))
            with pytest.raises(ValueError, match="cannot show"):
                prompt_of(model, chat[:3], tools=TOOLS)
            return
        assert (
            "tide" in call and "Brest" in call and '\\"' not in call and "4 m" not in call + answer
        )
        assert prompt == prompt_of(model, [USER, calling(), RESULT], tools=TOOLS)
        assert all(part in model.tokenizer.decode(prompt) for part in ("Tides", "Brest", "4 m"))


class Block(pydantic.BaseModel):
    """As the clients return messages and their parts."""

    model_config = pydantic.ConfigDict(extra="allow")


def text(words, kind="text"):
    return [{"type": kind, "text": words}]


USE = {"type": "tool_use", "id": "toolu_1", "name": "tide", "input": ARGUMENTS}
AS_TEXT = json.dumps(ARGUMENTS)
SPELLINGS = {
    "OpenAI": {
        "messages": [
            SYSTEM | {"role": "developer"},
            USER,
            Block(**calling(AS_TEXT), refusal=None, annotations=[]),
            {"role": "tool", "tool_call_id": "call_1", "content": text("4 m")},
            ANSWER | {"tool_calls": []},
        ],
        "tools": TOOLS,
    },
    "OpenAI's functions": {
        "messages": [
            *(SYSTEM, USER),
            {"role": "assistant", "function_call": {"name": "tide", "arguments": AS_TEXT}},
            {"role": "function", "name": "tide", "content": "4 m"},
            ANSWER,
        ],
        "functions": [FUNCTION],
    },
    "Responses": {
        "messages": [
            *(SYSTEM, USER | {"content": text("Tide?", "input_text")}),
            {"type": "function_call", "call_id": "c", "name": "tide", "arguments": AS_TEXT},
            {"type": "function_call_output", "call_id": "c", "output": "4 m"},
            ANSWER | {"type": "message", "content": text("High.", "output_text")},
        ],
        "tools": [{"type": "function", **FUNCTION}],
    },
    "Anthropic": {
        "system": text("Be brief."),
        "messages": [
            USER,
            {"role": "assistant", "content": [Block(**USE)]},
            USER
            | {"content": [{"type": "tool_result", "tool_use_id": "toolu_1", "content": "4 m"}]},
            ANSWER | {"content": text("High.")},
        ],
        "tools": [{"name": "tide", "description": "Tides", "input_schema": SCHEMA}],
    },
    "ShareGPT": {
        "System Prompt": "Be brief.",
        "conversations": [
            {"from": "human", "value": "Tide?"},
            {
                "from": "function_call",
                "value": json.dumps({"name": "tide", "arguments": ARGUMENTS}),
            },
            {"from": "observation", "value": "4 m"},
            {"from": "gpt", "value": "High."},
        ],
        "tools": json.dumps([FUNCTION]),
    },
    "TRL": {
        "prompt": [SYSTEM, USER],
        "completion": [calling(content=""), RESULT, ANSWER],
        "tools": json.dumps(TOOLS),
    },
}


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "qwen3_coder", "mistral_medium_3_5"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_message_format_gives_the_same_tokens_as_transformers(name, spelling):
    model, row = templates.model(name), SPELLINGS[spelling]
    chat = [SYSTEM, USER, calling(content=""), RESULT]
    want = model.tokenizer.apply_chat_template(chat, TOOLS, add_generation_prompt=True)["input_ids"]
    (_, call), (prompt, answer) = learnt(model, row)
    assert prompt == want and "Brest" in call and "High." in answer
    turns = row.get("messages") or row.get("conversations") or row["prompt"] + row["completion"]
    turns = [SYSTEM] * (len(turns) == 4) + turns[:-1]
    tools = row.get("tools") or row["functions"]
    assert prompt_of(model, turns, tools=tools) == want
    [batched] = boostr.generate_batch(
        model, [turns], max_new_tokens=0, template_args={"tools": tools}
    )
    assert batched.prompt_tokens == want
    scores = boostr.score(model, turns, [[70]], template_args={"tools": tools})
    assert scores == boostr.score(model, want, [[70]])


THOUGHT = ANSWER | {"reasoning_content": "Moon"}
CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Brest"}}\n</tool_call>'


@pytest.mark.parametrize(
    ("name", "answer", "switches", "label"),
    [
        ("qwen2_5", calling(AS_TEXT), {}, f"{CALL}<|im_end|>"),
        ("qwen2_5", calling(content="Wait.", count=2), {}, f"Wait.\n{CALL}\n{CALL}<|im_end|>"),
        (
            "llama3_1",
            calling(AS_TEXT),
            {},
            f'{{"name": "tide", "parameters": {AS_TEXT}}}<|eot_id|>',
        ),
        ("qwen3", ANSWER, {"enable_thinking": False}, "High.<|im_end|>"),
        ("qwen3", THOUGHT, {}, "<think>\nMoon\n</think>\n\nHigh.<|im_end|>"),
        ("qwen3_thinking_2507", calling(), {}, f"\n</think>\n\n{CALL}<|im_end|>"),
        ("nemotron_3_nano", ANSWER, {}, "</think>High.<|im_end|>"),
        ("deepseek_r1_distill", ANSWER, {}, f"\n</think>\n\nHigh.{R1_END}"),
        ("deepseek_r1_distill", THOUGHT, {}, f"Moon\n</think>\n\nHigh.{R1_END}"),
        ("olmo3_think", ANSWER | {"content": "Moon</think>High."}, {}, "Moon</think>High.</s>"),
        ("glm5_1", THOUGHT, {}, "Moon</think>High.<|user|>"),
        ("phi3", ANSWER, {}, "High.<|end|>"),
        ("smollm2", ANSWER | {"content": "a<|im_end|>b"}, {}, "a<|im_end|> b<|im_end|>"),
    ],
)
def test_the_label_is_what_the_model_must_write(name, answer, switches, label):
    row = {"messages": [USER, answer], "chat_template_kwargs": switches}
    assert labels(templates.model(name), row) == [label.replace("\u2581", " ")]


@pytest.mark.parametrize("name", ["nemotron_3_nano", "deepseek_r1_distill", "deepseekv3"])
def test_a_call_with_no_text_follows_the_closed_block(name):
    [label] = labels(templates.model(name), [USER, calling()])
    assert re.fullmatch(r"\s*</think>.*tide.*Brest.*", label, re.S)


# As in Mistral v0.3: the system message joins the last message, if that is the user's.
MOVES_SYSTEM = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}(INST) "
    "{{ messages[0].content if loop.last and messages[0].role == 'system' }}{{ m.content }}(/INST)"
    "{% elif m.tool_calls %}{% for c in m.tool_calls %}"
    "{{ raise_exception('ids have 9 characters') if c.id | length != 9 }}"
    "{{ c.function | tojson }}id={{ c.id }};{% endfor %}{{ eos_token }}"
    "{% elif m.role == 'tool' %}{{ m.content }}id={{ m.tool_call_id }};"
    "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)


def test_a_template_that_moves_the_system_message():
    assert labels(templates.model("", MOVES_SYSTEM), [SYSTEM, USER, ANSWER]) == [" High.</s>"]


@pytest.mark.parametrize("spelling", ["OpenAI", "ShareGPT"])
def test_ids_are_given_the_form_that_the_template_demands(spelling):
    model, row = templates.model("", MOVES_SYSTEM), SPELLINGS[spelling]
    shown = model.tokenizer.decode(
        prompt_of(model, row.get("conversations") or row["messages"][1:])
    )
    called, answered = re.findall(r"id=(\w{9});", shown)
    assert called == answered


@pytest.mark.parametrize(
    ("name", "chat", "switches", "cause"),
    [
        *((n, [USER, calling(), RESULT], {}, "a tool call") for n in ("smollm2", "gemma3", "phi4")),
        ("smollm2", [USER], {"tools": TOOLS}, "tools"),
        ("qwen2_5", [USER], {"documents": [{"title": "T", "text": "A"}]}, "documents"),
        ("phi4", [USER, RESULT], {}, "a tool's result"),
        ("phi3", [USER, THOUGHT, USER], {}, "reasoning"),
        ("llama3_1", [USER, calling(content="Wait."), RESULT], {}, "text beside a tool call"),
        ("gptoss", [USER, calling(count=2), RESULT], {}, "several tool calls"),
        ("gptoss", [USER, ANSWER, SYSTEM, USER], {}, "a system message"),
    ],
)
def test_what_a_template_cannot_show_is_refused_by_name(name, chat, switches, cause):
    model = templates.model(name)
    with pytest.raises(ValueError, match=f"cannot show {cause}"):
        prompt_of(model, chat, **switches)
    with pytest.raises(boostr.DataError, match=f"row 1: .*cannot show {cause}"):
        labels(model, [*chat, ANSWER], template_args=switches)


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (USER | {"content": [{"type": "document", "source": "x"}]}, "part of type 'document'"),
        (calling("{'port': 1}"), "arguments of the call to tide.*double quotes"),
        (calling("[1]"), "must be an object"),
        (ANSWER | {"content": None}, "needs a 'role' and 'content'"),
    ],
)
def test_a_bad_message_is_named(message, cause):
    with pytest.raises(ValueError, match=cause):
        prompt_of(templates.model("qwen2_5"), [USER, message])


def test_tools_are_refused_where_no_template_is_used():
    model = templates.model("qwen2_5")
    for prompt, chat in ("Hi", False), ([5, 6], None):
        with pytest.raises(ValueError, match="tools in template_args"):
            boostr.generate(model, prompt, chat=chat, template_args={"tools": TOOLS})
    with pytest.raises(boostr.DataError, match="cannot show the tools"):
        labels(model, {"text": "Hi"}, template_args={"tools": TOOLS})


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "qwen3"])
def test_a_result_that_is_an_object_is_shown_as_json(name):
    model = templates.model(name)
    prompt = prompt_of(model, [USER, calling(), RESULT | {"content": {"high": True}}])
    assert '{"high": true}' in model.tokenizer.decode(prompt)


ROUNDS = st.sampled_from(
    [
        [USER, ANSWER],
        [USER, THOUGHT],
        [USER, ANSWER | {"weight": 0}],
        [USER, calling(), RESULT, ANSWER],
    ]
)


@pytest.mark.parametrize("name", ["qwen3", "glm4_7", "deepseekv4_1_flash_1017"])
@given(st.lists(ROUNDS, min_size=3, max_size=6))
def test_a_long_conversation_gives_what_each_answer_gives_alone(name, rounds):
    model, chat = templates.model(name), [SYSTEM, *(m for r in rounds for m in r), USER, ANSWER]
    turns = [at for at, m in enumerate(chat) if m["role"] == "assistant" and "weight" not in m]
    alone = [learnt(model, {"prompt": chat[:at], "completion": chat[at]})[0] for at in turns]
    assert learnt(model, chat) == alone


def test_a_template_that_numbers_turns_is_given_the_whole_history():
    model = tiny.talker(
        template=tiny.TEMPLATE.replace("{{ m.content }}", "{{ m.content }}{{ loop.index }}")
    )
    assert labels(model, [USER, ANSWER] * 8, max_length=512) == [
        f"High.{n}</s>" for n in range(2, 17, 2)
    ]


@pytest.mark.parametrize("name", ["smollm2", "qwen2_5"])
def test_rendering_takes_linear_time(name, monkeypatch):
    def counting(*arguments):
        sizes[-1] += len(text := render(*arguments))
        return text

    model, render, sizes = templates.model(name), template_module._render, []
    round_ = [USER, ANSWER] if name == "smollm2" else [calling(), RESULT]
    monkeypatch.setattr(template_module, "_render", counting)
    for turns in 40, 400:
        sizes.append(0)
        [example] = templates.examples(model, [[USER, *round_ * turns]], max_length=1 << 19)
        assert model.tokenizer.decode(example.ids[example.labels >= 0]).count("<|im_end|>") == turns
    assert sizes[1] < 11 * sizes[0]


@pytest.mark.filterwarnings("ignore:.*cut short")
@pytest.mark.parametrize("chat", [None, False])
def test_text_far_past_max_length_is_never_tokenised(chat, monkeypatch):
    def counting(text, **options):
        read.append(len(text))
        return encode(text, **options)

    model, read = tiny.talker(), []
    encode, short = model.tokenizer.encode, {"prompt": "Hi", "completion": "word " * 100}
    monkeypatch.setattr(model.tokenizer, "encode", counting)
    long = short | {"completion": "word " * 1_000_000}
    assert learnt(model, long, max_length=256, chat=chat) == learnt(
        model, short, max_length=256, chat=chat
    )
    assert sum(read) < 200_000


@pytest.mark.parametrize("name", ["qwen2_5", "gemma4", "gptoss", "glm4moe"])
def test_generation_stops_after_a_tool_call_even_if_no_config_lists_its_end_token(name):
    model = templates.model(name)
    model.generation_config = {}
    ids = templates.examples(model, [[USER, calling()]])[0].labels
    script = [*ids[ids >= 0].tolist(), 70]

    def follow(read, scores):
        return scores.index_fill(1, read.new_tensor(script.pop(0)), 1e4)

    done = boostr.generate(model, [USER], logits_processor=follow)
    assert (done.finish_reason, script) == ("stop", [70])


def test_results_follow_the_order_of_their_calls():
    model, asked = templates.model("qwen2_5"), [USER, calling(count=2)]
    results = [RESULT, RESULT | {"tool_call_id": "call_2", "content": "5 m"}]
    assert prompt_of(model, asked + results[::-1]) == prompt_of(model, asked + results)


def test_hermes_rows_show_their_tools_and_tags_once():
    model = templates.model("qwen2_5")
    system = SYSTEM | {"content": f"Call these: <tools>{json.dumps(TOOLS)}</tools>"}
    tagged = RESULT | {"content": "<tool_response>\n4 m\n</tool_response>"}
    row = {"messages": [system, USER, calling(), tagged, ANSWER], "tools": json.dumps(TOOLS)}
    assert learnt(model, row) == learnt(model, [system, USER, calling(), RESULT, ANSWER])


def test_other_clients_names_for_calls_and_reasoning():
    model, call = templates.model("qwen3"), calling() | {"reasoning": "Moon"}
    details = [{"type": "reasoning.encrypted", "data": "x"}, {"type": "t", "text": "Moon"}]
    other = {"role": "assistant", "toolCalls": call["tool_calls"], "reasoning_details": details}
    assert labels(model, [USER, other]) == labels(model, [USER, call])


def test_a_field_that_the_template_reads_is_kept():
    source = "{% for m in messages %}{{ m.content }}{{ m.function_calls }}<|end|>{% endfor %}"
    chat = [USER, ANSWER | {"function_calls": "tide()"}]
    assert labels(templates.model("own", source), chat)[0].strip() == "High.tide()<|end|>"
