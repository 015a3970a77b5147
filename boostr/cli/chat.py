"""`boostr chat`."""

import contextlib
import sys
from typing import Annotated, Any

from typer import Option

from boostr.cli import ctrl_c, flags, split, startup, terminal
from boostr.cli.reply import shown


@flags.shared(
    flags.ModelFlags,
    flags.ParallelFlags,
    flags.CacheFlags,
    flags.DecodingFlags,
    flags.SpeculationFlags,
)
@split.on_every_rank
def chat(
    system: Annotated[str | None, Option(help="A system message to start with.")] = None,
    **given: Any,
) -> None:
    """Talk with a model, a line a turn."""
    with startup.without_gc():
        with startup.warming_memory(given["model"]):
            from boostr.generation.conversation import Conversation

        options = flags.generation_options(given)
        loaded = flags.load_generator(given)
        options |= flags.speculation_option(given, loaded)
        conversation = Conversation(loaded, system, **options)
    if split.is_follower():
        return conversation.close()
    if given["tensor_parallel"]:  # torchrun ends its ranks on Ctrl-C, whatever they do
        terminal.note("/clear starts afresh, and /exit, Ctrl-C or Ctrl-D leaves.")
    else:
        terminal.note("Ctrl-C stops an answer, /clear starts afresh, and /exit or Ctrl-D leaves.")
        ctrl_c.lift_deadline()
    while (line := _next_line()) not in (None, "/exit"):
        if line == "/clear":
            conversation.clear()
        elif line:
            try:
                with contextlib.closing(conversation.say(line)) as reply:
                    for _ in shown(reply):
                        pass
                terminal.show("")
                if conversation.finish_reason == "length":
                    terminal.note("(cut at the length limit; --max-new-tokens raises it)")
            except KeyboardInterrupt:
                if given["tensor_parallel"]:
                    raise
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
