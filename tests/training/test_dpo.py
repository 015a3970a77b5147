"""Training on preference pairs. test_distributed.py runs it on two ranks."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file, save_file

import boostr
import tiny

ROWS = [
    {"prompt": f"What is {n} + {n * n}?", "chosen": f" {n + n * n}", "rejected": " No" + "!" * n}
    for n in range(7)
]
EXACT = dict(precision="fp32", lr=3e-3, batch_size=2)
START = math.log(2)


def model_of(kind, family="llama", **lora):
    torch.manual_seed(0)
    model = tiny.talker(family, template=None)
    if kind in ("int8", "int4"):
        boostr.quantize(model, kind)
    if kind == "full":
        return model
    boostr.add_lora(model, rank=4, **lora)
    return model if kind == "lora" else tiny.randomise_adapter(model)


def stop_at(step):
    def on_step(metrics):
        if metrics["step"] == step:
            raise KeyboardInterrupt

    return on_step


@pytest.mark.parametrize("kind", ["lora", "full"])
def test_the_losses_and_rewards_are_those_of_trl(tmp_path, kind):
    import datasets
    import peft
    import transformers
    import trl

    boostr.save(model_of("full"), tmp_path / "base")
    ours = boostr.load(tmp_path / "base", dtype="float32")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    if kind == "lora":  # one that has been trained already, so the reference is not the base
        boostr.save_adapter(tiny.randomise_adapter(boostr.add_lora(ours)), tmp_path / "adapter")
        theirs = peft.PeftModel.from_pretrained(theirs, tmp_path / "adapter", is_trainable=True)
    rows = [
        row | {"chosen": "=" + row["chosen"], "rejected": "=" + row["rejected"]} for row in ROWS
    ]
    seen, rate = [], 1e-3
    options = dict(precision="fp32", lr=rate, warmup_steps=0, shuffle=False, beta=0.3)
    boostr.finetune(ours, rows[:6], None, epochs=2, batch_size=3, on_step=seen.append, **options)

    config = trl.DPOConfig(
        tmp_path / "out",
        **dict(num_train_epochs=2, per_device_train_batch_size=3, learning_rate=rate, beta=0.3),
        **dict(use_cpu=True, bf16=False, report_to=[], save_strategy="no", disable_tqdm=True),
        **dict(logging_steps=1, lr_scheduler_type="cosine", train_sampling_strategy="sequential"),
    )
    data, tokenizer = datasets.Dataset.from_list(rows[:6]), tiny.tokenizer()
    tokenizer.pad_token = "<unk>"
    trainer = trl.DPOTrainer(theirs, args=config, train_dataset=data, processing_class=tokenizer)
    trainer.train()
    names = dict(loss="loss", grad_norm="grad_norm", lr="learning_rate")
    names |= dict(reward_accuracy="rewards/accuracies", reward_margin="rewards/margins")
    names |= dict(chosen_reward="rewards/chosen", rejected_reward="rewards/rejected")
    for got, want in zip(seen, trainer.state.log_history[:4], strict=True):
        want = {name: want[key] for name, key in names.items()}
        assert {name: got[name] for name in names} == pytest.approx(want, rel=1e-3, abs=1e-4)
    assert seen[-1]["loss"] < 0.6


@pytest.mark.parametrize(
    ("kind", "precision", "family"),
    [
        ("tuned", "bf16", "llama"),
        ("tuned", "fp16", "llama"),
        ("tuned", "bf16", "mamba2"),
        ("int8", "bf16", "llama"),
        ("int4", "fp32", "llama"),
        ("full", "bf16", "llama"),
    ],
)
def test_a_model_that_has_not_moved_has_no_reward(kind, precision, family):
    model, seen = model_of(kind, family, **{} if kind == "full" else {"dropout": 0.5}), []
    options = dict(lr=0, batch_size=3, precision=precision, eval_data=ROWS[2:])
    result = boostr.finetune(model, ROWS, None, on_step=seen.append, **options)
    assert result.losses + result.eval_losses == pytest.approx([START] * 5, abs=1e-12)
    assert all(step["chosen_reward"] == 0 for step in seen)


def test_it_learns_to_prefer_the_chosen_answers(tmp_path):
    options = dict(epochs=6, eval_data=ROWS[5:], **EXACT | {"lr": 1e-2})
    result = boostr.finetune(model_of("lora"), ROWS[:5], tmp_path, **options)
    last = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["eval_reward_accuracy"] == 1 and last["eval_reward_margin"] > 0.5
    assert result.eval_losses[-1] < 0.5 < result.eval_losses[0]


class Delayed(torch.nn.Module):
    """It would mix the documents of a packed row."""

    def forward(self, x):
        return torch.nn.functional.pad(x, (0, 0, 1, -1))


@pytest.mark.parametrize("own_layer", [False, True])
def test_the_way_that_pairs_are_batched_changes_no_loss(own_layer):
    def losses(**options):
        model = model_of("full")
        if own_layer:
            model.layers[0].mlp = Delayed()
        return boostr.finetune(model, ROWS, None, **EXACT | options).losses

    want = losses(packing=False, batch_size=1, grad_accum=2)
    assert losses() == pytest.approx(want, abs=1e-4)
    assert losses(recompute=True) == pytest.approx(want, abs=1e-4)


@pytest.mark.parametrize("kind", ["tuned", "full"])
@pytest.mark.parametrize("streams", [False, True])
def test_a_resumed_run_is_exact(tmp_path, kind, streams):
    def run(model, folder, **more):
        data = iter(ROWS * 2) if streams else ROWS
        options = dict(EXACT, precision="bf16", steps=6, eval_data=ROWS[:3], eval_every=2)
        return boostr.finetune(model, data, tmp_path / folder, **options, **more)

    want, model = run(model_of(kind), "whole"), model_of(kind)
    with pytest.raises(KeyboardInterrupt):
        run(model, "parts", on_step=stop_at(2))
    got = run(model, "parts", resume=True)  # this model no longer has its starting weights
    assert (got.losses, got.eval_losses) == (want.losses, want.eval_losses)
    tiny.assert_matches(*(tiny.training_state(tmp_path / name) for name in ("whole", "parts")), 0)


def test_only_an_adapter_can_be_resumed_on_pairs_that_it_never_scored(tmp_path):
    for kind in "lora", "full":
        boostr.finetune(model_of(kind), ROWS, tmp_path / kind, steps=1, **EXACT)
    more = dict(steps=2, resume=True, **EXACT)
    assert boostr.finetune(model_of("lora"), ROWS, tmp_path / "lora", **more).losses[1] != START
    with pytest.raises(boostr.CheckpointError, match="never scored"):
        boostr.finetune(model_of("full"), ROWS, tmp_path / "full", **more)
    with pytest.raises(boostr.CheckpointError, match="beta was"):
        boostr.finetune(model_of("lora"), ROWS, tmp_path / "lora", beta=0.2, **more)
    path = tmp_path / "lora" / "training_state.safetensors"
    save_file({k: t.clone() for k, t in load_file(path).items() if "log_probs" not in k}, path)
    with pytest.raises(boostr.CheckpointError, match="no reference"):
        boostr.finetune(model_of("lora"), ROWS, tmp_path / "lora", **more)


def test_an_interrupt_while_the_start_is_swapped_in_loses_no_training():
    want, model, steps = model_of("tuned"), model_of("tuned"), []
    with pytest.raises(KeyboardInterrupt):
        boostr.finetune(want, ROWS, None, on_step=stop_at(1), **EXACT)

    def interrupt(*_):
        if steps:
            raise KeyboardInterrupt

    model.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        boostr.finetune(model, ROWS, None, on_step=steps.append, **EXACT)
    tiny.assert_matches(model.state_dict(), want.state_dict(), 0)


def test_both_kinds_of_data_cannot_share_a_run():
    plain = [{"prompt": "Hi", "completion": "Yes"}]
    for data, held_out in (ROWS, plain), (plain, ROWS):
        with pytest.raises(boostr.DataError, match="give the same kind"):
            boostr.finetune(model_of("lora"), data, None, eval_data=held_out)
    with pytest.raises(ValueError, match="beta is for preferences"):
        boostr.finetune(model_of("lora"), plain, None, beta=0.1)
