"""The commands. Each imports torch only when it runs."""

import typer

from boostr.cli.bench import bench
from boostr.cli.chat import chat
from boostr.cli.evaluate import evaluate
from boostr.cli.export import export
from boostr.cli.finetune import finetune
from boostr.cli.generate import generate
from boostr.cli.info import info
from boostr.cli.lm_eval import SETTINGS, lm_eval
from boostr.cli.quantize import quantize
from boostr.cli.serve import serve

app = typer.Typer(
    help="Llama-style, Mamba2 and hybrid language models, on fast kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in generate, chat, serve, finetune, quantize, evaluate, export, info, bench:
    app.command("eval" if command is evaluate else None)(command)
app.command("lm-eval", context_settings=SETTINGS)(lm_eval)
