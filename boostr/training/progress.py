"""Shows a run's losses on standard error: step by step, and as a curve at the end."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich import progress as bars

from boostr.progress import SECONDS_A_LINE, StandardError, plain_console

Show = Callable[[dict[str, Any]], None]

_WIDTH, _HEIGHT = 60, 10  # of the curve, in characters


@contextmanager
def showing(done: int, steps: int) -> Iterator[Show]:
    """Yield a function to call with each step's metrics, and with each held-out loss."""
    console = plain_console()
    columns = bars.MofNCompleteColumn(), bars.BarColumn(), bars.TextColumn("{task.description}")
    bar = bars.Progress(
        *columns,
        bars.TimeRemainingColumn(),
        console=console,
        speed_estimate_period=600,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
    task, printed = bar.add_task("", total=steps, completed=done), -math.inf

    def show(metrics: dict[str, Any]) -> None:
        nonlocal printed
        step = metrics["step"]
        if "loss" not in metrics:
            console.print(f"step {step}/{steps}: held-out loss {metrics['eval_loss']:.4f}")
            return
        text = f"loss {metrics['loss']:.4f}, {metrics['tokens_per_second']:.0f} tokens/s"
        bar.update(task, completed=step, description=text)
        if bar.disable and (step == steps or time.monotonic() > printed + SECONDS_A_LINE):
            console.print(f"step {step}/{steps}: {text}")
            printed = time.monotonic()

    with bar:
        yield show


def show_curve(losses: Sequence[float]) -> None:
    """Plot the losses as text, with each column showing the mean of its steps."""
    finite = [loss for loss in losses if math.isfinite(loss)]
    if len(finite) < 2:
        return
    count = min(len(finite), _WIDTH)
    cuts = [len(finite) * column // count for column in range(count + 1)]
    means = [statistics.fmean(finite[start:end]) for start, end in itertools.pairwise(cuts)]
    low, span, cell = min(means), (max(means) - min(means)) or 1, _WIDTH // count
    levels = [round((mean - low) / span * (_HEIGHT - 1)) for mean in means]
    lines = ["    loss"]
    for level in reversed(range(_HEIGHT)):
        marks = "".join(("*" if own == level else " ") * cell for own in levels)
        lines.append(f"{low + span * level / (_HEIGHT - 1):8.3f} |{marks}".rstrip())
    lines.append(f"{'':8} +{'-' * count * cell}")
    lines.append(f"{'step':>8}  1{len(losses):>{count * cell - 1}}")
    StandardError().write("\n".join(lines) + "\n")
