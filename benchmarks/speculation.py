"""Measures greedy decoding with and without speculation, beside llama.cpp's on the same GGUF file.

    python benchmarks/speculation.py MODEL.gguf [--draft SMALL.gguf] [--llama-cpp BIN]

Speeds leave out the prompt, but include the recording of passes and a draft model's own reading of
the prompt. The machine's speed may drift, so boostr's answers to a prompt take turns of a few
tokens, and llama.cpp's follow at once. llama.cpp gets its best setting for each task.
"""

import argparse
import contextlib
import copy
import itertools
import json
import socket
import subprocess
import sys
import time
import urllib.request
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import torch
from speculation_prompts import TASKS

import boostr
from boostr.generation.api import started
from boostr.generation.options import resolve
from boostr.models import Decoder
from boostr.models.cache_pool import CachePool

TURN = 8  # tokens
SIMPLE = "ngram-simple --spec-ngram-simple-size-n {} --spec-ngram-simple-size-m {}"
MOD = "ngram-mod --spec-ngram-mod-n-match {} --spec-ngram-mod-n-min 1 --spec-ngram-mod-n-max {}"
PEER_NGRAMS = SIMPLE.format(2, 3), SIMPLE.format(3, 7), MOD.format(4, 15)
PEER_DRAFTS = (
    "draft-simple --spec-draft-n-max 3",
    "draft-simple --spec-draft-n-max 7 --spec-draft-p-min 0.6",
)


@dataclass
class Tally:
    tokens: int = 0  # after the first, which comes from the prompt's pass
    seconds: float = 0
    drafted: int = 0
    accepted: int = 0

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds

    def shown(self, plain: "Tally") -> str:
        gain = "" if self is plain else f", {self.speed / plain.speed:.2f}x"
        share = f" ({self.accepted / self.drafted:.0%} of {self.drafted})" if self.drafted else ""
        return f"{self.speed:.1f}{gain}{share}"


def in_turns(
    ways: dict[str, tuple[Decoder, Any]], prompt: str, count: int
) -> tuple[list[int], dict[str, Tally]]:
    """Answer in each way, with its model and its value of `speculate`. Also return the prompt."""
    runs, seconds = {}, dict.fromkeys(ways, 0.0)
    for name, (model, speculate) in ways.items():
        given = dict(max_new_tokens=count, temperature=0, repetition_penalty=1, speculate=speculate)
        runs[name] = started(model, prompt, resolve(model, given), trusted=True)
        next(runs[name][1])
    order = [*runs]
    while any(request.finish_reason is None for request, _ in runs.values()):
        for name in (order := order[1:] + order[:1]):
            began = time.perf_counter()
            list(itertools.islice(runs[name][1], TURN))
            seconds[name] += time.perf_counter() - began
    tallies, plain = {}, runs["plain"][0]
    for name, (request, pieces) in runs.items():
        list(pieces)
        if request.tokens != plain.tokens:
            print(f"the answer with {name} differs from the plain one", file=sys.stderr)
        steps = len(request.tokens) - (request.finish_reason == "length")
        tallies[name] = Tally(
            steps, seconds[name], request.drafted.total(), request.accepted.total()
        )
        if name == "draft":
            own = request.drafted["model"], request.accepted["model"]
            tallies["draft alone"] = Tally(steps, seconds[name], *own)
    return plain.prompt, tallies


@contextlib.contextmanager
def server(args: Any, setting: str) -> Iterator[str]:
    """Run llama-server on a free loopback port, and give its address."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} -t {torch.get_num_threads()} -c 1024 -np 1 --poll 0"
    flags += f" --cache-ram 0 -fa {args.flash} --spec-type {setting}"
    command = [args.llama_cpp / "llama-server", "-m", args.model, *flags.split()]
    command += ["-md", args.draft] if setting in PEER_DRAFTS else []
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while not is_ready(address := f"http://127.0.0.1:{port}"):
                if process.poll() is not None:
                    raise RuntimeError(f"this failed to start: {' '.join(map(str, command))}")
                time.sleep(0.2)
            yield address
        finally:
            process.kill()


def call(url: str, body: object = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        return json.load(reply)


def is_ready(address: str) -> bool:
    try:
        return bool(call(f"{address}/health"))
    except OSError:
        return False


def peer_answer(address: str, prompt: list[int], count: int) -> Tally:
    body = {"prompt": prompt, "n_predict": count, "temperature": 0, "top_k": 1}
    times = call(f"{address}/completion", body)["timings"]
    drafts = times.get("draft_n", 0), times.get("draft_n_accepted", 0)
    return Tally(times["predicted_n"] - 1, times["predicted_ms"] / 1000, *drafts)


def with_own_pool(model: Decoder) -> Decoder:
    """Share the weights, but not the recordings or the timings."""
    twin = copy.copy(model)
    twin.cache_pool = CachePool()
    return twin


def report(results: dict[str, dict[str, Tally]]) -> None:
    print("Tokens a second, speed-up over the same engine's plain steps (drafts accepted)\n")
    for number, (task, own) in enumerate(results.items()):
        cells = {name: own[name].shown(own["plain"]) for name in ("plain", "n-grams")}
        if alone := own.get("draft alone"):
            cells["n-grams and draft"] = own["draft"].shown(own["plain"])
            cells["the draft's own"] = f"{alone.accepted} of {alone.drafted}"
        if plain := own.get("none"):
            cells["llama.cpp"] = plain.shown(plain)
            for name, settings in ("its n-grams", PEER_NGRAMS), ("its draft", PEER_DRAFTS):
                if tried := [own[setting] for setting in settings if setting in own]:
                    cells[name] = max(tried, key=lambda tally: tally.speed).shown(plain)
        if not number:
            print(f"| Task | {' | '.join(cells)} |\n|{'---|' * (len(cells) + 1)}")
        print(f"| {task} | {' | '.join(cells.values())} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a GGUF file; without --llama-cpp, any checkpoint")
    parser.add_argument("--draft", help="a smaller model with the same tokenizer")
    parser.add_argument("--llama-cpp", type=Path, help="the folder that holds llama-server")
    parser.add_argument("--flash", default="auto", help="llama.cpp's flash attention: on or off")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=[*TASKS])
    parser.add_argument("--prompts", type=int, default=2, choices=(1, 2), help="for each task")
    parser.add_argument("--tokens", type=int, default=128, help="the longest answer")
    args = parser.parse_args()

    model = boostr.load(args.model)
    values: dict[str, Any] = {"plain": False, "n-grams": True}
    values |= {"draft": boostr.load(args.draft)} if args.draft else {}
    ways = {name: (with_own_pool(model), value) for name, value in values.items()}
    boostr.generate(with_own_pool(model), "Hello", max_new_tokens=4)  # loads the kernels
    settings = ["none", *PEER_NGRAMS, *PEER_DRAFTS * bool(args.draft)] * bool(args.llama_cpp)
    results: dict[str, dict[str, Tally]] = {task: defaultdict(Tally) for task in args.tasks}
    with contextlib.ExitStack() as stack:
        servers = {setting: stack.enter_context(server(args, setting)) for setting in settings}
        for task, own in results.items():
            for prompt in TASKS[task][: args.prompts]:
                ids, tallies = in_turns(ways, prompt, args.tokens)
                tallies |= {s: peer_answer(at, ids, args.tokens) for s, at in servers.items()}
                for name, tally in tallies.items():
                    own[name] += tally
            for name, tally in own.items():
                print(f"{task}, {name}: {tally.shown(tally)}", file=sys.stderr)
    report(results)


if __name__ == "__main__":
    main()
