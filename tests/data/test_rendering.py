"""The chat templates' sandbox against transformers', which says what a template means."""

import dataclasses
import enum

import numpy as np
import pytest
from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

import templates
from boostr.data.rendering import render

TOOL = {
    "name": "tide",
    "description": "<H\u00f6he>",
    "parameters": {"properties": {}, "type": "object"},
}
CALL = {
    "type": "function",
    "id": "a" * 9,
    "function": {"name": "tide", "arguments": {"b": 1, "a": 2}},
}
CHAT = [
    {"role": "user", "content": "When?"},
    {"role": "assistant", "content": "", "reasoning": "Moon", "tool_calls": [CALL]},
    {"role": "tool", "content": "Six", "name": "tide", "tool_call_id": "a" * 9},
    {"role": "assistant", "content": "At six. "},
]


def outcome(run):
    try:
        return run()
    except (TemplateError, TypeError, ValueError) as error:
        return type(error)


def both(source, messages=CHAT[:1], **variables):
    theirs = outcome(lambda: render_jinja_template([messages], chat_template=source, **variables))
    ours = outcome(lambda: render(source, messages, dict(variables)))
    assert ours == (theirs[0][0] if isinstance(theirs, tuple) else theirs)
    return ours


@pytest.mark.parametrize("name", [*templates.NAMES, "qwen3_training"])
def test_real_templates_render_as_in_transformers(name):
    source = (templates.FOLDER / f"{name}.jinja").read_text()
    common = dict(bos_token="<s>", eos_token="</s>", add_generation_prompt=True)
    both(source, **common)
    both(source, CHAT, tools=[{"type": "function", "function": TOOL}], **common)


@pytest.mark.parametrize(
    ("source", "want"),
    [
        ("{% set a = 1 %}{% generation %}{% set a = 2 %}{{ a }}{% endgeneration %}{{ a }}", "21"),
        ("{% for i in range(5) %}{{ i }}{% if i %}{% break %}{% endif %}{% endfor %}", "01"),
        ("{{ dict(b='<\u00e9>', a=none) | tojson }}", '{"b": "<\u00e9>", "a": null}'),
        ("{{ dict.fromkeys('ab', 1) | tojson(separators=(',', ':')) }}", '{"a":1,"b":1}'),
        ("{% set n = namespace(self=1) %}{% set n.self = n.self + 1 %}{{ n.self }}", "2"),
        ("{{ tools is none }} {{ strftime_now('%%') }}", "True %"),
        ("{{ raise_exception('no') }}", TemplateError),
    ],
)
def test_the_features_that_templates_rely_on(source, want):
    assert both(source) == want


def test_a_template_sees_only_plain_data():
    point, kind = dataclasses.make_dataclass("Point", ["x"]), enum.StrEnum("Kind", "big")
    values = [np.zeros(2), np.bool_(False), np.int64(3), point((1,)), kind.big]
    want = "['<ndarray>', False, 3, {'x': (1,)}, 'big']"
    assert both("{{ values }}", values=values) == want


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.pop() }}",
        "{{ dict.clear(messages[0]) }}",
        "{{ raise_exception.__globals__.keys() }}",
        "{{ dict.fromkeys.__globals__.keys() }}",
        "{{ namespace(__html__=1) }}",
        "{% set n = namespace() %}{% set n._a = 1 %}",
    ],
)
def test_a_template_cannot_reach_past_its_data(source):
    assert issubclass(both(source), TemplateError)
