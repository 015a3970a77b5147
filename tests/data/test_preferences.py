import csv
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import boostr
import tiny
from boostr.data import encoding
from boostr.training.data import Examples
from boostr.training.options import resolve

MODEL = tiny.talker()


def said(role, content):
    return {"role": role, "content": content}


SYSTEM, USER = said("system", "Brief."), said("user", "Tide?")
GOOD, BAD = said("assistant", "High."), said("assistant", "Low.")
TEXT = {"prompt": "Tide?", "chosen": "High.", "rejected": "Low."}
EARLIER = [said("user", "Hi"), said("assistant", "Yes?")]
DIALOGUE = "\n\nHuman: Hi\n\nAssistant: Yes?\n\nHuman: Tide?\n\nAssistant:"


def pairs(rows, **options):
    return Examples(MODEL, rows, resolve(options), preferences=True).all()


def tokens(examples):
    return [(example.ids.tolist(), example.labels.tolist()) for example in examples]


def as_examples(prompt, **options):
    """What each answer would be in training on examples."""
    rows = [{"prompt": prompt, "completion": [answer]} for answer in (GOOD, BAD)]
    return tokens(Examples(MODEL, rows, resolve(options)).all())


SHAPES = {
    "standard": (TEXT, [USER]),
    "conversational": ({"prompt": [USER], "chosen": [GOOD], "rejected": [BAD]}, [USER]),
    "implicit": (
        {"chosen": [*EARLIER, USER, GOOD], "rejected": [*EARLIER, USER, BAD]},
        [*EARLIER, USER],
    ),
    "ultrafeedback": (
        {"prompt": "Tide?", "prompt_id": "f0", "chosen": [USER, GOOD], "rejected": [USER, BAD]}
        | {"messages": [USER, GOOD], "score_chosen": 8.0, "score_rejected": 3.0},
        [USER],
    ),
    "repeated prompt": (
        {"prompt": [USER], "chosen": [USER, GOOD], "rejected": [USER, BAD]},
        [USER],
    ),
    "orca": (
        {"system": "Brief.", "question": "Tide?", "chosen": "High.", "rejected": "Low."},
        [SYSTEM, USER],
    ),
    "distilabel": (
        {"system": "", "input": "Tide?", "chosen": "High.", "rejected": "Low.", "rationale": "So"},
        [USER],
    ),
    "argilla": (
        {"instruction": "Tide?", "chosen_response": "High.", "rejected_response": "Low."},
        [USER],
    ),
    "hh": ({"chosen": f"{DIALOGUE} High.", "rejected": f"{DIALOGUE} Low."}, [*EARLIER, USER]),
    "hh with a prompt": (
        {"prompt": DIALOGUE, "response": " High.", "chosen": " High.", "rejected": " Low."},
        [*EARLIER, USER],
    ),
    "sharegpt": (
        {"conversations": [{"from": "human", "value": "Tide?"}], "system": "Brief."}
        | {
            "chosen": {"from": "gpt", "value": "High."},
            "rejected": {"from": "gpt", "value": "Low."},
        },
        [SYSTEM, USER],
    ),
    "history": (TEXT | {"history": [["Hi", "Yes?"]]}, [*EARLIER, USER]),
    "answered messages": (TEXT | {"messages": [SYSTEM, USER, GOOD]}, [SYSTEM, USER]),
    "openai": (
        {"input": {"messages": [USER], "tools": []}}
        | {"preferred_output": [GOOD], "non_preferred_output": [BAD]},
        [USER],
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_answer_has_the_tokens_that_it_would_as_an_example(tmp_path, shape):
    row, prompt = SHAPES[shape]
    with (path := tmp_path / "pairs.csv").open("w", newline="") as file:
        cells = [v if isinstance(v, str) else json.dumps(v) for v in row.values()]
        csv.writer(file).writerows([row, cells])
    for data in [row], path:
        [pair] = pairs(data)
        assert tokens(pair.sides()) == as_examples(prompt)
        assert pair.ids[pair.shared] != pair.ids[pair.middle]


@pytest.mark.parametrize("template", [True, False])
def test_whole_texts_are_not_messages_and_their_common_start_is_the_prompt(template):
    [pair] = pairs([{"chosen": "Sky is blue", "rejected": "Sky is red"}], chat=template)
    for side, answer in zip(pair.sides(), ("blue", "red"), strict=True):
        assert MODEL.tokenizer.decode(side.ids) == f"<s> Sky is {answer}</s>"
        assert MODEL.tokenizer.decode(side.labels[side.labels >= 0]) == f"{answer}</s>"


def test_whole_texts_may_differ_in_their_first_token(monkeypatch):
    monkeypatch.setattr(encoding, "_encode", lambda _, text, *__: [len(text), 5])  # and no BOS
    [pair] = pairs([{"chosen": "Sky is blue", "rejected": "Sky is red"}])
    assert [side.ids[:2].tolist() for side in pair.sides()] == [[11, 5], [10, 5]]
    assert pair.trained == sum(side.trained for side in pair.sides()) == 4


@pytest.mark.parametrize("named", [{}, {"prompt_column": "prompt"}])
def test_an_example_beside_other_answers_stays_an_example(named):
    row = dict(prompt="Tide?", response="High.", chosen_response="High.", rejected_response="Low.")
    assert tokens(pairs([row], **named)) == as_examples([USER])[:1]


def test_answers_can_be_json():
    as_text = TEXT | {"chosen": '{"tide": 1}', "rejected": "[]"}
    assert tokens(pairs([TEXT | {"chosen": {"tide": 1}, "rejected": []}])) == tokens(
        pairs([as_text])
    )


def test_columns_can_be_named():
    [pair] = pairs([{"ask": "Tide?", "chosen": "High.", "rejected": "Low."}], prompt_column="ask")
    assert tokens(pair.sides()) == as_examples([USER])
    assert tokens(pairs([TEXT], completion_column="chosen")) == as_examples([USER])[:1]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([TEXT, {"prompt": "Hi", "completion": "Yes"}], "row 2: the row lacks chosen"),
        (["Some text", TEXT], "row 2: the row has chosen"),
        ([TEXT | {"rejected": None}], "rejected is null"),
        ([TEXT | {"prompt": " "}], "prompt is empty"),
        ([{"ask": "Tide?", "chosen": "High.", "rejected": "Low."}], "no prompt"),
        ([{"chosen": [GOOD], "rejected": [BAD]}], "part at message 1"),
        ([{"chosen": [USER, GOOD], "rejected": [EARLIER[0], BAD]}], "part at message 1"),
        ([{"chosen": [USER, GOOD], "rejected": [USER]}], "part at message 2"),
        ([{"chosen": [USER], "rejected": [USER]}], "no answer"),
        ([TEXT | {"chosen": [EARLIER[0]]}], "part at message 2"),
        ([TEXT | {"chosen": [GOOD], "rejected": []}], "part at message 2"),
        ([TEXT | {"choices": ["a", "b"]}], "choices .* left out"),
        ([SHAPES["implicit"][0] | {"prompt": "Other"}], "prompt .* left out"),
        ([TEXT | {"rejected": "High."}], "in every row, chosen and rejected are the same"),
    ],
)
def test_a_bad_row_is_named(rows, message):
    with pytest.raises(boostr.DataError, match=message):
        pairs(rows)


def test_pairs_that_teach_nothing_are_counted_and_dropped():
    long = "Well, let me think about that. " * 3
    rows = [TEXT | {"rejected": answer} for answer in ("Low.", "High.", " ", long)]
    rows.append(TEXT | {"chosen": f"{long}High.", "rejected": f"{long}Low."})
    with pytest.warns(UserWarning) as caught:
        assert len(pairs(rows, max_length=48)) == 2
    assert [str(warning.message) for warning in caught] == [
        "the data: at max_length=48, 1 of 5 rows cut short and 1 of 5 rows dropped, with no "
        "difference between the answers left",
        "the data: 2 of 5 rows dropped, as chosen and rejected are the same, or one is empty",
    ]
    with pytest.raises(boostr.DataError, match="leaves no difference between the answers"):
        pairs([TEXT], max_length=8)


VALUES = st.sampled_from(
    [
        None,
        "",
        "Tide?",
        3,
        [],
        {},
        ["a"],
        [USER],
        [GOOD],
        [USER, BAD],
        [SYSTEM],
        BAD,
        DIALOGUE,
        "[{",
    ]
)
COLUMNS = "prompt", "messages", "input", "system", "history"


@settings(max_examples=300)
@given(
    st.fixed_dictionaries(
        dict(chosen=VALUES, rejected=VALUES), optional=dict.fromkeys(COLUMNS, VALUES)
    )
)
def test_any_row_gives_a_pair_or_a_data_error(row):
    try:
        [pair] = pairs([row])
    except boostr.DataError:
        return
    if hasattr(pair, "sides"):  # without chosen and rejected, it is an ordinary row
        assert all(side.trained for side in pair.sides())


def test_an_unknown_column_may_be_the_prompt():
    row = {"Ticket": "Tide?", "chosen": "It is high.", "rejected": "It is low.", "pair_id": "a1"}
    with pytest.raises(boostr.DataError, match="prompt_column='ticket'"):
        pairs([row])
    assert pairs([row], prompt_column="Ticket") and pairs([row], ignore_columns=["ticket"])


@pytest.mark.parametrize(
    "sides",
    [
        (f"{DIALOGUE} High.", f"{DIALOGUE} Low."),
        ([*EARLIER, USER, GOOD], [*EARLIER, USER, BAD]),
    ],
)
def test_the_chosen_answer_is_an_example_when_it_holds_its_prompt(sides):
    found = pairs(
        [dict(zip(("chosen", "rejected"), sides, strict=True))], completion_column="chosen"
    )
    assert tokens(found) == tokens(pairs([{"prompt": [*EARLIER, USER], "completion": [GOOD]}]))
