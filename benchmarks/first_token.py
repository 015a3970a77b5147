"""Times boostr and llama.cpp from the command to the first token, on one GGUF file that is cached.

boostr runs `boostr generate` on a chat message, until the token is printed. llama.cpp runs
`llama-bench` on as many token ids, once and with no warm-up, until the result is printed. That
spares it the template, the tokenising and the sampling, and sizes its cache to the prompt. It gets
the best of its settings for repacking and flash attention. The programs take turns, and each figure
is the best of its rounds. Linux only.
"""

import argparse
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import boostr
from boostr.data.template import ChatTemplate
from boostr.evaluation.report import default_threads, processor_name

PAUSE = 3  # seconds, so that no program gets the pages that the one before has just freed


def message_of(file: Path, tokens: int) -> str:
    """Return a message that makes a prompt of exactly `tokens`, once it is in the template."""
    tokenizer, text = boostr.load(file, device="meta").tokenizer, "Count these:"
    template = ChatTemplate(tokenizer, {}) if tokenizer.chat_template else None
    for word in itertools.cycle(("one", "two", "three", "four")):
        message = {"role": "user", "content": text}
        if len(template.prompt_ids([message]) if template else tokenizer.encode(text)) >= tokens:
            break
        text += f" {word}"
    return text


def time_command(command: list[str], environment: dict[str, str]) -> tuple[float, str]:
    """Return the seconds until the first byte of standard output, and all of standard error."""
    time.sleep(PAUSE)
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, env=environment) as run:
            assert run.stdout is not None
            run.stdout.read(1)
            seconds = time.perf_counter() - start
            run.stdout.read()
        log.seek(0)
        if run.returncode:
            sys.exit(f"{command[0]} failed: {log.read()}")
        return seconds, log.read()


def loading_memory(file: Path) -> dict[str, int]:
    """Return the bytes of the weights, and the peak growth of resident memory while they load."""

    def resident(key: str) -> int:
        return 1024 * int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    import boostr.checkpoint.gguf.reading  # so that the modules are not counted

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    model = boostr.load(file)
    peak = resident("VmHWM") - before
    tensors = {t.data_ptr(): t.nbytes for t in (*model.parameters(), *model.buffers())}
    return {"file": file.stat().st_size, "weights": sum(tensors.values()), "peak": peak}


def commands(args: argparse.Namespace) -> dict[str, list[str]]:
    ours = f"-m boostr generate --device cpu --max-new-tokens 1 --threads {args.threads} --model"
    message = message_of(args.file, args.tokens)
    found = {"boostr": [sys.executable, *ours.split(), str(args.file), message]}
    for repack, attention in itertools.product((1, 0), (1, 0)) if args.llama_cpp else ():
        setting = f"--repack {repack} -fa {attention}"
        theirs = f"{setting} -p {args.tokens} -n 0 -r 1 --no-warmup -o jsonl -t {args.threads} -m"
        program = str(args.llama_cpp / "llama-bench")
        found[f"llama.cpp {setting}"] = [program, *theirs.split(), str(args.file)]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="a GGUF file")
    parser.add_argument("--llama-cpp", type=Path, help="the folder that holds llama-bench")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", action="store_true", help="print every measurement")
    args = parser.parse_args()

    memory = loading_memory(args.file)  # first, while the heap is fresh; it also caches the file
    contestants = commands(args)
    seconds: dict[str, list[float]] = {name: [] for name in contestants}
    with tempfile.TemporaryDirectory() as bytecode:
        # pip compiles the modules that it installs. For a checkout, an untimed run does that.
        environment = os.environ | {"PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
        if (
            f"{args.tokens} prompt tokens"
            not in time_command(contestants["boostr"], environment)[1]
        ):
            sys.exit(f"cannot make a prompt of exactly {args.tokens} tokens")
        for _, (name, command) in itertools.product(range(args.rounds), contestants.items()):
            seconds[name].append(time_command(command, environment)[0])
    if args.json:
        print(json.dumps({"processor": processor_name(), "seconds": seconds, "bytes": memory}))
        return
    print(f"{args.file.name}, {args.tokens} tokens, {args.threads} threads of {processor_name()}\n")
    print("| | Best, s | Worst, s |\n|---|--:|--:|")
    for name, times in seconds.items():
        print(f"| {name} | {min(times):.2f} | {max(times):.2f} |")
    print(
        f"\nThe file has {memory['file'] / 1e6:,.0f} MB. The weights take "
        f"{memory['weights'] / memory['file']:.3f} times that, and loading peaks at "
        f"{memory['peak'] / memory['file']:.3f} times."
    )


if __name__ == "__main__":
    main()
