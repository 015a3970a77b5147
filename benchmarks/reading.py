"""Reads a file of each format with each reader, and then one of ten times the rows.

It gives the processor time, the rise in peak resident memory, and the longest time for which Ctrl-C
would have had to wait. Each figure comes from a process of its own. It needs Linux.
"""

import argparse
import csv
import ctypes
import itertools
import json
import multiprocessing
import random
import signal
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

from costs import peak_bytes

import boostr
from boostr.data.prompt_rows import read_prompts
from boostr.evaluation import fidelity
from boostr.models import Decoder
from boostr.quant.calibration import documents_of
from boostr.training.data import Examples
from boostr.training.options import resolve

FORMATS = "rows.jsonl", "array.json", "wrapped.json", "table.csv", "lines.txt", "line.txt"
ROW_BYTES = 1000  # about
SENTENCE = 'When the café closed, she said "no" and walked 12 miles home through the evening rain.'
MODEL = dict(model_type="llama", hidden_size=16, intermediate_size=16, num_attention_heads=1)

model: Decoder  # the forked processes inherit it


def perplexity(path: Path) -> None:
    """With the model's passes left out, which take all the time."""
    with mock.patch.multiple(fidelity, _predictions=lambda *_: [(None, "x")], _loss=lambda *_: 0):
        fidelity.perplexity(model, path.read_text("utf-8"))


READERS: dict[str, Callable[[Path], object]] = {
    "prompts": lambda path: deque(read_prompts(path), maxlen=0),
    "examples": lambda path: Examples(model, path, resolve({"chat": False})).all(),
    "calibration": lambda path: documents_of(model, path, False),
    "perplexity": perplexity,
}


def rows(count: int) -> Iterator[dict[str, str]]:
    draw, words = random.Random(0), SENTENCE.split()
    for _ in range(count):
        yield {name: " ".join(draw.choices(words, k=90)) for name in ("prompt", "completion")}


def write(path: Path, count: int) -> Path:
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerow(["prompt", "completion"])
            csv.writer(file).writerows(row.values() for row in rows(count))
        elif path.suffix == ".txt":
            end = " \n" if path.stem == "lines" else " "
            file.writelines(" ".join(row.values()) + end for row in rows(count))
        elif path.suffix == ".jsonl":
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows(count))
        else:  # on one line, as json.dump writes it
            opening, closing = ("[", "]") if path.stem == "array" else ('{"data": [', "]}")
            for number, row in enumerate(rows(count)):
                file.write((", " if number else opening) + json.dumps(row, ensure_ascii=False))
            file.write(closing)
    return path


def _measure(reader: str, path: Path) -> tuple[float, int, float]:
    READERS[reader](write(path.with_name("warm.txt"), 20))
    ctypes.CDLL(None).malloc_trim(0)  # else the reader would get freed memory for nothing
    Path("/proc/self/clear_refs").write_text("5")  # the peak falls to the present level
    before, times = peak_bytes(), [time.process_time()]
    signal.signal(signal.SIGALRM, lambda *_: times.append(time.process_time()))
    signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)
    READERS[reader](path)
    signal.setitimer(signal.ITIMER_REAL, 0)
    times.append(time.process_time())
    wait = max(later - earlier for earlier, later in itertools.pairwise(times))
    return times[-1] - times[0], peak_bytes() - before, wait


def measure(reader: str, path: Path) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_measure, reader, path).result()


def main() -> None:
    global model
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--megabytes", type=float, default=2, help="of the smaller file")
    parser.add_argument("--readers", nargs="+", choices=READERS, default=READERS)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    args = parser.parse_args()
    tokenizer = boostr.load(args.tokenizer, device="meta").tokenizer
    config = MODEL | dict(num_hidden_layers=1, vocab_size=len(tokenizer))
    model, count = boostr.from_config(config, tokenizer=tokenizer), args.megabytes * 1e6 / ROW_BYTES
    print("| Reader | File | MB | Seconds | Times a tenth's | Peak MB | Longest wait, s |")
    print("|---|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for reader in args.readers:
            for name in args.formats:
                if reader == "perplexity" and not name.endswith(".txt"):
                    continue
                path = Path(folder, name)
                tenth, _, _ = measure(reader, write(path, int(count)))
                seconds, peak, wait = measure(reader, write(path, 10 * int(count)))
                print(
                    f"| {reader} | {name} | {path.stat().st_size / 1e6:.0f} | {seconds:.2f} "
                    f"| {seconds / tenth:.1f} | {peak / 1e6:.1f} | {wait:.2f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
