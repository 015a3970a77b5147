import json
import os
import signal
import sys
import threading
import time

import peft
import pytest
import torch
import transformers

import boostr
import ranks
import tiny
from boostr import cli

VERSE = tiny.ROOT / "weights/tiny-llama"
ROWS = [{"question": f"Say {n}.\n", "answer": f"It is {n}!"} for n in range(8)]
TRAIN = f"finetune --data rows.jsonl --output out --lr 3e-3 --batch-size 4 --model {VERSE}".split()


@pytest.fixture(autouse=True)
def _beside_the_rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))


def test_train_evaluate_generate_and_export(run, no_grad):
    code, out, err = run(*TRAIN, "--steps", 60, "--eval-data", "rows.jsonl", "--json")
    first, last = json.loads(out)["eval_losses"]
    assert code == 0 and last < first / 4
    assert "step 60/60: loss" in err and "tokens/s" in err and " +------" in err
    for model, want in (VERSE, first), ("out", last):
        code, out, _ = run("eval", "--model", model, "--data", "rows.jsonl", "--json")
        assert json.loads(out)["loss"] == pytest.approx(want, abs=2e-3)

    assert run("export", "--model", "out", "--output", "merged", "--dtype", "float32")[0] == 0
    for flags in ["out"], [VERSE, "--adapter", "out"], ["merged"]:
        done = json.loads(run("generate", "Say 3.\n", "--json", "--model", *flags)[1])
        assert done["text"].startswith("It is ") and done["finish_reason"] == "stop"
    load, ids = transformers.AutoModelForCausalLM.from_pretrained, torch.arange(30)[None]
    want = boostr.load("out", dtype="float32")(ids).logits
    tiny.assert_matches(
        peft.PeftModel.from_pretrained(load(VERSE, dtype="float32"), "out")(ids).logits, want
    )
    tiny.assert_matches(load("merged")(ids).logits, want)


def test_an_adapter_is_shaped_by_flags_and_can_be_trained_further(run, tmp_path):
    run(*TRAIN, "--rank", 2, "--targets", "q_proj,v_proj", "--targets", "lm_head")
    run(*TRAIN, "--model", "out", "--output", "further")
    config = json.loads((tmp_path / "further/adapter_config.json").read_text())
    assert (config["r"], config["target_modules"]) == (2, ["lm_head", "q_proj", "v_proj"])
    run(*TRAIN, "--model", "out", "--output", "whole", "--full")
    assert all(parameter.requires_grad for parameter in boostr.load("whole").parameters())


def test_a_dry_run_marks_the_trained_tokens_and_writes_nothing(run, tmp_path):
    code, out, err = run(*TRAIN, "--dry-run")
    assert (code, out) == (0, "Say 0.\n⟦It is 0!<|endoftext|>⟧\n")
    assert "8 examples, 128 tokens, 72 of them" in err and not (tmp_path / "out").exists()
    assert "8 of 8 rows cut short" in run(*TRAIN, "--dry-run", "--max-length", 10)[2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data", "absent.csv"], "cannot read absent.csv"),
        (["--output", "."], "--overwrite"),
        (["--output", "rows.jsonl"], "cannot use"),
        (["--output", ""], "--output"),
        (["--text-column", "[red]"], "line 1: the row has the columns"),
        (["--max-length", "4"], "max_length=4"),
        (["--full", "--rank", "4"], "--rank"),
        (["--targets", "w1"], "q_proj"),
        (["--precision", "fp4"], "precision"),
        (["--output", "x.gguf"], "GGUF"),
        (["--output", ".", "--dry-run"], "--overwrite"),
        (["--rank", 10**14], "out of memory"),
        (["--shard"], "torchrun"),
    ],
    ids=str,
)
def test_a_mistake_gets_its_message_alone(run, flags, message):
    code, out, err = run(*TRAIN, *flags)
    assert (code, out) == (1, "") and err.startswith("error: ") and message in err


def test_export_overwrites_nothing_unasked(run):
    run(*TRAIN)
    export = "export", "--model", "out", "--output"
    assert "holds an adapter" in run(*export, "out", "--overwrite")[2]
    assert [run(*export, "merged", *flags)[0] for flags in ([], [], ["--overwrite"])] == [0, 1, 0]


def stopped_after_five_steps(folder, flags, how):
    def stop():
        while not (metrics.exists() and metrics.read_text().count("\n") > 5):
            time.sleep(0.002)
        os.kill(os.getpid(), how)

    os.chdir(folder)
    os.dup2(os.open("errors", os.O_WRONLY | os.O_CREAT), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    metrics, sys.argv = folder / "out/metrics.jsonl", ["boostr", *flags]
    threading.Thread(target=stop, daemon=True).start()
    with pytest.raises(SystemExit) as ending:
        cli.main()
    os._exit(ending.value.code)


@pytest.mark.parametrize(
    ("how", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)]
)
def test_a_stopped_run_resumes_to_the_same_losses(run, tmp_path, how, code):
    flags = [*TRAIN, "--steps=16", "--dropout=0.1", "--threads=1", "--samples=0", "--json"]
    want = json.loads(run(*flags, "--output", "straight")[1])["losses"]
    ending = ranks.alone(stopped_after_five_steps, tmp_path, [*flags, "--save-every", "2"], how)
    assert "Traceback" not in (tmp_path / "errors").read_text() + ending.error
    assert ending.exit_code == code and boostr.load("out")
    metrics = tmp_path / "out/metrics.jsonl"
    assert json.loads(run(*flags, "--resume")[1])["losses"] == want
    assert [json.loads(line)["loss"] for line in metrics.read_text().splitlines()] == want


@pytest.mark.parametrize("flags", [[], ["--tokens-only"], ["--full"]], ids=str)
def test_new_tokens_and_a_template_reach_a_gguf_file(run, tmp_path, flags):
    (tmp_path / "chat.jinja").write_text("{% for m in messages %}{{ m.content }}<E>{% endfor %}")
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "<S>q", "completion": "<b>"}))
    tokens = [
        "--add-tokens",
        "<a>,<b>",
        "--add-special-tokens",
        "<S>",
        "--end-token",
        "<E>",
        "--samples",
        "0",
    ]
    code, _, err = run(*TRAIN, *tokens, *flags, "--chat-template", "chat.jinja", "--steps", 2)
    assert code == 0, err
    assert (tmp_path / "out/config.json").exists() == (flags == ["--full"])
    assert run("export", "--model", "out", "--output", "out.gguf")[0] == 0
    tokenizer, first = boostr.load("out.gguf").tokenizer, len(boostr.load(VERSE).tokenizer)
    chat = [{"role": "user", "content": "<S><a><b>"}]
    ids = tokenizer.apply_chat_template(chat, return_dict=False)
    assert [token - first for token in ids] == [0, 2, 3, 1] and tokenizer.eos_token_id == ids[-1]


@pytest.mark.parametrize(
    ("flags", "recompute"), [([], None), (["--recompute"], True), (["--no-recompute"], False)]
)
def test_recomputation_is_left_to_the_run_unless_a_flag_decides(run, monkeypatch, flags, recompute):
    def refuse(model, data, output, options):
        raise ValueError(f"recompute is {options.recompute}")

    monkeypatch.setattr("boostr.training.api.prepared", refuse)
    assert f"recompute is {recompute}" in run(*TRAIN, *flags)[2]
