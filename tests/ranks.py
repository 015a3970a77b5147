"""Runs a test's function on several gloo ranks: `ranks.run(2, function, *args)`.

The ranks are forked from a server that has imported torch and boostr once, so they start in a
fraction of a second. They get the variables that torchrun sets, and no process group: boostr
joins, or the function calls `torch.distributed.init_process_group("gloo")`.
"""

import importlib.util
import io
import multiprocessing
import os
import sys
import time
import traceback
from multiprocessing.connection import wait
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

_PRELOADED = [
    *("torch.distributed.tensor", "torch.distributed.fsdp", "torch._dynamo", "transformers"),
    *("boostr.checkpoint", "boostr.generation", "boostr.training", "pytest", "hypothesis"),
    *("transformers.models.llama.modeling_llama", "transformers.models.auto.tokenization_auto"),
]
_server = multiprocessing.get_context("forkserver")
_server.set_forkserver_preload(_PRELOADED)


class Outcome(NamedTuple):
    result: Any
    error: str | None  # the traceback, if the function raised
    exit_code: int


def run(world_size, function, *args, timeout=300):
    """Return what the module-level `function` returns on each rank. Any failure fails the test."""
    ends = outcomes(world_size, function, *args, timeout=timeout, stop_early=True)
    errors = [f"rank {rank}: {end.error}" for rank, end in enumerate(ends) if end.error]
    assert not errors, "\n".join(errors)
    assert not any(end.exit_code for end in ends), [end.exit_code for end in ends]
    return [end.result for end in ends]


def alone(function, *args, timeout=300):
    """Return how `function` ended in one new process, which has none of torchrun's variables."""
    return outcomes(1, function, *args, timeout=timeout, launched=False)[0]


def outcomes(world_size, function, *args, timeout=300, stop_early=False, launched=True):
    """Return how each rank ended. Unlike torchrun, this leaves a dead rank's peers running."""
    # As under torchrun, the launcher holds the store. It takes any free port.
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    environment = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
    }
    call = function.__code__.co_filename, function.__name__, _packed(args)
    processes, pipes = [], {}
    for rank in range(world_size):
        reader, writer = _server.Pipe(duplex=False)
        own = environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        own = own if launched else dict(os.environ)
        processes.append(_server.Process(target=_be_a_rank, args=(own, writer, *call)))
        processes[-1].start()
        writer.close()
        pipes[reader] = rank
    reports, deadline = [(None, None)] * world_size, time.monotonic() + timeout
    try:
        while pipes and (ready := wait(pipes, max(deadline - time.monotonic(), 0))):
            for reader in ready:
                rank = pipes.pop(reader)
                try:
                    reports[rank] = _unpacked(reader.recv_bytes())
                except EOFError:
                    reports[rank] = None, "it ended without a result"
                if stop_early and reports[rank][1]:
                    deadline = min(deadline, time.monotonic() + 2)
        for rank in pipes.values():
            reports[rank] = None, "it was still running, and was killed"
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
    finally:
        for process in processes:
            process.kill()
            process.join()
    return [Outcome(*report, p.exitcode) for report, p in zip(reports, processes, strict=True)]


def _be_a_rank(environment, pipe, path, name, args):
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    torch.manual_seed(int(environment.get("RANK", 0)))  # separate processes do not draw alike
    try:
        spec = importlib.util.spec_from_file_location("test_module", path)
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        report = _packed((getattr(module, name)(*_unpacked(args)), None))
    except BaseException:
        pipe.send_bytes(_packed((None, traceback.format_exc())))
        sys.exit(1)
    pipe.send_bytes(report)


def _packed(value):
    """multiprocessing's own pickler would share a tensor's memory, which ends with its process."""
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def _unpacked(data):
    return torch.load(io.BytesIO(data), weights_only=False)
