import gc
import subprocess
import sys
import threading

import pytest

import boostr
import ggufs
from boostr.cli import startup


def test_a_gguf_file_answers_without_the_slow_imports_and_as_it_does_with_them(tmp_path):
    path = ggufs.saved(ggufs.model(), tmp_path)
    program = (
        "import atexit, sys, boostr.cli;"
        "slow = {'transformers', 'huggingface_hub', 'torch._dynamo', 'sympy'};"
        "atexit.register(lambda: print(sorted(slow & set(sys.modules)))); boostr.cli.main()"
    )
    words = "generate", "the fox", "--model", path, "--max-new-tokens", "5", "--json"
    answer, imported = subprocess.check_output([sys.executable, "-c", program, *words]).splitlines()
    want = boostr.generate(boostr.load(path), "the fox", max_new_tokens=5)
    assert f'"tokens": {want.tokens}, "prompt_tokens": {want.prompt_tokens}' in answer.decode()
    assert imported == b"[]"


def test_the_collector_comes_back_after_an_error():
    with pytest.raises(KeyError), startup.without_gc():
        assert not gc.isenabled()
        raise KeyError
    assert gc.isenabled() and not gc.get_freeze_count()


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's huge pages")
@pytest.mark.parametrize(("free", "size"), [(1 << 30, (5 << 20) + 1), (9 << 20, 0), (None, 0)])
def test_memory_is_warmed_only_if_there_is_plenty(tmp_path, monkeypatch, free, size):
    (path := tmp_path / "model.gguf").write_bytes(bytes((5 << 20) + 1))
    steps, memset, finished = [], startup.ctypes.memset, threading.Event()

    def counted(address, value, count):
        memset(address, value, count)
        steps.append(count)
        if sum(steps) >= size:
            finished.set()

    monkeypatch.setattr(startup, "_STEP", 1 << 20)
    monkeypatch.setattr(startup.host, "free_memory", lambda: free)
    monkeypatch.setattr(startup.os, "sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr(startup.ctypes, "memset", counted)
    threads = set(threading.enumerate())
    with startup.warming_memory(str(path)):
        assert not size or finished.wait(30)
    assert sum(steps) == size and set(threading.enumerate()) <= threads
