"""peft over the wrapper."""

import peft
import pytest
import torch
import transformers

import boostr
import tiny
import zoo
from boostr import ops
from tiny import assert_matches


def lora(model, **options):
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, **options)
    return tiny.randomise_adapter(peft.get_peft_model(model, config)).eval()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", dict(target_modules="all-linear", modules_to_save=["lm_head", "norm"])),
        ("gemma3_text", dict(target_modules=["q_proj", "embed_tokens"])),
        ("mamba2", dict(target_modules=["in_proj", "embeddings", "lm_head"])),
        ("mixtral", dict(target_modules=["q_proj", "o_proj"])),
        ("granitemoehybrid", dict(target_modules="all-linear")),
        ("nemotron_h", dict(target_modules=r"model\.layers\.\d\.mixer\.(in|q|up)_proj")),
    ],
)
def test_an_adapter_opens_everywhere(name, options, pair, saved, tmp_path):
    ours, theirs = pair(name)
    ids, ours = tiny.ids(2, 7), lora(ours, **options)
    ours.save_pretrained(tmp_path)
    theirs = peft.PeftModel.from_pretrained(theirs, tmp_path, is_trainable=True)

    def gradients(model):
        model.train()(ids, labels=ids).loss.backward()
        return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}

    assert_matches(gradients(ours), gradients(theirs))
    want = theirs.eval()(ids).logits
    assert_matches(boostr.load(tmp_path)(ids).logits, want)
    assert_matches(peft.PeftModel.from_pretrained(pair(name)[0], tmp_path)(ids).logits, want)


@pytest.mark.parametrize(
    ("options", "fused"),
    [({}, 4), (dict(lora_dropout=0.5), 0), (dict(use_dora=True), 0), (dict(lora_bias=True), 0)],
)
def test_only_plain_updates_are_fused(options, fused, pair):
    ids, results = tiny.ids(2, 7), []
    with ops.trace() as calls:
        for model in pair("llama"):
            torch.manual_seed(0)
            adapted = lora(model, **options).train()
            results.append(adapted(ids).logits)
    assert calls["lora_linear", "cpu"] == fused
    assert_matches(*results)


def test_several_adapters_and_merged_ones(pair):
    ids, results = tiny.ids(2, 7), []
    for model in pair("llama"):
        torch.manual_seed(0)
        adapted = lora(model)
        adapted.add_adapter("other", peft.LoraConfig(r=3, init_lora_weights=False))
        logits = [adapted(ids, adapter_names=["other", "__base__"]).logits]
        for names in ["other"], ["default", "other"], ["default"]:
            adapted.base_model.set_adapter(names)
            logits.append(adapted(ids).logits)
        adapted.merge_adapter()
        results.append([*logits, adapted(ids).logits])
    assert_matches(*results)


def test_generating_disabling_and_merging(pair, tmp_path):
    base, theirs = pair("llama", eos_token_id=None)
    ours, ids = lora(base, target_modules=["v_proj", "lm_head"]), tiny.ids(1, 5)
    done = ours.generate(input_ids=ids, max_new_tokens=6, return_dict_in_generate=True)
    logits = ours(done.sequences).logits
    assert logits[0, 4:-1].argmax(-1).tolist() == done.sequences[0, 5:].tolist()
    assert done.cache.own.replay.steps == 4
    with ours.disable_adapter():
        assert_matches(ours(ids).logits, theirs(ids).logits)
    with pytest.raises(boostr.CheckpointError, match="merge_and_unload"):
        base.save_pretrained(tmp_path)
    ours.merge_and_unload().save_pretrained(tmp_path)
    assert_matches(zoo.reopened(tmp_path)(done.sequences).logits, logits)


def test_an_adapter_on_a_quantised_model(saved, tmp_path):
    model, ids = boostr.load(saved("llama"), quant="int4"), tiny.ids(2, 7)
    ours = lora(boostr.as_transformers(model), target_modules="all-linear")
    ours.save_pretrained(tmp_path)
    own = boostr.load(tmp_path, quant="int4")
    losses = [m.train()(ids, labels=ids).loss for m in (ours, own)]
    assert_matches(*losses)
    sum(losses).backward()
    got, want = ([p.grad for p in m.parameters() if p.requires_grad] for m in (ours, own))
    assert len(got) == 2 * 2 * 7
    assert_matches(got, want)
    with pytest.raises(ValueError, match="merge_lora"):
        ours.merge_and_unload()


def test_prompt_tuning_and_transformers_own_add_adapter(pair, tmp_path):
    config, ids = (
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        tiny.ids(1, 5),
    )
    answers = []
    for model in pair("llama"):
        torch.manual_seed(0)
        tuned = peft.get_peft_model(model, config).eval()
        answers.append((tuned(ids).logits, tuned.generate(input_ids=ids, max_new_tokens=4)))
    assert_matches(*answers)

    ours, _ = pair("llama")
    ours.add_adapter(peft.LoraConfig(init_lora_weights=False))
    ours.save_pretrained(tmp_path)
    reopened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_matches(reopened(ids).logits, ours(ids).logits)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mixtral", dict(target_modules="all-linear"), "experts or routers"),
        ("qwen3_moe", dict(target_modules="all-linear"), "experts or routers"),
        ("mixtral", dict(target_modules=["q_proj"], modules_to_save=["gate"]), "moe.gate"),
        ("qwen3_moe", dict(target_modules=["q_proj"], modules_to_save=["experts"]), "mlp.experts"),
    ],
)
def test_an_adapter_that_would_differ_is_refused_and_removed(name, options, message):
    model = zoo.model(name)
    wrapper, names = boostr.as_transformers(model), list(model.state_dict())
    with pytest.raises(ValueError, match=message):
        peft.get_peft_model(wrapper, peft.LoraConfig(**options))
    assert list(model.state_dict()) == names
    assert all(weight.requires_grad for weight in model.parameters())


@pytest.mark.parametrize("wrapped_first", [False, True])
def test_a_refusal_leaves_a_boostr_adapter_trainable(wrapped_first):
    model = tiny.model("llama")
    wrapper = boostr.as_transformers(
        model if wrapped_first else boostr.add_lora(model, targets=["up_proj"])
    )
    if wrapped_first:
        boostr.add_lora(model, targets=["up_proj"])
    before = [weight.requires_grad for weight in model.parameters()]
    with pytest.raises(ValueError, match="boostr adapter"):
        peft.get_peft_model(wrapper, peft.LoraConfig())
    assert [weight.requires_grad for weight in model.parameters()] == before


@pytest.mark.parametrize("quant", [None, "int8"])
@pytest.mark.filterwarnings("ignore:.*(save_embedding_layers|tie_word_embeddings)")
def test_an_adapter_names_its_base_only_while_that_is_unchanged(quant, tmp_path):
    source = tiny.ROOT / "weights/tiny-llama"
    kept = lora(boostr.as_transformers(boostr.load(source, quant=quant)), modules_to_save=["norm"])
    assert kept.peft_config["default"].base_model_name_or_path == str(source)
    wrapper = boostr.as_transformers(model := boostr.load(source, quant=quant))
    boostr.merge_lora(tiny.randomise_adapter(boostr.add_lora(model)))
    with pytest.warns(UserWarning, match="name no base"):
        lora(wrapper).save_pretrained(tmp_path)
    with pytest.raises(boostr.CheckpointError, match="base"):
        boostr.load(tmp_path)


def test_a_later_adapter_is_checked_too():
    model = lora(boostr.as_transformers(zoo.model("mixtral")), target_modules=["q_proj"])
    model.add_adapter("later", peft.LoraConfig(target_modules="all-linear"))
    with pytest.raises(ValueError, match="experts or routers"):
        model(tiny.ids(1, 3))


def test_an_adapter_with_no_task_names_transformers_class(pair, tmp_path):
    ours, ids = peft.get_peft_model(pair("llama")[0], peft.LoraConfig()), tiny.ids(1, 5)
    tiny.randomise_adapter(ours).save_pretrained(tmp_path)
    assert_matches(peft.AutoPeftModel.from_pretrained(tmp_path)(ids).logits, ours(ids).logits)


def test_a_boostr_adapter_must_be_merged_first():
    wrapper = boostr.as_transformers(boostr.add_lora(tiny.model("llama")))
    with pytest.raises(ValueError, match="merge_lora"):
        lora(wrapper, target_modules="all-linear")
