"""What a released version saved opens whole in every later one.

Each folder in saved/ is the work of one version, and is never changed. When a format changes, add
another with `PYTHONPATH=tests python tests/promises/test_stored.py VERSION`.
"""

import contextlib
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import boostr
import tiny
from boostr.quant.surgery import format_of

SAVED = Path(__file__).with_name("saved")
VERSIONS = sorted(SAVED.glob("*"))
IDS = torch.tensor([[1, 5, 40, 7, 7, 90, 3]])
ROWS = [{"input_ids": [1, n, 2 * n, 9, n + 1, 2][: 3 + n % 4]} for n in range(3, 9)]
RUN = dict(batch_size=2, lr=1e-2, precision="fp32")
SIZES = dict(hidden_size=32, num_hidden_layers=1)


def behaviour(model):
    """All that was saved shows in these: the logits, and what is not a tensor."""
    with torch.no_grad(), boostr.ops.use_backend("reference"):
        facts = {
            "trainable": sum(p.numel() for p in model.parameters() if p.requires_grad),
            "quant": format_of(model.layers),
            "dtype": str(model.dtype),
            "eos": model.generation_config.get("eos_token_id"),
        }
        if model.metadata.load_tokenizer:
            facts["prompt"] = boostr.generate(model, "Hi \u00e9", max_new_tokens=0).prompt_tokens
        return model.float()(IDS).logits.contiguous(), facts


@pytest.mark.parametrize(
    ("version", "name"),
    [
        (v, name)
        for v in VERSIONS
        for name in json.loads((v / "expected.json").read_text())["opens"]
    ],
    ids=lambda part: Path(part).name,
)
def test_it_opens_as_it_was_saved(monkeypatch, version, name):
    monkeypatch.chdir(version)  # adapters name their bases from here
    logits, facts = behaviour(boostr.load(name))
    tiny.assert_matches(logits, load_file("expected.safetensors")[name])
    assert facts == json.loads(Path("expected.json").read_text())["opens"][name]


@pytest.mark.parametrize("name", ["run-full", "run-lora"])
@pytest.mark.parametrize("version", VERSIONS, ids=lambda path: path.name)
def test_a_run_resumes_to_the_losses_of_an_unbroken_one(tmp_path, monkeypatch, version, name):
    monkeypatch.chdir(shutil.copytree(version, tmp_path / "copy"))
    result = boostr.finetune(to_train(name), ROWS, name, resume=True, **RUN)
    want = json.loads(Path("expected.json").read_text())["losses"][name]
    assert result.losses == pytest.approx(want, abs=1e-4)
    assert len(Path(name, "metrics.jsonl").read_text().splitlines()) == len(want)


def test_a_run_on_gguf_blocks_resumes_although_they_were_held_in_int8(tmp_path, monkeypatch):
    """0.1.0 ran RUN on base.gguf, which has Q4_1, Q5_0 and Q8_0, and stopped after two steps."""
    monkeypatch.chdir(shutil.copytree(SAVED.with_name("saved-on-gguf"), tmp_path / "copy"))
    other = boostr.add_lora(boostr.load("base.gguf", dtype="float32"), rank=2)
    other.layers[0].mlp.up_proj.base_layer.weight.codes.bitwise_not_()
    with pytest.raises(boostr.CheckpointError, match="base model's"):
        boostr.finetune(other, ROWS, "run", resume=True, **RUN)
    model = boostr.add_lora(boostr.load("base.gguf", dtype="float32"), rank=2)
    with boostr.ops.use_backend("reference"):
        result = boostr.finetune(model, ROWS, "run", resume=True, **RUN)
    assert result.losses == pytest.approx(json.loads(Path("losses.json").read_text()), rel=2e-3)


def to_train(name):
    model = boostr.load("mamba2" if name == "run-full" else "llama", dtype="float32")
    return model if name == "run-full" else boostr.add_lora(model, rank=2)


def stop_early(metrics):
    if metrics["step"] == 2:
        raise KeyboardInterrupt


def save_all():
    """Into the working directory. What is expected comes from the models in memory."""
    import ggufs

    llama = tiny.talker(intermediate_size=32, tie_word_embeddings=True, **SIZES).bfloat16()
    models = {"llama": llama, "mamba2": tiny.model("mamba2", tie_word_embeddings=True, **SIZES)}
    boostr.save(llama, "llama")
    for quant in tiny.QUANTS:
        models[quant] = boostr.load("llama", quant=quant)
        models[quant].tokenizer = None
    converted = ggufs.model(intermediate_size=32, tie_word_embeddings=True, **SIZES)
    converted.generation_config = {"eos_token_id": [1, 2]}
    models["int4.gguf"] = boostr.quantize(converted, "int4")
    for name, model in models.items():
        boostr.save(model, name)
    for name, quant in ("adapter", None), ("adapter-int4", "int4"):
        model = boostr.add_lora(boostr.load("llama", quant=quant), rank=2, alpha=3)
        boostr.save_adapter(models.setdefault(name, tiny.randomise_adapter(model)), name)
    losses = {}
    for name in "run-full", "run-lora":
        torch.manual_seed(0)
        losses[name] = boostr.finetune(to_train(name), ROWS, None, steps=5, **RUN).losses
        torch.manual_seed(0)
        with contextlib.suppress(KeyboardInterrupt):
            boostr.finetune(to_train(name), ROWS, name, steps=5, on_step=stop_early, **RUN)
    for path in Path().glob("*/adapter_config.json"):
        path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))
    seen = {name: behaviour(model) for name, model in models.items()}
    save_file({name: logits for name, (logits, _) in seen.items()}, "expected.safetensors")
    opens = {name: facts for name, (_, facts) in seen.items()}
    Path("expected.json").write_text(
        json.dumps({"opens": opens, "losses": losses}, indent=1) + "\n"
    )


if __name__ == "__main__":
    (folder := SAVED / sys.argv[1]).mkdir(parents=True)
    with contextlib.chdir(folder):
        save_all()
