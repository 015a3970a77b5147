"""Size, fidelity and speed of each quantisation, beside llama.cpp's, in one run.

Each model is a checkpoint folder, with FOLDER-bf16.gguf, FOLDER-Q8_0.gguf and FOLDER-Q4_0.gguf
beside it. docs/performance.md gives the method.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from compare import MEASURES, ceiling, time_boostr
from peers import settings

import boostr
from boostr.data.encoding import encode_text
from boostr.evaluation import fidelity, speed
from boostr.evaluation.report import default_threads, machine_report
from boostr.labels import IGNORED_LABEL
from boostr.models import Decoder

PEERS = {"fp8": "bf16", "int8": "Q8_0", "int4": "Q4_0", "int4 calibrated": "Q4_0"}
WINDOW, WINDOWS = 512, 12
Rows = dict[str, dict[str, Any]]  # by format


def checkpoints(folder: Path, args: Any, scratch: Path) -> dict[str, Path]:
    """Written by the command, as a user would. One already in `scratch` is used again."""
    made = {"bf16": folder}
    for name in PEERS:
        calibrated = name.endswith("calibrated")
        if calibrated and not args.text:
            continue
        made[name] = scratch / f"{folder.name}-{name.replace(' ', '-')}"
        if not made[name].exists():
            command = [sys.executable, "-m", "boostr", "quantize", "--model", str(folder)]
            command += ["--quant", name.split()[0], "--output", str(made[name]), "--device", "cpu"]
            start = time.perf_counter()
            subprocess.run(
                command + ["--no-calibration"] * (not calibrated), check=True, stdout=sys.stderr
            )
            print(
                f"{folder.name}: {name} took {time.perf_counter() - start:.0f} s", file=sys.stderr
            )
    return made


def our_fidelity(rows: Rows, folder: Path, models: dict[str, Decoder], text: Path) -> None:
    """On the tokens that llama-perplexity scores: those past the middle of each window."""
    exact = boostr.load(folder, dtype="float32")
    ids = encode_text(exact.tokenizer, text.read_text(encoding="utf-8"), start=True)
    parts = [ids[start : start + WINDOW] for start in range(0, WINDOWS * WINDOW, WINDOW)]
    skipped = WINDOW // 2 + 1
    windows = [(part, [IGNORED_LABEL] * skipped + part[skipped:]) for part in parts]
    for name, model in models.items():
        found = fidelity.compare(model, exact, windows)
        rows[name] |= {"kl": found.kl_divergence, "agreement": found.top_token_agreement}


def llama_perplexity(gguf: Path, logits: Path, args: Any, *flags: str) -> str:
    """Write the file's logits or, with --kl-divergence, compare with them. Return the report."""
    command = [args.llama_cpp / "llama-perplexity", "-m", gguf, "-f", args.text, *flags]
    command += ["-c", WINDOW, "--chunks", WINDOWS, "-t", args.threads]
    command += ["--kl-divergence-base", logits]
    done = subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True)
    return done.stdout + done.stderr


def their_divergence(gguf: Path, logits: Path, args: Any) -> dict[str, float]:
    printed = llama_perplexity(gguf, logits, args, "--kl-divergence")
    mean, error = re.findall(r"Mean\s+KLD:\s+([\d.]+)\s+\S+\s+([\d.]+)", printed)[0]
    agreement = float(re.findall(r"Same top p:\s+([\d.]+)", printed)[0]) / 100
    return {"kl": float(mean), "kl error": float(error), "agreement": agreement}


def their_fidelity(rows: Rows, ggufs: dict[str, Path], base: Path, args: Any) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        llama_perplexity(base, logits := Path(scratch) / "logits", args)
        for name, gguf in ggufs.items():
            rows[name] |= their_divergence(gguf, logits, args)


def speeds(rows: Rows, models: dict[str, Decoder], ggufs: dict[str, Path], args: Any) -> None:
    for key in "prefill", "decode":
        measure, ceilings = MEASURES[key], []
        for _ in range(args.rounds):
            ceilings.append(speed.Ceilings.measure(torch.device("cpu")))
            found = [(name, time_boostr(model, measure)) for name, model in models.items()]
            for name, gguf in ggufs.items():
                found += [(name, one.time(gguf, measure)) for one in settings(args.llama_cpp)]
            for name, rate in found:
                rows[name][key] = max(rows[name].get(key, 0), rate)
        for name, model in models.items():
            highest = max(ceiling(one, model, measure) for one in ceilings)
            rows[name][f"{key} share"] = rows[name][key] / highest


def measured(folder: Path, args: Any, scratch: Path) -> Rows:
    def gguf(name: str) -> Path:
        return folder.with_name(f"{folder.name}-{name}.gguf")

    folders = checkpoints(folder, args, scratch)
    models = {name: boostr.load(path, dtype="bfloat16") for name, path in folders.items()}
    ggufs = {name: gguf(name) for name in ("Q8_0", "Q4_0") if args.llama_cpp}
    files = {name: path / "model.safetensors" for name, path in folders.items()} | ggufs
    rows: Rows = {name: {"megabytes": path.stat().st_size / 1e6} for name, path in files.items()}
    if args.text:
        our_fidelity(rows, folder, models, args.text)
        if ggufs:
            their_fidelity(rows, ggufs, gguf("bf16"), args)
    speeds(rows, models, ggufs, args)
    return rows


def table(found: dict[str, Rows]) -> str:
    """In brackets are the ratio to the peer, and the share of the ceiling."""
    lines = ["| Model | Format | MB | KL divergence | Same top token | Decode | Prefill |"]
    lines.append("|---|---|--:|--:|--:|--:|--:|")
    forms = {"megabytes": ".1f", "kl": ".3g", "agreement": ".1%", "decode": ".0f", "prefill": ".0f"}
    for model, rows in found.items():
        for name, row in rows.items():
            peer, cells = rows.get(PEERS.get(name, ""), {}), [model, name]
            for key, form in forms.items():
                notes = (
                    [f"{row[key] / peer[key]:.2f}x"] if key in peer and key != "agreement" else []
                )
                notes += [f"{row[f'{key} share']:.0%}"] if f"{key} share" in row else []
                cells.append(
                    format(row[key], form) + f" ({', '.join(notes)})" * bool(notes)
                    if key in row
                    else ""
                )
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--llama-cpp", type=Path, metavar="BIN", help="its folder of programs")
    parser.add_argument("--text", type=Path, help="to measure fidelity on; else only speed")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="for the checkpoints")
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also write the figures here, for plot.py")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    with tempfile.TemporaryDirectory() as scratch:
        found = {f.name: measured(f, args, args.keep or Path(scratch)) for f in args.models}
    machine = machine_report()
    print("{processor}, {instruction_set}, {threads} threads\n".format(**machine))
    print(table(found))
    if args.json:
        args.json.write_text(json.dumps({"machine": machine, "formats": found}, indent=1))


if __name__ == "__main__":
    main()
