"""Flags that several commands share, and the functions that turn them into models and options."""

import dataclasses
import inspect
import json
from collections.abc import Callable, Collection, Mapping
from inspect import Parameter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from typer import Option

from boostr.errors import CheckpointError

if TYPE_CHECKING:
    from boostr.models import Decoder
    from boostr.quant.schemes import Recipe
    from boostr.training.examples import Example

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Command = TypeVar("Command", bound=Callable[..., None])


def _model(help: str, **limits: Any) -> Any:
    return Option(help=help, rich_help_panel="Model", **limits)


def _decoding(help: str, *names: str) -> Any:
    return Option(*names, help=help, rich_help_panel="Decoding (defaults come from the model)")


def _data(help: str) -> Any:
    return Option(help=help, rich_help_panel="Data")


Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the output if it exists.")]
Data = Annotated[str, Option(help="A file of examples: JSONL, JSON, CSV, Parquet or plain text.")]
Model = Annotated[
    str | None, _model("A hub name, NAME:Q4_K_M, a folder, a GGUF file or an adapter.")
]


class ModelFlags:
    model: Model = DEFAULT_MODEL
    adapter: Annotated[str | None, _model("A LoRA adapter to apply to the model.")]
    dtype: Annotated[str | None, _model("float32, bfloat16 or float16. Default: as stored.")]
    quant: Annotated[
        str | None, _model("Quantise while loading: fp8, int8, int4, or Q4_K_M and its like.")
    ]
    device: Annotated[str, _model("A torch device. auto uses CUDA if it is available.")] = "auto"
    revision: Annotated[str | None, _model("A branch, tag or commit on the hub.")]
    tokenizer: Annotated[str | None, _model("A hub name or folder to take the tokenizer from.")]
    threads: Annotated[int | None, _model("CPU threads. Default: all cores.", min=1, max=1024)]


class CacheFlags:
    kv_dtype: Annotated[str | None, _model("int8 keeps keys and values in eight bits.")]


class ParallelFlags:
    tensor_parallel: Annotated[
        bool,
        Option(
            "--tensor-parallel",
            help="Under torchrun, split the model over all the ranks.",
            rich_help_panel="Model",
        ),
    ] = False


class DataFlags:
    batch_size: Annotated[int | None, _data("Examples per batch on each device. Default: 8.")]
    max_length: Annotated[int | None, _data("The most tokens in an example. Default: 1024.")]
    chat: Annotated[bool | None, _data("Use the chat template. Default: if there is one.")]
    template_args: Annotated[str | None, _data("Chat template variables, as JSON.")]
    system: Annotated[str | None, _data("The system prompt, for rows that have none.")]
    prompt_column: Annotated[str | None, _data("The column of prompts.")]
    completion_column: Annotated[str | None, _data("The column of answers.")]
    messages_column: Annotated[str | None, _data("The column of conversations.")]
    text_column: Annotated[str | None, _data("The column of plain text.")]
    label_column: Annotated[str | None, _data("The column of a classifier's labels.")]
    ignore_columns: Annotated[list[str] | None, _data("Columns to ignore, such as label,choices.")]


class DecodingFlags:
    max_new_tokens: Annotated[
        int | None, _decoding("The token limit; 256 after any reasoning, if the model has none.")
    ]
    temperature: Annotated[float | None, _decoding("The sampling temperature. 0 is greedy.")]
    top_k: Annotated[int | None, _decoding("Sample only from the k most likely tokens.")]
    top_p: Annotated[float | None, _decoding("Sample only from the top p of the probability mass.")]
    min_p: Annotated[float | None, _decoding("Drop tokens under p times the top probability.")]
    repetition_penalty: Annotated[float | None, _decoding("Over 1 discourages repetition.")]
    seed: Annotated[int | None, _decoding("A random seed, to make sampling repeatable.")]
    stop: Annotated[list[str] | None, _decoding("Stop before this text. May be repeated.")]
    stop_tokens: Annotated[list[int] | None, _decoding("Stop at this token id. May be repeated.")]
    ignore_eos: Annotated[bool, _decoding("Do not stop at end tokens.", "--ignore-eos")] = False
    template_args: Annotated[str | None, _decoding("Chat template variables, as JSON.")]
    json_schema: Annotated[str | None, _decoding("A JSON Schema file that answers must match.")]
    hold_labels: Annotated[bool | None, _decoding("Hold a classifier to its labels. Default: on.")]


class SpeculationFlags:
    speculate: Annotated[
        bool | None, _decoding("Guess tokens ahead. Default: where no bit of the answer changes.")
    ]
    draft: Annotated[str | None, _decoding("A smaller model, with the same tokenizer, to guess.")]


def shared(*groups: type, without: Collection[str] = ()) -> Callable[[Command], Command]:
    """Give a command these groups of flags, apart from any that it declares itself.

    The command receives them as `**keywords`. A flag that has no default here is None if not given.
    """

    def add(command: Any) -> Any:
        *own, _ = inspect.signature(command).parameters.values()
        skipped = {*without, *(parameter.name for parameter in own)}
        added = [
            Parameter(name, Parameter.KEYWORD_ONLY, default=vars(group).get(name), annotation=kind)
            for group in groups
            for name, kind in group.__annotations__.items()
            if name not in skipped
        ]
        command.__signature__ = inspect.Signature([*own, *added])
        return command

    return add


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


def load_generator(flags: Mapping[str, Any]) -> "Decoder":
    """Load a model only to generate text, for which a GGUF file need not import transformers."""
    model = load_model(flags)
    # llguidance, which enforces a schema, takes only transformers' own tokenizers.
    return model if flags["json_schema"] else _with_light_tokenizer(model)


def speculation_option(flags: Mapping[str, Any], model: "Decoder") -> dict[str, Any]:
    """Return the option `speculate`, after loading any draft model onto the model's device."""
    from boostr.checkpoint import load

    if flags["draft"] is None:
        return {"speculate": flags["speculate"]}
    draft = load(flags["draft"], device=model.device)
    return {"speculate": _with_light_tokenizer(draft)}


def _with_light_tokenizer(model: "Decoder") -> "Decoder":
    from boostr.checkpoint.tokenizer import LazyTokenizer

    if isinstance(lazy := model.metadata.load_tokenizer, LazyTokenizer):
        lazy.lighten()
    return model


def load_model_as(recipe: "Recipe | None", flags: Mapping[str, Any]) -> "Decoder":
    """Load with this quantisation recipe, or with none, ignoring --quant and an adapter's."""
    from boostr.checkpoint.loading import load_as

    return load_as(recipe, flags["model"], **_loading(flags))


def _loading(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Call `start`, and return the arguments for loading a model."""
    if flags["device"] == "meta":
        raise ValueError("a model cannot run on the meta device, which holds no values")
    start(flags["threads"])
    names = "dtype", "device", "adapter", "revision", "tokenizer", "kv_dtype"
    split = {"tensor_parallel": flags["tensor_parallel"]} if flags.get("tensor_parallel") else {}
    return {name: flags.get(name) for name in names} | split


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

    if flags["draft"] is not None and flags["speculate"] is False:
        raise ValueError("--draft cannot be used with --no-speculate")
    options = {
        name: flags.get(name) for name in (*DecodingFlags.__annotations__, "logprobs", "chat")
    }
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
