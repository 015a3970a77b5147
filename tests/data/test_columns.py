"""An example's columns count or are refused, and every container gives the same rows."""

import csv
import gzip
import json

import datasets
import pandas as pd
import pyarrow as pa
import pytest

import boostr
import templates
import tiny
from boostr.data.prompt_rows import read_prompts
from boostr.generation import job
from boostr.generation.options import resolve

PAIR = {"question": "Tide?", "answer": "High."}
USER, ANSWER = {"role": "user", "content": "Tide?"}, {"role": "assistant", "content": "High."}
CHAT = {"messages": [USER, ANSWER]}


def tool(name, key):
    schema = {"type": "object", "properties": {key: {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


def shown(data, **options):
    model = templates.model("qwen3")
    decode, examples = model.tokenizer.decode, templates.examples(model, data, **options)
    return [(decode(e.ids), decode(e.ids[e.labels >= 0])) for e in examples]


@pytest.mark.parametrize("row", [PAIR, CHAT])
@pytest.mark.parametrize(
    ("extra", "seen"),
    [
        ({"system_prompt": "Be brief."}, "system\nBe brief."),
        ({"tools": [tool("tide", "port")]}, '"name": "tide"'),
        ({"chat_template_kwargs": '{"enable_thinking": false}'}, "</think>"),
    ],
)
def test_system_tools_and_kwargs_columns_reach_the_template(row, extra, seen):
    [(text, learnt)] = shown([row | extra])
    assert seen in text and seen not in learnt and learnt.endswith("High.<|im_end|>")


def test_a_passage_follows_its_question():
    assert "Tide?\n\nThe moon.<|im_end|>" in shown([PAIR | {"passage": "The moon."}])[0][0]


@pytest.mark.parametrize(
    ("row", "name", "value"),
    [
        (PAIR, "choices", ["High.", "Low."]),
        (PAIR, "Option A", "Spring"),
        (PAIR, "weight", 0.5),
        (PAIR, "label", False),
        (PAIR, "label", 1),
        (PAIR, "reasoning", "The moon."),
        (PAIR, "rejected", "Low."),
        (PAIR, "text", "A long document."),
        (PAIR | {"B": "4"}, "A", "1"),
        (PAIR, "opa", "Spring"),
        (PAIR, "schema", "CREATE TABLE tides"),
        (PAIR, "Complex_CoT", "The moon."),
        (PAIR, "solution", "Hi"),  # a part of a word in the answer
        (PAIR, "solution", "Tide"),  # a word of the question
        ({"messages": [USER, ANSWER, USER]}, "completion", "High."),
        (CHAT, "label", False),
        (CHAT, "completion", "Low."),
        (CHAT, "context", "The moon."),
        (CHAT, "images", ["a.png"]),
        ({"text": "Tide?"}, "completion", "High."),
        ({"text": "Tide?"}, "system", "Be brief."),
        ({"input_ids": [5, 6]}, "label", 0),
    ],
)
def test_an_unused_column_of_the_example_is_refused_unless_ignored(row, name, value):
    plain = name.lower().replace(" ", "_")
    with pytest.raises(boostr.DataError, match=f"row 1: .*{plain}.*--ignore-columns {plain}"):
        shown([row | {name: value}])
    assert shown([row | {name: value}], ignore_columns=name) == shown([row])


ROME = {"role": "user", "content": "Rome?"}


@pytest.mark.parametrize(
    ("row", "options", "same"),
    [
        (PAIR | {"input": float("nan"), "text": "### Tide?\n### High."}, {}, PAIR),
        (CHAT | {"text": "User: Tide? Bot: High.", "answer": "High", "a": 1}, {}, CHAT),
        ({"prompt": "Tide?", "chosen": [USER, ANSWER]}, {"completion_column": "chosen"}, CHAT),
        ({"prompt": [USER], "completion": [USER, ANSWER]}, {}, CHAT),
        ({"prompt": json.dumps([USER]), "completion": json.dumps([ANSWER])}, {}, CHAT),
        (PAIR | {"chat_history": [ROME, ANSWER]}, {}, [ROME, ANSWER, USER, ANSWER]),
        (
            {"messages": [USER], "response": ANSWER},
            {"prompt_column": "messages", "completion_column": "response"},
            CHAT,
        ),
        (
            [ROME, ANSWER | {"masked": True}, USER, ANSWER],
            {},
            [ROME, ANSWER | {"weight": 0}, USER, ANSWER],
        ),
    ],
)
def test_rows_as_public_data_sets_write_them(row, options, same):
    assert shown([row], **options) == shown([same])


def test_messages_in_a_cell_are_messages_and_in_a_json_string_are_text(tmp_path):
    row = {"prompt": json.dumps([USER]), "completion": "High."}
    pd.DataFrame([row]).to_csv(path := tmp_path / "a.csv")
    assert shown(path) == shown([CHAT]) and next(read_prompts(path)).prompt.messages == [USER]
    assert row["prompt"] in shown([row])[0][0]
    pd.DataFrame([row | {"prompt": [USER]}]).to_csv(path)  # as Python prints a list
    with pytest.raises(boostr.DataError, match="prompt must be JSON"):
        shown(path)


def test_a_file_of_conversations_is_answered_without_its_last_answers(tmp_path):
    def texts(row, **options):
        model, rows = tiny.talker(), read_prompts(jsonl([row], tmp_path))
        given = resolve(model, {"max_new_tokens": 4, "logprobs": True} | options, batch=True)
        return next(job.answered(model, rows, given, ready=True, first=0))[1]["logprobs"]

    asked = [ROME, ANSWER, USER]
    whole = {"prompt": "Rome?", "messages": [*asked, ANSWER]}
    assert texts(whole) == texts({"messages": asked})
    assert texts(whole) != texts(whole, template_args={"continue_final_message": True})


def test_the_hint_for_an_answer_beside_a_text_works():
    with pytest.raises(
        boostr.DataError, match="prompt_column='text' and completion_column='target'"
    ):
        shown(rows := [{"text": "Tide?", "target": "High."}])
    assert shown(rows, prompt_column="text", completion_column="target") == shown([PAIR])


@pytest.mark.parametrize("row", [PAIR, CHAT])
def test_metadata_and_duplicate_columns_are_ignored(row):
    kept = {"id": 7, "source": "web", "date": "2026-01-02", "category": "sea", "score": 0.3}
    idle = {"prompt": "Tide?", "choices": [], "weight": "1", "label": True, "passage": ""}
    assert shown([row | kept | idle, row | {"weight": 0}]) == shown([row])


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [USER, ANSWER | {"weight": 0.5}]}, "weight is 0.5"),
        ({"messages": [USER, ANSWER | {"content": ""}]}, "answer is empty"),
        ({"messages": [USER | {"role": "system"}, USER, ANSWER], "system": "B"}, "system message"),
        ({"input_ids": [5, 6, 7, 8], "position_ids": [0, 1, 0, 1]}, "packs several"),
        (CHAT | {"chat_template_kwargs": {"chat_template": "x"}}, "template_args"),
        (CHAT | {"chat_template_kwargs": {"custom_instructions": "French"}}, "custom_instructions"),
        ({"messages": [USER, ANSWER | {"function_calls": "f()"}]}, "field 'function_calls'"),
        ({"messages": [USER | {"role": "system", "tools": "[]"}, USER, ANSWER]}, "field 'tools'"),
        ({"messages": [USER], "response": ANSWER}, "completion_column='response'"),
        (PAIR | {"answer": [ANSWER, "b"]}, "row's answer must be text or messages"),
    ],
)
def test_a_bad_row_is_refused_with_the_cause(row, cause):
    with pytest.raises(boostr.DataError, match=cause):
        shown([row])


def test_a_file_of_prompts_has_the_same_rules(tmp_path):
    rows = [PAIR | {"choices": ["a", "b"]}, {"prompt": "A", "passage": "B", "system_prompt": "C"}]
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    refused, whole = (row.prompt for row in read_prompts(path))
    assert "--ignore-columns choices" in str(refused) and whole.opening == "C\n\nA\n\nB"
    assert next(read_prompts(path, ignored=["Choices"])).prompt.prompt == "Tide?"


def agent(name, key):
    call = {"type": "function", "function": {"name": name, "arguments": {key: "x"}}}
    turns = [USER, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "4"}]
    return {"messages": [*turns, ANSWER], "tools": [tool(name, key)]}


def parquet(rows, folder):
    datasets.Dataset.from_list(rows).to_parquet(folder / "a.parquet")
    return folder / "a.parquet"


def jsonl(rows, folder, name="a.jsonl"):
    with (gzip.open if name.endswith("gz") else open)(folder / name, "wt") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return folder / name


def loaded(rows, folder):
    return datasets.Dataset.from_json(str(jsonl(rows, folder)), cache_dir=str(folder))


def resaved(rows, folder):
    loaded(rows, folder).to_parquet(folder / "b.parquet")
    return folder / "b.parquet"


CONTAINERS = {
    "DataFrame": lambda rows, _: pd.DataFrame(rows),
    "DataFrame from Parquet": lambda *given: pd.read_parquet(parquet(*given)),
    "Dataset": lambda rows, _: datasets.Dataset.from_list(rows),
    "Dataset from JSON": loaded,
    "IterableDataset": lambda rows, _: datasets.Dataset.from_list(rows).to_iterable_dataset(),
    "Table": lambda rows, _: pa.Table.from_pylist(rows),
    "Parquet": parquet,
    "Parquet from JSON": resaved,
    "gzip": lambda *given: jsonl(*given, "a.JSONL.gz"),
    "files": lambda rows, folder: [
        str(jsonl([r], folder, f"{n}.jsonl")) for n, r in enumerate(rows)
    ],
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize(
    "rows",
    [[PAIR | {"system": "Be brief.", "id": 1}, PAIR], [agent("tide", "port"), agent("sun", "day")]],
    ids=["pairs", "calls"],
)
def test_every_container_gives_the_examples_of_jsonl(container, rows, tmp_path):
    assert shown(CONTAINERS[container](rows, tmp_path)) == shown(jsonl(rows, tmp_path, "b.jsonl"))


def test_a_dataframe_trains_as_its_rows_do():
    def losses(data):
        return boostr.finetune(tiny.talker(), data, None, steps=2, batch_size=1).losses

    rows = [PAIR, {"question": "Sun?", "answer": "Low."}]
    assert losses(pd.DataFrame(rows)) == losses(rows)


def test_things_whose_items_are_not_rows_are_refused(tmp_path):
    path = jsonl([PAIR], tmp_path)
    splits = datasets.DatasetDict(train=datasets.Dataset.from_list([PAIR]))
    with path.open() as file:
        for data, cause in (splits, "split"), (file, "its path"), ([str(path), "Hi"], "file name"):
            with pytest.raises(TypeError, match=cause):
                shown(data)
    with pytest.raises(boostr.DataError, match=r"cannot read val\.csv"):
        shown([path, "val.csv"])
    with pytest.raises(TypeError, match="not a table"):
        boostr.generate_batch(tiny.talker(), pd.DataFrame([PAIR]))


def test_a_text_that_names_a_file_stays_text(tmp_path):
    path = jsonl([PAIR], tmp_path)
    assert str(path) in shown(["Some text", str(path)])[1][0]


def test_a_vast_cell_is_read_and_csvs_limit_is_left_alone(tmp_path):
    (path := tmp_path / "a.csv").write_text(f"prompt,id\n{'a' * 200_000},1\nb,2\n")
    before = csv.field_size_limit()
    for row, length in zip(read_prompts(path), (200_000, 1), strict=True):
        assert (len(row.prompt.prompt), csv.field_size_limit()) == (length, before)
