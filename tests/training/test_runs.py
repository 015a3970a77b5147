"""A run loses no work, shares its output with nobody, and leaves the process as it was."""

import ctypes
import io
import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import boostr
import ranks
import tiny
import zoo
from boostr.lora.surgery import adapted_layers
from boostr.ops.cpu import memory
from boostr.quant.surgery import quantized_layers

ROWS = tiny.rows(9, 7, 8, 6)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_one_output_has_one_writer(tmp_path):
    def intrude(_):
        other = tiny.model("mamba2")
        for write in (
            lambda: boostr.finetune(other, ROWS, out, overwrite=True),
            lambda: boostr.save(other, out),
        ):
            with (
                ThreadPoolExecutor() as pool,
                pytest.raises(boostr.CheckpointError, match="another run"),
            ):
                pool.submit(write).result()

    out = tmp_path / "new/out"
    boostr.finetune(tiny.model("llama"), ROWS, out, steps=2, on_step=intrude)
    assert boostr.load(out).config.model_type == "llama" and not [*out.glob(".*")]


def test_overwriting_keeps_the_old_run_until_the_new_one_has_saved(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left")

    boostr.finetune(tiny.model("llama"), ROWS, tmp_path, steps=3)
    before = contents(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(boostr.CheckpointError, match="No space"):
        patch.setattr("boostr.checkpoint.tensors.write_steadily", fail)
        boostr.finetune(tiny.model("mamba2"), ROWS, tmp_path, steps=2, overwrite=True)
    assert contents(tmp_path) == before
    boostr.finetune(tiny.model("mamba2"), ROWS, tmp_path, steps=2, save_every=1, overwrite=True)
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [1, 2]


def test_weights_that_overflow_their_dtype_are_not_saved(tmp_path):
    boostr.finetune(tiny.model("llama").half(), ROWS, tmp_path, steps=1)
    before = contents(tmp_path)
    for output in tmp_path, None:
        with pytest.raises(FloatingPointError, match=r"not finite in torch\.float16"):
            boostr.finetune(
                tiny.model("llama").half(), ROWS, output, steps=1, lr=1e6, overwrite=True
            )
    assert contents(tmp_path) == before


def test_resuming_on_a_base_with_one_other_value_is_refused(tmp_path, no_grad):
    boostr.finetune(boostr.add_lora(tiny.model("llama")), ROWS, tmp_path, steps=1)
    model = boostr.add_lora(tiny.model("llama"))
    model.embed_tokens.weight[5, 1] += 1
    with pytest.raises(boostr.CheckpointError, match="base model's checksum"):
        boostr.finetune(model, ROWS, tmp_path, steps=2, resume=True)


def test_a_run_with_the_earlier_default_targets_resumes(tmp_path):
    def stop(metrics):
        if metrics["step"] == 2:
            raise KeyboardInterrupt

    def start(**options):
        torch.manual_seed(0)
        return boostr.add_lora(boostr.load(tmp_path / "base"), **options)

    zoo.saved(tmp_path / "base", "mamba2")
    both = dict(targets=["in_proj", "out_proj"])
    want = boostr.finetune(start(**both), ROWS, None, steps=4).losses
    with pytest.raises(KeyboardInterrupt):
        boostr.finetune(start(**both), ROWS, tmp_path / "out", steps=4, on_step=stop)
    assert len(adapted_layers(model := start())) == 2
    assert boostr.finetune(model, ROWS, tmp_path / "out", resume=True).losses == want


def test_training_goes_on_without_its_display(tmp_path, monkeypatch):
    class Broken(io.StringIO):
        def write(self, text):
            raise BrokenPipeError

    monkeypatch.setattr(sys, "stderr", Broken())
    assert (
        len(boostr.finetune(tiny.model("llama"), ROWS, tmp_path, steps=3, progress=True).losses)
        == 3
    )


def train_and_hang_up(folder):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")

    def hang_up(metrics):
        if metrics["step"] == 2:
            os.kill(os.getpid(), signal.SIGHUP)

    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    model, rows = boostr.load(tiny.ROOT / "weights/tiny-llama"), [[1, 2, 3]]
    boostr.finetune(model, rows, None)
    libc = ctypes.CDLL(None)
    libc.malloc.restype, before = ctypes.c_void_p, resident()
    blocks = [libc.malloc(8 << 20) for _ in range(40)]
    for block in blocks:
        ctypes.memset(block, 1, 8 << 20)
    for block in blocks:
        libc.free(ctypes.c_void_p(block))
    assert resident() - before < 80 << 20
    assert signal.getsignal(signal.SIGHUP) == signal.SIG_DFL
    boostr.finetune(model, rows, folder, steps=9, on_step=hang_up)


@pytest.mark.skipif(not memory._glibc(), reason="needs glibc")
def test_freed_memory_is_returned_afterwards_and_a_hang_up_saves(tmp_path):
    ending = ranks.alone(train_and_hang_up, tmp_path)
    assert ending.exit_code == -signal.SIGHUP, ending.error
    assert json.loads((tmp_path / "training_state.json").read_text())["step"] == 2


def train_with_and_without_a_group():
    hook = sys.excepthook
    for own in False, False, True, True:
        if own and not dist.is_initialized():
            dist.init_process_group("gloo")
        group = dist.group.WORLD
        boostr.finetune(tiny.model("llama"), [[1, 2, 3]] * 2, None, batch_size=1)
        assert dist.group.WORLD is group and (own or sys.excepthook is hook)
    dist.destroy_process_group()


def test_the_process_group_is_left_as_it_was_found():
    ranks.run(2, train_with_and_without_a_group)


def test_resuming_a_finished_run_leaves_its_model_in_the_output(tmp_path):
    boostr.finetune(tiny.model("llama"), ROWS, tmp_path)
    boostr.save(tiny.model("mamba2"), tmp_path)
    boostr.finetune(tiny.model("llama"), ROWS, tmp_path, resume=True)
    assert boostr.load(tmp_path).config.model_type == "llama"


def test_eight_bit_gradients_are_turned_off_for_one_run_only():
    def note(_):
        seen.append({layer.int8_gradients for layer in quantized_layers(model).values()})

    model, seen = boostr.add_lora(boostr.quantize(tiny.model("llama"), "int8")), []
    for option in {"int8_gradients": False}, {}:
        boostr.finetune(model, ROWS, None, on_step=note, **option)
    assert seen == [{False}, {True}]
