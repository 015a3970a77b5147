"""`boostr bench`."""

from typing import Annotated, Any

from typer import Option

from boostr.cli import flags, split, terminal
from boostr.cli.info import machine_rows


@flags.shared(flags.ModelFlags, flags.ParallelFlags, flags.CacheFlags, without=["tokenizer"])
@split.on_every_rank
def bench(
    prompt_tokens: Annotated[int, Option(min=1, help="The number of tokens to prefill.")] = 512,
    max_new_tokens: Annotated[int, Option(min=1, help="The number of tokens to decode.")] = 128,
    profile: Annotated[bool, Option("--profile", help="Also show the time per op.")] = False,
    as_json: flags.Json = False,
    **given: Any,
) -> None:
    """Measure prefill and decode speed, against this machine's compute and memory limits."""
    from boostr.evaluation.report import machine_report
    from boostr.evaluation.speed import speed_report

    loaded = flags.load_model(given)
    terminal.note("measuring...")
    machine, phases = machine_report(), speed_report(loaded, prompt_tokens, max_new_tokens, profile)
    if as_json:
        terminal.show_json({**machine, **phases})
        return
    ceilings = phases.pop("ceilings")
    limits = f"{ceilings['flops'] / 1e9:.0f} GFLOP/s, {ceilings['bytes_per_second'] / 1e9:.1f} GB/s"
    terminal.show_table([*machine_rows(machine), ("ceilings", limits)])
    for name, phase in phases.items():
        terminal.show(
            f"\n{name} of {phase['tokens']} tokens: {phase['tokens_per_second']:.1f} tokens/s, "
            f"{phase['share_of_ceiling']:.0%} of the ceiling"
        )
        seconds = phase.get("seconds_by_op", {})
        terminal.show_table(
            (f"  {op}", f"{spent * 1e3:8.1f} ms", f"{spent / sum(seconds.values()):6.1%}")
            for op, spent in seconds.items()
        )
