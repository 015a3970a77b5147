"""Batches, the engine and speculation on a GPU, as cases for `gpu_models.py`."""

import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from gpu_shapes import held, ours
from gpu_timing import CARD, PRESENT, bandwidth, now, print_profile

import boostr
from boostr.evaluation import speed
from boostr.generation.draft_policy import LENGTHS
from boostr.runtime.replay import Replay

TOKENS, PROMPT, REQUESTS = (128, 256, 48) if PRESENT else (4, 8, 4)


@contextmanager
def captures() -> Iterator[list[float]]:
    """Yield a list that gains the seconds of each step that is recorded."""
    seconds, record = list[float](), Replay._record

    def timed(replay: Replay, *args: Any) -> Any:
        began, result = now(), record(replay, *args)
        seconds.append(now() - began)
        if replay.recorded is None or (PRESENT and len(replay.recorded.segments) != 1):
            print(f"FAILED to make one graph of a step: {replay.obstacle or 'it has several'}")
        return result

    with mock.patch.object(Replay, "_record", timed):
        yield seconds


def batch(name: str, quant: str, rows: int, profile: bool) -> None:
    """Time the decode steps of `generate_batch`, as the difference between two lengths."""
    model = held(name, quant)
    prompts = [speed.prompt_ids(model, 8, seed) for seed in range(rows)]

    def run(tokens: int, **sampling: Any) -> None:
        options = speed.GREEDY | sampling | {"max_new_tokens": tokens, "batch_size": rows}
        list(boostr.generate_batch(model, prompts, **options))

    def step(**sampling: Any) -> float:
        long = speed.best_seconds(lambda: run(TOKENS, **sampling), 2)
        return (long - speed.best_seconds(lambda: run(1, **sampling), 2)) / (TOKENS - 1)

    with captures() as seconds:
        greedy, sampled = step(), step(temperature=0.8, top_p=0.9)
    limit = speed.Ceilings(bandwidth(), torch.inf).decode(model, batch=rows, depth=TOKENS // 2)
    print(
        f"{name} in {quant}, {rows} rows: {rows / greedy:.0f} tokens/s, "
        f"{rows / greedy / limit:.1%} of bandwidth, {rows / sampled:.0f} with top_p, "
        f"{len(seconds)} captures"
    )
    if profile:
        print_profile(lambda: run(TOKENS), TOKENS)


def engine(name: str) -> None:
    """Requests of many lengths and settings arrive in turn. The first round also compiles."""
    model = held(name)
    with boostr.Engine(model) as served:
        for number in range(3):
            draw, handles, began = random.Random(number), [], now()
            with captures() as seconds:
                for index in range(REQUESTS):
                    length, seed = draw.randint(2, 4 * PROMPT), draw.getrandbits(30)
                    options: dict[str, Any] = {"max_new_tokens": draw.randint(2, 2 * TOKENS)}
                    options |= speed.GREEDY
                    options |= {"temperature": 0.8, "top_p": 0.9} if index % 2 else {}
                    prompt = speed.prompt_ids(model, length, seed)
                    handles.append(served.submit(prompt, deltas=False, **options))
                    time.sleep(0.02)
                tokens = sum(len(handle.results()[0].tokens) for handle in handles)
            print(
                f"{name}, the engine, round {number + 1}: {tokens / (now() - began):.0f} tokens/s "
                f"with their prompts, {len(seconds)} captures in {sum(seconds):.2f} s"
            )


@torch.no_grad()
def verifying(name: str, quant: str) -> None:
    """Time a pass over a draft and the rollback of all but one token, beside a plain step."""
    model, repeats = held(name, quant), 20 if PRESENT else 1
    cache = model.new_cache(1, 4 * PROMPT + 256)
    model(torch.tensor([speed.prompt_ids(model, PROMPT)], device=CARD), cache=cache)

    def seconds(length: int) -> float:
        ids, began = torch.ones(1, length, dtype=torch.int64, device=CARD), now()
        if length == 1:
            model(ids, cache=cache)
        else:
            with cache.tentative():
                model(ids, cache=cache)
            cache.trim(0, cache.length() - length + 1)
        return now() - began

    with captures():
        best = {n: min(seconds(n) for _ in range(repeats + 1)) for n in (1, *LENGTHS)}
    costs = ", ".join(f"{best[n] / best[1]:.2f} for {n}" for n in LENGTHS)
    print(f"{name} in {quant}: a step takes {best[1] * 1e3:.2f} ms; a draft, in steps, {costs}")


def speculating(name: str, drafter: str | None) -> None:
    """Random weights soon loop, which is the best case for n-grams and the worst for a drafter."""
    model, rates = held(name), []
    for asked in False, True if drafter is None else ours(drafter):
        options: dict[str, Any] = {"speculate": asked}
        with captures() as seconds:
            best = speed.best_seconds(
                lambda own=options: speed.generate_exactly(model, [1], 4 * TOKENS, **own)  # type: ignore[misc]
            )
        rates.append(4 * TOKENS / best)
    print(
        f"{name}, drafts from {drafter or 'n-grams'}: {rates[1]:.0f} tokens/s, "
        f"{rates[0]:.0f} without, {len(seconds)} captures"
    )
