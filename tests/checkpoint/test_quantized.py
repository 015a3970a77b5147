"""Quantised checkpoints: ours, published FP8 ones, and those of the compressed-tensors package."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import boostr
import tiny
import zoo
from boostr import ops
from boostr.checkpoint.tensors import StoredTensor
from boostr.models.registry import find_family
from boostr.quant import weights
from boostr.quant.surgery import format_of, quantized_layers

pytestmark = pytest.mark.usefixtures("no_grad")
EVEN = dict(hidden_size=64, intermediate_size=128)  # whole groups
UP = "model.layers.0.mlp.up_proj"


def logits(model, backend="reference"):
    with ops.use_backend(backend):
        return model(torch.arange(40)[None]).logits


def in_transformers(folder):
    return logits(transformers.AutoModelForCausalLM.from_pretrained(folder))


def edit_tensors(folder, remove=(), **changes):
    held = {
        k: v.clone() for k, v in load_file(folder / "model.safetensors").items() if k not in remove
    }
    save_file(held | changes, folder / "model.safetensors")


def assert_reloads_bit_for_bit(model, folder):
    boostr.save(model, folder)
    again = boostr.load(folder)
    torch.testing.assert_close(again.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert torch.equal(logits(again, "cpu"), logits(model, "cpu"))


def assert_transformers_is_right(model, folder):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    got = logits(theirs)  # which unpacks its weights
    floats, on_disk = tiny.dequantised(model), find_family(model.config.model_type).checkpoint_name
    for name, ours in floats.named_parameters():
        held = theirs.state_dict()[on_disk(name)]
        if torch.equal(held, ours.half().float()):  # when it dequantises on loading, in fp16
            ours.copy_(held)
    tiny.assert_matches(got, logits(floats))


@pytest.mark.parametrize("quant", tiny.QUANTS)
@pytest.mark.parametrize("family", tiny.CONFIGS)
@pytest.mark.parametrize("tied", [False, True])
def test_loading_rounds_as_quantize_does_and_saving_keeps_every_bit(
    quant, family, tied, tmp_path, monkeypatch
):
    monkeypatch.setattr(weights, "_BAND", 1)
    tiny.saved(tmp_path / "float", family, tie_word_embeddings=tied, max_shard_size="20KB")
    want = boostr.quantize(boostr.load(tmp_path / "float"), quant)
    read, sizes = StoredTensor.read, []
    monkeypatch.setattr(
        StoredTensor, "read", lambda *args: (sizes.append(len(t := read(*args))), t)[1]
    )
    model = boostr.load(tmp_path / "float", quant=quant)
    assert max(sizes) == 16
    torch.testing.assert_close(model.state_dict(), want.state_dict(), atol=0, rtol=0)
    assert_reloads_bit_for_bit(model, tmp_path / "out")
    stored = load_file(tmp_path / "out/model.safetensors")
    assert bool(stored.keys() & {"lm_head.weight", "lm_head.weight_packed"}) != tied
    assert format_of(boostr.load(tmp_path / "out", quant=quant, device="meta")) == quant
    with pytest.raises(boostr.CheckpointError, match=f"already {quant}"):
        boostr.load(tmp_path / "out", quant="int8" if quant != "int8" else "int4")


@pytest.mark.parametrize("quant", tiny.QUANTS)
@pytest.mark.parametrize("family", tiny.CONFIGS)
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("embeddings", [False, True])
def test_transformers_reads_our_file_rightly(quant, family, tied, embeddings, tmp_path):
    model = tiny.model(family, tie_word_embeddings=tied, **EVEN if family == "llama" else {})
    boostr.save(boostr.quantize(model, quant, embeddings=embeddings), tmp_path)
    assert_transformers_is_right(model, tmp_path)
    assert_reloads_bit_for_bit(model, tmp_path)
    is_widened = family == "mamba2" and quant == "int4" and embeddings
    assert (tmp_path / "boostr_scales.safetensors").exists() == is_widened
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert embeddings or family != "llama" or "dequantize" not in config


@pytest.mark.parametrize("group_size", [7, 32, 128])
@pytest.mark.parametrize("embeddings", [False, True])
def test_it_also_reads_partial_groups_and_a_merged_adapter(group_size, embeddings, tmp_path):
    for changes in {}, EVEN:
        model = tiny.model("llama", tie_word_embeddings=True, **changes)
        boostr.quantize(model, "int8", group_size=group_size, embeddings=embeddings)
        boostr.merge_lora(
            tiny.randomise_adapter(boostr.add_lora(model, alpha=1, targets=["q_proj", "lm_head"]))
        )
        assert_reloads_bit_for_bit(model, tmp_path)
        assert_transformers_is_right(model, tmp_path)


def written_by_the_package(folder, layout, *groups, dtype=torch.float32):
    """Each group is (targets, the weights' arguments). Gives the model with those weights."""
    from compressed_tensors import quantization as q
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    model = tiny.oracle("llama", **EVEN).to(dtype)
    schemes = {str(i): dict(targets=t, weights=w) for i, (t, w) in enumerate(groups)}
    q.apply_quantization_config(
        model, q.QuantizationConfig(config_groups=schemes, ignore=["lm_head"]), show_progress=False
    )
    floats = tiny.oracle("llama", **EVEN).to(dtype)
    for name, layer in model.named_modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            down, across = layer.weight_scale.view(len(layer.weight_scale), -1).shape
            blocks = layer.weight.view(down, -1, across, layer.in_features // across)
            found = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights)
            for held, value in zip(
                (layer.weight_scale, layer.weight_zero_point), found, strict=True
            ):
                held.copy_(value.view(held.shape))
            rounded = q.fake_quantize(
                layer.weight, layer.weight_scale, layer.weight_zero_point, scheme.weights
            )
            floats.get_submodule(name).weight.copy_(rounded)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=layout)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return floats


INT4 = dict(num_bits=4, strategy="group", group_size=32)
FP8 = dict(num_bits=8, type="float")


@pytest.mark.parametrize(
    ("layout", "arguments"),
    [
        ("pack-quantized", INT4),
        ("pack-quantized", INT4 | dict(group_size=16, actorder="weight")),
        ("pack-quantized", dict(num_bits=4, strategy="channel")),
        ("pack-quantized", dict(num_bits=8, strategy="group", group_size=64)),
        ("int-quantized", dict(num_bits=8, strategy="channel")),
        ("int-quantized", dict(num_bits=8, strategy="tensor")),
        ("int-quantized", INT4),
        ("pack-quantized", INT4 | dict(symmetric=False)),
        ("pack-quantized", INT4 | dict(num_bits=3, symmetric=False)),
        ("pack-quantized", INT4 | dict(num_bits=2)),
        ("pack-quantized", dict(num_bits=8, strategy="channel", symmetric=False)),
        ("int-quantized", dict(num_bits=8, strategy="tensor", symmetric=False)),
        ("float-quantized", FP8 | dict(strategy="tensor")),
        ("float-quantized", FP8 | dict(strategy="channel")),
        ("float-quantized", FP8 | dict(strategy="block", block_structure=[16, 32])),
    ],
)
def test_the_packages_checkpoints_open(layout, arguments, tmp_path):
    want = written_by_the_package(tmp_path / "theirs", layout, (["Linear"], arguments))
    model = boostr.load(tmp_path / "theirs")
    assert len(quantized_layers(model)) == 14
    tiny.assert_matches(logits(model), logits(want))
    tiny.assert_matches(logits(model, "cpu"), logits(want), 0.1)
    assert_reloads_bit_for_bit(model, tmp_path / "ours")
    tiny.assert_matches(in_transformers(tmp_path / "ours"), logits(want))


@pytest.mark.parametrize("symmetric", [False, True])
def test_activation_order_as_earlier_versions_of_the_package_wrote_it(symmetric, tmp_path):
    from compressed_tensors.compressors.pack_quantized import helpers

    theirs = tmp_path / "theirs"
    arguments = INT4 | dict(symmetric=symmetric)
    want = written_by_the_package(theirs, "pack-quantized", (["Linear"], arguments))
    tensors, changes = load_file(theirs / "model.safetensors"), {}
    for name, weight in want.named_parameters():
        if f"{name}_packed" in tensors:
            shuffle = torch.randperm(weight.shape[1])
            codes = helpers.unpack_from_int32(tensors[f"{name}_packed"], 4, weight.shape)
            changes[f"{name}_packed"] = helpers.pack_to_int32(codes[:, shuffle], 4)
            changes[f"{name}_g_idx"] = (shuffle // 32).int()
            weight.copy_(weight[:, shuffle])
    edit_tensors(theirs, **changes)
    config = json.loads((theirs / "config.json").read_text())["quantization_config"]
    config["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    tiny.edit_json(theirs / "config.json", quantization_config=config)
    tiny.assert_matches(logits(model := boostr.load(theirs)), logits(want))
    assert_reloads_bit_for_bit(model, tmp_path / "ours")
    tiny.assert_matches(in_transformers(tmp_path / "ours"), logits(want))


def test_the_packages_mxfp4(tmp_path):
    arguments = INT4 | dict(type="float", scale_dtype=torch.uint8)
    want = written_by_the_package(tmp_path / "0", "mxfp4-pack-quantized", (["Linear"], arguments))
    boostr.save(boostr.load(tmp_path / "0"), tmp_path / "1")
    for model in boostr.load(tmp_path / "0"), boostr.load(tmp_path / "1"):
        assert format_of(model) == "mxfp4"
        for path, layer in quantized_layers(model).items():
            assert torch.equal(layer.weight.dequantize(), want.model.get_submodule(path).weight)
    tiny.assert_matches(in_transformers(tmp_path / "1"), logits(want))


def test_several_schemes_with_bf16_scales(tmp_path):
    groups = (["re:.*mlp.*"], INT4), (["re:.*self_attn.*"], FP8 | dict(strategy="channel"))
    want = written_by_the_package(tmp_path / "theirs", None, *groups, dtype=torch.bfloat16)
    model = boostr.load(tmp_path / "theirs")
    for path, layer in quantized_layers(model).items():
        assert torch.equal(layer.weight.dequantize(), want.model.get_submodule(path).weight)
    assert_reloads_bit_for_bit(model, tmp_path / "ours")


def published_fp8(folder, granularity, leaf, **config):
    """Gives transformers' model with the codes times the scales."""
    model, tensors = tiny.saved(folder, "llama"), {}
    for name, layer in model.model.layers.named_modules(prefix="model.layers"):
        if isinstance(layer, torch.nn.Linear):
            q, scale = ops.fp8_quantize(layer.weight, granularity=granularity)
            stored = scale
            if config.get("scale_fmt"):
                stored = (scale.log2().ceil() + 127).to(torch.uint8)
                scale = 2.0 ** (stored.float() - 127)
            for dim, size in enumerate(() if isinstance(granularity, str) else granularity):
                scale = scale.repeat_interleave(size, dim).narrow(dim, 0, q.shape[dim])
            layer.weight.copy_(q.float() * scale)
            tensors |= {
                f"{name}.weight": q,
                f"{name}.{leaf}": stored,
                f"{name}.input_scale": torch.ones(()),
            }
    edit_tensors(folder, **tensors)
    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": "fp8", **config})
    return model


@pytest.mark.parametrize(
    ("granularity", "leaf", "config"),
    [
        ((32, 20), "weight_scale_inv", dict(weight_block_size=[32, 20])),  # partial blocks
        ((32, 32), "weight_scale_inv", dict(weight_block_size=[32, 32], scale_fmt="ue8m0")),
        ((128, 128), "weight_scale_inv", {}),
        ("tensor", "weight_scale_inv", dict(weight_block_size=None)),
        ("tensor", "weight_scale", dict(activation_scheme="static")),
        ("row", "weight_scale", {}),
    ],
)
def test_published_fp8_layouts_stay_fp8(granularity, leaf, config, tmp_path):
    want = published_fp8(tmp_path / "theirs", granularity, leaf, **config)
    model = boostr.load(tmp_path / "theirs")
    for path, layer in quantized_layers(model).items():
        assert layer.weight.codes.nbytes == layer.weight.shape.numel()
        assert torch.equal(layer.weight.dequantize(), want.model.get_submodule(path).weight)
    tiny.assert_matches(logits(model, "cpu"), logits(want))
    assert_reloads_bit_for_bit(model, tmp_path / "ours")
    assert_transformers_is_right(model, tmp_path / "ours")

    edit_tensors(tmp_path / "theirs", remove=[f"{UP}.{leaf}"])
    with pytest.raises(boostr.CheckpointError, match=f"{UP}.{leaf}.* is missing"):
        boostr.load(tmp_path / "theirs")


@pytest.mark.parametrize(
    ("place", "changes", "named"),
    [
        ("top", dict(quant_method="hqq"), "hqq"),
        ("top", dict(quant_method="bitsandbytes"), "bitsandbytes"),
        ("top", dict(format="nvfp4-pack-quantized"), "nvfp4"),
        ("top", dict(format="marlin-24"), "marlin-24"),
        ("top", dict(transform_config={"config_groups": {}}), "transform_config"),
        ("top", dict(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24"),
        ("top", dict(config_groups=[]), "config_groups"),
        ("group", dict(targets=["re:("]), "pattern.*is invalid"),
        ("weights", dict(symmetric=False), "asymmetric"),
        ("weights", dict(actorder="group"), "actorder"),
        ("weights", dict(num_bits=5), "num_bits"),
        ("weights", dict(type="float", group_size=16), "num_bits"),
        ("weights", dict(strategy="tensor_group"), "tensor_group"),
        ("weights", dict(group_size=64), "fit no scheme"),
        ("weights", dict(num_bits=8), "fit no scheme"),
    ],
)
def test_other_schemes_are_refused_by_name(place, changes, named, tmp_path):
    boostr.save(
        boostr.quantize(tiny.model("llama"), "int4", embeddings=False), tmp_path, compact=True
    )
    top = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    group = top["config_groups"]["group_0"]
    {"top": top, "group": group, "weights": group["weights"]}[place].update(changes)
    tiny.edit_json(tmp_path / "config.json", quantization_config=top)
    with pytest.raises(boostr.CheckpointError, match=named):
        boostr.load(tmp_path)


@pytest.mark.parametrize(
    ("quant", "leaf", "tensor", "message"),
    [
        ("int4", "weight_scale", torch.full((101, 2), torch.nan), "not finite"),
        ("int4", "weight_scale", torch.ones(2, 101), "fit no scheme"),
        ("int4", "weight_scale", torch.ones(101, 2).long(), "not a dtype for scales"),
        ("int4", "weight_shape", torch.tensor([101, 47]), "config implies"),
        ("int4", "weight_shape", torch.tensor([-1, 2**62]), "shape of a matrix"),
        ("int4", "weight_shape", None, "weight_shape is missing"),
        ("int4", "weight_packed", None, "missing the tensors"),
        ("int4", "weight_zero_point", torch.ones(13, 2).int(), "asymmetric"),
        ("int4", "weight_g_idx", torch.zeros(48).int(), "weight_g_idx does not put 32 columns"),
        ("int4", "weight_order", torch.zeros(48).int(), "not an order of 48 columns"),
        ("int4", "weight", torch.zeros(101, 48), "holds both"),
        ("fp8", "weight", torch.full((101, 48), torch.nan).to(torch.float8_e4m3fn), "NaN"),
        ("fp8", "weight", torch.ones(101, 48).to(torch.float8_e5m2), "e5m2"),
        ("fp8", "weight", torch.ones(101, 48), "unexpected.*weight_scale"),
    ],
)
def test_a_damaged_weight_is_refused(quant, leaf, tensor, message, tmp_path):
    boostr.save(boostr.quantize(tiny.model("llama"), quant), tmp_path, compact=True)
    name = f"{UP}.{leaf}"
    edit_tensors(tmp_path, remove=[name], **{} if tensor is None else {name: tensor})
    with pytest.raises(boostr.CheckpointError, match=message):
        boostr.load(tmp_path)


WHOLE_GROUPS = dict(hidden_size=64, intermediate_size=32, moe_intermediate_size=32, head_dim=16)


@pytest.mark.parametrize("quant", tiny.QUANTS)
@pytest.mark.parametrize(
    ("name", "is_even"),
    [
        *((name, True) for name in zoo.FAMILIES if name not in ("mamba2", "phi3")),
        ("phi3", False),
        *((n, False) for n in zoo.EXPERTS),
    ],
)
def test_transformers_opens_every_family_quantised(name, is_even, quant, tmp_path):
    sizes = {key: size for key, size in WHOLE_GROUPS.items() if is_even and key in zoo.values(name)}
    model = boostr.quantize(zoo.model(name, **sizes), quant)
    assert_reloads_bit_for_bit(model, tmp_path)
    # It dequantises in the scales' fp16, which may change a router's choice for a token or two.
    gaps = (in_transformers(tmp_path) - logits(tiny.dequantised(model))).abs().amax(-1)
    assert (
        gaps.quantile(0.75) if any("experts" in k for k in model.state_dict()) else gaps.max()
    ) < 0.01


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("quant", tiny.QUANTS)
def test_codes_come_back_from_16_bit_floats(quant, dtype, tmp_path):
    model = boostr.quantize(zoo.model("granitemoehybrid").to(dtype), quant)
    assert_reloads_bit_for_bit(model, tmp_path)
    stack = "model.layers.0.block_sparse_moe.input_linear.weight"
    tensors = {name: t.clone() for name, t in load_file(tmp_path / "model.safetensors").items()}
    save_file(
        tensors | {stack: tensors[stack] * 1.03},
        tmp_path / "model.safetensors",
        {"boostr_scales": "1"},
    )
    with pytest.raises(boostr.CheckpointError, match="not those of the stored weight"):
        boostr.load(tmp_path)


def test_a_compact_checkpoint_is_smaller_and_transformers_refuses_it(tmp_path):
    model = boostr.quantize(zoo.model("granitemoehybrid"), "int8")
    boostr.save(model, tmp_path)
    size = (tmp_path / "model.safetensors").stat().st_size
    boostr.save(model, tmp_path, compact=True)
    assert sum(path.stat().st_size for path in tmp_path.glob("*.safetensors")) < size * 0.6
    assert torch.equal(logits(boostr.load(tmp_path)), logits(model))
    with pytest.raises(ValueError, match="only-for-boostr"):
        in_transformers(tmp_path)
