import json

import pytest
import torch
import transformers
from safetensors import safe_open

import boostr
import ggufs
import tiny
import zoo
from boostr.quant import calibration
from boostr.quant.surgery import format_of

VERSE = tiny.ROOT / "weights/tiny-llama"
TEXT = "ROMEO:\nBut soft, what light through yonder window breaks?\n" * 8
IDS = torch.arange(30)[None]


@pytest.fixture(autouse=True)
def _beside_a_text(tmp_path, monkeypatch, no_grad):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(calibration, "WINDOW", 64)
    (tmp_path / "text.txt").write_text(TEXT)


def test_a_model_too_large_in_float_can_be_quantised_without_calibration(run, monkeypatch):
    monkeypatch.setattr("boostr.runtime.memory._SURELY_FITS", 0)
    size = (VERSE / "model.safetensors").stat().st_size
    monkeypatch.setattr("boostr.runtime.host.free_memory", lambda: size // 2)
    command = "quantize", "--model", VERSE, "--quant", "int4", "--output", "out", "--device", "cpu"
    code, _, err = run(*command)
    assert code == 1 and "the model needs" in err and "--no-calibration" in err
    assert run(*command, "--no-calibration")[0] == 0


def test_quantize_evaluate_and_export(run):
    def divergence(*flags):
        return json.loads(run("eval", "--data", "text.txt", "--json", *flags)[1])["kl_divergence"]

    command = "quantize", "--model", VERSE, "--quant", "int4", "--output"
    code, out, err = run(*command, "own")
    assert code == 0 and "in int4" in out and "sampling text" in err and "calibrating" in err
    assert run(*command, "plain", "--no-calibration")[::2] == (0, "")
    assert run(*command, "given", "--calibration", "text.txt", "--no-embeddings")[0] == 0
    rounded = divergence("--model", VERSE, "--quant", "int4")
    assert divergence("--model", "plain", "--reference", VERSE) == rounded
    for calibrated in "own", "given":
        assert 0 < divergence("--model", calibrated, "--reference", VERSE) < 0.8 * rounded
    table = run("eval", "--model", VERSE, "--quant", "int8", "--data", "text.txt")[1]
    assert all(row in table for row in ("perplexity", "size", "KL divergence", "top-token"))
    assert "int4" in run("info", "--model", "own")[1]
    assert (
        run("generate", "ROMEO:", "--model", VERSE, "--quant", "fp8", "--max-new-tokens", 3)[0] == 0
    )

    assert run("export", "--model", "own", "--output", "float", "--dtype", "float32")[0] == 0
    theirs = transformers.AutoModelForCausalLM.from_pretrained("float")
    assert not hasattr(theirs.config, "quantization_config")
    want = tiny.dequantised(boostr.load("own", dtype="float32"))(IDS).logits
    tiny.assert_matches(theirs(IDS).logits, want)


def test_an_adapter_trains_over_int4_and_can_be_quantised_with_its_base(run):
    train = "finetune", "--model", VERSE, "--quant", "int4", "--data", "text.txt", "--output", "out"
    code, _, err = run(*train, "--full")
    assert code == 1 and "do not train" in err
    with torch.enable_grad():
        losses = json.loads(run(*train, "--steps", 5, "--lr", 3e-3, "--json")[1])["losses"]
    assert losses[-1] < losses[0] and format_of(boostr.load("out")) == "int4"
    assert run("quantize", "--model", "out", "--quant", "int8", "--output", "merged")[0] == 0
    want = boostr.quantize(boostr.merge_lora(boostr.load(VERSE, adapter="out")), "int8")
    assert torch.equal(boostr.load("merged")(IDS).logits, want(IDS).logits)


def test_both_commands_write_gguf_files(run):
    assert (
        run(
            "quantize",
            "--model",
            VERSE,
            "--quant",
            "int4",
            "--output",
            "a.gguf",
            "--calibration",
            "text.txt",
        )[0]
        == 0
    )
    want = boostr.quantize(boostr.load(VERSE), "int4", calibration="text.txt")(IDS).logits
    assert run("export", "--model", "a.gguf", "--output", "b.gguf") == (0, "wrote b.gguf\n", "")
    assert torch.equal(boostr.load("b.gguf")(IDS).logits, want)
    assert "int4" in run("info", "--model", "b.gguf")[1]
    floats = "export", "--model", "a.gguf", "--output", "b.gguf", "--dtype", "float16"
    assert "pass --overwrite" in run(*floats)[2] and run(*floats, "--overwrite")[0] == 0
    assert set(ggufs.types("b.gguf").values()) == {"F16", "F32"}


@pytest.mark.parametrize("output", ["out.gguf", "out"])
def test_a_mix_is_calibrated_by_default(run, output):
    boostr.save(ggufs.model(intermediate_size=256, num_hidden_layers=1), "base")
    flags = "--quant", "q4_k_m", "--output", output, "--calibration-tokens", 128
    code, out, err = run("quantize", "--model", "base", *flags)
    assert code == 0 and "in Q4_K_M" in out and "calibrating" in err
    assert ("transformers cannot open" in out) == (output == "out")
    report = json.loads(run("info", "--model", output, "--json")[1])["model"]
    assert {"Q5_0", "Q6_K"} < report["weight_bytes_by_type"].keys()
    assert sum(report["weight_bytes_by_type"].values()) == report["weight_bytes"]
    want = boostr.quantize(boostr.load("base"), "Q4_K_M", calibration=True, calibration_tokens=128)
    assert want.layers[0].mlp.down_proj.weight.scheme.format == "Q6_K"
    assert torch.equal(boostr.load(output, dtype="float32")(IDS).logits, want(IDS).logits)


@pytest.mark.parametrize("flags", [[], ["--no-calibration"]])
def test_a_model_that_gguf_cannot_hold_is_refused_before_rounding(run, flags, monkeypatch):
    boostr.save(zoo.model("olmo_hybrid", hidden_size=64), "base")
    monkeypatch.delattr("boostr.quant.weights.QuantizedWeight.set_rows")
    code, _, err = run(
        "quantize", "--model", "base", "--quant", "Q6_K", "--output", "a.gguf", *flags
    )
    assert code == 1 and "olmo_hybrid" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("quantize --quant int5 --output new", "one of fp8, int8, int4"),
        ("quantize --quant int4 --output int8", "not empty"),
        ("quantize --quant int4 --output text.txt", "is a file"),
        ("quantize --quant int4 --output new --calibration none.txt", "none.txt"),
        ("quantize --quant int4 --output new --calibration text.txt --no-calibration", "not both"),
        ("quantize --quant int4 --output new --model int8", "already int8"),
        ("quantize --quant fp8 --output new/x.gguf", "holds int8 and int4"),
        ("quantize --quant int4 --group-size 16 --output new/x.gguf", "groups of 32"),
        ("quantize --quant Q4_K_M --group-size 64 --output new/x.gguf", "takes no group_size"),
        ("quantize --quant q6_k --output new --calibration-tokens 9 --no-calibration", "not both"),
        ("quantize --quant Q4_K_M --output new/x.gguf --model int8", "already int8"),
        ("eval --quant int8 --data text.txt --model int8", "--reference"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(run, arguments, message, tmp_path):
    boostr.save(boostr.load(VERSE, quant="int8"), "int8")
    command, *flags = arguments.split()
    code, out, err = run(command, "--model", VERSE, *flags)
    assert code == 1 and not out and message in err and "Traceback" not in err
    assert not (tmp_path / "new").exists()


@pytest.mark.hub
@pytest.mark.parametrize("quant", tiny.QUANTS)
def test_smollm2s_tied_embedding_is_saved_once(run, quant):
    assert run("quantize", "--quant", quant, "--output", "out", "--no-calibration")[0] == 0
    want = boostr.load(tiny.SMOL, quant=quant)(IDS).logits
    assert torch.equal(boostr.load("out")(IDS).logits, want)
    with safe_open("out/model.safetensors", "pt") as file:
        heads = [name for name in file.keys() if "lm_head" in name]  # noqa: SIM118
    assert heads == ["lm_head.weight_scale"] * (quant == "int4")  # which transformers needs
