"""GPTQ, AWQ and auto-round checkpoints, written by the packers in `gptqs.py`."""

import json
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import boostr
import gptqs
import tiny
from boostr.checkpoint.packed import from_streams, to_streams
from boostr.evaluation.report import weight_bytes
from boostr.quant.surgery import format_of, quantized_weights

GPTQ = dict(quant_method="gptq", bits=4, group_size=32, sym=True, desc_act=False)
ASYMMETRIC = GPTQ | dict(sym=False)
AWQ = dict(quant_method="awq", bits=4, group_size=32, zero_point=True, version="GEMM")
ROUND = dict(quant_method="auto-round", bits=4, group_size=32, sym=False, data_type="int")
BY_GPTQMODEL = dict(checkpoint_format="gptq", meta={"quantizer": ["gptqmodel:2.2.0"]})
UP = "model.layers.0.mlp.up_proj"


def assert_is_exact(folder, model=None):
    model = model or boostr.load(folder / "packed")
    want = boostr.load(folder / "float").state_dict()
    torch.testing.assert_close(tiny.dequantised(model).state_dict(), want, atol=0, rtol=0)
    return model


@given(st.sampled_from([2, 3, 4, 8]), st.integers(1, 70), st.integers(1, 3))
def test_streams_of_bits(bits, count, across):
    codes, index = torch.randint(2**bits, (count, across)).int(), torch.randperm(count)
    assert torch.equal(words := to_streams(codes, bits), gptqs.streams(codes.T, bits).T)
    assert torch.equal(from_streams(words, bits, index), codes[index])


@pytest.mark.parametrize(
    ("packing", "config", "format"),
    [
        ("gptq", GPTQ, "int4"),
        ("gptq", GPTQ | dict(bits=8, group_size=-1, desc_act=True), "int8"),
        ("gptq", GPTQ | dict(group_size=64, desc_act=True), "int4"),  # a partial last group
        ("gptq", GPTQ | dict(bits=3, desc_act=True), "uint3"),
        ("gptq", ASYMMETRIC | dict(group_size=16, desc_act=True), "uint4"),
        ("gptq", ASYMMETRIC | dict(bits=2, group_size=1024), "uint2"),
        ("gptq", ASYMMETRIC | dict(bits=3), "uint3"),
        ("gptq_v2", ASYMMETRIC | dict(bits=8, checkpoint_format="gptq_v2"), "uint8"),
        ("gptq_v2", GPTQ, "int4"),  # mislabelled
        ("gptqmodel", ASYMMETRIC | BY_GPTQMODEL | dict(bits=2), "uint2"),
        ("gptqmodel", ASYMMETRIC | BY_GPTQMODEL, "uint4"),
        ("awq", AWQ, "uint4"),
        ("awq", AWQ | dict(zero_point=False, group_size=-1), "int4"),
        ("gptq_v2", ROUND | dict(packing_format="auto_round"), "uint4"),
        ("gptq", ROUND | dict(packing_format="auto_round:auto_gptq"), "uint4"),
        ("awq", ROUND | dict(packing_format="auto_round:auto_awq"), "uint4"),
        ("gptq", ROUND | dict(quant_method="intel/auto-round", backend="gptq:exllamav2"), "uint4"),
    ],
)
def test_it_opens_exactly_at_its_own_size(packing, config, format, tmp_path, monkeypatch):
    monkeypatch.setattr("boostr.checkpoint.packed._BAND", 2000)
    monkeypatch.setattr("boostr.checkpoint.gptq._BAND", 1)
    size = (gptqs.saved(tmp_path, packing, config) / "model.safetensors").stat().st_size
    model = assert_is_exact(tmp_path)
    assert format_of(model) == format and weight_bytes(model) < 1.05 * size
    is_ordered = config.get("desc_act", False) and config["group_size"] != -1
    assert any(w.order is not None for w in quantized_weights(model)) == is_ordered
    ids, floats = tiny.ids(1, 9), boostr.load(tmp_path / "float")
    got, want = model(ids).logits, floats(ids).logits
    assert (got - want).norm() < 0.03 * want.norm()  # the kernels round their inputs


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "deepseek_v3", "gpt2", "llama"])
def test_other_families_with_an_expert_in_order_and_a_quantised_router(name, tmp_path):
    layers = {"experts.0.w1": dict(desc_act=False), "mlp.gate": dict(bits=8)}
    config = ASYMMETRIC | dict(desc_act=True, dynamic={r"+:.*\.gate$": dict(bits=8)})
    gptqs.saved(tmp_path, "gptq", config, name, layers)
    model = boostr.add_lora(assert_is_exact(tmp_path))
    boostr.save_adapter(model, tmp_path / "adapter")
    assert not [path for path in (tmp_path / "adapter").iterdir() if path.is_dir()]


@pytest.mark.parametrize("name", ["granitemoehybrid", "gemma4_text/experts"])
def test_whole_stacks_that_a_tool_has_split(name, tmp_path):
    config = ASYMMETRIC | dict(desc_act=True, group_size=16)
    tensors = gptqs.load(folder := gptqs.saved(tmp_path, "gptq", config, name))
    floats, pattern = gptqs.load(tmp_path / "float"), r"\.(experts\.\w+|\w+_linear\.weight)$"
    for key in [key for key, t in tensors.items() if t.dim() == 3 and re.search(pattern, key)]:
        kinds = ("gate", "up") if re.search("gate_up|input", key) else ("down",)
        del tensors[key]
        for expert, matrix in enumerate(floats[key]):
            order = torch.randperm(matrix.shape[1])  # a gate and its up have the same inputs
            for kind, rows in zip(kinds, matrix.chunk(len(kinds)), strict=True):
                parts, weight = gptqs.random_layer(rows.shape, "gptq", order=order, **config)
                module = re.sub(pattern, f".experts.{expert}.{kind}_proj", key)
                tensors |= {f"{module}.{leaf}": part for leaf, part in parts.items()}
                rows.copy_(weight)
    gptqs.save(floats, tmp_path / "float")
    gptqs.save(tensors, folder)
    boostr.save(assert_is_exact(tmp_path), tmp_path / "ours")
    assert_is_exact(tmp_path, boostr.load(tmp_path / "ours"))

    up = next(key for key in tensors if key.endswith("experts.1.up_proj.g_idx"))
    gptqs.save(tensors | {up: tensors[up].flip(0)}, folder)
    with pytest.raises(boostr.CheckpointError, match="in another order"):
        boostr.load(folder)


def test_mixtrals_experts_under_llamas_names(tmp_path):
    tensors = gptqs.load(folder := gptqs.saved(tmp_path, "gptq", GPTQ, "mixtral"))
    for old, new in ("w1", "gate_proj"), ("w3", "up_proj"), ("w2", "down_proj"):
        tensors = {key.replace(old, new): tensor for key, tensor in tensors.items()}
    gptqs.save(tensors, folder)
    assert_is_exact(tmp_path)


@pytest.mark.parametrize("key", ["dynamic", "extra_config"])
def test_layers_with_settings_of_their_own(key, tmp_path):
    layers = {"q_proj": dict(bits=8), "lm_head": dict(bits=2, group_size=64), "o_proj": None}
    layers |= {"down_proj": dict(sym=False)}
    overrides = {name: own or dict(bits=16) for name, own in layers.items()} | {"-:none": False}
    gptqs.saved(tmp_path, "gptq", GPTQ | {key: overrides}, layers=layers)
    formats = {weight.scheme.format for weight in quantized_weights(assert_is_exact(tmp_path))}
    assert formats == {"int4", "int8", "uint2", "uint4"}


def test_the_first_autogptqs_files(tmp_path):
    folder = gptqs.saved(tmp_path, "gptq", GPTQ | dict(desc_act=True))
    tensors = gptqs.load(folder)
    for name in [name for name in tensors if name.endswith(".scales")]:
        tensors[name.replace("scales", "bias")] = torch.zeros_like(tensors[name][0])
    torch.save(tensors, folder / "gptq_model-4bit-32g.bin")
    (folder / "model.safetensors").unlink()
    tiny.edit_json(folder / "config.json", remove=["quantization_config"])
    settings = dict(bits=4, group_size=32, desc_act=True, model_file_base_name=None)
    (folder / "quantize_config.json").write_text(json.dumps(settings))
    boostr.save(assert_is_exact(tmp_path), folder)
    assert_is_exact(tmp_path)
    assert not (folder / "quantize_config.json").exists()


def test_a_lone_file_of_any_name_opens_and_a_save_replaces_it(tmp_path):
    folder = gptqs.saved(tmp_path, "gptq", dict(quant_method="gptq", bits=4, group_size=32))
    (folder / "model.safetensors").rename(folder / "mine-4bit.safetensors")
    (folder / "quantization_config.json").write_text("{}")
    boostr.save(assert_is_exact(tmp_path), folder)
    assert not [*folder.glob("mine*"), *folder.glob("quantization*")]


def test_the_first_autoawqs_files(tmp_path):
    folder = gptqs.saved(tmp_path, "awq", AWQ)
    tiny.edit_json(folder / "config.json", remove=["quantization_config"])
    with pytest.raises(boostr.CheckpointError, match="from GPTQ or AWQ, but the config has no"):
        boostr.load(folder)
    settings = dict(zero_point=True, q_group_size=32, w_bit=4, version="GEMM")
    (folder / "quant_config.json").write_text(json.dumps(settings))
    assert_is_exact(tmp_path)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    config = ASYMMETRIC | dict(desc_act=True)
    folder = gptqs.saved(tmp_path_factory.mktemp("gptq"), "gptq", config)
    return gptqs.load(folder), json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        (dict(bits=5), {}, "bits' is 5"),
        (dict(bits=8), {}, "fits no scheme"),
        (dict(group_size=0), {}, "group_size"),
        (dict(group_size=64), {}, "fits no scheme"),
        (dict(group_size=40), {}, "does not put 40 columns in each group"),
        (dict(dynamic={"+:up": dict(group_size=40)}), {}, "more than one scheme"),
        (dict(dynamic={"+:up": dict(bits=6)}), {}, r"dynamic.\+:up.bits"),
        (dict(dynamic=[1]), {}, "dynamic"),
        (dict(checkpoint_format="marlin"), {}, "marlin"),
        (dict(is_marlin_format=True), {}, "does not support Marlin"),
        (dict(quant_method="exl2"), {}, "exl2.*does not support"),
        (dict(quant_method=None), {}, "does not support MLX"),
        (AWQ, {}, "fits no scheme"),
        (AWQ | dict(version="gemv"), {}, "gemv"),
        (AWQ | dict(backend="llm-awq"), {}, "llm-awq"),
        (AWQ | dict(bits=8), {}, "4 in AWQ"),
        (ROUND | dict(data_type="mx_fp"), {}, "mx_fp"),
        (ROUND | dict(packing_format="auto_round:mlx"), {}, "mlx"),
        (ROUND | dict(rotation_config={"block_size": 32}), {}, "rotate"),
        ({}, dict(scales=None), "scales is missing"),
        ({}, dict(qzeros=None), "qzeros is missing"),
        ({}, dict(g_idx=None), "g_idx is missing"),
        ({}, dict(qweight=None), "missing the tensors"),
        ({}, dict(qweight=torch.ones(8, 96)), "not a matrix of int32"),
        ({}, dict(qzeros=torch.ones(2, 11).int()), "fits no scheme"),
        ({}, dict(scales=torch.ones(0, 96)), "not a matrix of floats"),
        ({}, dict(scales=torch.full((2, 96), torch.inf)), "not finite"),
        ({}, dict(g_idx=torch.arange(64).int()), "does not put 32 columns"),
        ({}, dict(g_idx=torch.zeros(64)), "an integer for each of 64"),
        ({}, dict(bias=torch.ones(96)), "unexpected tensors.*bias"),
        ({}, dict(weight=torch.ones(96, 64)), "holds both"),
    ],
)
def test_what_does_not_fit_is_refused(sound, settings, tensors, message, tmp_path):
    changed = sound[0] | {f"{UP}.{leaf}": tensor for leaf, tensor in tensors.items()}
    gptqs.save({name: t for name, t in changed.items() if t is not None}, tmp_path)
    config = sound[1] | {"quantization_config": sound[1]["quantization_config"] | settings}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(boostr.CheckpointError, match=message):
        boostr.load(tmp_path)


def test_three_bit_zero_points_are_refused_from_the_versions_that_mangled_them(tmp_path):
    config = ASYMMETRIC | BY_GPTQMODEL | dict(bits=3)
    with pytest.raises(boostr.CheckpointError, match="packed them wrongly"):
        boostr.load(folder := gptqs.saved(tmp_path, "gptq", config))
    config["meta"] = {"quantizer": ["gptqmodel:7.7.0"]}
    tiny.edit_json(folder / "config.json", quantization_config=config)
    assert_is_exact(tmp_path)


def test_a_tools_file_beside_float_weights_is_ignored(tmp_path):
    boostr.save(model := tiny.model("llama"), tmp_path)
    (tmp_path / "quant_config.json").write_text('{"w_bit": 4, "version": "GEMV"}')
    assert torch.equal(boostr.load(tmp_path).lm_head.weight, model.lm_head.weight)
