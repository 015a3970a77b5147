"""Replies in each family's chat format: reading them, going on from them, and learning them."""

import itertools
import json
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import boostr
import templates
import tiny
from boostr.generation import options as options_module
from boostr.generation.conversation import Conversation
from chat_formats import DEEPSEEK, FORMATS, GEMMA, HARMONY, LFM, MISTRAL, OLMO, QWEN, WORDS, Format

USER = {"role": "user", "content": "Tide?"}
ANSWER = {"role": "assistant", "content": "High."}
THOUGHT = ANSWER | {"reasoning": "Moon"}
RESULT = {"role": "tool", "content": "4 m"}
SCHEMA = {"type": "object", "properties": {"port": {"type": "string", "description": "A port"}}}
FUNCTION = {"name": "tide", "description": "Tides", "parameters": SCHEMA}
TOOLS = {"tools": [{"type": "function", "function": FUNCTION}]}


def every(reply="answer"):
    chosen = {name: form for name, form in FORMATS.items() if getattr(form, reply)}
    return pytest.mark.parametrize("form", chosen.values(), ids=chosen)


def calling(form):
    call = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Brest"}}}
    thought = {"reasoning": "Moon"} if form.thought else {}
    return {"role": "assistant", "content": "", "tool_calls": [call]} | thought


def replied(form, reply, prompt="Tide?", **options):
    """The text, reasoning and finish reason, which must be the same from every function."""
    model = form.model()
    done = boostr.generate(model, prompt, **form.saying(reply, **options))
    [batched] = boostr.generate_batch(model, [prompt], **form.saying(reply, **options))
    assert (batched.text, batched.reasoning) == (done.text, done.reasoning)
    assert "".join(boostr.stream(model, prompt, **form.saying(reply, **options))) == done.text
    return done.text, done.reasoning, done.finish_reason


def prompt_of(form, messages, **arguments):
    options = form.saying("x", max_new_tokens=0, template_args=arguments)
    return boostr.generate(form.model(), messages, **options).prompt_tokens


@every()
def test_a_prompt_is_that_of_transformers(form):
    chat = [{"role": "system", "content": "Be brief."}, USER, ANSWER, USER]
    arguments = dict(form.switches, reasoning_effort="low")
    want = form.model().tokenizer.apply_chat_template(chat, add_generation_prompt=True, **arguments)
    assert prompt_of(form, chat, **arguments) == want["input_ids"]


@every()
def test_a_quoted_marker_stays_text(form):
    tokenizer = form.model().tokenizer
    written = [tag for tag in form.added.split() if tag in tokenizer.chat_template]
    quoted = " ".join(["Are", *form.special.split(), *written, "tokens?"])
    plain, quoting = prompt_of(form, [USER]), prompt_of(form, [USER | {"content": quoted}])
    assert [t for t in quoting if t > 255] == [t for t in plain if t > 255]
    assert quoted in tokenizer.decode(quoting)


def test_a_result_sent_as_a_users_message_keeps_its_tags():
    chat = [USER, calling(QWEN), USER | {"content": "<tool_response>\n4 m\n</tool_response>"}]
    assert prompt_of(QWEN, chat) == prompt_of(QWEN, [*chat[:2], RESULT])


def test_enable_thinking_sets_deepseeks_switch():
    form = DEEPSEEK.but(switches=())
    on = prompt_of(form, [USER], enable_thinking=True)
    assert on == prompt_of(form, [USER], thinking=True) != prompt_of(form, [USER])


@every()
def test_an_answer_has_no_markers(form):
    text, reasoning, reason = replied(form, form.answer + "more")
    assert (text, reason) == ("High.", "stop") and not reasoning


@every()
def test_an_answer_ends_without_a_generation_config(form):
    model = form.model()
    model.generation_config = {}
    for reply in filter(None, (form.thought or form.answer, form.call)):
        assert boostr.generate(model, "Tide?", **form.saying(reply)).tokens == form.ids(reply)[:-1]


@every("thought")
def test_reasoning_is_kept_apart_wherever_the_reply_is_cut(form):
    assert replied(form, form.thought + "more") == ("High.", "Moon", "stop")
    model = form.model()
    for length in range(1, len(form.ids(form.thought))):
        done = boostr.generate(model, "Tide?", **form.saying(form.thought, max_new_tokens=length))
        assert "High.".startswith(done.text) and "Moon".startswith((done.reasoning or "")[:4])
        assert (done.reasoning or "")[4:] in ("", "\n<")  # a lone "<" may be text
    assert (done.text, done.finish_reason) == ("High.", "length")


@every("call")
def test_a_call_is_whole(form):
    text, reasoning, reason = replied(form, form.call + "more", template_args=TOOLS)
    assert (text, reasoning, reason) == (form.shown_call, "Moon" if form.thought else None, "stop")


@pytest.mark.parametrize(
    ("reply", "text", "reasoning"),
    [
        (
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>commentary "
            "to=functions.tide <|constrain|>json<|message|>{}<|call|>",
            "Wait.\n\nto=functions.tide {}",
            None,
        ),
        ("<|channel|>analysis to=python code<|message|>1+1<|call|>", "to=python 1+1", None),
        (
            "<|channel|>analysis<|message|>A<|end|><|start|>assistant<|channel|>analysis<|message|>"
            "B<|end|><|start|>assistant<|channel|>final <|constrain|>json<|message|>[]<|return|>",
            "[]",
            "A\n\nB",
        ),
        ("No header.<|return|>", "No header.", None),
    ],
)
def test_harmonys_other_messages(reply, text, reasoning):
    assert replied(HARMONY, reply) == (text, reasoning, "stop")


def test_a_call_is_whole_even_if_the_template_never_writes_one():
    reply = f"{LFM.shown_call}<|im_end|>"
    assert replied(LFM.but(source="lfm2"), reply) == (LFM.shown_call, None, "stop")


def test_tags_are_found_in_a_template_whatever_their_names():
    form = MISTRAL.but(source=MISTRAL.source.replace("THINK]", "MUSE]"), added="[MUSE] [/MUSE]")
    assert replied(form, "[MUSE]Moon[/MUSE]High.</s>") == ("High.", "Moon", "stop")


@settings(max_examples=15)
@given(st.lists(st.sampled_from(["<think>", "</think>", "<", "</th", " ", "\n", "a", "é"])))
def test_an_answer_may_quote_the_tags(parts):
    form, text = FORMATS["OLMo 3 Think"], "".join(["Say ", *parts[:6]])
    assert replied(form, f"Moon</think>{text}<|im_end|>") == (text, "Moon", "stop")


def test_a_prompt_may_be_ids_or_raw_text_or_end_within_a_thought():
    ids = prompt_of(QWEN, [USER])
    assert replied(QWEN, QWEN.thought, ids + QWEN.ids("The ")) == ("High.", "Moon", "stop")
    assert replied(QWEN, QWEN.thought, "<think>", chat=False)[:2] == (
        "Moon\n</think>\n\nHigh.",
        None,
    )
    begun = prompt_of(HARMONY, [USER]) + HARMONY.ids("<|channel|>final<|message|>It is")
    assert replied(HARMONY, " high.<|return|>", begun) == (" high.", None, "stop")


@pytest.mark.parametrize(
    ("form", "stop", "text"),
    [
        (QWEN, ["o", "g"], "Hi"),
        (QWEN, "</think>", ""),
        (HARMONY, "n", "High."),
        (HARMONY, "<|end|>", ""),
    ],
)
def test_a_stop_string_ends_only_the_answer_unless_it_has_a_marker(form, stop, text):
    assert replied(form, form.thought, stop=stop) == (text, "Moon", "stop")


def test_reasoning_does_not_use_up_the_default_limit(monkeypatch):
    monkeypatch.setattr(options_module, "_DEFAULT_REASONING_TOKENS", 100)
    assert replied(QWEN, "M" * 260 + "</think>High.<|im_end|>") == ("High.", "M" * 260, "stop")
    done = boostr.generate(QWEN.model(), "Tide?", **QWEN.saying("M"))
    assert (len(done.tokens), done.finish_reason) == (356, "length")
    done = boostr.generate(QWEN.model(), "Tide?", **QWEN.saying("Moon</think>H"))
    assert (len(done.tokens), done.finish_reason) == (260, "length")


@every("thought")
def test_a_schema_constrains_the_answer_after_the_reasoning(form):
    reply, schema = form.thought.replace("High.", "[1]"), {"type": "array"}
    assert replied(form, reply, json_schema=schema) == ("[1]", "Moon", "stop")
    text, reasoning, _ = replied(form, form.thought, json_schema={"enum": [7]})
    assert (json.loads(text), reasoning) == (7, "Moon")


@pytest.mark.parametrize("form", [FORMATS["Qwen3"].but(switches=()), GEMMA.but(switches=())])
def test_a_schema_holds_at_once_if_thinking_is_not_asked_for(form):
    assert replied(form, form.thought, json_schema={"enum": [7]}) == ("7", None, "stop")


def test_a_schema_takes_harmony_to_its_final_channel():
    options = HARMONY.saying(HARMONY.call, json_schema={"enum": [7]})
    done = boostr.generate(HARMONY.model(), "Tide?", **options)
    assert done.tokens == HARMONY.ids(HARMONY.thought.replace("High.<|return|>", "7"))


def after_result(form, reply):
    """Gemma's prompt opens the thought itself, but only after a tool's result."""
    prompt = prompt_of(form, [USER, calling(form), RESULT], **TOOLS)
    opening = "<|channel>thought\n"
    is_opened = form.model().tokenizer.decode(prompt).endswith(opening)
    return reply.removeprefix(opening) if is_opened else reply


def assert_like_no_cache(form, turns, *, whole, family="llama", **arguments):
    """Each turn is a new message, the model's reply, and that reply as a message."""
    model, chat = form.model(family), []
    cache = model.new_cache(1, 4096)
    for new, reply, message in turns:
        chat.append(new)
        options = dict(logprobs=True, template_args=arguments)
        want = boostr.generate(model, chat, **form.saying(reply, **options))
        prompt = chat if whole else [new]
        got = boostr.generate(model, prompt, cache=cache, **form.saying(reply, **options))
        assert cache.known_ids() == want.prompt_tokens + want.tokens
        assert (got.text, got.reasoning) == (want.text, want.reasoning)
        torch.testing.assert_close(got.logprobs, want.logprobs, atol=1e-4, rtol=0)
        chat.append(message)


@every()
@pytest.mark.parametrize("whole", [False, True])
def test_later_turns_from_a_cache_equal_those_without(form, whole):
    turn = (USER, form.thought, THOUGHT) if form.thought else (USER, form.answer, ANSWER)
    assert_like_no_cache(form, [turn] * 3, whole=whole)


@every("call")
@pytest.mark.parametrize("whole", [False, True])
def test_a_tools_result_from_a_cache_equals_one_without(form, whole):
    call, answer = (form.call, calling(form)), (form.answer, ANSWER)
    if form.thought:
        answer = form.thought, THOUGHT
    call_again, answer = ((after_result(form, reply), m) for reply, m in (call, answer))
    turns = [(USER, *call), (RESULT, *call_again), (RESULT, *answer), (USER, *call)]
    assert_like_no_cache(form, turns, whole=whole, **TOOLS)


@pytest.mark.parametrize("whole", [False, True])
def test_template_arguments_carry_over_until_they_are_overridden(whole):
    model, chat = HARMONY.model(), []
    cache = model.new_cache(1, 2048)
    for given_, effort in ("high", "high"), (None, "high"), ("low", "low"), (None, "low"):
        chat.append(USER)
        options = HARMONY.saying(HARMONY.answer, template_args={"reasoning_effort": given_})
        done = boostr.generate(model, chat if whole else [USER], cache=cache, **options)
        assert done.prompt_tokens == prompt_of(HARMONY, chat, reasoning_effort=effort)
        chat.append(ANSWER)


def test_raw_text_and_a_reset_cache_inherit_no_arguments():
    model = QWEN.model()
    cache = model.new_cache(1, 2048)
    boostr.generate(model, "Tide?", cache=cache, max_new_tokens=1, template_args=TOOLS)
    done = boostr.generate(model, "So", cache=cache.fork(), chat=False, max_new_tokens=1)
    assert done.prompt_tokens == QWEN.ids("So")
    cache.reset()
    done = boostr.generate(model, "Tide?", cache=cache, max_new_tokens=1)
    assert done.prompt_tokens == prompt_of(QWEN, [USER])


def test_a_header_that_the_model_wrote_is_not_doubled():
    form, model = OLMO, OLMO.model()
    cache, reply = model.new_cache(1, 2048), f"<|im_start|>assistant\n{form.answer}"
    options = form.saying(reply, template_args={"add_generation_prompt": False})
    boostr.generate(model, "Tide?", cache=cache, **options)
    boostr.generate(model, "Tide?", cache=cache, max_new_tokens=0)
    assert cache.known_ids() == prompt_of(form, [USER, ANSWER, USER])


def second_prompts(form, reply):
    """The prompt after a reply of these ids, from a cache and in a `Conversation`."""

    def follow(read, scores):
        seen.append(read[0].tolist())
        return scores.index_fill(1, torch.tensor([next(script)]), 1e4)

    model, seen, script = form.model(), [], itertools.cycle(reply)
    cache, chat = model.new_cache(1, 2048), Conversation(model, logits_processor=follow)
    for question in "Tide?", "Why?":
        boostr.generate(model, question, cache=cache, logits_processor=follow)
        list(chat.say(question))
    return seen[2 * len(reply) :: len(reply)]


def test_a_marker_that_the_model_spelled_stays_text():
    spelled = [token for letter in "Use </s> or [TOOL_CALLS]" for token in MISTRAL.ids(letter)]
    reply = spelled + MISTRAL.ids("</s>")
    want = MISTRAL.ids("<bos>[INST]Tide?[/INST]") + reply + MISTRAL.ids("[INST]Why?[/INST]")
    assert second_prompts(MISTRAL, reply) == [want] * 2


def test_a_chat_goes_on_after_an_empty_answer_that_its_template_refuses():
    check = "{% for m in messages if not m.content %}{{ raise_exception('empty') }}{% endfor %}"
    form = MISTRAL.but(source=check + MISTRAL.source)
    want = form.ids("<bos>[INST]Tide?[/INST]</s>[INST]Why?[/INST]")
    assert second_prompts(form, form.ids("</s>")) == [want] * 2
    assert prompt_of(form, [USER, ANSWER | {"content": ""}, USER | {"content": "Why?"}]) == want


@pytest.mark.parametrize(
    ("form", "tag"),
    [
        (MISTRAL, "[THINK]"),
        (Format("{# </think> #}" + WORDS, "</s>", "", "</s>", " High.</s>"), "<think>"),
    ],
)
def test_a_users_tag_opens_no_reasoning(form, tag):
    assert replied(form, form.answer, f"Explain:\n{tag}") == ("High.", None, "stop")


@pytest.mark.parametrize("source", [MISTRAL.source, "{# [/THINK] #}" + tiny.TEMPLATE])
@pytest.mark.parametrize("text", ["Write [THINK]y[/THINK] first.", "End with [/THINK] there."])
def test_an_answer_that_quotes_its_tags_is_learnt_as_it_is(source, text):
    assert_learnt(MISTRAL.but(source=source), [USER, ANSWER | {"content": text}], [f"{text}</s>"])


def test_a_cache_keeps_its_tools_and_survives_a_refused_or_unread_turn():
    model = QWEN.model()
    cache = model.new_cache(1, 2048)
    boostr.generate(model, "Tide?", cache=cache, **QWEN.saying(QWEN.thought, template_args=TOOLS))
    held = cache.known_ids()
    with pytest.raises(ValueError, match="no room"):
        boostr.generate(model, "Why? " * 500, cache=cache)
    with pytest.raises(ValueError, match="repeats a history"):
        boostr.generate(model, [ANSWER, USER], cache=cache)
    boostr.stream(model, "Why?", cache=cache)
    assert cache.known_ids() == held
    done = boostr.generate(model, "Tide?", cache=cache.fork(), max_new_tokens=1)
    assert done.prompt_tokens == prompt_of(QWEN, [USER, THOUGHT, USER], **TOOLS)


@every("thought")
def test_a_chat_keeps_reasoning_out_of_its_answers(form):
    chat = Conversation(form.model(), **form.saying(form.thought))
    pieces = list(chat.say("Tide?"))
    assert ["".join(part).strip() for part in zip(*pieces, strict=True)] == ["Moon", "High."]
    assert prompt_of(form, [*chat.messages, USER]) == prompt_of(form, [USER, THOUGHT, USER])


def assert_learnt(form, chat, replies, **arguments):
    got = templates.learnt(form.model(), chat, template_args=dict(form.switches, **arguments))
    turns = [at for at, message in enumerate(chat) if message["role"] == "assistant"]
    assert [text for _, text in got] == replies
    assert [prompt for prompt, _ in got] == [
        prompt_of(form, chat[:at], **arguments) for at in turns
    ]


@every()
def test_each_answer_is_learnt_as_the_model_writes_it(form):
    assert_learnt(form, [USER, ANSWER] * 2, [form.answer] * 2)


@every("thought")
@pytest.mark.parametrize("inline", [False, True])
def test_reasoning_is_learnt_as_the_model_writes_it(form, inline):
    thought = ANSWER | {"content": "<think>\nMoon\n</think>\n\nHigh."} if inline else THOUGHT
    assert_learnt(
        form,
        [USER, thought, USER, ANSWER, USER, thought],
        [form.thought, form.answer, form.thought],
    )


@every("call")
def test_a_call_is_learnt_as_the_model_writes_it(form):
    after, last = (form.thought, THOUGHT) if form.thought else (form.answer, ANSWER)
    chat = [USER, calling(form), RESULT, last, USER, calling(form)]
    assert_learnt(form, chat, [form.call, after_result(form, after), form.call], **TOOLS)


def test_gemma_names_each_result_after_its_own_call():
    calls = [{"name": name, "arguments": {}} for name in ("tide", "wind")]
    chat = [USER, {"role": "assistant", "tool_calls": calls}, RESULT | {"name": "wind"}, RESULT]
    prompt = GEMMA.model().tokenizer.decode(prompt_of(GEMMA, chat))
    assert re.findall(r"response:(\w+)", prompt) == ["wind", "tide"]


def test_text_stays_before_gemmas_call_or_is_refused():
    call = calling(GEMMA) | {"content": "Wait."}
    replies = [GEMMA.call.replace("<channel|>", "<channel|>Wait."), "Moon\n<channel|>High.<turn|>"]
    assert_learnt(GEMMA, [USER, call, RESULT, THOUGHT], replies)
    turns = [(USER, replies[0], call), (RESULT, replies[1], THOUGHT)]
    assert_like_no_cache(GEMMA, turns, whole=False)
    with pytest.raises(ValueError, match="cannot show text beside a tool call"):
        prompt_of(GEMMA.but(source="gemma4"), [USER, call, RESULT])


def test_gemmas_own_thought_in_the_content_is_learnt():
    inline = ANSWER | {"content": GEMMA.thought.removesuffix("<turn|>")}
    assert_learnt(GEMMA, [USER, inline], [GEMMA.thought])


@every("thought")
@pytest.mark.parametrize("constraint", [{}, {"choices": ["High."]}])
def test_reasoning_is_closed_at_its_budget(form, constraint):
    model, endless = form.model(), form.thought.partition("Moon")[0] + "Moon" * 20
    options = form.saying(endless, max_new_tokens=90, reasoning_budget=12, **constraint)
    done = boostr.generate(model, "Tide?", **options)
    assert 10 <= len(done.reasoning) <= 12 and ("Moon" * 3).startswith(done.reasoning)
    assert done.text == "High." if constraint else "Moon" in done.text
    assert replied(form, form.thought, reasoning_budget=30) == ("High.", "Moon", "stop")


def test_gpt_oss_may_call_after_its_budget_but_not_reason_again():
    opening = "<|channel|>analysis<|message|>"
    closed = f"{opening}M<|end|><|start|>assistant"
    options = dict(reasoning_budget=2, **TOOLS)
    script = closed + HARMONY.call.partition("assistant")[2]
    done = boostr.generate(HARMONY.model(), "Tide?", **HARMONY.saying(script, **options))
    assert (done.reasoning, done.finish_reason) == ("M", "tool_calls")
    script = closed + opening + "M" * 60
    text, reasoning, _ = replied(HARMONY, script, max_new_tokens=80, **options)
    assert reasoning == "M" and set(text) == {"M"}
