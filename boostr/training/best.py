"""Finds the step with the lowest held-out loss, and keeps a copy of its weights."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from safetensors import safe_open
from torch import Tensor

from boostr.checkpoint.adapter_saving import users_buffers
from boostr.checkpoint.tensors import write_safetensors
from boostr.errors import CheckpointError
from boostr.models import Decoder


def best_step(eval_losses: Mapping[int, float]) -> int | None:
    """Return the earliest step with the lowest loss, or None if no loss is finite."""
    finite = [(loss, step) for step, loss in eval_losses.items() if math.isfinite(loss)]
    return min(finite)[1] if finite else None


def evaluations_since_best(eval_losses: Mapping[int, float]) -> int:
    best = best_step(eval_losses) or 0
    return sum(step > best for step in eval_losses)


class BestWeights:
    """A copy of all that training changes in the caller's model, in the model's own dtypes.

    The copy is held in the scratch `file`, so it takes no memory. Without one, it is on the host.
    Call the methods only while the model has its own dtypes, as in `Weights.published`.
    """

    def __init__(self, model: Decoder, file: Path | None) -> None:
        self.step: int | None = None  # None until there is a copy
        self._model, self._file = model, file
        self._in_memory: dict[str, Tensor] = {}

    def originals(self) -> dict[str, Tensor]:
        """Return the model's own tensors, by name."""
        trained = {name: p for name, p in self._model.named_parameters() if p.requires_grad}
        return {**trained, **users_buffers(self._model)}

    def keep(self, step: int, values: Mapping[str, Tensor] | None = None) -> None:
        """Replace the copy with `values`, or else with what the model has now."""
        values = {name: t.detach() for name, t in (values or self.originals()).items()}
        self.close()
        if self._file is None:
            self._in_memory = {name: t.to("cpu", copy=True) for name, t in values.items()}
        else:
            try:
                write_safetensors(self._file, values)
            except OSError as error:
                raise CheckpointError(f"cannot write to {self._file.parent}: {error}") from error
        self.step = step

    def tensors(self) -> dict[str, Tensor]:
        """Return the copy. A file is mapped, and not read into memory."""
        if self._file is None or self.step is None:
            return self._in_memory
        with safe_open(self._file, "pt") as file:
            return {name: file.get_tensor(name) for name in file.offset_keys()}

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Within this context the model has the best weights. Its own are not overwritten."""
        originals = self.originals()
        with ExitStack() as undo:
            for name, best in self.tensors().items():
                tensor = originals[name]
                undo.callback(setattr, tensor, "data", tensor.data)
                tensor.data = best.to(tensor.device, tensor.dtype)
            yield

    def restore(self) -> None:
        """Overwrite the model's weights with the best ones."""
        originals = self.originals()
        for name, best in self.tensors().items():
            originals[name].detach().copy_(best)

    def close(self) -> None:
        """Drop the copy."""
        self.step, self._in_memory = None, {}
        if self._file is not None:
            self._file.unlink(missing_ok=True)
