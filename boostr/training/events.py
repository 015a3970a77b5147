"""Writes a run's metrics as a TensorBoard event file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

FOLDER = "tensorboard"
_SUFFIX = ".boostr"  # tells our files from those of any other writer
# transformers' Trainer uses these tags, so the curves of both share a chart.
_TAGS = {"lr": "train/learning_rate"}


def event_files(output: Path) -> list[Path]:
    return sorted((output / FOLDER).glob(f"events.out.tfevents.*{_SUFFIX}"))


class Events:
    """A new event file in the `output` folder. A background thread writes it."""

    def __init__(self, output: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(output / FOLDER), flush_secs=5, filename_suffix=_SUFFIX)

    def log(self, metrics: Mapping[str, Any]) -> None:
        for name, value in metrics.items():
            if name != "step" and isinstance(value, int | float):
                usual = f"eval/{name[5:]}" if name.startswith("eval_") else f"train/{name}"
                self._writer.add_scalar(_TAGS.get(name, usual), float(value), metrics["step"])

    def close(self) -> None:
        self._writer.close()
