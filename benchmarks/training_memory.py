"""The peak memory of `finetune` with its default options, beside the peak that it expected.

Each case runs in a fresh process, on Linux. docs/training-memory.md gives the method.
"""

import argparse
import resource
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from costs import in_fresh_process, memory_bytes, peak_bytes

import boostr
from boostr.evaluation.report import machine_report
from boostr.training.fitting import Plan


@dataclass(frozen=True)
class Case:
    """Written as MODEL,lora|full,ROWSxTOKENS, and optionally ,GB to leave free after loading."""

    model: Path
    full: bool
    rows: int
    length: int
    free: float | None

    @classmethod
    def parse(cls, text: str) -> "Case":
        model, kind, shape, *free = text.split(",")
        rows, length = map(int, shape.split("x"))
        is_full = bool(("lora", "full").index(kind))
        return cls(Path(model).expanduser(), is_full, rows, length, *map(float, free or "0"))

    def __str__(self) -> str:
        kind, free = "full" if self.full else "LoRA", f", {self.free} GB free" if self.free else ""
        return f"{self.model.name}, {kind}, {self.rows} x {self.length}{free}"


def measure(case: Case, steps: int) -> list[str]:
    model = boostr.load(case.model)
    model = model if case.full else boostr.add_lora(model)
    generator = torch.Generator().manual_seed(0)
    rows = torch.randint(model.config.vocab_size, (case.rows, case.length), generator=generator)
    if case.free:  # as `ulimit -d` would. Beyond it, an allocation fails
        limit = memory_bytes("VmData") + int(case.free * 1e9)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    cells: list[str] = []
    recomputing = Plan.recomputing

    def note_first_pass(plan: Plan, examples: Any) -> Any:
        if not cells:
            expected = memory_bytes("VmRSS") + plan.peak(examples)
            blocks = f"{plan.recomputed(examples)} of {len(model.layers)}"
            cells.extend([str(len(examples)), blocks, f"{expected / 1e9:.2f}"])
        return recomputing(plan, examples)

    start = time.perf_counter()
    with (
        mock.patch.object(Plan, "recomputing", note_first_pass),
        tempfile.TemporaryDirectory() as output,
    ):
        data = [{"input_ids": row} for row in rows]
        options = dict(steps=steps, max_length=case.length, progress=False)
        boostr.finetune(model, data, output, **options)
    return [*cells, f"{peak_bytes() / 1e9:.2f}", f"{time.perf_counter() - start:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", type=Case.parse, help=Case.__doc__)
    parser.add_argument("--steps", type=int, default=1)
    args = parser.parse_args()
    print("{processor}, {instruction_set}, {threads} threads\n".format(**machine_report()))
    print("| Case | Rows in a pass | Recomputed blocks | Expected GB | Peak GB | Seconds |")
    print("|---|--:|--:|--:|--:|--:|")
    for case in args.cases:
        try:
            cells = in_fresh_process(measure, case, args.steps)
        except MemoryError as error:
            cells = [f"MemoryError: {error}"]
        print(f"| {' | '.join([str(case), *cells])} |", flush=True)


if __name__ == "__main__":
    main()
