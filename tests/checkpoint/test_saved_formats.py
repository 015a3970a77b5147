"""Folders saved from models with zero points, column orders or GGUF's formats."""

import pytest
import torch
import transformers
from safetensors.torch import save_file

import boostr
import gptqs
import tiny
import zoo
from boostr import ops
from boostr.ops.formats import FORMATS
from boostr.quant import surgery
from boostr.quant.joined import JoinedWeight
from boostr.quant.layers import QuantizedLinear
from boostr.quant.schemes import Scheme
from boostr.quant.weights import give_memory, new_weight

WIDE = dict(hidden_size=256, intermediate_size=256, num_hidden_layers=1)
GGUF = [name for name in FORMATS if name.isupper()]


def holding(name, formats, *, ordered=False, **changes):
    """A model whose matrices take the formats in turn, with random bits."""
    model, weights = zoo.model(name, **changes), {}
    for number, layer in enumerate(surgery.float_layers(model).values()):
        format = formats[number % len(formats)]
        scheme = Scheme(format, (1, FORMATS[format].size))
        if layer.weight.shape[-1] % FORMATS[format].size == 0:
            weights.setdefault(layer.weight, new_weight(layer.weight.shape, scheme))
    give_memory(weights.values(), torch.float32, torch.device("cpu"))
    for weight in weights.values():
        held = FORMATS[weight.scheme.format]
        weight.codes.random_(-(2**31), 2**31)
        if weight.scheme.format == "mxfp4":
            weight.scales.view(torch.uint8).fill_(121)
        else:
            weight.scales.uniform_(0.5, 1).div_(
                2 ** (held.bits + held.subbits + 3 * bool(held.table)) * 8
            )
        if held.second == "zero":
            weight.scales[..., 1::2, :].random_(2**held.bits)
        if ordered:
            weight.order = torch.rand(*weight.shape[:-2], weight.shape[-1]).argsort().int()
    surgery.swap_in(model, weights)
    return model


def logits(model):
    with ops.use_backend("reference"), torch.no_grad():
        return model(torch.arange(12)[None]).logits


def assert_same(again, model):
    held = ([w.scheme for w in surgery.quantized_weights(m)] for m in (again, model))
    assert next(held) == next(held)
    floats = (tiny.dequantised(m).state_dict() for m in (again, model))
    torch.testing.assert_close(*floats, atol=0, rtol=0)


STACKED = dict(hidden_size=64, intermediate_size=32)


@pytest.mark.parametrize(
    ("name", "formats", "options"),
    [
        ("llama", GGUF[:9], WIDE),
        ("llama", ["Q6_K", "int8", "Q4_K"], WIDE | dict(tie_word_embeddings=True)),
        ("llama", ["uint4"], STACKED),
        ("llama", ["uint2", "uint3", "int4", "uint8"], STACKED),
        ("llama", ["Q5_1", "uint3", "int4", "int8", "mxfp4"], STACKED | dict(ordered=True)),
        ("mixtral", ["uint4"], STACKED),
        ("mixtral", ["mxfp4"], STACKED),
        ("mixtral", ["Q5_0", "int8"], STACKED),
        ("mamba2", ["uint4", "uint8"], {}),
        ("gpt2", ["uint4", "IQ4_NL"], dict(hidden_size=64, ordered=True)),
        ("granitemoehybrid", ["uint4", "Q4_1", "int4"], STACKED | dict(ordered=True)),
        ("gpt_oss", ["Q5_0"], STACKED),
    ],
)
def test_they_open_here_with_the_same_values_and_in_transformers(name, formats, options, tmp_path):
    boostr.save(model := holding(name, formats, **options), tmp_path / "usual")
    assert_same(boostr.load(tmp_path / "usual"), model)
    load = transformers.AutoModelForCausalLM.from_pretrained
    got, want = logits(load(tmp_path / "usual")), logits(model)
    assert (got - want).norm() < 2e-3 * want.norm()  # it dequantises in the scales' fp16

    boostr.save(model, tmp_path / "compact", compact=True)
    assert_same(boostr.load(tmp_path / "compact"), model)
    assert not (tmp_path / "compact/boostr_scales.safetensors").exists()
    with pytest.raises(ValueError, match="only-for-boostr"):
        load(tmp_path / "compact")


def test_experts_in_mxfp4_are_saved_as_floats_unless_they_are_gpt_oss(tmp_path):
    model = holding("mixtral", ["mxfp4"], **STACKED)
    for path, layer in surgery.quantized_layers(model).items():
        if "experts" not in path:
            surgery.dequantize(model, layer.weight)
    boostr.save(model, tmp_path)
    assert_same(boostr.load(tmp_path), model)
    tiny.assert_matches(logits(zoo.reopened(tmp_path)), logits(model))


def test_an_awq_model_is_saved_at_its_own_size(tmp_path):
    config = dict(quant_method="awq", bits=4, group_size=32, zero_point=True)
    folder = gptqs.saved(tmp_path, "awq", config)
    boostr.save(boostr.load(folder), tmp_path / "ours")
    sizes = (
        sum(p.stat().st_size for p in f.glob("*.safetensors")) for f in (tmp_path / "ours", folder)
    )
    assert next(sizes) < 1.05 * next(sizes)


@pytest.mark.parametrize("format", ["Q5_1", "uint4", "int4"])
def test_floats_that_were_edited_are_refused(format, tmp_path):
    boostr.save(holding("llama", [format], ordered=True, **STACKED), tmp_path)
    tensors = gptqs.load(tmp_path)
    tensors["model.layers.0.mlp.up_proj.weight"] *= 1.03
    save_file(tensors, tmp_path / "model.safetensors", {"boostr_scales": "1"})
    with pytest.raises(boostr.CheckpointError, match="not those of the"):
        boostr.load(tmp_path)
    gptqs.save(tensors, tmp_path)  # as another program would, without boostr's note
    assert not surgery.quantized_weights(boostr.load(tmp_path))


def test_blocks_of_the_wrong_size_are_refused(tmp_path):
    boostr.save(holding("llama", ["Q5_0"], **STACKED), tmp_path, compact=True)
    tensors = {k.replace("Q5_0", "Q5_1"): t for k, t in gptqs.load(tmp_path).items()}
    gptqs.save(tensors, tmp_path)
    with pytest.raises(boostr.CheckpointError, match="not rows of 24-byte blocks"):
        boostr.load(tmp_path)


@pytest.mark.parametrize("formats", [["Q5_1", "uint4"], ["int4"]])
def test_an_adapter_names_its_base_until_that_changes(formats, tmp_path):
    boostr.save(holding("llama", formats, ordered=True, **STACKED), tmp_path / "base", compact=True)
    model = tiny.randomise_adapter(boostr.add_lora(boostr.load(tmp_path / "base"), rank=2))
    boostr.save_adapter(model, tmp_path / "named")
    weight = model.layers[0].mlp.up_proj.weight
    weight.order.copy_(weight.order.flip(0))
    boostr.save_adapter(model, tmp_path / "own")
    assert [any(p.is_dir() for p in (tmp_path / n).iterdir()) for n in ("named", "own")] == [0, 1]
    assert torch.equal(logits(boostr.load(tmp_path / "own")), logits(model))

    tensors = gptqs.load(tmp_path / "base")
    tensors["model.layers.0.mlp.up_proj.weight_order"] = weight.order
    gptqs.save(tensors, tmp_path / "base")
    with pytest.raises(boostr.CheckpointError, match="has changed since"):
        boostr.load(tmp_path / "named")


def test_training_resumes_and_its_output_opens(tmp_path):
    boostr.save(holding("llama", ["uint4", "Q5_1"], ordered=True, **STACKED), tmp_path / "base")

    def run(output, **options):
        torch.manual_seed(0)
        model = boostr.add_lora(boostr.load(tmp_path / "base"), rank=2)
        losses = boostr.finetune(model, tiny.rows(9, 7, 8), tmp_path / output, **options).losses
        return model, losses

    first = run("out", steps=1)[1]
    model, losses = run("out", steps=2, resume=True)
    assert losses[:1] == first and len(losses) == 2
    assert torch.equal(logits(boostr.load(tmp_path / "out")), logits(model.eval()))


def test_the_transformers_wrapper_runs_and_saves_them(tmp_path):
    model = holding("llama", ["uint4", "Q5_1"], ordered=True, **STACKED)
    wrapper = boostr.as_transformers(model)
    assert torch.equal(logits(wrapper), logits(model))
    wrapper.save_pretrained(tmp_path)
    assert_same(boostr.load(tmp_path), model)


def test_an_adapter_records_the_mix_that_its_base_was_rounded_to(tmp_path):
    boostr.save(zoo.model("mistral", **WIDE), tmp_path / "base")
    model = boostr.add_lora(boostr.load(tmp_path / "base", quant="Q4_K_M"), rank=2)
    boostr.save_adapter(tiny.randomise_adapter(model), tmp_path / "adapter")
    assert not any(path.is_dir() for path in (tmp_path / "adapter").iterdir())
    assert torch.equal(logits(boostr.load(tmp_path / "adapter")), logits(model))


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(("other", "ordered"), [("int4", False), ("IQ4_NL", True)])
def test_a_state_dict_in_another_format_is_refused(other, ordered, strict):
    model, source = holding("llama", ["IQ4_NL"]), holding("llama", [other], ordered=ordered)
    before = [weight.codes.clone() for weight in surgery.quantized_weights(model)]
    for target, given in (model, source), (source, model):
        with pytest.raises(RuntimeError, match="quantised differently"):
            target.load_state_dict(given.state_dict(), strict=strict)
    assert all(map(torch.equal, before, (w.codes for w in surgery.quantized_weights(model))))


@pytest.mark.parametrize(("held", "other"), [("Q8_0", "Q4_0"), ("Q4_K_M", "Q4_K_S")])
def test_quant_may_name_the_mix_that_is_held(held, other, tmp_path):
    model = boostr.quantize(zoo.model("llama", **WIDE), held)
    boostr.save(model, tmp_path)
    assert_same(boostr.load(tmp_path, quant=held), model)
    with pytest.raises(boostr.CheckpointError, match=f"{tmp_path.name} is already .*{held[:4]}"):
        boostr.load(tmp_path, quant=other)


def test_every_piece_of_a_joined_weight_is_named_and_checked():
    def joined(*formats):
        pieces = [new_weight((16, 32), Scheme(format, (1, 32))) for format in formats]
        give_memory(
            [weight := JoinedWeight((32, 32), pieces, None)], torch.float32, torch.device("cpu")
        )
        return torch.nn.Sequential(QuantizedLinear(weight, None, precise=False))

    model = joined("Q5_0", "IQ4_NL")
    model.load_state_dict(joined("Q5_0", "IQ4_NL").state_dict())
    assert [*dict(surgery.named_codes(model))] == ["0.weight.codes", "0.weight.codes_1"]
    with pytest.raises(RuntimeError, match="quantised differently"):
        model.load_state_dict(joined("Q5_0", "int4").state_dict())
