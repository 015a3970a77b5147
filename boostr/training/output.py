"""The folder that a run writes: the model or its adapter, the training state, and the metrics."""

import json
import math
import warnings
from pathlib import Path
from typing import Any

from torch import Tensor

from boostr.checkpoint import saving
from boostr.checkpoint.atomic import finish_replacing
from boostr.checkpoint.bases import Base
from boostr.checkpoint.loading import Location
from boostr.checkpoint.savable import check_finite, check_fit
from boostr.errors import CheckpointError
from boostr.lora.surgery import adapted_layers
from boostr.models import Decoder
from boostr.training.state import STATE, State

METRICS = "metrics.jsonl"


class Output:
    """Only the rank that `writes` touches it. Nothing is changed before `begin`."""

    def __init__(self, path: Location, model: Decoder, writes: bool) -> None:
        self.folder = saving.folder_at(path).absolute()
        self._model, self._writes = model, writes
        self._is_adapter = bool(adapted_layers(model))
        self._base: Base | None = None
        # An earlier run stays whole until this one's first save, so the metrics wait here.
        self._held: list[bytes] | None = None

    def check(self, resume: bool, overwrite: bool) -> bool:
        """Refuses a model or a folder that cannot be written. True if there is a run to resume."""
        folder, origin = self.folder, self._model.metadata.origin
        check_fit(self._model)
        check_finite(self._model)
        if self._is_adapter and origin and Path(origin.name).resolve() == folder.resolve():
            raise CheckpointError(f"{folder} is the adapter's own base; choose another output")
        try:
            finish_replacing(folder)
            names = {p.name for p in folder.iterdir()} if folder.exists() else set()
        except OSError as error:
            raise CheckpointError(f"cannot use {folder} as the output: {error.strerror}") from error
        names = {name for name in names if not name.startswith(".")}
        if self._writes:
            saving.check_writable(folder)
        if resume and STATE in names:
            return True
        if resume and names:
            raise CheckpointError(f"cannot resume from {folder}: it has no {STATE}")
        if resume:  # a job that may be restarted asks this from the first
            warnings.warn(f"there is no run in {folder} to resume, so one starts", stacklevel=2)
        if names and not overwrite:
            raise CheckpointError(
                f"{folder} is not empty. Choose another output, resume the run in it (--resume), "
                "or replace it (--overwrite)"
            )
        self._held = [] if names else None
        return False

    def find_base(self) -> None:
        if self._writes and self._is_adapter:
            self._base = saving.base_for(self._model, self.folder)

    def begin(self, state: State) -> None:
        """Keeps the metrics of the steps that are done."""
        if not self._writes or self._held is not None:
            return
        done = len(state.losses)
        with saving.writing(self.folder, set()) as staging:
            kept = [line for line in self._metrics() if _step(line) <= done] if done else []
            (staging / METRICS).write_bytes(b"".join(kept))
            if not done:
                state.write(staging, None)

    def log(self, metrics: dict[str, Any]) -> None:
        strict = {key: None if _is_not_finite(value) else value for key, value in metrics.items()}
        line = json.dumps(strict).encode() + b"\n"
        if self._held is not None:
            self._held.append(line)
        elif self._writes:
            try:
                with (self.folder / METRICS).open("ab") as file:
                    file.write(line)
            except OSError as error:
                raise CheckpointError(f"cannot write to {self.folder}: {error}") from error

    def save(self, state: State, tensors: dict[str, Tensor]) -> None:
        """While the model has its trained weights. `tensors` are the state's."""
        model, folder = self._model, self.folder
        if self._writes:
            earlier = saving.earlier_files(folder, model) | saving.earlier_adapter(
                folder, model, self._base, texts=True
            )
            with saving.writing(folder, earlier) as staging:
                if self._is_adapter:
                    saving.write_with_base(model, staging, folder, self._base)
                    saving.write_text_settings(model, staging)
                else:
                    saving.write_checkpoint(model, staging, folder)
                state.write(staging, tensors)
                if self._held is not None:
                    (staging / METRICS).write_bytes(b"".join(self._held))
        self._held = None

    def _metrics(self) -> list[bytes]:
        path = self.folder / METRICS
        return path.read_bytes().splitlines(keepends=True) if path.is_file() else []


def _step(line: bytes) -> float:
    try:
        return float(json.loads(line)["step"]) if line.endswith(b"\n") else math.inf
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):  # cut or damaged
        return math.inf


def _is_not_finite(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)
