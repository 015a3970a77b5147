"""`evaluate`, against `generate` and `score` on a tiny model that has learnt some answers."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import boostr
import tiny
from boostr.evaluation import matching

TAUGHT = {
    "a": "cat",
    "b": "dog",
    "c": '{"x":1,"y":[]}',
    "d": "cat or dog",
    "e": "<think>m</think>ox",
}
TEMPLATE = tiny.TEMPLATE + "{# <think></think> #}"


@pytest.fixture(scope="module")
def model():
    taught, rows = tiny.talker(template=TEMPLATE), pairs(*TAUGHT.items())
    boostr.finetune(taught, rows, None, steps=70, lr=1e-2, precision="fp32")
    assert [answer.text for answer in boostr.generate_batch(taught, [*"abe"])] == [
        "cat",
        "dog",
        "ox",
    ]
    return taught


def pairs(*rows):
    return [{"prompt": prompt, "completion": answer} for prompt, answer in rows]


@pytest.mark.parametrize(
    ("prompt", "reference", "is_right"),
    [
        ("a", " cat\n", True),
        ("a", "Cat", False),
        ("a", "cats", False),
        ("d", "cat", False),
        ("c", {"y": [], "x": 1.0}, True),
        ("c", {"x": True, "y": []}, False),
        ("e", "<think>other thoughts</think>ox", True),
    ],
)
def test_an_answer_must_match_to_its_end(model, prompt, reference, is_right):
    found = boostr.evaluate(model, pairs((prompt, reference)))
    assert (found.answers, found.accuracy, found.labels) == (1, is_right, {})


def test_labels_are_counted_with_their_confusions(model):
    rows = pairs(*[("a", "Cat")] * 3, *[("a", "Dog")] * 2, ("b", "Dog"), ("d", "Cat"))
    found = boostr.evaluate(model, rows, batch_size=2)
    assert (found.correct, found.answers, found.labels) == (4, 7, {"Cat": 4, "Dog": 3})
    assert found.confusions == [("Dog", "Cat", 2), ("Cat", "cat or dog", 1)]
    assert found.outside_labels == 1
    held = boostr.evaluate(model, pairs(("d", "cat"), ("b", "dog")), hold_labels=True)
    assert (held.accuracy, held.outside_labels) == (1, 0)


def test_a_wrong_answer_is_not_generated_to_its_end(model):
    passes = []
    with model.register_forward_hook(lambda *_: passes.append(1)):
        assert boostr.evaluate(model, pairs(("d", "word " * 60))).accuracy == 0
    assert 2 <= len(passes) < len(TAUGHT["d"]) / 2


def test_what_has_no_whole_answer_is_not_counted(model):
    assert boostr.evaluate(model, ["Some text."]).accuracy is None
    assert boostr.evaluate(model, pairs(("a", "<s>"))).accuracy == 0  # a special token alone
    with pytest.warns(UserWarning, match="cut short"):
        found = boostr.evaluate(model, pairs(("a", "cat"), ("b", "dog " * 30)), max_length=60)
    assert (found.answers, found.correct, found.skipped) == (1, 1, 1)
    assert boostr.evaluate(model, pairs(("e", "ox")), max_new_tokens=8).unfinished == 1
    turns = zip(["user", "assistant"] * 2, ["a", "cat", "b", "yak"], strict=True)
    found = boostr.evaluate(model, [[{"role": role, "content": text} for role, text in turns]])
    assert (found.answers, found.correct) == (2, 1)


def test_a_model_that_cannot_generate_still_gives_its_loss():
    (model := tiny.talker()).generation_config["num_beams"] = 4
    with pytest.warns(UserWarning, match="accuracy cannot be measured.*num_beams"):
        found = boostr.evaluate(model, pairs(("a", "cat")))
    assert found.loss > 1 and found.accuracy is None


def test_preferences_follow_the_scores_with_and_without_the_adapter():
    base, tuned = tiny.talker(), tiny.randomise_adapter(boostr.add_lora(tiny.talker()))
    rows = [{"prompt": f"q{n}", "chosen": f"{n}a", "rejected": f"b{n}"} for n in range(7)]

    def margin(model, row):
        choices = [row["chosen"] + "</s>", row["rejected"] + "</s>"]
        chosen, rejected = boostr.score(model, row["prompt"], choices)
        return chosen - rejected

    found = boostr.evaluate(tuned, rows, batch_size=3)
    assert found.chosen_likelier == pytest.approx(sum(margin(tuned, r) > 0 for r in rows) / 7)
    gained = sum(margin(tuned, row) > margin(base, row) for row in rows)
    assert found.chosen_gained == pytest.approx(gained / 7) and 0 < gained < 7
    assert found.loss == pytest.approx(
        boostr.evaluate(tuned, rows, completion_column="chosen").loss
    )
    assert boostr.evaluate(base, rows).chosen_gained is None


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text("aé \n"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("kl"), inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(VALUES, VALUES)
def test_json_matches_as_a_value_and_is_never_given_up_early(one, other):
    answer, reference = json.dumps([one], indent=1, sort_keys=True), json.dumps([other])
    assert matching.matches(answer, json.dumps([one], ensure_ascii=False))
    assert matching.matches(answer, reference) == (
        answer == json.dumps([other], indent=1, sort_keys=True)
    )
    assert all(matching.may_match(answer[:end], reference, True) for end in range(len(answer)))


def test_special_tokens_in_an_answer_are_compared():
    model = tiny.talker()
    boostr.add_tokens(model, ["<yes>", "<no>"], special=True)
    rows = pairs(("a", "<yes>"), ("b", "<no>!"))
    boostr.finetune(model.requires_grad_(), rows, None, steps=40, lr=1e-2, precision="fp32")
    assert boostr.evaluate(model, rows).correct == 2
    assert boostr.evaluate(model, pairs(("a", "<no>"), ("b", "<yes>!"))).accuracy == 0
