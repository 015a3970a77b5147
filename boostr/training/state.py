"""All that a run needs to go on as if it had never stopped.

The order of the data and every random draw follow from the seed and the step, and are not stored.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from boostr.checkpoint.bases import users_buffers
from boostr.checkpoint.json_file import read_object, write_object
from boostr.checkpoint.matching import FLOATS
from boostr.checkpoint.safetensors_file import list_safetensors, write_safetensors
from boostr.checkpoint.stored import damaged
from boostr.errors import CheckpointError
from boostr.lora.surgery import adapt, adaptable_layers, adapted_layers, peft_refuses
from boostr.models import Decoder
from boostr.models.reader import Reader, reading
from boostr.training.optimizer import Optimizer
from boostr.training.options import PRECISIONS
from boostr.training.weights import Weights

STATE, STATE_TENSORS = "training_state.json", "training_state.safetensors"
VERSION = 1
_LATEST = 2**35  # Unix seconds, in the year 3058


@dataclass(frozen=True)
class Plan:
    """What a run settles at its start, and a resumed one takes over unless it is told otherwise."""

    steps: int
    precision: str
    started: int  # in Unix seconds; a chat template that writes the date must write the same again

    @classmethod
    def read(cls, folder: Path) -> "Plan":
        keys = Reader(read_object(folder / STATE))
        with _resuming(folder), reading(STATE):
            if keys.size("version") > VERSION:
                raise CheckpointError("it is from a later version of boostr; upgrade it")
            if (started := keys.number("started")) >= _LATEST:
                raise keys.refuse("started", "a time, in Unix seconds")
            precision = keys.choice("precision", "", PRECISIONS)
            return cls(keys.size("steps"), precision, int(started))


@dataclass
class State:
    weights: Weights
    optimizer: Optimizer
    plan: Plan
    settings: dict[str, Any]  # those on which the losses depend
    losses: list[float] = field(default_factory=list)  # one for each step so far
    eval_losses: dict[int, float] = field(default_factory=dict)  # by the steps before each

    def tensors(self, keep: bool) -> dict[str, Tensor]:
        """Every rank must call this, but only the one that writes need `keep` them."""
        tensors = {}
        for key, name, part in self._parts():
            whole = self.weights.gathered(name, part)
            if keep:
                tensors[key] = whole
        tensors |= self._buffers()
        wide: dict[str, Any] = {"dtype": torch.float64, "device": "cpu"}
        tensors["losses"] = torch.tensor(self.losses, **wide)
        tensors["eval_losses"] = torch.tensor(list(self.eval_losses.items()), **wide).view(-1, 2)
        return tensors

    def write(self, folder: Path, tensors: dict[str, Tensor] | None) -> None:
        """Before the first step there is no need of `tensors`."""
        if tensors is not None:
            write_safetensors(folder / STATE_TENSORS, tensors)
        counts = "updates", "loss_scale", "growth_tracker"
        values = {name: getattr(self.optimizer, name) for name in counts}
        values |= {"version": VERSION, "step": len(self.losses), "settings": self.settings}
        write_object(folder / STATE, values | asdict(self.plan))

    def read(self, folder: Path, shapes: dict[str, torch.Size]) -> None:
        """`shapes` are those of the whole parameters. The weights change only if all of it fits."""
        values = read_object(folder / STATE)
        with _resuming(folder):
            with reading(STATE):
                step = self._read_counts(Reader(values))
            if not step:
                return
            stored = list_safetensors(folder / STATE_TENSORS)
            expected = {key: tuple(shapes[name]) for key, name, _ in self._parts()}
            evaluations = stored["eval_losses"].count // 2 if "eval_losses" in stored else 0
            expected |= {"losses": (step,), "eval_losses": (evaluations, 2)}
            buffers = {key: buffer for key, buffer in self._buffers().items() if key in stored}
            expected |= {key: tuple(buffer.shape) for key, buffer in buffers.items()}
            for key in sorted(expected.keys() | stored.keys()):
                if key not in stored or stored[key].shape != expected.get(key):
                    raise CheckpointError(
                        f"{STATE_TENSORS} and this model differ in {key}; give the same model, "
                        "with the same parts trainable"
                    )
                if stored[key].dtype not in FLOATS and key not in buffers:
                    raise damaged(stored[key].path, f"{key} is {stored[key].dtype}, and not floats")

            def tensor(key: str, dtype: torch.dtype = torch.float64) -> Tensor:
                stored[key].read_into(held := torch.empty(expected[key], dtype=dtype, device="cpu"))
                return held

            self.losses = tensor("losses").tolist()
            evaluated = tensor("eval_losses").tolist()
            if not all(at.is_integer() and 0 <= at <= step for at, _ in evaluated):
                raise damaged(folder / STATE_TENSORS, "eval_losses has a step that was not taken")
            self.eval_losses = {int(at): loss for at, loss in evaluated}
            for key, name, part in self._parts():
                part.copy_(self.weights.own_part(name, tensor(key, part.dtype)))
            for key, buffer in buffers.items():
                buffer.copy_(tensor(key, buffer.dtype))
        self.weights.refresh()

    def _read_counts(self, keys: Reader) -> int:
        if not isinstance(earlier := keys.values.get("settings"), dict):
            raise keys.refuse("settings", "an object")
        for name, value in self.settings.items():
            if earlier.get(name, value) != value:
                raise CheckpointError(
                    f"that run's {name} was {earlier[name]!s:.200}, and this one's is {value}. "
                    "Make them the same, or start a new run from that folder's weights"
                )
        step = keys.size("step", least=0)
        for name in "updates", "growth_tracker":
            if (count := keys.size(name, least=0)) > step:
                raise keys.refuse(name, f"at most the {step} steps that were taken")
            setattr(self.optimizer, name, count)
        self.optimizer.loss_scale = keys.number("loss_scale", positive=True)
        return step

    def _buffers(self) -> dict[str, Tensor]:
        """Those of a user's layers, by their keys in the file."""
        return {f"buffer/{n}": buffer for n, buffer in users_buffers(self.weights.model).items()}

    def _parts(self) -> list[tuple[str, str, Tensor]]:
        """Each one's key in the file, its parameter's name, and this rank's part."""
        kinds = {
            "weight": self.weights.masters,
            "exp_avg": self.optimizer.means,
            "exp_avg_sq": self.optimizer.squares,
        }
        return [(f"{kind}/{n}", n, t) for kind, parts in kinds.items() for n, t in parts.items()]


def restore_targets(model: Decoder, folder: Path) -> None:
    """Adapts the layers that peft refuses, if the run did. In 0.1.0 they were default targets."""
    adapted = adapted_layers(model)
    if adapted and model.config.peft_refuses and (folder / STATE_TENSORS).is_file():
        like = next(iter(adapted.values()))
        with _resuming(folder):
            stored = list_safetensors(folder / STATE_TENSORS)
        for path in adaptable_layers(model):
            was_trained = f"weight/{path}.lora_A" in stored
            if was_trained and peft_refuses(model, path) and path not in adapted:
                adapt(model, path, like.rank, like.scale, like.dropout)


@contextmanager
def _resuming(folder: Path) -> Iterator[None]:
    try:
        yield
    except (CheckpointError, OSError) as error:
        raise CheckpointError(f"cannot resume from {folder}: {error}") from None
