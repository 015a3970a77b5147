"""Adapters, to and from the real peft."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import boostr
import tiny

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


@pytest.mark.parametrize(("family", "targets"), [("llama", None), ("mamba2", ["in_proj"])])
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
        {"fan_in_fan_out": True},
        {"target_parameters": ["experts"]},
        {"trainable_token_indices": [0]},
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


def test_an_adapter_beside_a_checkpoint_is_not_applied_unasked(tmp_path):
    want = tiny.saved(tmp_path, "llama")(IDS).logits
    boostr.save_adapter(tiny.randomise_adapter(boostr.add_lora(boostr.load(tmp_path))), tmp_path)
    with pytest.warns(UserWarning, match="a checkpoint and an adapter"):
        tiny.assert_matches(boostr.load(tmp_path)(IDS).logits, want)
