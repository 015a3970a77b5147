"""report_to="tensorboard", checked by reading the event files with TensorBoard's own reader."""

import json
import sys
from collections import defaultdict

import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import boostr
import tiny

ROWS = tiny.rows(9, 7, 8, 6)
RUN = dict(steps=6, eval_data=ROWS, eval_every=3, save_every=2, report_to="tensorboard")


def train(output, **options):
    return boostr.finetune(tiny.model("llama"), ROWS, output, **RUN | options)


def curves(folder):
    found = defaultdict(list)
    for path in sorted(folder.glob("tensorboard/*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                found[value.tag].append((event.step, pytest.approx(value.simple_value)))
    return found


def test_each_step_is_written_once_although_some_are_taken_again(tmp_path):
    def crash(metrics):
        if metrics["step"] == 3:
            raise FloatingPointError  # which, like a kill, saves nothing

    with pytest.raises(FloatingPointError):
        train(tmp_path, on_step=crash)
    assert [step for step, _ in curves(tmp_path)["train/loss"]] == [1, 2, 3]
    result, found = train(tmp_path, resume=True), curves(tmp_path)
    assert found["train/loss"] == [*enumerate(result.losses, 1)]
    assert found["eval/loss"] == [*zip([0, 3, 6], result.eval_losses, strict=True)]
    lines = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert found["train/learning_rate"] == [(m["step"], m["lr"]) for m in lines if "lr" in m]


def test_overwriting_a_run_replaces_its_curves(tmp_path):
    train(tmp_path)
    result = train(tmp_path, steps=2, overwrite=True, report_to=["tensorboard"])
    assert curves(tmp_path)["train/loss"] == [*enumerate(result.losses, 1)]
    train(tmp_path, steps=1, overwrite=True, report_to="none")
    assert not curves(tmp_path)


def test_what_cannot_be_reported_is_refused_before_training(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="needs an output folder"):
        train(None)
    with pytest.raises(ValueError, match="report_to must be 'tensorboard' or 'none', not 'wandb'"):
        train(tmp_path, report_to="wandb")
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(ImportError, match="boostr's tensorboard extra"):
        train(tmp_path)
    assert not [*tmp_path.iterdir()]
