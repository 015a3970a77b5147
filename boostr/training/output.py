"""The folder that a run writes: the model or its adapter, the training state, and the metrics."""

import json
import math
import warnings
from pathlib import Path
from typing import Any

from boostr.checkpoint import saving
from boostr.checkpoint.adapters import ADAPTER_FILES, base_of, write_adapter
from boostr.checkpoint.loading import OWN_BASE, Location
from boostr.errors import CheckpointError
from boostr.files.atomic import finish_replacing
from boostr.files.tokenizer import TOKENIZER_FILES
from boostr.lora.surgery import adapted_layers
from boostr.models import Decoder
from boostr.models.origin import Origin
from boostr.training.state import STATE, STATE_TENSORS, State

METRICS = "metrics.jsonl"


class Output:
    """Only the rank that `writes` touches it. Nothing is changed before `begin`."""

    def __init__(self, path: Location, model: Decoder, writes: bool) -> None:
        self.folder = saving.folder_at(path).absolute()
        self._model, self._writes = model, writes
        self._is_adapter = bool(adapted_layers(model))
        self._base = base_of(model) if self._is_adapter else None

    def claim(self, resume: bool, overwrite: bool) -> bool:
        """Refuses a folder that the run may not write to. True if it holds a state to resume."""
        folder, base = self.folder, self._base
        if base is None:
            saving.check_fit(self._model)
        elif Path(base.name).resolve() == folder.resolve():
            raise CheckpointError(f"{folder} is the adapter's own base; choose another output")
        try:
            finish_replacing(folder)
            names = {p.name for p in folder.iterdir()} if folder.exists() else set()
        except OSError as error:
            raise CheckpointError(f"cannot use {folder} as the output: {error.strerror}") from error
        names = {name for name in names if not name.startswith(".")}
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
        return False

    def begin(self, state: State) -> None:
        """Keeps the metrics of the steps that are done. An earlier model stays until a save."""
        if not self._writes:
            return
        done = len(state.losses)
        with saving.writing(self.folder, set() if done else {STATE_TENSORS}) as staging:
            kept = [line for line in self._metrics() if _step(line) <= done] if done else []
            (staging / METRICS).write_bytes(b"".join(kept))
            if not done:
                state.write(staging, None)

    def log(self, metrics: dict[str, Any]) -> None:
        if self._writes:
            strict = {key: None if _is_not_finite(v) else v for key, v in metrics.items()}
            try:
                with (self.folder / METRICS).open("a", encoding="utf-8") as file:
                    file.write(json.dumps(strict) + "\n")
            except OSError as error:
                raise CheckpointError(f"cannot write to {self.folder}: {error}") from error

    def save(self, state: State) -> None:
        tensors, model = state.tensors(keep=self._writes), self._model
        with state.weights.published():
            if self._writes:
                earlier = {*saving.earlier_files(self.folder, model), *ADAPTER_FILES}
                if not self._base or Path(self._base.name) != self.folder / OWN_BASE:
                    earlier.add(OWN_BASE)
                if model._load_tokenizer is not None:
                    earlier.update(TOKENIZER_FILES)
                with saving.writing(self.folder, earlier) as staging:
                    self._write_model(staging)
                    state.write(staging, tensors)

    def _write_model(self, staging: Path) -> None:
        model, base = self._model, self._base
        if not self._is_adapter:
            return saving.write_checkpoint(model, staging)
        if base is None:  # it was made or changed in memory, and the adapter is no use without it
            (staging / OWN_BASE).mkdir()
            saving.write_checkpoint(model, staging / OWN_BASE, merged=False)
        write_adapter(model, staging, base or Origin(str(self.folder / OWN_BASE)))
        saving.write_text_settings(model, staging)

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
