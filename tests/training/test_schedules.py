from typing import get_args

import pytest
import torch
import transformers

import boostr
import tiny
from boostr.training.schedules import Schedule, learning_rate


@pytest.mark.parametrize("warmup", [0, 10])
@pytest.mark.parametrize("name", get_args(Schedule))
def test_after_the_warm_up_the_rates_are_those_of_transformers(name, warmup):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    extra = {"num_decay_steps": (60 - warmup) // 5, "decay_type": "linear"}
    theirs = transformers.get_scheduler(
        name, optimizer, warmup, 60, extra if "stable" in name else None
    )
    want = [0.5 * theirs.lr_lambdas[0](done) for done in range(warmup, 60)]
    rates = [learning_rate(name, 0.5, done, 60, warmup) for done in range(60)]
    assert rates[warmup:] == pytest.approx(want)
    assert rates[:warmup] == pytest.approx([0.5 * n / 11 for n in range(1, warmup + 1)])


def test_only_constant_has_no_warm_up_by_default():
    first = {name: learning_rate(name, 1.0, 0, 100, None) for name in get_args(Schedule)}
    assert first.pop("constant") == 1 and set(first.values()) == {1 / 6}


def test_a_run_follows_its_schedule_and_resumes_with_no_other(tmp_path):
    model, rows, seen = tiny.model("llama"), tiny.rows(5), []
    boostr.finetune(
        model, rows, tmp_path, steps=4, lr=0.004, schedule="linear", on_step=seen.append
    )
    assert [metrics["lr"] for metrics in seen] == pytest.approx([0.004, 0.003, 0.002, 0.001])
    with pytest.raises(boostr.CheckpointError, match="schedule was linear"):
        boostr.finetune(model, rows, tmp_path, lr=0.004, resume=True)
    with pytest.raises(TypeError, match="did you mean 'schedule'"):
        boostr.finetune(model, rows, None, lr_scheduler_type="linear")
    with pytest.raises(ValueError, match="schedule must be 'cosine', 'linear'"):
        boostr.finetune(model, rows, None, schedule="polynomial")
