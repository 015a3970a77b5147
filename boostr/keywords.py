"""Refuses a keyword that a function which takes `**options` does not know."""

import difflib
from collections.abc import Collection, Iterable

# What transformers, TRL and OpenAI's API call our options.
_ELSEWHERE = {
    "learning_rate": "lr",
    "num_train_epochs": "epochs",
    "max_steps": "steps",
    "per_device_train_batch_size": "batch_size",
    "gradient_accumulation_steps": "grad_accum",
    "gradient_checkpointing": "recompute",
    "max_seq_length": "max_length",
    "eval_dataset": "eval_data",
    "eval_steps": "eval_every",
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
    **dict.fromkeys(("tools", "enable_thinking", "chat_template_kwargs"), "template_args"),
}


def refuse_unknown(kind: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            usual = [_ELSEWHERE[name]] if _ELSEWHERE.get(name) in known else []
            close = usual or difflib.get_close_matches(name, known, 1)
            hint = f"did you mean {close[0]!r}?" if close else f"the options are {', '.join(known)}"
            raise TypeError(f"unknown {kind} option {name!r}; {hint}")
