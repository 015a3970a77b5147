"""`boostr finetune` ends by showing whether it worked."""

import json

import pytest

import boostr
import templates
import tiny
from boostr.cli import before_after
from boostr.training.data import Examples
from boostr.training.options import resolve

VERSE = tiny.ROOT / "weights/tiny-llama"
ROWS = [{"question": f"Say {n}.\n", "answer": f"It is {n}!"} for n in range(12)]
TRAIN = f"finetune --data rows.jsonl --output out --lr 3e-3 --model {VERSE}".split()


@pytest.fixture(autouse=True)
def _beside_the_rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(before_after, "_ANSWER_TOKENS", 12)
    write(ROWS)


def write(rows):
    with open("rows.jsonl", "w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def test_held_out_prompts_are_answered_by_both_models_also_after_resuming(run, tmp_path):
    flags = *TRAIN, "--eval-fraction", 0.25, "--keep-best", "--json"
    run(*flags, "--steps", 4, "--samples", 0)
    report = json.loads(run(*flags, "--steps", 10, "--resume")[1])
    held = map(json.loads, (tmp_path / "out/held_out.jsonl").read_text().splitlines())
    asked = {sample["prompt"]: sample["expected"] for sample in report["samples"]}
    assert asked == {row["question"]: row["answer"] for row in held}
    for name, model in ("before", boostr.load(VERSE)), ("after", boostr.load("out")):
        for sample in report["samples"]:
            want = boostr.generate(model, sample["prompt"], max_new_tokens=12, temperature=0)
            assert sample[name] == want.text + "…" * (want.finish_reason == "length")
    assert all(s["held_out"] and s["before"] != s["after"] for s in report["samples"])
    loss = json.loads(run("eval", "--model", "out", "--data", "out/held_out.jsonl", "--json")[1])
    assert loss["loss"] == pytest.approx(min(report["eval_losses"]), abs=2e-3)
    again = json.loads(run(*flags, "--resume", "--model", "out")[1])
    assert again["samples"] == [sample | {"before": None} for sample in report["samples"]]


def test_the_summary_is_plain_text(run):
    write([row | {"question": "\x1b[2J[red]" + row["question"]} for row in ROWS])
    code, out, err = run(*TRAIN, "--samples", 1)
    assert code == 0 and out.startswith("Training example\n  prompt:   \\x1b[2J[red]Say 0.\n")
    assert "training loss: " in out and out.endswith("wrote out after 2 steps\n")
    assert "--eval-fraction" in err and "\x1b" not in out + err
    flags = "--overwrite", "--eval-fraction", 0.2, "--patience", 1, "--steps", 9, "--lr", 9
    out = run(*TRAIN, *flags)[1]
    assert out.count("Held-out example") == 2 and "stopped early at step 1" in out
    assert "(lowest at step 0: " in out and "out/held_out.jsonl" in out


def test_the_answers_stop_at_a_time_limit(run, monkeypatch):
    monkeypatch.setattr(before_after, "_SECONDS", 0)
    samples = json.loads(run(*TRAIN, "--json")[1])["samples"]
    assert [len(s[name]) for s in samples for name in ("before", "after")] == [2] * 6


@pytest.mark.parametrize(
    ("row", "prompt", "expected"),
    [
        ({"prompt": "Why?", "chosen": "So it is", "rejected": "So what"}, "Why?", "So it is"),
        ({"system": "Be brief", "prompt": "Why?", "completion": "So"}, "Why?", "So"),
        ({"text": "abcdefg"}, "abc", "defg"),
    ],
)
def test_a_question_is_found_in_each_kind_of_row(row, prompt, expected):
    model = tiny.talker(max_position_embeddings=256)
    examples = Examples(model, [row, row], resolve({}), preferences=True)
    examples.all()
    [question] = before_after.questions(model, examples.previews, 3)
    assert (question.prompt, question.expected) == (prompt, expected)


def test_a_classifier_is_asked_as_it_was_trained():
    model = templates.model("qwen3")
    model.generation_config["classifier_labels"] = ["cat", "dog"]
    options = resolve({"template_args": {"enable_thinking": False}})
    (examples := Examples(model, [{"text": "a", "label": "cat"}], options)).all()
    asked = before_after.questions(model, examples.previews, 1)
    assert before_after.answers(model, asked, options) in (["cat"], ["dog"])


def test_a_dry_run_counts_the_held_out_rows(run):
    err = run(*TRAIN, "--dry-run", "--eval-fraction", 0.25)[2]
    assert err.startswith("9 examples") and "3 more held out" in err


def test_both_models_are_held_to_a_classifiers_labels(run):
    write([{"text": f"Say {n}", "label": ("even", "odd")[n % 2]} for n in range(4)])
    samples = json.loads(run(*TRAIN, "--json")[1])["samples"]
    assert {s[name] for s in samples for name in ("before", "after")} <= {"even", "odd"}
    flags = "--model", "out", "--reference", VERSE, "--data", "rows.jsonl", "--json"
    assert json.loads(run("eval", *flags)[1])["reference"]["outside_labels"] == 0


def test_ctrl_c_says_what_is_saved(run, monkeypatch):
    def interrupt(message=""):
        raise KeyboardInterrupt

    monkeypatch.setattr("boostr.cli.ctrl_c.lift_deadline", interrupt)  # called after each step
    code, _, err = run(*TRAIN, "--samples", 0)
    assert code == 130 and "step 1 of 2 is saved in out" in err and "--resume" in err
