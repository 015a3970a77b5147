"""Language models inside multimodal checkpoints, as they are published."""

import json
import shutil
from contextlib import nullcontext

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import boostr
import gptqs
import tiny
import zoo
from boostr.models.multimodal import WRAPPERS
from tiny import assert_matches

_VISION = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
_SIGLIP = dict(vision_config=dict(_VISION, image_size=8, patch_size=4), mm_tokens_per_image=4)
_PIXTRAL = dict(vision_config=dict(_VISION, model_type="pixtral", image_size=8, patch_size=4))
_QWEN = dict(vision_config=dict(_VISION, out_hidden_size=32, patch_size=2))
_GEMMA = dict(
    vision_config=dict(
        _VISION,
        num_key_value_heads=1,
        head_dim=8,
        position_embedding_size=4,
        use_clipped_linears=True,  # their bounds are tensors with no dimensions
    )
)
_UNIFIED = dict(
    vision_config=dict(patch_size=2, mm_embed_dim=8, mm_posemb_size=4, output_proj_dims=8),
    audio_config=dict(audio_embed_dim=8),
)
# The wrapper's type, the language model, and the rest of the wrapper's config.
MODELS = [
    ("gemma3", "gemma3_text", _SIGLIP),
    ("mistral3", "mistral", _PIXTRAL | dict(tie_word_embeddings=False)),
    ("mistral3", "ministral3", _PIXTRAL),
    ("qwen3_5", "qwen3_5_text", _QWEN | dict(tie_word_embeddings=True)),
    ("qwen3_5_moe", "qwen3_5_moe_text", _QWEN),
    ("gemma4", "gemma4_text", _GEMMA),
    ("gemma4", "gemma4_text/experts", _GEMMA),
    ("gemma4_unified", "gemma4_unified_text", _UNIFIED),
]
Whole = transformers.AutoModelForImageTextToText
every_model = pytest.mark.parametrize(("outer", "name", "rest"), MODELS, ids=[m[1] for m in MODELS])


def published(folder, outer, name, rest, **options):
    config = transformers.AutoConfig.for_model(outer, text_config=zoo.values(name), **rest)
    (theirs := tiny.randomised(config, Whole)).save_pretrained(folder, **options)
    return theirs


def stored(folder):
    return {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}


def test_every_wrapper_is_here():
    assert {outer for outer, *_ in MODELS} == WRAPPERS.keys()


@every_model
@pytest.mark.parametrize("renamed", [True, False], ids=["as published", "as in memory"])
def test_the_language_model_runs_and_the_rest_is_saved(
    outer, name, rest, renamed, tmp_path, no_grad
):
    theirs = published(tmp_path, outer, name, rest, save_original_format=renamed)
    model, ids = boostr.load(tmp_path), tiny.ids(1, 13)
    assert_matches(model(ids).logits, theirs(input_ids=ids).logits)
    boostr.save(model, tmp_path / "saved")
    again, report = Whole.from_pretrained(tmp_path / "saved", output_loading_info=True)
    assert type(again) is type(theirs) and not any(report.values())
    assert_matches(again.state_dict(), theirs.state_dict(), 0)
    assert boostr.load(tmp_path / "saved").config == model.config


@every_model
@pytest.mark.filterwarnings("error:Found (missing|unexpected) adapter keys")
def test_adapters_go_to_peft_and_back(outer, name, rest, tmp_path, no_grad):
    published(base := tmp_path / "base", outer, name, rest)
    model, ids = tiny.randomise_adapter(boostr.add_lora(boostr.load(base))), tiny.ids(1, 9)
    boostr.save_adapter(model, tmp_path / "ours")
    want = model(ids).logits
    assert_matches(boostr.load(tmp_path / "ours")(ids).logits, want, 0)
    auto = Whole if outer == "mistral3" else transformers.AutoModelForCausalLM
    adapted = peft.PeftModel.from_pretrained(auto.from_pretrained(base), tmp_path / "ours")
    assert_matches(adapted(input_ids=ids).logits, want)

    config = peft.LoraConfig(target_modules=r".*language_model.*\.(q_proj|in_proj_qkv)")
    adapted = tiny.randomise_adapter(peft.get_peft_model(Whole.from_pretrained(base), config))
    adapted.eval().save_pretrained(tmp_path / "theirs")
    assert_matches(boostr.load(tmp_path / "theirs")(ids).logits, adapted(input_ids=ids).logits)


@pytest.mark.parametrize("trained", [False, True])
def test_an_adapters_change_to_a_tower_is_never_lost(trained, tmp_path, no_grad):
    published(base := tmp_path / "base", *MODELS[3])
    config = peft.LoraConfig(target_modules="all-linear")
    adapted, ids = peft.get_peft_model(Whole.from_pretrained(base), config), tiny.ids(1, 9)
    tiny.randomise_adapter(adapted if trained else adapted.model.model.language_model)
    adapted.eval().save_pretrained(tmp_path / "adapter")
    model = boostr.load(tmp_path / "adapter")
    assert_matches(model(ids).logits, adapted(input_ids=ids).logits)
    for save in boostr.save, boostr.save_adapter:
        refusal = pytest.raises(boostr.CheckpointError, match=r"model\.visual\..*would be lost")
        with refusal if trained else nullcontext():
            save(model, tmp_path / save.__name__)
        assert (tmp_path / save.__name__).exists() != trained


@pytest.mark.filterwarnings("error:Found (missing|unexpected) adapter keys")
@pytest.mark.parametrize("excluded", [None, ["layers.0.self_attn.q_proj"], r".*\.1\..*"])
def test_peft_on_the_wrapper_leaves_the_towers_out(excluded, tmp_path, no_grad):
    theirs, ids = published(tmp_path, *MODELS[5]), tiny.ids(1, 9)
    config = peft.LoraConfig(target_modules=["q_proj"], exclude_modules=excluded)
    ours = peft.get_peft_model(boostr.as_transformers(boostr.load(tmp_path)), config)
    tiny.randomise_adapter(ours).eval().save_pretrained(tmp_path / "adapter")
    adapted = peft.PeftModel.from_pretrained(theirs, tmp_path / "adapter")
    assert_matches(adapted(input_ids=ids).logits, ours(input_ids=ids).logits)


def test_a_tower_in_gptq_is_saved_as_floats_even_once_its_source_is_gone(tmp_path):
    outer, name, rest = next(model for model in MODELS if model[0] == "qwen3_5")
    published(source := tmp_path / "source", outer, name, rest)
    tensors, module = gptqs.load(source), "model.visual.blocks.0.attn.proj"
    parts, want = gptqs.random_layer(tensors.pop(f"{module}.weight").shape, "gptq")
    gptqs.save(tensors | {f"{module}.{leaf}": part for leaf, part in parts.items()}, source)
    tiny.edit_json(source / "config.json", quantization_config=dict(quant_method="gptq", bits=4))
    boostr.save(model := boostr.load(source), tmp_path / "first")
    shutil.rmtree(source)
    boostr.save(model, tmp_path / "second")
    assert torch.equal(gptqs.load(tmp_path / "second")[f"{module}.weight"], want.bfloat16())


def test_prediction_heads_survive_a_fine_tune(tmp_path):
    published(base := tmp_path / "base", *MODELS[3])
    before = stored(base) | {"mtp.fc.weight": torch.randn(3, 2).bfloat16()}
    save_file(before, base / "model.safetensors")
    (base / "video_preprocessor_config.json").write_text("{}")
    boostr.finetune(boostr.load(base), tiny.rows(9), tmp_path / "tuned", steps=1, lr=1e-2)
    assert (tmp_path / "tuned/video_preprocessor_config.json").exists()
    after = stored(tmp_path / "tuned")
    assert after.keys() == before.keys()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if name.startswith("model.language_model.")}


def test_gemmas_borrowing_layers_may_have_projections_that_nothing_reads(tmp_path, no_grad):
    theirs, ids = published(tmp_path, *MODELS[5]), tiny.ids(1, 9)
    extra = {"model.language_model.layers.2.self_attn.k_proj.weight": torch.randn(16, 32)}
    save_file(before := stored(tmp_path) | extra, tmp_path / "model.safetensors")
    model = boostr.load(tmp_path)
    assert_matches(model(ids).logits, theirs(input_ids=ids).logits)
    boostr.save(model, tmp_path / "saved")
    assert_matches(stored(tmp_path / "saved"), before, 0)


def test_a_language_model_of_an_unknown_family_is_named(tmp_path):
    values = {"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}
    (tmp_path / "config.json").write_text(json.dumps(values))
    with pytest.raises(boostr.CheckpointError, match=r"text_config.model_type' is 'mistral4'"):
        boostr.load(tmp_path)
