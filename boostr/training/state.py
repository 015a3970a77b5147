"""The training state: all that a resumed run needs to match an uninterrupted one exactly.

The order of the data and every random draw follow from the seed and the step, and are not stored.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field
from safetensors import SafetensorError, safe_open
from torch import Tensor

from boostr.checkpoint.files import read_json, write_json
from boostr.checkpoint.tensors import LazyTensor, Writable, write_safetensors
from boostr.errors import CheckpointError
from boostr.keywords import Count, Number, Size, validated
from boostr.lora.surgery import adapt, adaptable_layers, adapted_layers, peft_refuses
from boostr.models import Decoder
from boostr.training.best import BestWeights
from boostr.training.optimizer import Optimizer
from boostr.training.options import Precision
from boostr.training.weights import Weights

STATE, STATE_TENSORS = "training_state.json", "training_state.safetensors"
VERSION = 1
_LossScale = Annotated[Number, Field(ge=2.0**-149, lt=2.0**128)]  # within fp32's range
_UNSTATED = {"schedule": "cosine", "eval_fraction": 0.0}  # the settings of a state that lacks them


@dataclass(frozen=True)
class RunInfo:
    """What a run fixes at its start. A resumed run inherits the first three."""

    steps: Size
    precision: Precision
    started: Annotated[Count, Field(lt=2**35)]  # Unix seconds, for templates that write the date
    settings: dict[str, Any]  # everything else that the losses depend on

    @classmethod
    def read(cls, folder: Path) -> "RunInfo":
        with _reading(folder, STATE):
            saved = read_json(folder / STATE)
            if validated("version", saved.get("version"), Size) > VERSION:
                raise ValueError("it is from a later version of boostr; upgrade boostr")
            return cls(*(validated(k, saved.get(k), t) for k, t in cls.__annotations__.items()))


@dataclass
class State:
    weights: Weights
    optimizer: Optimizer
    info: RunInfo
    best: BestWeights | None = None  # with `keep_best`
    losses: list[float] = field(default_factory=list)  # one for each step so far
    eval_losses: dict[int, float] = field(default_factory=dict)  # by the number of steps taken
    # The objective's own tensors. They are whole, and the same on every rank.
    kept: dict[str, Tensor] = field(default_factory=dict)

    @property
    def kept_step(self) -> int:
        """The step whose weights the run would end with now."""
        return len(self.losses) if self.best is None or self.best.step is None else self.best.step

    @property
    def earlier_best(self) -> BestWeights | None:
        """The best weights, unless they are those of the last step."""
        return self.best if self.kept_step < len(self.losses) else None

    def tensors(self, is_spread: bool) -> dict[str, Writable]:
        """Return the whole tensors to save.

        Those that are spread over ranks are lazy: all ranks must read each one at the same time.
        """
        weights = self.weights
        tensors: dict[str, Writable] = {}
        for key, name, shard in self._shards():
            shape = weights.whole_shape(name, weights.trained[name])
            gather = partial(weights.gather, name, shard)
            tensors[key] = _lazy(shape, shard.dtype, gather) if is_spread else shard
        best = self.earlier_best.tensors() if self.earlier_best else {}
        for kind, parts in ("buffer", weights.buffers()), ("best", best):
            for name, part in parts.items():
                gather = partial(weights.gather_share, name, part)
                lazy = _lazy(weights.whole_shape(name, part), part.dtype, gather)
                tensors[f"{kind}/{name}"] = lazy if name in weights.shares else part
        tensors |= {f"objective/{name}": t.cpu() for name, t in self.kept.items()}
        wide: dict[str, Any] = {"dtype": torch.float64, "device": "cpu"}
        tensors["losses"] = torch.tensor(self.losses, **wide)
        tensors["eval_losses"] = torch.tensor(list(self.eval_losses.items()), **wide).view(-1, 2)
        return tensors

    def write(self, folder: Path, tensors: Mapping[str, Writable] | None) -> None:
        """Write the state's files. Before the first step, `tensors` may be None."""
        counts = "updates", "loss_scale", "growth_tracker"
        values = {name: getattr(self.optimizer, name) for name in counts} | asdict(self.info)
        values |= {"version": VERSION, "step": len(self.losses), "kept_step": self.kept_step}
        write_json(folder / STATE, values)
        if tensors is not None:
            write_safetensors(folder / STATE_TENSORS, tensors)

    def read(self, folder: Path, also_allowed: dict[str, Any]) -> None:
        """Restore the state from `folder`. The weights change only after all checks have passed.

        A saved setting must have this run's value, or the one in `also_allowed`.
        """
        with _reading(folder, STATE):
            saved, optimizer = read_json(folder / STATE), self.optimizer
            for name, value in self.info.settings.items():
                earlier = saved["settings"].get(name, _UNSTATED.get(name, value))
                if earlier not in (value, also_allowed.get(name, value)):
                    name = name.replace("* ranks", "* ranks (or tensor-parallel groups)")
                    raise ValueError(
                        f"that run's {name} was {earlier!s:.200}, and this one's is {value}. "
                        "Make them the same, or start a new run from that folder's weights"
                    )
            step = validated("step", saved.get("step"), Count)
            at_most_step = Annotated[Count, Field(le=step)]
            for name in "updates", "growth_tracker":
                setattr(optimizer, name, validated(name, saved.get(name), at_most_step))
            optimizer.loss_scale = validated("loss_scale", saved.get("loss_scale"), _LossScale)
            kept_step = validated("kept_step", saved.get("kept_step", step), at_most_step)
        if step:
            with _open_tensors(folder) as file:
                self._read_tensors(file, step, kept_step)
            self.weights.refresh()

    def _read_tensors(self, file: Any, step: int, kept_step: int) -> None:
        best, weights = self.best if kept_step < step else None, self.weights
        keys, unchecked = file.offset_keys(), ("objective/",) if best else ("objective/", "best/")
        stored = {key: file.get_slice(key) for key in keys if not key.startswith(unchecked)}
        shapes = {key: torch.Size(tensor.get_shape()) for key, tensor in stored.items()}
        # Earlier sharded runs also saved the buffers of boostr's own blocks.
        known = dict(weights.model.named_buffers(remove_duplicate=False))
        buffers = {name: buffer for name, buffer in known.items() if f"buffer/{name}" in stored}
        evaluations = shapes.get("eval_losses", torch.Size()).numel() // 2
        expected: dict[str, tuple[int, ...]] = {"losses": (step,), "eval_losses": (evaluations, 2)}
        expected |= {
            key: weights.whole_shape(n, weights.trained[n]) for key, n, _ in self._shards()
        }
        expected |= {f"buffer/{name}": weights.whole_shape(name, t) for name, t in buffers.items()}
        trained = best.originals() if best else {}
        expected |= {f"best/{name}": weights.whole_shape(name, t) for name, t in trained.items()}
        for key in sorted(expected.keys() | stored.keys()):
            if shapes.get(key) != expected.get(key):
                raise ValueError(
                    f"the file and this model differ in {key:.200}; give the same model, with the "
                    "same parts trainable"
                )
            is_buffer = key.partition("/")[2] in buffers
            if not is_buffer and stored[key].get_dtype() not in ("F64", "F32", "F16", "BF16"):
                raise ValueError(f"{key} is {stored[key].get_dtype()}, but must hold floats")
        evaluated = file.get_tensor("eval_losses").tolist() if evaluations else []
        if not all(at.is_integer() and 0 <= at <= step for at, _ in evaluated):
            raise ValueError("eval_losses has a step that was not taken")
        if best and not any(at == kept_step for at, _ in evaluated):
            raise ValueError("the best step has no held-out loss")
        self.losses = file.get_tensor("losses").tolist()
        self.eval_losses = {int(at): loss for at, loss in evaluated}
        own = (key for key in keys if key.startswith("objective/"))
        self.kept = {key.removeprefix("objective/"): file.get_tensor(key) for key in own}
        for key, name, shard in self._shards():
            shard.copy_(weights.own_shard(name, file.get_tensor(key)))
        for name, buffer in buffers.items():
            buffer.copy_(weights.own_share(name, file.get_tensor(f"buffer/{name}")))
        if best:
            values = {n: weights.own_share(n, file.get_tensor(f"best/{n}")) for n in trained}
            best.keep(kept_step, values)

    def _shards(self) -> list[tuple[str, str, Tensor]]:
        """List each saved tensor's key, its parameter's name, and this rank's shard of it."""
        kinds = {
            "weight": self.weights.masters,
            "exp_avg": self.optimizer.exp_avg,
            "exp_avg_sq": self.optimizer.exp_avg_sq,
        }
        return [(f"{kind}/{n}", n, t) for kind, shards in kinds.items() for n, t in shards.items()]


def restore_targets(model: Decoder, folder: Path) -> None:
    """Adapt any layers that peft refuses, if the saved run trained them, as 0.1.0 did."""
    adapted = adapted_layers(model)
    if adapted and (folder / STATE_TENSORS).is_file():
        like = next(iter(adapted.values()))
        with _open_tensors(folder) as file:
            keys = set(file.keys())
        for path in adaptable_layers(model):
            was_trained = f"weight/{path}.lora_A" in keys
            if was_trained and peft_refuses(model, path) and path not in adapted:
                adapt(model, path, like.rank, like.scale, like.dropout)


def _lazy(shape: tuple[int, ...], dtype: torch.dtype, make: Callable[[], Tensor]) -> LazyTensor:
    return LazyTensor(shape, dtype, lambda: [make()])


@contextmanager
def _open_tensors(folder: Path) -> Iterator[Any]:
    with _reading(folder, STATE_TENSORS):
        if not (folder / STATE_TENSORS).stat().st_size:  # also a pipe, on which opening would block
            raise ValueError("the file is empty")
        with safe_open(folder / STATE_TENSORS, "pt", backend="pread") as file:
            yield file


@contextmanager
def _reading(folder: Path, name: str) -> Iterator[None]:
    try:
        yield
    except (CheckpointError, OSError, SafetensorError, ValueError) as error:
        raise CheckpointError(f"cannot resume from {folder / name}: {error!s:.600}") from None
