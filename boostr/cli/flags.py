"""Flags that several commands share, and the functions that turn them into models and options."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from boostr.errors import CheckpointError

if TYPE_CHECKING:
    from boostr.models import Decoder
    from boostr.quant.schemes import Recipe
    from boostr.training.examples import Example

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _model_flag(help: str, **limits: Any) -> Any:
    return Option(help=help, rich_help_panel="Model", **limits)


def _decoding_flag(help: str, *names: str) -> Any:
    return Option(*names, help=help, rich_help_panel="Decoding (defaults come from the model)")


def _data_flag(help: str) -> Any:
    return Option(help=help, rich_help_panel="Data")


Model = Annotated[str | None, _model_flag("A hub name, a folder, a GGUF file or an adapter.")]
Adapter = Annotated[str | None, _model_flag("A LoRA adapter to apply to the model.")]
Dtype = Annotated[str | None, _model_flag("float32, bfloat16 or float16. Default: as stored.")]
Quant = Annotated[str | None, _model_flag("Quantise while loading: fp8, int8 or int4.")]
Device = Annotated[str, _model_flag("A torch device. auto uses CUDA if it is available.")]
Revision = Annotated[str | None, _model_flag("A branch, tag or commit on the hub.")]
Tokenizer = Annotated[str | None, _model_flag("A hub name or folder to take the tokenizer from.")]
Threads = Annotated[int | None, _model_flag("CPU threads. Default: all cores.", min=1, max=1024)]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Output = Annotated[str, Option(help="The folder to write.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the output if it exists.")]

Data = Annotated[str, Option(help="A file of examples: JSONL, JSON, CSV, Parquet or plain text.")]
BatchSize = Annotated[int | None, _data_flag("Examples per batch on each device. Default: 8.")]
MaxLength = Annotated[int | None, _data_flag("The most tokens in an example. Default: 1024.")]
ChatData = Annotated[bool | None, _data_flag("Use the chat template. Default: if there is one.")]
DataTemplateArgs = Annotated[str | None, _data_flag("Chat template variables, as JSON.")]
PromptColumn = Annotated[str | None, _data_flag("The column of prompts.")]
CompletionColumn = Annotated[str | None, _data_flag("The column of answers.")]
MessagesColumn = Annotated[str | None, _data_flag("The column of conversations.")]
TextColumn = Annotated[str | None, _data_flag("The column of plain text.")]
IgnoreColumns = Annotated[list[str] | None, _data_flag("Columns to ignore, such as label,choices.")]

MaxNewTokens = Annotated[int | None, _decoding_flag("The token limit; 256 if the model has none.")]
Temperature = Annotated[float | None, _decoding_flag("The sampling temperature. 0 is greedy.")]
TopK = Annotated[int | None, _decoding_flag("Sample only from the k most likely tokens.")]
TopP = Annotated[
    float | None, _decoding_flag("Sample only from the top p of the probability mass.")
]
MinP = Annotated[float | None, _decoding_flag("Drop tokens under p times the top probability.")]
RepetitionPenalty = Annotated[float | None, _decoding_flag("Over 1 discourages repetition.")]
Seed = Annotated[int | None, _decoding_flag("A random seed, to make sampling repeatable.")]
Stop = Annotated[list[str] | None, _decoding_flag("Stop before this text. May be repeated.")]
StopTokens = Annotated[list[int] | None, _decoding_flag("Stop at this token id. May be repeated.")]
IgnoreEos = Annotated[bool, _decoding_flag("Do not stop at end-of-text tokens.", "--ignore-eos")]
TemplateArgs = Annotated[str | None, _decoding_flag("Chat template variables, as JSON.")]
JsonSchema = Annotated[str | None, _decoding_flag("A JSON Schema file that answers must match.")]

_GENERATION = (
    *("max_new_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed"),
    *("ignore_eos", "logprobs", "chat"),
)


def start(threads: int | None) -> None:
    """Load plugins and set the thread count, as every command must before it runs an op."""
    import torch

    from boostr import plugins
    from boostr.evaluation.report import default_threads

    plugins.load()
    torch.set_num_threads(threads or default_threads())


def load_model(flags: Mapping[str, Any]) -> "Decoder":
    from boostr.checkpoint import load

    return load(flags["model"], quant=flags.get("quant"), **_loading(flags))


def load_model_as(recipe: "Recipe | None", flags: Mapping[str, Any]) -> "Decoder":
    """Load with this quantisation recipe, or with none, ignoring --quant and an adapter's."""
    from boostr.checkpoint.loading import load_as

    return load_as(recipe, flags["model"], **_loading(flags))


def _loading(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Call `start`, and return the arguments for loading a model."""
    if flags["device"] == "meta":
        raise ValueError("a model cannot run on the meta device, which holds no values")
    start(flags["threads"])
    names = "dtype", "device", "adapter", "revision", "tokenizer"
    return {name: flags.get(name) for name in names}


def check_output(output: str, overwrite: bool) -> None:
    """Raise CheckpointError if a checkpoint should not be written to this folder."""
    from boostr.checkpoint.atomic import check_writable
    from boostr.checkpoint.saving import output_folder, refuse_adapter_in

    refuse_adapter_in(folder := output_folder(output))
    if folder.exists() and not folder.is_dir():
        raise CheckpointError(f"{output} is a file; give a folder as the output")
    if not overwrite and folder.is_dir() and any(folder.glob("[!.]*")):
        raise CheckpointError(f"{output} is not empty; choose another output, or pass --overwrite")
    check_writable(folder)


def generation_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    from boostr.checkpoint.files import read_json

    options = {name: flags.get(name) for name in _GENERATION}
    options |= {name: flags[name] or None for name in ("stop", "stop_tokens")}
    schema = flags["json_schema"]
    options["json_schema"] = None if schema is None else read_json(Path(schema).expanduser())
    return {**options, "template_args": _template_args(flags)}


def training_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    from boostr.training.options import Options

    options = {option.name: flags.get(option.name) for option in dataclasses.fields(Options)}
    options.update(ignore_columns=ignored_columns(flags), template_args=_template_args(flags))
    return options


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
