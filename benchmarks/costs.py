"""Measures what lies beside raw speed: memory, long prompts, sampling and fidelity.

Each model is a checkpoint folder. Memory figures come from fresh processes, and need Linux.
"""

import argparse
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

import boostr
from boostr.evaluation import speed
from boostr.evaluation.report import used_bytes, weight_bytes
from boostr.generation import prefill
from boostr.generation.options import resolve
from boostr.generation.request import Request
from boostr.generation.sampler import Sample

QUESTION = "What is the capital of France?"


def in_fresh_process(function: Callable[..., Any], *args: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def memory_bytes(name: str) -> int:
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def peak_bytes() -> int:
    return memory_bytes("VmHWM")


def _load(folder: Path, options: dict[str, Any]) -> float:
    load, before = boostr.load, peak_bytes()
    model = load(folder, **options)
    return (peak_bytes() - before) / weight_bytes(model)


def loading(folder: Path, args: Any) -> None:
    for options in {}, {"dtype": "float16"}, {"quant": "int4"}:
        share, form = (
            in_fresh_process(_load, folder, options),
            next(iter(options.values()), "stored"),
        )
        print(f"loading as {form}: peaks at {share:.1%} of the weights, over the imports")


def _read(folder: Path, length: int) -> tuple[float, int, int]:
    model = boostr.load(folder)
    rate = speed.prefill_speed(model, length, repeats=3 if length <= 4096 else 1)
    return rate, peak_bytes(), used_bytes(model.new_cache(1, length).layers, length)


def long_prompts(folder: Path, args: Any) -> None:
    limit = boostr.load(folder, device="meta").config.context_length
    for length in (4096, 40960) if limit is None else (1024, limit - 1):
        rate, peak, cache = in_fresh_process(_read, folder, length)
        print(
            f"prompt of {length}: {rate:.0f} tokens/s, "
            f"peak {peak / 1e6:.0f} MB, cache {cache / 1e6:.0f} MB"
        )


def _generate_often(folder: Path) -> dict[int, int]:
    model, sizes = boostr.load(folder), {}
    for count in range(1, 1001):
        prompt = f"{QUESTION} {'very ' * (count % 40)}{count}"
        if count % 2:
            boostr.generate(model, prompt, max_new_tokens=3, temperature=0.8)
        else:
            next(boostr.stream(model, prompt, max_new_tokens=1000), None)  # and abandons it
        if count in (100, 500, 1000):
            sizes[count] = memory_bytes("VmRSS")
    return sizes


def many_answers(folder: Path, args: Any) -> None:
    for count, size in in_fresh_process(_generate_often, folder).items():
        print(f"after {count} answers: {size / 1e6:.1f} MB resident")


def sampling(folder: Path, args: Any) -> None:
    """Timed between real steps, which leave the processor's caches as cold as they are in use."""
    model = boostr.load(folder)
    settings: dict[str, dict[str, Any]] = {"greedy": {}}
    settings["sampled"] = dict(temperature=0.8, top_p=0.9, repetition_penalty=1.1, seed=0)
    for name, given in settings.items():
        options, cache = resolve(model, speed.GREEDY | given), model.new_cache(1, 512)
        request = Request(model, model.tokenizer.encode(QUESTION), options)
        logits, draws, steps = prefill.extend(model, request.prompt, cache), [], []
        while request.finish_reason is None:
            start = time.perf_counter()
            Sample([request], logits).commit()
            draws.append(time.perf_counter() - start)
            with torch.no_grad():
                logits = model(torch.tensor([request.tokens[-1:]]), cache=cache).logits[:, -1]
            steps.append(time.perf_counter() - start)
        draw, step = statistics.median(draws), statistics.median(steps)
        print(
            f"{name}: choosing takes {draw * 1e3:.2f} ms "
            f"of a {step * 1e3:.1f} ms step, {draw / step:.1%}"
        )


@torch.no_grad()
def fidelity(folder: Path, args: Any) -> None:
    """Mean KL divergence from transformers in fp32, over the second half of each 512 tokens."""
    import transformers

    ours, load = (
        boostr.load(folder, dtype="bfloat16"),
        transformers.AutoModelForCausalLM.from_pretrained,
    )
    exact, models = (
        load(folder, dtype="float32"),
        {"boostr": ours, "transformers": load(folder, dtype="bfloat16")},
    )
    ids = ours.tokenizer.encode(args.text.read_text(encoding="utf-8"), verbose=False)
    totals = dict.fromkeys(models, 0.0)
    for window in torch.tensor(ids[: 512 * args.windows]).view(args.windows, 1, 512):
        truth = exact(window, logits_to_keep=256).logits.log_softmax(-1)
        for name, model in models.items():
            guess = model(window, logits_to_keep=256).logits.float().log_softmax(-1)
            totals[name] += float((truth.exp() * (truth - guess)).sum(-1).mean()) / args.windows
    print("KL divergence in bf16:", ", ".join(f"{name} {kl:.5f}" for name, kl in totals.items()))


def main() -> None:
    functions = loading, long_prompts, many_answers, sampling, fidelity
    measures = {function.__name__: function for function in functions}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--measures", nargs="+", choices=measures, required=True)
    parser.add_argument("--text", type=Path, help="a UTF-8 file, for fidelity")
    parser.add_argument("--windows", type=int, default=12)
    args = parser.parse_args()
    if "fidelity" in args.measures and not args.text:
        parser.error("fidelity needs --text")
    for folder in args.models:
        print(f"# {folder.name}")
        for name in args.measures:
            measures[name](folder, args)


if __name__ == "__main__":
    main()
