"""TRL's reference model is a copy of the model in memory."""

import copy
import gc
import math
from pathlib import Path

import datasets
import pytest
import torch
import trl

import boostr
import tiny

PAIRS = datasets.Dataset.from_list([{"prompt": "Hi", "chosen": " Yes", "rejected": " No way"}] * 2)
QUIET = dict(
    use_cpu=True, bf16=False, report_to=[], save_strategy="no", disable_tqdm=True, logging_steps=1
)


def tuned(folder, kind):
    model = tiny.talker()
    model.tokenizer.pad_token = "<unk>"
    if kind != "built":
        boostr.save(model, folder / "base")
        model = boostr.load(folder / "base", quant="int4" if kind == "int4" else None)
    model = model if kind in ("full", "built") else boostr.add_lora(model)
    boostr.finetune(
        model, [{"prompt": "Hi", "completion": " No way"}], None, steps=4, lr=2e-2, chat=False
    )
    return model


@pytest.mark.parametrize("kind", ["lora", "full", "int4", "built"])
def test_dpo_starts_from_the_tuned_model(tmp_path, kind):
    config = trl.DPOConfig(tmp_path / "out", max_steps=2, learning_rate=1e-2, **QUIET)
    trainer = trl.DPOTrainer(
        boostr.as_transformers(tuned(tmp_path, kind)), args=config, train_dataset=PAIRS
    )
    before = copy.deepcopy(trainer.ref_model.state_dict())
    trainer.train()
    first, second = (entry["loss"] for entry in trainer.state.log_history[:2])
    assert first == pytest.approx(math.log(2), abs=1e-4) and second < first - 1e-3
    torch.testing.assert_close(trainer.ref_model.state_dict(), before, atol=0, rtol=0)


def test_grpo_starts_with_no_divergence(tmp_path):
    sizes = dict(num_generations=2, per_device_train_batch_size=2, max_completion_length=4)
    config = trl.GRPOConfig(tmp_path / "out", max_steps=1, beta=0.1, **sizes, **QUIET)
    reward = lambda completions, **_: [float(len(text)) for text in completions]  # noqa: E731
    trainer = trl.GRPOTrainer(
        boostr.as_transformers(tuned(tmp_path, "lora")), reward, config, PAIRS
    )
    trainer.train()
    assert trainer.state.log_history[0]["kl"] == pytest.approx(0, abs=1e-6)


def test_each_wrapper_has_its_own_stand_in_for_as_long_as_it_lives():
    wrapper = boostr.as_transformers(tiny.model("llama"))
    folders = [Path(w.config.name_or_path) for w in (wrapper, copy.deepcopy(wrapper))]
    gc.collect()
    assert [folder.exists() for folder in folders] == [True, False]


@pytest.mark.filterwarnings("ignore:a trainer's checkpoints")
def test_a_patch_that_a_copy_would_share_is_refused():
    model = tiny.model("llama")
    model.layers[0].mlp.forward = lambda x, inner=model.layers[0].mlp.forward: inner(x)
    wrapper = boostr.as_transformers(model)
    with pytest.raises(ValueError, match="pass ref_model"):
        trl.trainer.utils.create_model_from_path(wrapper.config.name_or_path)
