"""Runs the benchmark programs of llama.cpp and of its fork, ik_llama.cpp."""

import itertools
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass(frozen=True)
class Measure:
    prompt: int = 0  # tokens read; with `new`, they are only the depth at which it decodes
    new: int = 0
    batch: int = 1


@dataclass(frozen=True)
class Setting:
    """One way to run a peer: with or without flash attention, and repacking the weights or not."""

    programs: Path
    is_fork: bool
    flash: bool
    repack: bool

    def time(self, gguf: Path, measure: Measure) -> float:
        """Return the tokens a second, or 0 if the program fails with this setting."""
        try:
            return (
                self._batched(gguf, measure) if measure.batch > 1 else self._single(gguf, measure)
            )
        except subprocess.CalledProcessError as error:  # the fork aborts on some
            print(error, file=sys.stderr)
            return 0

    def _single(self, gguf: Path, measure: Measure) -> float:
        flags = f"-p {measure.prompt} -n {measure.new}"
        if measure.prompt and measure.new:
            deep = f"-n 0 -gp {measure.prompt},{measure.new}"
            flags = f"-p 0 {deep}" if self.is_fork else f"-p 0 -n {measure.new} -d {measure.prompt}"
        flags += (
            f" -fa {int(self.flash)} {'-rtr' if self.is_fork else '--repack'} {int(self.repack)}"
        )
        if measure.prompt > 512 and not self.is_fork:  # its warm-up would read the whole prompt
            flags += " --no-warmup"
        printed = self._run("bench", gguf, f"{flags} -r 1 -o json")
        return float(re.findall(r'"avg_ts": ([\d.]+)', printed)[-1])

    def _batched(self, gguf: Path, measure: Measure) -> float:
        flags = f"-npp {measure.prompt} -ntg {measure.new} -npl {measure.batch} -c 2048"
        flags += f" -tb {torch.get_num_threads()} -fa {'on' if self.flash else 'off'}"
        flags += " -rtr" * self.repack if self.is_fork else " --no-repack" * (not self.repack)
        *_, row = re.findall(r"^\|\s*\d.*", self._run("batched-bench", gguf, flags), re.M)
        return float(row.split("|")[8])  # the column S_TG

    def _run(self, program: str, gguf: Path, flags: str) -> str:
        command = [self.programs / f"llama-{program}", "-m", gguf, "-t", torch.get_num_threads()]
        words = [*map(str, command), *flags.split()]
        done = subprocess.run(words, check=True, capture_output=True, text=True, errors="replace")
        return done.stdout + done.stderr


def settings(programs: Path, *, fork: bool = False) -> list[Setting]:
    return [Setting(programs, fork, *own) for own in itertools.product((False, True), repeat=2)]
