"""`boostr generate`."""

import io
import sys
import time
from typing import Annotated, Any

from typer import Argument, Context, Option

from boostr.cli import flags, split, startup, terminal
from boostr.cli.reply import shown
from boostr.data.text import decode
from boostr.errors import DataError


def _file_flag(help: str, *names: str) -> Any:
    return Option(*names, help=help, rich_help_panel="A file of prompts")


@flags.shared(
    flags.ModelFlags,
    flags.ParallelFlags,
    flags.CacheFlags,
    flags.DecodingFlags,
    flags.SpeculationFlags,
)
@split.on_every_rank
def generate(
    context: Context,
    prompt: Annotated[
        str | None, Argument(help="The text to answer; - reads standard input.")
    ] = None,
    chat: Annotated[
        bool | None,
        Option(help="A user's message, or raw text. By default a message, if there is a template."),
    ] = None,
    logprobs: Annotated[bool, Option("--logprobs", help="Add them to JSON output.")] = False,
    as_json: flags.Json = False,
    input: Annotated[str | None, _file_flag("JSONL, JSON, CSV, or a prompt on each line.")] = None,
    output: Annotated[str | None, _file_flag("The JSONL file to write, or to finish.")] = None,
    overwrite: Annotated[bool, _file_flag("Replace what the output holds.", "--overwrite")] = False,
    prompt_column: Annotated[str | None, _file_flag("The column of prompts.")] = None,
    ignore_columns: Annotated[
        list[str] | None, _file_flag("Columns that the model is not to read.")
    ] = None,
    batch_size: Annotated[int | None, _file_flag("Prompts at a time; by default 8.")] = None,
    **_: Any,
) -> None:
    """Answer one prompt, or a file of them."""
    if (prompt is None) == (input is None):
        context.fail("give either a PROMPT or --input")
    if prompt is None:
        from boostr.cli.answer_file import answer_file

        return answer_file(context.params)
    for name in "output", "overwrite", "prompt_column", "ignore_columns", "batch_size":
        if context.params[name]:
            context.fail(f"--{name.replace('_', '-')} goes with --input")

    if logprobs and not as_json:
        raise ValueError("--logprobs needs --json")
    with startup.without_gc():
        with startup.warming_memory(context.params["model"]):
            from boostr.generation.api import started
            from boostr.generation.lockstep import preparing
            from boostr.generation.options import resolve

        text = _standard_input() if prompt == "-" and not split.is_follower() else prompt
        text = split.leaders(text, "standard input") if prompt == "-" else text
        given = flags.generation_options(context.params)
        loaded = flags.load_generator(context.params)
        given |= flags.speculation_option(context.params, loaded)
        with preparing(loaded):
            options = resolve(loaded, given)
            request, pieces = started(loaded, text, options, streams=True, trusted=True)
    times = [time.perf_counter()]  # then one for each token drawn
    try:
        for _piece in pieces if as_json else shown(pieces):
            times.append(time.perf_counter())
    finally:
        if request.reply and request.reply.pieces and not as_json:
            terminal.show("")

    done = request.completion()
    if as_json:
        names = "text", "tokens", "prompt_tokens", "finish_reason", "logprobs"
        thought = {} if done.reasoning is None else {"reasoning": done.reasoning}
        terminal.show_json({name: getattr(done, name) for name in names} | thought)
    summary = [f"{len(done.prompt_tokens)} prompt tokens", f"{len(done.tokens)} new"]
    if len(times) > 2:
        summary[0] += f" in {times[1] - times[0]:.2f} s"
        summary[1] += f" at {(len(times) - 2) / (times[-1] - times[1]):.1f} tokens/s"
    if given["speculate"]:
        summary += [f"{request.accepted.total()} of {request.drafted.total()} guesses accepted"]
    terminal.note(
        ", ".join(summary + ["cut at the length limit"] * (done.finish_reason == "length"))
    )


def _standard_input() -> str:
    if sys.stdin is None:
        raise DataError("standard input is closed")
    return "".join(decode(io.BufferedReader(io.BytesIO(sys.stdin.buffer.read())), "standard input"))
