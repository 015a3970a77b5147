"""Flags that several commands share, and what they lead to."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from boostr.checkpoint.json_file import read_object
from boostr.errors import CheckpointError

if TYPE_CHECKING:
    from boostr.models import Decoder
    from boostr.quant.schemes import Recipe
    from boostr.training.examples import Example

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _model_flag(help: str, **limits: Any) -> Any:
    return Option(help=help, rich_help_panel="Model", **limits)


def _decoding_flag(help: str, *names: str) -> Any:
    return Option(*names, help=help, rich_help_panel="Decoding (by default, the checkpoint's)")


def _data_flag(help: str) -> Any:
    return Option(help=help, rich_help_panel="Data")


Model = Annotated[str | None, _model_flag("A hub name, a folder or a GGUF file; or an adapter.")]
Adapter = Annotated[str | None, _model_flag("A LoRA adapter to put on the model.")]
Dtype = Annotated[str | None, _model_flag("float32, bfloat16 or float16; by default as stored.")]
Quant = Annotated[str | None, _model_flag("fp8, int8 or int4: round the weights as they load.")]
Device = Annotated[str, _model_flag("A torch device; auto prefers CUDA.")]
Revision = Annotated[str | None, _model_flag("A branch, tag or commit on the hub.")]
Tokenizer = Annotated[str | None, _model_flag("Another source for the tokenizer.")]
Threads = Annotated[int | None, _model_flag("By default, the cores allowed.", min=1, max=1024)]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Output = Annotated[str, Option(help="The folder to write.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what the output holds.")]

Data = Annotated[str, Option(help="A file of examples: JSONL, JSON, CSV, Parquet or plain text.")]
BatchSize = Annotated[int | None, _data_flag("Examples on each device at a time; by default 8.")]
MaxLength = Annotated[int | None, _data_flag("Tokens in an example; by default 1024.")]
ChatData = Annotated[
    bool | None, _data_flag("Pairs as messages; by default if there is a template.")
]
DataTemplateArgs = Annotated[str | None, _data_flag("A JSON object for the chat template.")]
PromptColumn = Annotated[str | None, _data_flag("The column of prompts.")]
CompletionColumn = Annotated[str | None, _data_flag("The column of answers.")]
MessagesColumn = Annotated[str | None, _data_flag("The column of conversations.")]
TextColumn = Annotated[str | None, _data_flag("The column of plain text.")]
IgnoreColumns = Annotated[
    list[str] | None, _data_flag("Columns to leave out, such as label,choices.")
]

MaxNewTokens = Annotated[int | None, _decoding_flag("The longest answer; else 256.")]
Temperature = Annotated[float | None, _decoding_flag("0 is greedy.")]
TopK = Annotated[int | None, _decoding_flag("Sample from this many tokens.")]
TopP = Annotated[float | None, _decoding_flag("Sample from this much of the probability.")]
MinP = Annotated[float | None, _decoding_flag("Drop tokens below this share of the likeliest.")]
RepetitionPenalty = Annotated[float | None, _decoding_flag("Above 1, discourages repeats.")]
Seed = Annotated[int | None, _decoding_flag("Makes sampling repeatable.")]
Stop = Annotated[list[str] | None, _decoding_flag("End before this text. May be repeated.")]
StopTokens = Annotated[list[int] | None, _decoding_flag("End at this token id. May be repeated.")]
IgnoreEos = Annotated[bool, _decoding_flag("Go on past the end tokens.", "--ignore-eos")]
TemplateArgs = Annotated[str | None, _decoding_flag("A JSON object for the chat template.")]
JsonSchema = Annotated[str | None, _decoding_flag("A file with a schema that answers must fit.")]

_GENERATION = (
    *("max_new_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed"),
    *("ignore_eos", "logprobs", "chat"),
)


def start(threads: int | None) -> None:
    """What every command does before it runs an op."""
    import torch

    from boostr import plugins
    from boostr.evaluation.machine import default_threads

    plugins.load()
    torch.set_num_threads(threads or default_threads())


def load_model(flags: Mapping[str, Any]) -> "Decoder":
    from boostr.checkpoint import load

    return load(flags["model"], quant=flags.get("quant"), **_loading(flags))


def load_model_as(recipe: "Recipe | None", flags: Mapping[str, Any]) -> "Decoder":
    """With no recipe, as it is stored, whatever --quant or an adapter says."""
    from boostr.checkpoint.loading import load_as

    return load_as(recipe, flags["model"], **_loading(flags))


def _loading(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Also calls `start`."""
    if flags["device"] == "meta":
        raise ValueError("a model cannot run on the meta device, which holds no values")
    start(flags["threads"])
    return {
        name: flags.get(name) for name in ("dtype", "device", "adapter", "revision", "tokenizer")
    }


def check_output(output: str, overwrite: bool) -> None:
    """Refuses a folder that a checkpoint should not be written to."""
    from boostr.checkpoint.saving import check_writable, folder_at, refuse_adapter_in

    refuse_adapter_in(folder := folder_at(output))
    if folder.exists() and not folder.is_dir():
        raise CheckpointError(f"{output} is a file; give a folder as the output")
    if not overwrite and folder.is_dir() and any(folder.glob("[!.]*")):
        raise CheckpointError(f"{output} is not empty; choose another output, or pass --overwrite")
    check_writable(folder)


def generation_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    options = {name: flags.get(name) for name in _GENERATION}
    options |= {name: flags[name] or None for name in ("stop", "stop_tokens")}
    schema = flags["json_schema"]
    options["json_schema"] = None if schema is None else read_object(Path(schema).expanduser())
    return {**options, "template_args": _template_args(flags)}


def training_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    from boostr.training.options import Options

    options = {option.name: flags.get(option.name) for option in dataclasses.fields(Options)}
    return {
        **options,
        "ignore_columns": ignored_columns(flags),
        "template_args": _template_args(flags),
    }


def ignored_columns(flags: Mapping[str, Any]) -> list[str]:
    return [name for names in flags["ignore_columns"] or () for name in names.split(",")]


def counts(examples: "list[Example]") -> dict[str, int]:
    return {
        "examples": len(examples),
        "tokens": sum(len(example.ids) for example in examples),
        "trained_tokens": sum(example.trained for example in examples),
    }


def _template_args(flags: Mapping[str, Any]) -> Any:
    try:
        return json.loads(flags["template_args"] or "null")
    except ValueError as error:
        raise ValueError(f"--template-args must be a JSON object: {error}") from None
