"""Standard streams that are closed, and outputs that cannot be written."""

import os
import subprocess
import sys

import pytest

import tiny

MODEL = "--model", str(tiny.ROOT / "weights/tiny-llama")
COMMAND = sys.executable, "-m", "boostr"


@pytest.fixture
def unread():
    """A pipe whose reader has gone."""
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.mark.parametrize("arguments", [["--help"], ["generate", "Hi", *MODEL]], ids=str)
def test_a_closed_standard_output_gives_141(unread, arguments):
    done = subprocess.run([*COMMAND, *arguments], stdout=unread, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (141, b"")
    if len(arguments) == 1:
        assert (
            subprocess.run([*COMMAND, *arguments], preexec_fn=lambda: os.close(1)).returncode == 141
        )


def test_training_goes_on_with_standard_error_closed(unread, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"input_ids": [1, 2, 3, 4]}')
    flags = "--data", "rows.jsonl", "--output", "out", "--steps", "3", "--max-length", "3"
    done = subprocess.run(
        [*COMMAND, "finetune", *flags, *MODEL], cwd=tmp_path, stdout=subprocess.PIPE, stderr=unread
    )
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, b"wrote out after 3 steps")


@pytest.mark.skipif(
    not os.path.isdir("/proc/self"), reason="needs a folder that nobody can write to"
)
@pytest.mark.parametrize("output", ["/proc/self/out", "/proc/self/out.gguf"])
def test_an_output_that_cannot_be_written_is_refused_before_any_work(run, output):
    code, _, err = run("quantize", "--quant", "int4", "--model", "/absent", "--output", output)
    assert code == 1 and "cannot write to /proc/self" in err
