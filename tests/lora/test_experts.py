"""LoRA on a mixture's experts, against peft's `target_parameters`."""

import json
import sys

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import boostr
import tiny
import zoo
from boostr import cli, ops
from boostr.lora.surgery import adapted_layers

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
IDS = torch.arange(40)[None]
MIXTURES = [
    *zoo.EXPERTS,
    *("deepseek_v2", "glm4_moe_lite", "gpt_oss", "lfm2_moe", "qwen3_5_moe_text", "qwen3_next"),
    *("gemma4_text/experts", "nemotron_h/latent"),
]


def trained(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def adapted(model, **options):
    boostr.add_lora(model, rank=3, alpha=5, experts=True, **options)
    for parameter in trained(model):
        parameter.data += torch.randn_like(parameter) / 10
    return model


def descend(model, folder, save):
    """Save the gradients in the factors' places, so that both sides' have one layout."""
    logits = model(IDS).logits
    logits.log_softmax(-1)[0, IDS[0], IDS[0] + 1].sum().backward()
    for parameter in trained(model):
        parameter.data = parameter.grad
    save(model, folder)
    return logits.detach(), load_file(folder / "adapter_model.safetensors")


@pytest.mark.parametrize("name", MIXTURES)
def test_peft_has_the_same_factors_logits_and_gradients(tmp_path, name):
    zoo.saved(tmp_path / "base", name)
    ours = adapted(boostr.load(tmp_path / "base"))
    boostr.save_adapter(ours, tmp_path / "ours")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    theirs = peft.PeftModel.from_pretrained(base, tmp_path / "ours", is_trainable=True).eval()
    config = theirs.peft_config["default"]
    assert config.target_parameters and (config.r, config.lora_alpha) == (3, 5)
    theirs.save_pretrained(tmp_path / "theirs")
    back = boostr.load(tmp_path / "theirs")
    torch.testing.assert_close(back.state_dict(), ours.state_dict(), atol=0, rtol=0)
    assert len({sum(p.numel() for p in trained(model)) for model in (ours, theirs, back)}) == 1

    got = descend(ours, tmp_path / "our gradients", boostr.save_adapter)
    want = descend(theirs, tmp_path / "their gradients", peft.PeftModel.save_pretrained)
    tiny.assert_matches(got[0], want[0])
    assert got[1].keys() == want[1].keys()
    for key, gradient in want[1].items():
        assert (got[1][key] - gradient).norm() <= 1e-3 * gradient.norm(), key


def test_no_targets_leaves_only_the_experts():
    paths = adapted_layers(adapted(zoo.model("mixtral"), targets=[]))
    assert len(paths) == 6 and all(".experts." in path for path in paths)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [("llama", {}, "has no experts"), ("mixtral", dict(dropout=0.1), "needs dropout=0")],
)
def test_what_cannot_be_adapted_is_refused_and_left_unchanged(name, options, message):
    with pytest.raises(ValueError, match=message):
        adapted(model := zoo.model(name), **options)
    assert not adapted_layers(model) and trained(model)


@pytest.mark.parametrize(
    ("name", "quant"),
    [("qwen3_moe", None), ("qwen3_moe", "int8"), ("qwen3_moe", "int4"), ("gpt_oss", "fp8")],
)
def test_it_learns_on_native_kernels_and_reopens(tmp_path, name, quant):
    zoo.saved(tmp_path / "base", name)
    model = boostr.add_lora(boostr.load(tmp_path / "base", quant=quant), targets=[], experts=True)
    options = dict(steps=8, lr=1e-2, batch_size=1, progress=False)
    with ops.trace() as calls:
        result = boostr.finetune(model, [{"input_ids": IDS[0]}], tmp_path / "out", **options)
    assert result.losses[-1] < 0.9 * result.losses[0]
    if model.device.type == "cpu":
        assert {backend for op, backend in calls if "expert" in op} == {"cpu"}
    again = boostr.load(tmp_path / "out")
    assert len(trained(again)) == len(trained(model))
    with torch.no_grad():
        tiny.assert_matches(again(IDS).logits, model(IDS).logits)


def test_the_command_adapts_experts(tmp_path, monkeypatch):
    boostr.save(zoo.model("mixtral"), tmp_path / "base")
    (tmp_path / "rows.jsonl").write_text(json.dumps({"input_ids": IDS[0].tolist()}))
    monkeypatch.chdir(tmp_path)
    command = "boostr finetune --model base --data rows.jsonl --output out --steps 1 --experts"
    monkeypatch.setattr(sys, "argv", command.split())
    with pytest.raises(SystemExit, match="0"):
        cli.main()
    paths = adapted_layers(boostr.load("out"))
    assert {path.rpartition(".")[2] for path in paths} >= {"q_proj", "w1", "w2", "w3"}


def test_a_run_resumes_exactly(tmp_path):
    boostr.save_adapter(adapted(zoo.model("mixtral")), tmp_path / "start")

    def train(output, **options):
        model = boostr.load(tmp_path / "start")
        rows, options = [{"input_ids": IDS[0]}], options | dict(steps=3, lr=1e-2, progress=False)
        return boostr.finetune(model, rows, output, **options).losses, len(trained(model))

    with pytest.raises(ZeroDivisionError):
        train(tmp_path / "run", on_step=lambda _: 1 / 0)
    assert train(tmp_path / "run", resume=True) == train(None)


def test_the_gradient_through_integer_experts_is_rounded_unless_that_is_turned_off():
    model, gradients = boostr.quantize(zoo.model("mixtral"), "int8"), []
    stack, chosen = model.layers[0].block_sparse_moe.experts.w2, torch.randint(2, (20, 1))
    x = torch.randn(20, stack.weight.shape[2], requires_grad=True)
    slopes = torch.randn(20, 1, stack.weight.shape[1])
    for rounds in True, False:
        stack.int8_gradients = rounds
        gradients += torch.autograd.grad(stack(x, chosen), x, slopes)
    want = (slopes @ stack.weight.dequantize()[chosen[:, 0]])[:, 0]
    rounded, exact = ((got - want).norm() / want.norm() for got in gradients)
    assert exact < 1e-5 and 1e-3 < rounded < 0.02
