"""The KL divergence of `boostr quantize`'s GGUF files, beside that of llama-quantize's.

Both tools calibrate on the same text, and llama-perplexity measures both files. The model is a
checkpoint folder, with llama.cpp's own FOLDER-bf16.gguf beside it. docs/quantization.md has the
results.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from quantization import WINDOW, llama_perplexity, their_divergence

import boostr
from boostr.data.encoding import encode_text
from boostr.evaluation.report import default_threads, machine_report
from boostr.quant.calibration import documents_of


def made(path: Path, make: Callable[[Path], object]) -> Path:
    """Make a file unless an earlier run has, and note the processor time that this took."""
    if not path.exists():
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        make(partial_file := path.with_name(f"partial-{path.name}"))
        partial_file.rename(path)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        print(f"{path.name}: {seconds:.0f} CPU seconds in other programs", file=sys.stderr)
    return path


def run(*command: object) -> None:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-2000:]}")


def write_calibration(args: Any, path: Path) -> None:
    """Cut the text to the tokens that both tools will use. By default, the model writes it."""
    model = boostr.load(args.model, device="cpu")
    with torch.no_grad():
        rows = documents_of(model, args.calibration or True, None, args.tokens + 2 * WINDOW)
    text = "".join(model.tokenizer.decode(row, skip_special_tokens=True) for row in rows or ())
    ids = encode_text(model.tokenizer, text, start=False)
    # The few tokens to spare keep llama-imatrix from dropping its last window.
    path.write_text(model.tokenizer.decode(ids[: args.tokens + 8]), encoding="utf-8")


def measured(args: Any, scratch: Path) -> list[dict[str, Any]]:
    floats, stem = Path(f"{args.model}-bf16.gguf"), f"{scratch / args.model.name}"
    text = made(Path(f"{stem}-calibration.txt"), partial(write_calibration, args))

    def importance(path: Path) -> None:
        flags = "-c", WINDOW, "-t", args.threads, "--process-output", "--no-ppl"
        run(args.llama_cpp / "llama-imatrix", "-m", floats, "-f", text, "-o", path, *flags)

    def theirs(quant: str, path: Path) -> None:
        flags = "--imatrix", made(Path(f"{stem}-imatrix.gguf"), importance)
        run(args.llama_cpp / "llama-quantize", *flags, floats, path, quant, args.threads)

    def ours(quant: str, path: Path) -> None:
        flags = "--calibration", text, "--calibration-tokens", args.tokens, "--device", "cpu"
        command = sys.executable, "-m", "boostr", "quantize", "--threads", args.threads
        run(*command, "--model", args.model, "--quant", quant, "--output", path, *flags)

    def measure(file: Path, path: Path) -> None:
        logits = made(Path(f"{stem}.logits"), lambda path: llama_perplexity(floats, path, args))
        path.write_text(json.dumps(their_divergence(file, logits, args)))

    rows = []
    for quant in args.quant:
        for tool, write in ("llama-quantize", theirs), ("boostr", ours):
            file = made(Path(f"{stem}-{quant}-{tool}.gguf"), partial(write, quant))
            found = json.loads(made(file.with_suffix(".json"), partial(measure, file)).read_text())
            rows.append({"quant": quant, "tool": tool, "size": file.stat().st_size / 1e6, **found})
    return rows


def table(rows: list[dict[str, Any]]) -> str:
    lines = ["| Mix | Tool | MB | KL divergence | Same top token |", "|---|---|--:|--:|--:|"]
    for number, row in enumerate(rows):
        ratio = f" ({row['kl'] / rows[number - 1]['kl']:.2f}x)" * (number % 2)
        divergence = f"{row['kl']:.4f} +- {row['kl error']:.4f}{ratio}"
        cells = row["quant"], row["tool"], f"{row['size']:.1f}", divergence
        lines.append(f"| {' | '.join(cells)} | {row['agreement']:.1%} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--llama-cpp", type=Path, required=True, metavar="BIN")
    parser.add_argument("--text", type=Path, required=True, help="to measure on")
    parser.add_argument("--quant", nargs="+", default=["Q4_K_M"])
    parser.add_argument("--calibration", type=Path, help="a text other than the model's own")
    parser.add_argument("--tokens", type=int, default=8192, help="to calibrate on")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="for files, which are reused")
    parser.add_argument("--threads", type=int, default=default_threads())
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    with tempfile.TemporaryDirectory() as scratch:
        (args.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        rows = measured(args, args.keep or Path(scratch))
    print("{processor}, {instruction_set}, {threads} threads\n".format(**machine_report()))
    print(table(rows))


if __name__ == "__main__":
    main()
