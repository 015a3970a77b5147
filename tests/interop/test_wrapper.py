"""`as_transformers`, beside transformers' own models."""

import copy
import pickle
import shutil

import peft
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import boostr
import tiny
import zoo
from boostr import ops
from boostr.models import Config, Decoder, layers, registry
from tiny import assert_matches


def left_padded():
    ids, mask = tiny.ids(2, 7), torch.ones(2, 7, dtype=torch.long)
    mask[1, :3] = 0
    return {"input_ids": ids, "attention_mask": mask}


@pytest.mark.parametrize("name", zoo.FAMILIES)
def test_a_family_answers_saves_and_resumes_as_in_transformers(name, pair, tmp_path):
    ours, theirs = pair(name)
    assert isinstance(ours, transformers.PreTrainedModel)
    assert type(ours.config) is type(theirs.config)

    def projections(model):
        kinds = torch.nn.Linear, transformers.pytorch_utils.Conv1D
        return {path for path, m in model.named_modules() if isinstance(m, kinds)}

    assert projections(ours) == projections(theirs)
    ids = tiny.ids(2, 9)
    got, want = (m.train()(ids, labels=ids, use_cache=False) for m in (ours, theirs))
    assert list(got) == list(want)
    assert_matches(got.to_tuple(), want.to_tuple())

    options = dict(max_new_tokens=4, min_new_tokens=4, num_beams=2, pad_token_id=0)
    got, want = (m.eval().generate(ids, **options) for m in (ours, theirs))
    assert got.tolist() == want.tolist()

    ours.save_pretrained(tmp_path)
    assert_matches(zoo.reopened(tmp_path)(ids).logits, theirs(ids).logits)
    fresh = boostr.as_transformers(boostr.from_config(tmp_path))
    fresh.load_state_dict(
        transformers.modeling_utils.load_state_dict(f"{tmp_path}/model.safetensors")
    )
    assert_matches(fresh.state_dict(), ours.state_dict(), 0)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("prefix", ["activation", "gradient"])
def test_checkpointing_is_switched_under_both_names(prefix):
    wrapper = boostr.as_transformers(model := tiny.model("llama"))
    wrapper.add_adapter(peft.LoraConfig())
    getattr(wrapper, f"{prefix}_checkpointing_enable")({"use_reentrant": False})
    assert model.recompute and wrapper.is_activation_checkpointing
    getattr(wrapper, f"{prefix}_checkpointing_disable")()
    assert not model.recompute and not wrapper.is_activation_checkpointing


def test_wrapper_and_model_share_their_layers_and_mode(model):
    wrapper = boostr.as_transformers(model)
    assert list(map(id, wrapper.parameters())) == list(map(id, model.parameters()))
    assert boostr.as_transformers(wrapper) is wrapper
    assert wrapper.train().training and model.training
    wrapper.lm_head = head = copy.deepcopy(model.lm_head)
    assert model.lm_head is head
    boostr.add_lora(model, targets=["lm_head"])
    assert wrapper.lm_head is model.lm_head is not head
    assert wrapper.double().dtype == model.dtype == torch.float64
    with pytest.raises(TypeError, match=r"boostr\.load"):
        boostr.as_transformers(head)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_has_layers_of_its_own(duplicate):
    wrapper, ids = boostr.as_transformers(tiny.model("llama")), tiny.ids(1, 5)
    other, want = duplicate(wrapper), wrapper(ids).logits
    assert type(other) is type(wrapper)
    assert_matches(other(ids).logits, want, 0)
    other.model.norm.weight.data.zero_()
    assert not other(ids).logits.any() and torch.equal(wrapper(ids).logits, want)


def test_in_training_logits_are_computed_only_when_read():
    model, ids = tiny.model("llama"), tiny.ids(2, 6)
    wrapper, want = boostr.as_transformers(model), model(ids).logits
    with ops.trace() as calls:
        out, unread = (wrapper.train()(ids, labels=ids) for _ in range(2))
    assert calls["linear_cross_entropy", "cpu"] == 2 and calls["linear", "cpu"] == 2 * 2 * 7
    for logits in out.logits, out["logits"], out[1], out.get("logits"):
        assert_matches(logits, want)
        assert logits.requires_grad
    model.lm_head.weight.data += 1
    with pytest.raises(RuntimeError, match="keep_logits"):
        unread.logits.sum()


@pytest.mark.parametrize("name", ["mistral", "bamba"])
def test_generate_pads_samples_and_replays(name, pair):
    ours, theirs = pair(name)
    batch = left_padded()
    for options in (
        dict(),
        dict(do_sample=True, top_p=0.9, num_return_sequences=2),
        dict(num_beams=3),
    ):
        options |= dict(max_new_tokens=8, min_new_tokens=8, return_dict_in_generate=True)
        outputs = []
        for model in ours, theirs:
            torch.manual_seed(0)
            outputs.append(model.generate(**batch, **options))
        assert outputs[0].sequences.tolist() == outputs[1].sequences.tolist()
        assert outputs[0].cache.own.replay.steps == 6


def test_generate_matches_with_a_given_cache_no_cache_or_speculation(pair):
    ours, theirs = pair("llama", eos_token_id=None)
    ids = tiny.ids(1, 4).repeat(1, 3)
    want = theirs.generate(ids, max_new_tokens=10).tolist()
    first = ours.generate(ids, max_new_tokens=3, return_dict_in_generate=True)
    assert ours.generate(first.sequences, max_new_tokens=7, cache=first.cache).tolist() == want
    for options in dict(use_cache=False), dict(prompt_lookup_num_tokens=3):
        assert ours.generate(ids, max_new_tokens=10, **options).tolist() == want
    assert theirs.generate(ids, max_new_tokens=10, assistant_model=ours).tolist() == want
    rows = ours.get_input_embeddings()(ids)
    assert ours.generate(inputs_embeds=rows, max_new_tokens=10)[0].tolist() == want[0][12:]


def test_generate_prefills_again_past_longropes_threshold(pair):
    options = dict(max_new_tokens=5, output_logits=True, return_dict_in_generate=True)
    ours, theirs = pair("phi3", eos_token_id=None)
    got = ours.generate(tiny.ids(1, 62).clamp(min=4), **options)
    assert_matches(got.logits[-1], theirs(got.sequences[:, :-1]).logits[:, -1])


@given(st.lists(st.integers(1, 6), min_size=2, max_size=4), st.data())
@torch.no_grad()
def test_a_cache_grows_and_follows_its_rows(splits, data):
    wrapper = boostr.as_transformers(zoo.model("bamba"))
    ids, mask, cache = tiny.ids(3, 0), torch.ones(3, 0), None
    for count in splits:
        real = torch.arange(count) >= torch.randint(count, (3, 1))
        ids, mask = torch.cat([ids, tiny.ids(3, count)], 1), torch.cat([mask, real], 1)
        out = wrapper(ids[:, -count:], mask, past_key_values=cache)
        assert_matches(out.logits[:, -1], wrapper(ids, mask, use_cache=False).logits[:, -1])
        rows = torch.tensor(data.draw(st.lists(st.integers(0, 2), min_size=3, max_size=3)))
        (cache := out.cache).reorder_cache(rows)
        ids, mask = ids[rows], mask[rows]
    assert cache.get_seq_length() == sum(splits)


@pytest.mark.parametrize(
    "marks", [["position_ids"], ["seq_idx"], ["cu_seq_lens_q", "max_length_q"]]
)
def test_packed_documents_see_nothing_of_each_other(marks, no_grad):
    wrapper, rows = boostr.as_transformers(tiny.hybrid()), tiny.rows(4, 1, 6)
    collate = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=True, return_seq_idx=True
    )
    batch = collate(rows)
    alone = [wrapper(torch.tensor([row["input_ids"]])).logits for row in rows]
    packed = wrapper(batch["input_ids"], **{name: batch[name] for name in marks})
    assert_matches(packed.logits, torch.cat(alone, 1))
    with pytest.raises(ops.InvalidArgument, match="one document a row"):
        wrapper(**batch, use_cache=True)
    with pytest.raises(ops.InvalidArgument, match="0 where each"):
        wrapper(**batch | {"position_ids": batch["position_ids"] + 2})


@pytest.mark.parametrize("name", ["llama", "qwen2"])
def test_resizing_keeps_the_tie_and_the_fused_loss(name, pair, tmp_path):
    ours, theirs = pair(name)
    ids = torch.tensor([[5, 100, 103, 7]])
    for model in ours, theirs:
        torch.manual_seed(0)
        assert model.resize_token_embeddings(99, pad_to_multiple_of=8).num_embeddings == 104
    with ops.trace() as calls:
        assert_matches(ours.train()(ids, labels=ids).loss, theirs(ids, labels=ids).loss)
    assert calls["linear_cross_entropy", "cpu"] == 1
    assert (ours.lm_head.weight is ours.model.embed_tokens.weight) == (name == "qwen2")
    ours.save_pretrained(tmp_path)
    for reopened in boostr.load(tmp_path), zoo.reopened(tmp_path):
        assert_matches(reopened(ids).logits, theirs(ids).logits)


def test_an_adapter_does_not_depend_on_an_earlier_checkpoints_base(tmp_path):
    model, ids = tiny.randomise_adapter(boostr.add_lora(tiny.model("llama"))), tiny.ids(1, 5)
    boostr.as_transformers(model).save_pretrained(tmp_path / "earlier")
    boostr.as_transformers(boostr.load(tmp_path / "earlier")).save_pretrained(tmp_path / "later")
    shutil.rmtree(tmp_path / "earlier")
    assert_matches(boostr.load(tmp_path / "later")(ids).logits, model(ids).logits)


def test_saving_over_another_model_replaces_its_tokenizer(tmp_path):
    boostr.save(tiny.talker(), tmp_path)
    boostr.as_transformers(tiny.talker(pieces=["new"])).save_pretrained(tmp_path)
    assert "new" in boostr.load(tmp_path).tokenizer.get_vocab()


def test_saving_keeps_edited_settings_a_newer_tokenizer_and_given_weights(tmp_path):
    wrapper = boostr.as_transformers(tiny.talker(tie_word_embeddings=True))
    wrapper.config.pad_token_id, wrapper.generation_config.eos_token_id = 5, [2, 9]
    wrapper.save_pretrained(tmp_path / "none", is_main_process=False)
    assert not any(tmp_path.iterdir())
    wrapper.save_pretrained(tmp_path)
    assert boostr.load(tmp_path).tokenizer.chat_template == tiny.TEMPLATE
    tiny.tokenizer(template="newer").save_pretrained(tmp_path)
    doubled = {name: 2 * tensor for name, tensor in wrapper.state_dict().items()}
    wrapper.save_pretrained(tmp_path, state_dict=doubled)
    assert boostr.load(tmp_path).tokenizer.chat_template == "newer"
    theirs = zoo.reopened(tmp_path)
    assert theirs.config.pad_token_id == 5 and theirs.generation_config.eos_token_id == [2, 9]
    assert theirs.config.tie_word_embeddings
    assert_matches(theirs.state_dict(), doubled, 0)


def test_saving_leaves_the_models_tokenizer_and_defaults_alone(tmp_path):
    wrapper = boostr.as_transformers(model := tiny.talker())
    tokenizer, defaults = model.tokenizer, dict(model.generation_config)
    tokenizer.save_pretrained(tmp_path)
    wrapper.generation_config.max_new_tokens = 7
    wrapper.save_pretrained(tmp_path)
    assert model.tokenizer is tokenizer and model.generation_config == defaults


def test_a_family_of_ones_own(monkeypatch, tmp_path):
    monkeypatch.setattr(registry, "_families", dict(registry._families))

    @boostr.family("own", names={"embed_tokens": "wte", "layers": "h", "norm": "ln_f"})
    def own(config: Config) -> Decoder:
        mixer = layers.Mamba2Mixer(16, 4, 8, state_size=4)
        block = layers.Block(layers.Branch(norm=layers.RMSNorm(16, 1e-5), mixer=mixer))
        return Decoder(config, [block], layers.RMSNorm(16, 1e-5), logit_scale=30.0, logit_cap=3.0)

    sizes = dict(vocab_size=tiny.VOCAB, hidden_size=16, num_hidden_layers=1)
    model, ids = boostr.from_config({"model_type": "own", **sizes}), tiny.ids(1, 5)
    wrapper = boostr.as_transformers(model)
    assert [name for name, _ in wrapper.named_children()] == ["wte", "h", "ln_f", "lm_head"]
    assert (wrapper.config.logit_scale, wrapper.config.final_logit_softcapping) == (30, 3)
    assert_matches(wrapper.base_model(ids).last_hidden_state, model(ids).last_hidden_state)
    want = boostr.generate(model, ids[0].tolist(), max_new_tokens=6).tokens
    assert wrapper.generate(ids, max_new_tokens=6)[0, 5:].tolist() == want
    wrapper.save_pretrained(tmp_path)
    assert_matches(boostr.load(tmp_path)(ids).logits, model(ids).logits, 0)


@pytest.mark.parametrize(
    ("message", "act"),
    [
        ("shift_labels", lambda m, ids: m(ids, shift_labels=ids)),
        ("is_causal=False", lambda m, ids: m(ids, is_causal=False)),
        ("pixel_values", lambda m, ids: m(ids, pixel_values=ids)),
        ("attention_mask", lambda m, ids: m(ids, torch.ones(1, 1, 8, 8))),
        ("DynamicCache", lambda m, ids: m(ids, past_key_values=transformers.DynamicCache())),
        ("no offloaded cache", lambda m, ids: m.generate(ids, cache_implementation="offloaded")),
        ("generate_batch", lambda m, ids: m.generate(ids, cache_implementation="paged")),
        ("cannot crop", lambda m, ids: m(ids).cache.crop(-1)),
        ("every_n_layers", lambda m, ids: m.activation_checkpointing_enable(every_n_layers=2)),
        ("context_fn", lambda m, ids: m.activation_checkpointing_enable({"context_fn": print})),
        ("variant", lambda m, ids: m.save_pretrained("out", variant="fp16")),
        ("lacks", lambda m, ids: m.save_pretrained("out", state_dict={})),
        ("Missing|missing", lambda m, ids: m.load_state_dict({})),
        (r"boostr\.load", lambda m, ids: m.from_pretrained("out")),
        ("quantised", lambda m, ids: m.resize_token_embeddings(200)),
    ],
)
def test_what_is_not_supported_is_refused(message, act, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    wrapper = boostr.as_transformers(boostr.quantize(zoo.model("mistral"), "int8"))
    with pytest.raises(
        (TypeError, ValueError, RuntimeError, boostr.CheckpointError), match=message
    ):
        act(wrapper, tiny.ids(1, 8))
    assert not any(tmp_path.iterdir())


def test_a_new_template_and_end_tokens_reach_every_save(tmp_path):
    wrapper = boostr.as_transformers(model := tiny.talker())
    wrapper.save_pretrained(tmp_path)
    model.tokenizer.chat_template, model.generation_config["eos_token_id"] = "new", [2, 7]
    wrapper.save_pretrained(tmp_path)
    again = boostr.load(tmp_path)
    assert (again.tokenizer.chat_template, again.generation_config["eos_token_id"]) == (
        "new",
        [2, 7],
    )
    wrapper.generation_config.eos_token_id = [9, 2, 7]  # as Trainer does, before it trains
    wrapper.train()
    assert model.generation_config["eos_token_id"] == [9, 2, 7]
