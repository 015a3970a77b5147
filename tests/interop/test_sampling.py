"""The wrapper's `generate` samples on the engine, from the distribution that transformers would."""

import types

import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import boostr
import tiny
from boostr.interop.wrapper import sampling
from boostr.runtime.replay import Replay

IDS = torch.tensor([[9, 9, 3, 4, 5], [6, 7, 8, 7, 6], [9, 9, 3, 4, 5], [9, 9, 9, 9, 2]])
BATCH = dict(input_ids=IDS, attention_mask=(IDS != 9).long())
NEARLY_GREEDY = dict(do_sample=True, top_k=1)


@pytest.fixture
def on_engine(monkeypatch):
    """Gives the list of the engine's calls."""
    calls, real = [], sampling.rollouts
    monkeypatch.setattr(sampling, "rollouts", lambda *args: calls.append(args) or real(*args))
    return calls


@pytest.mark.parametrize("name", ["mistral", "bamba"])
def test_prompts_ends_and_pads_lie_where_transformers_puts_them(name, pair, on_engine):
    ours, theirs = pair(name, eos_token_id=None)
    free = theirs.generate(**BATCH, max_new_tokens=9, repetition_penalty=1.5)[:, 5:]
    for ends in None, [int(free[0, 2])], free[[0, 1, 3], [0, 4, 3]].tolist():
        options = dict(max_new_tokens=9, eos_token_id=ends, pad_token_id=1, repetition_penalty=1.5)
        options |= dict(NEARLY_GREEDY, num_return_sequences=2)
        got, want = (model.generate(**BATCH, **options) for model in (ours, theirs))
        assert got.dtype == want.dtype and got.tolist() == want.tolist()
    assert len(on_engine) == 3 and got.shape[1] < 14


@settings(max_examples=12, derandomize=True, deadline=None)
@given(
    st.fixed_dictionaries(
        dict(
            temperature=st.sampled_from([0.5, 1.0, 2.0]),
            top_k=st.sampled_from([0, 3, 12]),
            top_p=st.sampled_from([1.0, 0.9, 0.6]),
            min_p=st.sampled_from([None, 0.3]),
            repetition_penalty=st.sampled_from([1.0, 2.0]),
            suppress_tokens=st.sampled_from([None, [0, 5, 10**6]]),
        )
    )
)
def test_tokens_come_from_the_distribution_that_was_asked_for(options):
    torch.manual_seed(0)
    wrapper, count = boostr.as_transformers(tiny.model("llama", num_hidden_layers=1)), 400
    options = dict(options, do_sample=True, max_new_tokens=1, pad_token_id=1)
    row = {name: value[:1] for name, value in BATCH.items()}
    loop = wrapper.generate(**row, **options, return_dict_in_generate=True, output_scores=True)
    want = loop.scores[0][0].softmax(0)
    # Evenly spread draws make each token's count exact to within one.
    draws = iter((torch.arange(count) + 0.5).div(count).tolist())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("random.Random.random", lambda _: next(draws))
        tokens = wrapper.generate(**row, **options, num_return_sequences=count)[:, -1]
    counts = tokens.bincount(minlength=len(want))
    assert (counts - want * count).abs().max() <= 1.01 and not counts[want == 0].any()


def test_top_k_keeps_ties_and_torch_seeds_the_draws(on_engine):
    model = tiny.model("llama")
    model.lm_head.weight.data.zero_()
    wrapper, outputs = boostr.as_transformers(model), []
    for seed in 0, 0, 1:
        torch.manual_seed(seed)
        outputs.append(wrapper.generate(**BATCH, do_sample=True, top_k=2, max_new_tokens=6))
    first, again, other = (output[:, 5:] for output in outputs)
    assert first.equal(again) and not first.equal(other) and not first[0].equal(first[2])
    assert len(first.unique()) > 2 and len(on_engine) == 3


@pytest.mark.parametrize("kind", ["full", "add_lora", "peft", "bf16"])
def test_recorded_steps_are_kept_and_follow_the_weights(kind, saved, monkeypatch, on_engine):
    model = boostr.load(saved("llama"), dtype="bfloat16" if kind == "bf16" else None)
    wrapper = boostr.as_transformers(model if kind in ("full", "peft") else boostr.add_lora(model))
    if kind == "peft":
        wrapper = peft.get_peft_model(wrapper, peft.LoraConfig(task_type="CAUSAL_LM"))
        wrapper.enable_input_require_grads()
    wrapper.train().activation_checkpointing_enable()
    recorded, record = [], Replay._record
    monkeypatch.setattr(Replay, "_record", lambda *args: recorded.append(1) or record(*args))
    options, answers = dict(max_new_tokens=5, eos_token_id=None), []
    for step in range(3):
        ids, recorded[:] = tiny.ids(2, 20)[:, : 18 + step].repeat(2, 1), []
        with torch.autocast("cpu"):
            answers.append(wrapper.generate(input_ids=ids, **options, **NEARLY_GREEDY))
        assert len(recorded) == (step == 0) and all(m.training for m in model.modules())
        assert answers[-1].tolist() == wrapper.generate(input_ids=ids, **options).tolist()
        for weight in filter(lambda p: p.requires_grad, model.parameters()):
            weight.data += 0.2 * torch.randn_like(weight)
    [cache] = model.cache_pool._caches.values()
    assert len(on_engine) == 3 and cache.replay.steps == 3 * 4 - 1


def test_equal_prompts_are_read_once_and_finished_rows_leave():
    model, shapes = tiny.model("llama"), []
    model.register_forward_pre_hook(lambda _, args: shapes.append(tuple(args[0].shape)))
    torch.manual_seed(0)
    options = dict(do_sample=True, top_k=0, max_new_tokens=30, num_return_sequences=12)
    ends = [*range(0, model.config.vocab_size, 4)]
    boostr.as_transformers(model).generate(IDS[1:2], **options, eos_token_id=ends)
    rows = [rows for rows, _ in shapes[1:]]
    assert shapes[0] == (1, 5) and rows[-1] < rows[0] and set(rows) <= {12, 8, 4, 2, 1}


def with_hook(model):
    model.model.layers[0].register_forward_hook(lambda *_: None)


def with_forward(model):
    def forward(self, input_ids, attention_mask, inner=model.forward, **kwargs):
        return inner(input_ids, attention_mask, **kwargs)

    model.forward = types.MethodType(forward, model)


@pytest.mark.parametrize(
    "change",
    [
        dict(typical_p=0.5),
        dict(min_new_tokens=2, eos_token_id=3),
        dict(max_time=100.0),
        dict(logits_processor=[transformers.TopKLogitsWarper(5, filter_value=-1.0)], top_k=0),
        dict(logits_processor=[transformers.MinPLogitsWarper(0.5)], temperature=2.0),
        dict(logits_processor=[transformers.RepetitionPenaltyLogitsProcessor(2.0)]),
        dict(position_ids=2 * torch.arange(5).expand(4, 5)),
        dict(attention_mask=(IDS != 7).long()),
        dict(use_cache=False),
        with_hook,
        with_forward,
    ],
)
def test_what_the_engine_cannot_do_goes_through_transformers(change, pair, on_engine):
    outputs = []
    for model in pair("llama"):
        options = change(model) or {} if callable(change) else change
        torch.manual_seed(0)
        outputs.append(model.generate(**BATCH | options, do_sample=True, max_new_tokens=4))
    assert outputs[0].tolist() == outputs[1].tolist() and not on_engine


def test_a_callers_cache_and_a_tuned_prompt_are_not_skipped(pair, on_engine):
    wrapper = pair("llama", eos_token_id=None)[0]
    cache = wrapper.generate(IDS[1:2], max_new_tokens=1, return_dict_in_generate=True).cache
    cache.reset()
    wrapper.generate(IDS[1:2], do_sample=True, max_new_tokens=3, cache=cache)
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    row = {name: value[1:2] for name, value in BATCH.items()}
    peft.get_peft_model(wrapper, config).generate(**row, do_sample=True, max_new_tokens=3)
    assert cache.get_seq_length() == 7 and not on_engine
