"""Adapters, to and from the real peft."""

import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import boostr
import tiny
import zoo

pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.filterwarnings("ignore:::peft")]
IDS = torch.arange(40)[None]
QV = dict(target_modules=["q_proj", "v_proj"])
TIED = dict(tie_word_embeddings=True)


def base_in_transformers(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "base")


def logits_in_peft(folder, name):
    return peft.PeftModel.from_pretrained(base_in_transformers(folder), folder / name)(IDS).logits


def peft_adapter(folder, family="llama", changes=None, **options):
    tiny.saved(folder / "base", family, **changes or {})
    model = peft.get_peft_model(base_in_transformers(folder), peft.LoraConfig(**options))
    for parameter in model.parameters():
        parameter += parameter.requires_grad * torch.randn_like(parameter) / 10
    model.save_pretrained(folder / "adapter")
    return model.eval()


@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        ("llama", dict(attention_bias=True), dict(target_modules="all-linear", lora_dropout=0.1)),
        ("llama", {}, dict(**QV, r=16, lora_alpha=16, use_rslora=True)),
        (
            "llama",
            {},
            dict(**QV, rank_pattern={"v_proj": 3}, alpha_pattern={r"1\.self.*q_proj": 40}),
        ),
        ("llama", {}, dict(**QV, layers_to_transform=[1], init_lora_weights="gaussian")),
        ("llama", TIED, dict(target_modules=["embed_tokens", "lm_head", "o_proj"])),
        ("llama", TIED, dict(**QV, modules_to_save=["lm_head", "norm"])),
        ("llama", TIED, dict(**QV, modules_to_save=["embed_tokens"])),
        ("mamba2", TIED, dict(target_modules=["in_proj"], task_type="CAUSAL_LM")),
    ],
)
def test_from_peft_and_back(tmp_path, family, changes, options):
    want = peft_adapter(tmp_path, family, changes, **options)(IDS).logits
    ours = boostr.load(tmp_path / "base", adapter=tmp_path / "adapter")
    tiny.assert_matches(ours(IDS).logits, want)
    trained = [name for name, parameter in ours.named_parameters() if parameter.requires_grad]
    assert all("lora_" in name for name in trained) == ("modules_to_save" not in options)
    boostr.save_adapter(ours, tmp_path / "again")
    tiny.assert_matches(logits_in_peft(tmp_path, "again"), want)
    tiny.assert_matches(boostr.load(tmp_path / "again")(IDS).logits, want)
    boostr.save(ours, tmp_path / "base")
    tiny.assert_matches(base_in_transformers(tmp_path)(IDS).logits, want)


@pytest.mark.parametrize(("family", "targets"), [("llama", None), ("mamba2", None)])
@pytest.mark.parametrize("unfrozen", [[], ["embed_tokens", "layers.0"]])
def test_ours_opens_in_peft_with_any_other_trained_weights(tmp_path, family, targets, unfrozen):
    tiny.saved(tmp_path / "base", family, **TIED)
    model = boostr.add_lora(boostr.load(tmp_path / "base"), rank=3, alpha=7, targets=targets)
    for path in unfrozen:
        for parameter in model.get_submodule(path).requires_grad_().parameters():
            parameter += 0.02
    want = tiny.randomise_adapter(model)(IDS).logits
    boostr.save_adapter(model, tmp_path / "adapter")
    tiny.assert_matches(logits_in_peft(tmp_path, "adapter"), want)
    again = boostr.load(tmp_path / "adapter")
    tiny.assert_matches(again(IDS).logits, want, 0)
    assert [p.requires_grad for p in again.parameters()] == [
        p.requires_grad for p in model.parameters()
    ]


@pytest.mark.parametrize(
    "setting",
    [
        {"use_dora": True},
        {"lora_bias": True},
        {"bias": "all"},
        {"target_parameters": 3},
        {"trainable_token_indices": [-1]},
        {"layer_replication": [[0, 2]]},
        {"alora_invocation_tokens": [1]},
        {"init_lora_weights": "pissa_niter_4"},
        {"an_option_of_next_year": 3},
        {"peft_type": "IA3"},
        {"task_type": "SEQ_CLS"},
        {"r": 0},
        {"rank_pattern": {"(": 2}},
        {"modules_to_save": ["lm_head"]},
    ],
    ids=str,
)
def test_what_is_not_implemented_is_refused(tmp_path, setting):
    peft_adapter(tmp_path, **QV)
    tiny.edit_json(tmp_path / "adapter/adapter_config.json", **setting)
    with pytest.raises(boostr.CheckpointError, match=next(iter(setting))):
        boostr.load(tmp_path / "adapter")


def test_tensors_that_do_not_fit_are_named(tmp_path):
    peft_adapter(tmp_path, **QV)
    path = tmp_path / "adapter/adapter_model.safetensors"
    whole = {name: tensor.clone() for name, tensor in load_file(path).items()}
    name = "base_model.model.model.layers.1.self_attn.v_proj.lora_B.weight"
    for tensors, message in [
        ({key: t for key, t in whole.items() if key != name}, "missing.*v_proj.lora_B"),
        (whole | {name: torch.ones(5, 8)}, r"v_proj.lora_B.*\[5, 8\].*\[24, 8\]"),
        (whole | {name.replace(".1.", ".7."): torch.ones(5)}, "layers.7.*no place"),
        ({}, "no LoRA tensors"),
    ]:
        save_file(tensors, path)
        with pytest.raises(boostr.CheckpointError, match=message):
            boostr.load(tmp_path / "adapter")


def test_a_base_that_moved_can_be_named(tmp_path):
    want = peft_adapter(tmp_path, **QV)(IDS).logits
    (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(boostr.CheckpointError, match="base of the adapter"):
        boostr.load(tmp_path / "adapter")
    tiny.assert_matches(
        boostr.load(tmp_path / "moved", adapter=tmp_path / "adapter")(IDS).logits, want
    )


def adapted(folder, name="llama", **options):
    zoo.saved(folder / "base", name)
    return tiny.randomise_adapter(boostr.add_lora(boostr.load(folder / "base"), **options))


def test_a_folder_that_holds_both_applies_only_the_checkpoints_own_adapter(tmp_path):
    model, plain = adapted(tmp_path), boostr.load(tmp_path / "base")
    boostr.save_adapter(model, tmp_path / "adapter")
    boostr.save(model, tmp_path / "merged")
    for name in "base", "merged":
        shutil.copytree(tmp_path / "adapter", tmp_path / name, dirs_exist_ok=True)
    tiny.assert_matches(boostr.load(tmp_path / "base")(IDS).logits, model(IDS).logits)
    with pytest.warns(UserWarning, match="an adapter for another"):
        tiny.assert_matches(boostr.load(tmp_path / "merged")(IDS).logits, model(IDS).logits)
    assert not torch.allclose(plain(IDS).logits, model(IDS).logits, atol=1e-2)


def test_a_folder_takes_only_one_kind_of_thing(tmp_path):
    model = adapted(tmp_path)
    boostr.save_adapter(model, tmp_path / "adapter")
    for save in (
        boostr.save,
        lambda *_: boostr.as_transformers(boostr.load(tmp_path / "base")).save_pretrained(
            tmp_path / "adapter"
        ),
    ):
        with pytest.raises(boostr.CheckpointError, match="holds an adapter"):
            save(model, tmp_path / "adapter")
    with pytest.raises(boostr.CheckpointError, match="holds a checkpoint"):
        boostr.save_adapter(model, tmp_path / "base")
    assert {p.name for p in (tmp_path / "adapter").iterdir()} == {
        "adapter_config.json",
        "adapter_model.safetensors",
    }


def test_a_base_that_is_replaced_under_its_adapter(tmp_path):
    model, base, adapter = adapted(tmp_path), tmp_path / "base", tmp_path / "adapter"
    boostr.save_adapter(model, adapter)
    base_in_transformers(tmp_path).save_pretrained(tmp_path / "shards", max_shard_size="20KB")
    shutil.rmtree(base)
    (tmp_path / "shards").rename(base)  # the same weights, in other files
    tiny.assert_matches(boostr.load(adapter)(IDS).logits, model(IDS).logits, 0)
    boostr.save(model, base)
    for load in lambda: boostr.load(adapter), lambda: boostr.load(base, adapter=adapter):
        with pytest.raises(boostr.CheckpointError, match=r"base .* has changed"):
            load()
    boostr.save_adapter(model, adapter)  # which now has to bring its base along
    tiny.assert_matches(boostr.load(adapter)(IDS).logits, model(IDS).logits, 0)


@pytest.mark.parametrize("quant", [None, "int8"])
@pytest.mark.parametrize("way", ["save_adapter", "finetune", "save_pretrained"])
def test_one_edited_value_is_never_lost(tmp_path, way, quant):
    zoo.saved(tmp_path / "base", "llama")
    model, out = boostr.load(tmp_path / "base"), tmp_path / "out"
    model.embed_tokens.weight[5, 1] += 3
    model = boostr.add_lora(boostr.quantize(model, quant) if quant else model)
    if way == "finetune":
        boostr.finetune(model, tiny.rows(9), out)
    elif way == "save_adapter":
        boostr.save_adapter(model, out)
    else:
        boostr.as_transformers(model).save_pretrained(out)
    again = boostr.load(out)
    boostr.save_adapter(again, tmp_path / "copy")
    boostr.save_adapter(again, out)
    tiny.assert_matches(boostr.load(out)(IDS).logits, model(IDS).logits, 0)
    shutil.rmtree(out)
    tiny.assert_matches(boostr.load(tmp_path / "copy")(IDS).logits, model(IDS).logits, 0)


def test_a_changed_template_or_generation_config_goes_with_the_adapter(tmp_path):
    boostr.save(tiny.talker(), tmp_path / "base")
    model = boostr.add_lora(boostr.load(tmp_path / "base"))
    assert model.tokenizer.chat_template == tiny.TEMPLATE
    boostr.save_adapter(model, tmp_path / "a")
    assert len([*(tmp_path / "a").iterdir()]) == 2
    for template, ends in ("x", 2), (tiny.TEMPLATE, [2, 7]), (tiny.TEMPLATE, 2):
        model.tokenizer.chat_template, model.generation_config["eos_token_id"] = template, ends
        boostr.save_adapter(model, tmp_path / "a")
        again = boostr.load(tmp_path / "a")
        assert (again.tokenizer.chat_template, again.generation_config) == (
            template,
            model.generation_config,
        )


SEVEN = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        *((name, None) for name in zoo.FAMILIES),
        ("mixtral", ["w1", "w2", "w3"]),
        ("mixtral", ["w1", "q_proj"]),
        ("qwen3_moe", SEVEN),
        ("qwen3_moe", ["layers.1.mlp.experts.down_proj"]),
        ("granitemoehybrid", ["input_linear", "output_linear"]),
        ("nemotron_h/latent", ["up_proj", "down_proj"]),
    ],
)
def test_peft_gives_our_logits_for_every_family(tmp_path, name, targets):
    model = adapted(tmp_path, name, rank=3, targets=targets)
    boostr.save_adapter(model, tmp_path / "adapter")
    tiny.assert_matches(logits_in_peft(tmp_path, "adapter"), model(IDS).logits)
    torch.testing.assert_close(
        boostr.load(tmp_path / "adapter").state_dict(), model.state_dict(), atol=0, rtol=0
    )


def from_peft(folder, name, added=0, changes=None, **options):
    """Checks that it opens, and that so does what is saved from it, here and in peft."""
    zoo.saved(folder / "base", name, **changes or {})

    def base():
        model = base_in_transformers(folder)
        model.resize_token_embeddings(tiny.VOCAB + added, mean_resizing=False)
        return model

    theirs, ids = (
        peft.get_peft_model(base(), peft.LoraConfig(r=2, **options)).eval(),
        IDS + 57 + added,
    )
    for parameter in theirs.parameters():
        parameter += parameter.requires_grad * torch.randn_like(parameter) / 10
    theirs.save_pretrained(folder / "adapter")
    ours, want = boostr.load(folder / "adapter"), theirs(ids).logits
    boostr.save_adapter(ours, folder / "again")
    boostr.save(ours, folder / "merged")
    others = boostr.load(folder / "again"), zoo.reopened(folder / "merged")
    for model in ours, *others, peft.PeftModel.from_pretrained(base(), folder / "again"):
        tiny.assert_matches(model(ids).logits, want)
    assert not (folder / "again/boostr_base").exists()
    quantised = boostr.load(folder / "adapter", quant="int8")(ids).logits
    assert (quantised - want).abs().median() < 0.02


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3_moe", dict(target_modules=SEVEN)),
        (
            "qwen3_moe",
            dict(target_modules=[], target_parameters=["experts.gate_up_proj"], use_rslora=True),
        ),
        ("mixtral", dict(target_modules="all-linear")),
        (
            "granitemoehybrid",
            dict(QV, target_parameters=["experts.down_proj", "experts.gate_up_proj"]),
        ),
        ("nemotron_h", dict(QV, target_parameters=["experts.up_proj", "experts.down_proj"])),
    ],
)
def test_pefts_adapters_on_experts(tmp_path, name, options):
    from_peft(tmp_path, name, **options)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("added", "options"),
    [
        (2, dict(QV, modules_to_save=["embed_tokens", "lm_head"])),
        (2, dict(QV, modules_to_save=["embed_tokens"], ensure_weight_tying=True)),
        (2, dict(target_modules=["embed_tokens", "lm_head", "q_proj"])),
        (2, dict(QV, trainable_token_indices=[98, 97])),
        (0, dict(QV, trainable_token_indices=[60, 70])),
        (-3, QV),
    ],
)
def test_pefts_adapters_with_other_tokens(tmp_path, tied, added, options):
    from_peft(tmp_path, "llama", added, dict(tie_word_embeddings=tied), **options)


@pytest.mark.parametrize(
    "options", [dict(modules_to_save=["embed_tokens"]), dict(trainable_token_indices=[97, 98])]
)
def test_added_tokens_whose_tied_head_is_not_stored(tmp_path, options):
    tiny.saved(tmp_path / "base", "llama", **TIED)
    (base := base_in_transformers(tmp_path)).resize_token_embeddings(99, mean_resizing=False)
    theirs, ids = peft.get_peft_model(base, peft.LoraConfig(**QV, **options)), IDS + 59
    for parameter in theirs.parameters():
        parameter += parameter.requires_grad * torch.randn_like(parameter) / 10
    theirs.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    boostr.save_adapter(boostr.load(tmp_path / "adapter"), tmp_path / "again")
    for name in "adapter", "again":
        got = boostr.load(tmp_path / name)(ids).logits
        tiny.assert_matches(got[..., :97], theirs(ids).logits[..., :97])


def test_peft_stores_the_tables_of_a_resized_wrapper(tmp_path):
    tiny.saved(tmp_path / "base", "llama")
    wrapper, ids = boostr.as_transformers(boostr.load(tmp_path / "base")), IDS + 59
    wrapper.resize_token_embeddings(99, mean_resizing=False)
    theirs = tiny.randomise_adapter(peft.get_peft_model(wrapper, peft.LoraConfig(**QV)))
    theirs.save_pretrained(tmp_path / "adapter")
    tiny.assert_matches(boostr.load(tmp_path / "adapter")(ids).logits, theirs(ids).logits)


@pytest.mark.parametrize("change", ["tied by hand", "wider dtype"])
def test_a_trained_table_comes_back_as_it_was(tmp_path, change):
    boostr.save(tiny.model("llama").bfloat16(), tmp_path / "base")
    model = boostr.add_lora(boostr.load(tmp_path / "base", dtype="float32"))
    if change == "tied by hand":
        model.lm_head.weight = model.embed_tokens.weight
    model.embed_tokens.weight.requires_grad_()
    boostr.finetune(model, tiny.rows(9), tmp_path / "out", precision="fp32")
    tiny.assert_matches(boostr.load(tmp_path / "out")(IDS).logits, model(IDS).logits, 0)
