"""Quantised checkpoints of families with wrappers, unread parts, whole stacks or a second table."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import boostr
import tiny
import zoo
from boostr import ops
from boostr.quant.surgery import dequantize, format_of, quantized_layers
from tiny import assert_matches

pytestmark = pytest.mark.usefixtures("no_grad")
BLOCK = 16, 16
SIZES = dict(hidden_size=64, intermediate_size=32, moe_intermediate_size=32, head_dim=16)
VISION = dict(hidden_size=32, intermediate_size=32)
QWEN_VISION = dict(VISION, depth=1, num_heads=2, out_hidden_size=64, num_position_embeddings=4)
TOWER = dict(VISION, num_hidden_layers=1, num_attention_heads=2, head_dim=16)
WRAPPERS = {
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN_VISION),
    "mistral3": ("ministral3", dict(TOWER, model_type="pixtral")),
    "gemma4": ("gemma4_text", dict(TOWER, num_key_value_heads=2, position_embedding_size=4)),
}
MTP = "mtp.layers.0.mlp.experts.0.up_proj.weight"


def logits(model):
    with ops.use_backend("reference"):
        return model(torch.arange(4, 24)[None]).logits


def tensors_of(folder):
    return {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}


def quantization_of(folder):
    return json.loads((folder / "config.json").read_text()).get("quantization_config")


def wrapped(folder, kind, **changes):
    """Has transformers save a multimodal model."""
    text, vision = WRAPPERS[kind]
    sizes = {key: size for key, size in SIZES.items() if key in zoo.values(text)}
    values = zoo.values(text, **sizes, **changes)
    config = transformers.AutoConfig.for_model(kind, text_config=values, vision_config=vision)
    theirs = transformers.AutoModelForImageTextToText.from_config(config)
    for parameter in theirs.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.1)
    theirs.save_pretrained(folder)


def reopened(folder, kind=transformers.AutoModelForImageTextToText):
    theirs, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    # It wrongly looks for a packed embedding's constant gain in the file.
    assert all(name.endswith(".embed_scale") for name in report["missing_keys"])
    return theirs


def as_fp8(folder, granularity, extra=(), **config):
    """Quantises the blocks' projections as the makers do. Gives the tensors' new values."""
    tensors = tensors_of(folder) | dict(extra)
    values = dict(tensors)
    for name, tensor in values.items():
        is_block = "layers." in name and "vis" not in name
        if is_block and name.endswith(("proj.weight", "mqa.weight")):
            q, scale = ops.fp8_quantize(tensor, granularity=granularity)
            tensors |= {name: q, f"{name}_scale_inv": (scale := scale.bfloat16())}
            values[name] = ops.fp8_dequantize(q, scale, granularity=granularity)
            if config.get("activation_scheme") == "static":
                tensors[name.replace(".weight", ".activation_scale")] = torch.ones(())
    save_file(values, folder / "model.safetensors")
    floats = boostr.load(folder)
    save_file(tensors, folder / "model.safetensors")
    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": "fp8", **config})
    return floats, values


def assert_saves_rightly(model, folder, tolerance=1e-4, **options):
    boostr.save(model, folder)
    assert_matches(boostr.load(folder).state_dict(), model.state_dict(), 0)
    assert_matches(logits(theirs := reopened(folder, **options)), logits(model), tolerance)
    return theirs


@pytest.fixture
def qwen_fp8(tmp_path):
    sizes = dict(shared_expert_intermediate_size=32, linear_value_head_dim=16)
    wrapped(folder := tmp_path / "theirs", "qwen3_5_moe", **sizes)
    extra = {MTP: torch.randn(32, 64), "mtp.fc.weight": torch.randn(64, 128)}
    return folder, *as_fp8(folder, BLOCK, extra, weight_block_size=BLOCK)


def test_fp8_in_blocks_is_saved_as_it_was_published(qwen_fp8, tmp_path):
    folder, floats, _ = qwen_fp8
    assert_matches(logits(model := boostr.load(folder)), logits(floats))
    assert_saves_rightly(model, tmp_path)
    got, want = ({k: t.float() for k, t in tensors_of(f).items()} for f in (tmp_path, folder))
    assert_matches(got, want, 0)
    config = quantization_of(tmp_path)
    assert (config["quant_method"], config["weight_block_size"]) == ("fp8", list(BLOCK))
    floats = {name.removesuffix(".weight") for name in got if f"{name}_scale_inv" not in got}
    listed = {"mtp.fc", "lm_head", "model.visual.merger.linear_fc1"}
    assert listed <= set(config["modules_to_not_convert"]) <= floats


@pytest.mark.filterwarnings("error")
def test_unread_fp8_tensors_become_floats_when_the_model_does(qwen_fp8, tmp_path):
    folder, _, values = qwen_fp8
    dequantize(model := boostr.load(folder))
    boostr.save(model, tmp_path / "first")
    (folder / "model.safetensors").unlink()
    boostr.save(model, tmp_path / "second")
    got = tensors_of(tmp_path / "second")
    assert got.keys() == values.keys() and quantization_of(tmp_path / "second") is None
    assert torch.equal(got[MTP], values[MTP].bfloat16())


def test_fp8_with_one_scale_for_each_tensor_inside_a_wrapper(tmp_path):
    wrapped(folder := tmp_path / "theirs", "mistral3")
    floats, _ = as_fp8(folder, "tensor", activation_scheme="static", weight_block_size=None)
    model = boostr.load(folder)
    assert format_of(model) == "fp8"
    assert_matches(logits(model), logits(floats))
    assert_saves_rightly(model, tmp_path)


def test_fp8_with_partial_blocks(tmp_path):
    sizes = dict(intermediate_size=32, moe_intermediate_size=32, kv_lora_rank=16)
    zoo.saved(folder := tmp_path / "theirs", "deepseek_v3", **sizes)
    floats, _ = as_fp8(folder, BLOCK, weight_block_size=BLOCK, fmt="e4m3")
    assert_matches(logits(model := boostr.load(folder)), logits(floats))
    assert_saves_rightly(model, tmp_path, kind=transformers.AutoModelForCausalLM)
    kept = quantization_of(tmp_path)["modules_to_not_convert"]
    assert "model.layers.0.self_attn.kv_a_proj_with_mqa" in kept
    assert not any("experts" in name for name in kept)


@pytest.mark.parametrize("quant", ["fp8", "int4"])
@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_wrapper_is_saved_quantised_with_its_tower_whole(kind, quant, tmp_path):
    wrapped(folder := tmp_path / "theirs", kind)
    model = boostr.load(folder, quant=quant)
    theirs = assert_saves_rightly(model, tmp_path, 0.02)  # it dequantises in the scales' fp16
    got, want = (
        {name: t for name, t in m.state_dict().items() if "vis" in name}
        for m in (theirs, reopened(folder))
    )
    assert_matches(got, want, 0)
    assert any("vis" in name for name in quantization_of(tmp_path)["ignore"])
    boostr.save(model, tmp_path, compact=True)
    assert_matches(boostr.load(tmp_path).state_dict(), model.state_dict(), 0)


@pytest.mark.parametrize("width", [6, 8])  # for four layers, 8 makes a whole group
@pytest.mark.parametrize("quant", tiny.QUANTS)
def test_a_second_table_is_quantised(quant, width, tmp_path):
    model = boostr.quantize(zoo.model("gemma4_text", hidden_size_per_layer_input=width), quant)
    assert "embed_tokens_per_layer" in quantized_layers(model)
    assert_saves_rightly(model, tmp_path, 0.02, kind=transformers.AutoModelForCausalLM)


@pytest.mark.parametrize("name", ["gpt_oss", "gpt2", "gemma4_text/experts"])
@pytest.mark.parametrize("quant", ["fp8", "int4"])
def test_whole_and_transposed_weights_can_be_saved_compactly(name, quant, tmp_path):
    boostr.save(model := boostr.quantize(zoo.model(name), quant), tmp_path, compact=True)
    assert not (tmp_path / "boostr_scales.safetensors").exists()
    assert_matches(boostr.load(tmp_path).state_dict(), model.state_dict(), 0)


def test_experts_that_are_stored_whole_are_split(tmp_path):
    theirs = zoo.oracle("qwen3_5_moe_text")
    theirs.save_pretrained(tmp_path, save_original_format=False)
    tensors, name = tensors_of(tmp_path), "model.layers.0.mlp.experts.gate_up_proj"
    assert_matches(logits(boostr.load(tmp_path)), logits(theirs))
    save_file(tensors | {name: tensors[name][0]}, tmp_path / "model.safetensors")
    with pytest.raises(boostr.CheckpointError, match="not a float stack"):
        boostr.load(tmp_path)
