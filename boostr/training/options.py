"""The options of `finetune`."""

import importlib.util
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import torch
from pydantic import BeforeValidator, Field, StrictStr

from boostr.data.columns import Columns
from boostr.keywords import Count, Flag, NonNegative, OneOrMany, Positive, Size, validated_options
from boostr.training.schedules import Schedule

# The dtype that the model computes in, for each precision.
DTYPES = dict(fp32=torch.float32, bf16=torch.bfloat16, fp16=torch.float16, fp8=torch.bfloat16)
_TORCH_NAMES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
Precision = Annotated[
    Literal["fp32", "bf16", "fp16", "fp8"], BeforeValidator(lambda v: _TORCH_NAMES.get(str(v), v))
]


@dataclass(frozen=True)
class Options:
    """The keyword options of `finetune`, as `resolve` makes them. docs/training.md says more."""

    steps: Size | None = None  # optimiser steps; give this or `epochs`
    epochs: Positive | None = None  # one by default
    batch_size: Size = 8  # examples on each device in a micro-batch; the most in one pass
    grad_accum: Size = 1  # micro-batches in one optimiser step
    max_length: Annotated[Size, Field(ge=2)] | None = None  # tokens in an example; 1024 by default
    lr: NonNegative | None = None  # the peak; by default 2e-4 for an adapter, and 2e-5 without
    schedule: Schedule = "cosine"  # how the rate changes after the warm-up
    warmup_steps: Count | None = None  # 5% of the steps by default
    beta: Positive | None = None  # for preferences: how close to stay to the start; 0.1 by default
    weight_decay: NonNegative = 0.0
    max_grad_norm: NonNegative = 1.0  # 0 turns clipping off
    seed: Annotated[Count, Field(lt=2**63)] = 0  # for shuffling, dropout and `eval_fraction`
    shuffle: Flag = True
    packing: Flag = True  # concatenate a batch into one row instead of padding it
    precision: Precision | None = None  # the device's fastest by default
    recompute: Flag | None = None  # checkpoint all blocks or none; by default as memory needs
    int8_gradients: Flag = True  # False keeps the backward pass of integer layers in floats
    shard: Flag = False  # shard weights, gradients and optimiser state over the ranks with FSDP2
    eval_data: Any = None  # held-out rows, in any form that `data` takes
    eval_fraction: Annotated[NonNegative, Field(lt=1)] = 0.0  # the share of rows to hold out
    eval_every: Size | None = None  # steps; by default only before and after training
    keep_best: Flag | None = None  # end with the weights that had the lowest held-out loss
    patience: Size | None = None  # stop after so many evaluations in a row without a new best
    save_every: Size = 100  # steps; the last one is always saved
    resume: Flag = False  # continue the run in `output`
    overwrite: Flag = False  # replace what is in `output`
    chat: Flag | None = None  # whether prompt-completion pairs go through the chat template
    template_args: Mapping[str, Any] = field(default_factory=dict)  # for the chat template
    system: StrictStr | None = None  # the system prompt of rows without one, and of the saved model
    prompt_column: StrictStr | None = None
    completion_column: StrictStr | None = None
    messages_column: StrictStr | None = None
    text_column: StrictStr | None = None
    label_column: StrictStr | None = None
    ignore_columns: OneOrMany[StrictStr] = ()
    progress: Flag | None = None  # show a progress bar; by default only on a terminal
    report_to: OneOrMany[Literal["tensorboard", "none"]] = ()
    on_step: Callable[[dict[str, Any]], object] | None = None  # called with each step's metrics

    @property
    def columns(self) -> Columns:
        names = self.prompt_column, self.completion_column, self.messages_column, self.text_column
        return Columns(*names, self.ignore_columns, label=self.label_column)


def resolve(given: Mapping[str, Any]) -> Options:
    """Validate the caller's options, raising TypeError or ValueError. None leaves one unset."""
    options = Options(**validated_options("training", given, Options.__annotations__))
    if options.steps and options.epochs:
        raise ValueError("give steps or epochs, not both")
    if options.resume and options.overwrite:
        raise ValueError("give resume or overwrite, not both")
    if options.eval_fraction and options.eval_data is not None:
        raise ValueError("give eval_data or eval_fraction, not both")
    for name in "eval_every", "keep_best", "patience":
        if getattr(options, name) and options.eval_data is None and not options.eval_fraction:
            raise ValueError(f"{name} needs eval_data or eval_fraction")
    if "tensorboard" in options.report_to and importlib.util.find_spec("tensorboard") is None:
        raise ImportError("report_to needs tensorboard, from boostr's tensorboard extra")
    return options
