"""The options of `finetune`, checked."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

import torch

from boostr.data.rows import Columns
from boostr.keywords import refuse_unknown

_PLAIN = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PRECISIONS = {**_PLAIN, "fp8": torch.bfloat16}  # the dtype that each computes in

_LONG_NAMES = {str(dtype).removeprefix("torch."): name for name, dtype in _PLAIN.items()}
_LEAST = {"max_length": 2, "seed": 0, "warmup_steps": 0}  # of an integer, where it is not 1
_MAY_BE_ZERO = ("lr", "weight_decay", "max_grad_norm")


@dataclass(frozen=True)
class Options:
    """docs/training.md gives their meanings."""

    steps: int | None = None
    epochs: float | None = None
    batch_size: int = 8
    grad_accum: int = 1
    max_length: int | None = None
    lr: float | None = None
    warmup_steps: int | None = None
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    seed: int = 0
    shuffle: bool = True
    packing: bool = True
    precision: str | None = None
    recompute: bool | None = None
    shard: bool = False
    eval_data: Any = None
    eval_every: int | None = None
    save_every: int = 100
    resume: bool = False
    overwrite: bool = False
    chat: bool | None = None
    template_args: Mapping[str, Any] = field(default_factory=dict)
    prompt_column: str | None = None
    completion_column: str | None = None
    messages_column: str | None = None
    text_column: str | None = None
    ignore_columns: Collection[str] = ()
    progress: bool | None = None
    on_step: Callable[[dict[str, Any]], object] | None = None

    @property
    def columns(self) -> Columns:
        names = self.prompt_column, self.completion_column, self.messages_column, self.text_column
        return Columns(*names, self.ignore_columns)


def resolve(given: Mapping[str, Any]) -> Options:
    """An option that is None counts as unset."""
    kinds = {option.name: option.type for option in dataclasses.fields(Options)}
    refuse_unknown("training", given, kinds)
    values = {n: _checked(n, kinds[n], value) for n, value in given.items() if value is not None}
    if values.keys() >= {"steps", "epochs"}:
        raise ValueError("give steps or epochs, not both")
    if values.get("resume") and values.get("overwrite"):
        raise ValueError("give resume or overwrite, not both")
    if "eval_every" in values and "eval_data" not in values:
        raise ValueError("eval_every needs eval_data")
    return Options(**values)


def _checked(name: str, kind: Any, value: Any) -> Any:
    def require(holds: bool, expected: str) -> None:
        if not holds:
            raise ValueError(f"{name} must be {expected}, not {value!r:.80}")

    number = isinstance(value, Real) and not isinstance(value, bool)
    if kind in (int, int | None):
        least = _LEAST.get(name, 1)
        whole = number and isinstance(value, Integral)
        require(whole and least <= value < 2**63, f"an integer, {least} or more")
        return int(value)
    if kind in (float, float | None):
        require(number and 0 <= value < math.inf, "a finite number, 0 or more")
        require(value > 0 or name in _MAY_BE_ZERO, "above 0")
        return float(value)
    if name == "ignore_columns":
        names = [value] if isinstance(value, str) else value
        require(isinstance(names, Collection) and all(isinstance(n, str) for n in names), "names")
        return tuple(names)
    if kind in (bool, bool | None):
        require(isinstance(value, bool), "True or False")
    elif kind == str | None:
        require(isinstance(value, str), "a string")
        value = _LONG_NAMES.get(value, value) if name == "precision" else value
        require(name != "precision" or value in PRECISIONS, f"one of {', '.join(PRECISIONS)}")
    require(name != "template_args" or isinstance(value, Mapping), "a dict")
    require(name != "on_step" or callable(value), "a function")
    return value
