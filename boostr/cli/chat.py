"""`boostr chat`."""

import contextlib
import sys
from typing import Annotated

from typer import Context, Option

from boostr.cli import ctrl_c, flags, terminal


def chat(
    context: Context,
    system: Annotated[str | None, Option(help="A system message to start with.")] = None,
    model: flags.Model = flags.DEFAULT_MODEL,
    adapter: flags.Adapter = None,
    dtype: flags.Dtype = None,
    quant: flags.Quant = None,
    device: flags.Device = "auto",
    revision: flags.Revision = None,
    tokenizer: flags.Tokenizer = None,
    threads: flags.Threads = None,
    max_new_tokens: flags.MaxNewTokens = None,
    temperature: flags.Temperature = None,
    top_k: flags.TopK = None,
    top_p: flags.TopP = None,
    min_p: flags.MinP = None,
    repetition_penalty: flags.RepetitionPenalty = None,
    seed: flags.Seed = None,
    stop: flags.Stop = None,
    stop_tokens: flags.StopTokens = None,
    ignore_eos: flags.IgnoreEos = False,
    template_args: flags.TemplateArgs = None,
    json_schema: flags.JsonSchema = None,
) -> None:
    """Talk with a model, a line a turn."""
    from boostr.generation.conversation import Conversation

    options = flags.generation_options(context.params)
    loaded = flags.load_model(context.params)
    conversation = Conversation(loaded, system, **options)
    terminal.note("Ctrl-C stops an answer, /clear starts afresh, and /exit or Ctrl-D leaves.")
    ctrl_c.lift_deadline()
    while (line := _next_line()) not in (None, "/exit"):
        if line == "/clear":
            conversation = Conversation(loaded, system, **options)
        elif line:
            try:
                with contextlib.closing(conversation.say(line)) as reply:
                    for piece in reply:
                        terminal.show(piece, end="")
                terminal.show("")
            except KeyboardInterrupt:
                terminal.show("")
                terminal.note("(stopped)")
            except ValueError as error:  # such as a full context; the chat can go on
                terminal.note(f"error: {error}")


def _next_line() -> str | None:
    try:
        if not (sys.stdin.isatty() and sys.stdout.isatty()):
            terminal.note("> " * sys.stdin.isatty(), end="")  # standard output is for answers
            return input().strip()
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives `input` editing and history)
        return input("> ").strip()
    except EOFError:
        return None
