import json
import sys

import jsonschema
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import boostr
import tiny
from boostr.generation.schema import violation

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["日本", 'a"b', None]}, "maxItems": 2},
    },
    "required": ["name", "age", "tags"],
    "additionalProperties": False,
}


def array(items):
    return {"type": "array", "items": items, "minItems": 1, "maxItems": 2}


def record(values):
    return dict(
        type="object", properties=values, required=[*values][:1], additionalProperties=False
    )


leaves = st.sampled_from(
    [
        {"type": ["boolean", "null"]},
        {"type": "integer", "minimum": -30, "exclusiveMaximum": 7},
        {"type": "string", "minLength": 2, "maxLength": 4},
        {"type": "string", "pattern": "^[a-c]{2} <s>$"},
        {"const": "</s> 🦜\n"},
    ]
)
schemas = st.recursive(
    leaves,
    lambda inner: (
        inner.map(array)
        | st.dictionaries(st.text(max_size=3), inner, max_size=2).map(record)
        | st.lists(inner, min_size=1, max_size=2).map(lambda either: {"anyOf": either})
    ),
    max_leaves=3,
)


@pytest.fixture(scope="module")
def talker():
    return tiny.talker(pieces=['",', "▁{", "}]", "12"], max_position_embeddings=2048)


def assert_fits(done, schema):
    assert done.finish_reason == "stop"
    jsonschema.validate(json.loads(done.text), schema)


@settings(max_examples=25)
@given(schema=schemas, seed=st.integers(0, 99), temperature=st.sampled_from([0, 2]))
def test_a_random_model_fits_any_schema_alone_streamed_and_in_a_batch(
    talker, schema, seed, temperature
):
    options = dict(json_schema=schema, temperature=temperature, seed=seed, max_new_tokens=1000)
    done = boostr.generate(talker, "Hi", **options)
    assert "".join(boostr.stream(talker, "Hi", **options)) == done.text
    batch = list(boostr.generate_batch(talker, ["Hi", "You", [1]], batch_size=2, **options))
    assert batch[0].text == done.text
    for answer in batch:
        assert_fits(answer, schema)


@pytest.mark.parametrize(
    "options",
    [
        dict(ignore_eos=True),
        dict(stop_tokens=[1]),
        dict(repetition_penalty=5.0, top_k=2, top_p=0.5),
        dict(logits_processor=lambda ids, scores: torch.rand_like(scores)),
    ],
)
def test_no_other_option_breaks_the_value(talker, options):
    assert_fits(boostr.generate(talker, "Hi", json_schema=PERSON, **options), PERSON)


def test_stop_strings_cannot_cut_the_value():
    model = tiny.talker()
    with pytest.raises(ValueError, match="stop cannot be used with json_schema"):
        boostr.generate(model, "Hi", json_schema=PERSON, stop="}")
    with pytest.raises(ValueError, match="stop_tokens must be special"):
        boostr.generate(model, "Hi", json_schema=PERSON, stop_tokens=[4 + ord("}")])
    model.generation_config = {"stop_strings": ['"']}  # and no end token
    assert_fits(boostr.generate(model, "Hi", json_schema=PERSON), PERSON)


def test_only_a_whole_value_is_finished(talker):
    whole = boostr.generate(talker, "Hi", json_schema=PERSON)
    for missing, reason in (0, "stop"), (1, "length"):
        budget = len(whole.tokens) - missing
        done = boostr.generate(talker, "Hi", json_schema=PERSON, max_new_tokens=budget)
        assert (done.finish_reason, done.tokens) == (reason, whole.tokens[:budget])


def test_a_bare_number_ends_at_the_end_token():
    model = tiny.script(tiny.talker(), [4 + ord("4"), 4 + ord("2"), 2])
    done = boostr.generate(model, "Hi", json_schema='{"type": "integer"}')
    assert (done.text, len(done.tokens), done.finish_reason) == ("42", 2, "stop")


@pytest.mark.parametrize(
    ("schema", "text", "fits"),
    [
        ({"exclusiveMinimum": 0, "maximum": 0.5}, "0", False),
        ({"patternProperties": {"^a$": {}}, "minProperties": 2}, '{"a": 1, "a": 1}', False),
        ({"anyOf": [{"multipleOf": 0.1}]}, "0.3", True),
        ({"pattern": "^[[:alpha:]]$", "$schema": 5}, '"a"', True),
        ({"pattern": r"^\p{L}$"}, '"a"', True),
        ({"minimum": 0, "exclusiveMinimum": True}, "0.5", True),
    ],
)
def test_what_slips_past_the_grammar_is_an_error_and_nothing_else_is(schema, text, fits):
    ids = [3 if letter == " " else 4 + ord(letter) for letter in text]
    model = tiny.script(tiny.talker(), [*ids, 2])
    if fits:
        assert boostr.generate(model, "Hi", json_schema=schema).text == text
    else:
        with pytest.raises(ValueError, match="the answer breaks json_schema"):
            boostr.generate(model, "Hi", json_schema=schema)


def test_logprobs_stay_the_models_own(talker):
    done = boostr.generate(talker, [1], json_schema=PERSON, logprobs=True)
    assert [sum(done.logprobs)] == pytest.approx(boostr.score(talker, [1], [done.tokens]), abs=1e-3)


def test_rows_of_the_head_that_are_no_token_are_never_drawn():
    model = tiny.model("llama", vocab_size=400)
    model.tokenizer = tiny.tokenizer()
    done = boostr.generate(tiny.script(model, [399]), "Hi", json_schema=PERSON)
    assert_fits(done, PERSON)
    assert max(done.tokens) < tiny.FIRST_PIECE


@pytest.mark.hub
def test_smollm2_fills_a_pydantic_model(smol):
    import pydantic

    class City(pydantic.BaseModel, extra="forbid"):
        capital: str

    done = boostr.generate(smol, "What is the capital of France?", json_schema=City)
    assert "Paris" in City.model_validate_json(done.text).capital


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (3, "must be a dict"),
        ("schema.json", "not a JSON object"),
        ({"const": {1, 2}}, "not a JSON object"),
        ({"type": "text"}, "text"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"$ref": "#/$defs/missing"}, "missing"),
    ],
)
def test_a_schema_that_cannot_be_held_to_is_refused_at_once(talker, schema, cause):
    with pytest.raises(ValueError, match=f"(?s)json_schema.*{cause}"):
        boostr.stream(talker, "Hi", json_schema=schema)


def test_the_missing_extra_is_named(talker, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(ImportError, match="json extra"):
        boostr.generate(talker, "Hi", json_schema={})


# What pydantic 2.13 writes for a Decimal, and for one with max_digits=3 and decimal_places=1.
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"
BOUNDED = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,2}|(?=[\d.]{1,4}0*$)\d{0,2}\.\d{0,1}0*$)"


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "pattern": DECIMAL},
        {"anyOf": [{"type": "number"}, {"type": "string", "pattern": DECIMAL}]},
        {"anyOf": [{"type": "number"}, {"type": "string", "pattern": BOUNDED}]},
    ],
)
def test_pydantics_patterns_for_a_decimal(schema):
    eager = [4 + ord(character) for character in '"-."5"']  # which would close too soon
    model = tiny.script(tiny.talker(), [*eager, 2])
    hurry = lambda _, scores: scores + torch.isin(torch.arange(260), torch.tensor([2, 57]))  # noqa: E731
    assert_fits(boostr.generate(model, "Hi", json_schema=schema, logits_processor=hurry), schema)


def test_a_schema_with_many_optional_properties(talker):
    def wide(count):
        names = {f"key{number}": {"type": "integer"} for number in range(count)}
        return {"type": "object", "properties": names, "additionalProperties": False}

    text = '{"key3": 1, "key4999": 2}'
    script = [3 if c == " " else 4 + ord(c) for c in text]
    assert (
        boostr.generate(tiny.script(tiny.talker(), script), "Hi", json_schema=wide(5000)).text
        == text
    )
    with pytest.raises(ValueError, match="5,001 properties, and the limit is 5,000"):
        boostr.generate(talker, "Hi", json_schema=wide(5001))


NUMBER = {"enum": [7]}


@pytest.mark.parametrize(
    "wrapped",
    [
        {"name": "n", "strict": True, "schema": NUMBER},
        {"type": "json_schema", "json_schema": {"name": "n", "schema": NUMBER}},
        {"type": "function", "function": {"name": "n", "parameters": NUMBER}},
        {"name": "n", "input_schema": NUMBER},
    ],
)
def test_a_schema_inside_a_clients_wrapper_holds(talker, wrapped):
    assert boostr.generate(talker, "Hi", json_schema=wrapped).text == "7"


def test_an_example_is_no_schema(talker):
    with pytest.raises(ValueError, match="'age', and no keyword"):
        boostr.generate(talker, "Hi", json_schema={"title": "string", "age": "integer"})


def test_stop_tokens_may_be_an_array(talker):
    first = boostr.generate(talker, "Hi", max_new_tokens=1).tokens
    assert boostr.generate(talker, "Hi", stop_tokens=torch.tensor(first)).finish_reason == "stop"


def test_a_pattern_for_keys_is_checked_without_backtracking():
    slow = {"patternProperties": {"^(a+)+$": {"type": "integer"}}, "additionalProperties": False}
    assert violation(slow, {"aaa": 1}) is None
    assert "integer" in violation(slow, {"aaa": "one"})
    assert violation(slow, {"a" * 200 + "!": 1})  # Python's regexes would never finish
