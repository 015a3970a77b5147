"""Tensor parallelism on all of a machine's cards. Each case is one run of torchrun.

Without a GPU it is rehearsed on two processes at tiny sizes.
"""

import contextlib
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from gpu_cases import patience, run_cases
from gpu_models import NEW_TOKENS, PROMPT, RANK, STEPS
from gpu_serving import captures
from gpu_shapes import ours
from gpu_timing import CARD, PRESENT, machine, now

import boostr
from boostr.evaluation import speed

WEIGHTS = Path(__file__).parents[1] / "weights"


def same_results(name: str) -> None:
    """Hold a split checkpoint's answers, and its losses in training, to the whole one's."""
    results = []
    for split in False, True:
        model = boostr.load(WEIGHTS / name, device=CARD, dtype="float32", tensor_parallel=split)
        options: dict[str, Any] = speed.GREEDY | {"max_new_tokens": 20, "logprobs": True}
        with captures():
            done = [boostr.generate(model, "ROMEO:", n=None, **options)]
            done += boostr.generate_batch(model, ["To be, or", "A"], **options)
        ids = torch.tensor([done[0].tokens], device=model.device)
        (loss := model.train()(ids, labels=ids).loss).backward()
        results.append([*(torch.tensor(one.logprobs) for one in done), loss.detach()])
    torch.testing.assert_close(results[1], results[0], atol=1e-3, rtol=1e-3)
    print(f"{name}: the split model's log-probabilities and loss are the whole one's")


def generation(name: str) -> None:
    model = ours(name, tensor_parallel=True)
    with captures():
        decode = speed.decode_speed(model, NEW_TOKENS)
    prefill = speed.prefill_speed(model, PROMPT)
    print(f"{name}: decode {decode:.1f} tokens/s, prefill {prefill:.0f} tokens/s, {_peak()}")


def training(name: str) -> None:
    model, ends = boostr.add_lora(ours(name, tensor_parallel=True), rank=RANK), list[float]()
    rows = [{"input_ids": speed.prompt_ids(model, PROMPT // 4, seed)} for seed in range(4)]
    boostr.finetune(
        model, rows, None, steps=STEPS, progress=False, on_step=lambda _: ends.append(now())
    )
    if ends:
        print(f"{name}: LoRA {PROMPT / (ends[-1] - ends[-2]):.0f} tokens/s, {_peak()}")


def _peak() -> str:
    return f"{torch.cuda.max_memory_allocated() / 1e9 if PRESENT else 0:.1f} GB on rank 0"


def launch(ranks: int, function: str, name: str) -> None:
    local = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    torchrun = sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *local
    print(f"{function} of {name} on {ranks} ranks:")
    with subprocess.Popen([*torchrun, __file__, function, name]) as process:
        try:
            if process.wait(max(patience() - 10, 1)):
                raise RuntimeError(f"torchrun ended with status {process.returncode}")
        finally:
            process.terminate()  # torchrun then ends its ranks


def cases() -> Iterator[tuple[str, Callable[[], None]]]:
    most = 1 << torch.cuda.device_count().bit_length() - 1 if PRESENT else 2
    runs = [(2, same_results, "tiny-llama"), (2, same_results, "tiny-mamba2")]
    runs += [(min(most, 8), run, "llama-8b") for run in (generation, training)]
    runs += [(min(most, 8), run, "llama-70b") for run in (generation, training) if most >= 4]
    runs += [(2, generation, "qwen3.5-9b")] if PRESENT else []
    for ranks, run, name in runs:
        yield f"{run.__name__} of {name}", partial(launch, ranks, run.__name__, name)


if __name__ == "__main__":
    if "RANK" in os.environ:
        with contextlib.redirect_stdout(None if int(os.environ["RANK"]) else sys.stdout):
            globals()[sys.argv[1]](sys.argv[2])
    elif torch.cuda.device_count() == 1:
        print("This piece needs several cards.")
    else:
        print(machine())
        run_cases(cases)
