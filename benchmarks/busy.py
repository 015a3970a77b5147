"""Decode speed on the default threads, on one, and on a fixed team, while the cores are busy."""

import argparse
import contextlib
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from unittest import mock

import torch

import boostr
from boostr.models import Decoder
from boostr.ops.cpu import library


@contextlib.contextmanager
def load_of(count: int) -> Iterator[None]:
    """So many processes that each want a whole core."""
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: pass"]))
            stack.callback(process.kill)
        yield


def speed(model: Decoder, threads: int, tokens: int) -> float:
    """In tokens a second, with the recording of the step."""
    torch.set_num_threads(threads)
    start = time.perf_counter()
    options = dict(temperature=0, ignore_eos=True, speculate=False)
    boostr.generate(model, [1], max_new_tokens=tokens, **options)
    return tokens / (time.perf_counter() - start)


def fixed_speed(model: Decoder, threads: int, tokens: int) -> float:
    """On a team that never shrinks, and does not watch the load."""
    with mock.patch.object(library, "_threads", torch.get_num_threads):
        return speed(model, threads, tokens)


def idle_cost(model: Decoder, threads: int, pairs: int) -> float:
    """The time of a team that watches the load, over a fixed one's. Short turns cancel drift."""
    seconds = dict.fromkeys((speed, fixed_speed), 0.0)
    for way in (speed, fixed_speed, fixed_speed, speed) * pairs:
        seconds[way] += 1 / way(model, threads, 64)
    return seconds[speed] / seconds[fixed_speed]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quant")
    parser.add_argument("--loads", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    model, default = boostr.load(given.model, quant=given.quant), torch.get_num_threads()
    speed(model, default, given.tokens)
    print(f"Idle: {idle_cost(model, default, 8 * given.rounds):.3f} of a fixed team's time")
    print(f"| Load | Up to {default} threads | 1 thread | Always {default} |\n|--:|--:|--:|--:|")
    ways = (speed, default), (speed, 1), (fixed_speed, default)
    for count in given.loads:
        with load_of(count):
            rounds = [[way(model, n, given.tokens) for way, n in ways] for _ in range(given.rounds)]
        # Medians, since the best round would be one that the load happened to spare.
        speeds = (f"{statistics.median(own):.1f}" for own in zip(*rounds, strict=True))
        print(f"| {count} | {' | '.join(speeds)} |", flush=True)


if __name__ == "__main__":
    main()
