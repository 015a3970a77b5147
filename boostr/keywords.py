"""Checks the names and the values of keyword arguments, with messages that name the argument."""

import difflib
import functools
import re
from collections.abc import Collection, Mapping
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

T = TypeVar("T")

# What transformers, TRL and OpenAI's API call our options.
_OUR_NAMES = {
    "learning_rate": "lr",
    "num_train_epochs": "epochs",
    "max_steps": "steps",
    "per_device_train_batch_size": "batch_size",
    "gradient_accumulation_steps": "grad_accum",
    "gradient_checkpointing": "recompute",
    "max_seq_length": "max_length",
    "eval_dataset": "eval_data",
    "eval_steps": "eval_every",
    "lr_scheduler_type": "schedule",
    "lr_scheduler": "schedule",
    "load_best_model_at_end": "keep_best",
    "early_stopping_patience": "patience",
    **dict.fromkeys(("test_size", "val_set_size", "validation_split"), "eval_fraction"),
    "save_steps": "save_every",
    "resume_from_checkpoint": "resume",
    "dataset_text_field": "text_column",
    "remove_columns": "ignore_columns",
    "bf16": "precision",
    "fp16": "precision",
    "max_tokens": "max_new_tokens",
    "max_length": "max_new_tokens",
    "do_sample": "temperature",
    "stop_strings": "stop",
    "stop_sequences": "stop",
    "eos_token_id": "stop_tokens",
    "past_key_values": "cache",
    "response_format": "json_schema",
    **dict.fromkeys(("enable_thinking", "chat_template_kwargs"), "template_args"),
}


def _native(value: Any) -> Any:
    """Convert numpy's and torch's scalars and arrays to Python's numbers and lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def _as_list(value: Any) -> list[Any]:
    value = _native(value)
    return list(value) if isinstance(value, Collection) and not isinstance(value, str) else [value]


Integer = Annotated[int, Field(strict=True), BeforeValidator(_native)]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False), BeforeValidator(_native)]
Flag = Annotated[
    bool, Field(strict=True), BeforeValidator(lambda v: bool(v) if _native(v) in (0, 1) else v)
]
Count = Annotated[Integer, Field(ge=0)]
Size = Annotated[Integer, Field(ge=1, lt=2**63)]
NonNegative = Annotated[Number, Field(ge=0)]
Positive = Annotated[Number, Field(gt=0)]
OneOrMany = Annotated[tuple[T, ...], BeforeValidator(_as_list)]

_adapter: Any = functools.cache(TypeAdapter)


def validated(name: str, value: Any, kind: Any) -> Any:
    """Return `value` as the annotated type `kind`, or raise a ValueError that names it."""
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as error:
        first = error.errors()[0]
        rule = re.sub(r"^.*?should ", "", first["msg"])
        raise ValueError(f"{name} must {rule}, not {first['input']!r:.100}") from None


def validated_options(
    purpose: str, given: Mapping[str, Any], kinds: Mapping[str, Any]
) -> dict[str, Any]:
    """Validate the options that are not None. An unknown one raises TypeError, with a hint."""
    for name in given:
        if name not in kinds:
            usual = [_OUR_NAMES[name]] if _OUR_NAMES.get(name) in kinds else []
            close = usual or difflib.get_close_matches(name, kinds, 1)
            hint = f"did you mean {close[0]!r}?" if close else f"the options are {', '.join(kinds)}"
            raise TypeError(f"unknown {purpose} option {name!r}; {hint}")
    return {n: validated(n, value, kinds[n]) for n, value in given.items() if value is not None}
