import json
import signal
import subprocess
import sys

import pytest
import torch

import boostr
import tiny
from boostr.evaluation.speed import Ceilings

BOOSTR = [sys.executable, "-m", "boostr"]


@pytest.fixture
def folder(tmp_path):
    boostr.save(tiny.talker("mamba2"), tmp_path)
    return tmp_path


def always_saying(folder, piece):
    model = tiny.talker("mamba2", pieces=[piece])
    with torch.no_grad():  # every token leaves the same large channel, which only the piece reads
        model.embed_tokens.weight[:, 0] = 1e3
        model.lm_head.weight[:, 0] = 0
        model.lm_head.weight[tiny.FIRST_PIECE, 0] = 10
    boostr.save(model, folder)


def test_flags_are_the_python_options(run, folder):
    options = dict(
        max_new_tokens=9,
        temperature=0.9,
        top_k=40,
        top_p=0.95,
        min_p=0.01,
        repetition_penalty=1.2,
        seed=3,
    )
    flags = [
        part for name, value in options.items() for part in (f"--{name.replace('_', '-')}", value)
    ]
    code, out, err = run(
        "generate",
        "Hi",
        "--model",
        folder,
        "--json",
        "--logprobs",
        "--no-chat",
        "--ignore-eos",
        "--threads",
        1,
        *flags,
    )
    want = boostr.generate(
        boostr.load(folder), "Hi", chat=False, logprobs=True, ignore_eos=True, **options
    )
    assert (code, torch.get_num_threads()) == (0, 1)
    assert json.loads(out) == {
        name: getattr(want, name)
        for name in ("text", "tokens", "prompt_tokens", "finish_reason", "logprobs")
    }
    assert "9 new" in err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_prompt_can_come_from_standard_input(run, folder, encoding):
    flags = "--model", folder, "--json", "--max-new-tokens", 1
    assert (
        run("generate", "-", *flags, stdin="日本\r\nb".encode(encoding))[1]
        == run("generate", "日本\nb", *flags)[1]
    )


def test_undecodable_standard_input_is_refused_with_its_line(run):
    code, _, err = run("generate", "-", stdin="a\nOù".encode("cp1252"))
    assert code == 1 and "standard input, line 2: this is not UTF-8" in err


def test_output_is_text_and_never_markup_or_escape_codes(run, tmp_path):
    always_saying(tmp_path, "[bold]\x1b[2J[/x]\x9b")
    code, out, _ = run("generate", "Hi", "--model", tmp_path, "--max-new-tokens", 1)
    assert (code, out) == (0, "[bold]\\x1b[2J[/x]\\x9b\n")


@pytest.mark.parametrize("content", [b"version https://git-lfs.github.com/spec/v1\n", b"", None])
def test_a_bad_file_gives_its_message_alone(run, folder, content):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:50_000] if content is None else content)
    code, out, err = run("generate", "Hi", "--model", folder)
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert err.startswith(f"error: {path} is ")


@pytest.mark.parametrize(
    ("flag", "value"),
    [("--top-p", 2), ("--dtype", "int3"), ("--device", "abacus"), ("--template-args", "{")],
)
def test_a_bad_flag_is_named(run, folder, flag, value):
    code, out, err = run("generate", "Hi", "--model", folder, flag, value)
    assert (code, out) == (1, "")
    assert flag[2:].replace("-", "_") in err.replace("-", "_")


def test_chat_answers_each_line(run, tmp_path):
    always_saying(tmp_path, "yes")
    code, out, _ = run(
        "chat", "--model", tmp_path, "--max-new-tokens", 2, stdin=b"a\n\n/clear\nb\n/exit\nc\n"
    )
    assert (code, out) == (0, "yesyes\n" * 2)


def test_info_gives_each_ops_backend_and_the_models_size(run, folder, monkeypatch):
    found = json.loads(run("info", "--json", "--model", folder)[1])
    assert found["ops"]["linear"]["backend"] == "cpu"
    assert found["ops"]["ssd_chunk_scan"] == {"backend": "reference", "reason": "it has no kernel"}
    assert found["model"]["weight_bytes"] == sum(p.nbytes for p in boostr.load(folder).parameters())
    assert found["model"]["cache_bytes_per_row"] == 2 * 4 * (3 * 112 + 8 * 8 * 12)
    assert found["model"]["replay_obstacle"] is None
    assert found["instruction_set"] in run("info")[1]
    monkeypatch.setenv("BOOSTR_BACKEND", "reference")
    out = run("info", "--model", folder)[1]
    assert "the 'reference' backend was asked for" in out
    assert "op by op: the ops run on the 'reference' backend" in out


def test_bench_reports_both_phases_and_their_ops(run, folder, monkeypatch):
    monkeypatch.setattr(Ceilings, "measure", lambda device: Ceilings(1e10, 1e11))
    flags = "bench", "--model", folder, "--prompt-tokens", 20, "--max-new-tokens", 5, "--profile"
    found = json.loads(run(*flags, "--json")[1])
    assert {"linear", "ssd_scan"} <= found["prefill"]["seconds_by_op"].keys()
    assert {"linear", "ssd_step", "torch.add"} <= found["decode"]["seconds_by_op"].keys()
    assert "decode of 5 tokens" in run(*flags)[1]


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "boostr", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "typer" in done.stderr and "torch" not in done.stderr


def started(*arguments):
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    # A shell that runs the tests in the background has them ignore SIGINT, and children inherit it.
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    return subprocess.Popen(list(map(str, arguments)), preexec_fn=restore, **pipes)


ANNOUNCE_PREFILL = """
from boostr import cli
from boostr.generation import prefill
extend = prefill.extend
prefill.extend = lambda *args, **options: print("reading", flush=True) or extend(*args, **options)
cli.main()
"""


@pytest.mark.hub
def test_ctrl_c_during_a_long_prefill_exits_without_a_traceback():
    with started(sys.executable, "-c", ANNOUNCE_PREFILL, "generate", "one two " * 3000) as process:
        assert process.stdout.readline() == "reading\n"
        process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=60), process.returncode) == (("", ""), 130)


def test_ctrl_c_stops_the_answer_and_not_the_chat(tmp_path):
    always_saying(tmp_path, "yes")
    with started(*BOOSTR, "chat", "--model", tmp_path, "--max-new-tokens", 10**6) as process:
        print("Hi", file=process.stdin, flush=True)
        assert process.stdout.read(6) == "yesyes"
        process.send_signal(signal.SIGINT)
        _, err = process.communicate("/exit\n", timeout=60)
    assert (process.returncode, err.splitlines()[-1]) == (0, "(stopped)")


@pytest.mark.hub
def test_the_first_command_answers():
    command = [*BOOSTR, "generate", "What is the capital of France?", "--max-new-tokens", "12"]
    assert "Paris" in subprocess.check_output(command, text=True)
