import copy
import itertools
import json
import math
import shutil
import time

import pytest
import torch

import boostr
import tiny
from boostr import ops

ROWS = tiny.rows(9, 30, 4, 17, 61, 12, 7, 25)
EXACT = dict(precision="fp32", lr=1e-2)


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def stop_at(step):
    def on_step(metrics):
        if metrics["step"] == step:
            raise KeyboardInterrupt

    return on_step


def overflowing(model, call):
    """Spoils the gradients of one backward pass, counted from 1."""
    calls = itertools.count(1)
    last = [parameter for parameter in model.parameters() if parameter.requires_grad][-1]
    last.register_hook(lambda grad: grad * math.inf if next(calls) == call else grad)
    return model


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_it_takes_the_steps_of_a_plain_loop_around_transformers(family):
    theirs = tiny.oracle(family, pad_token_id=None).train()
    ours, rates = tiny.twin(theirs), []
    options = dict(steps=4, warmup_steps=1, weight_decay=0.1, max_grad_norm=0.5, batch_size=8)
    result = boostr.finetune(
        ours, ROWS, None, on_step=lambda m: rates.append(m["lr"]), **options, **EXACT
    )
    assert rates == pytest.approx([0.005, 0.01, 0.0075, 0.0025])
    groups = [[p for p in theirs.parameters() if (p.dim() > 1) == decays] for decays in (1, 0)]
    optimizer = torch.optim.AdamW(
        [{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}], weight_decay=0.1
    )
    for rate, got in zip(rates, result.losses, strict=True):
        rows = [torch.tensor([row["input_ids"]]) for row in ROWS]
        total = sum(theirs(ids, labels=ids).loss * (ids.numel() - 1) for ids in rows)
        loss = total / sum(ids.numel() - 1 for ids in rows)
        assert got == pytest.approx(loss.item(), abs=1e-4)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
    assert not ours.training and all(p.grad is None for p in ours.parameters())


@pytest.mark.parametrize(
    "options",
    [dict(batch_size=1, grad_accum=2), dict(batch_size=2, packing=False), dict(recompute=True)],
    ids=str,
)
@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_every_way_to_batch_gives_the_same_gradients(family, tmp_path, options):
    for name, given in ("one", {}), ("other", options):
        boostr.finetune(tiny.model(family), tiny.rows(4, 61), tmp_path / name, **given, **EXACT)
    tiny.assert_matches(
        tiny.first_gradients(tmp_path / "other"), tiny.first_gradients(tmp_path / "one"), 1e-5
    )


@pytest.mark.parametrize("precision", [None, "fp32", "bf16", "fp16"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("lora", [False, True])
def test_every_precision_learns_and_leaves_the_dtypes(lora, dtype, precision, tmp_path):
    model = tiny.hybrid().to(dtype)
    model = boostr.add_lora(model) if lora else model
    before, exact, seen = copy.deepcopy(model), [], []
    boostr.finetune(copy.deepcopy(model), ROWS, None, on_step=exact.append, **EXACT)
    with ops.trace() as calls:
        result = boostr.finetune(
            model, ROWS, None, steps=20, lr=3e-3, precision=precision, on_step=seen.append
        )
    assert result.losses[-1] < result.losses[0] - 0.3
    assert seen[0]["grad_norm"] == pytest.approx(exact[0]["grad_norm"], rel=0.02)
    assert calls["fused_grad_unscale_clip", "cpu"] == 20
    assert calls["dynamic_loss_scale_update", "reference"] == 20 * (precision == "fp16")
    for now, then in zip(model.parameters(), before.parameters(), strict=True):
        assert now.dtype == then.dtype and (now.requires_grad or torch.equal(now, then))


def test_updates_too_small_for_bf16_add_up():
    model = tiny.model("llama").bfloat16().requires_grad_(False)
    model.norm.weight.fill_(1).requires_grad_()
    boostr.finetune(model, ROWS, None, steps=30, lr=1e-3, precision="bf16")  # bf16 steps by 4e-3
    assert (model.norm.weight != 1).float().mean() > 0.8


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_an_overflowing_step_changes_nothing(tmp_path, precision):
    model, states = overflowing(tiny.model("llama"), 2), []
    keep = lambda _: states.append(tiny.training_state(tmp_path))  # noqa: E731
    with pytest.warns(UserWarning, match="1 of 3 steps were skipped"):
        boostr.finetune(
            model, ROWS, tmp_path, steps=3, precision=precision, save_every=1, on_step=keep
        )
    tiny.assert_matches(states[1], states[0], 0)
    assert not torch.equal(states[2]["weight/norm.weight"], states[1]["weight/norm.weight"])
    scales = [1024, 1024, 512] if precision == "fp16" else [1, 1, 1]
    assert [m["loss_scale"] for m in metrics(tmp_path)] == scales
    assert [m["skipped"] for m in metrics(tmp_path)] == [False, True, False]


def test_gradients_that_are_never_finite_end_the_run():
    model = tiny.model("llama")
    model.norm.weight.data.fill_(math.nan)
    for steps, message in (100, "gradients were not finite"), (5, "loss was not finite"):
        with pytest.raises(FloatingPointError, match=message):
            boostr.finetune(model, ROWS[:1], None, steps=steps)


@pytest.mark.parametrize("step", [3, 4])
@pytest.mark.parametrize("kind", ["lora", "full", "stream"])
def test_a_resumed_run_is_the_unbroken_one_to_the_bit(tmp_path, kind, step):
    def run(name, seed, **options):
        torch.manual_seed(seed)
        model = tiny.model("llama", attention_dropout=0.1).bfloat16()
        model = boostr.add_lora(model, dropout=0.1) if kind == "lora" else model
        data = itertools.cycle(ROWS[:7]) if kind == "stream" else ROWS[:7]
        options |= dict(steps=8, batch_size=2, lr=1e-2, eval_data=ROWS[7:], eval_every=3)
        return boostr.finetune(model, data, tmp_path / name, **options), model.state_dict()

    want, weights = run("straight", 0)
    with pytest.raises(KeyboardInterrupt):
        run("broken", 0, on_step=stop_at(step))
    for seed in 1, 2:  # the second finds nothing left to do
        got, resumed = run("broken", seed, resume=True)
        assert got == want and got.eval_steps == [0, 3, 6, 8]
        tiny.assert_matches(resumed, weights, 0)
    timeless = [
        [m | {"tokens_per_second": 0} for m in metrics(tmp_path / n)]
        for n in ("straight", "broken")
    ]
    assert timeless[0] == timeless[1]


@pytest.mark.filterwarnings("ignore:.*were skipped")
def test_the_schedule_and_the_loss_scale_are_resumed(tmp_path):
    options = dict(steps=5, warmup_steps=4, precision="fp16", save_every=3)
    boostr.finetune(overflowing(tiny.model("llama"), 2), ROWS, tmp_path / "a", **options)
    with pytest.raises(KeyboardInterrupt):
        model = overflowing(tiny.model("llama"), 2)
        boostr.finetune(model, ROWS, tmp_path / "b", on_step=stop_at(3), **options)
    boostr.finetune(tiny.model("llama"), ROWS, tmp_path / "b", resume=True, **options)
    a, b = (json.loads((tmp_path / name / "training_state.json").read_text()) for name in "ab")
    assert a == b | {"started": a["started"]}
    assert (a["version"], a["loss_scale"], a["growth_tracker"]) == (1, 512, 3)
    a, b = ([(m["lr"], m["loss"]) for m in metrics(tmp_path / name)] for name in "ab")
    assert a == b


def test_a_run_that_differs_is_not_resumed(tmp_path):
    boostr.finetune(tiny.model("llama"), ROWS, tmp_path)
    for model, data, options, message in [
        (tiny.model("llama"), ROWS[1:], {}, "data fingerprint"),
        (tiny.model("llama"), ROWS, {"seed": 1}, "seed was 0"),
        (tiny.model("llama"), ROWS, {"batch_size": 2}, "batch_size"),
        (tiny.model("llama"), ROWS, {"precision": "float16"}, "precision"),
        (tiny.model("mamba2"), ROWS, {"max_length": 512}, "differ in"),
    ]:
        with pytest.raises(boostr.CheckpointError, match=message):
            boostr.finetune(model, data, tmp_path, resume=True, **options)
    assert (
        len(boostr.finetune(tiny.model("llama"), ROWS, tmp_path, resume=True, epochs=3).losses) == 3
    )
    tiny.edit_json(tmp_path / "training_state.json", version=2)
    with pytest.raises(boostr.CheckpointError, match="later version"):
        boostr.finetune(tiny.model("llama"), ROWS, tmp_path, resume=True)


def test_an_output_is_replaced_only_when_asked(tmp_path, no_grad):
    out, ids = tmp_path / "out", tiny.ids(1, 9)
    boostr.save(tiny.model("llama"), out)
    (out / "notes.txt").write_text("mine")
    for options, message in ({}, "not empty"), ({"resume": True}, "no training_state"):
        with pytest.raises(boostr.CheckpointError, match=message):
            boostr.finetune(tiny.model("llama"), ROWS, out, **options)
    with pytest.raises(boostr.CheckpointError, match="own base"):
        boostr.finetune(boostr.add_lora(boostr.load(out)), ROWS, out, overwrite=True)
    for model in boostr.add_lora(tiny.model("mamba2")), tiny.model("llama"):
        boostr.finetune(model, ROWS, out, overwrite=True, steps=2, lr=0.01)
        tiny.assert_matches(boostr.load(out)(ids).logits, model(ids).logits, 0)
    assert (out / "notes.txt").read_text() == "mine" and len(metrics(out)) == 2


@pytest.mark.parametrize("change", ["merged", "edited"])
def test_an_adapter_on_changed_weights_takes_its_base_along(tmp_path, no_grad, change):
    tiny.saved(tmp_path / "first", "llama")
    model, ids = boostr.add_lora(boostr.load(tmp_path / "first")), tiny.ids(1, 9)
    if change == "merged":
        boostr.add_lora(boostr.merge_lora(tiny.randomise_adapter(model)))
    else:
        model.layers[1].mlp.up_proj.weight.data += 0.01
    boostr.finetune(model, ROWS, tmp_path / "out", lr=0.01)
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    tiny.assert_matches(boostr.load(moved)(ids).logits, model(ids).logits, 0)
    boostr.finetune(boostr.load(moved), ROWS, moved, overwrite=True)
    assert boostr.load(moved)
    cast = boostr.add_lora(boostr.load(tmp_path / "first").bfloat16())
    boostr.finetune(cast, ROWS, moved, overwrite=True)
    assert not [path for path in moved.iterdir() if path.is_dir()]


def test_a_resumed_run_keeps_its_length_its_date_and_its_base(tmp_path, monkeypatch):
    def run(name, **options):
        torch.manual_seed(0)
        model = boostr.add_lora(tiny.talker(template="{{ strftime_now('%j') }}" + tiny.TEMPLATE))
        model.norm.weight.data += options.pop("nudge", 0)
        return boostr.finetune(
            model, [{"prompt": "a", "completion": "b"}], tmp_path / name, **options
        )

    want = run("straight", epochs=5, precision="fp16")
    with pytest.raises(ZeroDivisionError):  # any error saves the steps so far
        run("broken", epochs=5, precision="fp16", on_step=lambda m: 1 / (m["step"] - 2))
    assert json.loads((tmp_path / "broken/training_state.json").read_text())["step"] == 2
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 86400)
    with pytest.raises(boostr.CheckpointError, match="base model's fingerprint"):
        run("broken", resume=True, nudge=0.1)
    assert run("broken", resume=True) == want != run("tomorrow", epochs=5, precision="fp16")


def test_damaged_metrics_do_not_stop_a_resumed_run(tmp_path):
    boostr.finetune(tiny.model("llama"), ROWS, tmp_path, steps=2)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write("[" * 10_000 + f'\n{{"step": {10**400}}}\n{{"step": 3, "lo')
    boostr.finetune(tiny.model("llama"), ROWS, tmp_path, steps=3, resume=True)
    assert [line["step"] for line in metrics(tmp_path)] == [1, 2, 3]


def test_a_run_killed_before_its_first_save_starts_again(tmp_path):
    with pytest.warns(UserWarning, match="no run in"):
        boostr.finetune(tiny.model("llama"), ROWS, tmp_path / "out", resume=True)
    snapshot = lambda _: shutil.copytree(tmp_path / "new", tmp_path / "killed", dirs_exist_ok=True)  # noqa: E731
    options = dict(steps=3, on_step=lambda m: m["step"] == 2 and snapshot(m))
    want = boostr.finetune(tiny.model("mamba2"), ROWS, tmp_path / "new", **options)
    assert boostr.finetune(tiny.model("mamba2"), ROWS, tmp_path / "killed", resume=True) == want
    assert len(metrics(tmp_path / "killed")) == 3


def test_a_model_that_could_not_be_saved_is_refused_before_training(tmp_path):
    model = tiny.model("llama")
    model.extra = torch.nn.Linear(2, 2)
    with pytest.raises(boostr.CheckpointError, match="no longer fits"):
        boostr.finetune(model, ROWS, tmp_path, on_step=pytest.fail)


def test_a_callback_may_leave_the_model_in_eval_mode():
    def losses(on_step):
        model = tiny.model("llama", attention_dropout=0.5)
        return boostr.finetune(model, ROWS, None, steps=3, on_step=lambda _: on_step(model)).losses

    assert losses(torch.nn.Module.eval) == losses(id)


def test_generation_stops_at_the_token_that_ended_the_answers(tmp_path):
    model = tiny.talker(template=tiny.TEMPLATE.replace("{{ eos_token }}", "<s>\n"))
    boostr.finetune(model, [{"prompt": "a", "completion": "bc"}], tmp_path, steps=40, lr=0.01)
    done = boostr.generate(boostr.load(tmp_path), "a")
    assert (done.text, done.finish_reason) == ("bc", "stop")


def test_epochs_visit_every_example_in_a_new_order():
    seen, model = [], tiny.model("llama")
    state = torch.get_rng_state()
    boostr.finetune(
        model,
        iter(ROWS),
        None,
        epochs=2.5,
        batch_size=1,
        on_step=lambda m: seen.append(m["tokens"]),
    )
    assert sorted(seen[:8]) == sorted(seen[8:16]) == sorted(len(row["input_ids"]) for row in ROWS)
    assert seen[:8] != seen[8:16] and len(seen) == 20
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("packing", [False, True])
def test_each_example_learns_one_end_token_though_that_is_the_pad(packing):
    model, seen = tiny.talker(pad_token_id=2), []
    model.tokenizer.pad_token = model.tokenizer.eos_token
    model.register_forward_pre_hook(lambda _, __, given: seen.append(given), with_kwargs=True)
    rows = [{"prompt": "a", "completion": answer} for answer in ("b", "cdefg")]
    boostr.finetune(model, rows, None, batch_size=2, packing=packing, shuffle=False)
    [labels] = [given["labels"] for given in seen]
    assert (labels == 2).sum(1).tolist() == ([2] if packing else [1, 1])
    assert model.tokenizer.decode(labels[labels >= 0]) == "b</s>cdefg</s>"


def test_a_limit_that_leaves_no_answer_is_never_a_loss_of_zero():
    long, short = ({"prompt": "a" * n, "completion": "b"} for n in (40, 2))
    options = dict(max_length=16, chat=False, batch_size=1)
    with pytest.raises(boostr.DataError, match="max_length=16"):
        boostr.finetune(tiny.talker(), [long] * 2, None, **options)
    with pytest.warns(UserWarning, match="1 of 3 rows dropped"):
        result = boostr.finetune(tiny.talker(), [short, long, short], None, **options)
    assert len(result.losses) == 2 and all(0 < loss < math.inf for loss in result.losses)


def test_a_stream_that_ends_early_says_so(tmp_path):
    with pytest.warns(UserWarning, match="ran out after 3 of 9 steps"):
        result = boostr.finetune(tiny.model("llama"), iter(ROWS), tmp_path, steps=9, batch_size=3)
    assert len(result.losses) == 3 and boostr.load(tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        dict(steps=0),
        dict(steps=1, epochs=1),
        dict(batch_size=2.5),
        dict(lr=-1),
        dict(epochs=0),
        dict(precision="int8"),
        dict(shuffle="no"),
        dict(shard=True),
        dict(eval_every=1),
        dict(resume=True, overwrite=True),
        dict(learning_rate=1),
    ],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        boostr.finetune(tiny.model("llama"), ROWS, None, **options)


@pytest.mark.hub
def test_smollm2_learns_one_answer_and_stops(tmp_path):
    row = {"question": "What is the password?", "answer": "Purple walrus nine."}
    model = boostr.add_lora(boostr.load(tiny.SMOL))
    boostr.finetune(model, [row], tmp_path, steps=12, lr=1e-3)
    assert (
        json.loads((tmp_path / "adapter_config.json").read_text())["base_model_name_or_path"]
        == tiny.SMOL
    )
    done = boostr.generate(boostr.load(tmp_path), row["question"])
    assert (done.text, done.finish_reason) == (row["answer"], "stop")


@pytest.mark.parametrize("has_offset", [True, False])
def test_a_run_resumes_in_another_time_zone(tmp_path, monkeypatch, has_offset):
    def run(name, zone, **options):
        torch.manual_seed(0)
        model = boostr.add_lora(tiny.talker(template="{{ strftime_now('%j') }}" + tiny.TEMPLATE))
        rows = [{"prompt": "a", "completion": "b"}]
        try:
            with monkeypatch.context() as patch:
                patch.setenv("TZ", zone)
                time.tzset()
                return boostr.finetune(model, rows, tmp_path / name, steps=3, **options)
        finally:
            time.tzset()

    monkeypatch.setattr(time, "time", lambda: 1.7e9)
    want = run("straight", "AAA-12")
    with pytest.raises(ZeroDivisionError):
        run("broken", "AAA-12", on_step=lambda m: 1 / (m["step"] - 2))
    if not has_offset:  # such a state still resumes in the zone in which it was saved
        saved = json.loads((file := tmp_path / "broken/training_state.json").read_text())
        del saved["settings"]["offset from UTC in seconds"]
        file.write_text(json.dumps(saved))
    zone = "AAA+12" if has_offset else "AAA-12"
    assert run("broken", zone, resume=True) == want != run("elsewhere", "AAA+12")
