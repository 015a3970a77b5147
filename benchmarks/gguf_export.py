"""The perplexity of exported GGUF files in llama.cpp, beside that of the models that wrote them.

The model is a checkpoint folder, with llama.cpp's own FOLDER-bf16.gguf, FOLDER-Q8_0.gguf and
FOLDER-Q4_0.gguf beside it. docs/performance.md gives the method.
"""

import argparse
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from quantization import WINDOW, WINDOWS, Rows, their_fidelity

import boostr
from boostr.data.encoding import encode_text
from boostr.evaluation.fidelity import perplexity_of
from boostr.evaluation.report import default_threads, machine_report
from boostr.labels import IGNORED_LABEL
from boostr.models import Decoder

TUNED = "LoRA merged"


def models(args: Any) -> Iterator[tuple[str, Decoder]]:
    def loaded(quant: str | None = None) -> Decoder:
        return boostr.load(args.model, dtype="bfloat16", quant=quant)

    yield "bf16", loaded()
    yield "int8", loaded("int8")
    yield "int4", loaded("int4")
    yield "int4 calibrated", boostr.quantize(loaded(), "int4", calibration=True)
    torch.manual_seed(0)
    tuned = boostr.add_lora(loaded())
    with tempfile.TemporaryDirectory() as output:
        boostr.finetune(tuned, args.train, output, steps=20, batch_size=2, max_length=256, lr=1e-3)
    yield TUNED, tuned  # measured with its adapter apart, and merged by `save`


@torch.no_grad()
def our_perplexity(model: Decoder, text: Path) -> float:
    """As llama-perplexity takes it: past the middle of each window, which starts with any BOS."""
    ids = encode_text(model.tokenizer, text.read_text(encoding="utf-8"), start=True)
    windows = torch.tensor(ids[: WINDOWS * WINDOW]).view(WINDOWS, 1, WINDOW)
    if encode_text(model.tokenizer, "", start=True):
        windows[..., 0] = ids[0]
    labels = windows.clone()
    labels[..., : WINDOW // 2 + 1] = IGNORED_LABEL
    losses = [float(model(w, labels=own).loss) for w, own in zip(windows, labels, strict=True)]
    return perplexity_of(sum(losses) / WINDOWS)


def their_perplexity(path: Path, args: Any) -> float:
    command = [args.llama_cpp / "llama-perplexity", "-m", path, "-f", args.text]
    command += ["-c", WINDOW, "--chunks", WINDOWS, "-t", args.threads]
    done = subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True)
    return float(re.findall(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)[0])


def measured(args: Any, scratch: Path) -> Rows:
    def beside(kind: str) -> Path:
        return Path(f"{args.model}-{kind}.gguf")

    rows: Rows = {}
    files = {}
    for name, model in models(args):
        files[name] = scratch / f"{name.replace(' ', '-')}.gguf"
        boostr.save(model, files[name])
        rows[name] = {"ours": our_perplexity(model, args.text)}
    for kind in "Q8_0", "Q4_0":  # the other way round
        files[name := f"llama.cpp's {kind}"] = beside(kind)
        opened = boostr.load(files[name])
        rows[name] = {"ours": our_perplexity(opened, args.text)}
    for name, path in files.items():
        theirs = their_perplexity(path, args)
        rows[name] |= {"megabytes": path.stat().st_size / 1e6, "theirs": theirs}
        rows[name]["gap"] = theirs / rows[name]["ours"] - 1
    rounded = {name: path for name, path in files.items() if name not in ("bf16", TUNED)}
    their_fidelity(rows, rounded, beside("bf16"), args)
    return rows


def table(rows: Rows) -> str:
    lines = [
        "| File | MB | Perplexity in boostr | In llama.cpp | Gap | KL divergence in llama.cpp |"
    ]
    lines.append("|---|--:|--:|--:|--:|--:|")
    forms = {"megabytes": ".1f", "ours": ".3f", "theirs": ".3f", "gap": "+.2%", "kl": ".3g"}
    for name, row in rows.items():
        cells = (format(row[key], form) if key in row else "" for key, form in forms.items())
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--llama-cpp", type=Path, required=True, metavar="BIN")
    parser.add_argument("--text", type=Path, required=True, help="to measure on")
    parser.add_argument("--train", type=Path, required=True, help="data for the adapter")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="for the files")
    parser.add_argument("--threads", type=int, default=default_threads())
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    with tempfile.TemporaryDirectory() as scratch:
        rows = measured(args, args.keep or Path(scratch))
    print("{processor}, {instruction_set}, {threads} threads\n".format(**machine_report()))
    print(table(rows))


if __name__ == "__main__":
    main()
