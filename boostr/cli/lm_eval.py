"""`boostr lm-eval`."""

import sys

from typer import Context

from boostr.cli import flags

SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}


def lm_eval(context: Context) -> None:
    """Run lm-evaluation-harness, with its own arguments and boostr as the model type."""
    try:
        from lm_eval.__main__ import cli_evaluate
    except ImportError as error:
        raise ImportError(f"{error}; install lm-eval, or boostr's lm-eval extra") from None
    import boostr.interop.lm_eval  # noqa: F401  (registers the type)

    arguments = list(context.args)
    runs = bool(arguments) and arguments[0] not in ("ls", "validate")
    chosen = {word.partition("=")[0] for word in arguments} & {"--model", "-M", "--config", "-C"}
    if runs and not chosen:
        arguments += "--model", "boostr"
    flags.start(None)
    sys.argv = ["boostr lm-eval", *arguments]  # which is where the harness reads them
    cli_evaluate()
