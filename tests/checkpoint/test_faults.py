"""Whenever a save is killed, or the disk fills, the earlier files or the new ones are whole."""

import itertools
import os
import resource
import shutil
import signal
import sys
import warnings
from contextlib import contextmanager

import pytest
import torch

import boostr
import ggufs
import tiny
from boostr.checkpoint.source import open_source

ROWS = tiny.rows(5, 9)


def checkpoint(folder):
    """Shards and a chat template give way to one file, and a tokenizer that has none."""
    tiny.saved(folder, "llama", max_shard_size="110KB")
    tiny.tokenizer(template=tiny.TEMPLATE).save_pretrained(folder)
    model = tiny.talker("mamba2", template=None)
    return lambda folder: boostr.save(model, folder)


def adapter(folder):
    boostr.save_adapter(boostr.add_lora(tiny.model("llama"), rank=2), folder)
    model = boostr.add_lora(tiny.model("llama"), rank=4)
    return lambda folder: boostr.save_adapter(model, folder)


def gguf(folder):
    ggufs.saved(model := ggufs.model(), folder)
    boostr.quantize(model, "int8")
    return lambda folder: ggufs.saved(model, folder)


def run(folder):
    """A whole model's run gives way to an adapter's, with its base."""
    boostr.finetune(tiny.model("llama"), ROWS, folder, steps=1)
    model = boostr.add_lora(tiny.model("llama"), rank=2)
    return lambda folder: boostr.finetune(model, ROWS, folder, steps=1, overwrite=True)


def opened(folder):
    """The model's files, as `load` finds them."""
    open_source(folder)
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    names = (name for name in map(str, paths) if not name.startswith((".", "metrics", "training")))
    return {name: (folder / name).read_bytes() for name in names}


def killed(save, folder, at):
    """Whether a child that saves reached its `at`th change to the disk, and died before it."""
    changes = itertools.count()

    def watch(event, arguments):
        opens = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (opens or event in ("os.rename", "os.remove", "os.rmdir")) and next(changes) == at:
            os.kill(os.getpid(), signal.SIGKILL)

    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if not child:
        try:
            signal.alarm(60)
            torch.set_num_threads(1)
            os.fsync = lambda _: None  # a kill cannot tell, and it is most of the time
            sys.addaudithook(watch)
            save(folder)
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return bool(status)


@pytest.mark.parametrize("kind", [checkpoint, adapter, gguf, run])
def test_a_kill_at_any_point_leaves_one_or_the_other(tmp_path, kind):
    save, folder, found = kind(tmp_path / "earlier"), tmp_path / "out", []
    for at in itertools.count():
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(tmp_path / "earlier", folder)
        died = killed(save, folder, at)
        found.append(opened(folder))
        if not died:
            break
    earlier, new = opened(tmp_path / "earlier"), found[-1]
    ages = [0 if files == earlier else 1 if files == new else None for files in found]
    assert set(ages) == {0, 1} and ages == sorted(ages)


@contextmanager
def room_for(size):
    """Writes past this size fail in the system, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("kind", [checkpoint, adapter, gguf, run])
def test_a_full_disk_leaves_the_earlier_one_and_no_litter(tmp_path, kind):
    save, earlier = kind(tmp_path), opened(tmp_path)
    for size in 0, 100, 10_000:
        with pytest.raises(boostr.CheckpointError, match="too large"), room_for(size):
            save(tmp_path)
        assert not list(tmp_path.glob(".*")) and opened(tmp_path) == earlier


def test_an_unfinished_save_that_was_planted_removes_nothing_outside(tmp_path):
    (mine := tmp_path / "mine").mkdir()
    (mine / "notes").write_text("kept")
    (planted := tmp_path / "model/.boostr-written").mkdir(parents=True)
    (planted / ".boostr-outdated").symlink_to(tmp_path)
    (tmp_path / "model/mine").symlink_to(mine)
    open_source(tmp_path / "model")
    assert (mine / "notes").read_text() == "kept"
