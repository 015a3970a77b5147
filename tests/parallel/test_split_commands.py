"""With --tensor-parallel, the commands print once what one process would, and end together."""

import io
import json
import os
import re
import signal
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

import boostr
import ranks as launcher
import tiny
from boostr import cli
from boostr.evaluation import speed
from boostr.runtime import ranks

SPLIT = "--tensor-parallel"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("commands")
    boostr.save(tiny.talker(max_position_embeddings=4096), path / "model")
    rows = [{"prompt": text, "completion": "x"} for text in ("a", "bb", "c")]
    (path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def run(*arguments, stdin="", err=None):
    """Return the status, the output and the notes. Only the first rank gets the input."""
    sys.argv = ["boostr", *map(str, arguments), "--model", "model", "--threads", "1"]
    sys.stdin = io.TextIOWrapper(io.BytesIO(b"" if ranks.rank() else stdin.encode()))
    sys.stdout, sys.stderr = io.TextIOWrapper(io.BytesIO()), err or io.StringIO()
    with pytest.raises(SystemExit) as ending:
        cli.main()
    sys.stdout.flush()
    return ending.value.code, sys.stdout.buffer.getvalue().decode(), sys.stderr.getvalue()


def check_serving():
    err, pids = io.StringIO(), ranks.join("cpu").gather(os.getpid())
    if ranks.rank():
        assert run("serve", SPLIT, "--port", 0) == (0, "", "")
        return
    want = boostr.generate(boostr.load("model"), "Hi", chat=False, max_new_tokens=4).text

    def ask():
        while not (found := re.search(r"at (http\S+)", err.getvalue())):
            time.sleep(0.02)

        def post(**fields):
            body = json.dumps({"prompt": "Hi", "temperature": 0, "max_tokens": 4} | fields).encode()
            headers = {"content-type": "application/json"}
            request = urllib.request.Request(f"{found[1]}/completions", body, headers)
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)

        try:
            with post(max_tokens=4000, stream=True, logit_bias={"100": 100}) as abandoned:
                abandoned.readline()
            with pytest.raises(urllib.error.HTTPError, match="400"):
                post(prompt=[1000])
            return json.load(post())["choices"][0]["text"]
        finally:
            os.kill(pids[1], signal.SIGTERM)  # which that rank passes on

    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(ask)
        assert run("serve", SPLIT, "--port", 0, err=err)[0] == 0
        assert asking.result() == want


def commands(folder):
    os.chdir(folder)
    speed.Ceilings.measure = lambda device: speed.Ceilings(1e10, 1e11)
    leads, short = ranks.rank() == 0, ("--max-new-tokens", 4)

    def both(*arguments, **given):
        code, out, err = run(*arguments, SPLIT, **given)
        assert code == 0 and (leads or out == err == ""), err
        return out, run(*arguments, **given)[1] if leads else ""

    for arguments, stdin in (
        (["generate", "-", "--json"], "Hi"),
        (["generate", "--input", "rows.jsonl"], ""),
        (["chat"], "Hi\n/clear\nMore\n"),
    ):
        got, want = both(*arguments, *short, stdin=stdin)
        assert got == want and bool(got) == leads
    for _ in "written", "resumed":
        to_file = "generate", "--input", "rows.jsonl", "--output", "out.jsonl"
        assert run(*to_file, *short, SPLIT)[0] == 0
    assert not leads or run(*to_file, *short)[0] == 0  # one process takes it for the same model
    assert not leads or len((folder / "out.jsonl").read_text().splitlines()) == 3
    got, want = both("eval", "--data", "rows.jsonl", "--json", "--kv-dtype", "int8", *short)
    assert not leads or json.loads(got)["loss"] == pytest.approx(json.loads(want)["loss"], abs=1e-4)
    code, out, _ = run("bench", SPLIT, "--prompt-tokens", 4, "--max-new-tokens", 2)
    assert code == 0 and ("decode of 2 tokens" in out) == leads
    check_serving()
    os.environ["TORCHELASTIC_RUN_ID"] = "none"
    assert ("add --tensor-parallel" in run("generate", "Hi", *short)[2]) == leads


def test_the_commands_on_two_ranks(folder):
    launcher.run(2, commands, folder, timeout=200)


def run_in(folder, *arguments):
    os.chdir(folder)
    return run(*arguments)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["generate", "Hi", SPLIT, "--top-p", 2], "top_p"),
        (["finetune", "--data", "missing.jsonl", "--output", "out", SPLIT], "missing.jsonl"),
        (["finetune", "--data", "rows.jsonl"], "--output"),
    ],
)
def test_an_error_is_shown_once(folder, arguments, cause):
    (code, out, err), other = launcher.run(2, run_in, folder, *arguments, timeout=200)
    assert (code, out, other) == (1, "", (1, "", ""))
    assert err.startswith("error: ") and cause in err and err.count("\n") == 1


def test_one_process_says_that_nothing_is_split(folder):
    code, _, err = launcher.alone(run_in, folder, "generate", "Hi", SPLIT, "--max-new-tokens", 1)[0]
    assert code == 0 and "start them with torchrun" in err


def interrupted(folder):
    os.chdir(folder)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if ranks.rank():
        boostr.Engine.close = lambda *_, **__: signal.raise_signal(signal.SIGINT)
    run("serve", SPLIT, "--port", 0, err=sys.__stderr__)


def test_ctrl_c_on_one_rank_ends_them_all(folder):
    assert [end.exit_code for end in launcher.outcomes(2, interrupted, folder)] == [130, 130]
