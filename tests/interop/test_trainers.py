"""Trainer and TRL's SFTTrainer, on the wrapper and on transformers' own model."""

import gc

import datasets
import peft
import pytest
import torch
import transformers
import trl

import boostr
import tiny
import zoo
from boostr import ops
from tiny import assert_matches

LENGTHS = 3, 17, 9, 4, 12, 6, 15, 5
SETTINGS = dict(
    max_steps=3,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    learning_rate=3e-3,
    weight_decay=0.1,
    logging_steps=1,
    eval_strategy="steps",
    eval_steps=3,
    save_strategy="no",
    use_cpu=True,
    disable_tqdm=True,
)
LLAMA_3 = dict(
    tie_word_embeddings=True,
    pad_token_id=tiny.rows(3)[0]["input_ids"][0],  # an input too, as an end token often is
    rope_parameters=dict(
        rope_type="llama3",
        rope_theta=500.0,
        factor=8.0,
        low_freq_factor=1.0,
        high_freq_factor=4.0,
        original_max_position_embeddings=16,
    ),
)


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """Trainer collects garbage, which over all that is imported takes longer than these runs."""
    gc.freeze()
    yield
    gc.unfreeze()


def collate(rows):
    ids = [torch.tensor(row["input_ids"]) for row in rows]
    labels = torch.nn.utils.rnn.pad_sequence(ids, True, -100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}


def trainer(model, folder, **changes):
    arguments, rows = (
        transformers.TrainingArguments(folder, **SETTINGS | changes),
        tiny.rows(*LENGTHS),
    )
    return transformers.Trainer(model, arguments, collate, rows, rows[:3])


def sft(model, folder, peft_config=None, **changes):
    rows = datasets.Dataset.from_list(tiny.rows(*LENGTHS))
    arguments = trl.SFTConfig(folder, **SETTINGS | {"bf16": False} | changes)
    return trl.SFTTrainer(
        model, arguments, None, rows, rows, tiny.tokenizer(), peft_config=peft_config
    )


def history(run, **options):
    run.train(**options)
    keys = "loss", "grad_norm", "eval_loss", "entropy", "mean_token_accuracy", "aux_loss"
    logged = run.state.log_history
    return torch.tensor([float(line[key]) for line in logged for key in keys if key in line])


def on_references(calls):
    return {op for op, backend in calls if backend == "reference"}


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", LLAMA_3),
        ("mamba2", {}),
        ("qwen3_moe", {}),
        ("nemotron_h", {}),
    ],
)
def test_trainer_reaches_the_same_losses_saves_and_resumes(name, changes, pair, tmp_path, caplog):
    ours, theirs = pair(name, **changes)
    with ops.trace() as calls:
        got = history(trainer(ours, tmp_path, save_strategy="steps", save_steps=2))
    assert calls["linear_cross_entropy", "cpu"] == 6 and not on_references(calls) - {"write_cache"}
    assert_matches(got, history(trainer(theirs, tmp_path)))
    assert_matches(ours.get_input_embeddings().weight, theirs.get_input_embeddings().weight, 1e-3)

    ids = tiny.ids(1, 8)
    for reopen in boostr.load, zoo.reopened:
        assert_matches(reopen(tmp_path / "checkpoint-3")(ids).logits, ours.eval()(ids).logits)
    again = trainer(pair(name, **changes)[0], tmp_path)
    assert_matches(history(again, resume_from_checkpoint=tmp_path / "checkpoint-2"), got, 0)


def test_a_quantised_model_needs_an_adapter(saved, tmp_path):
    with pytest.raises(ValueError, match="purely quantized"):
        trainer(boostr.as_transformers(boostr.load(saved("llama"), quant="int8")), tmp_path)


def test_label_smoothing_shifts_the_labels(pair, tmp_path):
    runs = (trainer(m, tmp_path, label_smoothing_factor=0.1, max_steps=1) for m in pair("llama"))
    assert_matches(*map(history, runs))


def test_under_autocast_a_custom_loss_still_gets_logits(pair, tmp_path):
    def with_penalty(model):
        def compute_loss(model, inputs, return_outputs=False, num_items_in_batch=None):
            out = model(**inputs, num_items_in_batch=num_items_in_batch)
            return out.loss + out.logits[inputs["attention_mask"]].square().mean()

        run = trainer(model, tmp_path, bf16=True, eval_strategy="no")
        run.compute_loss = compute_loss
        return history(run)

    with ops.trace() as calls:
        assert_matches(*map(with_penalty, pair("llama")), 0.02)  # a few of bf16's roundings
    assert calls["linear_cross_entropy", "cpu"] == 6


@pytest.mark.parametrize("quant", [None, "int8"])
def test_a_boostr_adapter_trains_resumes_and_reopens(quant, saved, tmp_path):
    def adapted():
        base = boostr.load(saved("mistral"), quant=quant) if quant else tiny.model("llama")
        return boostr.as_transformers(boostr.add_lora(base, rank=2))

    ours, ids = adapted(), tiny.ids(1, 8)
    before = ours(ids).logits
    got = history(trainer(ours, tmp_path, save_strategy="steps", save_steps=2))
    after, last = ours.eval()(ids).logits, tmp_path / "checkpoint-3"
    assert (after - before).abs().max() > 0.01
    assert_matches(boostr.load(last)(ids).logits, after)
    if not quant:
        assert_matches(peft.AutoPeftModelForCausalLM.from_pretrained(last)(ids).logits, after)
    again = trainer(adapted(), tmp_path)
    assert_matches(history(again, resume_from_checkpoint=tmp_path / "checkpoint-2"), got, 0)

    plain = trainer(boostr.as_transformers(boostr.load(saved("mistral"))), tmp_path)
    with pytest.raises(boostr.CheckpointError, match="call add_lora"):
        plain.train(resume_from_checkpoint=last)
    with pytest.raises(boostr.CheckpointError, match="without an adapter"):
        ours.load_state_dict(plain.model.state_dict(), False)
    with pytest.raises(boostr.CheckpointError, match="holds a checkpoint"):
        ours.save_pretrained(saved("mistral"))


@pytest.mark.parametrize("name", ["gemma3_text", "granitemoehybrid"])
def test_sft_reaches_the_same_losses_and_metrics(name, pair, tmp_path):
    ours, theirs = pair(name)
    with ops.trace() as calls:
        got = history(sft(ours, tmp_path))
    assert not on_references(calls) - {"write_cache"} and ours.gradient_checkpointing
    assert_matches(got, history(sft(theirs, tmp_path, pad_to_multiple_of=None)))


def test_sft_with_its_defaults_and_peft(pair, tmp_path):
    def run(model):
        return sft(model, tmp_path, peft.LoraConfig(task_type="CAUSAL_LM"), bf16=None)

    ours, theirs = map(run, pair("llama"))
    assert ours.args.bf16
    assert_matches(history(ours), history(theirs), 0.02)  # a few of bf16's roundings


def test_sft_without_padding_is_sft_with_it(pair, tmp_path):
    padded = history(sft(pair("bamba")[0], tmp_path))
    packed = history(sft(pair("bamba")[0], tmp_path, padding_free=True, max_length=None))
    assert_matches(packed, padded)


def test_sft_reads_a_quantised_head_and_refuses_an_adapted_one(saved, tmp_path):
    def adapted(**options):
        model = boostr.load(saved("llama"), quant="fp8")
        return boostr.as_transformers(boostr.add_lora(model, **options))

    torch.manual_seed(0)
    got = history(sft(adapted(), tmp_path, eval_strategy="no", max_steps=1))
    torch.manual_seed(0)
    want = history(trainer(adapted(), tmp_path, eval_strategy="no", max_steps=1))
    assert_matches(got[:2], want)
    with pytest.raises(ValueError, match="leave lm_head out"):
        sft(adapted(targets=["lm_head"]), tmp_path)


def test_new_tokens_train_in_sft_as_in_trainer_and_resume(saved, tmp_path):
    def extended():
        model = boostr.load(saved("llama"), tokenizer=tiny.tokenizer())
        boostr.add_tokens(model, ["A", "7", "<new>"])
        return boostr.as_transformers(model)

    settings = dict(eval_strategy="no", save_strategy="steps", save_steps=2)
    want = history(trainer(whole := extended(), tmp_path, **settings))
    assert_matches(history(sft(extended(), tmp_path, eval_strategy="no"))[:2], want[:2])
    trainer(resumed := extended(), tmp_path, **settings).train(str(tmp_path / "checkpoint-2"))
    ids = torch.tensor([[5, tiny.FIRST_PIECE, 69]])
    for other in resumed, boostr.load(tmp_path / "checkpoint-3"):
        assert_matches(other(ids).logits, whole(ids).logits)
