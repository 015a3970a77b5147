"""TRL's GRPO and RLOO trainers, on the wrapper and on transformers' own model."""

import gc

import datasets
import peft
import pytest
import torch
import trl
from trl.trainer.utils import add_fused_lm_head

import boostr
import tiny
from boostr import ops
from boostr.interop.wrapper import sampling, trl_head
from boostr.models import Decoder, decoder
from boostr.runtime.replay import Replay
from tiny import assert_matches

PROMPTS = datasets.Dataset.from_list([{"prompt": text} for text in ("Hi there", "Why", "How so?")])
SETTINGS = dict(
    max_steps=3,
    per_device_train_batch_size=6,
    num_generations=3,
    max_completion_length=6,
    temperature=0.7,
    beta=0.1,
    learning_rate=0.05,
    optim="sgd",  # so that the weights show the gradients
    logging_steps=1,
    bf16=False,
    save_strategy="no",
    use_cpu=True,
    disable_tqdm=True,
    generation_kwargs={"eos_token_id": [*range(2, 260, 5)]},
)
GRPO, RLOO = (trl.GRPOTrainer, trl.GRPOConfig), (trl.RLOOTrainer, trl.RLOOConfig)


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    gc.freeze()
    yield
    gc.unfreeze()


def trained(model, folder, kind=GRPO, lora=False, **changes):
    """Return what was logged, after training."""
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = "<unk>"
    reward = lambda completion_ids, **_: [ids[0] / 100 for ids in completion_ids]  # noqa: E731
    config = peft.LoraConfig(target_modules="all-linear") if lora else None
    arguments = kind[1](folder, **SETTINGS | changes)
    torch.manual_seed(0)
    run = kind[0](model, reward, arguments, PROMPTS, processing_class=tokenizer, peft_config=config)
    run.train()
    keys = "loss", "grad_norm", "kl", "entropy"
    return torch.tensor([[line[key] for key in keys] for line in run.state.log_history[:-1]])


@pytest.mark.parametrize(
    "options",
    [dict(), dict(lora=True, num_iterations=2), dict(kind=RLOO)],
    ids=["full", "peft", "rloo"],
)
def test_the_same_answers_give_the_same_losses_and_updates(options, pair, tmp_path, monkeypatch):
    ours, theirs = pair("llama", vocab_size=260)
    answers, sampled = [], sampling.sampled
    monkeypatch.setattr(sampling, "sampled", lambda *a: answers.append(sampled(*a)) or answers[-1])
    got = trained(ours, tmp_path, **options)
    assert len(answers) >= 2 and all(rows is not None for rows in answers)
    assert (answers[0][:, -1] == 0).any()  # some ended early
    theirs.generate = lambda **_: answers.pop(0)
    assert_matches(got, trained(theirs, tmp_path, **options))
    assert got[0, 2].abs() < 1e-6 < got[-1, 2].abs()  # the reference is the model at the start
    ids = tiny.ids(2, 8)
    assert_matches(ours.eval()(ids).logits, theirs.eval()(ids).logits)


@pytest.mark.parametrize("kind", ["full", "add_lora", "peft", "int8"])
def test_with_trls_defaults_a_step_is_recorded_once(kind, saved, tmp_path, monkeypatch):
    model = boostr.load(saved("llama", vocab_size=260), quant="int8" if kind == "int8" else None)
    wrapper = boostr.as_transformers(model if kind in ("full", "peft") else boostr.add_lora(model))
    recorded, record = [], Replay._record
    monkeypatch.setattr(Replay, "_record", lambda *args: recorded.append(1) or record(*args))
    endless = {"suppress_tokens": [*range(3)]}
    with ops.trace() as calls:
        trained(wrapper, tmp_path, lora=kind == "peft", bf16=True, generation_kwargs=endless)
    [cache] = model.cache_pool._caches.values()
    assert len(recorded) == 1 and cache.replay.steps == 3 * 5 - 1
    assert calls["sample_token", "cpu"] and model.training and model.recompute


# Gemma caps its logits, and Granite scales them.
@pytest.mark.parametrize("name", ["llama", "gemma4_text", "granite"])
def test_the_head_gives_trls_scores_and_gradients(name, pair, monkeypatch):
    monkeypatch.setattr(Decoder, "head_chunk_size", 5)
    ids, names = tiny.ids(3, 9), tuple(trl_head._SCORES)
    ids[2, 1:6], mask = ids[0, :5], torch.arange(9) >= torch.tensor([[0], [2], [1]])
    labels, weights = ids.masked_fill(torch.arange(9) < 4, -100), torch.randn(2, 3, 8)
    results = []
    for model in pair(name, pad_token_id=int(ids[0, 1])):  # whose embedding gets no gradient
        add_fused_lm_head(model, temperature=0.6, outputs=names)
        out = model(input_ids=ids, attention_mask=mask, labels=labels, fused_lm_head=True)
        (out.loss + (torch.stack([out.log_probs, out.entropy]) * weights).sum()).backward()
        layers = model.get_input_embeddings(), model.get_output_embeddings()
        results.append([dict(out), *(layer.weight.grad for layer in layers)])
    assert_matches(*results)


def test_autocast_does_not_round_the_entropy(pair):
    (wrapper, _), ids = pair("llama"), tiny.ids(1, 9)
    add_fused_lm_head(wrapper, outputs=("entropy",))
    with torch.autocast("cpu"):
        got = wrapper(input_ids=ids, labels=ids, fused_lm_head=True).entropy
        logits = wrapper(input_ids=ids).logits[:, :-1].float()
    assert_matches(got, torch.distributions.Categorical(logits=logits).entropy())


def test_the_head_runs_only_where_there_is_a_label(pair, monkeypatch):
    (wrapper, _), rows, compute = pair("llama"), [], Decoder.compute_logits
    monkeypatch.setattr(Decoder, "compute_logits", lambda m, x: rows.append(x) or compute(m, x))
    add_fused_lm_head(wrapper)
    ids = tiny.ids(2, 9)
    for first in 6, 9:
        labels = ids.masked_fill(torch.arange(9) < first, -100)
        wrapper(input_ids=ids, labels=labels, fused_lm_head=True).loss.backward()
        assert rows[-1].shape[:-1] == (2 * (9 - first),)


@pytest.mark.parametrize(("name", "lora"), [("llama", False), ("llama", True), ("bamba", False)])
def test_a_shared_prompt_is_read_once_and_pads_not_at_all(name, lora, pair, monkeypatch):
    (wrapper, _), read, run = pair(name, pad_token_id=0), [], decoder.run_block
    monkeypatch.setattr(decoder, "run_block", lambda *args: read.append(args[1]) or run(*args))
    add_fused_lm_head(wrapper)
    if lora:  # as TRL prepares it
        peft.get_peft_model(wrapper, peft.LoraConfig()).enable_input_require_grads()
    ids = torch.tensor([[0, 5, 6, 7, 1, 2], [4, 4, 4, 4, 3, 0], [0, 5, 6, 7, 8, 0]])
    labels = ids.masked_fill((torch.arange(6) < 4) | (ids == 0), -100)
    given = dict(input_ids=ids, attention_mask=ids != 0, labels=labels, fused_lm_head=True)
    packed = wrapper(**given).log_probs
    wrapper.disable_input_require_grads()
    assert not wrapper.get_input_embeddings()._forward_hooks
    wrapper.model.layers[0].register_forward_hook(lambda *_: None)  # which must see TRL's batch
    assert_matches(packed, wrapper(**given).log_probs)
    assert {x.shape[:2] for x in read} == {(1, 11), (3, 6)}
