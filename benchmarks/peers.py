"""Runs the benchmark programs of llama.cpp and of its fork, ik_llama.cpp."""

import itertools
import re
import subprocess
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
    """One way to run a peer. Only the fork has a choice of repacking the weights."""

    programs: Path
    flash: bool
    repack: bool | None = None

    def time(self, gguf: Path, measure: Measure) -> float:
        """Return the tokens a second."""
        is_fork, threads = self.repack is not None, torch.get_num_threads()
        if measure.batch > 1:
            flags = f"-npp {measure.prompt} -ntg {measure.new} -npl {measure.batch} -tb {threads}"
            flags += f" -c 2048 -fa {'on' if self.flash else 'off'}" + " -rtr" * bool(self.repack)
            [*_, row] = re.findall(r"^\|\s*\d.*", self._run("batched-bench", gguf, flags), re.M)
            return float(row.split("|")[8])  # the column S_TG
        flags = f"-p {measure.prompt} -n {measure.new}"
        if measure.prompt and measure.new:
            deep = f"-n 0 -gp {measure.prompt},{measure.new}"
            flags = f"-p 0 {deep}" if is_fork else f"-p 0 -n {measure.new} -d {measure.prompt}"
        flags += (
            f" -fa {int(self.flash)} -r 1 -o json" + f" -rtr {int(bool(self.repack))}" * is_fork
        )
        if measure.prompt > 512 and not is_fork:  # its warm-up would read the whole prompt
            flags += " --no-warmup"
        printed = self._run("bench", gguf, flags)
        return float(re.findall(r'"avg_ts": ([\d.]+)', printed)[-1])

    def _run(self, program: str, gguf: Path, flags: str) -> str:
        command = [self.programs / f"llama-{program}", "-m", gguf, "-t", torch.get_num_threads()]
        words = [*map(str, command), *flags.split()]
        done = subprocess.run(words, check=True, capture_output=True, text=True, errors="replace")
        return done.stdout + done.stderr


def settings(programs: Path, *, fork: bool = False) -> list[Setting]:
    choices = itertools.product((False, True), (False, True) if fork else (None,))
    return [Setting(programs, *choice) for choice in choices]
