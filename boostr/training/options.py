"""The options of `finetune`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import torch
from pydantic import BeforeValidator, Field, StrictStr

from boostr.data.rows import Columns
from boostr.keywords import Count, Flag, NonNegative, OneOrMany, Positive, Size, validated_options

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
    batch_size: Size = 8  # examples on each device in one forward pass
    grad_accum: Size = 1  # forward passes in one optimiser step
    max_length: Annotated[Size, Field(ge=2)] | None = None  # tokens in an example; 1024 by default
    lr: NonNegative | None = None  # the peak; by default 2e-4 for an adapter, and 2e-5 without
    warmup_steps: Count | None = None  # 5% of the steps by default
    weight_decay: NonNegative = 0.0
    max_grad_norm: NonNegative = 1.0  # 0 turns clipping off
    seed: Annotated[Count, Field(lt=2**63)] = 0  # for shuffling and dropout
    shuffle: Flag = True
    packing: Flag = True  # concatenate a batch into one row instead of padding it
    precision: Precision | None = None  # the device's fastest by default
    recompute: Flag | None = None  # activation checkpointing; `model.recompute` by default
    shard: Flag = False  # shard weights, gradients and optimiser state over the ranks with FSDP2
    eval_data: Any = None  # held-out rows, in any form that `data` takes
    eval_every: Size | None = None  # steps; by default only before and after training
    save_every: Size = 100  # steps; the last one is always saved
    resume: Flag = False  # continue the run in `output`
    overwrite: Flag = False  # replace what is in `output`
    chat: Flag | None = None  # whether prompt-completion pairs go through the chat template
    template_args: Mapping[str, Any] = field(default_factory=dict)  # for the chat template
    prompt_column: StrictStr | None = None
    completion_column: StrictStr | None = None
    messages_column: StrictStr | None = None
    text_column: StrictStr | None = None
    ignore_columns: OneOrMany[StrictStr] = ()
    progress: Flag | None = None  # show a progress bar; by default only on a terminal
    on_step: Callable[[dict[str, Any]], object] | None = None  # called with each step's metrics

    @property
    def columns(self) -> Columns:
        names = self.prompt_column, self.completion_column, self.messages_column, self.text_column
        return Columns(*names, self.ignore_columns)


def resolve(given: Mapping[str, Any]) -> Options:
    """Validate the caller's options, raising TypeError or ValueError. None leaves one unset."""
    options = Options(**validated_options("training", given, Options.__annotations__))
    if options.steps and options.epochs:
        raise ValueError("give steps or epochs, not both")
    if options.resume and options.overwrite:
        raise ValueError("give resume or overwrite, not both")
    if options.eval_every and options.eval_data is None:
        raise ValueError("eval_every needs eval_data")
    return options
