"""Measures the eight-bit KV cache beside the float one: its bytes, its speed and its divergence.

Each model is a checkpoint folder or a GGUF file. A long prompt is read once for each kind of cache,
and the two then decode after it in turn.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

import boostr
from boostr.evaluation import speed
from boostr.evaluation.fidelity import Window, compare
from boostr.evaluation.report import used_bytes
from boostr.generation import prefill
from boostr.labels import IGNORED_LABEL
from boostr.models import Cache, Decoder

KINDS = None, "int8"
STEPS = 2, 4, 8  # tokens in a pass, as speculative decoding checks them


def seconds_after(cache: Cache, run: Callable[[], object]) -> float:
    """Time `run`, and rewind the cache. Its recorded step stays valid."""
    held = cache.length()
    cache.mark()
    start = time.perf_counter()
    run()
    seconds = time.perf_counter() - start
    cache.trim(0, held)
    return seconds


def decode(model: Decoder, cache: Cache, tokens: int) -> None:
    ids = torch.ones(1, 1, dtype=torch.int64)
    for _ in range(tokens):
        ids = model(ids, cache=cache).logits[:, -1:].argmax(-1)


@torch.no_grad()
def at_length(model: Decoder, depth: int, tokens: int, rounds: int) -> None:
    prompt, caches, reading = speed.prompt_ids(model, depth), {}, {}
    for kind in KINDS:
        model.kv_dtype = kind
        speed.generate_exactly(model, prompt[:64], 2)  # to warm up
        caches[kind] = model.new_cache(1, depth + max(tokens, *STEPS))
        reading[kind] = speed.best_seconds(partial(prefill.extend, model, prompt, caches[kind]), 1)
        seconds_after(caches[kind], partial(decode, model, caches[kind], 2))  # records the step

    times: dict[tuple[str | None, int], list[float]] = {}
    for _ in range(rounds):
        for kind, cache in caches.items():
            runs = {1: partial(decode, model, cache, tokens)}
            runs |= {n: partial(model, torch.tensor([prompt[:n]]), cache=cache) for n in STEPS}
            for size, run in runs.items():
                times.setdefault((kind, size), []).append(seconds_after(cache, run))
    rates = {kind: tokens / min(times[kind, 1]) for kind in KINDS}
    for kind, cache in caches.items():
        steps = ", ".join(f"{n} in {min(times[kind, n]) * 1e3:.1f} ms" for n in STEPS)
        print(
            f"{name_of(model, kind)} at {depth}: {used_bytes(cache.layers, depth) / 1e6:.1f} MB, "
            f"prefill {depth / reading[kind]:.0f} tokens/s, decode {rates[kind]:.1f} tokens/s "
            f"({rates[kind] / rates[None]:.2f}x); a pass of {steps}"
        )


def divergence(model: Decoder, reference: Decoder, text: Path, size: int, count: int) -> None:
    """Mean KL divergence from the reference, over the second half of each window."""
    ids = reference.tokenizer.encode(text.read_text(encoding="utf-8"), verbose=False)
    parts = [ids[i * size : (i + 1) * size] for i in range(min(count, len(ids) // size))]
    unscored = [IGNORED_LABEL] * (size // 2)
    windows: list[Window] = [(part, unscored + part[size // 2 :]) for part in parts]
    for kind in KINDS:
        model.kv_dtype = kind
        found = compare(model, reference, windows)
        print(
            f"{name_of(model, kind)}: KL divergence {found.kl_divergence:.5f}, "
            f"the same top token {found.top_token_agreement:.2%}"
        )


def name_of(model: Decoder, kind: str | None) -> str:
    return f"{kind or str(model.dtype).removeprefix('torch.')} cache"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--dtype", help="to load the models as")
    parser.add_argument("--depth", type=int, default=4096, help="the prompt's length; 0 skips it")
    parser.add_argument("--tokens", type=int, default=32, help="to decode in each round")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--text", type=Path, help="a UTF-8 file, to measure the divergence on")
    parser.add_argument("--reference", type=Path, help="the float model; by default, each model")
    parser.add_argument("--window", type=int, default=512)
    parser.add_argument("--windows", type=int, default=12)
    args = parser.parse_args()
    for path in args.models:
        print(f"# {path.name}, {torch.get_num_threads()} threads")
        model = boostr.load(path, dtype=args.dtype, device="cpu")
        if args.depth:
            at_length(model, args.depth, args.tokens, args.rounds)
        if args.text:
            reference = boostr.load(args.reference or path, dtype="float32", device="cpu")
            divergence(model, reference, args.text, args.window, args.windows)


if __name__ == "__main__":
    main()
