"""eval_fraction holds out whole rows, and writes them down."""

import csv
import datetime
import json

import datasets
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import boostr
import tiny
from boostr.training.data import Examples, fingerprint
from boostr.training.holdout import held_out_from, held_out_keys
from boostr.training.options import resolve

PAIRS = [{"prompt": f"Say {n}", "completion": f"It is {n}"} for n in range(20)]


@pytest.fixture(scope="module")
def model():
    return tiny.talker(num_hidden_layers=1, max_position_embeddings=256)


def split(model, data, **given):
    options = resolve({"eval_fraction": 0.25} | given)
    return held_out_from(model, Examples(model, data, options, preferences=True), options)


def rows_of(held_out):
    return [json.loads(line) for line in held_out.jsonl.splitlines()]


def chat(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": t} for at, t in enumerate(texts)]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.binary(max_size=1), min_size=2), st.floats(0.001, 0.999))
def test_both_sides_get_rows_and_no_group_that_fits_is_left_out(keys, fraction):
    keys += [b"another"]
    chosen, room = held_out_keys(keys, fraction), min(round(fraction * len(keys)), len(keys) - 1)
    count = sum(key in chosen for key in keys)
    assert 0 < count < len(keys) and (count <= room or len(chosen) == 1)
    assert all(count + keys.count(key) > room for key in set(keys) - chosen)


def test_the_split_follows_from_the_prompts_and_the_seed(model):
    def prompts(data, **options):
        return {row["prompt"] for row in rows_of(split(model, data, **options)[0])}

    assert len(first := prompts(PAIRS)) == 5 and len(split(model, PAIRS)[1]) == 15
    assert first == prompts(PAIRS[::-1]) == prompts(iter(PAIRS), chat=False)
    assert first != prompts(PAIRS, seed=1)


@pytest.mark.parametrize(
    "group",
    [
        lambda n: [{"prompt": p, "completion": p[::-1]} for p in (f"Say {n}", f"say  {n} ")],
        lambda n: [chat(f"Say {n}", "no"), chat(f"Say {n}", "yes", "Again", "yes")],
        lambda n: [{"prompt": f"Say {n}", "chosen": c, "rejected": "no"} for c in ("a", "b")],
        lambda n: [{"input_ids": [5, 9 + n, end], "labels": [-100, -100, end]} for end in (6, 7)],
        lambda n: [f"Text {n}. " * 20] * 2,  # each is several chunks
    ],
    ids=["pairs", "chats", "preferences", "ids", "texts"],
)
def test_rows_with_one_prompt_stay_together(model, group):
    rows = [row for n in range(8) for row in group(n)]
    held_out, rest = split(model, rows, max_length=64)
    held = rows_of(held_out)
    assert sorted(sum(row in group(n) for row in held) for n in range(8)) == [0] * 6 + [2] * 2
    for side, examples in (held, held_out.examples), ([r for r in rows if r not in held], rest):
        again = Examples(model, side, resolve({"max_length": 64}), preferences=True)
        assert fingerprint(again) == fingerprint(examples)


def test_the_written_rows_read_back_as_the_same_examples(model, tmp_path):
    with (table := tmp_path / "rows.csv").open("w", newline="", encoding="utf-8") as file:
        cells = [(json.dumps(chat(f"\u00e9\u2028{n}")), f'"{n}"\n') for n in range(8)]
        csv.writer(file).writerows([("Prompt", "completion"), *cells])
    texts = [tmp_path / f"{n}.txt" for n in range(4)]
    for path in texts:
        path.write_text(f"This is {path.name}.\nIt has two lines.")
    dated = [
        {"input_ids": np.arange(n, n + 4), "date": datetime.date.min, 7: b""} for n in range(8)
    ]
    with (classes := tmp_path / "classes.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("prompt", "label"), *((prompt, "a") for prompt, _ in cells)])
    named = datasets.Dataset.from_dict({"prompt": [chat("A"), chat("B")], "label": [0, 1]})
    named = named.cast_column("label", datasets.ClassLabel(names=["neg", "pos"]))
    for data in table, classes, named, texts, dated, np.arange(32).reshape(8, 4):
        held_out, _ = split(model, data)
        (written := tmp_path / "held_out.jsonl").write_bytes(held_out.jsonl)
        assert fingerprint(Examples(model, written, resolve({}))) == fingerprint(held_out.examples)


def test_dialogues_that_are_read_as_text_need_not_be_conversations(model):
    texts = [f"Human: {n}\n\nAssistant: a" for n in range(4)]
    rows = [{"chosen": f"{text}\n\nHuman: b\n\nAssistant: c", "rejected": text} for text in texts]
    assert len(split(model, rows, chat=False)[1]) == 3


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (PAIRS[:1], {}, "is a single row"),
        (PAIRS[:1] * 9, {}, "same prompt in every row"),
        ([], {}, "holds no examples"),
        ([*PAIRS, {"prompt": "?"}], {}, "row 21"),
        (iter(PAIRS), {"steps": 1}, r"pass list\(data\)"),
        (PAIRS, {"eval_data": PAIRS}, "not both"),
        (PAIRS, {"eval_fraction": 10}, "less than 1"),
    ],
)
def test_data_that_cannot_be_split_is_refused(model, data, options, message):
    with pytest.raises((boostr.DataError, ValueError), match=message):
        split(model, data, **options)


def test_a_run_trains_on_the_rest_and_resumes_with_the_same_split(tmp_path):
    def train(data=PAIRS, output=tmp_path, **options):
        model = tiny.talker(num_hidden_layers=1)
        return boostr.finetune(model, data, output, schedule="constant", **options)

    train(eval_fraction=0.2, steps=1)
    result, file = train(eval_fraction=0.2, steps=3, resume=True), tmp_path / "held_out.jsonl"
    rest = [row for row in PAIRS if json.dumps(row) not in file.read_text().splitlines()]
    want = train(rest, None, eval_data=file, steps=3)
    assert len(rest) == 16 and result.losses == want.losses
    assert result.eval_losses[::2] == want.eval_losses
    with pytest.raises(boostr.CheckpointError, match=r"eval_fraction was 0\.2"):
        train(resume=True)
    with pytest.raises(boostr.CheckpointError, match="would replace"):
        train(file, eval_fraction=0.5, overwrite=True)
    train(steps=1, overwrite=True)
    assert not file.exists()  # the new run trained on those rows
    train(eval_fraction=0.2, steps=1, overwrite=True)
    for options in {"eval_data": file}, {}:  # from here on, the file is the user's
        train(rest, steps=1, overwrite=True, **options)
        assert file.exists()
