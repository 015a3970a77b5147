"""LoRA over a quantised base, and FP8 training."""

import json

import pytest
import torch

import boostr
import tiny
from boostr import ops
from boostr.quant.surgery import format_of, quantized_layers

ROWS = tiny.rows(9, 30, 4, 17, 61, 12, 7, 25)
every_format = pytest.mark.parametrize("quant", tiny.QUANTS)


@every_format
@pytest.mark.parametrize("targets", [None, ["lm_head", "embed_tokens"]])
def test_gradients_are_those_over_the_dequantised_base(model, quant, targets, backend, monkeypatch):
    monkeypatch.setattr("boostr.ops.loss._LOGITS", 1)
    monkeypatch.setattr("boostr.ops.loss._LEAST_ROWS", 7)
    tiny.randomise_adapter(
        boostr.add_lora(boostr.quantize(model, quant), rank=3, alpha=1, targets=targets)
    )
    floats, ids = tiny.dequantised(model), tiny.ids(2, 20)
    grads = []
    for one in model, floats:
        loss = one.train()(ids, labels=ids.masked_fill(ids < 20, -100)).loss
        trained = [parameter for parameter in one.parameters() if parameter.requires_grad]
        grads.append(torch.cat([g.flatten() for g in torch.autograd.grad(loss, trained)]))
    exact = backend == "reference" or quant == "fp8"
    assert (grads[0] - grads[1]).norm() < (1e-4 if exact else 5e-2) * grads[1].norm()


@every_format
def test_no_float_copy_of_a_weight_is_kept_for_the_backward_pass(quant):
    model = boostr.add_lora(boostr.quantize(tiny.model("llama"), quant), rank=3).train()
    shapes, ids = set(), tiny.ids(1, 9)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: (shapes.add(t.shape), t)[1], lambda t: t
    ):
        model(ids, labels=ids).loss.backward()
    weights = {layer.weight.shape for layer in quantized_layers(model).values()}
    assert shapes and not shapes & (weights | {shape[::-1] for shape in weights})


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("made", ["on loading", "in memory", "calibrated", "stored"])
def test_the_output_opens_on_the_base_that_it_was_trained_on(made, precision, tmp_path):
    tiny.saved(tmp_path / "base", "llama", tie_word_embeddings=True)
    model = boostr.load(
        tmp_path / "base", quant="int4" if made in ("on loading", "stored") else None
    )
    if made == "stored":
        boostr.save(model, tmp_path / "int4")
        model = boostr.load(tmp_path / "int4")
    elif made != "on loading":
        boostr.quantize(model, "int4", calibration=ROWS * 13 if made == "calibrated" else None)
    options = dict(steps=8, lr=1e-2, precision=precision)
    losses = boostr.finetune(boostr.add_lora(model), ROWS, tmp_path / "out", **options).losses
    assert losses[-1] < losses[0] - 0.5
    assert (tmp_path / "out/boostr_base").exists() == (made == "calibrated")
    again, ids = boostr.load(tmp_path / "out"), tiny.ids(1, 9)
    assert format_of(again) == "int4" and torch.equal(again(ids).logits, model(ids).logits)
    assert format_of(boostr.load(tmp_path / "base", adapter=tmp_path / "out")) is None


def test_a_run_does_not_resume_on_another_format(tmp_path):
    def run(quant, **options):
        model = boostr.add_lora(boostr.quantize(tiny.model("llama"), quant))
        return boostr.finetune(model, ROWS, tmp_path, **options).losses

    first = run("int4", steps=1)
    with pytest.raises(boostr.CheckpointError, match="base model's fingerprint"):
        run("int8", steps=2, resume=True)
    assert run("int4", steps=2, resume=True)[:1] == first


@pytest.mark.parametrize("targets", [None, ["lm_head", "q_proj"]])
def test_merging_keeps_an_update_of_a_tenth_of_a_step(targets, tmp_path, no_grad):
    model, ids = (
        boostr.quantize(tiny.model("llama", tie_word_embeddings=True), "int4"),
        tiny.ids(1, 30),
    )
    with ops.use_backend("reference"):
        base = model(ids).logits
        for layer in tiny.randomise_adapter(boostr.add_lora(model, targets=targets)).modules():
            if hasattr(layer, "lora_B"):
                layer.lora_B *= layer.weight.scales.abs().max() / 10 / layer.update().abs().max()
        want = model(ids).logits
        assert (want - base).abs().max() > 3e-3
        boostr.save(model, tmp_path)
        for merged in boostr.load(tmp_path), boostr.merge_lora(model):
            tiny.assert_matches(merged(ids).logits, want)
    assert isinstance(model.layers[0].self_attn.q_proj, torch.nn.Linear)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_with_a_whole_head_goes_on_a_quantised_base(tmp_path, no_grad):
    import peft

    theirs = tiny.saved(tmp_path / "base", "llama", tie_word_embeddings=True)
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
    adapted = peft.get_peft_model(theirs, config)
    adapted.lm_head.modules_to_save["default"].weight.mul_(-1)
    adapted.save_pretrained(tmp_path / "adapter")
    ours, ids = (
        boostr.load(tmp_path / "base", quant="int8", adapter=tmp_path / "adapter"),
        tiny.ids(1, 9),
    )
    tiny.assert_matches(ours(ids).logits, adapted(ids).logits, 0.05)


def test_training_a_quantised_model_needs_an_adapter_or_a_choice_of_parameters():
    model = boostr.quantize(tiny.model("llama"), "int8")
    with pytest.raises(ValueError, match="int8 weights do not train"):
        boostr.finetune(model, ROWS, None, steps=1)
    before = model.requires_grad_(False).norm.weight.requires_grad_().clone()
    boostr.finetune(model, ROWS, None, steps=1)
    assert not torch.equal(model.norm.weight, before)


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_fp8_training_ends_within_two_percent_of_bf16(family, tmp_path):
    # Each token has four likely successors, so that the loss levels off well above 0.
    steps = torch.randint(1, 5, (480, 32))
    rows = [{"input_ids": ids} for ids in (steps.cumsum(1) + tiny.ids(480, 1)) % tiny.VOCAB]
    options = dict(steps=60, lr=1e-2)
    plain = boostr.finetune(tiny.model(family), rows, None, precision="bf16", **options).losses
    model = tiny.model(family)
    kinds = [type(module) for module in model.modules()]
    with pytest.warns(UserWarning, match="emulation"), ops.trace() as calls:
        narrow = boostr.finetune(model, rows, tmp_path, precision="fp8", **options).losses
    assert narrow != plain and narrow[-1] < narrow[0] / 2
    assert narrow[-1] == pytest.approx(plain[-1], rel=0.02)
    projections = sum(isinstance(module, torch.nn.Linear) for module in model.layers.modules())
    assert calls["fp8_quantize", "reference"] == 60 * 3 * projections
    assert calls["dynamic_loss_scale_update", "reference"] == 60
    assert [type(module) for module in model.modules()] == kinds
    assert json.loads((tmp_path / "training_state.json").read_text())["precision"] == "fp8"


@pytest.mark.filterwarnings("ignore:.*emulation")
def test_fp8_training_rounds_inputs_to_e4m3_and_gradients_to_e5m2():
    from boostr.training.fp8 import projecting_in_fp8

    def rounded(x, format="e4m3"):
        return ops.fp8_dequantize(*ops.fp8_quantize(x, format=format))

    model = tiny.model("llama", mlp_bias=True).train()
    layer, x, grad = (
        model.layers[0].mlp.up_proj,
        torch.randn(5, 48).requires_grad_(),
        torch.randn(5, 101),
    )
    with projecting_in_fp8(model):
        out = layer(x)
    out.backward(grad)
    tiny.assert_matches(out, rounded(x) @ rounded(layer.weight).T + layer.bias)
    tiny.assert_matches(x.grad, rounded(grad, "e5m2") @ rounded(layer.weight))
    tiny.assert_matches(layer.weight.grad, rounded(grad, "e5m2").T @ rounded(x))


@pytest.mark.filterwarnings("ignore:.*emulation")
@pytest.mark.parametrize("quant", [None, "fp8"])
def test_an_fp8_run_with_an_adapter_skips_an_overflow(quant):
    model, seen = tiny.model("llama"), []
    boostr.add_lora(boostr.quantize(model, quant) if quant else model)

    def spoil(module, args, out):
        out.register_hook(lambda grad: grad * (torch.inf if len(seen) == 1 else 1))

    model.layers[1].register_forward_hook(spoil)
    with pytest.warns(UserWarning, match="1 of 3 steps"):
        boostr.finetune(model, ROWS, None, precision="fp8", steps=3, on_step=seen.append)
    assert [(m["skipped"], m["loss_scale"]) for m in seen] == [
        (False, 1024),
        (True, 1024),
        (False, 512),
    ]


@every_format
def test_a_merged_model_can_be_quantised_again(quant, tmp_path):
    merged = boostr.merge_lora(boostr.add_lora(boostr.quantize(tiny.model("llama"), "int4")))
    boostr.save(merged, tmp_path)
    for model in boostr.load(tmp_path, quant=quant), boostr.quantize(merged, quant):
        assert (format_of(model.layers), format_of(model.lm_head)) == (quant, "int8")
        assert len(quantized_layers(model)) == 16


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_the_table_that_peft_stores_beside_an_adapted_head_stays_quantised(tmp_path):
    import peft

    theirs = tiny.saved(tmp_path / "base", "llama")
    peft.get_peft_model(theirs, peft.LoraConfig(target_modules=["lm_head"])).save_pretrained(
        tmp_path / "adapter"
    )
    assert (
        format_of(
            boostr.load(tmp_path / "base", quant="int8", adapter=tmp_path / "adapter").lm_head
        )
        == "int8"
    )


def test_an_adapter_takes_its_base_along_once_the_codes_have_changed(tmp_path):
    tiny.saved(tmp_path / "base", "llama")
    model = boostr.add_lora(boostr.load(tmp_path / "base", quant="int8"))
    model.layers[0].mlp.up_proj.weight.codes.zero_()
    boostr.save_adapter(model, tmp_path / "adapter")
    assert not boostr.load(tmp_path / "adapter").layers[0].mlp.up_proj.weight.codes.any()


@pytest.mark.parametrize("quant", ["int8", "int4"])
def test_training_runs_the_fused_integer_kernels(quant):
    model = boostr.add_lora(boostr.quantize(tiny.model("llama"), quant), targets=["q_proj"])
    with ops.trace() as calls:
        boostr.finetune(model, ROWS, None, steps=1)
    assert calls["qlora_linear", "cpu"] > len(model.layers) and calls["qlora_cross_entropy", "cpu"]
    assert not any(backend == "reference" for _, backend in calls)
