"""Tool calls in each family's syntax: reading them, forcing them, and going on from them."""

import functools
import json

import jsonschema
import pydantic
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import boostr
from boostr.data.template import ChatTemplate
from boostr.generation.options import resolve
from boostr.generation.reply import read
from boostr.generation.tools import parsing
from boostr.generation.tools.syntax import message_of, written
from chat_formats import DEEPSEEK, FORMATS, GEMMA, HARMONY, MISTRAL, OLMO, QWEN, WORDS, Format

USER = {"role": "user", "content": "Tide?"}
PROPERTIES = {
    "port": {"type": "string"},
    "days": {"type": "integer"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "more": {"type": "object"},
}
TIDE = {"name": "tide", "description": "Tides", "parameters": {"type": "object"}}
TIDE["parameters"] |= {"properties": PROPERTIES, "required": ["port"]}
CLOCK = {"name": "tide_clock", "description": "Time"}
CLOCK["parameters"] = {"type": "object", "properties": {}}
TOOLS = [TIDE, CLOCK]
BREST = ("tide", {"port": "Brest"})

QWEN3 = FORMATS["Qwen3"]
LLAMA = Format(
    "llama3_1",
    "<|eot_id|> <|eom_id|> <|start_header_id|> <|end_header_id|> <|python_tag|>",
    "",
    "<|eot_id|> <|eom_id|>",
    "High.<|eot_id|>",
    call='{"name": "tide", "parameters": {"port": "Brest"}}<|eot_id|>',
)
_EACH = (
    "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[ARGS]"
    "{{ c.function.arguments | tojson }}{% endfor %}"
)
_LISTED = (
    "{% for c in m.tool_calls %}{{ '[TOOL_CALLS][' if loop.first else ', ' }}"
    '{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}{{ "]" if loop.last }}{% endfor %}'
)
OLD_MISTRAL = MISTRAL.but(
    source=MISTRAL.source.replace(_EACH, _LISTED).replace("'[THINK]%s[/THINK]' % p.thinking", "''"),
    thought="",
    call='[TOOL_CALLS][{"name": "tide", "arguments": {"port": "Brest"}, "id": "abcdefghi"}]</s>',
)
CALLING = {name: form for name, form in FORMATS.items() if form.call} | {
    "Llama 3": LLAMA,
    "Mistral Nemo": OLD_MISTRAL,
}
del CALLING["Gemma 4, not thinking"], CALLING["Gemma 4, an early template"]
every = pytest.mark.parametrize("form", CALLING.values(), ids=CALLING)


def calls_in(message):
    return [(c["function"]["name"], c["function"]["arguments"]) for c in message["tool_calls"]]


@functools.cache
def setting(form):
    """The options and the prompt of a turn, for reading replies without a model."""
    model = form.model()
    options = resolve(model, dict(tools=TOOLS, template_args=dict(form.switches)))
    return options, ChatTemplate(model.tokenizer, options.template_args).prompt_ids([USER])


def parsed(form, reply, cut=False):
    options, prompt = setting(form)
    ids = form.ids(reply) if isinstance(reply, str) else reply
    ids = [token for token in ids if token not in options.end_tokens.all]
    done = read(options.reply_format, prompt, ids, tools=options.toolset, cut=cut)
    return done.text, [(call.name, call.arguments) for call in done.calls]


def spoken(form, calls, content=""):
    """What the template would have the model write for these calls."""
    options, prompt = setting(form)
    template = options.reply_format.template
    text = written(template, message_of(calls, content), options.end_tokens.all)
    return "</think>" * template.tokenizer.decode(prompt).rstrip().endswith("<think>") + text


@every
def test_a_call_is_parsed_streamed_and_rendered_again_as_it_was_written(form):
    model, say = form.model(), functools.partial(form.saying, form.call, tools=TOOLS)
    done = boostr.generate(model, [USER], **say())
    thought = "Moon" if form.thought else None
    assert (done.text, done.reasoning, done.finish_reason) == ("", thought, "tool_calls")
    assert calls_in(done.message) == [BREST]

    deltas = list(boostr.stream(model, [USER], parts=True, **say()))
    assert [call.as_dict() for d in deltas for call in d.tool_calls] == done.message["tool_calls"]
    assert "".join(d.reasoning_content for d in deltas) == (thought or "")
    assert not any(d.content for d in deltas) and deltas[-1].finish_reason == "tool_calls"

    result = {"role": "tool", "tool_call_id": done.message["tool_calls"][0]["id"], "content": "4"}
    after = boostr.generate(model, [USER, done.message, result], **say(max_new_tokens=0))
    sent = done.prompt_tokens + done.tokens
    assert after.prompt_tokens[: len(sent)] == sent


_TEXT = st.lists(st.sampled_from([*"a1 \né,:{}[]<>=()", "null", "</parameter>"])).map("".join)
_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from([0.5, "x, y}", ""]),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["k", "key_2"]), inner),
    max_leaves=4,
)
_ARGUMENTS = st.fixed_dictionaries(
    {"port": _TEXT},
    optional={
        "days": st.integers(),
        "note": st.none(),
        "more": st.fixed_dictionaries({"a": _JSON}),
    },
)
_SOME = st.lists(st.tuples(st.just("tide"), _ARGUMENTS) | st.just(("tide_clock", {})), min_size=1)


@every
@settings(max_examples=10)
@given(_SOME)
def test_whatever_the_template_writes_is_read_back(form, calls):
    calls = calls[: 3 if setting(form)[0].toolset.many else 1]
    assert parsed(form, spoken(form, calls)) == ("", calls)


@every
@settings(max_examples=25)
@given(st.data())
def test_the_pieces_in_which_a_reply_arrives_do_not_matter(form, data):
    tools = setting(form)[0].toolset
    call = "to=functions.tide {}" if form is HARMONY else spoken(form, [BREST])
    call = "\udfff" * (form is HARMONY) + call.removeprefix("</think>")
    parts = [call, call[: len(call) // 2], call[:4], call[-3:], " ", "\n", "So", "<", "{", "]"]
    text = "".join(data.draw(st.lists(st.sampled_from(parts), max_size=6)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8)))

    def outcome(pieces):
        reader = tools.reader()
        out = [part for piece in pieces for part in reader.add(piece)] + reader.add("", last=True)
        return "".join(p for p in out if isinstance(p, str)), [p[:2] for p in out if p[:0] == ()]

    whole = outcome([text])
    assert outcome(text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)) == whole
    assert whole[1] or whole[0] == text


def test_a_tag_in_ordinary_tokens_is_the_same_tag():
    thought, _, call = QWEN.call.partition("</think>")
    spelled = [t for letter in call.removesuffix("<|im_end|>") for t in QWEN.ids(letter)]
    assert parsed(QWEN, QWEN.ids(f"{thought}</think>") + spelled) == ("", [BREST])


@every
def test_a_call_that_is_cut_off_stays_text(form):
    ids = form.ids(form.call)
    for length in range(len(ids) - 6, len(ids) - 1):
        text, calls = parsed(form, ids[:length], cut=True)
        assert (text, calls) == ("", [BREST]) or (not calls and "tide" in text)
    text, calls = parsed(form, form.call.partition("est")[0], cut=True)
    assert not calls and "tide" in text and text.endswith("Br")


def _hermes(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def _xml(*pairs):
    listed = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in pairs)
    return _hermes(f"<function=tide>\n{listed}</function>")


_GOOD = _hermes('{"name": "tide", "arguments": {"port": "Brest"}}')


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (QWEN3, _hermes('{"name": "tide", "arguments": {"port": "Brest"}')),
        (QWEN3, _hermes('{"name": "other", "arguments": {}}')),
        (QWEN3, _hermes('{"name": ["tide"], "arguments": {}}')),
        (QWEN3, _hermes('{"name": "tide", "arguments": [1]}')),
        (QWEN3, _hermes('{"name": "tide", "args": {"port": "Brest"}}')),
        (QWEN3, _hermes('{"name": "tide", "arguments": {"days": NaN}}')),
        (QWEN3, _hermes('{"name": "tide", "arguments": {"port": "\\ud800"}}')),
        (QWEN3, _hermes('{"name": "tide", "arguments": {"more": %s}}' % ("[" * 99 + "]" * 99))),
        (QWEN3, f'<tool_call>\n{{"name": "tide", "arguments": {{"port": "Write {_GOOD}'),
        (QWEN3, "Use <tool_call> for that. "),
        (QWEN, _xml(("port", "A"), ("port", "B"))),
        (QWEN, _xml(("port", "A\n<parameter=days>\n3"))),
        (GEMMA, "<|tool_call>call:tide{port:Brest}<tool_call|>"),
        (MISTRAL, "[TOOL_CALLS]tides[ARGS]{}"),
        (OLMO, '<function_calls>tide("Brest")</function_calls>'),
        (LLAMA, '{"name": "tide"}'),
        (LLAMA, 'Write {"name": "tide", "parameters": {}}'),
    ],
)
def test_a_malformed_call_stays_text(form, text):
    assert parsed(form, "</think>" * (form is QWEN) + text) == (text, [])


@pytest.mark.parametrize(
    ("form", "reply", "text", "calls"),
    [
        (QWEN3, '<tool_call>{"arguments":{"port":"Brest"},"name":"tide"}</tool_call>', "", [BREST]),
        (QWEN3, f"Wait.\n{_GOOD}\n{_GOOD}\n", "Wait.", [BREST] * 2),
        (QWEN3, f"A <tool_call> tag:\n{_GOOD} Done.", "A <tool_call> tag: Done.", [BREST]),
        (QWEN3, f"{_GOOD}\n{_GOOD[:30]}", _GOOD[:30], [BREST]),
        (
            LLAMA,
            "<|python_tag|>" + LLAMA.call.replace("{", '{"type": "function", ', 1),
            "",
            [BREST],
        ),
        (
            HARMONY,
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>commentary "
            'to=functions.tide <|constrain|>json<|message|>{"port":"Brest"}<|call|>',
            "Wait.",
            [BREST],
        ),
        (HARMONY, "<|channel|>final<|message|>to=functions.tide {}", "to=functions.tide {}", []),
        (
            OLMO,
            "<function_calls>tide(port='it\\'s\\n', more={'a': [True, None]})</function_calls>",
            "",
            [("tide", {"port": "it's\n", "more": {"a": [True, None]}})],
        ),
        (
            QWEN,
            "</think>" + _xml(("port", " 12\n"), ("days", 12), ("note", 1), ("more", "{'a': 1}")),
            "",
            [("tide", {"port": " 12\n", "days": 12, "note": "1", "more": {"a": 1}})],
        ),
    ],
)
def test_variations_that_models_write(form, reply, text, calls):
    assert parsed(form, reply) == (text, calls)


def test_deepseeks_calls_are_read_if_its_template_shows_tools():
    form = DEEPSEEK.but(switches=())
    form = form.but(source="{{ tools | tojson if tools }}" + form.model().tokenizer.chat_template)
    assert parsed(form, spoken(form, [BREST] * 2)) == ("", [BREST] * 2)


def test_a_call_full_of_false_ends_is_read_in_linear_time(monkeypatch):
    lengths, parse = [], parsing.CallParser.parse
    counted = lambda self, text, lead: lengths.append(len(text)) or parse(self, text, lead)  # noqa: E731
    monkeypatch.setattr(parsing.CallParser, "parse", counted)
    text = "[TOOL_CALLS]tide[ARGS]" + json.dumps({"port": "}" * 20_000})
    [call] = setting(MISTRAL)[0].toolset.reader().add(text, last=True)
    assert len(call.arguments["port"]) == 20_000 and sum(lengths) < 40 * len(text)


class Place(pydantic.BaseModel, extra="forbid"):
    code: str = pydantic.Field(pattern="^[A-C]{2}$")
    inner: list["Place"] = pydantic.Field([], max_length=1)


class Trip(pydantic.BaseModel):
    place: Place
    name: str = pydantic.Field(max_length=3)
    days: int = pydantic.Field(3, ge=1, le=9)
    late: bool | None = None
    size: str | None = pydantic.Field(json_schema_extra={"enum": ["1", "xl", None]})


@every
def test_a_required_call_is_held_to_its_schema(form):
    schema = Trip.model_json_schema()
    tools = [CLOCK, {"name": "trip", "description": "A trip", "input_schema": schema}]
    reasoning = form.thought.partition("High")[0].removesuffix("<|channel|>final<|message|>")
    script, model = form.ids(reasoning), form.model()
    options = dict(tools=tools, template_args=dict(form.switches))
    start = len(boostr.generate(model, "Go", max_new_tokens=0, **options).prompt_tokens)

    def think_first(ids, scores):
        token = torch.tensor(script[ids.shape[1] - start :][:1], dtype=torch.long)
        return scores.index_fill(1, token, 1e4)

    options |= dict(logits_processor=think_first, tool_choice="trip", temperature=1, seed=0)
    for done in boostr.generate(model, "Go", n=2, max_new_tokens=600, **options):
        [(name, arguments)] = calls_in(done.message)
        assert (name, done.text, done.finish_reason) == ("trip", "", "tool_calls")
        assert done.reasoning == "Moon" or not form.thought
        jsonschema.validate(arguments, schema)


def said(form, reply, **options):
    done = boostr.generate(form.model(), [USER], **form.saying(reply, **{"tools": TOOLS} | options))
    return done.text, calls_in(done.message), done.finish_reason


PLAIN = QWEN3.but(switches=())
_TWO = f"{_GOOD}\n{_GOOD}<|im_end|>"


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({}, 2),
        ({"tool_choice": {"type": "any"}}, 2),
        ({"parallel_tool_calls": False}, 1),
        ({"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}, 1),
        ({"tool_choice": {"type": "function", "function": {"name": "tide"}}}, 1),
        ({"stop": "Brest"}, 2),
        ({"json_schema": {"enum": [7]}}, 2),
    ],
)
def test_how_many_calls_are_made(options, count):
    assert said(PLAIN, _TWO, **options) == ("", [BREST] * count, "tool_calls")


def test_no_call_is_made_if_none_is_allowed_or_the_text_has_stopped():
    text, calls, _ = said(PLAIN, _TWO, tool_choice="none")
    assert "<tool_call>" not in text and not calls
    assert said(PLAIN, f"So. {_TWO}", stop=". ") == ("So", [], "stop")
    assert said(PLAIN, _TWO, max_new_tokens=60)[1:] == ([BREST], "length")


@pytest.mark.parametrize("form", [LLAMA, HARMONY, OLD_MISTRAL])
def test_with_a_schema_the_reply_is_a_call_or_the_json(form):
    options = dict(json_schema={"type": "object", "required": ["next"]})
    reply = (form.thought or form.answer).replace("High.", '{"next": 1}')
    assert said(form, reply, **options) == ('{"next": 1}', [], "stop")
    assert said(form, form.call, **options) == ("", [BREST], "tool_calls")


def test_a_strict_tools_call_must_match_its_schema():
    reply = _hermes('{"name": "tide", "arguments": {"port": 1}}')
    assert said(PLAIN, f"{reply}<|im_end|>")[1] == [("tide", {"port": 1})]
    assert said(PLAIN, f"{reply}<|im_end|>", tools=[TIDE | {"strict": True}]) == (reply, [], "stop")


def test_a_pattern_that_would_backtrack_for_ever_is_harmless():
    arguments = {"a": "a" * 60}
    reply = _hermes(json.dumps({"name": "f", "arguments": arguments})) + "<|im_end|>"
    options = _taking(type="string", pattern="^((a+)+b|a+)$")
    assert said(PLAIN, reply, tool_choice="f", **options)[1] == [("f", arguments)]


@pytest.mark.parametrize("form", [QWEN, OLD_MISTRAL, HARMONY])
def test_a_cache_keeps_its_tools_and_its_parsed_calls(form):
    model, result = form.model(), {"role": "tool", "content": "4 m"}
    cache = model.new_cache(1, 4096)
    first = boostr.generate(model, [USER], cache=cache, **form.saying(form.call, tools=TOOLS))
    got = boostr.generate(model, [result], cache=cache, **form.saying(form.call))
    chat = [USER, first.message, result]
    want = boostr.generate(model, chat, **form.saying(form.call, tools=TOOLS))
    assert (got.prompt_tokens, got.message) == (want.prompt_tokens, want.message)


@pytest.mark.parametrize("form", [HARMONY, LLAMA])
def test_text_beside_a_call_can_be_sent_back_to_any_template(form):
    answer = message_of([BREST], "Wait.") | {"reasoning_content": form.thought and "Moon"}
    chat, model = [USER, answer, {"role": "tool", "content": "4 m"}], form.model()
    prompt = boostr.generate(model, chat, tools=TOOLS, max_new_tokens=0).prompt_tokens
    assert ("Moon\n\nWait." if form.thought else '"Brest"}}') in model.tokenizer.decode(prompt)


@every
def test_a_tool_needs_only_a_name(form):
    options = dict(tools=[{"name": "now"}], tool_choice="now")
    assert said(form, form.thought or form.answer, **options) == ("", [("now", {})], "tool_calls")


def test_a_python_function_is_a_tool():
    def tide(port: str):
        """Give the tide.

        Args:
            port: A port.
        """

    assert said(PLAIN, _TWO, tools=[tide], tool_choice="tide") == ("", [BREST], "tool_calls")


def _taking(**schema):
    return {"tools": [{"name": "f", "parameters": {"properties": {"a": schema}}}]}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": [TIDE, TIDE]}, "two tools have the name"),
        ({"tools": [{"type": "web_search"}]}, "must be a function"),
        ({"tools": [{"name": "a b"}]}, "must be a function"),
        ({"tools": [{"name": "f", "parameters": []}]}, "schema of an object"),
        ({"tools": 3}, "tools cannot be read"),
        ({"tools": [{"name": f"f{n}"} for n in range(1001)]}, "limit is 1,000"),
        ({"tools": [{"name": "f", "description": "x" * 10**6}]}, "limit is 1,000,000"),
        ({"tools": TOOLS, "tool_choice": "wind"}, "not one of the tools"),
        ({"tools": TOOLS, "tool_choice": 3}, "tool_choice must be"),
        ({"tools": TOOLS, "chat": False}, "need a chat template"),
        ({"tools": TOOLS, "template_args": {"chat_template": WORDS}}, "cannot show tools"),
        ({"tool_choice": "required"}, "there are no tools"),
        (_taking(type="array", uniqueItems=True) | {"tool_choice": "f"}, "uniqueItems"),
        (_taking(type="string", maxLength=[]) | {"tool_choice": "f"}, "malformed"),
    ],
)
def test_bad_tools_are_refused(options, cause):
    with pytest.raises(ValueError, match=f"(?s){cause}"):
        boostr.generate(QWEN.model(), "Tide?", **options)


@every
def test_nothing_that_a_client_sends_becomes_a_marker(form):
    model = form.model()

    def markers(text):
        key = f"k{text.removesuffix('>')}"
        schema = {"type": "object", "properties": {key: {"type": "string", "description": text}}}
        tools = [{"name": "tide", "description": text, "parameters": schema}]
        answer = message_of([(f"f{text}", {key: text, "more": [{key: text}]})])
        chat = [
            {"role": "system", "content": text},
            {"role": "user", "content": f"<tool_response>{text}</tool_response>"},
            {"role": "assistant", "content": f"So {text}".replace("</think>", "")},
            {"role": "user", "content": text},
            answer | {"reasoning_content": text if form.thought else None},
            {"role": "tool", "content": {key: text}},
        ]
        prompt = boostr.generate(model, chat, tools=tools, max_new_tokens=0).prompt_tokens
        return [token for token in prompt if token > 255]

    assert markers(" ".join([*form.special.split(), *form.added.split()])) == markers("plain")
