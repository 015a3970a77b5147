"""keep_best and patience, on a run that soon learns its rows by heart."""

import json
import math

import pytest
import torch

import boostr
import tiny
from boostr.training.best import best_step, evaluations_since_best

# Random tokens from a small set: the set can be learnt, and their order only memorised.
ROWS = torch.randint(3, 11, (12, 12), generator=torch.Generator().manual_seed(0)).tolist()
RUN = dict(eval_data=ROWS[4:], steps=20, lr=2e-2, eval_every=2, precision="fp32")


def start(lora=False, dtype=torch.float32):
    torch.manual_seed(0)
    model = tiny.model("llama", num_hidden_layers=1).to(dtype)
    return boostr.add_lora(model, targets=["up_proj", "v_proj", "lm_head"]) if lora else model


def train(model, output=None, **options):
    return boostr.finetune(model, ROWS[:4], output, **RUN | options)


def weights(model):
    return {name: p.detach().clone() for name, p in model.named_parameters()}


def history(model, **options):
    """Return the result of a run without keep_best, and the weights after each step."""
    seen = [weights(model)]
    return train(model, on_step=lambda _: seen.append(weights(model)), **options), seen


def stop_at(step, error=KeyboardInterrupt):
    def stop(metrics):
        if metrics["step"] == step:
            raise error

    return stop


@pytest.fixture(scope="module")
def plain():
    result, seen = history(start())
    assert 0 < result.best_step < 12 and result.kept_step == 20
    return result, seen


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("saved", [False, True])
def test_the_run_is_unchanged_and_ends_with_the_best_weights(tmp_path, lora, saved):
    want, seen = history(start(lora))
    result = train(model := start(lora), tmp_path if saved else None, keep_best=True)
    assert (result.losses, result.eval_losses) == (want.losses, want.eval_losses)
    assert result.kept_step == result.best_step == want.best_step < 20
    assert result.eval_losses[result.eval_steps.index(result.best_step)] == min(want.eval_losses)
    for ended in (model, boostr.load(tmp_path)) if saved else [model]:
        tiny.assert_matches(weights(ended), seen[result.best_step], 0)
    assert not [*tmp_path.glob(".*")]


def test_the_best_weights_keep_the_models_dtype(tmp_path):
    result = train(model := start(dtype=torch.bfloat16), tmp_path, keep_best=True)
    kinds = {k.split("/")[0]: t.dtype for k, t in tiny.training_state(tmp_path).items()}
    assert (kinds["best"], kinds["weight"]) == (torch.bfloat16, torch.float32)
    tiny.assert_matches(weights(boostr.load(tmp_path)), weights(model), 0)
    assert train(model, steps=1).eval_losses[0] == pytest.approx(min(result.eval_losses), abs=0.02)


@pytest.mark.parametrize("after_best", [-1, 0, 5])
def test_an_interrupted_run_has_its_best_so_far_and_resumes_exactly(tmp_path, plain, after_best):
    (want, seen), step = plain, plain[0].best_step + after_best
    with pytest.raises(KeyboardInterrupt):
        train(model := start(), tmp_path, keep_best=True, on_step=stop_at(step))
    so_far = seen[min(step // 2 * 2, want.best_step)]
    for ended in model, boostr.load(tmp_path):
        tiny.assert_matches(weights(ended), so_far, 0)
    result = train(model := start(), tmp_path, resume=True)  # which inherits keep_best
    assert (result.losses, result.kept_step) == (want.losses, want.best_step)
    for ended in model, boostr.load(tmp_path):
        tiny.assert_matches(weights(ended), seen[want.best_step], 0)


def test_a_run_that_diverges_leaves_its_best_step(tmp_path, plain):
    want, seen = plain
    with pytest.raises(FloatingPointError):
        train(model := start(), tmp_path, keep_best=True, on_step=stop_at(15, FloatingPointError))
    for ended in model, boostr.load(tmp_path):
        tiny.assert_matches(weights(ended), seen[want.best_step], 0)


def test_a_run_that_only_gets_worse_keeps_the_untrained_weights(tmp_path):
    with pytest.warns(UserWarning, match="no step lowered"):
        result = train(start(), tmp_path, keep_best=True, lr=5.0, steps=4)
    assert result.kept_step == 0
    tiny.assert_matches(weights(boostr.load(tmp_path)), weights(start()), 0)


def test_keep_best_can_be_turned_off_and_on_when_resuming(tmp_path, plain):
    train(start(), tmp_path, keep_best=True)
    with pytest.raises(boostr.CheckpointError, match="keeps its best step"):
        train(start(), tmp_path, resume=True, eval_data=None, eval_every=None)
    with pytest.raises(boostr.CheckpointError, match="held-out data"):
        train(start(), tmp_path, resume=True, eval_data=ROWS[5:])
    for keep_best in False, True:  # the earlier best weights are gone after the first
        result = train(start(), tmp_path, resume=True, keep_best=keep_best)
        assert (result.best_step, result.kept_step) == (plain[0].best_step, 20)
        tiny.assert_matches(weights(boostr.load(tmp_path)), plain[1][20], 0)


def test_patience_stops_a_run_until_it_is_given_more(tmp_path, plain):
    want, seen = plain
    for patience, resume in (2, False), (2, True), (3, True):
        result = train(model := start(), tmp_path, patience=patience, resume=resume)
        end = want.best_step + 2 * patience
        assert (result.losses, result.stop_reason) == (want.losses[:end], "patience")
        assert json.loads((tmp_path / "training_state.json").read_text())["step"] == end
        tiny.assert_matches(weights(model), seen[end], 0)
    assert train(start(), tmp_path, resume=True) == want


def test_a_stream_that_runs_out_is_the_reason_to_stop():
    with pytest.warns(UserWarning, match="ran out"):
        result = boostr.finetune(start(), iter(ROWS), None, steps=5)
    assert (result.stop_reason, result.kept_step, result.best_step) == ("data", 2, None)


@pytest.mark.parametrize("option", [dict(keep_best=True), dict(patience=99)])
def test_these_options_evaluate_ten_times_by_default(option):
    assert train(start(), eval_every=None, **option).eval_steps == [*range(0, 21, 2)]
    with pytest.raises(ValueError, match="needs eval_data or eval_fraction"):
        boostr.finetune(start(), ROWS, None, **option)


def test_a_tie_or_a_loss_that_is_not_finite_is_no_improvement():
    losses = {0: math.nan, 2: 1.0, 4: 1.0, 6: math.nan, 8: math.inf}
    assert (best_step(losses), evaluations_since_best(losses)) == (2, 3)
    assert best_step({0: math.nan}) is None


@pytest.mark.parametrize("lora", [False, True])
def test_a_run_on_preferences_keeps_its_best_step_and_resumes(tmp_path, lora):
    rows = [{"prompt": f"Say {n}", "chosen": f"{n}!", "rejected": f"{n % 3}?"} for n in range(8)]

    def tuned(output, **options):
        torch.manual_seed(0)
        model = tiny.talker(num_hidden_layers=1)
        options |= dict(eval_fraction=0.25, keep_best=True, steps=4, lr=1e-3, batch_size=2)
        model = boostr.add_lora(model) if lora else model
        return boostr.finetune(model, rows, output, **options), weights(model)

    want, ended = tuned(None)
    assert want.eval_losses[0] == pytest.approx(math.log(2), abs=1e-4) and want.kept_step > 0
    with pytest.raises(KeyboardInterrupt):
        tuned(tmp_path, on_step=stop_at(2))
    result, resumed = tuned(tmp_path, resume=True)
    assert result == want
    tiny.assert_matches(resumed, ended, 0)
