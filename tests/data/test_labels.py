"""A classifier's rows, and answers that are JSON values."""

import sys

import datasets
import numpy as np
import pandas as pd
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import boostr
import templates
import tiny
from boostr.generation.conversation import Conversation

ROWS = [{"text": f"Ticket {n}", "label": ("bill", "billing", "bug")[n % 3]} for n in range(6)]
LABELS = ["bill", "billing", "bug"]


def answers(data, **options):
    model = templates.model("tiny", tiny.TEMPLATE)
    examples = templates.examples(model, data, **options)
    return [model.tokenizer.decode(e.ids[e.labels >= 0]).removesuffix("</s>") for e in examples]


@pytest.mark.parametrize(
    ("row", "options", "answer"),
    [
        ({"text": "Tide?", "label": " High  tide "}, {}, "High tide"),
        ({"prompt": "Tide?", "label": np.int64(0)}, {}, "0"),
        ({"Sentence": "Tide?", "Label": 2.0, "id": 1}, {}, "2"),
        ({"text": "Tide?", "label": False}, {}, "false"),
        ({"Text": "Tide?", "Intent": "sea\u200b"}, {}, "sea"),
        ({"body": "Tide?", "sentiment": "calm"}, {"prompt_column": "body"}, "calm"),
        (
            {"prompt": "Q", "completion": [{"from": "A", "value": 3}]},
            {},
            '[{"from": "A", "value": 3}]',
        ),
        (
            {"prompt": "Q", "completion": {"type": "text", "text": "A"}},
            {},
            '{"type": "text", "text": "A"}',
        ),
        ({"prompt": "Tide?", "label": "TRUE"}, {}, "true"),
        ({"prompt": [{"role": "user", "content": "Tide?"}], "label": True}, {}, "true"),
        ({"body": "Tide?", "label": 1}, {"prompt_column": "body"}, "1"),
        ({"text": "Tide?", "kind": "sea", "label": 3}, {"label_column": "kind"}, "sea"),
        ({"body": "Tide?", "kind": "sea"}, {"text_column": "body", "label_column": "kind"}, "sea"),
        ({"prompt": "Tide?", "completion": "High.", "label": True}, {}, "High."),
        (
            {"prompt": "Q", "completion": {"é": [1, None], "a": 0.5}},
            {},
            '{"é": [1, null], "a": 0.5}',
        ),
        (
            {"prompt": "Q", "completion": {"role": "cook", "age": np.int8(3)}},
            {},
            '{"role": "cook", "age": 3}',
        ),
        (
            {"prompt": "Q", "completion": [{"from": "Rome", "to": "Oslo"}]},
            {},
            '[{"from": "Rome", "to": "Oslo"}]',
        ),
        ({"prompt": "Q", "completion": ["a", "b"]}, {}, '["a", "b"]'),
        ({"prompt": "Q", "completion": []}, {}, "[]"),
        ({"prompt": "Q", "completion": 1.5}, {}, "1.5"),
        ({"prompt": "Q", "completion": {"role": "assistant", "content": "A"}}, {}, "A"),
    ],
)
def test_the_answer_of_a_row(row, options, answer):
    assert answers([row], **options) == [answer]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"text": "Tide?", "label": " "}, "label is empty"),
        ({"text": "Tide?", "label": None}, "label is empty"),
        ({"text": "Tide?"}, "no label, but an earlier text has one"),
        ({"text": "Tide?", "label": "<s>"}, "special token '<s>'"),
        ({"prompt": "Q", "completion": {"role": "cook", "content": "A"}}, "give it as a string"),
        ({"text": "", "label": "a"}, "text is empty"),
        ({"text": "Tide?", "label": [0, 1]}, "not one label"),
        ({"question": "Tide?", "sentence": "It is high.", "label": 1}, "sentence .* left out"),
        ({"text": "Tide?", "text_pair": "Ebb?", "label": 1}, "text_pair .* left out"),
        ({"text": "Tide?", "labels": "a"}, "label_column='labels'"),
        ({"prompt": "Q", "completion": "A", "label": "bug"}, "only be true.*label_column"),
        ({"prompt": "Q", "completion": "A", "label": False}, "answers are good"),
        ({"prompt": [{"role": "assistant", "content": "A"}], "label": True}, "ambiguous"),
        ({"prompt": "Q", "completion": {"a": float("nan")}}, "cannot be written as JSON"),
        ({"prompt": "Q", "completion": {"role": "assistant", "text": "A"}}, "text or messages"),
        ({"prompt": "Q", "completion": [{"role": "asistant", "content": "A"}]}, "needs the role"),
    ],
)
def test_a_bad_or_ambiguous_row_is_refused(row, cause):
    with pytest.raises(boostr.DataError, match=f"row 2: .*{cause}"):
        answers([ROWS[0], row])


def test_a_column_that_may_be_a_label_is_not_dropped_silently(tmp_path):
    row = {"text": "Tide?", "category": "sea"}
    with pytest.raises(boostr.DataError, match=r"label_column='category'.*text_column"):
        answers([row])
    with pytest.warns(UserWarning, match="category is ignored.*label_column"):
        assert answers([row | {"url": "a"}]) == answers([row], text_column="text")
    (model := tiny.talker()).generation_config["classifier_labels"] = LABELS
    with pytest.raises(boostr.DataError, match="label_column='team'"):
        boostr.evaluate(model, [{"text": "Tide?", "team": "bug"}])
    (path := tmp_path / "a.csv").write_text("Subject;Category\na;bug\n")
    with pytest.raises(boostr.DataError, match=r"columns .'Subject', 'Category'.*prompt_column"):
        answers(path, label_column="Category")


def test_a_blank_row_of_a_frame_is_skipped():
    assert answers(pd.DataFrame({"text": ["a", None, "c"], "label": [1, None, 2]})) == ["1", "2"]


def test_a_rare_label_stays_in_training(tmp_path):
    rows = [{"text": f"t{n}", "label": max(n - 10, 0)} for n in range(20)]
    boostr.finetune(tiny.talker(), rows, tmp_path, steps=1, eval_fraction=0.4)
    assert answers(tmp_path / "held_out.jsonl") == ["0"] * 8


def test_a_classifier_reads_each_message_of_a_chat_alone():
    (model := tiny.talker()).generation_config["classifier_labels"] = LABELS
    chat = Conversation(model, "Sort.")
    assert list(chat.say("Hi")) and chat.messages == [{"role": "system", "content": "Sort."}]


def test_a_label_has_its_commonest_spelling(tmp_path):
    with pytest.warns(UserWarning, match="'BUG' as 'bug'"):
        assert answers({"text": "a", "label": x} for x in ("BUG", "bug", "bug")) == ["bug"] * 3
    (path := tmp_path / "a.csv").write_text("Text;Label\r\na;Bug\r\nb;BUG \r\nc;1\r\nd;1.0\r\n")
    with pytest.warns(UserWarning, match="'BUG' as 'Bug', '1.0' as '1'"):
        assert answers(path) == ["Bug", "Bug", "1", "1"]
    assert answers(pd.DataFrame({"text": ["a", "b"], "label": [0.0, 1.0]})) == ["0", "1"]


def test_a_class_label_is_its_name(tmp_path):
    table = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "label": [1, 0, -1]})
    table = table.cast_column("label", datasets.ClassLabel(names=["neg", "pos"]))
    (known := table.select([0, 1])).to_parquet(tmp_path / "a.parquet")
    for data in (
        known,
        *map(known.with_format, ("numpy", "pandas", "arrow")),
        tmp_path / "a.parquet",
    ):
        assert answers(data) == ["pos", "neg"]
    assert answers(known, prompt_column="text", completion_column="label") == ["1", "0"]
    with pytest.raises(boostr.DataError, match="row 3: the row's label is empty"):
        answers(table)


@pytest.mark.parametrize("chat", [True, False])
@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.text("ab0 é", min_size=70).map("a{}a".format), st.integers(50, 70))
def test_a_long_text_loses_its_end_and_keeps_its_label(chat, text, limit):
    model, rows = templates.model("tiny", tiny.TEMPLATE), [{"text": text, "label": "bug"}]
    [whole] = templates.examples(model, rows, chat=chat)
    with pytest.warns(UserWarning, match="1 of 1 rows cut short"):
        [cut] = templates.examples(model, rows, chat=chat, max_length=limit)
    tail = len("bug") + 1 + (len("[assistant]") + 2) * chat
    assert cut.ids.tolist() == [*whole.ids[: limit - tail], *whole.ids[-tail:]]
    assert cut.trained == whole.trained
    with pytest.raises(boostr.DataError, match="no room for the text"):
        templates.examples(model, rows, chat=chat, max_length=5)


@pytest.mark.filterwarnings("ignore:.*SentencePiece")
@pytest.mark.parametrize("template", [tiny.TEMPLATE, None])
def test_a_classifier_answers_with_a_label_however_it_is_saved(template, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)  # which is in an extra
    boostr.save(tiny.talker(template=template), tmp_path / "base")
    model = boostr.add_lora(boostr.load(tmp_path / "base"))
    boostr.finetune(model, ROWS, tmp_path / "out", steps=1)
    boostr.save(model, tmp_path / "model.gguf")
    for saved in model, boostr.load(tmp_path / "out"), boostr.load(tmp_path / "model.gguf"):
        sampled = boostr.generate(saved, "Hello", n=24, temperature=5.0, seed=0)
        assert {answer.text for answer in sampled} == set(LABELS)
    assert boostr.generate(model, "Hello", hold_labels=False, max_new_tokens=9).text not in LABELS
    with boostr.Engine(boostr.load(tmp_path / "base"), adapters={"a": tmp_path / "out"}) as engine:
        assert engine.generate("Hello", adapter="a").text in LABELS
        assert engine.generate("Hello", max_new_tokens=9).text not in LABELS


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "deepseekv3"])
def test_the_hold_follows_the_template_past_its_markers(name):
    model = templates.model(name)
    model.generation_config["classifier_labels"] = LABELS
    answer = boostr.generate(model, "Hello")
    assert answer.text.strip() in LABELS and answer.finish_reason == "stop"


def test_later_training_extends_keeps_or_ends_the_hold():
    model = tiny.talker()

    def held_after(rows):
        boostr.finetune(model, rows, None, steps=1)
        return model.generation_config.get("classifier_labels")

    def labelled(*labels):
        return [{"text": "Hi", "label": label} for label in labels]

    assert held_after(ROWS) == LABELS
    assert held_after(labelled("bug", "spam")) == [*LABELS, "spam"]
    assert held_after([{"prompt": "Q", "completion": "bug"}]) == [*LABELS, "spam"]
    assert held_after([{"prompt": "Q", "chosen": "bug", "rejected": "no"}]) == [*LABELS, "spam"]
    with pytest.warns(UserWarning, match="the old and the new"):
        assert held_after(labelled("tax")) == [*LABELS, "spam", "tax"]
    with pytest.warns(UserWarning, match="not held to a list of labels"):
        assert held_after([*ROWS, {"prompt": "Q", "completion": "A"}]) is None
    assert len(held_after(labelled(*range(100, 150)))) == 50


def test_held_out_labels_are_spelled_as_in_training(tmp_path):
    def first_loss(label):
        held_out = [{"text": "Hi", "label": label}]
        return boostr.finetune(tiny.talker(), ROWS, None, steps=1, eval_data=held_out).eval_losses[
            0
        ]

    with pytest.warns(UserWarning, match="'BUG' as 'bug'"):
        assert first_loss("BUG") == first_loss("bug")
    table = datasets.Dataset.from_list(ROWS).cast_column("label", datasets.ClassLabel(names=LABELS))
    boostr.finetune(tiny.talker(), table, tmp_path, steps=1, eval_fraction=0.5)
    assert set(answers(tmp_path / "held_out.jsonl")) <= set(LABELS)
    config = transformers.GenerationConfig.from_pretrained(tmp_path)
    assert config.classifier_labels == LABELS
