"""The folder that a run writes: the model or its adapter, the training state, and the metrics."""

import json
import math
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from boostr.checkpoint import saving
from boostr.checkpoint.adapter_saving import Base, find_base, write_adapter
from boostr.checkpoint.atomic import check_writable, finish_replacing, replacing
from boostr.checkpoint.reshaped import reshaped
from boostr.checkpoint.savable import savable
from boostr.checkpoint.source import Location
from boostr.checkpoint.teamwork import led
from boostr.checkpoint.tensors import Writable
from boostr.checkpoint.writing import write_generation_files
from boostr.errors import CheckpointError
from boostr.lora.surgery import trains_adapter
from boostr.models import Decoder
from boostr.runtime.team import Team
from boostr.training import events
from boostr.training.gathering import write_gathered
from boostr.training.state import STATE, RunInfo, State

METRICS, HELD_OUT = "metrics.jsonl", "held_out.jsonl"
_SCRATCH = ".boostr-scratch-"


class Output:
    """Only the rank with `writes=True` changes the folder, and not before `begin` is called.

    If the model is split, the ranks that hold the rest of the writer's model have `helps=True`.
    """

    def __init__(self, path: Location, model: Decoder, writes: bool, helps: bool = False) -> None:
        self.folder = saving.output_folder(path).absolute()
        self._model, self._writes, self._takes_part = model, writes, writes or helps
        self._is_adapter = trains_adapter(model)
        self._base: Base | None = None
        # When overwriting, the old run is kept until the first save, so metrics wait here.
        self._pending: list[bytes] | None = None
        self._outdated: set[str] = set()  # files of that old run which this one does not write
        self._old_events: list[Path] = []
        self._events: events.Events | None = None
        self._held_out: bytes | None = None

    def check(self, resume: bool, overwrite: bool) -> bool:
        """Check that the model can be saved here, and return whether there is a run to resume."""
        folder, origin = self.folder, self._model.metadata.origin
        savable(self._model, as_adapter=self._is_adapter)
        if self._is_adapter and origin and Path(origin.name).resolve() == folder.resolve():
            raise CheckpointError(f"{folder} is the adapter's own base; choose another output")
        try:
            finish_replacing(folder)
            names = {p.name for p in folder.iterdir()} if folder.exists() else set()
        except OSError as error:
            raise CheckpointError(f"cannot use {folder} as the output: {error.strerror}") from error
        names = {name for name in names if not name.startswith(".")}
        if self._writes:
            check_writable(folder)
            for path in folder.glob(f"{_SCRATCH}*"):  # left by a run that was killed
                path.unlink()
        if resume and STATE in names:
            return True
        if resume and names:
            raise CheckpointError(f"cannot resume from {folder}: it has no {STATE}")
        if resume:  # a job that may be restarted passes resume=True from its first attempt
            warnings.warn(f"there is no run in {folder} to resume; starting one", stacklevel=2)
        if names and not overwrite:
            raise CheckpointError(
                f"{folder} is not empty. Choose another output, resume the run in it (--resume), "
                "or replace it (--overwrite)"
            )
        self._pending = [] if names else None
        return False

    def find_base(self) -> None:
        if self._takes_part and self._is_adapter:
            self._base = find_base(self._as_saved(), self.folder)

    def hold_out(self, jsonl: bytes | None, inputs: list[Any]) -> None:
        """Take the held-out rows to write, if any. No file among `inputs` is ever replaced."""
        path = self.folder / HELD_OUT
        if path.exists() and any(_names_file(data, path) for data in inputs):
            if jsonl:
                raise CheckpointError(f"eval_fraction would replace {path}; choose another output")
        elif not jsonl and self._pending is not None:
            with suppress(CheckpointError):  # without an earlier split, the file is the user's own
                if RunInfo.read(self.folder).settings.get("eval_fraction"):
                    self._outdated.add(HELD_OUT)
        self._held_out = jsonl

    def scratch_file(self, rank: int) -> Path | None:
        """Return a hidden file for this rank's own use, or None if it cannot write here."""
        return self.folder / f"{_SCRATCH}{rank}" if os.access(self.folder, os.W_OK) else None

    def begin(self, state: State, tensorboard: bool) -> None:
        """Start the metrics, dropping those of any steps after the resumed one."""
        if not self._writes:
            return
        lines: list[bytes] = []
        if self._pending is None:
            with replacing(self.folder, set()) as staging:
                if state.losses and (path := self.folder / METRICS).is_file():
                    lines = [x for x in path.read_bytes().splitlines(True) if _is_saved(x, state)]
                self._write_records(staging, lines)
                if not state.losses:
                    state.write(staging, None)
        self._old_events = events.event_files(self.folder)
        if tensorboard:
            with self._writing():
                self._events = events.Events(self.folder)
                for line in lines:  # a new file, so that no step is in it twice
                    self._events.log(json.loads(line))
            if self._pending is None:
                self._delete_old_events()

    def log(self, metrics: dict[str, Any]) -> None:
        strict = {key: v if v is None or math.isfinite(v) else None for key, v in metrics.items()}
        line = json.dumps(strict).encode() + b"\n"
        with self._writing():
            if self._pending is not None:
                self._pending.append(line)
            elif self._writes:
                with (self.folder / METRICS).open("ab") as file:
                    file.write(line)
            if self._events:
                self._events.log(strict)

    def close(self) -> None:
        if self._events:
            with self._writing():
                self._events.close()

    def save(self, state: State, tensors: Mapping[str, Writable], team: Team) -> None:
        """Atomically save the model and the state, whose `tensors` are given.

        The `team` is the ranks that hold parts of them. An error is raised on all of those.
        """
        staging = self.folder  # only the writer has a real one
        with ExitStack() as commit, self._writing("save"):
            with team.all_or_none("starting a save"):
                if self._writes:
                    staging = commit.enter_context(replacing(self.folder, self._replaced()))
            with team.all_or_none("saving the model"):
                if self._takes_part:
                    self._write_model(staging)
            if self._writes or team.size > 1:
                write_gathered(team, tensors, partial(state.write, staging))
            with team.all_or_none("ending a save"), commit.pop_all():
                if self._writes and self._pending is not None:
                    self._write_records(staging, self._pending)
        if self._writes and self._pending is not None:
            self._delete_old_events()
        self._pending = None

    def _replaced(self) -> set[str]:
        model, folder = self._as_saved(), self.folder
        earlier = saving.old_checkpoint_files(folder, model)
        return earlier | saving.old_adapter_files(folder, model, self._base) | self._outdated

    def _write_model(self, staging: Path) -> None:
        with led(model := self._as_saved()) as leads:
            if leads and self._is_adapter:
                write_adapter(model, staging, self.folder, self._base)
                write_generation_files(model, staging)
            elif leads:
                saving.write_checkpoint(model, staging, self.folder)

    def _write_records(self, staging: Path, metrics: list[bytes]) -> None:
        (staging / METRICS).write_bytes(b"".join(metrics))
        if self._held_out:
            (staging / HELD_OUT).write_bytes(self._held_out)

    def _delete_old_events(self) -> None:
        with self._writing():
            for path in self._old_events:
                path.unlink(missing_ok=True)

    @contextmanager
    def _writing(self, action: str = "write") -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CheckpointError(f"cannot {action} to {self.folder}: {error}") from error

    def _as_saved(self) -> Decoder:
        return reshaped(self._model, unwrap=self._is_adapter)[0]


def _is_saved(line: bytes, state: State) -> bool:
    """Return whether a line of metrics is from a step or an evaluation that `state` has."""
    try:
        step = (metrics := json.loads(line))["step"]
        is_known = step in state.eval_losses if "eval_loss" in metrics else True
        return line.endswith(b"\n") and type(step) is int and is_known and step <= len(state.losses)
    except (ValueError, KeyError, TypeError, RecursionError):  # a damaged line
        return False


def _names_file(data: Any, path: Path) -> bool:
    """Return whether `data` names this file, alone or in a list."""
    for item in data if isinstance(data, list | tuple | set) else [data]:
        with suppress(OSError, ValueError):
            if isinstance(item, str | os.PathLike) and path.samefile(os.path.expanduser(item)):
                return True
    return False
