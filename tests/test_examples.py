"""The scripts in examples/, and the trained models in weights/."""

import re
import runpy
import sys

import pytest
import torch
import transformers

import boostr
import tiny
from boostr.models import registry

# The opening of Shakespeare's Sonnet 18, which is not in the training text.
SONNET = """Shall I compare thee to a summer's day?
Thou art more lovely and more temperate:
Rough winds do shake the darling buds of May,
And summer's lease hath all too short a date;
"""
every_family = pytest.mark.parametrize("family", tiny.CONFIGS)


@pytest.fixture
def example(monkeypatch, tmp_path):
    (tmp_path / "sonnet.txt").write_text(SONNET)
    monkeypatch.chdir(tmp_path)

    def example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(tiny.ROOT / "examples" / name), run_name="__main__")

    return example


@torch.no_grad()
def loss_on_the_sonnet(model):
    ids = torch.tensor([model.tokenizer.encode(SONNET)])
    return model(ids, labels=ids).loss.item()


@every_family
def test_a_tiny_model_knows_verse_and_opens_in_transformers(family, backend):
    folder = tiny.ROOT / f"weights/tiny-{family}"
    assert sum(file.stat().st_size for file in folder.iterdir()) < 3e6
    model = boostr.load(folder, dtype="float32")
    assert loss_on_the_sonnet(model) < 1.8  # nats a byte; chance is 5.5
    assert model.tokenizer.decode(model.tokenizer.encode("é 🦜\n")) == "é 🦜\n"
    done = boostr.generate(model, "ROMEO:\n", max_new_tokens=60)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    want = theirs.generate(torch.tensor([done.prompt_tokens]), max_new_tokens=60, do_sample=False)
    assert done.prompt_tokens + done.tokens == want[0].tolist()


@every_family
def test_training_from_scratch(family, example):
    example("train_tiny.py", family, "sonnet.txt", "out", "--steps", 10)
    assert loss_on_the_sonnet(boostr.load("out")) < 4


@every_family
def test_the_plain_loop(family, example):
    folder = tiny.ROOT / f"weights/tiny-{family}"
    example("plain_loop.py", folder, "sonnet.txt", "out", "--steps", 10)
    assert loss_on_the_sonnet(boostr.load("out")) < loss_on_the_sonnet(boostr.load(folder)) - 0.3


def test_the_new_hybrid_trains_reloads_and_is_replayed(example, capsys, monkeypatch):
    monkeypatch.setattr(registry, "_families", dict(registry._families))
    example("new_hybrid.py", "out")
    lines = "A wrong answer is worth nothing at any speed.", "37 steps were replayed"
    assert tuple(capsys.readouterr().out.splitlines()) == lines
    assert len((tiny.ROOT / "examples/new_hybrid.py").read_text().splitlines()) < 50


@pytest.mark.parametrize(
    ("name", "options"),
    [("with_trainer.py", []), ("with_trl.py", []), ("with_peft.py", ["--quant", "int8"])],
)
def test_training_with_other_tools(name, options, example):
    folder = tiny.ROOT / "weights/tiny-llama"
    example(name, folder, "sonnet.txt", "out", "--steps", 3, *options)
    assert loss_on_the_sonnet(boostr.load("out")) < loss_on_the_sonnet(boostr.load(folder)) - 0.1


def test_learning_from_rewards(example, capsys):
    boostr.save(model := tiny.talker(num_hidden_layers=1), "small")
    example("with_grpo.py", "small", "out", "--steps", 2, "--held-out", 4)
    reports = re.findall(r"(\w+): 0 of 4 held-out", capsys.readouterr().out)
    assert reports == ["Before", "After"]  # random weights spell no word, and so earn nothing
    ids = tiny.ids(1, 8)
    tiny.assert_matches(boostr.load("out")(ids).logits, model(ids).logits)


def test_the_pipeline(example, capsys):
    folder = tiny.ROOT / "weights/tiny-mamba2"
    example("with_pipeline.py", folder, "ROMEO:")
    done = boostr.generate(boostr.load(folder, dtype="float32"), "ROMEO:", max_new_tokens=40)
    assert capsys.readouterr().out == f"ROMEO:{done.text}\n"


def test_compiling(example, capsys):
    boostr.save(tiny.talker(num_hidden_layers=1), "small")  # tracing takes seconds a layer
    example("with_compile.py", "small", "--backend", "aot_eager")
    logits, gradients = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert logits < 1e-4 and gradients < 1e-4


def test_the_new_mixer_is_checked_and_learns_two_sentences(example, capsys, monkeypatch):
    monkeypatch.setattr(registry, "_families", dict(registry._families))
    example("new_mixer.py")
    assert capsys.readouterr().out == "Rows do not see each other.\nPads change nothing at all.\n"


@pytest.mark.hub
def test_steering_brings_the_sea_into_an_answer(example, capsys):
    example("steering.py")
    plain, steered = capsys.readouterr().out.split("Steered:")
    sea = re.compile(r"\b(ocean|sea|waves|waters|marine)\b", re.I)
    assert sea.search(steered) and not sea.search(plain)


def test_a_kernel_of_ones_own(example, capsys, monkeypatch):
    folder = tiny.ROOT / "weights/tiny-llama"
    model = boostr.load(folder, dtype="float32", device="cpu")
    want = boostr.generate(model, "ROMEO:\n", max_new_tokens=40).text
    monkeypatch.setattr(boostr.ops.swiglu, "kernels", [*boostr.ops.swiglu.kernels])
    example("own_kernel.py", folder)
    text, count = capsys.readouterr().out.split("\nthe kernel ran ")
    assert text == want and int(count.split()[0]) >= 40 * len(model.layers)
