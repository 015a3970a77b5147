"""Measures `boostr serve`, beside llama.cpp's server on the same GGUF file.

    python benchmarks/serving.py one MODEL.gguf [--llama-cpp BIN]
    python benchmarks/serving.py many MODEL.gguf [--llama-cpp BIN] [--clients 8 16] [--waves 1]
    python benchmarks/serving.py edit HYBRID [--llama-cpp BIN]
    python benchmarks/serving.py soak [--requests 10000]

`one` and `many` stream greedy answers of a fixed length to prompts that share no prefix, with
speculation off. Speeds count the answers' tokens over the whole time, prompts included. llama.cpp
gets a slot for each client, and runs once with each of `--llama-flags`.
"""

import argparse
import contextlib
import functools
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from serving_load import Reply, by_clients, metrics, post, started

import boostr

ROOT = Path(__file__).parents[1]
WORDS = (ROOT / "LICENSE").read_text(encoding="utf-8").split()
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
TEMPLATE = (
    "{% for m in messages %}{{ m.role | upper }}:\n{{ m.content }}\n\n{% endfor %}"
    "{{ 'ASSISTANT:\n' if add_generation_prompt }}"
)
Server = contextlib.AbstractContextManager[int]
rng = random.Random(0)


def boostr_serve(model: object, *flags: object) -> Server:
    command = sys.executable, "-m", "boostr", "serve", "--model", model, "--name", "model"
    return started(*command, "--threads", torch.get_num_threads(), *flags)


def llama_servers(
    args: argparse.Namespace, slots: int, length: int
) -> Iterator[tuple[str, Server]]:
    for flags in args.llama_flags if args.llama_cpp else ():
        command = args.llama_cpp / "llama-server", "-m", args.model, "-t", torch.get_num_threads()
        room = "-np", slots, "-c", slots * (length // 256 + 1) * 256
        yield f"llama-server {flags}", started(*command, *room, *flags.split(), quiet=True)


def words(count: int) -> str:
    return " ".join(rng.choices(WORDS, k=count))


def prompts(tokenizer: Any, count: int, length: int) -> list[list[int]]:
    return [tokenizer.encode(words(length))[:length] for _ in range(count)]


def load(port: int, clients: int, asked: list[list[int]], new: int) -> tuple[float, list[float]]:
    """Return the tokens a second, and each request's seconds to its first token."""
    fields = {"model": "model", "max_tokens": new, "temperature": 0, "ignore_eos": True}
    fields |= {"stream": True, "stream_options": {"include_usage": True}}
    start = time.perf_counter()
    replies = by_clients(clients, lambda ids: post(port, TEXT, fields | {"prompt": ids}), asked)
    seconds = time.perf_counter() - start
    for reply in replies:
        usage = reply.objects[-1]["usage"]
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (len(asked[0]), new), usage
    return len(asked) * new / seconds, [reply.first_token for reply in replies]


def one(args: argparse.Namespace) -> None:
    """The server and `generate` take turns, since the machine's speed may drift."""
    model = boostr.load(args.model)
    asked = prompts(model.tokenizer, args.rounds + 1, args.prompt)  # the first is a warm-up
    options = {"max_new_tokens": args.new, "temperature": 0, "ignore_eos": True, "speculate": False}
    served, direct = [], []
    with boostr_serve(args.model, "--no-speculate") as port:
        for ids in asked:
            time.sleep(0.3)  # for the other process's threads to stop spinning
            served.append(load(port, 1, [ids], args.new)[0])
            time.sleep(0.3)
            start = time.perf_counter()
            assert boostr.generate(model, ids, **options).text
            direct.append(args.new / (time.perf_counter() - start))
    share = statistics.median(np.divide(served, direct)[1:])
    print(f"boostr.generate: {statistics.median(direct[1:]):.1f} tokens/s")
    print(f"boostr serve: {statistics.median(served[1:]):.1f} tokens/s, {share:.1%} of that")
    for name, server in llama_servers(args, 1, args.prompt + args.new):
        with server as port:
            speeds = [load(port, 1, [ids], args.new)[0] for ids in asked[1:]]
        print(f"{name}: {statistics.median(speeds):.1f} tokens/s")


def many(args: argparse.Namespace) -> None:
    tokenizer = boostr.load(args.model).tokenizer
    for clients in args.clients:
        warm_up = prompts(tokenizer, clients, 8)
        asked, ours = prompts(tokenizer, clients * args.waves, args.prompt), 0.0
        own = boostr_serve(args.model, "--no-speculate", "--max-rows", max(clients, 16))
        peers = llama_servers(args, clients, args.prompt + args.new)
        for name, server in ("boostr serve", own), *peers:
            with server as port:
                load(port, clients, warm_up, 8)
                speed, waits = load(port, clients, asked, args.new)
            gain, ours = f" (boostr is {ours / speed:.2f}x)" * bool(ours), ours or speed
            median, slow = np.percentile(waits, [50, 95])
            print(
                f"{clients} clients, {name}: {speed:.1f} tokens/s{gain}; first token in "
                f"{median:.2f} s, 95th percentile {slow:.2f} s",
                flush=True,
            )


def edit(args: argparse.Namespace) -> None:
    """Ten turns are asked in order. The last question is then rewritten from its first word."""
    tokenizer = boostr.load(args.model).tokenizer

    def message(role: str, length: int) -> dict[str, str]:
        return {"role": role, "content": tokenizer.decode(prompts(tokenizer, 1, length)[0])}

    question = args.history // 40
    answer = (args.history - 10 * question) // 9 - 12  # the template takes about 12 tokens a turn
    turns = [message(*turn) for turn in [("user", question), ("assistant", answer)] * 10][:-1]
    own = boostr_serve(args.model, *["--quant", args.quant] * bool(args.quant))
    for name, server in ("boostr serve", own), *llama_servers(args, 1, args.history + 256):
        with server as port:
            for turn in range(10):
                first_token(port, turns[: 2 * turn + 1])
            edits = [first_token(port, [*turns[:-1], message("user", question)]) for _ in range(3)]
            cold, _ = first_token(port, [message("user", question), *turns[1:]])
        warm, usage = sorted(edits, key=lambda pair: pair[0])[1]
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        print(
            f"{name}: {warm:.2f} s after an edit ({cached} of {usage['prompt_tokens']} tokens "
            f"cached), {cold:.2f} s cold: 1/{cold / warm:.1f}"
        )


def first_token(port: int, messages: list[dict[str, str]]) -> tuple[float, Any]:
    body = {"model": "model", "messages": messages, "max_tokens": 1, "temperature": 0}
    [reply] = by_clients(1, functools.partial(post, port, CHAT), [body])
    return reply.first_token, reply.objects[0]["usage"]


def soak(args: argparse.Namespace) -> None:
    """Every API, whole and streamed, with few rows and a cache that must keep evicting."""
    model = boostr.load(args.model or ROOT / "weights/tiny-llama", dtype="float32")
    model.tokenizer.chat_template = TEMPLATE
    openings = [words(rng.randint(1, 30))[:150] for _ in range(20)]
    cases = [soak_case(model, rng.choice(openings)) for _ in range(min(args.requests // 5, 400))]
    with tempfile.TemporaryDirectory() as folder:
        boostr.save(model, folder)
        with boostr_serve(folder, "--max-rows", 8, "--cache-bytes", 8 << 20) as port:
            outcomes, memory, start = Counter[str](), [], time.perf_counter()
            for _ in range(10):
                chosen = rng.choices(cases, k=args.requests // 10)
                outcomes.update(by_clients(24, functools.partial(soak_one, port), chosen))
                memory.append(round(metrics(port)["process_resident_memory_bytes"] / 2**20))
            print(f"{dict(outcomes)} in {time.perf_counter() - start:.0f} s")
            time.sleep(1)
            last = metrics(port)
    stuck, failed = last["boostr_running"] + last["boostr_waiting"], last["boostr_failed_total"]
    cached = last["boostr_cached_tokens_total"] / last["boostr_prompt_tokens_total"]
    print(f"{stuck:.0f} stuck, {failed:.0f} failed, {last['boostr_cancelled_total']:.0f} cancelled")
    print(f"the server took {last['process_cpu_seconds_total']:.0f} s of CPU time, with its start")
    print(f"{cached:.0%} of prompt tokens cached; MiB after each tenth: {memory}")
    sys.exit(bool(stuck or failed or outcomes["wrong"]))


def soak_case(model: Any, opening: str) -> tuple[str, dict[str, Any], str]:
    """Return a route, a body, and `generate`'s answer."""
    text, new = f"{opening} {words(rng.randint(1, 10))}"[:190], rng.randint(1, 32)
    sampled: dict[str, Any] = {"temperature": 0.8, "seed": rng.randrange(99)}
    options = sampled if rng.random() < 0.5 else {"temperature": 0}
    messages = [{"role": "user", "content": text}]
    path, body = rng.choice(
        [
            (TEXT, {"prompt": text, "max_tokens": new}),
            (CHAT, {"messages": messages, "max_tokens": new}),
            ("/v1/responses", {"input": text, "max_output_tokens": new}),
            ("/v1/messages", {"messages": messages, "max_tokens": new}),
        ]
    )
    done: Any = boostr.generate(model, text, chat=path != TEXT, max_new_tokens=new, **options)
    return path, body | options, done.text


async def soak_one(port: int, case: tuple[str, dict[str, Any], str]) -> str:
    path, body, want = case
    body, draw = body | {"stream": rng.random() < 0.5}, rng.random()
    if draw < 0.05:
        longer = {name: 200 for name in body if name.startswith("max_")}
        await post(port, path, body | longer, leave_after=rng.uniform(0, 0.3))
        return "dropped"
    if draw < 0.1:
        faults = {"temperature": -1}, {"model": "other"}, {"stop": 5}, {"tools": [{"type": "x"}]}
        bad = rng.choice([b'{"model": ', b"[]", *(body | fault for fault in faults)])
        return "refused" if (await post(port, path, bad)).status in (400, 404) else "wrong"
    reply = await post(port, path, body)
    return "right" if reply.status == 200 and text_of(reply) == want else "wrong"


def text_of(reply: Reply) -> str:
    def text(value: Any) -> str:
        match value:
            case {"choices": [{"message": {"content": str(t)}} | {"delta": {"content": str(t)}}]}:
                return t
            case {"choices": [{"text": str(t)}]} | {"delta": {"text": str(t)}}:
                return t
            case {"type": "response.output_text.delta", "delta": str(t)}:
                return t
            case {"content": [{"text": str(t)}]} | {"output": [{"content": [{"text": str(t)}]}]}:
                return t
        return ""

    return "".join(map(text, reply.objects))


def main() -> None:
    rows = {row.__name__: row for row in (one, many, edit, soak)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("row", choices=rows)
    parser.add_argument("model", nargs="?", type=Path)
    parser.add_argument("--llama-cpp", type=Path, help="the folder of llama.cpp's programs")
    parser.add_argument("--llama-flags", nargs="+", default=["-fa on", "-fa off"])
    parser.add_argument("--clients", nargs="+", type=int, default=[8, 16])
    parser.add_argument("--waves", type=int, default=1, help="requests from each client")
    parser.add_argument("--rounds", type=int, default=3, help="requests of the one client")
    parser.add_argument("--prompt", type=int, default=256)
    parser.add_argument("--new", type=int, default=128)
    parser.add_argument("--history", type=int, default=4000)
    parser.add_argument("--quant", help="for `edit`, to quantise a folder's model while loading")
    parser.add_argument("--requests", type=int, default=10_000)
    args = parser.parse_args()
    if args.model is None and args.row != "soak":
        parser.error(f"{args.row} needs a model")
    rows[args.row](args)


if __name__ == "__main__":
    main()
