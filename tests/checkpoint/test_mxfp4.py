"""gpt-oss as it is published, with its experts in MXFP4."""

import json

import peft
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import boostr
import tiny
import zoo
from boostr import ops
from boostr.ops import integer
from boostr.quant.schemes import MXFP4
from boostr.quant.surgery import format_of, quantized_layers
from boostr.quant.weights import give_memory, new_weight
from tiny import assert_matches

IDS = torch.arange(4, 23)[None]
DOWN = "model.layers.0.mlp.experts.down_proj"


def random_bytes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def tensors_of(folder):
    return {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}


@pytest.fixture
def published(tmp_path):
    zoo.saved(folder := tmp_path / "published", "gpt_oss", intermediate_size=96)
    tensors = tensors_of(folder)
    for name in [name for name in tensors if name.endswith("_proj")]:
        count, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = random_bytes(count, outputs, inputs // 32, 16)
        tensors[f"{name}_scales"] = random_bytes(count, outputs, inputs // 32, low=120, high=124)
    # Far below the range of fp16.
    tensors[f"{DOWN}_scales"][:, 0] = torch.tensor([0, 1, 60])
    save_file(tensors, folder / "model.safetensors")
    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return folder


def in_transformers(folder):
    """It is told to dequantise the experts, or else it would download kernels for them."""
    is_mxfp4 = "quantization_config" in json.loads((folder / "config.json").read_text())
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True)} if is_mxfp4 else {}
    load = transformers.AutoModelForCausalLM.from_pretrained
    theirs, report = load(folder, output_loading_info=True, **options)
    assert not any(report.values())
    return theirs.float()


def logits(model):
    with torch.no_grad(), ops.use_backend("reference"):
        return model(IDS).logits


def assert_same_weights(model, other):
    assert_matches(model.state_dict(), other.state_dict(), 0)


@given(st.integers(1, 40), st.integers(1, 4), st.integers(1, 15), st.integers(0, 250))
def test_every_code_and_exponent_is_exact(outputs, groups, rows, least):
    blocks = random_bytes(1, outputs, groups, 16)
    scales = random_bytes(1, outputs, groups, low=least, high=least + 3)
    want = convert_moe_packed_tensors(blocks, scales, dtype=torch.float64)[0]
    give_memory([weight := new_weight(want.T.shape, MXFP4)], torch.float32, torch.device("cpu"))
    weight.write_codes(slice(0, outputs), blocks[0].flatten(1).view(torch.int32))
    weight.write_scales(slice(0, outputs), scales[0].view(integer.EXPONENTS))
    assert torch.equal(weight.dequantize().double(), want.T)
    x = integer.roundable(torch.float32, rows, 32 * groups)[0] * 2.0 ** ((127 - least) // 2)
    error = weight.project(x, None, precise=False) - x.double() @ want
    assert (error.abs() <= 1e-6 * x.abs().double() @ want.abs()).all()


def test_the_largest_sums_do_not_overflow():
    give_memory([weight := new_weight((2, 64), MXFP4)], torch.float32, torch.device("cpu"))
    weight.write_codes(slice(0, 2), MXFP4.stored(torch.tensor([[6.0], [-6.0]]).expand(2, 64)))
    weight.write_scales(slice(0, 2), torch.ones(2, 2))
    x = torch.tensor([[1.0] * 64, [-1.0] * 64, ([1.0] * 4 + [-1.0] * 4) * 8])
    want = torch.tensor([[384.0, -384], [-384, 384], [0, 0]])
    assert_matches(weight.project(x, None, precise=False), want)


def test_it_stays_in_four_bits_and_matches_transformers(published, no_grad):
    model = boostr.load(published)
    assert format_of(model) == "mxfp4" and len(layers := quantized_layers(model)) == 4
    assert all(m.weight.nbytes * 8 == m.weight.shape.numel() * 4.25 for m in layers.values())
    assert_matches(logits(model), want := logits(in_transformers(published)))
    cache = model.new_cache(*IDS.shape)
    got = torch.cat([model(ids, cache=cache).logits for ids in IDS.split([16, 1, 1, 1], 1)], 1)
    assert (cache.replay.steps, cache.replay.obstacle) == (2, None)
    assert ((got - want).norm(dim=-1) / want.norm(dim=-1)).median() < 2e-2


def test_it_is_saved_bit_for_bit(published, tmp_path):
    boostr.save(boostr.load(published), tmp_path)
    assert_matches(tensors_of(tmp_path), tensors_of(published), 0)
    assert_matches(logits(in_transformers(tmp_path)), logits(in_transformers(published)), 0)


@pytest.mark.parametrize("quant", tiny.QUANTS)
def test_quantising_leaves_the_experts_as_they_are(published, quant, tmp_path):
    model = boostr.load(published, quant=quant)
    assert format_of(model.layers[0].mlp) == "mxfp4"
    assert format_of(model.layers[0].self_attn) == quant
    assert_same_weights(boostr.quantize(boostr.load(published), quant), model)
    for compact in True, False:
        boostr.save(model, tmp_path, compact=compact)
        assert_same_weights(boostr.load(tmp_path), model)
        assert torch.equal(*(tensors_of(f)[f"{DOWN}_blocks"] for f in (tmp_path, published)))
    assert_matches(logits(in_transformers(tmp_path)), logits(model))


def test_an_adapter_trains_on_native_kernels_and_goes_to_peft(published, tmp_path):
    model, out = boostr.load(published), tmp_path / "out"
    with pytest.raises(ValueError, match="mxfp4 weights do not train"):
        boostr.finetune(model, tiny.rows(12), out, steps=1)
    boostr.add_lora(model, rank=2, targets=["q_proj", "gate_up_proj", "down_proj"])
    with ops.trace() as calls:
        losses = boostr.finetune(
            model, tiny.rows(12), out, steps=3, lr=3e-3, precision="fp32"
        ).losses
    assert losses[-1] < losses[0] and {backend for _, backend in calls} == {"cpu"}
    assert json.loads((out / "adapter_config.json").read_text())["base_model_name_or_path"] == str(
        published
    )
    assert_matches(logits(boostr.load(out)), logits(model), 0)
    theirs = peft.PeftModel.from_pretrained(in_transformers(published), out)
    assert_matches(logits(theirs), logits(model))


def test_experts_that_are_partly_merged_are_saved_as_floats(published, tmp_path):
    model = boostr.add_lora(boostr.load(published), rank=2, targets=["gate_up_proj"])
    boostr.save(model := boostr.merge_lora(tiny.randomise_adapter(model)), tmp_path)
    again = boostr.load(tmp_path)
    assert format_of(again) == "mxfp4"
    assert_same_weights(*map(tiny.dequantised, (again, model)))  # a code for -0 may now be 0
    assert_matches(logits(in_transformers(tmp_path)), logits(model))


@pytest.mark.parametrize(
    ("suffix", "tensor", "message"),
    [
        ("_scales", None, "down_proj_scales is missing"),
        ("_blocks", None, "missing the tensors.*down_proj"),
        ("_scales", torch.full((4, 32, 3), 255, dtype=torch.uint8), "NaN"),
        ("_scales", torch.full((4, 32, 3), 253, dtype=torch.uint8), "too large"),
        ("_scales", torch.ones(4, 32, 3), "not MXFP4"),
        ("_blocks", torch.ones(4, 32, 6, 8, dtype=torch.uint8), "not MXFP4"),
        ("", torch.ones(4, 96, 32), "holds both"),
    ],
)
def test_a_damaged_weight_is_refused(published, suffix, tensor, message):
    tensors = tensors_of(published) | {DOWN + suffix: tensor}
    save_file({k: t for k, t in tensors.items() if t is not None}, published / "model.safetensors")
    with pytest.raises(boostr.CheckpointError, match=message):
        boostr.load(published)
