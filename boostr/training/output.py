"""The folder that a run writes: the model or its adapter, the training state, and the metrics."""

import json
import math
import warnings
from pathlib import Path
from typing import Any

from torch import Tensor

from boostr.checkpoint import saving
from boostr.checkpoint.adapter_saving import Base, find_base, write_adapter
from boostr.checkpoint.atomic import check_writable, finish_replacing, replacing
from boostr.checkpoint.reshaped import reshaped
from boostr.checkpoint.savable import savable
from boostr.checkpoint.source import Location
from boostr.checkpoint.writing import write_generation_files
from boostr.errors import CheckpointError
from boostr.lora.surgery import adapted_layers
from boostr.models import Decoder
from boostr.training.state import STATE, State

METRICS = "metrics.jsonl"


class Output:
    """Only the rank with `writes=True` changes the folder, and not before `begin` is called."""

    def __init__(self, path: Location, model: Decoder, writes: bool) -> None:
        self.folder = saving.output_folder(path).absolute()
        self._model, self._writes = model, writes
        self._is_adapter = bool(adapted_layers(model))
        self._base: Base | None = None
        # When overwriting, the old run is kept until the first save, so metrics wait here.
        self._pending: list[bytes] | None = None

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
        if self._writes and self._is_adapter:
            self._base = find_base(self._as_saved(), self.folder)

    def begin(self, state: State) -> None:
        """Start the metrics file, dropping any lines for steps after the resumed one."""
        if not self._writes or self._pending is not None:
            return
        done = len(state.losses)
        with replacing(self.folder, set()) as staging:
            path = self.folder / METRICS
            lines = path.read_bytes().splitlines(keepends=True) if done and path.is_file() else []
            (staging / METRICS).write_bytes(b"".join(x for x in lines if _step(x) <= done))
            if not done:
                state.write(staging, None)

    def log(self, metrics: dict[str, Any]) -> None:
        strict = {key: v if v is None or math.isfinite(v) else None for key, v in metrics.items()}
        line = json.dumps(strict).encode() + b"\n"
        if self._pending is not None:
            self._pending.append(line)
        elif self._writes:
            try:
                with (self.folder / METRICS).open("ab") as file:
                    file.write(line)
            except OSError as error:
                raise CheckpointError(f"cannot write to {self.folder}: {error}") from error

    def save(self, state: State, tensors: dict[str, Tensor]) -> None:
        """Atomically save the model and the state, whose gathered `tensors` are given."""
        if self._writes:
            model, folder = self._as_saved(), self.folder
            earlier = saving.old_checkpoint_files(folder, model)
            earlier |= saving.old_adapter_files(folder, model, self._base)
            with replacing(folder, earlier) as staging:
                if self._is_adapter:
                    write_adapter(model, staging, folder, self._base)
                    write_generation_files(model, staging)
                else:
                    saving.write_checkpoint(model, staging, folder)
                state.write(staging, tensors)
                if self._pending is not None:
                    (staging / METRICS).write_bytes(b"".join(self._pending))
        self._pending = None

    def _as_saved(self) -> Decoder:
        return reshaped(self._model, unwrap=self._is_adapter)[0]


def _step(line: bytes) -> float:
    try:
        return float(json.loads(line)["step"]) if line.endswith(b"\n") else math.inf
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):  # a damaged line
        return math.inf
